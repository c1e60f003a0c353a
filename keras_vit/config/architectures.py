"""The architectures' records: the Vision Transformer and BiT."""

import dataclasses
import math
from typing import Any

import keras
import numpy as np

from keras_vit.config import bounds, checks
from keras_vit.config.records import (
    ModelConfig,
    Record,
    check_field,
    fields_of,
    weight_channels,
)
from keras_vit.config.stems import ConvStemConfig, ResNetConfig, as_stem
from keras_vit.config.variants import ACTIVATIONS, MLPS, POOLINGS, POSITIONS

POSITION_RESIZES = ("bilinear_corners", "bicubic", "bicubic_antialias")
# The fraction of the patches merged so far, at evenly spaced depths. A saved model stores only the
# schedule's name, so these numbers must not change.
MERGE_SCHEDULES = {"gentle": np.cumsum([0, 0, 0, 0, 10, 20, 30, 30, 30, 20, 15, 10, 0]) / 196}
FINAL_NORMS = ("before_pooling", "after_pooling", "none")


@dataclasses.dataclass(frozen=True, kw_only=True)
class BiTConfig(ModelConfig):
    """The settings of a `BiT`: those of `ModelConfig`, and these. The defaults give R50x1.

    Args:
        depths: Units in each stage.
        width: Channels of the root convolution: 64 times the paper's width factor.
        stage_dims: Output channels of each stage. Defaults to `width` times 4, 8, 16, ...
        groups: Groups of each GroupNorm.
        norm_epsilon: GroupNorm's epsilon.
        kernel_epsilon: Added to a kernel's variance when it is standardised.

    Example:
        >>> BiTConfig(depths=(3, 8, 36, 3), width=256).num_classes  # R152x4
        1000
    """

    depths: tuple[int, ...] = (3, 4, 6, 3)
    width: int = 64
    stage_dims: tuple[int, ...] | None = None
    groups: int = 32
    norm_epsilon: float = 1e-5
    kernel_epsilon: float = 1e-10

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, value in fields_of(resnet_of(self)).items():
            if hasattr(self, name):
                object.__setattr__(self, name, value)


def resnet_of(bit: BiTConfig) -> ResNetConfig:
    """Returns the record of a BiT's body."""
    names = ("depths", "width", "stage_dims", "groups", "norm_epsilon", "kernel_epsilon")
    shared = {name: getattr(bit, name) for name in names}
    return ResNetConfig(**shared, kernel_epsilon_on="variance")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ViTConfig(ModelConfig):
    """The settings of a `ViT`: those of `ModelConfig`, and these. The defaults give B/16.

    Args:
        patch_size: The side of a patch: in pixels, or in steps of the stem's feature map.
            Defaults to 16, or to 1 with a stem.
        hidden_dim: The width of a token, D.
        num_layers: Transformer blocks.
        num_heads: Attention heads.
        mlp_dim: The width of a block's MLP. Defaults to 4 D.
        stem: Makes the model a hybrid: a `ResNetConfig` or a dict of its fields; a few
            plain convolutions, as `{"stages": [[32], [64, 64]]}`, which gives their channels and
            halves the size between stages; or any Keras model that returns a feature map.
        bgr: Whether the channels are reversed after normalisation, as Keras's ResNet and VGG
            expect. Without `mean` and `std`, a `keras.applications` stem decides all three.
        patch_bias: Whether the patches' projection has a bias.
        registers: Learned tokens without a position, which the pooling ignores.
        distillation_token: Whether DeiT's second token follows the class token.
        pre_norm: Whether a LayerNorm precedes the first block, as in CLIP.
        final_norm: The last LayerNorm is "before_pooling" or "after_pooling", or there is "none".
        pooling: With a class token, "token" reads it, "patch_average" averages the patches,
            "token_and_average" joins those two, and "distilled" joins it to the distillation
            token. Without one, "average" averages the patches and "attention" attends to them.
        projection_dim: The width that the pooled features are projected to, as CLIP's are.
        cosine_head: Whether the head reads only the features' direction, as `zero_shot`'s does.
        pre_logits_dim: The width of the pre-training head's tanh layer. `None` gives the
            linear head.
        positions: Learned "1d" or "2d" tables, "sincos", "relative", rotary "rope" or "none".
            "fixed" is MAE's table of sines and cosines, which is interpolated but not trained.
        position_placement: Positions are added "once", or before every block from a table
            for "each_block" or from one "shared" table.
        position_resize: How learned positions are interpolated: "bilinear_corners" as the
            authors do, "bicubic" as transformers does or "bicubic_antialias" as timm does.
        position_grid: With `variable_size`, the grid that positions are stored at, where
            it is not that of `image_size`.
        mlp: "dense"; "gated" by the activation, or "swiglu" by SiLU; or "locality" for a
            depthwise convolution between the two layers.
        activation: "gelu" (exact), "gelu_tanh", "quick_gelu", "relu" or "silu".
        norm_epsilon: LayerNorm's epsilon.
        qkv_bias: Whether queries, keys and values have a bias.
        key_bias: With `False`, the keys have none in any case.
        layer_scale: The first value of a learned scale on each residual branch, if any.
        dropout: The rate after the positions and after each dense layer of a block but
            those of queries, keys and values.
        attention_dropout: The rate on attention weights.
        stochastic_depth: The chance that the last block skips a branch. It falls linearly
            to 0 at the first block.
        merge_tokens: Tokens that each block merges into others: one count, one for each block,
            or "gentle", which suits any size. It needs no retraining, and trades a little
            accuracy for speed in inference and training.
        lora_rank: Adds LoRA adapters of this rank to queries and values, and freezes all but
            them and the head. Changing it on a trained model merges them into its weights.
        frozen_blocks: Freezes this many of the lowest blocks, and all that is below them.
        rematerialize: Saves memory in training by computing each block again in the
            backward pass. The result is the same.

    Example:
        >>> ViTConfig(image_size=(256, 192)).grid
        (16, 12)
    """

    patch_size: int = None  # type: ignore[assignment]  # Always a number once checked.
    hidden_dim: int = 768
    num_layers: int = 12
    num_heads: int = 12
    mlp_dim: int = None  # type: ignore[assignment]  # Likewise.
    stem: Any = None
    bgr: bool = False
    patch_bias: bool = True
    registers: int = 0
    distillation_token: bool = False
    pre_norm: bool = False
    final_norm: str = "before_pooling"
    pooling: str = "token"
    projection_dim: int | None = None
    cosine_head: bool = False
    pre_logits_dim: int | None = None
    positions: str = "1d"
    position_placement: str = "once"
    position_resize: str = "bilinear_corners"
    position_grid: tuple[int, int] | None = None
    mlp: str = "dense"
    activation: str = "gelu"
    norm_epsilon: float = 1e-6
    qkv_bias: bool = True
    key_bias: bool = True
    layer_scale: float | None = None
    dropout: float = 0.0
    attention_dropout: float = 0.0
    stochastic_depth: float = 0.0
    merge_tokens: int | tuple[int, ...] | str = 0
    lora_rank: int | None = None
    frozen_blocks: int = 0
    rematerialize: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_field(self, "stem", as_stem, optional=True)
        check_field(self, "hidden_dim", checks.integer)
        if self.patch_size is None:
            object.__setattr__(self, "patch_size", 16 if self.stem is None else 1)
        if self.mlp_dim is None:
            object.__setattr__(self, "mlp_dim", 4 * self.hidden_dim)
        _check_block(self)
        check_field(self, "patch_size", checks.integer)
        check_field(self, "num_layers", checks.integer)
        if self.hidden_dim % self.num_heads:
            raise ValueError(
                f"`num_heads={self.num_heads}` must divide `hidden_dim={self.hidden_dim}`."
            )
        self._check_embedding_and_readout()
        self._check_positions()
        self._check_merging_and_freezing()
        check_size(self, *self.image_size)
        size = "x".join(map(str, self.image_size))
        bounds.PATCHES.check(math.prod(self.grid), f"An `image_size` of {size}")

    def _check_embedding_and_readout(self) -> None:
        for name in ("bgr", "patch_bias", "distillation_token", "pre_norm", "cosine_head"):
            check_field(self, name, checks.flag)
        for name in ("projection_dim", "pre_logits_dim"):
            check_field(self, name, checks.integer, optional=True)
        if self.bgr and not isinstance(self.stem, keras.Model):
            raise ValueError("`bgr=True` applies only with a Keras model as the `stem`.")
        check_field(self, "registers", checks.integer, 0)
        check_field(self, "final_norm", checks.choice, FINAL_NORMS)
        check_field(self, "pooling", checks.choice, POOLINGS)
        if self.pooling == "distilled" and not self.distillation_token:
            raise ValueError('`pooling="distilled"` needs `distillation_token=True`.')
        if self.distillation_token and not self.class_token:
            raise ValueError(
                f"A distillation token follows a class token, and `pooling={self.pooling!r}` has "
                "none."
            )
        for name in ("pre_logits_dim", "cosine_head"):
            if getattr(self, name) and not self.num_classes:
                raise ValueError(f"`{name}` is part of the head, and `num_classes=0` has none.")

    def _check_positions(self) -> None:
        check_field(self, "position_placement", checks.choice, ("once", "each_block", "shared"))
        check_field(self, "position_resize", checks.choice, POSITION_RESIZES)
        check_field(self, "position_grid", checks.pair, optional=True)
        kind = POSITIONS[self.positions]
        if kind.embed is None and self.position_placement != "once":
            raise ValueError(
                f"`positions={self.positions!r}` adds nothing to the tokens, so "
                f"`position_placement={self.position_placement!r}` does not apply."
            )
        if kind.why_one_size and self.variable_size:
            raise ValueError(
                f"{kind.why_one_size}, so they cannot follow a change of size. Use other "
                "`positions`, or a fixed size."
            )
        if self.position_grid and not self.variable_size:
            raise ValueError("`position_grid` applies only with `variable_size=True`.")

    def _check_merging_and_freezing(self) -> None:
        check_field(self, "merge_tokens", _merging, self.num_layers)
        check_field(self, "frozen_blocks", checks.integer, 0)
        if self.frozen_blocks > self.num_layers:
            raise ValueError(
                f"`frozen_blocks` is {self.frozen_blocks}, but there are {self.num_layers} blocks."
            )
        if self.merge_tokens and (setting := needs_grid(self)):
            raise ValueError(
                f"Merged tokens have no place on the patch grid, which {setting} needs in every "
                "block. Use `merge_tokens=0`."
            )
        if self.merge_tokens and self.variable_size:
            raise ValueError(
                "Token merging needs one image size, so it goes with neither `variable_size` nor "
                "a curriculum. Use `variable_size=False`, or `merge_tokens=0`."
            )

    @property
    def class_token(self) -> bool:
        """Whether a class token precedes the patches."""
        return POOLINGS[self.pooling].has_class_token

    @property
    def num_prefix_tokens(self) -> int:
        """The number of tokens that come before the patches."""
        return self.class_token + self.distillation_token + self.registers

    @property
    def grid(self) -> tuple[int, int]:
        """Rows and columns of patches at `image_size`."""
        rows, columns = _feature_size(self, *self.image_size)
        return rows // self.patch_size, columns // self.patch_size


def merge_counts(config: ViTConfig) -> tuple[int, ...]:
    """Returns the tokens that each block is asked to merge."""
    setting, depth = config.merge_tokens, config.num_layers
    if isinstance(setting, tuple):
        return setting
    if not isinstance(setting, str):
        return (setting,) * depth
    schedule = MERGE_SCHEDULES[setting]
    fractions = np.interp(np.linspace(0, 1, depth + 1), np.linspace(0, 1, len(schedule)), schedule)
    cumulative = np.rint(fractions * math.prod(config.grid))
    return tuple(np.diff(cumulative).astype(int).tolist())


def _merging(name: str, value: Any, depth: int) -> int | tuple[int, ...] | str:
    if isinstance(value, str):
        return checks.choice(name, value, MERGE_SCHEDULES)
    if not isinstance(value, list | tuple | np.ndarray):
        return checks.integer(name, value, 0)
    if len(value) != depth:
        raise ValueError(
            f"`{name}` needs a count for each of the {depth} blocks, not {len(value)}."
        )
    counts = tuple(checks.integer(name, count, 0) for count in value)
    return counts if any(counts) else 0


def needs_grid(config: ViTConfig) -> str | None:
    """Names a setting under which the blocks need one token for each patch, if there is one."""
    if MLPS[config.mlp].needs_grid:
        return f'`mlp="{config.mlp}"`'
    if POSITIONS[config.positions].in_attention:
        return f'`positions="{config.positions}"`'
    if config.position_placement != "once":
        return f'`position_placement="{config.position_placement}"`'
    return None


def check_unmerged(config: ViTConfig, subject: str) -> None:
    """Refuses a model whose tokens do not stay one for each patch."""
    if config.merge_tokens:
        raise ValueError(
            f"{subject} needs a token for each patch, but this model merges them. Use "
            "`model.reconfigure(merge_tokens=0)`."
        )


def width_of(config: ModelConfig) -> int:
    """Returns the inner size of a ViT's matmuls, or 0 for a model with a ResNet or a Keras stem."""
    if not isinstance(config, ViTConfig):
        return 0
    if isinstance(config.stem, ConvStemConfig):  # Its 3×3 convolutions are most of the work.
        return 9 * config.stem.stages[-1][-1]
    return config.hidden_dim if config.stem is None else 0


def stored_grid(config: ViTConfig) -> tuple[int, int]:
    """Returns the grid that learned positions are stored at."""
    return config.position_grid or config.grid


def _feature_size(config: ViTConfig, height: int, width: int) -> tuple[int, int]:
    """The size of the map that patches are cut from."""
    if not isinstance(config.stem, keras.Layer):
        stride = config.stem.stride if config.stem else 1
        return height // stride, width // stride
    shape = (None, height, width, weight_channels(config))
    accepted = getattr(config.stem, "input_shape", shape)
    needed = (None, None, None, shape[-1]) if config.variable_size else shape
    if len(accepted) != 4 or any(
        size not in (None, need) for size, need in zip(accepted, needed, strict=True)
    ):
        raise ValueError(
            f"The stem takes {accepted[1:]}, but the model's images are {needed[1:]}. "
            f"Build the stem with `input_shape=(None, None, {shape[-1]})`."
        )
    output = config.stem.compute_output_spec(keras.KerasTensor(shape))
    if not isinstance(output, keras.KerasTensor) or len(output.shape) != 4:
        raise ValueError(
            "The stem must return one feature map, (batch, rows, columns, channels). It "
            f"returns {output}. With `keras.applications`, pass `include_top=False`."
        )
    return output.shape[1], output.shape[2]


def check_size(config: ModelConfig, height: int, width: int) -> None:
    """Raises a `ValueError` unless whole patches cover images of this size."""
    if not isinstance(config, ViTConfig):
        return
    if isinstance(config.stem, keras.Layer):
        rows, columns = _feature_size(config, height, width)
        if rows % config.patch_size or columns % config.patch_size:
            raise ValueError(
                f"`patch_size={config.patch_size}` does not divide the stem's {rows}x{columns} "
                f"feature map of a {height}x{width} image."
            )
        return
    step = config.patch_size * (config.stem.stride if config.stem else 1)
    for side in (height, width):
        if side % step:
            nearest = sorted({max(step, side // step * step), (side // step + 1) * step})
            raise ValueError(
                f"The image size {height}x{width} is not divisible by the patch size of "
                f"{step} pixels. In place of {side}, use {' or '.join(map(str, nearest))}."
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class WrappedConfig(ModelConfig):
    """The settings of a head on any Keras model, its `stem`, that returns features."""

    stem: Any


@dataclasses.dataclass(frozen=True, kw_only=True)
class BlockConfig(Record):
    """One block's settings, which its parts are handed. `TransformerBlock` explains them."""

    num_heads: int
    mlp_dim: int
    mlp: str
    activation: str
    norm_epsilon: float
    qkv_bias: bool
    key_bias: bool
    layer_scale: float | None
    positions: str
    num_prefix_tokens: int
    dropout: float
    attention_dropout: float
    stochastic_depth: float
    lora_rank: int | None
    rematerialize: bool

    def __post_init__(self) -> None:
        check_field(self, "num_prefix_tokens", checks.integer, 0)
        _check_block(self)


def block_of(config: ViTConfig) -> BlockConfig:
    """Returns the settings that a model's blocks share."""
    return BlockConfig(**{f.name: getattr(config, f.name) for f in dataclasses.fields(BlockConfig)})


def _check_block(config: BlockConfig | ViTConfig) -> None:
    for name in ("num_heads", "mlp_dim"):
        check_field(config, name, checks.integer)
    for name in ("dropout", "attention_dropout", "stochastic_depth"):
        check_field(config, name, checks.rate)
    for name in ("qkv_bias", "key_bias", "rematerialize"):
        check_field(config, name, checks.flag)
    check_field(config, "mlp", checks.choice, MLPS)
    check_field(config, "activation", checks.choice, ACTIVATIONS)
    check_field(config, "positions", checks.choice, POSITIONS)
    check_field(config, "norm_epsilon", checks.positive)
    check_field(config, "layer_scale", checks.number, optional=True)
    check_field(config, "lora_rank", checks.integer, optional=True)
    # Recomputing would draw different dropout masks, and silently give wrong gradients.
    if config.rematerialize and (config.dropout or config.attention_dropout):
        raise ValueError(
            "Rematerialisation cannot repeat dropout's random masks. Set `dropout=0` and "
            "`attention_dropout=0` (`stochastic_depth` works), or save memory with a smaller "
            "`device_batch_size` instead."
        )


def feature_stride(config: ModelConfig) -> int:
    """Returns the pixels from one feature to the next, in the maps that a dense head reads."""
    if isinstance(config, ViTConfig):
        return round(config.image_size[0] / config.grid[0])
    assert isinstance(config, BiTConfig)
    return resnet_of(config).stride
