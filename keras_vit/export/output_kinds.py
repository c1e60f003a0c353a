"""What a model's outputs are: logits, probabilities, estimates, features, or unknown.

Our models declare it. For a user's own, it is inferred from the last layer and the compiled loss.
A bare dense layer may give logits for a softmax, logits for a sigmoid or plain numbers, so without
a loss it gives just "outputs".
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_vit.config import ModelConfig
from keras_vit.models import ImageModel, guards
from keras_vit.tasks import task_of

UNKNOWN = "outputs"
_PASS_THROUGH = (keras.layers.InputLayer, keras.layers.Identity, keras.layers.Dropout)
_REGRESSION_LOSSES = ("meansquared", "meanabsolute", "huber", "logcosh")


@dataclasses.dataclass(frozen=True)
class OutputKind:
    """The meaning of a model's outputs, as an export's description records it.

    Attributes:
        config: The resizing rule, the task and the classes.
        name: "logits", "probabilities", "estimates", "features" or "outputs".
        tensors: The outputs' names in the file, in a list or a dict if there are several.
        owner: The model of ours whose head gives the outputs, if there is one.
    """

    config: ModelConfig
    name: str
    tensors: Any
    owner: ImageModel | None = None


def of_ours(model: ImageModel) -> OutputKind:
    """Returns the meaning that a model's config states."""
    name = task_of(model.config).output_name if model.num_classes else "features"
    return OutputKind(model.config, name, name, model)


def of_users(
    model: keras.Model, config: ModelConfig, loss: Any, outputs: Any, names: Sequence[str] | None
) -> OutputKind:
    """Returns the meaning of a traced model's `outputs`. The `config` is of its input alone."""
    steps = _steps(model)
    name, owner = UNKNOWN, None
    fields: dict[str, Any] = {}
    if not isinstance(outputs, np.ndarray):
        tensors = _tensor_names(outputs)
    else:
        # Look past a final softmax or sigmoid for a model of ours, whose classes still apply.
        has_activation = _activation(steps[-1]) is not None
        last = steps[-2] if has_activation and not _has_kernel(steps[-1]) else steps[-1]
        if isinstance(last, ImageModel) and last.num_classes:
            owner = last
            names = last.class_names if names is None else names
        name, task = _infer_kind(steps[-1], loss, outputs)
        if task:
            fields = {"task": task, "num_classes": outputs.shape[-1]}
        tensors = name
    if names is not None:
        if not isinstance(outputs, np.ndarray) or len(names) != outputs.shape[-1]:
            shapes = keras.tree.map_structure(lambda x: str((None, *x.shape[1:])), outputs)
            raise ValueError(
                f"`class_names` must name each column of one output, but it has {len(names)} "
                f"names and the model returns {shapes}."
            )
        fields |= {"num_classes": len(names), "class_names": names}
    return OutputKind(config.replace(**fields), name, tensors, owner)


def _infer_kind(last: Any, loss: Any, outputs: np.ndarray) -> tuple[str, str | None]:
    """Returns the name of a single output, and its task if that is known."""
    if isinstance(last, ImageModel):
        return of_ours(last).name, last.config.task if last.num_classes else None
    if outputs.ndim != 2:
        return UNKNOWN if _has_kernel(last) or _activation(last) else "features", None

    loss = next(iter(keras.tree.flatten(loss)), None)  # One output's may come in a list or a dict.
    loss_name = _loss_name(loss)
    settings = loss.get_config() if isinstance(loss, keras.losses.Loss) else {}
    is_binary = "binary" in loss_name or settings.get("kind") == "sigmoid"
    sigmoid_task = "multi_label" if outputs.shape[-1] > 1 else "classification"
    # Our own cross-entropy has a `kind`, and takes logits alone.
    from_logits = settings.get("from_logits", "kind" in settings)
    in_unit_range = bool(((outputs >= 0) & (outputs <= 1)).all())
    sums_to_one = outputs.shape[-1] > 1 and np.allclose(outputs.sum(axis=-1), 1, atol=1e-4)
    if in_unit_range and sums_to_one and _activation(last) != "sigmoid":
        return "probabilities", "classification"
    if loss_name.startswith(_REGRESSION_LOSSES):
        return "estimates", "regression"
    if _activation(last) == "sigmoid" or (is_binary and in_unit_range and not from_logits):
        return "probabilities", sigmoid_task
    if from_logits and _activation(last) is None:
        return "logits", sigmoid_task if is_binary else "classification"
    return UNKNOWN if _has_kernel(last) or _activation(last) else "features", None


def _steps(model: keras.Model) -> list[Any]:
    """Lists a traced model's operations. The last gives its output, if it has only one."""
    steps = []
    for step in model.operations:
        is_graph = isinstance(step, keras.Model) and hasattr(step, "operations")
        if is_graph and not isinstance(step, ImageModel) and len(step.outputs) == 1:
            steps += _steps(step)
        elif not isinstance(step, _PASS_THROUGH) and not _is_linear_activation(step):
            steps.append(step)
    return steps


def _is_linear_activation(step: Any) -> bool:
    """Keras recommends one after a model in mixed precision, to return float32."""
    return isinstance(step, keras.layers.Activation) and step.activation is keras.activations.linear


def _activation(step: Any) -> str | None:
    """Returns "softmax" or "sigmoid" if a layer or an operation ends in that."""
    if isinstance(step, keras.layers.Activation) or _has_kernel(step):
        name = getattr(getattr(step, "activation", None), "__name__", None)
    else:
        name = type(step).__name__.lower()
    return name if name in ("softmax", "sigmoid") else None


def _has_kernel(step: Any) -> bool:
    return hasattr(step, "kernel")


def _loss_name(loss: Any) -> str:
    """Spells a loss in one way, be it a name, a function or an object."""
    loss = keras.losses.get(loss) if isinstance(loss, str) else loss
    return getattr(loss, "__name__", type(loss).__name__).replace("_", "").lower()


def _tensor_names(outputs: Any) -> Any:
    """Names several outputs by their keys where a file can, and otherwise by their order."""
    tensors = keras.tree.flatten(outputs)
    if isinstance(outputs, dict) and all(isinstance(x, np.ndarray) for x in outputs.values()):
        keys = [str(key) for key in outputs]
        if all(key.isascii() and key.isidentifier() and key != "images" for key in keys):
            return {key: key for key in keys}
    return keras.tree.pack_sequence_as(outputs, [f"output_{i}" for i in range(len(tensors))])


def has_untrained_head(meaning: OutputKind) -> bool:
    """Whether the outputs come from a head of ours that was never trained, even in part."""
    if meaning.owner is None or not meaning.owner.num_classes:
        return False
    return bool(guards.untrained_outputs(meaning.owner).any())
