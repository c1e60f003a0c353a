"""How a run is carried out, beside its recipe."""

import dataclasses
import sys
from collections.abc import Sequence
from typing import Any

import keras

from keras_vit.backend import Placement, replicas
from keras_vit.config import say
from keras_vit.training.distillation.inputs import DistillationInputs
from keras_vit.training.procedures.base import Procedure

_SCHEDULERS = (keras.callbacks.LearningRateScheduler, keras.callbacks.ReduceLROnPlateau)


@dataclasses.dataclass(frozen=True)
class Options:
    """The procedure, the devices, and the arguments of `train` that are no part of a recipe."""

    procedure: Procedure
    seed: int
    callbacks: Sequence[keras.callbacks.Callback]
    checkpoint_minutes: float
    verbose: int
    placement: Placement
    compile_options: dict[str, Any]
    command: str  # What the user ran, for the run's page.
    distillation: DistillationInputs | None = None

    def __post_init__(self) -> None:
        for callback in self.callbacks:
            if isinstance(callback, _SCHEDULERS):
                raise ValueError(
                    f"A recipe has its own schedule, which {type(callback).__name__} cannot "
                    "change. Set `decay` and `warmup`, or use `model.compile()` and `model.fit`."
                )

    def say(self, message: str) -> None:
        """Prints a line of progress, unless the run is silent."""
        if self.verbose:
            say(message)


def verbosity(verbose: int | str) -> int:
    """Returns 0, 1 or 2. Only the first host prints."""
    if verbose == "auto":
        verbose = 1 if sys.stdout.isatty() or "ipykernel" in sys.modules else 2
    if verbose not in (0, 1, 2):
        raise ValueError(f'`verbose` must be 0, 1, 2 or "auto". Received {verbose!r}.')
    return 0 if replicas.hosts()[0] else int(verbose)
