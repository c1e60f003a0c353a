"""What is fast on a CPU, by its features, the backend and the model's width.

The thresholds come from `benchmarks/widths.py`.
"""

import functools
import importlib
import os
from pathlib import Path

import keras

# Below these, casting costs as much as the faster products save.
_LEAST_WIDTH = {"jax": 384, "tensorflow": 384, "torch": 384}
# The first versions that were measured. An earlier one may compute bfloat16 by way of float32.
_LEAST_VERSION = {"jax": (0, 10), "tensorflow": (2, 18), "torch": (2, 6)}


@functools.cache
def has_bfloat16() -> bool:
    """Whether the CPU multiplies bfloat16 itself. Only x86 under Linux has been measured."""
    info = Path("/proc/cpuinfo")
    flags = set(info.read_text().split()) if info.exists() else set()
    # On Intel's CPUs without AMX, these instructions are no faster than those for float32.
    return "amx_bf16" in flags or {"avx512_bf16", "AuthenticAMD"} <= flags


def gains_from_bfloat16(width: int) -> bool:
    """Whether a ViT of this width is faster in mixed bfloat16 than in float32."""
    backend = keras.config.backend()
    if backend not in _LEAST_WIDTH or width < _LEAST_WIDTH[backend] or not has_bfloat16():
        return False
    if backend == "tensorflow" and os.environ.get("TF_ENABLE_ONEDNN_OPTS") == "0":
        return False
    version = importlib.import_module(backend).__version__.split(".")[:2]
    return tuple(map(int, version)) >= _LEAST_VERSION[backend]


def advice(width: int | None) -> str:
    """Says in a line what would be much faster here, for a model of that width or for any."""
    if width is None:
        is_faster = gains_from_bfloat16(768)
        return 'On this CPU, `dtype="auto"` makes a large ViT about twice as fast.' * is_faster
    if keras.config.backend() != "torch" and 0 < width < 128:
        return "A ViT this narrow trains faster with KERAS_BACKEND=torch."
    return ""
