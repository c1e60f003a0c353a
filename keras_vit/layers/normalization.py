"""The input layer that lets every model take raw pixels."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_vit.backend import Shape, Tensor
from keras_vit.config import register


@register
class PixelNormalization(keras.layers.Layer):
    """Maps pixels from 0-255 to `(pixels / 255 - mean) / std`. `bgr` then reverses the channels."""

    def __init__(
        self, mean: Sequence[float], std: Sequence[float], bgr: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(autocast=False, **kwargs)  # Half precision would round twice.
        self.mean, self.std, self.bgr = list(mean), list(std), bgr

    def call(self, pixels: Tensor) -> Tensor:
        mean = 255 * np.array(list(self.mean), "float32")
        std = 255 * np.array(list(self.std), "float32")
        centred = ops.subtract(ops.cast(pixels, "float32"), mean)
        normalised = ops.cast(ops.divide(centred, std), self.compute_dtype)
        return ops.flip(normalised, axis=3) if self.bgr else normalised

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:-1], max(input_shape[-1], len(self.mean), len(self.std)))

    def get_config(self) -> dict[str, Any]:
        own = {"mean": list(self.mean), "std": list(self.std), "bgr": self.bgr}
        return super().get_config() | own
