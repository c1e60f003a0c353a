"""The fastest form of each common operation, for the backend and the device.

Every form computes the same as the Keras operation that it stands for.
"""

import functools
import sys
from typing import Any

import keras
from keras import ops

from keras_vit.backend.primitives import Function, Tensor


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


@functools.cache
def check_kernels() -> None:
    """Refuses a GPU that this build of PyTorch cannot compute on, before a model is built."""
    if keras.config.backend() != "torch":
        return
    try:
        ops.add(ops.ones(1), 1)
    except RuntimeError as error:
        if "no kernel image" not in str(error):
            raise
        raise ValueError(
            "This build of PyTorch has no kernels for this GPU. Kaggle's has none for the P100. "
            "Choose another GPU, such as the T4, or set the environment variable KERAS_BACKEND "
            'to "jax" before Keras is imported.'
        ) from error


def _is_jax_cpu(x: Tensor) -> bool:
    return platform() == ("jax", "cpu") and x.dtype == "float32"


def _is_tensorflow_cpu(x: Tensor, training: bool | None) -> bool:
    """Inference stays a plain graph, which the converters need. Not every build has XLA."""
    if not training or platform() != ("tensorflow", "cpu") or sys.platform != "linux":
        return False
    from keras_vit.backend import tensorflow_cpu

    return tensorflow_cpu.suits(x)


def cheaply(function: Function, x: Tensor, *others: Any, training: bool | None) -> Tensor:
    """Applies a function that costs a CPU less to compute again than to keep."""
    if _is_jax_cpu(x):
        import jax

        return jax.checkpoint(function)(x, *others)
    if _is_tensorflow_cpu(x, training):
        from keras_vit.backend import tensorflow_cpu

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
        from keras_vit.backend import jax_cpu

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
        from keras_vit.backend import jax_cpu

        return jax_cpu.attention
    if _is_tensorflow_cpu(tokens, training):
        from keras_vit.backend import tensorflow_cpu

        return tensorflow_cpu.attention
    if platform() == ("torch", "any"):
        return _torch_attention
    # JAX's own attention names an algorithm for its products. XLA refuses bfloat16's on a GPU
    # before the A100 and float16's on a TPU, where plain products run in any precision.
    if platform() == ("jax", "gpu") and jax_capability() >= 8:
        from keras_vit.backend import jax_gpu

        return jax_gpu.attention
    return None


def jax_capability() -> float:
    """Returns the compute capability of JAX's NVIDIA GPUs, and 0 for any other device."""
    import jax

    capability = str(getattr(jax.devices()[0], "compute_capability", ""))  # AMD's is a name.
    return float(capability) if capability[:1].isdigit() else 0.0


def _torch_attention(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor) -> Tensor:
    """Keras would first copy the inputs."""
    from torch.nn.functional import scaled_dot_product_attention

    q, k, v = (x.transpose(1, 2) for x in (queries, keys, values))
    return scaled_dot_product_attention(q, k, v, attn_mask=bias).transpose(1, 2)


def depthwise_3x3(maps: Tensor, kernel: Tensor) -> Tensor:
    """Convolves each channel with its own filter. The kernel is `(9, channels)`."""
    if keras.config.backend() != "jax":
        kernel = ops.reshape(kernel, (3, 3, -1, 1))
        return ops.depthwise_conv(maps, kernel, padding="same", data_format="channels_last")
    # XLA fuses nine shifted products into a loop several times faster than its own.
    _, rows, columns, _ = maps.shape
    padded = ops.pad(maps, ((0, 0), (1, 1), (1, 1), (0, 0)))
    return sum(
        padded[:, i : i + rows, j : j + columns] * kernel[3 * i + j]
        for i in range(3)
        for j in range(3)
    )
