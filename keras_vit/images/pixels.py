"""Arrays of pixels from 0 to 255: their types and their channels."""

from typing import Any

import keras
import numpy as np

from keras_vit.config import warn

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
    if pixels.shape[-1] == 4:
        converted = 255 + (converted[..., :3] - 255) * converted[..., 3:] / 255
    if channels == 1:
        converted = converted @ np.array(LUMA, "float32")[:, None]
    return to_uint8(converted) if pixels.dtype == np.uint8 else converted


def _looks_scaled(pixels: np.ndarray) -> bool:
    """Whether the pixels look scaled to 0-1 or standardised."""
    if pixels.dtype.kind != "f" or not pixels.any():
        return False
    return bool(pixels.max() <= 1.001 or (pixels.min() < 0 and pixels.max() < 8))


def warn_if_scaled(pixels: np.ndarray) -> bool:
    """Warns, and returns true, if `looks_scaled`, or if they look like those of 16 bits."""
    if pixels.dtype.kind in "iu" and pixels.max(initial=0) > 255:
        warn(
            f"The pixels are integers up to {pixels.max()}, and are taken as they are. The model "
            "takes 0 to 255, so a 16-bit file is divided by 257. Do the same to an array."
        )
        return True
    if scaled := _looks_scaled(pixels):
        warn(
            f"The pixels run from {pixels.min():.2g} to {pixels.max():.2g}, so they look already "
            "scaled to 0-1 or normalised. The model takes pixels from 0 to 255 and normalises "
            "them itself."
        )
    return scaled
