"""Masks at each image's own size. Scores are never held for more than one row of tiles."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from scipy import sparse, special

from keras_vit.config import ModelConfig, checks
from keras_vit.images import each_image, rescale_for, resize
from keras_vit.inference.predict import forward

MUCH_LARGER = 2.5  # An image is tiled where a side is this many times that of the training images.
_OVERLAP = 0.25  # The least share of a tile that its neighbour covers too.
_WHOLE_VIEW = 0.48  # The say of the shrunk image. Where both are sure, the tiles just win.
_BAND_VALUES = 2**23  # The most scores that are enlarged at once.


def whole_images(images: Any, config: ModelConfig) -> Iterator[np.ndarray]:
    """Yields each of a user's images at its full size."""
    return each_image(images, config.channels, rescale_for(config, images))


class Segmenter:
    """Runs a model of masks, or an export of one, on images of any size."""

    def __init__(
        self,
        model: Any,
        config: ModelConfig,
        source_size: tuple[int, int],
        batch_size: int,
        tiles: bool | None = None,
    ) -> None:
        self.model, self.config, self.source_size = model, config, source_size
        self.batch_size = checks.integer("batch_size", batch_size)
        self.tiles = None if tiles is None else checks.flag("tiles", tiles)

    def each(self, images: Iterable[np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields each image at the model's size, and its mask at its own."""
        waiting: list[tuple[np.ndarray, tuple[int, ...]]] = []
        for pixels in images:
            small = np.array(resize(pixels, self.config))
            if self._needs_tiles(pixels.shape[:2]):
                yield from self._at_once(waiting)
                waiting = []
                yield small, self._in_tiles(pixels, small)
                continue
            waiting.append((small, pixels.shape[:2]))
            if len(waiting) == self.batch_size:
                yield from self._at_once(waiting)
                waiting = []
        yield from self._at_once(waiting)

    def _needs_tiles(self, size: tuple[int, ...]) -> bool:
        if self.tiles is not None:
            return self.tiles and bool(np.greater(size, self.source_size).any())
        # Sorted, so that a photo on its side is no larger than it would be upright.
        return bool((np.divide(sorted(size), sorted(self.source_size)) >= MUCH_LARGER).any())

    def _probabilities(self, images: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        return (special.softmax(scores, axis=-1) for scores in self._scores(images))

    def _scores(self, images: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        remaining = iter(images)
        while batch := list(itertools.islice(remaining, self.batch_size)):
            stacked = np.stack(batch, dtype="float32")
            yield from forward(self.model, stacked, self.batch_size, alone=True)

    def _at_once(self, waiting: list[Any]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        found = self._scores(small for small, _ in waiting)
        for (small, size), scores in zip(waiting, found, strict=True):
            mask = np.empty(size, "uint8")
            for band in self._bands(0, *size):
                mask[band] = _enlarged(scores, size, band).argmax(axis=-1)
            yield small, mask

    def _bands(self, top: int, bottom: int, width: int) -> Iterator[slice]:
        step = max(_BAND_VALUES // (width * self.config.num_classes), 1)
        return (slice(start, min(start + step, bottom)) for start in range(top, bottom, step))

    def _in_tiles(self, pixels: np.ndarray, small: np.ndarray) -> np.ndarray:
        size = pixels.shape[:2]
        tile = height, width = tuple(np.minimum(size, self.source_size).tolist())
        tops, lefts = map(_starts, size, tile)
        parts = (pixels[y : y + height, x : x + width] for y in tops for x in lefts)
        found = self._probabilities(resize(part, self.config) for part in parts)
        whole = next(self._probabilities([small])) if self.tiles is None else None
        weights = np.outer(_fading(height), _fading(width))[..., None]

        mask, rows = np.empty(size, "uint8"), dict[int, list[np.ndarray]]()
        for top, next_top in itertools.pairwise([*tops, size[0]]):
            rows = {y: row for y, row in rows.items() if y + height > top}
            rows[top] = list(itertools.islice(found, len(lefts)))
            for band in self._bands(top, next_top, size[1]):  # No later tile reaches these.
                total = np.zeros((band.stop - band.start, size[1], self.config.num_classes), "f4")
                for y, row in rows.items():
                    own = slice(band.start - y, min(band.stop - y, height))
                    for x, probs in zip(lefts, row if own.start < own.stop else (), strict=False):
                        part = _enlarged(probs, tile, own) * weights[own]
                        total[: len(part), x : x + width] += part
                if whole is not None:
                    total *= (1 - _WHOLE_VIEW) / total.sum(axis=-1, keepdims=True)
                    total += _WHOLE_VIEW * _enlarged(whole, size, band)
                mask[band] = total.argmax(axis=-1)
        return mask


def _starts(length: int, tile: int) -> list[int]:
    count = math.ceil((length - tile) / (tile * (1 - _OVERLAP))) + 1
    return sorted(set(np.linspace(0, length - tile, count).round().astype(int).tolist()))


def _fading(length: int) -> np.ndarray:
    """A tile counts for less towards its edges, where it sees the least around a pixel."""
    places = np.arange(length, dtype="float32")
    return np.minimum(places, places[::-1]) + 1


def _enlarged(scores: np.ndarray, size: tuple[int, ...], band: slice) -> np.ndarray:
    """Returns a band of the rows that `(height, width, classes)` would have at another size."""
    height, width, classes = scores.shape
    if (height, width) == tuple(size):
        return scores[band]
    rows = _bilinear(height, size[0], np.arange(size[0])[band]) @ scores.reshape(height, -1)
    columns = rows.reshape(-1, width, classes).swapaxes(0, 1).reshape(width, -1)
    enlarged = _bilinear(width, size[1], np.arange(size[1])) @ columns
    return enlarged.reshape(size[1], -1, classes).swapaxes(0, 1)


def _bilinear(old: int, new: int, places: np.ndarray) -> sparse.csr_array:
    """Returns the weights of the old pixels in those of the new ones that are at `places`."""
    centres = np.clip((places + 0.5) * old / new - 0.5, 0, old - 1)
    before, rows = centres.astype(int), np.arange(len(places))
    shares = np.concatenate([1 - (centres - before), centres - before], dtype="float32")
    columns = np.concatenate([before, np.minimum(before + 1, old - 1)])
    return sparse.csr_array((shares, (np.tile(rows, 2), columns)), (len(places), old))
