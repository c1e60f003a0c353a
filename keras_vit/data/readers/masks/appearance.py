"""Judges a few masks by their pixels, where no name or size says how to read them."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

import numpy as np

from keras_vit.images import label_maps, reading

_SAMPLE = 12
T = TypeVar("T")


def sample(items: Sequence[T]) -> Sequence[T]:
    """Returns a few of the items, from all over."""
    return items[:: -(-len(items) // _SAMPLE) or 1]


def edges(values: np.ndarray) -> int:
    """Returns the number of neighbouring pixels that differ."""
    across, down = values[:, 1:] != values[:, :-1], values[1:] != values[:-1]
    return int(np.count_nonzero(across) + np.count_nonzero(down))


def _brightness(photo: str) -> np.ndarray:
    with open(photo, "rb") as file:
        return reading.decode(file).sum(axis=-1, dtype="float32")


def look_like_masks(pairs: Sequence[tuple[str, str]]) -> bool:
    """Whether the second file of most pairs has the size of the first, and is far plainer."""
    votes = [_looks_like_mask(photo, mask) for photo, mask in sample(pairs)]
    return bool(votes) and np.mean(votes).item() >= 0.75


def _looks_like_mask(photo: str, path: str) -> bool:
    try:
        values, brightness = label_maps.read(path).values, _brightness(photo)
    except Exception:  # The scan will name the damage.
        return False
    if sorted(values.shape) != sorted(brightness.shape):
        return False
    has_few_values = len(label_maps.count_values(values)) <= 16 and len(np.unique(brightness)) > 64
    return has_few_values or 3 * edges(values) < edges(brightness)


def second_fits_better(readings: Iterable[tuple[str, np.ndarray, np.ndarray]]) -> bool:
    """Whether the second of two readings of each photo's mask plainly follows its outlines best."""
    votes = []
    for photo, first, second in readings:
        if edges(first) >= 32 and not np.array_equal(first, second):
            brightness = _brightness(photo)
            votes.append(_contrast(brightness, second) > 1.3 * _contrast(brightness, first))
    return bool(votes) and np.mean(votes).item() >= 0.75


def _contrast(brightness: np.ndarray, mask: np.ndarray) -> float:
    """Returns the mean step in brightness across a mask's edges."""
    steps = [np.abs(np.diff(brightness, axis=x))[np.diff(mask, axis=x) != 0] for x in (0, 1)]
    return float(np.concatenate(steps).sum() / max(edges(mask), 1))
