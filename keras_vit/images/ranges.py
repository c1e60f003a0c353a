"""Brings stored numbers to a model's 0 to 255: those of deep images, and floats.

A deep image has integers of more than 8 bits, such as a 12-bit scan in a 16-bit file.
"""

from collections.abc import Callable, Iterable
from typing import TypeAlias

import numpy as np

from keras_vit.config import ModelConfig

Range: TypeAlias = tuple[float, float]  # The stored values of black and of white.
Rescale: TypeAlias = Callable[[np.ndarray], np.ndarray]  # From stored numbers to 0-255.

_BIT_DEPTHS = (8, 10, 12, 14, 16)
_OUTLIERS = 0.001  # The share of pixels at each end that may be hot, dead or padding.
_MAX_SCALED = 8  # Floats from 0 to 1 stay below this, even with outliers.
_NARROW = 16  # Values that fill less than one in this many of their depth's levels are stretched.


def is_deep(pixels: np.ndarray) -> bool:
    """NumPy's default integers often hold 8-bit pixels, so only their values can tell."""
    if pixels.dtype.kind not in "iu" or pixels.dtype == np.uint8:
        return False
    return pixels.itemsize <= 2 or bool(pixels.min(initial=0) < 0 or pixels.max(initial=0) > 255)


def extremes(pixels: np.ndarray) -> Range:
    """Returns an image's lowest and highest values. Those of integers ignore a few outliers."""
    if pixels.dtype.kind == "f":
        return float(pixels.min()), float(pixels.max())
    # The type's maximum, and a signed type's minimum, often mean "no data" or burnt-in text.
    limits = np.iinfo(pixels.dtype)
    is_measured = pixels != limits.max
    if limits.min < 0:
        is_measured &= pixels != limits.min
    if is_measured.mean() > 0.5:
        pixels = pixels[is_measured]
    skipped = max(int(_OUTLIERS * pixels.size), 1) if pixels.size >= 100 else 0
    ranks = [skipped, pixels.size - 1 - skipped]
    low, high = np.partition(pixels, ranks, axis=None)[ranks]
    return float(low), float(high)


def overall(ranges: Iterable[Range]) -> Range | None:
    """Returns the range that holds all of these, if there are any."""
    ranges = list(ranges)
    if not ranges:
        return None
    return min(low for low, _ in ranges), max(high for _, high in ranges)


def range_for(each_images_extremes: Iterable[Range]) -> Range | None:
    """Decides the `pixel_range` of some deep images.

    It is the smallest usual bit depth that holds them, which other images from the same sensor
    will share. Signed values, as in CT, and a narrow band, as in thermography, keep their own.
    """
    bounds = overall(each_images_extremes)
    if bounds is None:
        return None
    low, high = bounds
    white = next((2.0**bits - 1 for bits in _BIT_DEPTHS if high < 2**bits), high)
    is_signed = low < -white / _NARROW
    is_narrow = _NARROW <= high - low < white / _NARROW
    return (low, high) if low < high and (is_signed or is_narrow) else (0.0, white)


def rescaled(pixels: np.ndarray, stored_range: Range) -> np.ndarray:
    """Maps a range to 0-255, as floats. Values outside it become black or white."""
    low, high = stored_range
    step = np.float32((high - low) / 255)
    return np.clip((pixels.astype("float32") - np.float32(low)) / step, 0, 255)


def check_depth(observed: Range, pixel_range: Range) -> None:
    """Refuses values of a very different bit depth from the model's. A custom window may clip."""
    low, high = pixel_range
    _, peak = observed
    if low == 0 and high in (255, 1023, 4095, 16383) and peak > 3 * high:
        raise ValueError(
            f"The pixels reach {peak:,.0f}, but the model reads {high:,.0f} as white, so they "
            "have more bits than those that it learned from. State their range, as in "
            "`model.reconfigure(pixel_range=(0, 65535))`."
        )
    if pixel_range == (0, 65535) and 1 < peak <= 255:
        raise ValueError(
            f"The pixels are 16-bit numbers up to {peak:.0f}, but the model reads 65,535 as "
            "white, so it would see black. If they are 8-bit pixels, cast them to uint8."
        )


def by_own_range(pixels: np.ndarray) -> np.ndarray:
    """Rescales a deep image that belongs to no data set and no model."""
    if not is_deep(pixels):
        return pixels
    return rescaled(pixels, range_for([extremes(pixels)]) or (0, 255))


def check_range(pixels: np.ndarray, config: ModelConfig | None) -> None:
    """Refuses pixels that are about to enter a model, if they do not run from 0 to 255."""
    if pixels.dtype == np.uint8 or not pixels.size or pixels.dtype.kind not in "iuf":
        return
    low, high = float(pixels.min()), float(pixels.max())
    if pixels.dtype.kind != "f":
        has_deep_model = config is not None and config.pixel_range not in (None, (0, 255))
        if low < 0 or high > 255 or (has_deep_model and is_deep(pixels)):
            raise ValueError(
                f"The pixels are {pixels.dtype} from {low:,.0f} to {high:,.0f}, but the model "
                "takes 0 to 255. `keras_vit.data.prepare` and `model.classify` convert images of "
                "more than 8 bits. If these are from 0 to 255 already, cast them to uint8."
            )
    elif config is None or config.float_range != (0, 255):
        check_floats((low, high))


def check_floats(observed: Range, float_range: Range | None = None) -> None:
    """Refuses floats with these extremes, unless they can be in that range, or else 0 to 255."""
    low, high = observed
    if float_range is not None:
        if float_range[1] <= 1 and high > _MAX_SCALED:
            raise ValueError(
                f"The pixels reach {high:.3g}, but the model's `float_range` is {float_range}, so "
                "it would see white. If they run from 0 to 255, cast them to uint8."
            )
        return
    is_scaled = observed != (0, 0) and (
        high < _MAX_SCALED or (low < -0.5 and high < 4 * _MAX_SCALED)
    )
    is_centred = low < -100 and high < 160  # As after ResNet's `preprocess_input`.
    is_wider = low < -255 or high > 2 * 255  # Augmentation may overshoot, though not so far.
    if is_scaled or is_centred or is_wider:
        looks = "of another range" if is_wider else "already scaled to 0-1 or normalised"
        raise ValueError(
            f"The pixels run from {low:.3g} to {high:.3g}, so they look {looks}. The model takes "
            "pixels from 0 to 255 and normalises them itself. Pass it those, or build it with "
            "`float_range=(black, white)`, which `prepare` and `classify` then convert. For "
            "images that really are this dark, that is `float_range=(0, 255)`."
        )
