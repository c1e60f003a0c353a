"""Float32 in full. Accelerators multiply it as TF32 or bfloat16 unless they are told not to."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras


@contextlib.contextmanager
def full_float32() -> Iterator[None]:
    """Inside, products and convolutions keep every bit. The user's settings return afterwards."""
    backend = keras.config.backend()
    with contextlib.ExitStack() as undo:
        if backend == "jax":
            import jax

            undo.enter_context(jax.default_matmul_precision("highest"))
        elif backend == "tensorflow":
            _on_tensorflow(undo)
        else:
            _on_torch(undo)
        yield


def _on_tensorflow(undo: contextlib.ExitStack) -> None:
    import tensorflow as tf

    # This switch also decides whether a TPU multiplies in bfloat16.
    allow_tf32 = tf.config.experimental.enable_tensor_float_32_execution
    undo.callback(allow_tf32, tf.config.experimental.tensor_float_32_execution_enabled())
    allow_tf32(False)
    for name, is_on in tf.config.optimizer.get_experimental_options().items():
        if is_on and name.startswith("auto_mixed_precision"):
            undo.callback(tf.config.optimizer.set_experimental_options, {name: True})
            tf.config.optimizer.set_experimental_options({name: False})


def _on_torch(undo: contextlib.ExitStack) -> None:
    import torch
    from torch.backends import cuda, cudnn, mkldnn

    for device in ("cpu", "cuda"):
        if torch.is_autocast_enabled(device):
            undo.enter_context(torch.autocast(device, enabled=False))
    if not hasattr(cudnn, "conv"):  # PyTorch before 2.9
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        undo.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
        torch.set_float32_matmul_precision("highest")
        cudnn.allow_tf32 = False
        return
    # An unset level reports its parent's value. Setting parents first means that a child is
    # changed only if it has a value of its own, so restoring it does not end its inheritance.
    levels: list[Any] = [torch.backends, cudnn, cuda.matmul, cudnn.conv]
    levels += [getattr(mkldnn, operation) for operation in ("matmul", "conv")]
    for level in levels:
        if level.fp32_precision != "ieee":
            undo.callback(setattr, level, "fp32_precision", level.fp32_precision)
            level.fp32_precision = "ieee"
