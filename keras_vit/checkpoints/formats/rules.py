"""Matches a file's tensors to our weights, strictly and by shape alone."""

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from keras_vit.checkpoints.layout import LazyArray, layout
from keras_vit.checkpoints.tensors import Stored, Tensors
from keras_vit.config import ModelConfig, ViTConfig

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Rule:
    """Where one of our weights is in a foreign file. The result of `convert` is reshaped."""

    name: str
    shapes: tuple[Shape, ...]
    convert: Callable[[np.ndarray], np.ndarray] = np.asarray


def match(
    source: str, config: ModelConfig, tensors: Tensors, rule_for: Callable[[str, Shape], Rule]
) -> dict[str, LazyArray]:
    """Returns our weights, or raises for a tensor that is missing, misshapen or unused."""
    weights: dict[str, LazyArray] = {}
    unused = set(tensors)
    for ours, shape in layout(config):
        rule = rule_for(ours, shape)
        stored = require(source, tensors, rule.name)
        if stored.shape not in rule.shapes:
            raise ValueError(
                f"The tensor {rule.name!r} in {source} has the shape {stored.shape}, but the "
                f"checkpoint's config and its other tensors call for {rule.shapes[0]}."
            )
        weights[ours] = functools.partial(_read, stored, rule, shape)
        unused.discard(rule.name)
    if unused:
        more = f" and {len(unused) - 5} more" if len(unused) > 5 else ""
        raise ValueError(
            f"{source} has unexpected tensors that its architecture does not use: "
            f"{', '.join(sorted(unused)[:5])}{more}. Its config may be wrong, or it may be an "
            "unsupported variant."
        )
    return weights


def _read(stored: Stored, rule: Rule, shape: Shape) -> np.ndarray:
    return rule.convert(stored.read().astype("float32", copy=False)).reshape(shape)


def require(source: str, tensors: Tensors, name: str, rank: int | None = None) -> Stored:
    """Returns a tensor that the checkpoint must have, with `rank` axes if that is given."""
    if name not in tensors:
        raise ValueError(f"The tensor {name!r} is missing from {source}.")
    shape = tensors[name].shape
    if rank is not None and len(shape) != rank:
        raise ValueError(f"The tensor {name!r} in {source} has the shape {shape}, not {rank} axes.")
    return tensors[name]


def rename(ours: str, names: Mapping[str, Any]) -> str:
    """Translates the start of our name by the first pattern that fits, and keeps the rest."""
    for pattern, theirs in names.items():
        renamed, found = re.subn(f"^{pattern}(?=/|$)", theirs, ours)
        if found:
            return renamed
    raise KeyError(ours)


def positions_rule(name: str, shape: Shape, class_token: bool) -> Rule:
    """Some files give the class token no position, which is the same as a position of zero."""
    shapes = [(1, *shape), (1, shape[0] - 1, shape[1])]
    return Rule(
        name,
        tuple(shapes if class_token else shapes[:1]),
        lambda table: np.pad(table[0], ((shape[0] - table.shape[1], 0), (0, 0))),
    )


def pytorch_rule(config: ModelConfig, name: str, ours: str, shape: Shape) -> Rule:
    """Returns the rule for a tensor in PyTorch's layout. `name` still has our last part."""
    name = re.sub("/(kernel|gamma)$", ".weight", re.sub("/(bias|beta)$", ".bias", name))
    if isinstance(config, ViTConfig):
        if ours == "embedding/class_token":
            return Rule(name, ((1, 1, *shape),))
        if ours == "embedding/positions/table":
            return positions_rule(name, shape, config.class_token)
        if ours == "embedding/projection/kernel":
            shape = convolution_shape(config, shape)
    if len(shape) == 4:
        rows, columns, inputs, outputs = shape
        return Rule(name, ((outputs, inputs, rows, columns),), lambda w: w.transpose(2, 3, 1, 0))
    return Rule(name, (shape[::-1],), np.transpose)


def convolution_shape(config: ViTConfig, shape: Shape) -> Shape:
    """Returns the shape of the patch projection's kernel as a convolution."""
    size = config.patch_size
    return size, size, shape[0] // size**2, shape[1]


def unsupported(source: str, what: str) -> ValueError:
    """Returns the error for a variant of an architecture that this package does not build."""
    return ValueError(f"{source} is an unsupported variant: {what}.")
