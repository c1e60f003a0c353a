"""What a model remembers while a program runs, beside its config and its weights."""

import dataclasses
from typing import Any

import keras

from keras_vit.data import Provenance


@dataclasses.dataclass
class ModelState:
    """Keras does not look into a plain object, so it neither tracks nor saves these.

    Attributes:
        origin: The `weights.digest` of the checkpoint that the weights started from, if any.
        provenance: The images that runs have trained it on, and those that they held out.
        measured: The digest of the weights that a run measured, with the run's metrics.
        quantizations: Each call of `quantize`, as `quantization.record` returns it.
        feature_model: The model without its head, once it has been built.
        anomaly_statistics: A digest of the encoder, with the statistics that suit it.
        head_inputs: The symbolic tensors that the head reads, by its arguments' names.
    """

    origin: str | None = None
    provenance: Provenance = dataclasses.field(default_factory=Provenance)
    measured: tuple[str, dict[str, Any]] | None = None
    quantizations: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    feature_model: keras.Model | None = None
    anomaly_statistics: tuple[bytes, Any] | None = None
    head_inputs: dict[str, Any] = dataclasses.field(default_factory=dict)


def state_of(model: Any) -> ModelState:
    """Returns the state of one of our models. Any other has an empty one."""
    return getattr(model, "_runtime_state", None) or ModelState()
