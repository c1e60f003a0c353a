"""A format is a table of rules. Each can be undone, so one table both reads and writes."""

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_vit.backend import Shape
from keras_vit.checkpoints.checkpoint import LazyArray, Outline
from keras_vit.checkpoints.tensors import Stored, Tensors
from keras_vit.config import (
    ModelConfig,
    ViTConfig,
    checks,
    fields_of,
    resnet_of,
    stages,
)

POSITION_TABLE = "embedding/positions/table"  # Our name for the learned positions.


@dataclasses.dataclass(frozen=True)
class Rule:
    """Where a layer or a weight of ours is in another library's file.

    Attributes:
        ours: A pattern for the start of our name.
        theirs: What replaces it, as `re.sub` takes it.
        reshape: Maps our shape and the config to their shape, before any transposition.
        part: `(index, count)`, where their tensor fuses several of ours, such as Q, K and V.
        repair: Turns another form of their tensor into the one of the expected shape.
    """

    ours: str
    theirs: Any
    reshape: Callable[[Shape, Any], Shape] = lambda shape, _: shape
    part: tuple[int, int] = (0, 1)
    repair: Callable[[Stored, Shape, Any], Stored] = lambda stored, *_: stored


@dataclasses.dataclass(frozen=True)
class Format:
    """A library's names and shapes.

    Attributes:
        rules: The first that fits a name applies.
        leaves: Their spelling of the last part of a name, with its separator.
        outputs_first: Whether a kernel's outputs are its first axis, as in PyTorch.
        second_head: The name of a layer whose logits they average with the head's. Our one head
            reads the inputs of both.
    """

    rules: Sequence[Rule]
    leaves: Mapping[str, str]
    outputs_first: bool = False
    second_head: str | None = None

    def find(self, ours: str) -> tuple[Rule, str]:
        """Returns the rule for one of our weights, and their name for it."""
        for rule in self.rules:
            name, matched = re.subn(f"^{rule.ours}(?=/|$)", rule.theirs, ours)
            if matched:
                layer, _, leaf = name.rpartition("/")
                if layer and leaf in self.leaves:
                    name = layer + self.leaves[leaf]
                return rule, name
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
            parts.setdefault(name, {})[rule.part[0]] = array.reshape(shape).transpose(axes)
        tensors = {name: np.concatenate([p[i] for i in sorted(p)]) for name, p in parts.items()}
        if self.second_head and "head/kernel" in arrays:
            weight, other_weight = self._head_names("kernel")
            bias, other_bias = self._head_names("bias")
            tensors[weight], tensors[other_weight] = np.split(2 * tensors[weight], 2, axis=1)
            tensors[other_bias] = tensors[bias]
        return tensors

    def _head_names(self, leaf: str) -> tuple[str, str]:
        return self.find(f"head/{leaf}")[1], f"{self.second_head}{self.leaves[leaf]}"

    def _with_one_head(self, source: str, tensors: Tensors) -> Tensors:
        """Fuses DeiT's two heads into one whose logits are the mean of theirs."""
        tensors = dict(tensors)
        for leaf, rank in (("kernel", 2), ("bias", 1)):
            names = self._head_names(leaf)
            both = [require(source, tensors, name, rank).read().astype("float32") for name in names]
            if both[0].shape != both[1].shape:
                raise ValueError(f"{names[0]!r} and {names[1]!r} in {source} differ in shape.")
            joined = (np.hstack(both) if rank == 2 else both[0] + both[1]) / 2
            tensors[names[0]] = Stored(joined.shape, joined.copy)
            del tensors[names[1]]
        return tensors

    def read(
        self, source: str, config: ModelConfig, tensors: Tensors, wanted: Mapping[str, Outline]
    ) -> dict[str, LazyArray]:
        """Returns our weights, or raises for a tensor that is missing, misshapen or unused."""
        weights: dict[str, LazyArray] = {}
        if self.second_head and "head/kernel" in wanted:
            tensors = self._with_one_head(source, tensors)
        unused = set(tensors)
        # Kernels come first, since their shapes say the most in a message.
        for ours, weight in sorted(wanted.items(), key=lambda item: "/kernel" not in item[0]):
            rule, name = self.find(ours)
            shape, axes = self._arrange(ours, weight.shape, config)
            first, *rest = [shape[axis] for axis in axes]
            expected = (rule.part[1] * first, *rest)
            stored = rule.repair(require(source, tensors, name), expected, config)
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
    index, count = rule.part
    array = np.split(array, count)[index]
    return array.transpose(np.argsort(axes)).reshape(shape)


@dataclasses.dataclass(frozen=True)
class Foreign:
    """What a reader found. It has `tensors` only if the weights are wanted.

    `undecided` has a message for each setting that cannot be as the checkpoint's library has it.
    The user must pass that setting, unless the head is new.
    """

    source: str
    config: Any
    format: Format
    tensors: Tensors | None
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    undecided: Mapping[str, str] = dataclasses.field(default_factory=dict)


class Written(NamedTuple):
    """What a writer made: JSON files by their names, and the tensors of `model.safetensors`."""

    files: dict[str, dict[str, Any]]
    tensors: dict[str, np.ndarray]


# Settings that leave a trained model's outputs as they are, or that are written apart.
_UNCOMPARED = {
    *("source", "family", "class_names", "head_bias", "position_resize", "frozen_blocks"),
    *("dropout", "attention_dropout", "stochastic_depth", "mean", "std", "interpolation"),
    *("crop_fraction", "stretch_before_crop", "multi_label"),
}


def differences(ours: ModelConfig, read_back: ModelConfig) -> list[str]:
    """Names our settings that were lost in writing a config and reading it again."""

    def compared(config: Any) -> dict[str, Any]:
        fields = {k: v for k, v in fields_of(config).items() if k not in _UNCOMPARED}
        if config.num_classes < 2 and config.is_classifier:
            fields["task"] = None  # One output is a sigmoid's logit under either task of classes.
        if isinstance(config, ViTConfig):
            fields["positions"] = "1d" if config.positions == "fixed" else config.positions
            fields["layer_scale"] = config.layer_scale is None
            fields["key_bias"] = config.key_bias and config.qkv_bias
            fields["activation"] = "silu" if config.mlp == "swiglu" else config.activation
        else:
            fields |= {"stage_dims": stages(resnet_of(config)), "image_size": None}  # Any will do.
        return fields

    theirs = compared(read_back)
    return [f"{k}={getattr(ours, k)!r}" for k, v in compared(ours).items() if theirs[k] != v]


PYTORCH_LEAVES = {"kernel": ".weight", "gamma": ".weight", "bias": ".bias", "beta": ".bias"}


def embedding_rules(projection: str, class_token: str, positions: str) -> list[Rule]:
    """Returns the rules of equation 1, in the shapes that most formats have."""
    return [
        patch_rule(projection),
        token_rule("embedding/class_token", class_token),
        Rule(POSITION_TABLE, positions, lambda s, _: (1, *s), repair=_with_class_entry),
    ]


def patch_rule(theirs: str) -> Rule:
    """Returns the rule for the patches' projection, which others store as a convolution."""
    return Rule("embedding/projection", theirs, _as_convolution)


def token_rule(ours: str, theirs: str) -> Rule:
    """Returns the rule for one learned token or several, stored as `(1, tokens, width)`."""
    return Rule(ours, theirs, lambda shape, _: (1, 1, *shape)[-3:])


def joined_rules(ours: Sequence[str], theirs: str) -> list[Rule]:
    """Returns the rules for layers or weights that they stack into one."""
    return [Rule(name, theirs, part=(index, len(ours))) for index, name in enumerate(ours)]


def block_rules(theirs: str, names: Mapping[str, str]) -> list[Rule]:
    """Returns rules for each block's layers. Names that a comma joins are stacked into one."""
    rules = []
    for ours, name in names.items():
        patterns = [rf"block_(\d+)/{layer}" for layer in ours.split(",")]
        rules += joined_rules(patterns, rf"{theirs}.\1.{name}")
    return rules


def _as_convolution(shape: Shape, config: ViTConfig) -> Shape:
    size = config.patch_size
    return (size, size, shape[0] // size**2, shape[1]) if len(shape) == 2 else shape


def _with_class_entry(stored: Stored, expected: Shape, config: Any) -> Stored:
    """Some files give the class token no position, which is the same as a position of zero."""
    if not config.class_token or stored.shape != (1, expected[1] - 1, expected[2]):
        return stored
    return Stored(expected, lambda: np.pad(stored.read(), ((0, 0), (1, 0), (0, 0))))


def whole_patches(size: Any, patch: int) -> tuple[int, int]:
    """Rounds a size down, as a convolution does."""
    height, width = checks.pair("image_size", size)
    return height - height % patch, width - width % patch


def uncovered(source: str, size: Any, patch: int) -> dict[str, str]:
    """Returns what is `undecided` if patches do not cover the size that a checkpoint is run at."""
    height, width = checks.pair("image_size", size)
    covered = whole_patches(size, patch)
    if covered == (height, width):
        return {}
    return {
        "image_size": f"{source} is made for {height}x{width} pixels, which its patches do not "
        f"cover, so its own library ignores the last rows and columns. `image_size={covered}` "
        "shows it the whole image, and gives slightly different outputs."
    }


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
