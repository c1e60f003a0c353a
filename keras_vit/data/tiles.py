"""Cuts large images into overlapping tiles. A detector of small objects trains on those."""

import math
from collections.abc import Sequence

import numpy as np

from keras_vit.backend import Tensor, tf
from keras_vit.config import ModelConfig, feature_stride
from keras_vit.data import decoding
from keras_vit.data.sources.base import Record, captured
from keras_vit.data.sources.files import FileInfo, ImageFiles
from keras_vit.data.splits import Split
from keras_vit.data.targets.boxes import Boxes, BoxLists
from keras_vit.images import boxes

OVERLAP = 0.25  # The least share of a tile that its neighbour covers too.
# The side of a small box, in patches: what a model's size aims for, and the least without tiles.
WANTED_SIDE, LEAST_SIDE = 1.25, 0.75
_SMALL = 0.05  # The share of the boxes that count as small.
_FEW = 50  # A class with fewer boxes counts for less in `small_side`.
_WORTH_TILING = 1.5  # Times a tile's side.


def tile_starts(length: int, tile: int) -> list[int]:
    """Returns where each tile begins along one side of an image."""
    count = math.ceil((length - tile) / (tile * (1 - OVERLAP))) + 1
    return sorted(set(np.linspace(0, length - tile, count).round().astype(int).tolist()))


def tile_windows(size: Sequence[int], tile: Sequence[int]) -> np.ndarray:
    """Returns the top, left, height and width of each of an image's tiles."""
    height, width = np.minimum(size, tile).tolist()
    tops, lefts = tile_starts(size[0], height), tile_starts(size[1], width)
    return np.array([(top, left, height, width) for top in tops for left in lefts])


def small_side(targets: Boxes) -> float:
    """Returns a small box's side as a share of its image's. Both are geometric means.

    Each class counts alike, as it does in the mAP, unless it has only a few boxes.
    """
    objects = targets.store.rows[targets.store.rows[:, 5] == 0]
    if not len(objects):
        return 1.0
    sides, labels = boxes.area(objects) ** 0.5, objects[:, 4].astype(int)
    order = np.argsort(sides)
    weights = np.cumsum(1 / np.maximum(np.bincount(labels), _FEW)[labels[order]])
    return float(sides[order[np.searchsorted(weights, _SMALL * weights[-1])]])


def tile_size(split: Split, config: ModelConfig) -> tuple[int, int] | None:
    """Returns the tiles' height and width, if shrinking whole photos would hide their objects."""
    targets = split.targets
    if not isinstance(targets, Boxes) or not isinstance(split.images, ImageFiles):
        return None
    if isinstance(split.images, Tiles):
        return split.images.tile
    patches = math.sqrt(math.prod(config.image_size)) / feature_stride(config)
    if small_side(targets) * patches >= LEAST_SIDE or not (usual := targets.usual_size()):
        return None
    pixels = small_side(targets) * math.sqrt(math.prod(usual))
    shrinking = max(pixels / (WANTED_SIDE * feature_stride(config)), 1)
    height, width = (round(side * shrinking) for side in config.image_size)
    return (height, width) if max(np.divide(usual, (height, width))) >= _WORTH_TILING else None


class Tiles(ImageFiles):
    """A window of each file."""

    def __init__(
        self,
        paths: Sequence[str],
        infos: Sequence[FileInfo],
        windows: np.ndarray,
        tile: tuple[int, int],
    ) -> None:
        super().__init__(paths, infos)
        self.windows, self.tile = windows, tile

    @classmethod
    def of(cls, files: ImageFiles, windows: np.ndarray, tile: tuple[int, int]) -> "Tiles":
        """Returns these files' windows."""
        tiles = cls(files.paths, files.infos, windows, tile)
        tiles.shared_range = files.shared_range
        return tiles

    def at(self, indices: np.ndarray) -> "Tiles":
        return Tiles.of(super().at(indices), self.windows[indices], self.tile)

    def read(self, record: Record, window: decoding.Window) -> Tensor:
        own = tf.gather(captured(self.windows.astype("int32")), record["index"])
        return decoding.crop(super().read(record, decoding.Window(lambda _: own)), window)


def for_training(split: Split, config: ModelConfig) -> Split:
    """Returns a split as it is or, if it needs tiles, each image whole and then in tiles.

    An image gives all its tiles that show an object, and as many others, or one if that is more.
    """
    if isinstance(split.images, Tiles) or not (tile := tile_size(split, config)):
        return split
    assert isinstance(split.targets, Boxes) and isinstance(split.images, ImageFiles)
    store, random = split.targets.store, np.random.RandomState(0)
    assert store.sizes is not None
    least_area = (LEAST_SIDE * feature_stride(config)) ** 2 / math.prod(config.image_size)
    parts = []
    for index, (own, size) in enumerate(zip(store.lists, store.sizes, strict=True)):
        windows = tile_windows(size, tile)
        is_visible = (boxes.area(own) >= least_area) | (len(windows) == 1)  # Tiles find the rest.
        parts.append((index, np.array([0, 0, *size]), own[is_visible]))
        tiles = [(index, x, _seen_in(own, size, x)) for x in windows] if len(windows) > 1 else []
        filled = [part for part in tiles if (part[2][:, 5] == 0).any()]
        empty = [part for part in tiles if not (part[2][:, 5] == 0).any()]
        parts += filled + [empty[i] for i in random.permutation(len(empty))[: len(filled) or 1]]
    indices, windows = (np.array([part[column] for part in parts]) for column in (0, 1))
    targets = Boxes(BoxLists([part[2] for part in parts], windows[:, 2:]), split.class_names)
    images = Tiles.of(split.images.at(indices), windows, tile)
    return Split(images, targets, None if split.weights is None else split.weights[indices])


def _seen_in(rows: np.ndarray, size: np.ndarray, window: np.ndarray) -> np.ndarray:
    """Returns an image's boxes as a window of it shows them."""
    corners = rows[:, :4] * boxes.scale_of(size) - boxes.scale_of(window[:2])
    corners /= boxes.scale_of(window[2:])
    seen = np.hstack([corners.clip(0, 1), rows[:, 4:]])
    seen[boxes.area(seen) < boxes.LEAST_VISIBLE * boxes.area(corners), 5] = 1
    return seen[boxes.area(seen) > 0]
