"""The same arithmetic as elsewhere, arranged for JAX on a CPU. Import it only there.

XLA takes fresh memory from the system for every step, and touching it costs as much as a
narrow model's arithmetic. So these keep few arrays for the backward pass. Its fast matrix kernel
also takes no transposed left operand, so the gradients transpose one beforehand.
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
    """As `ops.dot_product_attention`, in float32. The `bias`, if any, counts as a constant."""
    wide = (x.astype("float32") for x in (queries, keys, values))
    return _attention(*wide, bias).astype(queries.dtype)


@jax.custom_vjp
def _attention(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor) -> Tensor:
    return _attention_forward(queries, keys, values, bias)[0]


def _attention_forward(
    queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor
) -> tuple[Tensor, tuple[Tensor, ...]]:
    q, k, v = (x.swapaxes(1, 2) for x in (queries * queries.shape[-1] ** -0.5, keys, values))
    logits = q @ k.mT if bias is None else q @ k.mT + bias
    odds = jnp.exp(logits - logits.max(-1, keepdims=True))
    share = 1 / odds.sum(-1, keepdims=True)  # Applied to the output, which is smaller.
    output = (odds @ v * share).swapaxes(1, 2)
    return output, (q, k, v, odds, share, output)


def _attention_backward(kept: tuple[Tensor, ...], gradient: Tensor) -> tuple[Tensor, ...]:
    q, k, v, odds, share, output = kept
    mean = (gradient * output).sum(-1, keepdims=True).swapaxes(1, 2) * share
    gradient = gradient.swapaxes(1, 2) * share
    by_logits = odds * (gradient @ v.mT - mean)
    by_queries = by_logits @ k * q.shape[-1] ** -0.5
    by_keys, by_values = _transposed_product(by_logits, q), _transposed_product(odds, gradient)
    return by_queries.swapaxes(1, 2), by_keys.swapaxes(1, 2), by_values.swapaxes(1, 2), None


_attention.defvjp(_attention_forward, _attention_backward)
