"""The head that scores each patch by its distance to the nearest of a bank of normal ones."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_vit.backend import Shape, Tensor
from keras_vit.config import register
from keras_vit.layers.common import Grid
from keras_vit.layers.dense_maps import grid_shape, joined

BANK_SIZE = 8192  # Saved models have this many rows, so it must not change.


@register
class PatchBank(keras.layers.Layer):
    """Returns `(batch, rows, columns, 1)` cosine distances, as AnomalyDINO (arXiv 2405.14529).

    Its `kernel` has a normal patch's features in each column. No gradient changes it.
    """

    def __init__(self, num_prefix_tokens: int = 0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.num_prefix_tokens = num_prefix_tokens

    def build(self, features_shape: Shape, pixels_shape: Shape, maps_shape: list[Shape]) -> None:
        shape = (maps_shape[-1][-1], BANK_SIZE)
        self.kernel = self.add_weight(shape, "zeros", name="kernel", trainable=False)

    def patches(self, maps: Sequence[Tensor], grid: Grid) -> Tensor:
        """Returns the unit vectors that are compared: half a patch's own, half its neighbours'.

        They are from three quarters of the way up, since the last blocks ignore fine texture.
        """
        own = x = joined(maps[-2:][:1], grid, self.num_prefix_tokens)
        for _ in range(2):  # Along the rows, and then along the columns.
            before = ops.concatenate([x[:, :1], x[:, :-1]], axis=1)
            after = ops.concatenate([x[:, 1:], x[:, -1:]], axis=1)
            x = ops.transpose((before + x + after) / 3, (0, 2, 1, 3))
        x = own + x
        return x * ops.rsqrt(ops.sum(ops.square(x), axis=-1, keepdims=True) + 1e-12)

    def call(
        self, features: Tensor, pixels: Tensor, maps: Sequence[Tensor], grid: Grid = None
    ) -> Tensor:
        patches = self.patches(maps, grid)
        _, rows, columns, width = ops.shape(patches)
        nearest = ops.max(ops.matmul(ops.reshape(patches, (-1, width)), self.kernel), axis=-1)
        return ops.reshape(ops.relu(1 - nearest), (-1, rows, columns, 1))

    def compute_output_spec(
        self, features: Tensor, pixels: Tensor, maps: Sequence[Tensor], grid: Grid = None
    ) -> keras.KerasTensor:
        return keras.KerasTensor((pixels.shape[0], *grid_shape(maps, grid), 1), "float32")

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"num_prefix_tokens": self.num_prefix_tokens}
