"""What is fast on a CPU, by its features, the backend and the model's width."""

import functools
import os
from pathlib import Path

import keras

# The narrowest that has been measured to gain. Casting costs a narrow model more, in proportion.
_LEAST_WIDTH, _LEAST_WIDTH_ON_AMD = 768, 384
_LEAST_JAX = (0, 10)  # An earlier one may compute bfloat16 by way of float32.


@functools.cache
def _flags() -> set[str]:
    info = Path("/proc/cpuinfo")
    return set(info.read_text().split()) if info.exists() else set()


def has_vnni() -> bool:
    """Whether the CPU has x86's instructions for sums of 8-bit products."""
    return bool({"avx512_vnni", "avx_vnni"} & _flags())


def has_bfloat16() -> bool:
    """Whether the CPU multiplies bfloat16 itself. Only x86 under Linux has been measured."""
    # On Intel's CPUs without AMX, these instructions are no faster than those for float32.
    return "amx_bf16" in _flags() or {"avx512_bf16", "AuthenticAMD"} <= _flags()


def gains_from_bfloat16(width: int) -> bool:
    """Whether a ViT of this width is faster in mixed bfloat16 than in float32."""
    least = _LEAST_WIDTH_ON_AMD if "AuthenticAMD" in _flags() else _LEAST_WIDTH
    if width < least or not has_bfloat16():
        return False
    if keras.config.backend() == "jax":
        import jax

        return jax.__version_info__ >= _LEAST_JAX
    return keras.config.backend() == "torch" or os.environ.get("TF_ENABLE_ONEDNN_OPTS") != "0"


def advice(width: int | None) -> str:
    """Says in a line what would be much faster here, for a model of that width or for any."""
    if width is None:
        is_faster = gains_from_bfloat16(_LEAST_WIDTH)
        return 'On this CPU, `dtype="auto"` makes a large ViT about twice as fast.' * is_faster
    if keras.config.backend() != "torch" and 0 < width < 128:
        return "A ViT this narrow trains faster with KERAS_BACKEND=torch."
    return ""
