"""Passes each batch of any source that Keras takes through a check, as it is drawn."""

import contextlib
import copy
import dataclasses
import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from keras_vit.backend import graph_function, is_tf_dataset, tf
from keras_vit.config import ModelConfig
from keras_vit.images import as_array, check_range

_ENOUGH_IMAGES = 8  # To judge the range of a data set by. Any one of them may be dark.


class BadBatchError(ValueError):
    """A check refused a batch. Its name finds the message again in TensorFlow's own errors."""


class PixelCheck:
    """Refuses pixels that do not run from 0 to 255, judging all that it has seen together."""

    def __init__(self, config: ModelConfig) -> None:
        self.config, self.count = config, 0
        self.extremes: np.ndarray | None = None

    def add(self, pixels: np.ndarray, count: int) -> None:
        """Takes the pixels of `count` more images, or just the lowest and the highest of them."""
        if not pixels.size or pixels.dtype.kind not in "iuf":
            return
        earlier = [] if self.extremes is None else list(self.extremes)
        values = np.array([pixels.min(), pixels.max(), *earlier])
        self.extremes = np.array([values.min(), values.max()])
        self.count += int(count) if pixels.any() else 0
        if self.count >= _ENOUGH_IMAGES:
            self.finish()

    def finish(self) -> None:
        """Judges the images so far, however few they are."""
        if self.extremes is not None:
            check_range(self.extremes, self.config)


@dataclasses.dataclass
class _BatchCheck:
    pixels: PixelCheck | None
    read_labels: Callable[[np.ndarray], np.ndarray] | None

    def __call__(self, batch: Any) -> Any:
        parts: list[Any] = list(batch) if isinstance(batch, tuple | list) else [batch]
        if self.pixels is not None and hasattr(parts[0], "shape"):
            self.see(as_array(parts[0]), len(parts[0]))
        if self.read_labels is None or len(parts) < 2 or parts[1] is None:
            return batch
        labels = as_array(only_output(parts[1]))
        if (checked := self.read(labels)) is labels:
            return batch
        if hasattr(parts[1], "new_tensor"):  # Keras expects PyTorch's tensors of a DataLoader.
            checked = parts[1].new_tensor(checked)
        parts[1] = checked
        return tuple(parts)

    def see(self, pixels: np.ndarray, count: int) -> bool:
        assert self.pixels is not None
        with _marking_errors():
            self.pixels.add(pixels, count)
        return True

    def read(self, labels: np.ndarray) -> np.ndarray:
        assert self.read_labels is not None
        with _marking_errors():
            return self.read_labels(labels)


def only_output(labels: Any) -> Any:
    """Unwraps the dict or the list that Keras allows around the labels of a single output."""
    leaves = keras.tree.flatten(labels) if isinstance(labels, dict | list | tuple) else []
    return leaves[0] if len(leaves) == 1 and len(getattr(leaves[0], "shape", ())) else labels


def watched(
    source: Any,
    pixels: PixelCheck | None = None,
    read_labels: Callable[[np.ndarray], np.ndarray] | None = None,
) -> Any:
    """Returns a source of the same kind, whose batches are checked. Nothing is read ahead.

    Args:
        source: A `tf.data` set, a `PyDataset`, a `DataLoader` or a generator.
        pixels: Sees the images.
        read_labels: Refuses a batch's labels, or returns those that the model is to get.
    """
    check = _BatchCheck(pixels, read_labels)
    if is_tf_dataset(source):
        return _watched_tf_dataset(source, check)
    if isinstance(source, keras.utils.PyDataset):
        return _WatchedPyDataset(source, check)
    if inspect.isgenerator(source):
        return _watched_generator(source, check)
    if hasattr(source, "batch_sampler"):
        # Keras wants a real DataLoader. The check runs here, and not in the loader's workers.
        methods = {"__iter__": lambda _: map(check, source), "is_watched": True}
        loader = copy.copy(source)
        loader.__class__ = type("WatchedLoader", (type(source),), methods)
        return loader
    return source


def is_watched(source: Any) -> bool:
    """Whether `watched` returned this. Keras hands validation data back in each epoch."""
    is_our_generator = getattr(source, "gi_code", None) is _watched_generator.__code__
    return is_our_generator or hasattr(source, "is_watched")


def _watched_generator(source: Iterator[Any], check: _BatchCheck) -> Iterator[Any]:
    for batch in source:
        yield check(batch)


class _WatchedPyDataset(keras.utils.PyDataset):
    is_watched = True

    def __init__(self, source: Any, check: _BatchCheck) -> None:
        super().__init__(source.workers, source.use_multiprocessing, source.max_queue_size)
        self.source, self.check = source, check

    @property
    def num_batches(self) -> int | None:
        return self.source.num_batches

    def __getitem__(self, index: int) -> Any:
        return self.check(self.source[index])

    def on_epoch_begin(self) -> None:
        self.source.on_epoch_begin()

    def on_epoch_end(self) -> None:
        self.source.on_epoch_end()


def _watched_tf_dataset(source: Any, check: _BatchCheck) -> Any:
    def watch(images: Any, *rest: Any) -> Any:
        if check.pixels is not None and tf.is_tensor(images) and images.dtype != tf.uint8:
            is_float = images.dtype.is_floating
            extremes = tf.stack([tf.reduce_min(images), tf.reduce_max(images)])
            extremes = tf.cast(extremes, tf.float32) if is_float else extremes
            seen = tf.numpy_function(check.see, [extremes, tf.shape(images)[0]], tf.bool)
            with tf.control_dependencies([seen]):
                images = tf.identity(images)
        if check.read_labels is not None and rest and tf.is_tensor(labels := only_output(rest[0])):
            checked = tf.numpy_function(check.read, [labels], labels.dtype)
            checked.set_shape(_shape_when_read(labels, check))
            rest = (checked, *rest[1:])
        return (images, *rest) if rest else images

    batches = source.map(graph_function(watch))
    batches.is_watched = True
    for name in ("prepared_from", "pixels_checked"):
        if hasattr(source, name):
            setattr(batches, name, getattr(source, name))
    return batches


def _shape_when_read(labels: Any, check: _BatchCheck) -> Any:
    """One-hot rows get wider where the model has more classes than the data."""
    if labels.shape.rank != 2 or labels.shape[1] in (None, 1):
        return labels.shape
    return labels.shape[0], check.read(np.eye(1, labels.shape[1], dtype="float32")).shape[1]


@contextlib.contextmanager
def _marking_errors() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise BadBatchError(str(error)) from None


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """Raises a check's own error, where TensorFlow has buried it in one of its own."""
    try:
        yield
    except Exception as error:
        found = re.search(rf"{BadBatchError.__name__}: (.*)", str(error))
        if found is None:
            raise
        raise BadBatchError(found[1]) from None
