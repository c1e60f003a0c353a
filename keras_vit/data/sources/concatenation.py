"""Two sources of any kinds, read as one."""

import itertools
from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from keras_vit.backend import Tensor, TFDataset, fold, graph_function, tf
from keras_vit.config import ModelConfig
from keras_vit.data import decoding
from keras_vit.data.sources.base import ImageSource, Record, permutation


class ConcatenatedImages(ImageSource):
    """The images of one source, and then those of another."""

    def __init__(self, first: ImageSource, second: ImageSource) -> None:
        self.first, self.second = first.indexed(), second.indexed()
        self.common_channels: int | None = None  # Set if the two give different kinds of pixels.
        self._parts = (first, second)  # As they were given, with any hashes that they have.
        self.is_quick_to_hash = first.is_quick_to_hash

    def __len__(self) -> int:
        return len(self.first) + len(self.second)

    def at(self, indices: np.ndarray) -> ImageSource:
        own, rest = np.split(indices, [np.searchsorted(indices, len(self.first))])
        return ConcatenatedImages(self.first.at(own), self.second.at(rest - len(self.first)))

    def records(self, seed: Tensor | None = None) -> TFDataset:
        """The sources' records differ in kind, so each of these has a place for one of either."""
        turns = tf.repeat(tf.range(2, dtype=tf.int64), [len(self.first), len(self.second)])
        if seed is not None:
            turns = tf.gather(turns, permutation(len(self), seed))
        first = self.first.records(None if seed is None else fold(seed, 0))
        second = self.second.records(None if seed is None else fold(seed, 1))

        def of_first(record: Record) -> Record:
            index = tf.cast(record["index"], tf.int64)
            return {"index": index, "first": record, "second": _blank(second)}

        def of_second(record: Record) -> Record:
            index = tf.cast(record["index"], tf.int64) + len(self.first)
            return {"index": index, "first": _blank(first), "second": record}

        return tf.data.Dataset.choose_from_datasets(
            [first.map(graph_function(of_first)), second.map(graph_function(of_second))],
            tf.data.Dataset.from_tensor_slices(turns),
        )

    def read(self, record: Record, window: decoding.Window) -> Tensor:
        def read_part(name: str) -> Tensor:
            image = getattr(self, name).read(record[name], window)
            if self.common_channels:
                image = decoding.with_channels(tf.cast(image, tf.float32), self.common_channels)
            return image

        is_first = record["index"] < len(self.first)
        return tf.cond(is_first, lambda: read_part("first"), lambda: read_part("second"))

    def undecoded(self) -> Iterable[Any]:
        return itertools.chain(self.first.undecoded(), self.second.undecoded())

    def for_model(self, config: ModelConfig) -> Self:
        both = type(self)(self.first.for_model(config), self.second.for_model(config))
        first, second = both.first.decoded().element_spec, both.second.decoded().element_spec
        if (first.dtype, first.shape[-1]) != (second.dtype, second.shape[-1]):
            both.common_channels = config.channels
        return both

    def hashes(self) -> np.ndarray:
        return np.concatenate([part.hashes() for part in self._parts])

    def content(self) -> bytes:
        return bytes(self.first.content()) + bytes(self.second.content())


def _blank(records: TFDataset) -> Tensor:
    """Returns an empty record that has the static shapes of these."""

    def empty(spec: Tensor) -> Tensor:
        shape = [] if spec.shape.rank is None else [side or 0 for side in spec.shape]
        return tf.raw_ops.PlaceholderWithDefault(
            input=tf.zeros(shape, spec.dtype), shape=spec.shape
        )

    return tf.nest.map_structure(empty, records.element_spec)
