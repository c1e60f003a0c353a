"""Checks of what a model is given, where Keras's own errors are obscure or absent."""

import contextlib
import inspect
import itertools
import weakref
from typing import Any

import keras
import numpy as np

from keras_vit.backend import graph_function, is_tf_dataset, replicas, tf, without_drawing
from keras_vit.config import TASKS, ModelConfig, check_size, task_of, warn
from keras_vit.images import as_array, warn_if_scaled
from keras_vit.models import quantization

# Keras hands these back to `evaluate` in each epoch, and a second look would lose a batch.
_looked_at: weakref.WeakSet[Any] = weakref.WeakSet()


def check_batch(config: ModelConfig, images: Any) -> None:
    """Raises a `ValueError` if the model cannot take a batch of this shape."""
    shape = getattr(images, "shape", None)
    if shape is None or getattr(shape, "rank", 0) is None:
        return
    shape = tuple(shape)
    if config.channels == 1 and len(shape) == 3:  # Keras adds the missing axis.
        shape = (*shape, 1)
    expected = config.input_shape
    if len(shape) == 4 and shape[1] == config.channels and shape[3] not in (None, shape[1]):
        raise ValueError(
            f"The model takes the channels last, as (batch, height, width, {config.channels}), "
            f"but received {shape}. Transpose the batch with `keras.ops.transpose(images, "
            "(0, 2, 3, 1))`, and keep its pixels from 0 to 255."
        )
    if len(shape) != 4 or any(
        None not in (size, need) and size != need
        for size, need in zip(shape[1:], expected, strict=True)
    ):
        raise ValueError(
            f"The model takes batches of shape (batch, {', '.join(map(str, expected))}), but "
            f"received {shape}. `keras_vit.data.prepare(split, model)` resizes and batches "
            "images for `fit`, and `model.classify` takes any size. For a model of another "
            "size, use `model.reconfigure(image_size=...)`."
        )
    if config.variable_size and None not in shape[1:3]:
        check_size(config, *shape[1:3])


def checked_images(model: keras.Model, x: Any) -> Any:
    """Checks the first images of any data that Keras takes, and returns data that is as whole."""
    if type(x).__module__.startswith("keras_vit.data"):
        raise ValueError(
            f"Keras takes batches, not {x!r}. Pass `keras_vit.data.prepare(dataset.train, model, "
            "training=True)`, or `prepare(dataset.test, model)` to evaluate."
        )
    if is_tf_dataset(x):
        spec = x.element_spec[0] if isinstance(x.element_spec, tuple) else x.element_spec
        check_batch(model.config, spec)
        is_float = hasattr(spec, "dtype") and spec.dtype.is_floating
        return _watching_pixels(x) if is_float and not hasattr(x, "pixels_checked") else x
    images: Any = None
    if inspect.isgenerator(x):
        if x not in _looked_at:
            first = list(itertools.islice(x, 1))
            images = _images_of(first[0]) if first else None
            _looked_at.add(x := (batch for batch in itertools.chain(first, x)))
    elif isinstance(x, keras.utils.PyDataset):
        images = _first_images(x)
    elif hasattr(x, "batch_sampler"):  # A DataLoader. A collate function may scale the pixels.
        if getattr(x.collate_fn, "__name__", None) == "default_collate":
            images = _first_images(x.dataset)
    else:
        images = x
        check_batch(model.config, images)
    if len(getattr(images, "shape", ())) > 2:
        warn_if_scaled(as_array(images if len(images.shape) == 3 else images[:16]))
    return x


def _first_images(source: Any) -> Any:
    """Returns the images of the first item, where the source can be indexed."""
    with without_drawing(), contextlib.suppress(LookupError, NotImplementedError, TypeError):
        return _images_of(source[0])
    return None


def _images_of(batch: Any) -> Any:
    return batch[0] if isinstance(batch, tuple | list) else batch


def _watching_pixels(batches: Any) -> Any:
    """Looks at a `tf.data` set's first batch as it passes. To read ahead would reshuffle it."""
    is_first = True

    def look(extremes: np.ndarray) -> bool:
        nonlocal is_first
        was_first, is_first = is_first, False
        return was_first and warn_if_scaled(extremes)

    def watch(images: Any, *rest: Any) -> Any:
        extremes = tf.cast([tf.reduce_min(images), tf.reduce_max(images)], tf.float32)
        with tf.control_dependencies([tf.numpy_function(look, [extremes], tf.bool)]):
            images = tf.identity(images)
        return (images, *rest) if rest else images

    watched = batches.map(graph_function(watch))
    watched.pixels_checked = True
    return watched


def check_trainable(model: keras.Model) -> None:
    """Refuses to train a model in which everything is frozen."""
    if model in quantization.calls:
        raise ValueError("A quantised model cannot learn. Train the original, and quantise last.")
    if not model.trainable_weights:
        raise ValueError(
            "The model has no trainable weights. `model.trainable = False` overrides its layers' "
            "own settings. To train only the head, leave it true and freeze the layers: "
            "`for layer in model.layers[:-1]: layer.trainable = False`."
        )


def check_head(model: Any, method: str | None = None) -> None:
    """Refuses a model without a head or with another `method`, and warns of a blank head."""
    task = task_of(model.config)
    if model.num_classes and method not in (None, task.method):
        raise ValueError(
            f'This model\'s task is "{task.name}", so it cannot `{method}`. Use `{task.method}`.'
        )
    if not model.num_classes and method not in (None, "classify"):
        wanted = next(other.name for other in TASKS.values() if other.method == method)
        raise ValueError(
            f'This model has no head. Attach one with `task="{wanted}"` and `class_names=`, and '
            "fine-tune it."
        )
    if not model.num_classes:
        raise ValueError(
            "This model has no classification head. Use `embed` for its features, or attach a "
            "head with `class_names=` and fine-tune it."
        )
    head = model.get_layer("head") if isinstance(model, keras.Model) else None
    if head is not None and not replicas.to_host(head.kernel).any():
        warn(
            "This model's head is all zeros, so every image gets the same answer. "
            f"Fine-tune it before you {task.method} with it."
        )
