"""A block's MLP, plain or gated, and its activations."""

from typing import Any

import keras
from keras import ops

from keras_vit.backend import (
    Function,
    Shape,
    Tensor,
    activated,
    cheaply,
    feed_forward,
    gelu,
    gelu_tanh,
    linear,
)
from keras_vit.config import MLPS, BlockConfig
from keras_vit.layers.common import Grid, as_matrix, as_tokens, built_dense, dropout_of, normal

ACTIVATION_FUNCTIONS: dict[str, Function] = {
    "gelu": gelu,
    "gelu_tanh": gelu_tanh,
    "quick_gelu": lambda x: x * ops.sigmoid(1.702 * x),
    "relu": ops.relu,
    "silu": ops.silu,
}


class MLP(keras.layers.Layer):
    """Two dense layers around an activation. Its variants take the same arguments."""

    def __init__(self, settings: BlockConfig, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.settings = settings
        self.dropout = dropout_of(self, settings.dropout)

    @property
    def needs_grid(self) -> bool:
        """Whether it needs one token for each patch, and the grid's shape."""
        return MLPS[self.settings.mlp].needs_grid

    def build(self, input_shape: Shape) -> None:
        shape = (input_shape[-1], self.settings.mlp_dim)
        self.expand = built_dense(self, "expand", shape, "outputs", bias_initializer=normal(1e-6))
        self.project = built_dense(
            self, "project", shape[::-1], "inputs", bias_initializer=normal(1e-6)
        )

    def call(self, tokens: Tensor, grid: Grid = None, training: bool | None = None) -> Tensor:
        activation = ACTIVATION_FUNCTIONS[self.settings.activation]
        matrix = as_matrix(tokens)
        if training and self.dropout.rate:
            hidden = activated(self.expand, matrix, activation, training)
            output = linear(self.project, self.dropout(hidden, training=True))
        else:
            output = feed_forward(self.expand, activation, self.project, matrix, training)
        return as_tokens(output, like=tokens)


class GatedMLP(MLP):
    """`project(activation(gate(x)) · expand(x))` (arXiv 2002.05202)."""

    activation: str | None = None  # Overrides `settings.activation`.

    def build(self, input_shape: Shape) -> None:
        super().build(input_shape)
        self.gate = built_dense(self, "gate", (input_shape[-1], self.settings.mlp_dim), "outputs")

    def call(self, tokens: Tensor, grid: Grid = None, training: bool | None = None) -> Tensor:
        activation = ACTIVATION_FUNCTIONS[self.activation or self.settings.activation]
        matrix = as_matrix(tokens)
        gate = cheaply(activation, linear(self.gate, matrix), training=training)
        hidden = self.dropout(gate * linear(self.expand, matrix), training=training)
        return as_tokens(linear(self.project, hidden), like=tokens)


class SwiGLU(GatedMLP):
    """The gated MLP of the large DINO models."""

    activation = "silu"
