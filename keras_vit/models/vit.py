"""The Vision Transformer: the paper's equations 1 to 4 as a functional Keras model."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_vit.backend import Tensor
from keras_vit.config import ResNetConfig, ViTConfig, checks, create, register, stored_grid, warn
from keras_vit.layers import (
    FeatureGrid,
    Grid,
    MergingBlock,
    PatchEncoder,
    Patches,
    PatchGrid,
    Pooling,
    PositionEmbedding,
    ResNet,
    TransformerBlock,
    initializer,
)
from keras_vit.models.image_model import ImageModel, head_layer, normalization_layer

Layers = Mapping[str, keras.Layer]


@register
class ViT(ImageModel):
    """A Vision Transformer, plain or hybrid.

    It takes channels-last pixels from 0 to 255 and returns float32 logits.

    Args:
        name: The model's name.
        dtype: Its precision, such as "mixed_bfloat16". Defaults to Keras's global policy.
        **settings: The fields of `ViTConfig`. The defaults give B/16.

    Example:
        >>> model = ViT(image_size=32, patch_size=4, hidden_dim=48, num_layers=4,
        ...             num_heads=4, mlp_dim=192, num_classes=10)
        >>> model.output_shape
        (None, 10)
    """

    _config_class = ViTConfig
    config: ViTConfig

    def __init__(
        self, *, name: str = "vit", dtype: Any = None, trainable: bool = True, **settings: Any
    ) -> None:
        config = create(ViTConfig, _with_stem_defaults(settings))
        layers = _create_layers(config, dtype)

        images = keras.Input(config.input_shape, dtype="float32", name="images")
        patches, grid = cut_patches(config, layers, images)
        tokens = layers["embedding"](patches, grid=grid)  # Equation 1
        states, sizes = run_blocks(config, layers, tokens, grid, config.class_token)  # 2 and 3
        outputs = layers["pooling"](layers["norm"](states[-1]), sizes=sizes)  # Equation 4
        for part in ("pre_logits", "head"):
            if part in layers:
                outputs = layers[part](outputs)

        super().__init__(config, images, outputs, name=name, dtype=dtype, trainable=trainable)
        _freeze(config, layers)

    def feature_extractor(
        self, blocks: Sequence[int] = (-1,), *, form: str = "grid", normalize: bool = False
    ) -> keras.Model:
        """Returns a plain Keras model of chosen blocks' outputs. It shares these weights.

        Args:
            blocks: Indices of blocks, from 0. Negative ones count from the last.
            form: "grid" gives `(batch, rows, columns, width)` without the class token;
                "tokens" gives `(batch, tokens, width)` with it.
            normalize: Whether each output passes through the final LayerNorm.

        Returns:
            A model with one output for each block, in the order given. As in any Keras
            model, a single output is a tensor and several are a list.

        Example:
            >>> model = ViT(image_size=32, patch_size=8, hidden_dim=24, num_layers=3, num_heads=2)
            >>> model.feature_extractor(blocks=[0, -1]).output_shape
            [(None, 4, 4, 24), (None, 4, 4, 24)]
        """
        config, layers = self.config, layers_by_name(self)
        if checks.choice("form", form, ("grid", "tokens")) == "grid":
            check_unmerged(config, "A feature grid")
        depth = config.num_layers
        chosen = list(blocks) if isinstance(blocks, Sequence | np.ndarray) else [blocks]
        if not chosen or any(i not in range(-depth, depth) for i in chosen):
            raise ValueError(f"`blocks` must be from {-depth} to {depth - 1}. Received {blocks!r}.")

        images = keras.Input(config.input_shape, dtype="float32", name="images")
        patches, grid = cut_patches(config, layers, images)
        states, _ = run_blocks(config, layers, layers["embedding"](patches, grid=grid), grid)
        features = [layers["norm"](states[i]) if normalize else states[i] for i in chosen]
        if form == "grid":
            as_grid = FeatureGrid(config.class_token, name="feature_grid", dtype=self.dtype_policy)
            features = [as_grid(tokens, grid=grid) for tokens in features]
        outputs = features if len(features) > 1 else features[0]
        return keras.Model(images, outputs, name=f"{self.name}_features")


def cut_patches(config: ViTConfig, layers: Layers, images: Tensor) -> tuple[Tensor, Grid]:
    """Returns the flattened patches of the images, or of their feature maps, and the grid."""
    maps = layers["normalization"](images)
    if config.stem is not None:
        maps = layers["stem"](maps)
    grid = config.grid
    if config.variable_size:
        grid = PatchGrid(config.patch_size, name="grid", dtype=maps.dtype)(maps)
    return layers["patches"](maps), grid


def run_blocks(
    config: ViTConfig, layers: Layers, tokens: Tensor, grid: Grid, class_token_only: bool = False
) -> tuple[list[Tensor], Tensor | None]:
    """Returns the tokens after each block, and the patches in each last token if they merge.

    Of the last block, only the class token is computed if so asked.
    """
    states, sizes = [], None
    for index in range(config.num_layers):
        if config.position_placement != "once":
            table = index if config.position_placement == "each_block" else 0
            tokens = layers[f"positions_{table}"](tokens, grid=grid)
            if index == 0:
                tokens = layers["dropout"](tokens)
        options = {"grid": grid} if config.mlp == "locality" else {}
        if class_token_only and index == config.num_layers - 1:
            options["class_token_only"] = True
        if config.merge_tokens:
            tokens, sizes = layers[f"block_{index}"](tokens, sizes=sizes, **options)
        else:
            tokens = layers[f"block_{index}"](tokens, **options)
        states.append(tokens)
    return states, sizes


def check_unmerged(config: ViTConfig, subject: str) -> None:
    """Refuses a model whose tokens do not stay one for each patch."""
    if config.merge_tokens:
        raise ValueError(
            f"{subject} needs a token for each patch, but this model merges them. Use "
            "`model.reconfigure(merge_tokens=0)`."
        )


def layers_by_name(model: ViT) -> dict[str, keras.Layer]:
    """Returns a model's layers as `cut_patches` and `run_blocks` take them."""
    stem = model.config.stem
    return {"stem" if layer is stem else layer.name: layer for layer in model.layers}


def _create_layers(config: ViTConfig, dtype: Any) -> Layers:
    layers = {"normalization": normalization_layer(config, dtype)}

    def add(name: str, kind: type[keras.Layer], *args: Any, **options: Any) -> None:
        layers[name] = kind(*args, name=name, **{"dtype": dtype, **options})

    if isinstance(config.stem, ResNetConfig):
        add("stem", ResNet, config.stem, preactivation=False)
    elif config.stem is not None:
        layers["stem"] = config.stem
    add("patches", Patches, config.patch_size)

    once = config.position_placement == "once"
    add(
        "embedding",
        PatchEncoder,
        config.hidden_dim,
        stored_grid(config),
        class_token=config.class_token,
        positions=config.positions if once and config.positions != "relative" else "none",
        position_resize=config.position_resize,
        dropout=config.dropout if once else 0.0,
    )
    if not once:
        add("dropout", keras.layers.Dropout, config.dropout)
        table = (config.positions, stored_grid(config), config.class_token, config.position_resize)
        for index in range(config.num_layers if config.position_placement == "each_block" else 1):
            add(f"positions_{index}", PositionEmbedding, *table)

    merging = {"merge_tokens": config.merge_tokens} if config.merge_tokens else {}
    for index, skip in enumerate(np.linspace(0, config.stochastic_depth, config.num_layers)):
        add(
            f"block_{index}",
            MergingBlock if merging else TransformerBlock,
            config.num_heads,
            config.mlp_dim,
            mlp=config.mlp,
            activation=config.activation,
            norm_epsilon=config.norm_epsilon,
            qkv_bias=config.qkv_bias,
            layer_scale=config.layer_scale,
            relative_positions=config.positions == "relative",
            class_token=config.class_token,
            dropout=config.dropout,
            attention_dropout=config.attention_dropout,
            stochastic_depth=float(skip) if config.num_layers > 1 else config.stochastic_depth,
            lora_rank=config.lora_rank,
            rematerialize=config.rematerialize,
            **merging,
        )

    add("norm", keras.layers.LayerNormalization, epsilon=config.norm_epsilon)
    add("pooling", Pooling, config.pooling, dtype="float32")
    if config.pre_logits_dim:
        first = initializer("lecun_normal")
        add(
            "pre_logits",
            keras.layers.Dense,
            config.pre_logits_dim,
            "tanh",
            kernel_initializer=first,
        )
    if config.num_classes:
        layers["head"] = head_layer(config)
    return layers


def _freeze(config: ViTConfig, layers: Layers) -> None:
    """Freezes what `frozen_blocks` and `lora_rank` ask for."""
    for name, layer in layers.items():
        kind, _, index = name.partition("_")
        if name in ("pre_logits", "head") or not layer.weights:
            continue
        level = config.num_layers if kind == "norm" else int(index or 0)
        if level < config.frozen_blocks or (config.lora_rank and kind != "block"):
            layer.trainable = False
        elif config.lora_rank:
            for weight in layer.weights:
                weight.trainable = "_lora/" in weight.path


def _with_stem_defaults(settings: dict[str, Any]) -> dict[str, Any]:
    """Passes raw pixels to a stem that scales them itself, as EfficientNet and ConvNeXt do."""

    def scales_pixels(layer: keras.Layer) -> bool:
        if not isinstance(layer, keras.Model):
            return isinstance(layer, keras.layers.Rescaling | keras.layers.Normalization)
        inner = (part for part in layer.layers if not isinstance(part, keras.layers.InputLayer))
        return scales_pixels(next(inner, None))

    stem = settings.get("stem")
    if not isinstance(stem, keras.Model):
        return settings
    if "mean" not in settings and re.fullmatch(r"(resnet|vgg|densenet)\d+", stem.name):
        warn(
            f"The stem will get pixels from -1 to 1, but Keras's {stem.name} weights expect what "
            "their `preprocess_input` gives. Pass `mean=` and `std=`, and for ResNet and VGG "
            "start the stem with a layer that turns RGB into BGR."
        )
    mean, std = (0.0, 1 / 255) if scales_pixels(stem) else (0.5, 0.5)
    repeats_grey = settings.get("channels") == 1 and getattr(stem, "input_shape", [0])[-1] == 3
    return {"mean": [mean] * (3 if repeats_grey else 1), "std": std, **settings}
