"""TensorFlow, imported on first use and kept off the GPU when another backend trains."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

import keras

from keras_vit.backend.primitives import Tensor
from keras_vit.config import warn

TFDataset: TypeAlias = Any


@functools.cache
def tensorflow() -> Any:
    """Imports TensorFlow for tf.data."""
    try:
        import tensorflow
    except ImportError as error:
        raise ImportError(
            "Data pipelines run on tf.data with every backend. Install it with "
            "`pip install tensorflow`. `classify` and `embed` work without it."
        ) from error
    if keras.config.backend() != "tensorflow":
        # Left alone, TensorFlow reserves nearly all of a GPU's memory when it first runs.
        try:
            tensorflow.config.set_visible_devices([], "GPU")
        except RuntimeError:
            warn(
                "TensorFlow started before keras_vit.data was used, and may hold the GPU's "
                "memory. Call `tf.config.set_visible_devices([], 'GPU')` before `tfds.load`."
            )
    return tensorflow


class _Lazy:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Tools that inspect modules should not start an import.
            raise AttributeError(name)
        return getattr(tensorflow(), name)


tf: Any = _Lazy()


def graph_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Marks a function for tf.data as needing no AutoGraph, which is slow to rewrite code."""
    return tf.autograph.experimental.do_not_convert(lambda *args: function(*args))


def untuned(dataset: TFDataset) -> TFDataset:
    """Returns the data set without tf.data's tuning thread.

    On busy cores that thread can miss the signal to stop. A finished pass then waits for it to
    wake, which takes as long as the pass did, up to a minute.
    """
    options = tf.data.Options()
    options.autotune.enabled = False
    return dataset.with_options(options)


def fold(seed: Tensor, number: Any) -> Tensor:
    """Derives another stateless seed. TensorFlow scrambles seeds, so they need only differ.

    This is a step of Knuth's 64-bit congruential generator. `tf.random.fold_in` would cost a
    small image more time than decoding it does.
    """
    return seed * 6364136223846793005 + (2 * tf.cast(number, tf.int64) + 1)


def is_tf_dataset(x: Any) -> bool:
    """Whether `x` is a `tf.data.Dataset`. TensorFlow is not imported to find out."""
    tf = sys.modules.get("tensorflow")
    return tf is not None and isinstance(x, tf.data.Dataset)
