"""Reads the authors' `.npz` files, with vit_jax's or big_vision's names.

They hold no config, so the architecture comes from the tensors' shapes.
"""

import functools
import math
import re
from pathlib import Path
from typing import Any

from keras_vit.backend import Shape
from keras_vit.checkpoints.formats.rules import (
    POSITION_TABLE,
    Foreign,
    Format,
    Rule,
    embedding_rules,
    require,
    unsupported,
)
from keras_vit.checkpoints.presets import NUMERICS, imagenet_classes
from keras_vit.checkpoints.tensors import Stored, Tensors, open_npz
from keras_vit.config import ResNetConfig, ViTConfig, checks

_PREFIXES = ("opt/target/img/", "opt/target/", "params/img/", "params/", "img/", "")
_POSITIONS = (
    "Transformer/posembed_input/pos_embedding",
    "Transformer/pos_embedding",
    "pos_embedding",
)
# Only the file's name can tell whether its 1,000 classes are ImageNet's.
_PUBLISHED = re.compile(r"(?i:imagenet|i1k|in1k)|^(R\d+\+)?ViT-[A-Za-z]+_\d+(-224)?\.npz$")
_BLOCK = "Transformer/encoderblock"


def read(path: Path, load_weights: bool, image_size: Any = None) -> Foreign:
    """Reads a file. `image_size` is needed only where its grid is not square."""
    source = str(path)
    tensors = _unstacked(source, _weights_only(source, open_npz(path)))
    if any("MAPHead" in name for name in tensors):
        raise unsupported(source, "it pools by attention (MAPHead)")
    # Flax numbers a block's layers in one sequence in vit_jax's files, and by type in big_vision's.
    is_vit_jax = any("/MultiHeadDotProductAttention_1/" in name for name in tensors)
    positions = next((name for name in _POSITIONS if name in tensors), _POSITIONS[0])
    format = _format(positions, is_vit_jax)

    def shape_of(ours: str, rank: int) -> Shape:
        return require(source, tensors, format.find(ours)[1], rank).shape

    config = _config(source, tensors, shape_of, is_vit_jax, image_size)
    if config.num_classes == 0:  # The tanh layer belongs to the head that is gone.
        tensors = {k: v for k, v in tensors.items() if not k.startswith("pre_logits/")}
    return Foreign(source, config, format, tensors if load_weights else None)


def _format(positions: str, is_vit_jax: bool) -> Format:
    attention, norm, mlp = (1, 2, 3) if is_vit_jax else (0, 1, 0)
    heads = rf"{_BLOCK}_\1/MultiHeadDotProductAttention_{attention}"
    rules = [
        *embedding_rules("embedding", "cls", positions),
        Rule(r"block_(\d+)/attention/combine", rf"{heads}/out", _from_heads),
        Rule(r"block_(\d+)/attention/(\w+)", rf"{heads}/\2", _to_heads),
        Rule(r"block_(\d+)/attention_norm", rf"{_BLOCK}_\1/LayerNorm_0"),
        Rule(r"block_(\d+)/mlp_norm", rf"{_BLOCK}_\1/LayerNorm_{norm}"),
        Rule(r"block_(\d+)/mlp/expand", rf"{_BLOCK}_\1/MlpBlock_{mlp}/Dense_0"),
        Rule(r"block_(\d+)/mlp/project", rf"{_BLOCK}_\1/MlpBlock_{mlp}/Dense_1"),
        Rule("norm", "Transformer/encoder_norm"),
        Rule("(pre_logits|head)", r"\1"),
        Rule("stem/root", "conv_root"),
        Rule("stem/norm", "gn_root", repair=_as_vector),
        Rule(r"stem/stage_(\d+)_unit_(\d+)/(\w+)", _unit_name, repair=_as_vector),
    ]
    return Format(rules, {"gamma": "/scale", "beta": "/bias"})


def _to_heads(shape: Shape, config: ViTConfig) -> Shape:
    return *shape[:-1], config.num_heads, shape[-1] // config.num_heads


def _from_heads(shape: Shape, config: ViTConfig) -> Shape:
    return (*_to_heads(shape[:1], config), shape[1]) if len(shape) == 2 else shape


def _as_vector(stored: Stored, expected: Shape, _: ViTConfig) -> Stored:
    """Older files give a GroupNorm's vectors four axes."""
    if stored.shape != (1, 1, 1, *expected):
        return stored
    return Stored(expected, lambda: stored.read().ravel())


def _unit_name(match: re.Match[str]) -> str:
    special = {"shortcut": "conv_proj", "shortcut_norm": "gn_proj"}
    part = special.get(match[3], match[3].replace("norm", "gn"))
    return f"block{int(match[1]) + 1}/unit{int(match[2]) + 1}/{part}"


def _weights_only(source: str, tensors: Tensors) -> Tensors:
    """Strips the prefix of a training checkpoint, and drops the rest of its state."""
    for prefix in _PREFIXES:
        if any(name.startswith(f"{prefix}Transformer/") for name in tensors):
            return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}
    raise unsupported(source, "it has no 'Transformer/' tensors, so it is not a ViT")


def _unstacked(source: str, tensors: Tensors) -> Tensors:
    """Splits tensors that hold all blocks along their first axis."""
    split = {name: t for name, t in tensors.items() if not name.startswith(f"{_BLOCK}/")}
    for name in tensors.keys() - split.keys():
        stack = tensors[name]
        if len(stack.shape) < 2 or 0 in stack.shape:
            raise ValueError(f"The tensor {name!r} in {source} is no stack: {stack.shape}.")
        for index in range(stack.shape[0]):
            read = functools.partial(lambda stack, index: stack.read()[index], stack, index)
            split[name.replace(_BLOCK, f"{_BLOCK}_{index}")] = Stored(stack.shape[1:], read)
    return split


def _count(tensors: Tensors, pattern: str) -> int:
    """Returns how many different numbers the pattern finds in the names."""
    return len({match[1] for name in tensors if (match := re.match(pattern, name))})


def _config(source: str, tensors: Tensors, shape_of: Any, is_vit_jax: bool, size: Any) -> ViTConfig:
    patch, _, channels, width = shape_of("embedding/projection/kernel", 4)
    stem = None
    if any(re.match(r"conv_root/|gn_root/|block\d", name) for name in tensors):
        *_, channels, stem_width = shape_of("stem/root/kernel", 4)
        stages = range(1, _count(tensors, r"block(\d+)/") + 1)
        depths = tuple(max(1, _count(tensors, rf"block{stage}/unit(\d+)/")) for stage in stages)
        stem = ResNetConfig(depths=depths, width=stem_width)

    step = patch * (stem.stride if stem else 1)
    learned = is_vit_jax or any(name in tensors for name in _POSITIONS)
    if learned:
        entries = shape_of(POSITION_TABLE, 3)[1]
        size = _image_size(source, entries, "cls" in tensors, step, size)

    def outputs(layer: str) -> int:
        present = any(name.startswith(f"{layer}/") for name in tensors)
        return shape_of(f"{layer}/kernel", 2)[1] if present else 0

    classes = outputs("head")
    is_published = _PUBLISHED.search(Path(source).name)
    return ViTConfig(
        **NUMERICS["google"],
        family="vit",
        image_size=size or 224 // step * step,
        channels=channels,
        num_classes=classes,
        class_names=imagenet_classes() if classes == 1000 and is_published else None,
        patch_size=patch,
        hidden_dim=width,
        num_layers=_count(tensors, rf"{_BLOCK}_(\d+)/"),
        num_heads=shape_of("block_0/attention/query/kernel", 3)[1],
        mlp_dim=shape_of("block_0/mlp/expand/kernel", 2)[1],
        stem=stem,
        pooling="token" if "cls" in tensors else "average",
        pre_logits_dim=(classes and outputs("pre_logits")) or None,
        positions="1d" if learned else "sincos",
    )


def _image_size(source: str, entries: int, class_token: bool, step: int, requested: Any) -> Any:
    counts = (entries - 1, entries) if class_token else (entries,)
    for count in counts:
        if count > 0 and math.isqrt(count) ** 2 == count:
            return math.isqrt(count) * step
    if (
        requested is not None
        and math.prod(checks.pair("image_size", requested)) / step**2 in counts
    ):
        return requested
    raise ValueError(
        f"The pos_embedding of {source} has {entries} entries, which do not fill a square grid"
        + ("" if class_token else " (is the tensor 'cls' missing?)")
        + ". If it was trained on other shapes, pass that `image_size=(height, width)`."
    )
