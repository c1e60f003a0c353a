"""Arrays of pixels from 0 to 255: their types and their channels."""

from typing import Any

import keras
import numpy as np

LUMA = (0.299, 0.587, 0.114)


def as_array(value: Any) -> np.ndarray:
    """Returns any backend's tensor, or anything array-like, as a NumPy array."""
    return np.asarray(keras.ops.convert_to_numpy(value) if keras.ops.is_tensor(value) else value)


def to_uint8(pixels: np.ndarray) -> np.ndarray:
    """Rounds and clips to 0-255."""
    return pixels if pixels.dtype == np.uint8 else np.clip(np.rint(pixels), 0, 255).astype("uint8")


def check_channels(have: int, want: int) -> None:
    """Raises a `ValueError` unless `with_channels` can make this conversion."""
    if have not in (want, 1) and (have, want) not in ((3, 1), (4, 3), (4, 1)):
        raise ValueError(
            f"The model takes {want} channels on the last axis, but the image has {have}. "
            "Images are (height, width, channels); `channels=` adapts a model to other counts."
        )


def with_channels(pixels: np.ndarray, channels: int) -> np.ndarray:
    """Converts between grey, RGB and RGBA, and repeats grey for any number of channels."""
    check_channels(pixels.shape[-1], channels)
    if pixels.shape[-1] == channels:
        return pixels
    if pixels.shape[-1] == 1:
        return np.repeat(pixels, channels, axis=-1)
    converted = pixels.astype("float32")
    if pixels.shape[-1] == 4:  # Composite over white.
        converted = 255 + (converted[..., :3] - 255) * converted[..., 3:] / 255
    if channels == 1:
        converted = converted @ np.array(LUMA, "float32")[:, None]
    return to_uint8(converted) if pixels.dtype == np.uint8 else converted
