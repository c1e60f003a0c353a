"""Boxes in images of any size, which a detector sees whole or also in tiles."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from keras_vit.config import ModelConfig, checks
from keras_vit.data import tiles
from keras_vit.images import boxes, resize
from keras_vit.inference.predict import outputs_for_pixels
from keras_vit.tasks import decode_boxes, suppressed

_EDGE = 0.01  # A box that ends within this share of a tile's edge is cut off by it.
_PREVIEW_SIDE = 800

Size = tuple[int, ...]


class _Seen(NamedTuple):
    """All that is needed of an image, so that only one is held at its full size."""

    resized: np.ndarray
    preview: np.ndarray
    size: Size
    in_tiles: list[np.ndarray]


class Detector:
    """Runs a detection model, or an export of one. With a `tile`, larger images are tiled."""

    def __init__(
        self, model: Any, config: ModelConfig, batch_size: int, tile: tuple[int, int] | None
    ) -> None:
        self.model, self.config, self.tile = model, config, tile
        self.batch_size = checks.integer("batch_size", batch_size)

    def each(self, images: Iterable[np.ndarray]) -> Iterator[tuple[np.ndarray, Size, np.ndarray]]:
        """Yields a small copy of each image, its size, and its rows of `images.boxes`."""
        seen, waiting = itertools.tee(map(self._seen, images))
        wholes = self._boxes(image.resized for image in seen)
        for image, found in zip(waiting, wholes, strict=True):
            if self.tile and image.in_tiles:  # The tiles have seen the small objects better.
                least = np.divide(self.tile, image.size) * (tiles.OVERLAP - 2 * _EDGE)
                is_large = (found[:, [3, 2]] - found[:, [1, 0]] > least).any(axis=1)
                found = suppressed(np.concatenate([found[is_large], *image.in_tiles]))
            yield image.preview, image.size, found

    def _seen(self, pixels: np.ndarray) -> _Seen:
        size, step = pixels.shape[:2], -(-max(pixels.shape[:2]) // _PREVIEW_SIDE)
        windows, in_tiles = tiles.tile_windows(size, self.tile or size), []
        if len(windows) > 1:
            crops = (pixels[y : y + height, x : x + width] for y, x, height, width in windows)
            found = self._boxes(resize(crop, self.config) for crop in crops)
            in_tiles = [_in_image(*pair, size) for pair in zip(found, windows, strict=True)]
        return _Seen(resize(pixels, self.config), pixels[::step, ::step].copy(), size, in_tiles)

    def _boxes(self, images: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        return map(decode_boxes, outputs_for_pixels(self.model, images, self.batch_size))


def _in_image(found: np.ndarray, window: np.ndarray, size: Size) -> np.ndarray:
    """Places a tile's boxes in its image, without those that a neighbour sees more of."""
    top, left, height, width = window
    has_neighbour = np.array([left > 0, top > 0, left + width < size[1], top + height < size[0]])
    is_cut = has_neighbour & (np.abs(found[:, :4] - [0, 0, 1, 1]) < _EDGE)
    extents = np.tile(found[:, 2:4] - found[:, :2], 2)
    corners = found[:, :4] * boxes.scale_of(window[2:]) + boxes.scale_of(window[:2])
    # An object that no tile shows whole is better found in the whole image.
    scores = np.where(is_cut.any(axis=1), found[:, 5] / 2, found[:, 5])
    placed = np.column_stack([corners / boxes.scale_of(size), found[:, 4], scores])
    return placed[~(is_cut & (extents < tiles.OVERLAP - 2 * _EDGE)).any(axis=1)]
