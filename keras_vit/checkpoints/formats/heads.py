"""A head's task, as transformers' `problem_type`. timm's folders may have that key too."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_vit.config import ModelConfig

_PROBLEM_TYPES = {
    "classification": "single_label_classification",
    "multi_label": "multi_label_classification",
    "regression": "regression",
}
WRITTEN_TASKS = tuple(_PROBLEM_TYPES)
UNITS = ("target_scale/mean", "target_scale/std")  # Other libraries have no such layer.


def task_in(settings: Mapping[str, Any]) -> str:
    """Returns the task of a checkpoint that has a head, from its `config.json`."""
    tasks = {problem_type: task for task, problem_type in _PROBLEM_TYPES.items()}
    return tasks.get(settings.get("problem_type", ""), "classification")


def task_of_one_output(settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> str:
    """Returns the task of a head with one output, which may be a number or a sigmoid's logit.

    Where the checkpoint does not say which, the user's `task` does, and the head is kept.
    """
    is_replaced = any(overrides.get(key) is not None for key in ("num_classes", "class_names"))
    if settings.get("problem_type") or is_replaced or "multi_label" in overrides:
        return task_in(settings)
    if overrides.get("task") in _PROBLEM_TYPES:
        return overrides["task"]
    # transformers trains one output by its squared error.
    return "regression" if "model_type" in settings else "classification"


def settings_of(config: ModelConfig) -> dict[str, Any]:
    """Returns what `config.json` says of a head."""
    # A single logit goes through a sigmoid, which transformers calls multi-label.
    is_single = config.task == "classification" and config.num_classes == 1
    problem_type = _PROBLEM_TYPES["multi_label" if is_single else config.task]
    return {"problem_type": problem_type}


def with_units_in_head(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Returns the weights with a regression model's `TargetScale` folded into its linear head."""
    arrays = dict(arrays)
    if UNITS[0] in arrays:
        mean, std = arrays.pop(UNITS[0]), arrays.pop(UNITS[1])
        arrays["head/kernel"] = arrays["head/kernel"] * std
        arrays["head/bias"] = arrays["head/bias"] * std + mean
    return arrays
