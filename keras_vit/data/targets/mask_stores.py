"""Masks that are decoded one at a time: from their files, or from a stream's records."""

import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from keras_vit.backend import Tensor, TFDataset, tf
from keras_vit.data.sources.base import Record
from keras_vit.data.targets.stores import LabelStore, StreamLabels
from keras_vit.images import label_maps, pictures, reading


class MaskFile(NamedTuple):
    """A mask's file or drawing, and how it is to be read."""

    source: str | label_maps.Drawing
    digest: int
    size: tuple[int, ...]  # Upright.
    turn: int
    table: dict[int, int]  # The class of each of its values,
    pixels: dict[int, int]  # and the pixels of each class.
    above: tuple["MaskFile", ...] = ()  # The image's other masks, which are laid on it in order.

    def read(self) -> np.ndarray:
        """Returns the upright class indices."""
        try:
            values = pictures.upright(label_maps.read(self.source).values, self.turn)
            classes = label_maps.classes_of(values, self.table)
        except Exception as error:  # Each decoder has its own exceptions for damage.
            raise ValueError(
                f"The mask {self.source} has changed since `data.load` checked it: "
                f"{reading.why_unreadable(error)}."
            ) from error
        for mask in self.above:
            other = mask.read()
            is_object = (other != 0) & (other != label_maps.IGNORED)
            classes = np.where(is_object | (classes == 0), other, classes)
        return classes

    def signature(self) -> tuple[Any, ...]:
        """Returns all that decides its classes. Runs store a hash of this."""
        others = (mask.signature() for mask in self.above)
        return (self.digest, self.turn, sorted(self.table.items()), *others)


class MaskFiles(LabelStore):
    """A file for each image."""

    def __init__(self, files: Sequence[MaskFile]) -> None:
        self.files = list(files)

    def at(self, indices: np.ndarray) -> Self:
        return type(self)([self.files[index] for index in indices])

    def read(self, record: Record) -> Tensor:
        index = record["index"]
        mask = tf.numpy_function(lambda i: self.files[i].read(), [index], tf.uint8, stateful=False)
        return tf.ensure_shape(mask, (None, None))

    def followed_by(self, others: Sequence[Self]) -> Self:
        return type(self)([file for store in (self, *others) for file in store.files])

    def signatures(self, weights: list[float]) -> Iterable[object]:
        return zip(self._readings(), weights, strict=True)

    def content(self) -> bytes:
        return os.fsencode(repr(self._readings()))

    def _readings(self) -> list[tuple[Any, ...]]:
        return [file.signature() for file in self.files]


class StreamMasks(StreamLabels):
    """Masks in a stream's records. `table` has the class of each value of those still encoded."""

    def __init__(self, stream: TFDataset, count: int, table: dict[int, int] | None = None) -> None:
        super().__init__(stream, count)
        self.table = table or {}
        self.values = None  # They are too many to hold, and may differ in size.

    def at(self, indices: np.ndarray) -> Self:
        subset = super().at(indices)
        subset.table = self.table
        return subset

    def read(self, record: Record) -> Tensor:
        """Decoding turns a photo upright, so its mask must turn too."""
        photo, mask = record["image"], record["label"]
        if photo.dtype != tf.string:
            return mask
        is_encoded = mask.dtype == tf.string

        def read(photo: bytes, stored: Any) -> np.ndarray:
            label_map = label_maps.read(stored) if is_encoded else label_maps.LabelMap(stored)
            plane = label_map._replace(values=np.atleast_3d(label_map.values)[..., 0])
            values = pictures.upright(label_map.values, label_maps.turns_for(plane, photo)[0])
            return label_maps.classes_of(values, self.table) if is_encoded else values

        dtype, planes = (tf.uint8, ()) if is_encoded else (mask.dtype, mask.shape[2:])
        upright = tf.numpy_function(read, [photo, mask], dtype, stateful=False)
        return tf.ensure_shape(upright, (None, None, *planes))

    def _lookup(self) -> list[tuple[int, int]]:
        return sorted(self.table.items())
