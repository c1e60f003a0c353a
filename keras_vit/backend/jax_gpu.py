"""Attention for JAX on an NVIDIA GPU since the A100. Import it only there."""

import functools

import jax
from keras import ops

from keras_vit.backend.primitives import Tensor


@jax.custom_jvp
def attention(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor) -> Tensor:
    """Takes cuDNN's fused kernel where it applies, unless a gradient is wanted.

    For a gradient, JAX refuses cuDNN an odd number of tokens, and a ViT has 197 or 577.
    """
    return ops.dot_product_attention(queries, keys, values, bias)


@attention.defjvp
def _differentiated(inputs: tuple[Tensor, ...], tangents: tuple[Tensor, ...]) -> Tensor:
    unfused = functools.partial(ops.dot_product_attention, flash_attention=False)
    return jax.jvp(unfused, inputs, tangents)
