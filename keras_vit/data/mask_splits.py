"""Splits whose labels are masks."""

import collections
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from keras_vit.backend import Tensor, graph_function, tf, untuned
from keras_vit.config import ModelConfig
from keras_vit.data import decoding
from keras_vit.data.augmentation.augmenter import Augmenter
from keras_vit.data.splits import ArraySplit, FileInfo, FileSplit, ReadableSplit, Split
from keras_vit.images import label_maps, pictures, reading

_PROBE = 64  # The masks of a stream that are read to describe it.


class Mask(NamedTuple):
    """A mask's file, and how it is to be read."""

    path: str
    digest: int
    size: tuple[int, ...]  # Upright.
    turn: int
    table: dict[int, int]  # The class of each of its values,
    pixels: dict[int, int]  # and the pixels of each class.

    def read(self) -> np.ndarray:
        """Returns the upright class indices."""
        try:
            values = pictures.upright(label_maps.read(self.path).values, self.turn)
            return label_maps.classes_of(values, self.table)
        except Exception as error:  # Each decoder has its own exceptions for damage.
            raise ValueError(
                f"The mask {self.path} has changed since `data.load` checked it: "
                f"{reading.why_unreadable(error)}."
            ) from error


class MaskSplit(FileSplit):
    """Image files, each with the file of its mask."""

    stated_task = "segmentation"

    def __init__(
        self,
        paths: Sequence[str],
        found: Sequence[FileInfo],
        masks: Sequence[Mask],
        class_names: list[str],
        groups: np.ndarray | None = None,
    ) -> None:
        super().__init__(paths, found, None, class_names, groups)
        self.masks = list(masks)

    @classmethod
    def joined(cls, splits: Sequence[FileSplit]) -> "MaskSplit":
        files = FileSplit.joined(splits)
        masks = [mask for split in splits if isinstance(split, cls) for mask in split.masks]
        return cls(files.paths, files.found, masks, files.class_names)

    def at(self, indices: np.ndarray) -> "MaskSplit":
        files, masks = super().at(indices), [self.masks[index] for index in indices]
        split = MaskSplit(files.paths, files.found, masks, self.class_names, files.groups)
        split.weights = files.weights
        return split

    def _label(self, index: Tensor) -> Tensor:
        mask = tf.numpy_function(lambda i: self.masks[i].read(), [index], tf.uint8, stateful=False)
        return tf.ensure_shape(mask, (None, None))

    def content(self) -> bytes:
        readings = ((mask.digest, mask.turn, sorted(mask.table.items())) for mask in self.masks)
        return super().content() + os.fsencode(repr(list(readings)))


class Survey(NamedTuple):
    """The usual height and width of a split's masks, and the pixels that have each value."""

    size: tuple[int, int]
    pixels: collections.Counter[int]


def survey(*splits: Split) -> Survey:
    """Describes the splits' masks. Of a stream it reads only the first few."""
    sizes, pixels = [], collections.Counter[int]()
    for size, counts in itertools.chain(*map(_each_mask, splits)):
        sizes.append(size)
        pixels.update(counts)
    height, width = np.median(sizes, axis=0).round().astype(int).tolist()
    return Survey((height, width), pixels)


def _each_mask(split: Split) -> Iterator[tuple[tuple[int, ...], dict[int, int]]]:
    assert isinstance(split, ReadableSplit)
    if isinstance(split, MaskSplit):
        return ((mask.size, mask.pixels) for mask in split.masks)
    first = (mask for _, mask in whole_pairs(split, _PROBE))
    masks = split.stored_labels if isinstance(split, ArraySplit) else first
    return ((mask.shape[:2], label_maps.count_values(mask)) for mask in masks)


def whole_pairs(split: ReadableSplit, count: int = -1) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields images and their masks, in stored order and at their own sizes."""
    read = graph_function(lambda record: read_pair(split, record))
    yield from untuned(split.one_pass(None).take(count).map(read).prefetch(2)).as_numpy_iterator()


def read_pair(split: ReadableSplit, record: Tensor) -> tuple[Tensor, Tensor]:
    """Returns a record's whole image and its mask, having checked that they are of one size."""
    image, mask = split.read(record, decoding.Window())
    sizes = tf.shape(image)[:2], tf.shape(mask)[:2]
    message = ["An image of", sizes[0], "has a mask of", sizes[1], ". They must be of one size."]
    is_alike = tf.reduce_all(sizes[0] == sizes[1])
    with tf.control_dependencies([tf.raw_ops.Assert(condition=is_alike, data=message)]):
        return tf.identity(image), tf.identity(mask)


def moved(
    mask: Tensor,
    image: Tensor,
    window: decoding.Window,
    config: ModelConfig,
    augmenter: Augmenter,
    seed: Tensor,
) -> Tensor:
    """Crops, resizes and augments a mask as its image will be, and mixes none of its values."""
    planes = tf.cast(mask if mask.shape.rank == 3 else mask[..., None], tf.float32)
    if (box := window.box) is not None:
        planes = decoding.crop(planes, decoding.Window(lambda _: box(tf.shape(image))))
    shape = (*config.image_size, planes.shape[-1])
    planes = tf.ensure_shape(tf.image.resize(planes, config.image_size, "nearest"), shape)
    planes = tf.cast(tf.ensure_shape(augmenter.on_mask(planes, seed), shape), mask.dtype)
    return planes if mask.shape.rank == 3 else planes[..., 0]
