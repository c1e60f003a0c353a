"""Chooses the range by which a model reads a user's images."""

import contextlib
import functools
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_vit.config import ModelConfig
from keras_vit.images import ranges
from keras_vit.images.ranges import Range, Rescale
from keras_vit.images.reading import as_pixels, each_source

_MAX_SAMPLED = 1000  # Images, evenly spaced, that decide the range of many.


def extremes_of(image: Any) -> Range | None:
    """Returns the extremes of the stored values of a deep image, and `None` for any other."""
    observed: list[Range] = []

    def record(pixels: np.ndarray) -> np.ndarray:
        if ranges.is_deep(pixels):
            observed.append(ranges.extremes(pixels))
        return pixels

    with contextlib.suppress(ValueError, OSError, ImportError):  # Reading it will report these.
        as_pixels(image, check=False, least=1, rescale=record)
    return observed[0] if observed else None


def rescale_for(config: ModelConfig, images: Any = ()) -> Rescale:
    """Returns the function that brings stored numbers to 0-255 for a model, or refuses them.

    If the model has no `pixel_range`, the `images` decide one together, once a deep one is read.
    """
    lock = threading.Lock()
    decided = config.pixel_range

    def pixel_range(observed: Range) -> Range:
        nonlocal decided
        with lock:  # Several threads read images.
            if decided is None:
                decided = _range_of(images) or ranges.range_for([observed]) or observed
            return decided

    # A dark image in 32 or 64 bits looks like an 8-bit one, unless its batch or its model tells.
    is_deep_batch = isinstance(images, np.ndarray) and ranges.is_deep(images)
    reads_scans = config.pixel_range not in (None, (0, 65535))

    def rescale(pixels: np.ndarray) -> np.ndarray:
        observed = ranges.extremes(pixels)
        if pixels.dtype.kind == "f":
            ranges.check_floats(observed, config.float_range)
            return _floats_rescaled(pixels, config.float_range)
        if ranges.is_deep(pixels) or is_deep_batch or (reads_scans and pixels.itemsize == 4):
            ranges.check_depth(observed, pixel_range(observed))
            return ranges.rescaled(pixels, pixel_range(observed))
        return pixels

    return rescale


def _range_of(images: Any) -> Range | None:
    """Decides the `pixel_range` of a list or a batch. An iterator cannot be read ahead."""
    sources: Any = each_source(images)
    if not isinstance(sources, Sequence | np.ndarray):
        return None
    sample = (sources[i] for i in range(0, len(sources), len(sources) // _MAX_SAMPLED + 1))
    return ranges.range_for(filter(None, map(extremes_of, sample)))


def fixed_rescale(pixel_range: Range | None, float_range: Range | None) -> Rescale:
    """Returns the function for a split, whose values have been checked as a whole."""
    return functools.partial(_rescaled, pixel_range=pixel_range, float_range=float_range)


def _rescaled(pixels: np.ndarray, pixel_range: Range | None, float_range: Range | None) -> Any:
    if pixels.dtype.kind == "f":
        return _floats_rescaled(pixels, float_range)
    return ranges.rescaled(pixels, pixel_range) if pixel_range else ranges.by_own_range(pixels)


def _floats_rescaled(pixels: np.ndarray, float_range: Range | None) -> np.ndarray:
    if float_range in (None, (0, 255)):
        return pixels
    return ranges.rescaled(pixels, float_range)
