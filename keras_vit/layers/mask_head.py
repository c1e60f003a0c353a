"""The light decoder that turns feature maps into a score for each class at each pixel."""

import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_vit.backend import Shape, Tensor
from keras_vit.config import register
from keras_vit.layers.common import Grid
from keras_vit.layers.dense_maps import joined, standardised, unfolded
from keras_vit.layers.interpolation import resized

_CELL = 4  # The side, in pixels, that a patch is divided down to.
_WIDTH = 32  # The channels of a cell.


@register
class MaskHead(keras.layers.Layer):
    """Scores each patch with a linear layer, and refines that in cells of about four pixels.

    A cell's features are unfolded from its patch's, and added to those of the pixels around it
    and of the whole image. Two convolutions then mix neighbouring cells. The logits start at
    zero.

    Its weight `source_size` records the usual height and width of the images that it learned from,
    before they were resized. That tells `segment` how large a tile should be.
    """

    def __init__(
        self, num_classes: int, stride: int, num_prefix_tokens: int = 0, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.num_classes, self.stride = num_classes, stride
        self.num_prefix_tokens = num_prefix_tokens
        self.cells = max(round(stride / _CELL), 1)
        self.patch_scores = self._dense("patch_scores", num_classes, "zeros")
        self.unfolding = self._dense("unfolding", self.cells**2 * _WIDTH, "lecun_normal")
        self.context = self._dense("context", _WIDTH, "zeros")
        self.detail = self._convolution("detail", size=4, strides=2)
        self.first = self._convolution("first", size=3, strides=1)
        self.second = self._convolution("second", size=3, strides=1)
        self.cell_scores = self._dense("cell_scores", num_classes, "zeros")

    def _dense(self, name: str, units: int, initializer: str) -> keras.Layer:
        return keras.layers.Dense(units, kernel_initializer=initializer, name=name, dtype="float32")

    def _convolution(self, name: str, size: int, strides: int) -> keras.Layer:
        return keras.layers.Conv2D(
            _WIDTH, size, strides, "same", "channels_last", name=name, dtype="float32"
        )

    @property
    def kernel(self) -> Tensor:
        """The linear layer's kernel, which is all zeros until the head is trained."""
        return self.patch_scores.kernel

    @property
    def bias(self) -> Tensor:
        """That layer's bias."""
        return self.patch_scores.bias

    def build(self, features_shape: Shape, pixels_shape: Shape, maps_shape: list[Shape]) -> None:
        for layer in (self.patch_scores, self.unfolding):
            layer.build((None, sum(shape[-1] for shape in maps_shape)))
        self.context.build(features_shape)
        self.detail.build((None, None, None, pixels_shape[-1]))
        for layer in (self.first, self.second, self.cell_scores):
            layer.build((None, None, None, _WIDTH))
        self.source_size = self.add_weight(
            name="source_size", shape=(2,), initializer="zeros", trainable=False
        )

    def call(
        self, features: Tensor, pixels: Tensor, maps: Sequence[Tensor], grid: Grid = None
    ) -> Tensor:
        """Reads pooled features, normalised pixels, and tokens on a `grid` or feature maps."""
        patches = joined(maps, grid, self.num_prefix_tokens)
        _, rows, columns, _ = ops.shape(patches)
        height, width = rows * self.cells, columns * self.cells

        x = unfolded(self.unfolding(patches), self.cells)
        x = x + self.detail(resized(pixels, 2 * height, 2 * width))
        x = ops.silu(x + self.context(standardised(features))[:, None, None])
        x = x + self.second(ops.silu(self.first(x)))

        # With this scale, one learning rate suits features of any width.
        coarse = self.patch_scores(patches) * math.sqrt(384 / patches.shape[-1])
        logits = self.cell_scores(ops.silu(x)) + resized(coarse, height, width)
        return resized(logits, *ops.shape(pixels)[1:3])

    def compute_output_spec(self, features: Tensor, pixels: Tensor, **_: Any) -> keras.KerasTensor:
        return keras.KerasTensor((*pixels.shape[:3], self.num_classes), "float32")

    def get_config(self) -> dict[str, Any]:
        own = ("num_classes", "stride", "num_prefix_tokens")
        return super().get_config() | {name: getattr(self, name) for name in own}
