"""A run's callbacks: checkpoints, the check for divergence, and weight averaging."""

import dataclasses
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_vit.backend import replicas, seed_dropout
from keras_vit.config import duration
from keras_vit.optimization import LayerwiseOptimizer

Logs = dict[str, Any]
_UNTIMED_CALLS, _TIMED_SECONDS = 2, 5  # The first calls compile, and allocate memory.


class DivergenceError(FloatingPointError):
    """The loss or the weights are no longer finite."""

    def __init__(self, what: str, epoch: int) -> None:
        super().__init__(
            f"{what} became non-finite (NaN or infinite) in epoch {epoch + 1}, so the run has "
            "stopped, and what it had saved is untouched. Start a fresh model in a new folder "
            "with a lower `learning_rate`, a longer `warmup` or `clip_norm=1.0`. Check too that "
            "the images hold no NaN, and prefer mixed_bfloat16 to mixed_float16."
        )


@dataclasses.dataclass
class Progress:
    """How far a run has come. With the variables, this is all that resuming needs."""

    epoch: int = 0
    batch: int = 0  # Completed updates of the current epoch.
    partial: Logs = dataclasses.field(default_factory=dict)  # The mean logs of those updates.
    history: list[Logs] = dataclasses.field(default_factory=list)
    best_epoch: int | None = None  # The epoch that is kept: the last, unless one is picked.
    best_score: float | None = None
    seconds: float = 0.0
    stopped: bool = False
    probe: Logs = dataclasses.field(default_factory=dict)  # The logs of epoch 0, if it has one.

    @property
    def kept(self) -> Logs:
        """The logs of the epoch that is kept."""
        assert self.best_epoch is not None
        return [self.probe, *self.history][self.best_epoch]

    def by_key(self) -> dict[str, list[Any]]:
        """Returns each logged value for each epoch so far."""
        keys = dict.fromkeys(key for logs in self.history for key in logs)
        return {key: [logs.get(key) for logs in self.history] for key in keys}


class RunCallbacks(keras.callbacks.CallbackList):
    """Makes a run's `fit` calls, one for each epoch, look like one `fit` to its callbacks."""

    def on_train_begin(self, logs: Logs | None = None) -> None:
        """Ignores the start of a `fit`."""

    def on_train_end(self, logs: Logs | None = None) -> None:
        """Ignores the end of a `fit`."""

    def begin(self) -> None:
        """Announces the start of the run."""
        super().on_train_begin()

    def end(self, logs: Logs) -> None:
        """Announces the end of the run."""
        super().on_train_end(logs)


class Checkpointer(keras.callbacks.Callback):
    """Tracks the position in an epoch, saves at intervals, and stops on a non-finite loss."""

    def __init__(
        self,
        progress: Progress,
        save: Callable[[], None],
        interval: float,
        seed: int,
        accumulation: int,
    ) -> None:
        super().__init__()
        self.progress, self.save, self.interval, self.seed = progress, save, interval, seed
        self.accumulation = accumulation  # Micro-batches in an update.

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        # Micro-batches done before a resumption. Keras counts the rest from 0.
        self.offset = self.progress.batch * self.accumulation
        self.earlier_logs = self.progress.partial
        self.saved_at = time.monotonic()

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        position = (self.seed, self.progress.epoch, self.offset + batch, replicas.hosts()[0])
        seed_dropout(hash(position) % 2**63)

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        assert logs is not None
        if not math.isfinite(logs["loss"]):
            raise DivergenceError("The loss", self.progress.epoch)
        count = min(batch + 1, self.params["steps"])  # `steps_per_execution` may overshoot.
        done = self.offset + count
        if done % self.accumulation:
            return
        self.progress.batch = done // self.accumulation
        self.progress.partial = {
            key: (self.earlier_logs.get(key, 0.0) * self.offset + float(value) * count) / done
            for key, value in logs.items()
        }
        is_due = time.monotonic() - self.saved_at >= self.interval
        if replicas.gather(np.int32(is_due)).any() and count < self.params["steps"]:
            _ = self.model  # On JAX, this property syncs the variables with the training state.
            self.save()
            self.saved_at = time.monotonic()

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        assert logs is not None
        # Keras's metrics cover every replica, but not the batches before a resumption.
        logs.update({k: v for k, v in self.progress.partial.items() if self.offset or k == "loss"})
        if not math.isfinite(logs.get("val_loss", 0.0)):
            raise DivergenceError("The validation loss", epoch)
        check_finite(self.model.trainable_variables, epoch)
        self.logs = logs


class TimeLeft(keras.callbacks.Callback):
    """Says once how long the run will take, when it has timed enough steps.

    `later_work` returns the training steps and the compilations that follow this epoch's steps.
    """

    def __init__(
        self, later_work: Callable[[], tuple[float, float]], say: Callable[[str], None]
    ) -> None:
        super().__init__()
        self.later_work, self.say, self.has_spoken = later_work, say, False
        self.timings: list[tuple[float, int]] = []  # The seconds and the steps of each call.

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        self.begun = time.monotonic(), batch

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        if self.has_spoken:
            return
        steps_left = max(self.params["steps"] - batch - 1, 0)
        self.timings.append((time.monotonic() - self.begun[0], batch + 1 - self.begun[1]))
        if len(self.timings) <= _UNTIMED_CALLS:
            return
        seconds, steps = np.sum(self.timings[_UNTIMED_CALLS:], axis=0)
        if seconds > _TIMED_SECONDS or not steps_left:
            step_seconds, (first_seconds, first_steps) = seconds / steps, self.timings[0]
            compile_seconds = max(first_seconds - first_steps * step_seconds, 0)
            later_steps, compilations = self.later_work()
            left = duration(
                step_seconds * (steps_left + later_steps) + compile_seconds * compilations
            )
            after_bar = "\n" if self.params["verbose"] == 1 else ""
            self.say(f"{after_bar}Training will take about {left} more.")
            self.has_spoken = True


def restores_best_weights(callback: keras.callbacks.Callback) -> bool:
    """Whether a user's callback picks the epoch to keep."""
    return isinstance(callback, keras.callbacks.EarlyStopping) and callback.restore_best_weights


def check_finite(variables: Sequence[keras.Variable], epoch: int) -> None:
    """Checks the weights, since a finite loss was computed before the last update."""
    if not all(ops.all(ops.isfinite(variable)) for variable in variables):
        raise DivergenceError("A weight", epoch)


class Averaging(keras.callbacks.Callback):
    """Swaps the averaged weights into the model for validation and for saving."""

    def __init__(self, optimizer: LayerwiseOptimizer) -> None:
        super().__init__()
        self.optimizer, self.in_model = optimizer, False

    def on_test_begin(self, logs: Logs | None = None) -> None:
        self.use(True)

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        self.use(True)

    def use(self, averaged: bool) -> None:
        """Swaps the weights with their averages, unless the wanted ones are in the model."""
        if averaged != self.in_model:
            pairs = zip(self.model.trainable_variables, self.optimizer.averages, strict=False)
            for weight, average in pairs:
                current = ops.copy(weight)
                weight.assign(ops.copy(average))
                average.assign(current)
            self.in_model = averaged
