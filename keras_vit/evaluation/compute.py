"""Counts the arithmetic of a forward pass."""

import functools
import itertools
import math

import keras

from keras_vit.config import (
    BiTConfig,
    ConvStemConfig,
    ModelConfig,
    ResNetConfig,
    ViTConfig,
    fields_of,
    output_dim,
    resnet_of,
    stages,
    weight_channels,
)
from keras_vit.layers import without_memory
from keras_vit.models import Encoder, ViT
from keras_vit.tasks import task_of


def multiply_adds(model: keras.Model, *, every_token: bool = True) -> int:
    """Returns the multiply-adds of all matrix products and convolutions, for one image.

    Papers often call this figure FLOPs; counted singly, the operations are twice as many.
    Norms, activations and softmax are left out.

    Args:
        model: A `ViT`, with or without one of our stems, or a `BiT`.
        every_token: Count as published figures do. With `False`, count what this package runs,
            which in the last block is only the class token's row.

    Example:
        >>> model = keras_vit.ViT.from_preset("vit_ti16", load_weights=False)
        >>> round(multiply_adds(model) / 1e9, 2)
        1.25
    """
    config = getattr(model, "config", model)
    if isinstance(config, ModelConfig) and task_of(config).is_dense:
        raise ValueError(
            "A dense head is not counted. For the rest, pass `model.reconfigure(num_classes=0)`."
        )
    if isinstance(config, BiTConfig):
        body = resnet_of(config)
        return _resnet(body, config) + output_dim(body) * config.num_classes
    if not isinstance(config, ViTConfig) or isinstance(config.stem, keras.Model):
        raise ValueError(
            "Only a ViT, a hybrid with one of our stems or a BiT can be counted: the layers of "
            "any other Keras model may compute anything."
        )
    config = config.replace(variable_size=False, position_grid=None)
    if isinstance(config.stem, ConvStemConfig):
        return _vit(config, every_token) + _convolutions(config.stem, config)
    return _vit(config, every_token) + (_resnet(config.stem, config) if config.stem else 0)


@functools.lru_cache(maxsize=64)
def _vit(config: ViTConfig, every_token: bool) -> int:
    """Reads the shapes of the tokens and of the matrices off the model itself."""

    def count() -> int:
        model = ViT(**fields_of(config))
        images = keras.Input((*config.image_size, config.channels))
        encoded = Encoder.of(model)(images, every_token=every_token)
        lengths = [z.shape[1] for z in (encoded.embeddings, *encoded.blocks)]
        total = math.prod(config.grid) * _size(model.get_layer("embedding").projection)
        for index, (tokens, left) in enumerate(itertools.pairwise(lengths)):
            is_cut_short = not every_token and index == config.num_layers - 1 and left == 1
            rows = 1 if is_cut_short else tokens
            total += _block(model.get_layer(f"block_{index}"), tokens, rows, left, config)
        pooling = model.get_layer("pooling")
        if attention := getattr(pooling, "attention", None):  # `_size` counts one key and value.
            patches = lengths[-1] - config.num_prefix_tokens
            total += (patches - 1) * _size(attention.key, attention.value)
            total += 2 * patches * config.hidden_dim
        return total + _size(*model.layers[model.layers.index(pooling) :])

    return without_memory(count)


def _size(*layers: keras.Layer | None) -> int:
    """Returns the multiply-adds of passing one token through the layers' matrices."""
    matrices = [w for layer in layers if layer for w in layer.weights if len(w.shape) > 1]
    return sum(math.prod(matrix.shape) for matrix in matrices)


def _block(block: keras.Layer, tokens: int, rows: int, left: int, config: ViTConfig) -> int:
    """Counts a block that receives `tokens`, attends from `rows` of them and passes on `left`."""
    attention, width = block.attention, config.hidden_dim
    total = rows * _size(attention.query, getattr(attention, "query_lora", None), attention.combine)
    total += tokens * _size(attention.key, attention.value, getattr(attention, "value_lora", None))
    total += (3 if config.positions == "relative" else 2) * rows * tokens * width
    if left < rows:  # Comparing the keys, and the product that merges.
        prefix = config.num_prefix_tokens
        patches = tokens - prefix
        total += (patches + 1) // 2 * (patches // 2) * width // config.num_heads
        receivers = len(range(prefix + 1 - prefix % 2, tokens, 2))
        total += receivers * (tokens - left) * width
    if block.mlp.needs_grid:  # It skips the prefix.
        left = min(left, math.prod(config.grid))
    return total + left * _size(block.mlp)


def _convolutions(stem: ConvStemConfig, config: ViTConfig) -> int:
    total, inputs = 0, weight_channels(config)
    for stage, channels in enumerate(stem.stages):
        for outputs in channels:
            total += math.prod(config.image_size) // 4**stage * 9 * inputs * outputs
            inputs = outputs
    return total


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
