"""Where a split's labels are: in an array, or in the records of a stream."""

import abc
import functools
import hashlib
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
from scipy import sparse

from keras_vit.backend import Tensor, TFDataset, tf, untuned
from keras_vit.data.sources import streams
from keras_vit.data.sources.base import Record, captured


class LabelStore(abc.ABC):
    """Holds a label for each image, whatever it means."""

    is_streamed = False  # Whether labels are seen only as they pass with their images.

    @property
    def values(self) -> Any:
        """The labels as one array, which may be sparse, or `None` if they are no array."""
        return None

    @property
    def shape(self) -> tuple[int | None, ...] | None:
        """The shape of one label, where there are labels and that is known."""
        return None

    def dense(self) -> np.ndarray | None:
        """Returns `values` as a NumPy array."""
        return self.values

    def sample(self) -> Any:
        """Returns as many of `values` as are cheap to read."""
        return self.values

    def loaded(self) -> Any:
        """Returns `values`, if they are in memory already."""
        return self.values

    @abc.abstractmethod
    def at(self, indices: np.ndarray) -> Self:
        """Returns the labels of the images at these indices."""

    @abc.abstractmethod
    def read(self, record: Record) -> Tensor | None:
        """Returns a record's label, inside a `tf.data` function."""

    def followed_by(self, others: Sequence[Self]) -> Self:
        """Returns these labels, and then those of the others. A stream's cannot be joined."""
        raise NotImplementedError

    # Stored runs have recorded hashes of these two, so their values must not change.

    @abc.abstractmethod
    def signatures(self, weights: list[float]) -> Iterable[object]:
        """Returns a value for each image that changes with its label or its sample weight."""

    def content(self) -> bytes:
        """Returns bytes that change when labels do that are not among the `values`."""
        return b""


class ArrayLabels(LabelStore):
    """An array with a row for each image, a sparse matrix, or `None` for no labels."""

    def __init__(self, array: Any) -> None:
        self.array = array

    @property
    def values(self) -> Any:
        return self.array

    @property
    def shape(self) -> tuple[int | None, ...] | None:
        return None if self.array is None else self.array.shape[1:]

    def dense(self) -> np.ndarray | None:
        if sparse.issparse(self.array):  # With thousands of classes it is large, so made late.
            self.array = self.array.toarray()
        return self.array

    def at(self, indices: np.ndarray) -> Self:
        return type(self)(None if self.array is None else self.array[indices])

    def read(self, record: Record) -> Tensor | None:
        if self.array is None:
            return None
        index = record["index"]
        if not sparse.issparse(self.array):
            return tf.gather(captured(self.array), index)
        starts, classes = captured(self.array.indptr), captured(self.array.indices)
        present = classes[starts[index] : starts[index + 1]]
        ones = tf.ones_like(present, tf.float32)
        return tf.scatter_nd(present[:, None], ones, self.array.shape[1:])

    def followed_by(self, others: Sequence[Self]) -> Self:
        arrays = [store.array for store in (self, *others)]
        if any(map(sparse.issparse, arrays)):
            return type(self)(sparse.vstack(list(map(sparse.csr_array, arrays)), "csr"))
        return type(self)(None if self.array is None else np.concatenate(arrays))

    def signatures(self, weights: list[float]) -> Iterable[object]:
        labels: Iterable[object]
        if self.array is None:
            labels = [None] * len(weights)
        elif self.array.ndim == 2:  # The same rows may be dense at one time, and sparse at another.
            rows = sparse.csr_array(self.array.astype("float64"))
            spans = itertools.starmap(slice, itertools.pairwise(rows.indptr))
            labels = ((rows.indices[span].tolist(), rows.data[span].tolist()) for span in spans)
        else:
            labels = map(_digest, self.array)
        return zip(labels, weights, strict=True)


class StreamLabels(LabelStore):
    """The "label" of each of a stream's `count` records, if they have one."""

    is_streamed = True

    def __init__(self, stream: TFDataset, count: int) -> None:
        self.stream, self.count = stream, count

    @functools.cached_property
    def values(self) -> np.ndarray | None:
        """The first use reads through the stream."""
        return streams.read_labels(self.stream)

    @property
    def shape(self) -> tuple[int | None, ...] | None:
        shape = getattr(self.stream.element_spec.get("label"), "shape", None)
        return None if shape is None or shape.rank is None else tuple(shape)

    def sample(self) -> np.ndarray | None:
        return streams.read_labels(self.stream.take(streams.PROBE))

    def loaded(self) -> np.ndarray | None:
        return vars(self).get("values")

    def at(self, indices: np.ndarray) -> Self:
        subset = type(self)(streams.records_at(self.stream, indices, self.count), len(indices))
        if (values := self.loaded()) is not None:
            subset.values = values[indices]
        return subset

    def read(self, record: Record) -> Tensor | None:
        return record.get("label")

    def signatures(self, weights: list[float]) -> Iterable[object]:
        """Only of the first records."""
        for record in untuned(self.stream.take(streams.FIRST)).as_numpy_iterator():
            yield _digest(record.get("label")), _digest(record.get("weight")), self._lookup()

    def _lookup(self) -> list[tuple[int, int]]:
        """Returns the table, if any, that the stored labels are read through."""
        return []


def _digest(value: Any) -> bytes | None:
    """Returns a label's digest, whichever type of number holds it."""
    if value is not None and not isinstance(value, bytes):
        value = np.asarray(value, "<f8").tobytes()
    return value and hashlib.sha256(value).digest()
