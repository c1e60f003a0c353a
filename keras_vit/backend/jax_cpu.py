"""The same arithmetic as elsewhere, arranged for JAX on a CPU. Import it only there.

XLA's fast matrix kernel takes no transposed left operand, so the gradients transpose one first.
"""

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier

from keras_vit.backend.primitives import Tensor


def _dot(a: Tensor, b: Tensor) -> Tensor:
    """`a·b` in float32. XLA has a kernel for bfloat16 factors only if the result is float32."""
    return jnp.matmul(a, b.astype(a.dtype), preferred_element_type="float32")


def _transposed_product(a: Tensor, b: Tensor) -> Tensor:
    """`aᵀ·b`, for which the narrower of the two is copied."""
    if a.shape[-1] > b.shape[-1]:
        return optimization_barrier(_transposed_product(b, a)).mT
    if a.dtype == "bfloat16":  # Only a flat copy keeps XLA from going by way of float32.
        return _dot(optimization_barrier(a.mT.ravel()).reshape(a.mT.shape), b)
    return _dot(optimization_barrier(a.mT), b)


@jax.custom_vjp
def product(matrix: Tensor, kernel: Tensor) -> Tensor:
    """`matrix·kernel`, in float32."""
    return _dot(matrix, kernel)


def _product_backward(kept: tuple[Tensor, Tensor], gradient: Tensor) -> tuple[Tensor, Tensor]:
    matrix, kernel = kept
    gradient = gradient.astype(matrix.dtype)
    is_narrow = min(kernel.shape) < 128  # The copy would cost more than it saves.
    by_kernel = _dot(matrix.T, gradient) if is_narrow else _transposed_product(matrix, gradient)
    factors = (gradient, kernel.astype(matrix.dtype))
    by_matrix = jnp.tensordot(*factors, (1, 1), preferred_element_type="float32")
    return by_matrix.astype(matrix.dtype), by_kernel.astype(kernel.dtype)


product.defvjp(lambda matrix, kernel: (_dot(matrix, kernel), (matrix, kernel)), _product_backward)


def attention(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor) -> Tensor:
    """As `ops.dot_product_attention`, in float32. It is faster only without gradients."""
    q, k, v = (x.astype("float32").swapaxes(1, 2) for x in (queries, keys, values))
    logits = (q * q.shape[-1] ** -0.5) @ k.mT
    logits = logits if bias is None else logits + bias
    weights = jnp.exp(logits - logits.max(-1, keepdims=True))
    # The softmax's division is applied to the output, which is smaller.
    output = weights @ v * (1 / weights.sum(-1, keepdims=True))
    return output.swapaxes(1, 2).astype(queries.dtype)
