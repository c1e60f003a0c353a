"""Carries what a head knows of its classes over to a head with other classes, by their names."""

import functools
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_vit.checkpoints.checkpoint import LazyArray
from keras_vit.config import ModelConfig, checks, output_names, some

# The weights whose last axis is the classes, each with a new class's first value.
_BY_CLASS = {
    **{
        f"head/{layer}{name}": 0.0
        for layer in ("", "patch_scores/", "cell_scores/")
        for name in ("kernel", "bias")
    },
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
    if twice := [name for name in new_names.values() if names.count(str(name)) > 1]:
        raise ValueError(f"Two classes would be called {twice[0]!r}. Classes cannot be merged.")
    return config.replace(class_names=names)


def shared_classes(old: ModelConfig, names: Any) -> list[str]:
    """Returns those of the names that are the name of just one of a model's classes."""
    counts = Counter(old.class_names or ())
    return [name for name in names or () if counts[name] == 1]


def with_classes_kept(
    weights: Mapping[str, LazyArray], old: ModelConfig, new: ModelConfig
) -> dict[str, LazyArray]:
    """Returns the weights with a column for each of the new classes."""
    if not (shared := set(shared_classes(old, new.class_names))):
        raise ValueError(
            "`keep_classes` needs `class_names` that the model has some of. Its own are "
            f"{some(list(old.class_names or ())) or 'unnamed'}. To give classes other names, pass "
            '`rename_classes={"old": "new"}`.'
        )
    places = {name: index for index, name in enumerate(old.class_names or ()) if name in shared}
    columns = np.array([places.get(name, -1) for name in new.class_names or ()])

    def rearranged(read: LazyArray, start: float) -> np.ndarray:
        array = np.asarray(read())
        # The logits of words lie far below zero, so there a zero would outshout them all.
        blank = array.mean(axis=-1, keepdims=True) if getattr(old, "cosine_head", False) else start
        return np.where(columns >= 0, array[..., columns], blank)

    return {
        name: functools.partial(rearranged, read, _BY_CLASS[name]) if name in _BY_CLASS else read
        for name, read in weights.items()
    }
