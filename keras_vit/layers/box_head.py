"""A dense, anchor-free head that predicts a box and its class at each cell of a grid."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_vit.backend import Shape, Tensor
from keras_vit.config import register
from keras_vit.layers.common import Grid
from keras_vit.layers.dense_maps import grid_shape, joined, standardised, unfolded
from keras_vit.layers.interpolation import resized

_CELL = 8  # The side, in pixels, that a patch is divided down to.
_PATCH_WIDTH, _CELL_WIDTH = 128, 64  # Channels.
_DILATIONS = (1, 2, 4)
_DROPOUT = 0.5  # Of the encoder's channels. Without it, the head memorises a few hundred images.
_INITIAL_LOGIT = -4.0  # Nearly every cell is background.
_INITIAL_DISTANCE = 4.0  # In cells.


@register
class BoxHead(keras.layers.Layer):
    """Returns `(batch, rows, columns, 4 + classes)`: x1, y1, x2, y2 as fractions, and logits.

    Dilated convolutions mix the patches. Each is then unfolded into cells of about eight pixels,
    which also read those pixels. A cell predicts its distance to each of its object's edges.

    Two weights record what it learned from, for `detect`: `source_size` is the usual height and
    width before resizing, and `uses_tiles` is 1 if those were tiles of larger images.
    """

    def __init__(
        self, num_classes: int, stride: int, num_prefix_tokens: int = 0, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.num_classes, self.stride = num_classes, stride
        self.num_prefix_tokens = num_prefix_tokens
        self.cells = max(round(stride / _CELL), 1)
        self.dropout = keras.layers.SpatialDropout2D(
            _DROPOUT, "channels_last", name="dropout", dtype="float32"
        )
        self.projection = self._dense("projection", _PATCH_WIDTH)
        self.context = self._dense("context", _PATCH_WIDTH, "zeros")
        self.mixing = [
            self._convolution(f"mixing_{rate}", _PATCH_WIDTH, 3, dilation_rate=rate)
            for rate in _DILATIONS
        ]
        self.unfolding = self._dense("unfolding", self.cells**2 * _CELL_WIDTH)
        self.edges = self._convolution("edges", 16, 4, strides=2)
        self.detail = self._convolution("detail", _CELL_WIDTH, 4, strides=2)
        self.refining = self._convolution("refining", _CELL_WIDTH, 3)
        self.distances = self._dense("distances", 4, "zeros")
        self.cell_scores = self._dense("cell_scores", num_classes, "zeros")

    def _dense(self, name: str, units: int, initializer: Any = None) -> keras.Layer:
        initializer = initializer or _initializer()
        return keras.layers.Dense(units, kernel_initializer=initializer, name=name, dtype="float32")

    def _convolution(self, name: str, filters: int, size: int, **options: Any) -> keras.Layer:
        options |= {"padding": "same", "data_format": "channels_last", "dtype": "float32"}
        return keras.layers.Conv2D(
            filters, size, kernel_initializer=_initializer(), name=name, **options
        )

    @property
    def kernel(self) -> Tensor:
        """The kernel of the logits, which is all zeros until the head is trained."""
        return self.cell_scores.kernel

    @property
    def bias(self) -> Tensor:
        """Their bias."""
        return self.cell_scores.bias

    def build(self, features_shape: Shape, pixels_shape: Shape, maps_shape: list[Shape]) -> None:
        self.projection.build((None, sum(shape[-1] for shape in maps_shape)))
        self.context.build(features_shape)
        for layer in (*self.mixing, self.unfolding):
            layer.build((None, None, None, _PATCH_WIDTH))
        self.edges.build((None, None, None, pixels_shape[-1]))
        self.detail.build((None, None, None, self.edges.filters))
        for layer in (self.refining, self.distances, self.cell_scores):
            layer.build((None, None, None, _CELL_WIDTH))
        options = {"initializer": "zeros", "trainable": False}
        self.source_size = self.add_weight(name="source_size", shape=(2,), **options)
        self.uses_tiles = self.add_weight(name="uses_tiles", shape=(), **options)

    def call(
        self,
        features: Tensor,
        pixels: Tensor,
        maps: Sequence[Tensor],
        grid: Grid = None,
        training: bool = False,
    ) -> Tensor:
        """Reads pooled features, normalised pixels, and tokens on a `grid` or feature maps."""
        x = self.projection(
            self.dropout(joined(maps, grid, self.num_prefix_tokens), training=training)
        )
        x = x + self.context(standardised(features))[:, None, None]
        for convolution in self.mixing:
            x = x + convolution(_activated(x))

        x = unfolded(self.unfolding(_activated(x)), self.cells)
        _, rows, columns, _ = ops.shape(x)
        x = x + self.detail(ops.silu(self.edges(resized(pixels, 4 * rows, 4 * columns))))
        x = _activated(x + self.refining(_activated(x)))

        centres, cell = cell_centres(rows, columns)
        distances = _INITIAL_DISTANCE * ops.exp(ops.minimum(self.distances(x), 6.0))
        first, second = centres - distances[..., :2] * cell, centres + distances[..., 2:] * cell
        return ops.concatenate([first, second, self.cell_scores(x) + _INITIAL_LOGIT], axis=-1)

    def compute_output_spec(
        self, features: Tensor, pixels: Tensor, maps: Sequence[Tensor], grid: Grid = None, **_: Any
    ) -> keras.KerasTensor:
        sides = (side and side * self.cells for side in grid_shape(maps, grid))
        return keras.KerasTensor((pixels.shape[0], *sides, 4 + self.num_classes), "float32")

    def get_config(self) -> dict[str, Any]:
        own = ("num_classes", "stride", "num_prefix_tokens")
        return super().get_config() | {name: getattr(self, name) for name in own}


def cell_centres(rows: Any, columns: Any) -> tuple[Tensor, Tensor]:
    """Returns each cell's `(rows, columns, 2)` x and y, and a cell's width and height."""
    cell = 1 / ops.stack([ops.cast(columns, "float32"), ops.cast(rows, "float32")])
    across, down = (ops.cast(ops.arange(count), "float32") + 0.5 for count in (columns, rows))
    across, down = across[None, :], down[:, None]
    return ops.stack([across + 0 * down, down + 0 * across], axis=-1) * cell, cell


def _activated(x: Tensor) -> Tensor:
    return ops.silu(standardised(x))


def _initializer() -> keras.Initializer:
    return keras.initializers.VarianceScaling(1 / 3, distribution="uniform")
