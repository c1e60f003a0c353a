"""An MLP with a 3×3 depthwise convolution over the patch grid (arXiv 2211.05187)."""

from keras import ops

from keras_vit.backend import Shape, Tensor, cheaply, depthwise_3x3, linear
from keras_vit.layers.common import (
    Grid,
    as_matrix,
    as_tokens,
    built_dense,
    initializer,
    rows_and_columns,
)
from keras_vit.layers.mlps import MLP


class LocalityMLP(MLP):
    """The prefix tokens have no place on the grid, so their output is zero."""

    def build(self, input_shape: Shape) -> None:
        shape = (input_shape[-1], self.settings.mlp_dim)
        self.expand = built_dense(self, "expand", shape, "outputs", use_bias=False)
        self.project = built_dense(self, "project", shape[::-1], "inputs", use_bias=False)
        # Flattened to (9, channels), so that the initialiser computes a fan-in of 9.
        self.kernel = self.add_weight(
            name="kernel", shape=(9, shape[1]), initializer=initializer("lecun_normal")
        )

    def call(self, tokens: Tensor, grid: Grid = None, training: bool | None = None) -> Tensor:
        prefix = self.settings.num_prefix_tokens
        if not prefix:
            return self._mix(tokens, grid, training)
        if tokens.shape[1] == 1:
            # Only the class token's row is wanted. Gradients of zero, rather than none,
            # spare the user a warning from the optimiser.
            return 0 * self._mix(tokens, (1, 1), training)
        return ops.pad(self._mix(tokens[:, prefix:], grid, training), ((0, 0), (prefix, 0), (0, 0)))

    def _mix(self, patches: Tensor, grid: Grid, training: bool | None) -> Tensor:
        rows, columns = rows_and_columns(grid, patches.shape[1])
        hidden = cheaply(ops.hard_swish, linear(self.expand, as_matrix(patches)), training=training)
        maps = ops.reshape(hidden, (-1, rows, columns, self.settings.mlp_dim))
        hidden = as_matrix(depthwise_3x3(maps, ops.cast(self.kernel, maps.dtype)))
        hidden = self.dropout(cheaply(ops.hard_swish, hidden, training=training), training=training)
        return as_tokens(linear(self.project, hidden), like=patches)
