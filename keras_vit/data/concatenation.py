"""Two splits of any kinds, read as one."""

import numpy as np

from keras_vit.backend import Tensor, TFDataset, fold, graph_function, tf
from keras_vit.config import ModelConfig
from keras_vit.data import decoding
from keras_vit.data.splits import ReadableSplit


class ConcatenatedSplit(ReadableSplit):
    """The images of one split, and then those of another. Give it labels with `relabelled`."""

    def __init__(self, first: ReadableSplit, second: ReadableSplit) -> None:
        self.first, self.second = first, second
        self.class_names, self.labels = [], None
        self.common_channels: int | None = None  # Set if the two give different kinds of pixels.

    def __len__(self) -> int:
        return len(self.first) + len(self.second)

    def at(self, indices: np.ndarray) -> ReadableSplit:
        own, rest = np.split(indices, [np.searchsorted(indices, len(self.first))])
        return ConcatenatedSplit(self.first.at(own), self.second.at(rest - len(self.first)))

    def relabelled(self, rows: np.ndarray) -> ReadableSplit:
        own, rest = np.split(rows, [len(self.first)])
        return ConcatenatedSplit(self.first.relabelled(own), self.second.relabelled(rest))

    def for_model(self, config: ModelConfig) -> ReadableSplit:
        pool = ConcatenatedSplit(self.first.for_model(config), self.second.for_model(config))
        if _kind_of_pixels(pool.first) != _kind_of_pixels(pool.second):
            pool.common_channels = config.channels
        return pool

    def digests(self) -> list[int]:
        return self.first.digests() + self.second.digests()

    def content(self) -> bytes:
        return bytes(self.first.content()) + bytes(self.second.content())

    def one_pass(self, seed: Tensor | None) -> TFDataset:
        """The splits' records differ in kind, so each of these has a place for one of either."""
        turns = tf.repeat(tf.range(2, dtype=tf.int64), [len(self.first), len(self.second)])
        if seed is not None:
            draws = tf.random.stateless_uniform([len(self)], seed, dtype=tf.float64)
            turns = tf.gather(turns, tf.argsort(draws, stable=True))
        first = self.first.one_pass(None if seed is None else fold(seed, 0))
        second = self.second.one_pass(None if seed is None else fold(seed, 1))

        def of_first(record: Tensor) -> dict[str, Tensor]:
            return {"is_first": True, "first": record, "second": _blank(second)}

        def of_second(record: Tensor) -> dict[str, Tensor]:
            return {"is_first": False, "first": _blank(first), "second": record}

        return tf.data.Dataset.choose_from_datasets(
            [first.map(graph_function(of_first)), second.map(graph_function(of_second))],
            tf.data.Dataset.from_tensor_slices(turns),
        )

    def read(self, record: Tensor, window: decoding.Window) -> tuple[Tensor, Tensor | None]:
        def of_part(name: str) -> tuple[Tensor, Tensor | None]:
            image, label = getattr(self, name).read(record[name], window)
            if self.common_channels:
                image = decoding.with_channels(tf.cast(image, tf.float32), self.common_channels)
            return image, label

        return tf.cond(record["is_first"], lambda: of_part("first"), lambda: of_part("second"))


def _kind_of_pixels(split: ReadableSplit) -> tuple[object, int | None]:
    read = graph_function(lambda record: split.read(record, decoding.Window())[0])
    spec = split.one_pass(None).map(read).element_spec
    return spec.dtype, spec.shape[-1]


def _blank(records: TFDataset) -> Tensor:
    """Returns an empty record that has the static shapes of these."""

    def empty(spec: Tensor) -> Tensor:
        shape = [] if spec.shape.rank is None else [side or 0 for side in spec.shape]
        return tf.raw_ops.PlaceholderWithDefault(
            input=tf.zeros(shape, spec.dtype), shape=spec.shape
        )

    return tf.nest.map_structure(empty, records.element_spec)
