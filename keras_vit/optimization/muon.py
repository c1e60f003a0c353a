"""Muon, which moves a matrix equally far along each of its gradient's singular directions.

Keras's own has the limits that `optimizers` names, so a run could not use it on several devices.
"""

import keras
from keras import ops

from keras_vit.backend import Tensor
from keras_vit.config import place_of, register
from keras_vit.optimization.optimizers import AdamW

_MOMENTUM = 0.95
_QUINTIC = (3.4445, -4.775, 2.0315)  # Five rounds of it bring a singular value to about 0.7-1.2.
_ADAM_RMS = 0.2  # The size of a typical entry of Adam's update (arXiv 2502.16982).


@register
class Muon(AdamW):
    """Muon for the kernels below the head, and AdamW for all other weights.

    It takes the arguments of `AdamW`. Its updates are scaled to the size of Adam's, so that one
    learning rate serves both. It suits training from scratch.

    Example:
        >>> Muon(8e-3, weight_decay=0.1).weight_decay
        0.1
    """

    def _slot_names(self, weight: keras.Variable) -> tuple[str, ...]:
        is_hidden = weight.path.endswith("kernel") and place_of(weight).role != "head"
        return ("momentum",) if is_hidden else super()._slot_names(weight)

    def _direction(self, gradient: Tensor, step: Tensor, *slots: Tensor) -> tuple[Tensor, ...]:
        if len(slots) == 2:
            return super()._direction(gradient, step, *slots)
        momentum = _MOMENTUM * slots[0] + gradient
        nesterov = ops.reshape(gradient + _MOMENTUM * momentum, (-1, gradient.shape[-1]))
        direction = _orthogonalized(nesterov) * (_ADAM_RMS * max(nesterov.shape) ** 0.5)
        return ops.reshape(direction, gradient.shape), momentum


def _orthogonalized(matrix: Tensor) -> Tensor:
    """Returns about UVᵀ of a matrix UΣVᵀ, by Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:  # The products are cheaper along the short side.
        return ops.transpose(_orthogonalized(ops.transpose(matrix)))
    a, b, c = _QUINTIC
    x = matrix / (ops.sqrt(ops.sum(matrix * matrix)) + 1e-7)
    for _ in range(5):
        gram = x @ ops.transpose(x)
        x = a * x + (b * gram + c * (gram @ gram)) @ x
    return x
