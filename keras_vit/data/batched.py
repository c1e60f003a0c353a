"""Data that is already in batches, as Keras's `fit` takes it."""

import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_vit.backend import Function, tf, without_drawing
from keras_vit.config import ModelConfig
from keras_vit.data.batch_checks import PixelCheck as PixelCheck
from keras_vit.data.batch_checks import is_watched as is_watched
from keras_vit.data.batch_checks import only_output as only_output
from keras_vit.data.batch_checks import plain_errors as plain_errors
from keras_vit.data.batch_checks import watched as watched
from keras_vit.images import as_array, resize

_MOST_HELD = 256


def is_batched(source: Any) -> bool:
    """Whether this is a batched tf.data set, a `PyDataset`, a `DataLoader` or a generator."""
    if isinstance(source, tf.data.Dataset):
        spec = source.element_spec
        return isinstance(spec, tuple) and getattr(spec[0], "shape", tf.TensorShape([])).rank == 4
    is_loader = hasattr(source, "batch_sampler")
    return isinstance(source, keras.utils.PyDataset) or is_loader or inspect.isgenerator(source)


def class_names(source: Any) -> list[str]:
    """Returns the names that Keras's and torchvision's readers of class folders attach."""
    if indices := getattr(source, "class_indices", None):
        return sorted(indices, key=indices.get)
    names = getattr(source, "class_names", None)
    if hasattr(source, "batch_sampler"):  # A DataLoader, perhaps of a `random_split`'s subset.
        while hasattr(source, "dataset"):
            source = source.dataset
        if getattr(source, "target_transform", None) is None:  # It may renumber the classes.
            names = getattr(source, "classes", None)
    names = [] if names is None else list(names)
    return names if all(isinstance(name, str) for name in names) else []


def has_labels_for(source: Any, config: ModelConfig) -> bool:
    """Whether `prepare` made these batches, from labels that it could check beforehand."""
    split = getattr(source, "prepared_from", None)
    if split is None or split.targets.store.is_streamed:
        return False
    in_order = class_names(source) in ([], list(config.class_names or ()))
    return isinstance(source.element_spec, tuple) and (in_order or not config.class_names)


def first_labels(x: Any, y: Any, count: int) -> tuple[Any, list[np.ndarray]]:
    """Returns the data of a `fit`, as whole as it was, and the labels of about `count` images."""
    if y is not None or hasattr(x, "shape"):
        return x, [] if y is None else [as_array(y)]
    is_generator, source = inspect.isgenerator(x), x
    if isinstance(x, keras.utils.PyDataset):  # From all over it, since it may be sorted.
        order = np.random.default_rng(0).permutation(x.num_batches or count)
        source = map(x.__getitem__, order.tolist())
    elif is_generator:  # What is taken from it must be held until it is put back.
        count = min(count, _MOST_HELD)
    taken, labels = [], []
    with without_drawing():
        for batch in source:
            taken += [batch] if is_generator else []
            if (found := keras.utils.unpack_x_y_sample_weight(batch)[1]) is None:
                break
            labels.append(np.array(as_array(found)))
            if (count := count - len(found)) <= 0:
                break
    return (batch for batch in itertools.chain(taken, x)) if is_generator else x, labels


def each_batch(source: Any, config: ModelConfig, read_labels: Function) -> Iterator[Any]:
    """Yields the batches as arrays. Images are resized only if they lack the model's size."""
    is_endless = False
    if isinstance(source, keras.utils.PyDataset):
        is_endless = source.num_batches is None
        source = map(source.__getitem__, range(source.num_batches or 0))
    elif isinstance(source, tf.data.Dataset):
        is_endless = source.cardinality() == tf.data.INFINITE_CARDINALITY
    if is_endless:
        raise ValueError("The data has no end. Pass one pass over it, without `.repeat()`.")

    pixels = PixelCheck(config)
    for batch in source:
        images, labels, weights = keras.utils.unpack_x_y_sample_weight(batch)
        images = as_array(images)
        if images.ndim != 4:
            raise ValueError(
                f"A batch must be (images, height, width, channels). Received {images.shape}."
            )
        pixels.add(images, len(images))
        if images.shape[1:] != (*config.image_size, config.channels):
            images = np.stack([resize(image, config) for image in images])
        if labels is not None:
            labels = as_array(labels)
            labels = read_labels(tf.constant(labels[:, 0] if labels.shape[1:] == (1,) else labels))
        yield images, labels, weights
    pixels.finish()
