"""The paper's learning-rate schedules."""

import math
from typing import Any

import keras
from keras import ops

from keras_vit.backend import Tensor
from keras_vit.config import checks, register

DECAYS = ("cosine", "linear", "constant")


@register
class WarmupDecay(keras.optimizers.schedules.LearningRateSchedule):
    """A rate that rises linearly from 0 to its peak, and then falls until the last update.

    Args:
        learning_rate: The highest rate.
        steps: Updates in all.
        warmup_steps: Updates until the peak.
        decay: "cosine", "linear" or "constant".
        end_learning_rate: The last rate.

    Example:
        >>> [float(WarmupDecay(1.0, 12, warmup_steps=4, decay="linear")(t)) for t in (1, 4, 8)]
        [0.25, 1.0, 0.5]
    """

    def __init__(
        self,
        learning_rate: float,
        steps: int,
        warmup_steps: int = 0,
        decay: str = "cosine",
        end_learning_rate: float = 0.0,
    ) -> None:
        self.learning_rate = checks.positive("learning_rate", learning_rate)
        self.steps = checks.integer("steps", steps)
        self.warmup_steps = checks.integer("warmup_steps", warmup_steps, 0)
        self.decay = checks.choice("decay", decay, DECAYS)
        self.end_learning_rate = checks.number("end_learning_rate", end_learning_rate, 0)

    def __call__(self, step: Tensor) -> Tensor:
        update = ops.cast(step, "float32")
        span = max(self.steps - self.warmup_steps, 1)
        progress = ops.clip((update - self.warmup_steps) / span, 0.0, 1.0)
        if self.decay == "cosine":
            height = 0.5 * (1 + ops.cos(math.pi * progress))
        else:
            height = 1 - progress * float(self.decay == "linear")
        warmth = ops.minimum(update / self.warmup_steps, 1.0) if self.warmup_steps else 1.0
        peak, end = self.learning_rate, self.end_learning_rate
        return warmth * (end + (peak - end) * height)

    def get_config(self) -> dict[str, Any]:
        names = ("learning_rate", "steps", "warmup_steps", "decay", "end_learning_rate")
        return {name: getattr(self, name) for name in names}
