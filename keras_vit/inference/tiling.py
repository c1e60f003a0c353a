"""Masks at each image's own size. Probabilities are held only for the current rows of tiles."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from scipy import sparse, special

from keras_vit.config import ModelConfig, checks
from keras_vit.data import tiles as tile_layout
from keras_vit.images import each_image, rescale_for, resize
from keras_vit.inference.predict import outputs_for_pixels

MUCH_LARGER = 2.5  # An image is tiled where a side is this many times that of the training images.
_WHOLE_IMAGE_WEIGHT = 0.48  # Just under half, so that confident tiles win a tie.
_BAND_VALUES = 2**23  # The most values that are upsampled at once.


def whole_images(images: Any, config: ModelConfig) -> Iterator[np.ndarray]:
    """Yields each of a user's images at its full size."""
    return each_image(images, config.channels, rescale_for(config, images))


class Segmenter:
    """Runs a segmentation model, or an export of one, on images of any size."""

    def __init__(
        self,
        model: Any,
        config: ModelConfig,
        source_size: tuple[int, int],
        batch_size: int,
        tiles: bool | None = None,
        probabilities: bool = False,
    ) -> None:
        self.model, self.config, self.source_size = model, config, source_size
        self.batch_size = checks.integer("batch_size", batch_size)
        self.tiles = None if tiles is None else checks.flag("tiles", tiles)
        self.probabilities = checks.flag("probabilities", probabilities)

    def each(self, images: Iterable[np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields each image at the model's size, and its mask or its probabilities at its own."""
        pending: list[tuple[np.ndarray, tuple[int, ...]]] = []
        for pixels in images:
            small = np.array(resize(pixels, self.config))
            if self._needs_tiles(pixels.shape[:2]):
                yield from self._untiled(pending)
                pending = []
                yield small, self._tiled(pixels, small)
                continue
            pending.append((small, pixels.shape[:2]))
            if len(pending) == self.batch_size:
                yield from self._untiled(pending)
                pending = []
        yield from self._untiled(pending)

    def _needs_tiles(self, size: tuple[int, ...]) -> bool:
        if self.tiles is not None:
            return self.tiles and bool(np.greater(size, self.source_size).any())
        # Sorted, so that a photo on its side is no larger than it would be upright.
        return bool((np.divide(sorted(size), sorted(self.source_size)) >= MUCH_LARGER).any())

    def _probabilities(self, images: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        return (special.softmax(logits, axis=-1) for logits in self._logits(images))

    def _logits(self, images: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        return outputs_for_pixels(self.model, images, self.batch_size)

    def _untiled(self, pending: list[Any]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        outputs = self._logits(small for small, _ in pending)
        for (small, size), logits in zip(pending, outputs, strict=True):
            result = self._empty(size)
            for band in self._bands(0, *size):
                scores = _upsampled(logits, size, band)
                result[band] = (
                    special.softmax(scores, -1) if self.probabilities else scores.argmax(-1)
                )
            yield small, result

    def _empty(self, size: tuple[int, ...]) -> np.ndarray:
        if self.probabilities:
            return np.empty((*size, self.config.num_classes), "float32")
        return np.empty(size, "uint8")

    def _bands(self, top: int, bottom: int, width: int) -> Iterator[slice]:
        step = max(_BAND_VALUES // (width * self.config.num_classes), 1)
        return (slice(start, min(start + step, bottom)) for start in range(top, bottom, step))

    def _tiled(self, pixels: np.ndarray, small: np.ndarray) -> np.ndarray:
        size = pixels.shape[:2]
        tile = tuple(np.minimum(size, self.source_size).tolist())
        height, width = tile
        tops, lefts = map(tile_layout.tile_starts, size, tile)
        crops = (pixels[y : y + height, x : x + width] for y in tops for x in lefts)
        tile_probs = self._probabilities(resize(crop, self.config) for crop in crops)
        whole = next(self._probabilities([small])) if self.tiles is None else None
        weights = np.outer(_blend_weights(height), _blend_weights(width))[..., None]

        result = self._empty(size)
        rows: dict[int, list[np.ndarray]] = {}  # The rows of tiles still needed, by their top.
        for top, next_top in itertools.pairwise([*tops, size[0]]):
            rows = {y: row for y, row in rows.items() if y + height > top}
            rows[top] = list(itertools.islice(tile_probs, len(lefts)))
            for band in self._bands(top, next_top, size[1]):  # No later tile reaches these.
                total = np.zeros((band.stop - band.start, size[1], self.config.num_classes), "f4")
                for y, row in rows.items():
                    in_tile = slice(band.start - y, min(band.stop - y, height))
                    if in_tile.start >= in_tile.stop:
                        continue
                    for x, probs in zip(lefts, row, strict=False):
                        part = _upsampled(probs, tile, in_tile) * weights[in_tile]
                        total[: len(part), x : x + width] += part
                total /= total.sum(axis=-1, keepdims=True)
                if whole is not None:
                    total += _WHOLE_IMAGE_WEIGHT * (_upsampled(whole, size, band) - total)
                result[band] = total if self.probabilities else total.argmax(axis=-1)
        return result


def _blend_weights(length: int) -> np.ndarray:
    """A tile counts for less towards its edges, where it sees the least around a pixel."""
    indices = np.arange(length, dtype="float32")
    return np.minimum(indices, indices[::-1]) + 1


def _upsampled(maps: np.ndarray, size: tuple[int, ...], band: slice) -> np.ndarray:
    """Resizes `(height, width, classes)` to `size`, computing only the rows in `band`."""
    height, width, classes = maps.shape
    if (height, width) == tuple(size):
        return maps[band]
    rows = _bilinear(height, size[0], np.arange(size[0])[band]) @ maps.reshape(height, -1)
    columns = rows.reshape(-1, width, classes).swapaxes(0, 1).reshape(width, -1)
    upsampled = _bilinear(width, size[1], np.arange(size[1])) @ columns
    return upsampled.reshape(size[1], -1, classes).swapaxes(0, 1)


def _bilinear(old: int, new: int, indices: np.ndarray) -> sparse.csr_array:
    """Returns the rows at `indices` of the `(new, old)` bilinear interpolation matrix."""
    centres = np.clip((indices + 0.5) * old / new - 0.5, 0, old - 1)
    before, rows = centres.astype(int), np.arange(len(indices))
    weights = np.concatenate([1 - (centres - before), centres - before], dtype="float32")
    columns = np.concatenate([before, np.minimum(before + 1, old - 1)])
    return sparse.csr_array((weights, (np.tile(rows, 2), columns)), (len(indices), old))
