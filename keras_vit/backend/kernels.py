"""The fastest form of each common operation, for the backend and the device.

Every form computes the same as the Keras operation that it stands for.
"""

import contextlib
import contextvars
import functools
import sys
from collections.abc import Iterator
from typing import Any

import keras
from keras import ops

from keras_vit.backend.primitives import Function, Tensor

_stand_in = contextvars.ContextVar[Function | None]("stand_in", default=None)


@contextlib.contextmanager
def standing_in(operation: Function) -> Iterator[None]:
    """Inside, a norm or a GELU is `operation(name, *inputs, **attributes)`, as ONNX names it."""
    token = _stand_in.set(operation)
    try:
        yield
    finally:
        _stand_in.reset(token)


def prefers_matrices() -> bool:
    """Whether to flatten tokens before a dense layer. ONNX runtimes fuse less across a reshape."""
    return _stand_in.get() is None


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
    return platform() == ("jax", "cpu") and x.dtype in ("float32", "bfloat16")


def _is_tensorflow_cpu(x: Tensor, training: bool | None) -> bool:
    """Float32 inference stays a plain graph, which the converters need. Not every build has XLA."""
    if platform() != ("tensorflow", "cpu") or sys.platform != "linux":
        return False
    if not training and x.dtype == "float32":
        return False
    from keras_vit.backend import tensorflow_cpu

    return tensorflow_cpu.suits(x)


def cheaply(function: Function, x: Tensor, *others: Any, training: bool | None) -> Tensor:
    """Applies a function that costs a CPU less to compute again than to keep."""
    if _is_jax_cpu(x):
        import jax

        return jax.checkpoint(_in_float32(function))(x, *others)
    if _is_tensorflow_cpu(x, training):
        from keras_vit.backend import tensorflow_cpu

        return tensorflow_cpu.recomputed(_in_float32(function), x, *others)
    return function(x, *others)


@functools.cache  # The compiled form of a function is found by its identity.
def _in_float32(function: Function) -> Function:
    """A CPU has only products in bfloat16. Any other step would be rounded there and back."""

    def widened(x: Tensor, *others: Any) -> Tensor:
        if x.dtype != "bfloat16":
            return function(x, *others)
        return ops.cast(function(ops.cast(x, "float32"), *others), "bfloat16")

    return widened


def normalized(layer: keras.layers.LayerNormalization, x: Tensor, training: bool | None) -> Tensor:
    """Applies a LayerNorm. Where Keras has no kernel for it, this takes half the operations."""
    if operation := _stand_in.get():
        return operation("LayerNormalization", x, layer.gamma, layer.beta, epsilon=layer.epsilon)
    if keras.config.backend() == "torch":
        return _torch_normalized(layer, x)
    if x.dtype != "float32" and not (_is_jax_cpu(x) or _is_tensorflow_cpu(x, training)):
        return layer(x)
    gamma, beta = ops.convert_to_tensor(layer.gamma), ops.convert_to_tensor(layer.beta)
    return cheaply(_normalize, x, gamma, beta, layer.epsilon, training=training)


def _normalize(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> Tensor:
    x = x - ops.mean(x, -1, keepdims=True)
    return x * ops.rsqrt(ops.mean(ops.square(x), -1, keepdims=True) + epsilon) * gamma + beta


def _torch_normalized(layer: keras.layers.LayerNormalization, x: Tensor) -> Tensor:
    """On a CPU the kernel takes bfloat16 with float32 weights. Keras would cast there and back."""
    from torch.nn.functional import layer_norm

    from keras_vit.backend import torch_cpu

    if not torch_cpu.suits(x):
        return layer(x)
    return layer_norm(x, x.shape[-1:], layer.gamma.value, layer.beta.value, layer.epsilon)


def gelu_tanh(x: Tensor) -> Tensor:
    """The GELU's approximation."""
    if operation := _stand_in.get():
        return operation("Gelu", x, approximate="tanh")
    return ops.gelu(x, approximate=True)


def gelu(x: Tensor) -> Tensor:
    """The exact GELU. It may overwrite `x`, the largest array of a block."""
    if operation := _stand_in.get():
        return operation("Gelu", x)
    if keras.config.backend() != "torch":
        # Keras uses erfc, which is slower and which ONNX Runtime lacks.
        return 0.5 * x * (1 + ops.erf(x * 0.5**0.5))
    import torch

    return torch.nn.functional.gelu(x) if x.requires_grad else torch.ops.aten.gelu_(x)


def linear(layer: keras.layers.Dense, matrix: Tensor) -> Tensor:
    """Applies a `dense` layer. PyTorch fuses nothing itself, so it gets product and bias as one."""
    if layer.quantization_mode:
        return layer(matrix)
    if not prefers_matrices():  # Keras would flatten the tokens after all.
        output = matrix @ ops.convert_to_tensor(layer.kernel)
        return output + layer.bias if layer.use_bias else output
    if _is_jax_cpu(matrix):
        from keras_vit.backend import jax_cpu

        output = jax_cpu.product(matrix, ops.convert_to_tensor(layer.kernel))
        return ops.cast(ops.add(output, layer.bias) if layer.use_bias else output, matrix.dtype)
    if keras.config.backend() != "torch":
        return layer(matrix)
    import torch

    if (output := _packed_linear(layer, matrix)) is not None:
        return output
    if not layer.use_bias:
        return layer(matrix)
    bias, kernel = (ops.cast(weight, matrix.dtype) for weight in (layer.bias, layer.kernel))
    return torch.addmm(bias, matrix, kernel)


def activated(
    layer: keras.layers.Dense, matrix: Tensor, activation: Function, training: bool | None
) -> Tensor:
    """Applies a `dense` layer and an activation, as one kernel where there is one."""
    form = {gelu: "none", gelu_tanh: "tanh"}.get(activation)
    is_torch = keras.config.backend() == "torch" and not layer.quantization_mode
    if form and is_torch and (output := _packed_linear(layer, matrix, form)) is not None:
        return output
    return cheaply(activation, linear(layer, matrix), training=training)


def feed_forward(
    expand: keras.layers.Dense,
    activation: Function,
    project: keras.layers.Dense,
    matrix: Tensor,
    training: bool | None,
) -> Tensor:
    """Applies two `dense` layers with an activation between them."""
    if not training or project.quantization_mode or not _is_tensorflow_cpu(matrix, training):
        return linear(project, activated(expand, matrix, activation, training))
    from keras_vit.backend import tensorflow_cpu

    kernel, bias = (ops.cast(weight, matrix.dtype) for weight in (project.kernel, project.bias))
    expanded = linear(expand, matrix)
    return tensorflow_cpu.activated_product(_in_float32(activation), expanded, kernel) + bias


def _packed_linear(layer: keras.layers.Dense, matrix: Tensor, gelu: str | None = None) -> Tensor:
    from keras_vit.backend import torch_cpu

    kernel, bias = (
        None if x is None else ops.convert_to_tensor(x) for x in (layer.kernel, layer.bias)
    )
    if not torch_cpu.can_pack(matrix, kernel):
        return None
    return torch_cpu.packed_linear(matrix, kernel, bias, gelu)


def gather(sequences: Tensor, indices: Tensor) -> Tensor:
    """Picks `(batch, count)` positions from `(batch, length, width)`."""
    if keras.config.backend() == "tensorflow":  # One operation, also in an export.
        import tensorflow as tf

        return tf.gather(sequences, indices, batch_dims=1)
    length, width = sequences.shape[1:]
    starts = ops.arange(ops.shape(indices)[0], dtype="int32")[:, None] * length
    rows = ops.reshape(sequences, (-1, width))
    return ops.take(rows, starts + ops.cast(indices, "int32"), axis=0)


def attention_kernel(tokens: Tensor, training: bool | None) -> Function | None:
    """Returns a form of `ops.dot_product_attention`, or `None` where plain matmuls are faster."""
    if _is_jax_cpu(tokens):
        from keras_vit.backend import jax_cpu

        return jax_cpu.attention
    if platform() == ("torch", "any"):
        from keras_vit.backend import torch_cpu

        is_plain = training and torch_cpu.suits(tokens) and tokens.shape[1] < 400
        return torch_cpu.attention if is_plain else _torch_attention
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
