"""A block's second half: the paper's MLP, and the locality MLP that can replace it."""

from typing import Any

import keras
from keras import ops

from keras_vit.backend import Shape, Tensor, cheaply, depthwise_3x3, gelu, linear
from keras_vit.layers.common import (
    Grid,
    as_matrix,
    as_tokens,
    count_patches,
    dense,
    initializer,
    normal,
    rows_and_columns,
)

ACTIVATIONS = {
    "gelu": gelu,
    "gelu_tanh": lambda x: ops.gelu(x, approximate=True),
    "relu": ops.relu,
    "silu": ops.silu,
}


class MLP(keras.layers.Layer):
    """Two dense layers around an activation."""

    def __init__(self, mlp_dim: int, activation: str, dropout: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.mlp_dim, self.activation = mlp_dim, activation
        self.dropout = keras.layers.Dropout(dropout, name="dropout", dtype=self.dtype_policy)

    def build(self, input_shape: Shape) -> None:
        self.expand = dense(self, "expand", self.mlp_dim, bias_initializer=normal(1e-6))
        self.project = dense(self, "project", input_shape[-1], bias_initializer=normal(1e-6))
        self.expand.build((None, input_shape[-1]))
        self.project.build((None, self.mlp_dim))

    def call(self, tokens: Tensor, grid: Grid = None, training: bool | None = None) -> Tensor:
        hidden = linear(self.expand, as_matrix(tokens))
        hidden = cheaply(ACTIVATIONS[self.activation], hidden, training=training)
        if training and self.dropout.rate:
            hidden = self.dropout(hidden, training=True)
        return as_tokens(linear(self.project, hidden), like=tokens)


class LocalityMLP(keras.layers.Layer):
    """An MLP with a 3×3 depthwise convolution over the patch grid (arXiv 2211.05187).

    The class token has no place on the grid, so its output is zero.
    """

    def __init__(self, mlp_dim: int, class_token: bool, dropout: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.mlp_dim, self.class_token = mlp_dim, class_token
        self.dropout = keras.layers.Dropout(dropout, name="dropout", dtype=self.dtype_policy)

    def build(self, input_shape: Shape) -> None:
        self.expand = dense(self, "expand", self.mlp_dim, use_bias=False)
        self.project = dense(self, "project", input_shape[-1], use_bias=False)
        self.expand.build((None, input_shape[-1]))
        self.project.build((None, self.mlp_dim))
        # With this shape the initialiser counts nine inputs for each output, as it should.
        self.kernel = self.add_weight(
            name="kernel", shape=(9, self.mlp_dim), initializer=initializer("lecun_normal")
        )

    def call(self, tokens: Tensor, grid: Grid = None, training: bool | None = None) -> Tensor:
        if not self.class_token:
            return self._mix(tokens, grid, training)
        if tokens.shape[1] == 1:
            # Only the class token's row is wanted. Gradients of zero, rather than none,
            # spare the user a warning from the optimiser.
            return 0 * self._mix(tokens, (1, 1), training)
        return ops.pad(self._mix(tokens[:, 1:], grid, training), ((0, 0), (1, 0), (0, 0)))

    def _mix(self, patches: Tensor, grid: Grid, training: bool | None) -> Tensor:
        rows, columns = rows_and_columns(grid, count_patches(patches.shape, class_token=False))
        hidden = cheaply(ops.hard_swish, linear(self.expand, as_matrix(patches)), training=training)
        hidden = depthwise_3x3(ops.reshape(hidden, (-1, rows, columns, self.mlp_dim)), self.kernel)
        hidden = cheaply(ops.hard_swish, as_matrix(hidden), training=training)
        hidden = self.dropout(hidden, training=training)
        return as_tokens(linear(self.project, hidden), like=patches)
