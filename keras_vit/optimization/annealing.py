"""The optimiser of a bare `compile()`, which fits its schedule to each call of `fit`."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import keras
from keras import ops

from keras_vit.backend import Tensor, replicas
from keras_vit.config import register
from keras_vit.optimization.optimizers import AdamW

WEIGHT_DECAY, CLIP_NORM = 0.05, 1.0  # The "finetune" recipe has these too.
_UNKNOWN, _SET_BY_USER = 0.0, -1.0  # In place of a length.


@register
class AnnealedAdamW(AdamW):
    """AdamW whose rate warms up and then falls along a cosine, over the length of a `fit`.

    `compile` cannot know that length, so it is a variable that `fit` sets. Where the length is
    unknown, as in `train_on_batch`, the rate stays at a third of its peak.

    During a `fit`, `learning_rate` is the rate of the next update, and otherwise it is the peak.
    A callback that sets it, such as `ReduceLROnPlateau`, is in charge for the rest of that `fit`.
    """

    def __init__(self, **options: Any) -> None:
        defaults: dict[str, Any] = {"weight_decay": WEIGHT_DECAY, "clip_norm": CLIP_NORM}
        super().__init__(**defaults | options)
        self.anneals = False  # Whether a `fit` is under way, and the rate is ours to steer.
        self.was_set = False
        self.taken_over: tuple[float, float] | None = None  # The peak and the rate, at that time.

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if not self.built:
            super().build(variables)
            self.span = self.add_variable((2,), name="span", aggregation="only_first_replica")

    @property
    def learning_rate(self) -> Any:
        return _Reading(self) if self.anneals else super().learning_rate

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        if self.anneals:
            self.taken_over = (_number(super().learning_rate), _number(self._rate()))
        AdamW.learning_rate.fset(self, value)
        self.was_set = True
        if self.anneals:
            self.anneals = False
            self.span.assign([0.0, _SET_BY_USER])

    def _rate(self) -> Tensor:
        step, length = ops.cast(self.iterations, "float32") - self.span[0], self.span[1]
        warmup = ops.minimum(ops.maximum(length, 0.0) // 10, 200.0)
        fall = ops.maximum(step - warmup, 0.0) / ops.maximum(length - warmup, 1.0)
        factor = ops.minimum((step + 1) / (warmup + 1), 0.5 + 0.5 * ops.cos(math.pi * fall))
        steady = ops.where(ops.equal(length, _UNKNOWN), 1 / 3, 1.0)
        return super()._rate() * ops.where(length > 0, factor, steady)


class _Reading(keras.Variable):
    """The rate of the next update. To assign to it is to set the optimiser's rate."""

    def __init__(self, optimizer: AnnealedAdamW) -> None:
        super().__init__(ops.convert_to_numpy(optimizer._rate()), trainable=False, name="rate")
        self.optimizer = optimizer

    def assign(self, value: Any) -> None:
        self.optimizer.learning_rate = value


def _number(rate: Tensor) -> float:
    return float(ops.convert_to_numpy(rate))


def _default_optimizer(model: keras.Model) -> AnnealedAdamW | None:
    outer = getattr(model, "optimizer", None)
    optimizer = getattr(outer, "inner_optimizer", outer)
    return optimizer if isinstance(optimizer, AnnealedAdamW) else None


class _LogRate(keras.callbacks.Callback):
    """Comes before the user's callbacks, so that they find the rate in the logs."""

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        logs["learning_rate"] = _number(self.model.optimizer.learning_rate)


class _TellSpan(keras.callbacks.Callback):
    """Tells the optimiser at which step this `fit` starts, and how many it has.

    It comes after the user's callbacks, so that a scheduler starts from the peak rate.
    """

    def __init__(self, optimizer: AnnealedAdamW) -> None:
        super().__init__()
        self.optimizer = optimizer

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        optimizer, steps = self.optimizer, self.params.get("steps") or 0
        start = ops.convert_to_numpy(optimizer.iterations) - epoch * steps
        length = _SET_BY_USER if optimizer.was_set else self.params["epochs"] * steps
        optimizer.span.assign([float(start), float(length)])
        optimizer.anneals = not optimizer.was_set


@contextlib.contextmanager
def over_one_fit(model: keras.Model, callbacks: Any) -> Iterator[Any]:
    """Yields `fit`'s callbacks, with those that the default optimiser needs."""
    optimizer = _default_optimizer(model)
    if optimizer is None or isinstance(callbacks, keras.callbacks.CallbackList):
        yield callbacks
        return
    if not optimizer.built:
        with replicas.scope(model):
            model.optimizer.build(model.trainable_variables)
    optimizer.was_set, optimizer.taken_over = False, None
    try:
        yield [_LogRate(), *keras.tree.flatten(callbacks or []), _TellSpan(optimizer)]
    finally:
        optimizer.anneals = False
        optimizer.span.assign([0.0, _UNKNOWN])
        if optimizer.taken_over:  # What a callback cut carries over, but not the annealing.
            peak, annealed = optimizer.taken_over
            share = _number(optimizer.learning_rate) / max(annealed, 1e-30)
            optimizer.learning_rate = peak * min(share, 1.0)
