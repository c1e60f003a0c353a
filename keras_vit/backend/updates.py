"""The backends' own kernels for an update. Only XLA fuses operations by itself.

Written as separate operations, AdamW passes over every weight a dozen times.
"""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_vit.backend import replicas
from keras_vit.backend.primitives import Tensor

Rows = list[tuple[Any, ...]]  # A weight, its gradient and its two moments.


def global_norm(tensors: list[Tensor]) -> Tensor:
    """Returns the length of all the tensors as one vector."""
    if keras.config.backend() == "torch":
        import torch

        return torch.nn.utils.get_total_norm(tensors)
    if keras.config.backend() == "tensorflow":
        import tensorflow as tf

        return tf.linalg.global_norm(tensors)
    return ops.sqrt(sum(ops.sum(tensor * tensor) for tensor in tensors))


def adamw(gradient: Tensor, in_condition: bool) -> Callable[..., None] | None:
    """Returns a function that updates rows in place, where the backend has one to offer."""
    if keras.config.backend() == "torch" and gradient.device.type in ("cpu", "cuda"):
        return _torch_adamw
    if keras.config.backend() == "tensorflow" and not (in_condition or replicas.strategy()):
        return _tensorflow_adamw
    return None


def _torch_adamw(
    rows: Rows, step: Tensor, rate: Tensor, decay: float, excess: Tensor, beta_2: float
) -> None:
    import torch
    from torch.optim.adamw import adamw

    weights, means, squares = ([row[i].value for row in rows] for i in (0, 2, 3))
    gradients, done = [row[1].contiguous() for row in rows], [step - 1 for _ in rows]
    options = {"beta1": 0.9, "beta2": beta_2, "eps": 1e-8, "amsgrad": False, "maximize": False}
    options |= {"lr": rate, "weight_decay": decay, "grad_scale": excess}
    with torch.no_grad():
        adamw(weights, gradients, means, squares, [], done, fused=True, **options)


def _tensorflow_adamw(
    rows: Rows, step: Tensor, rate: Tensor, decay: float, excess: Tensor, beta_2: float
) -> None:
    import tensorflow as tf

    options = {"beta1": 0.9, "beta2": beta_2, "beta1_power": 0.9**step, "beta2_power": beta_2**step}
    # This kernel adds ε before it corrects the moments.
    options |= {"lr": rate, "epsilon": 1e-8 * tf.sqrt(1 - options["beta2_power"])}
    for weight, gradient, mean, square in rows:
        clipped = gradient if excess is None else gradient / excess
        if decay:
            # Otherwise every weight's decay is computed as the step begins, and held to its end.
            with tf.control_dependencies([clipped]):
                weight.value.assign_sub(rate * decay * weight.value.read_value())
        handles = {"var": weight.value.handle, "m": mean.value.handle, "v": square.value.handle}
        tf.raw_ops.ResourceApplyAdam(**handles, grad=clipped, **options)
