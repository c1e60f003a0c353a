"""Images in memory."""

import functools
from typing import Any

import numpy as np

from keras_vit.backend import Tensor, tf
from keras_vit.data import decoding
from keras_vit.data.sources.base import ImageSource, Record, captured
from keras_vit.images import Range, ranges


class ImageArray(ImageSource):
    """Images of one size, `(images, height, width, channels)`."""

    def __init__(self, pixels: np.ndarray) -> None:
        self.pixels = pixels

    def __len__(self) -> int:
        return len(self.pixels)

    def at(self, indices: np.ndarray) -> "ImageArray":
        return ImageArray(self.pixels[indices]).with_hashes_of(self, indices)

    def read(self, record: Record, window: decoding.Window) -> Tensor:
        image = tf.gather(captured(self.pixels), record["index"])
        return decoding.rescaled(decoding.crop(image, window), self.rescale)

    def undecoded(self) -> np.ndarray:
        return self.pixels

    def extremes(self, of_floats: bool) -> Range | None:
        return self._extremes if (self.pixels.dtype.kind == "f") == of_floats else None

    @functools.cached_property
    def _extremes(self) -> Range | None:
        if self.pixels.dtype.kind == "f":
            return ranges.extremes(self.pixels) if self.pixels.size else None
        is_deep = ranges.is_deep(self.pixels)
        return ranges.overall(map(ranges.extremes, self.pixels)) if is_deep else None

    def identity(self) -> bytes:
        return self.pixels[:: len(self) // 16 + 1].tobytes()

    def content(self) -> Any:
        return np.ascontiguousarray(self.pixels).data
