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
    """As `ops.dot_product_attention`, in float32. The bias gets no gradient."""
    q, k, v = (x.astype("float32").swapaxes(1, 2) for x in (queries, keys, values))
    output = _attend(q * q.shape[-1] ** -0.5, k, v, bias)
    return output.swapaxes(1, 2).astype(queries.dtype)


def _unnormalized_weights(q: Tensor, k: Tensor, bias: Tensor) -> Tensor:
    logits = q @ k.mT if bias is None else q @ k.mT + bias
    return jnp.exp(logits - logits.max(-1, keepdims=True))


@jax.custom_vjp
def _attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    weights = _unnormalized_weights(q, k, bias)
    # The softmax's division is applied to the output, which is smaller.
    return weights @ v * (1 / weights.sum(-1, keepdims=True))


def _attend_forward(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Keeps one `(batch, heads, queries, keys)` array for the gradient, where JAX keeps three."""
    weights = _unnormalized_weights(q, k, bias)
    weights = weights * (1 / weights.sum(-1, keepdims=True))
    output = weights @ v
    return output, (q, k, v, weights, output)


def _attend_backward(kept: tuple[Tensor, ...], gradient: Tensor) -> tuple[Tensor, ...]:
    q, k, v, weights, output = kept
    by_logits = weights * (gradient @ v.mT - (gradient * output).sum(-1, keepdims=True))
    by_keys, by_values = _transposed_product(by_logits, q), _transposed_product(weights, gradient)
    return by_logits @ k, by_keys, by_values, None


_attend.defvjp(_attend_forward, _attend_backward)
