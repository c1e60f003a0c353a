"""Makes an encoder's layers from its settings, and gives each a depth and a role."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import keras

from keras_vit.backend import check_kernels
from keras_vit.config import (
    POSITIONS,
    ConvStemConfig,
    ModelConfig,
    ResNetConfig,
    ViTConfig,
    block_of,
    give_place,
    merge_counts,
    place_of,
    stored_grid,
)
from keras_vit.layers import (
    ConvStem,
    MergingBlock,
    PatchEncoder,
    Patches,
    PixelNormalization,
    PositionEmbedding,
    ResNet,
    TransformerBlock,
    initializer,
    pooling_layer,
)


def normalization_layer(config: ModelConfig, dtype: Any) -> keras.Layer:
    """Returns a model's first layer."""
    check_kernels()
    bgr = getattr(config, "bgr", False)
    return PixelNormalization(config.mean, config.std, bgr, name="normalization", dtype=dtype)


class Part(NamedTuple):
    """A layer, with the depth and the role of its weights."""

    layer: keras.Layer
    depth: int = 0
    role: str = "embedding"


def encoder_parts(config: ViTConfig, dtype: Any) -> dict[str, Part]:
    """Returns the layers that `Encoder` runs, by their names. They are not built yet."""
    parts = {"normalization": Part(normalization_layer(config, dtype))}
    if isinstance(config.stem, ResNetConfig):
        parts["stem"] = Part(ResNet(config.stem, preactivation=False, name="stem", dtype=dtype))
    elif isinstance(config.stem, ConvStemConfig):
        parts["stem"] = Part(ConvStem(config.stem.stages, name="stem", dtype=dtype))
    elif config.stem is not None:
        parts["stem"] = Part(config.stem)

    rest = [Part(Patches(config.patch_size, name="patches", dtype=dtype))]
    rest += _embedding(config, dtype)
    for index in range(config.num_layers):
        rest.append(Part(_block(config, index, dtype), index + 1, "block"))
    for layer in _readout(config, dtype):
        rest.append(Part(layer, config.num_layers + 1, "norm"))
    return parts | {part.layer.name: part for part in rest}


def _embedding(config: ViTConfig, dtype: Any) -> Iterator[Part]:
    grid = stored_grid(config)
    once = config.position_placement == "once"
    is_added = once and POSITIONS[config.positions].embed is not None
    yield Part(
        PatchEncoder(
            config.hidden_dim,
            grid,
            class_token=config.class_token,
            distillation_token=config.distillation_token,
            registers=config.registers,
            use_bias=config.patch_bias,
            positions=config.positions if is_added else "none",
            position_resize=config.position_resize,
            dropout=config.dropout if once else 0.0,
            name="embedding",
            dtype=dtype,
        )
    )
    if config.pre_norm:
        yield Part(_norm(config, "pre_norm", dtype))
    if not once:
        yield Part(keras.layers.Dropout(config.dropout, name="dropout", dtype=dtype))
        args = (config.positions, grid, config.num_prefix_tokens, config.position_resize)
        num_tables = config.num_layers if config.position_placement == "each_block" else 1
        for index in range(num_tables):
            yield Part(PositionEmbedding(*args, name=f"positions_{index}", dtype=dtype), index + 1)


def _block(config: ViTConfig, index: int, dtype: Any) -> keras.Layer:
    settings = block_of(config).to_dict()
    if config.num_layers > 1:  # The drop rate grows linearly from 0 at the first block.
        settings["stochastic_depth"] *= index / (config.num_layers - 1)
    settings |= {"name": f"block_{index}", "dtype": dtype}
    counts = merge_counts(config)
    if any(counts[: index + 1]):  # Once tokens have merged, every later block needs their sizes.
        return MergingBlock(merge_tokens=counts[index], **settings)
    return TransformerBlock(**settings)


def _readout(config: ViTConfig, dtype: Any) -> Iterator[keras.Layer]:
    """From the pooling on there is one vector for each image, which stays in float32."""
    if config.final_norm != "none":
        yield _norm(config, "norm", dtype if config.final_norm == "before_pooling" else "float32")
    yield pooling_layer(config, name="pooling", dtype="float32")
    if config.projection_dim:
        options = {"use_bias": False, "kernel_initializer": initializer("lecun_normal")}
        yield keras.layers.Dense(
            config.projection_dim, **options, name="projection", dtype="float32"
        )


def _norm(config: ViTConfig, name: str, dtype: Any) -> keras.Layer:
    return keras.layers.LayerNormalization(epsilon=config.norm_epsilon, name=name, dtype=dtype)


def place_and_freeze(config: ViTConfig, parts: Iterable[Part]) -> None:
    """Gives each built weight its place, and freezes as `frozen_blocks` and `lora_rank` ask."""
    for layer, depth, role in parts:
        give_place(layer.weights, depth, role)
        is_frozen_depth = config.frozen_blocks and depth <= config.frozen_blocks
        if layer.weights and (is_frozen_depth or (config.lora_rank and role != "block")):
            layer.trainable = False
        elif config.lora_rank:
            for weight in layer.weights:
                weight.trainable = place_of(weight).role == "adapter"
