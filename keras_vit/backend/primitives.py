"""What Keras has no operation for, so that each backend needs lines of its own."""

import contextlib
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import keras
import numpy as np
from keras import ops

Tensor: TypeAlias = Any
Function: TypeAlias = Callable[..., Tensor]
Shape: TypeAlias = tuple[Any, ...]


def gradient(function: Callable[[Tensor], Tensor], at: Tensor) -> Tensor:
    """Differentiates a scalar function. Keras has no operation for it, so each backend does."""
    backend = keras.config.backend()
    if backend == "jax":
        import jax

        return jax.grad(function)(at)
    if backend == "tensorflow":
        import tensorflow as tf

        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(at)
            value = function(at)
        return tape.gradient(value, at)
    import torch

    with torch.enable_grad():
        return torch.autograd.grad(function(at.requires_grad_()), at)[0]


def as_dense(gradient: Tensor) -> Tensor:
    """TensorFlow gives the gradient of a gather as slices."""
    if keras.config.backend() != "tensorflow":
        return ops.convert_to_tensor(gradient)
    import tensorflow as tf

    return tf.convert_to_tensor(gradient)


def outside_the_graph() -> contextlib.AbstractContextManager[Any]:
    """A scope in which variables can be read, even while Keras only traces a model."""
    if keras.config.backend() == "torch":
        return keras.device("cpu")  # In place of the "meta" device.
    if keras.config.backend() == "jax":
        return contextlib.nullcontext()
    import tensorflow as tf

    return tf.init_scope()


def skip_frozen_gradients(weights: Iterable[keras.Variable]) -> None:
    """PyTorch would otherwise compute the gradient of a weight that was frozen by itself."""
    if keras.config.backend() == "torch":
        for weight in weights:
            weight.value.requires_grad_(weight.trainable)


def seed_dropout(seed: int) -> None:
    """On PyTorch, Keras's dropout draws from a global state, and not from a variable."""
    if keras.config.backend() == "torch":
        import torch

        torch.manual_seed(seed)


@contextlib.contextmanager
def without_drawing() -> Iterator[None]:
    """Puts the global random generators back afterwards, so that a seeded run stays the same."""
    torch, states = sys.modules.get("torch"), (random.getstate(), np.random.get_state())
    try:
        with torch.random.fork_rng(devices=[]) if torch else contextlib.nullcontext():
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def runs_eagerly() -> bool:
    """Whether a training step may branch on a tensor's value in plain Python."""
    return keras.config.backend() == "torch"
