"""The optimiser of a bare `compile()`, which fits its schedule to each call of `fit`."""

import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_vit import replicas
from keras_vit.layers.common import Tensor, register
from keras_vit.models.optimizers import AdamW

# The "finetune" recipe is these settings too.
FINE_TUNING: dict[str, Any] = {"learning_rate": 3e-4, "head_rate": 5.0, "layer_decay": 0.9}
WEIGHT_DECAY, CLIP_NORM = 0.05, 1.0


@register
class AnnealedAdamW(AdamW):
    """AdamW whose rate warms up and then falls along a cosine, over the length of a `fit`.

    `compile` cannot know that length, so it is a variable that `fit` sets. The factor leaves
    `learning_rate` a plain number, which callbacks such as `ReduceLROnPlateau` may change.
    Where the length is unknown, as in `train_on_batch`, the rate stays at a third of its peak.
    """

    def __init__(self, **options: Any) -> None:
        defaults = {**FINE_TUNING, "weight_decay": WEIGHT_DECAY, "clip_norm": CLIP_NORM}
        super().__init__(**defaults | options)

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if not self.built:
            super().build(variables)
            self.span = self.add_variable((2,), name="span", aggregation="only_first_replica")

    def _rate(self) -> Tensor:
        step, length = ops.cast(self.iterations, "float32") - self.span[0], self.span[1]
        warmup = ops.minimum(length // 10, 200.0)
        fall = ops.maximum(step - warmup, 0.0) / ops.maximum(length - warmup, 1.0)
        factor = ops.minimum((step + 1) / (warmup + 1), 0.5 + 0.5 * ops.cos(math.pi * fall))
        return super()._rate() * ops.where(step < length, factor, 1 / 3)


class _TellSpan(keras.callbacks.Callback):
    """Tells the optimiser at which step this `fit` starts, and how many it has."""

    def __init__(self, optimizer: AnnealedAdamW) -> None:
        super().__init__()
        self.optimizer = optimizer

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        steps, done = self.params.get("steps") or 0, ops.convert_to_numpy(self.optimizer.iterations)
        self.optimizer.span.assign(
            [float(done - epoch * steps), float(self.params["epochs"] * steps)]
        )

    def on_train_end(self, logs: Any = None) -> None:
        self.optimizer.span.assign([0.0, 0.0])


def with_span(model: keras.Model, callbacks: Any) -> Any:
    """Returns `fit`'s callbacks, with the one that the default optimiser needs."""
    outer = getattr(model, "optimizer", None)
    optimizer = getattr(outer, "inner_optimizer", outer)
    if not isinstance(optimizer, AnnealedAdamW) or isinstance(
        callbacks, keras.callbacks.CallbackList
    ):
        return callbacks
    if not optimizer.built:
        with replicas.scope(model):
            model.optimizer.build(model.trainable_variables)
    return [_TellSpan(optimizer), *(keras.tree.flatten(callbacks) if callbacks else ())]
