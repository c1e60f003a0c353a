"""Counts the arithmetic of a forward pass."""

import math

import keras

from keras_vit.config import (
    BiTConfig,
    ResNetConfig,
    ViTConfig,
    output_dim,
    resnet_of,
    stages,
    weight_channels,
)
from keras_vit.layers import merged_count


def multiply_adds(model: keras.Model, *, every_token: bool = True) -> int:
    """Returns the multiply-adds of all matrix products and convolutions, for one image.

    Papers often call this figure FLOPs; counted singly, the operations are twice as many.
    Norms, activations and softmax are left out.

    Args:
        model: A `ViT`, with or without the ResNet stem, or a `BiT`.
        every_token: Count as published figures do. With `False`, count what this package runs,
            which in the last block is only the class token's row.

    Example:
        >>> model = keras_vit.ViT.from_preset("vit_ti16", load_weights=False)
        >>> round(multiply_adds(model) / 1e9, 2)
        1.25
    """
    config = getattr(model, "config", model)
    if isinstance(config, BiTConfig):
        return _resnet(resnet_of(config), config) + config._feature_dim * config.num_classes
    if not isinstance(config, ViTConfig) or isinstance(config.stem, keras.Model):
        raise ValueError(
            "Only a ViT, a hybrid with the ResNet stem or a BiT can be counted: the layers of "
            "any other Keras model may compute anything."
        )
    width, patches = config.hidden_dim, math.prod(config.grid)
    tokens = patches + config.class_token
    channels = output_dim(config.stem) if config.stem else weight_channels(config)
    total = _resnet(config.stem, config) if config.stem else 0
    total += patches * config.patch_size**2 * channels * width

    def block(rows: int, tokens: int, left: int) -> int:
        """Computes `rows` of its `tokens`, and passes on `left`."""
        projections = 2 * (rows + tokens) * width**2
        attention = (3 if config.positions == "relative" else 2) * rows * tokens * width
        projections += 2 * (rows + tokens) * width * (config.lora_rank or 0)
        if left < rows:  # Comparing the keys, and the product that merges.
            pairs = ((tokens + 1) // 2 - config.class_token) * (tokens // 2)
            attention += pairs * width // config.num_heads + left * (tokens - left) * width
        if config.mlp == "locality":
            return projections + attention + min(rows, patches) * (2 * width + 9) * config.mlp_dim
        return projections + attention + 2 * left * width * config.mlp_dim

    for above in reversed(range(config.num_layers)):
        left = tokens - merged_count(tokens, config.merge_tokens, config.class_token)
        is_cut_short = not above and config.class_token and not every_token
        total += block(1, tokens, 1) if is_cut_short else block(tokens, tokens, left)
        tokens = left
    hidden = config.pre_logits_dim or 0
    return total + width * hidden + (hidden or width) * config.num_classes


def _resnet(resnet: ResNetConfig, config: BiTConfig | ViTConfig) -> int:
    def places(stride: int) -> int:
        return math.prod(-(-side // stride) for side in config.image_size)

    total = places(2) * 49 * weight_channels(config) * resnet.width
    inputs, before = resnet.width, places(4)
    for stage, (depth, inner, outputs) in enumerate(stages(resnet)):
        after = places(4 << stage)
        total += after * inputs * outputs  # The shortcut.
        for _ in range(depth):
            total += before * inputs * inner + after * inner * (9 * inner + outputs)
            inputs, before = outputs, after
    return total
