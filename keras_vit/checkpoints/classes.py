"""Copies a head's trained weights to a head with other classes, matching them by name."""

import functools
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_vit.checkpoints.checkpoint import LazyArray
from keras_vit.config import ModelConfig, checks, output_names, some

# The weights whose last axis is the classes, each with a new class's initial value.
_BY_CLASS = {
    "head/kernel": 0.0,
    "head/bias": 0.0,
    "head/patch_scores/kernel": 0.0,
    "head/patch_scores/bias": 0.0,
    "head/cell_scores/kernel": 0.0,
    "head/cell_scores/bias": 0.0,
    "target_scale/mean": 0.0,
    "target_scale/std": 1.0,
}


def renamed(config: ModelConfig, new_names: Any) -> ModelConfig:
    """Returns the config with some classes under other names. Unnamed ones go by their defaults."""
    if not isinstance(new_names, Mapping):
        raise ValueError(
            f'`rename_classes` must be a dict, as in {{"old": "new"}}. Received {new_names!r}.'
        )
    old = output_names(config)
    new_names = {str(name): new for name, new in new_names.items()}
    for name in new_names.keys() - set(old):
        raise ValueError(f"The model has no class {name!r}.{checks.suggestion(name, old)}")
    names = [str(new_names.get(name, name)) for name in old]
    if duplicates := [name for name in new_names.values() if names.count(str(name)) > 1]:
        raise ValueError(
            f"Two classes would be called {duplicates[0]!r}. Classes cannot be merged."
        )
    return config.replace(class_names=names)


def shared_classes(old: ModelConfig, names: Any) -> list[str]:
    """Returns the names that occur exactly once among a model's classes."""
    counts = Counter(old.class_names or ())
    return [name for name in names or () if counts[name] == 1]


def with_classes_kept(
    weights: Mapping[str, LazyArray], old: ModelConfig, new: ModelConfig
) -> dict[str, LazyArray]:
    """Returns the weights with a column for each of the new classes."""
    shared = set(shared_classes(old, new.class_names))
    if not shared:
        raise ValueError(
            "`keep_classes` needs `class_names` that the model has some of. Its own are "
            f"{some(list(old.class_names or ())) or 'unnamed'}. To give classes other names, pass "
            '`rename_classes={"old": "new"}`.'
        )
    indices = {name: index for index, name in enumerate(old.class_names or ()) if name in shared}
    columns = np.array([indices.get(name, -1) for name in new.class_names or ()])

    def rearranged(read: LazyArray, initial: float) -> np.ndarray:
        array = np.asarray(read())
        # Zero-shot logits lie far below zero, so a new class at zero would always win.
        fill = array.mean(axis=-1, keepdims=True) if getattr(old, "cosine_head", False) else initial
        return np.where(columns >= 0, array[..., columns], fill)

    return {
        name: functools.partial(rearranged, read, _BY_CLASS[name]) if name in _BY_CLASS else read
        for name, read in weights.items()
    }
