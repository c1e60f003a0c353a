"""A format is a table of rules. Each can be undone, so one table both reads and writes."""

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from keras_vit.backend import Shape
from keras_vit.checkpoints.checkpoint import LazyArray, Outline
from keras_vit.checkpoints.tensors import Stored, Tensors
from keras_vit.config import ModelConfig, ViTConfig


@dataclasses.dataclass(frozen=True)
class Rule:
    """Where a layer or a weight of ours is in another library's file.

    Attributes:
        ours: A pattern for the start of our name.
        theirs: What replaces it, as `re.sub` takes it.
        reshape: Maps our shape and the config to the way that they divide its axes.
        third: Which third of their tensor it is, where they join queries, keys and values.
        mend: Turns another form of their tensor into the one of the expected shape.
    """

    ours: str
    theirs: Any
    reshape: Callable[[Shape, Any], Shape] = lambda shape, _: shape
    third: int | None = None
    mend: Callable[[Stored, Shape, Any], Stored] = lambda stored, *_: stored


@dataclasses.dataclass(frozen=True)
class Format:
    """A library's names and shapes.

    Attributes:
        rules: The first that fits a name applies.
        leaves: Their spelling of the last part of a name, with its separator.
        outputs_first: Whether a kernel's outputs are its first axis, as in PyTorch.
    """

    rules: Sequence[Rule]
    leaves: Mapping[str, str]
    outputs_first: bool = False

    def find(self, ours: str) -> tuple[Rule, str]:
        """Returns the rule for one of our weights, and their name for it."""
        for rule in self.rules:
            name, found = re.subn(f"^{rule.ours}(?=/|$)", rule.theirs, ours)
            if found:
                start, _, leaf = name.rpartition("/")
                return rule, start + self.leaves[leaf] if start and leaf in self.leaves else name
        raise ValueError(f"This format has no place for the weight {ours}.")

    def _arrange(self, ours: str, shape: Shape, config: Any) -> tuple[Shape, Sequence[int]]:
        """Their tensor is ours, reshaped to the first of these and transposed by the second."""
        shape = self.find(ours)[0].reshape(shape, config)
        if self.outputs_first and ours.endswith("/kernel"):
            return shape, (3, 2, 0, 1) if len(shape) == 4 else (1, 0)
        return shape, range(len(shape))

    def write(self, config: ModelConfig, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Returns our weights as their tensors."""
        parts: dict[str, dict[int, np.ndarray]] = {}
        for ours, array in arrays.items():
            rule, name = self.find(ours)
            shape, axes = self._arrange(ours, array.shape, config)
            parts.setdefault(name, {})[rule.third or 0] = array.reshape(shape).transpose(axes)
        return {name: np.concatenate([p[i] for i in sorted(p)]) for name, p in parts.items()}

    def read(
        self, source: str, config: ModelConfig, tensors: Tensors, wanted: Mapping[str, Outline]
    ) -> dict[str, LazyArray]:
        """Returns our weights, or raises for a tensor that is missing, misshapen or unused."""
        weights: dict[str, LazyArray] = {}
        unused = set(tensors)
        # Kernels come first, since their shapes say the most in a message.
        for ours, weight in sorted(wanted.items(), key=lambda item: "/kernel" not in item[0]):
            rule, name = self.find(ours)
            shape, axes = self._arrange(ours, weight.shape, config)
            first, *rest = (shape[axis] for axis in axes)
            expected = (first if rule.third is None else 3 * first, *rest)
            stored = rule.mend(require(source, tensors, name), expected, config)
            if stored.shape != expected:
                raise ValueError(
                    f"The tensor {name!r} in {source} has the shape {stored.shape}, but the "
                    f"checkpoint's config and its other tensors call for {expected}."
                )
            weights[ours] = functools.partial(_as_ours, stored, rule, axes, weight.shape)
            unused.discard(name)
        if unused:
            more = f" and {len(unused) - 5} more" if len(unused) > 5 else ""
            raise ValueError(
                f"{source} has unexpected tensors that its architecture does not use: "
                f"{', '.join(sorted(unused)[:5])}{more}. Its config may be wrong, or it may be "
                "an unsupported variant."
            )
        return weights


def _as_ours(stored: Stored, rule: Rule, axes: Sequence[int], shape: Shape) -> np.ndarray:
    array = stored.read().astype("float32", copy=False)
    if rule.third is not None:
        array = np.split(array, 3)[rule.third]
    return array.transpose(np.argsort(axes)).reshape(shape)


@dataclasses.dataclass(frozen=True)
class Foreign:
    """What a reader found. It has `tensors` only if the weights are wanted."""

    source: str
    config: Any
    format: Format
    tensors: Tensors | None
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)


PYTORCH_LEAVES = {"kernel": ".weight", "gamma": ".weight", "bias": ".bias", "beta": ".bias"}


def embedding_rules(projection: str, class_token: str, positions: str) -> list[Rule]:
    """Returns the rules of equation 1, whose shapes are the same in every format."""
    return [
        Rule("embedding/projection", projection, _as_convolution),
        Rule("embedding/class_token", class_token, lambda shape, _: (1, 1, *shape)),
        Rule("embedding/positions/table", positions, lambda s, _: (1, *s), mend=_with_class_entry),
    ]


def _as_convolution(shape: Shape, config: ViTConfig) -> Shape:
    size = config.patch_size
    return (size, size, shape[0] // size**2, shape[1]) if len(shape) == 2 else shape


def _with_class_entry(stored: Stored, expected: Shape, config: Any) -> Stored:
    """Some files give the class token no position, which is the same as a position of zero."""
    if not config.class_token or stored.shape != (1, expected[1] - 1, expected[2]):
        return stored
    return Stored(expected, lambda: np.pad(stored.read(), ((0, 0), (1, 0), (0, 0))))


def require(source: str, tensors: Tensors, name: str, rank: int | None = None) -> Stored:
    """Returns a tensor that the checkpoint must have, with `rank` axes if that is given."""
    if name not in tensors:
        raise ValueError(f"The tensor {name!r} is missing from {source}.")
    shape = tensors[name].shape
    if rank is not None and len(shape) != rank:
        raise ValueError(f"The tensor {name!r} in {source} has the shape {shape}, not {rank} axes.")
    return tensors[name]


def unsupported(source: str, what: str) -> ValueError:
    """Returns the error for a variant of an architecture that this package does not build."""
    return ValueError(f"{source} is an unsupported variant: {what}.")
