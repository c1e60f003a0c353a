"""Tells masks that are black and white, though with soft edges or specks, from masks of classes."""

from collections import Counter
from collections.abc import Collection, Iterable

import numpy as np

WHITE = 255
_NEAR = 32  # How far from black or white the noise of a JPEG reaches.
_SPECK = 8  # Pixels.
_SAMPLE = 20_000  # Pixels of a mask.


def solid_levels(levels: np.ndarray) -> frozenset[int]:
    """Returns the greys that a mask paints areas or lines with.

    The pixels of a soft edge lie between a darker and a lighter one, and a stray has no like.
    """
    padded, width = np.pad(levels, 1, "edge").ravel(), levels.shape[1]
    found = np.flatnonzero((levels != 0) & (levels != WHITE))
    step = len(found) // _SAMPLE + 1
    places = found[::step] + 2 * (found[::step] // width) + width + 3  # In the padded mask.
    offsets = [row * (width + 2) + column for row in (-1, 0, 1) for column in (-1, 0, 1)]
    own, around = padded[places], padded[places + np.array(offsets)[:, None]]
    is_on_slope = (around.min(axis=0) < own) & (own < around.max(axis=0))
    is_solid = ~is_on_slope & ((around == own).sum(axis=0) > 1)
    solid, total = (np.bincount(x, minlength=WHITE) for x in (own[is_solid], own))
    return frozenset(np.flatnonzero((solid * step > _SPECK) & (2 * solid > total)).tolist())


def is_black_and_white(pixels: Counter[int], solid: Collection[int]) -> bool:
    """Whether a set of masks, with these pixels of each grey, has no third class."""
    between = [level for level in pixels if 0 < level < WHITE]
    is_noisy = sum(level > WHITE - _NEAR for level in between) > 2
    if max(pixels) <= WHITE // 2 or (_far_from_both(solid) if is_noisy else solid):
        return False
    rest = sum(pixels[level] for level in between)
    is_soft = len(between) > 1 and bool(_far_from_both(between))
    is_soft = is_soft and 2 * rest < pixels[0] + pixels[WHITE]
    are_strays = rest <= max(min(pixels[0], pixels[WHITE]) / 20, _SPECK) < pixels[WHITE]
    return not between or is_noisy or is_soft or are_strays


def _far_from_both(levels: Iterable[int]) -> list[int]:
    return [level for level in levels if _NEAR <= level <= WHITE - _NEAR]
