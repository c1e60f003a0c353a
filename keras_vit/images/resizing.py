"""Brings an image to a model's size, with Pillow."""

import math

import numpy as np
from PIL import Image

from keras_vit.config import ModelConfig, covered_size, keeps_shape
from keras_vit.images.pixels import with_channels

# Before an image is enlarged and cropped, its ends are cut off down to this ratio of its sides.
MOST_ELONGATED = 32


def least_side(config: ModelConfig, share: float = 1.0) -> int:
    """Returns the side that a photo needs, if a `share` of it is to fill the model's input.

    The factor of 1.5 leaves the final resize enough pixels to antialias.
    """
    return math.ceil(1.5 * max(covered_size(config)) / share)


def seen_part(size: tuple[int, int], config: ModelConfig) -> tuple[float, ...]:
    """Returns the top, left, height and width of what `resize` keeps of an image of this size."""
    scales = np.divide(covered_size(config), size)
    kept = np.divide(config.image_size, scales.max() if keeps_shape(config) else scales)
    return (*((size - kept) / 2).tolist(), *kept.tolist())


def resize(pixels: np.ndarray, config: ModelConfig) -> np.ndarray:
    """Brings `(height, width, channels)` to a model's size, by its checkpoint's rule."""
    height, width = covered_size(config)
    if keeps_shape(config):  # Trim a very long image first, to bound the memory of enlarging it.
        sides = np.array(pixels.shape[:2])
        longest = MOST_ELONGATED * sides[::-1] * max(height, width) // min(height, width)
        top, left = np.maximum(sides - longest, 0) // 2
        pixels = pixels[top : sides[0] - top, left : sides[1] - left]
    pixels = with_channels(pixels, config.channels)
    old_height, old_width, _ = pixels.shape
    if keeps_shape(config):  # One side exceeds the covered size, to keep the aspect ratio.
        height, width = (
            max(height, old_height * width // old_width),
            max(width, old_width * height // old_height),
        )
    if (height, width) != (old_height, old_width):
        method = Image.Resampling[config.interpolation.upper()]
        bands = pixels if pixels.dtype == np.uint8 else pixels.astype("float32")
        resized = [
            np.asarray(Image.fromarray(band).resize((width, height), method))
            for band in np.moveaxis(bands, -1, 0)
        ]
        pixels = np.stack(resized, axis=-1)
    rows, columns = config.image_size
    top, left = (height - rows) // 2, (width - columns) // 2
    if min(top, left) < 0:  # The crop is larger than the image.
        down, across = max(-top, 0), max(-left, 0)
        pixels = np.pad(pixels, ((down, down), (across, across), (0, 0)))
        top, left = top + down, left + across
    return pixels[top : top + rows, left : left + columns]
