"""The fastest form of each common operation, for the backend and the device.

Every form computes the same as the Keras operation that it stands for.
"""

import functools
import sys
from typing import Any

import keras
from keras import ops

from keras_vit.layers.common import Function, Tensor


@functools.cache
def platform() -> tuple[str, str]:
    """Returns the backend, and "cpu", "gpu" or "tpu". PyTorch's forms are the same on each."""
    backend = keras.config.backend()
    if backend == "jax":
        return backend, keras.distribution.list_devices()[0].split(":")[0]
    if backend == "tensorflow":
        import tensorflow as tf

        kinds = {device.device_type for device in tf.config.get_visible_devices()}
        return backend, next((kind.lower() for kind in ("TPU", "GPU") if kind in kinds), "cpu")
    return backend, "any"


def _is_jax_cpu(x: Tensor) -> bool:
    return platform() == ("jax", "cpu") and x.dtype == "float32"


def _is_tensorflow_cpu(x: Tensor, training: bool | None) -> bool:
    """Inference stays a plain graph, which the converters need. Not every build has XLA."""
    if not training or platform() != ("tensorflow", "cpu") or sys.platform != "linux":
        return False
    from keras_vit.layers import tensorflow_cpu

    return tensorflow_cpu.suits(x)


def cheaply(function: Function, x: Tensor, *others: Any, training: bool | None) -> Tensor:
    """Applies a function that costs a CPU less to compute again than to keep."""
    if _is_jax_cpu(x):
        import jax

        return jax.checkpoint(function)(x, *others)
    if _is_tensorflow_cpu(x, training):
        from keras_vit.layers import tensorflow_cpu

        return tensorflow_cpu.recomputed(function, x, *others)
    return function(x, *others)


def normalized(layer: keras.layers.LayerNormalization, x: Tensor, training: bool | None) -> Tensor:
    """Applies a LayerNorm. Where Keras has no kernel for it, this takes half the operations."""
    if keras.config.backend() == "torch" or x.dtype != "float32":
        return layer(x)
    gamma, beta = ops.convert_to_tensor(layer.gamma), ops.convert_to_tensor(layer.beta)
    return cheaply(_normalize, x, gamma, beta, layer.epsilon, training=training)


def _normalize(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> Tensor:
    x = x - ops.mean(x, -1, keepdims=True)
    return x * ops.rsqrt(ops.mean(ops.square(x), -1, keepdims=True) + epsilon) * gamma + beta


def gelu(x: Tensor) -> Tensor:
    """The exact GELU. It may overwrite `x`, the largest array of a block."""
    if keras.config.backend() != "torch":
        # Keras uses erfc, which is slower and which ONNX Runtime lacks.
        return 0.5 * x * (1 + ops.erf(x * 0.5**0.5))
    import torch

    return torch.nn.functional.gelu(x) if x.requires_grad else torch.ops.aten.gelu_(x)


def linear(layer: keras.layers.Dense, matrix: Tensor) -> Tensor:
    """Applies a `dense` layer. PyTorch fuses nothing itself, so it gets product and bias as one."""
    if layer.quantization_mode:
        return layer(matrix)
    if _is_jax_cpu(matrix):
        from keras_vit.layers import jax_cpu

        output = jax_cpu.product(matrix, ops.convert_to_tensor(layer.kernel))
        return ops.add(output, layer.bias) if layer.use_bias else output
    if keras.config.backend() != "torch" or not layer.use_bias:
        return layer(matrix)
    import torch

    bias, kernel = (ops.cast(weight, matrix.dtype) for weight in (layer.bias, layer.kernel))
    return torch.addmm(bias, matrix, kernel)


def attention_kernel(tokens: Tensor, training: bool | None) -> Function | None:
    """Returns a form of `ops.dot_product_attention`, or `None` where plain matmuls are faster."""
    if _is_jax_cpu(tokens):
        from keras_vit.layers import jax_cpu

        return jax_cpu.attention
    if _is_tensorflow_cpu(tokens, training):
        from keras_vit.layers import tensorflow_cpu

        return tensorflow_cpu.attention
    return {
        ("torch", "any"): _torch_attention,
        ("jax", "gpu"): ops.dot_product_attention,
        # The TPU's flash kernel needs blocks of 128 tokens, which a ViT does not have.
        ("jax", "tpu"): functools.partial(ops.dot_product_attention, flash_attention=False),
    }.get(platform())


def _torch_attention(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor) -> Tensor:
    """Keras would first copy the inputs."""
    from torch.nn.functional import scaled_dot_product_attention

    q, k, v = (x.transpose(1, 2) for x in (queries, keys, values))
    return scaled_dot_product_attention(q, k, v, attn_mask=bias).transpose(1, 2)
