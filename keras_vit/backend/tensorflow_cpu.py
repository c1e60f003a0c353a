"""The same arithmetic as elsewhere, arranged for TensorFlow on a CPU.

There TensorFlow runs one operation at a time, each a pass over memory. XLA fuses them, but its
matrix gradients are slower. So only the norms and the activations are compiled.
"""

import functools
from typing import Any

import tensorflow as tf

from keras_vit.backend.primitives import Function, Tensor


def suits(x: Tensor) -> bool:
    """Whether one device's graph is being traced, and is wide enough to repay compiling."""
    is_traced = not tf.executing_eagerly() and not tf.distribute.has_strategy()
    return is_traced and x.dtype in ("float32", "bfloat16") and x.shape[-1] >= 128


def recomputed(function: Function, *arguments: Any) -> Tensor:
    """Runs a function as one kernel, and its gradient as another that starts from the inputs."""

    @tf.custom_gradient
    def run(*tensors: Tensor) -> tuple[Tensor, Function]:
        def backward(gradient: Tensor) -> list[Tensor]:
            return _compiled(_gradient_of(function), gradient, *tensors)

        return _compiled(function, *tensors), backward

    return run(*map(tf.convert_to_tensor, arguments))


def activated_product(activation: Function, matrix: Tensor, kernel: Tensor) -> Tensor:
    """`activation(matrix)·kernel`. The gradient computes the activation again, to save memory."""

    @tf.custom_gradient
    def run(matrix: Tensor, kernel: Tensor) -> tuple[Tensor, Function]:
        def backward(gradient: Tensor) -> list[Tensor]:
            by_hidden = tf.matmul(gradient, kernel, transpose_b=True)
            hidden, by_matrix = _compiled(_with_gradient(activation), by_hidden, matrix)
            return [by_matrix, tf.matmul(hidden, gradient, transpose_a=True)]

        return _compiled(activation, matrix) @ kernel, backward

    return run(matrix, kernel)


def _compiled(function: Function, *tensors: Tensor) -> Tensor:
    return _traced(function, *(tf.TensorSpec(x.shape, x.dtype) for x in tensors))(*tensors)


@functools.lru_cache(maxsize=256)  # Blocks of the same shape share one compilation.
def _traced(function: Function, *specs: tf.TensorSpec) -> Function:
    return tf.function(function, jit_compile=True, autograph=False).get_concrete_function(*specs)


@functools.cache
def _gradient_of(function: Function) -> Function:
    def backward(gradient: Tensor, *tensors: Tensor) -> list[Tensor]:
        return tf.gradients(function(*tensors), list(tensors), gradient)

    return backward


@functools.cache
def _with_gradient(function: Function) -> Function:
    def both(gradient: Tensor, x: Tensor) -> list[Tensor]:
        output = function(x)
        return [output, *tf.gradients(output, x, gradient)]

    return both
