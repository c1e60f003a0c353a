"""Images that can only be read from front to back: TFDS's, and a user's own tf.data set."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from keras_vit.backend import Tensor, TFDataset, fold, graph_function, tf, untuned
from keras_vit.data import decoding
from keras_vit.data.sources.base import ImageSource, Record
from keras_vit.images import Range, extremes_of, ranges

SHUFFLE_BYTES = 2**30  # The most that a shuffle holds in memory.
PROBE = 512  # Records that are read to tell whether a stream is sorted, and its pixel range.
FIRST = 16  # Records that stand for a stream in a digest. To read it through may take an hour.
MOST_HASHED = 100_000  # A longer stream is not read through just to hash it.


class ImageStream(ImageSource):
    """A `stream` of records `{"image": ..., "label": ...}`, with images encoded or decoded.

    `shuffled_files`, where the source has it, reads its files in an order set by a seed.
    """

    def __init__(
        self,
        stream: TFDataset,
        count: int,
        shuffled_files: Callable[[Tensor], TFDataset] | None = None,
    ) -> None:
        self.stream, self.count, self.shuffled_files = stream, count, shuffled_files
        self.is_quick_to_hash = count <= MOST_HASHED

    def __len__(self) -> int:
        return self.count

    def at(self, indices: np.ndarray) -> "ImageStream":
        subset = ImageStream(records_at(self.stream, indices, len(self)), len(indices))
        subset = subset._numbered_afresh() if "index" in self.stream.element_spec else subset
        return subset.with_hashes_of(self, indices)

    def indexed(self) -> "ImageStream":
        return self if "index" in self.stream.element_spec else self._numbered_afresh()

    def _numbered_afresh(self) -> "ImageStream":
        def with_index(index: Tensor, record: Record) -> Record:
            label = {"label": record["label"]} if self._has_class_indices else {}
            return {"index": index, "image": record["image"], **label}

        return ImageStream(self.stream.enumerate().map(graph_function(with_index)), self.count)

    def records(self, seed: Tensor | None = None) -> TFDataset:
        if seed is None:
            return self.stream
        with tf.init_scope():
            sizes = [len(x) if isinstance(x, bytes) else x.nbytes for x in self._first_images]
            capacity = max(2, min(len(self), int(SHUFFLE_BYTES / (np.mean(sizes) + 256))))
            passes = math.ceil(len(self) / capacity)
            needs_passes = passes > 1 and self._is_sorted

        def shuffle(records: TFDataset, number: Any) -> TFDataset:
            return _shuffle(records, capacity, fold(seed, number))

        if not needs_passes:
            return shuffle(self.shuffled_files(seed) if self.shuffled_files else self.stream, 0)
        # A buffer would see one class at a time. So the records are dealt at random into
        # groups that fit it, and the source is read once for each group.
        groups = tf.argsort(tf.random.stateless_uniform([len(self)], seed)) % passes
        return tf.data.Dataset.range(passes, output_type=tf.int32).flat_map(
            graph_function(lambda group: shuffle(_where(self.stream, groups == group), group))
        )

    def read(self, record: Record, window: decoding.Window) -> Tensor:
        image = record["image"]
        if image.dtype == tf.string:
            return decoding.decode_bytes(image, window, self.rescale)
        if image.shape.rank is None:
            image = tf.reshape(image, [tf.shape(image)[0], tf.shape(image)[1], -1])
        image = image[..., None] if image.shape.rank == 2 else image
        return decoding.rescaled(decoding.crop(image, window), self.rescale)

    def undecoded(self) -> Iterable[Any]:
        images = self.stream.map(graph_function(lambda record: record["image"]))
        return _Counted(untuned(images).as_numpy_iterator(), len(self))

    def extremes(self, of_floats: bool) -> Range | None:
        """Only of the first images."""
        if not of_floats:
            return self._deep_extremes
        arrays = (image for image in self._first_images if not isinstance(image, bytes))
        return ranges.overall(ranges.extremes(x) for x in arrays if x.dtype.kind == "f")

    def content(self) -> bytes:
        """Only of the first images."""
        return b"".join(map(_as_bytes, self._first_images))

    def repeats_itself(self) -> bool:
        """Whether a second reading begins as the first did."""
        again = (record["image"] for record in untuned(self.stream.take(FIRST)).as_numpy_iterator())
        return self.content() == b"".join(map(_as_bytes, again))

    @functools.cached_property
    def _first_images(self) -> list[Any]:
        return [record["image"] for record in untuned(self.stream.take(FIRST)).as_numpy_iterator()]

    @functools.cached_property
    def _deep_extremes(self) -> Range | None:
        if not any(map(extremes_of, self._first_images)):
            return None
        records = untuned(self.stream.take(PROBE)).as_numpy_iterator()
        return ranges.overall(filter(None, (extremes_of(record["image"]) for record in records)))

    @property
    def _has_class_indices(self) -> bool:
        spec = self.stream.element_spec.get("label")
        return isinstance(spec, tf.TensorSpec) and spec.dtype != tf.string and not spec.shape.rank

    @functools.cached_property
    def _is_sorted(self) -> bool:
        """Whether labels come in runs and never return, as they do from class folders."""
        labels = read_labels(self.stream.take(PROBE)) if self._has_class_indices else None
        if labels is None or labels.ndim != 1:
            return False
        runs = 1 + np.count_nonzero(np.diff(labels))
        return bool(runs == len(np.unique(labels)) and runs < len(labels))


@dataclasses.dataclass
class _Counted:
    """An iterator that knows its length, as a progress bar needs."""

    items: Iterator[Any]
    count: int

    def __iter__(self) -> Iterator[Any]:
        return self.items

    def __len__(self) -> int:
        return self.count


def records_at(stream: TFDataset, indices: np.ndarray, count: int) -> TFDataset:
    """Returns the records at these indices, of a stream that has `count`."""
    mask = np.zeros(count, bool)
    mask[indices] = True
    return _where(stream, mask)


def read_labels(stream: TFDataset) -> np.ndarray | None:
    """Reads a stream through, and returns its labels if it has any."""
    if "label" not in stream.element_spec:
        return None
    batches = stream.map(graph_function(lambda record: record["label"])).batch(4096)
    return np.concatenate(list(untuned(batches).as_numpy_iterator()) or [np.zeros(0, int)])


def _as_bytes(image: Any) -> bytes:
    return image if isinstance(image, bytes) else image.tobytes()


def _shuffle(records: TFDataset, capacity: int, seed: Tensor) -> TFDataset:
    """`Dataset.shuffle` mixes in the global seed, and fails on a tensor when that seed is 0."""
    parts = tf.nest.flatten(records.element_spec)
    shuffled = tf.raw_ops.ShuffleDataset(
        input_dataset=tf.data.experimental.to_variant(records),
        buffer_size=capacity,
        seed=seed[0],
        seed2=seed[1],
        output_types=[part.dtype for part in parts],
        output_shapes=[part.shape for part in parts],
        reshuffle_each_iteration=False,
    )
    return tf.data.experimental.from_variant(shuffled, records.element_spec)


def _where(records: TFDataset, mask: Any) -> TFDataset:
    flagged = tf.data.Dataset.zip(records, tf.data.Dataset.from_tensor_slices(mask))
    kept = flagged.filter(graph_function(lambda _, keep: keep))
    return kept.map(graph_function(lambda record, _: record))
