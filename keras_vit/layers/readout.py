"""Layers that read features out of a token sequence."""

from typing import Any, Self

import keras
from keras import ops

from keras_vit import migrations
from keras_vit.backend import Shape, Tensor
from keras_vit.config import POOLINGS, BlockConfig, ViTConfig, block_of, register
from keras_vit.layers.block import Attention
from keras_vit.layers.common import (
    Grid,
    bias_for,
    count_patches,
    normal,
    repeated,
    rows_and_columns,
)
from keras_vit.layers.mlps import MLP


@register
class Pooling(keras.layers.Layer):
    """Averages each group of tokens that its kind reads, and joins the results.

    Merged tokens count by their `sizes`. A feature map is averaged over its rows and columns.
    """

    def __init__(self, kind: str, num_prefix_tokens: int = 0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.kind, self.num_prefix_tokens = kind, num_prefix_tokens

    def call(self, x: Tensor, sizes: Tensor = None) -> Tensor:
        rank = len(x.shape)
        if rank < 3:  # A wrapped model's features may be pooled already.
            return x
        if rank > 3:
            return ops.mean(x, tuple(range(1, rank - 1)))
        groups = POOLINGS[self.kind].groups(self.num_prefix_tokens)
        means = [_mean(x, sizes, group) for group in groups]
        return ops.concatenate(means, axis=-1) if len(means) > 1 else means[0]

    def compute_output_spec(self, x: Tensor, **_: Any) -> keras.KerasTensor:
        width = x.shape[-1] * len(POOLINGS[self.kind].groups(self.num_prefix_tokens))
        return keras.KerasTensor((x.shape[0], width), self.compute_dtype)

    def get_config(self) -> dict[str, Any]:
        own = {"kind": self.kind, "num_prefix_tokens": self.num_prefix_tokens}
        return super().get_config() | own


def _mean(tokens: Tensor, sizes: Tensor, group: slice) -> Tensor:
    if group.stop == group.start + 1:
        return tokens[:, group.start]
    if sizes is None:
        return ops.mean(tokens[:, group], axis=1)
    sizes = sizes[:, group, None]
    return ops.sum(tokens[:, group] * sizes, axis=1) / ops.sum(sizes, axis=1)


@register
class AttentionPooling(keras.layers.Layer):
    """SigLIP's pooling: one learned query attends to the patches, and an MLP follows."""

    def __init__(self, settings: dict[str, Any], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.settings = BlockConfig(**settings)
        policy = self.dtype_policy
        self.attention: Any = Attention(self.settings, name="attention", dtype=policy)
        self.mlp_norm = keras.layers.LayerNormalization(
            epsilon=self.settings.norm_epsilon, name="mlp_norm", dtype=policy
        )
        self.mlp = MLP(self.settings, name="mlp", dtype=policy)

    def build(self, input_shape: Shape) -> None:
        self.probe = self.add_weight(name="probe", shape=input_shape[-1:], initializer=normal(0.02))
        for part in (self.attention, self.mlp_norm, self.mlp):
            part.build(input_shape)

    def call(self, x: Tensor, sizes: Tensor = None) -> Tensor:
        prefix = self.settings.num_prefix_tokens
        bias = None if sizes is None else bias_for(sizes[:, prefix:])
        z, _ = self.attention(x[:, prefix:], query_tokens=repeated(self.probe, x), bias=bias)
        return (z + self.mlp(self.mlp_norm(z)))[:, 0]

    def compute_output_spec(self, x: Tensor, **_: Any) -> keras.KerasTensor:
        return keras.KerasTensor((x.shape[0], x.shape[-1]), self.compute_dtype)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "settings": self.settings.to_dict()}


def pooling_layer(config: ViTConfig, **kwargs: Any) -> keras.Layer:
    """Returns the layer for `config.pooling`. `kwargs` are Keras's, such as `name`."""
    if config.pooling != "attention":
        return Pooling(config.pooling, config.num_prefix_tokens, **kwargs)
    plain = {"positions": "none", "lora_rank": None, "dropout": 0.0, "attention_dropout": 0.0}
    settings = block_of(config).replace(**plain, qkv_bias=True, key_bias=True)
    return AttentionPooling(settings.to_dict(), **kwargs)


@register
class FeatureGrid(keras.layers.Layer):
    """Drops the prefix and returns patch tokens as `(batch, rows, columns, width)`."""

    def __init__(self, num_prefix_tokens: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.num_prefix_tokens = int(num_prefix_tokens)

    def call(self, tokens: Tensor, grid: Grid) -> Tensor:
        rows, columns = rows_and_columns(grid, count_patches(tokens.shape, self.num_prefix_tokens))
        patches = tokens[:, self.num_prefix_tokens :]
        return ops.reshape(patches, (-1, rows, columns, tokens.shape[-1]))

    def compute_output_spec(self, tokens: Tensor, grid: Grid) -> keras.KerasTensor:
        size = grid if isinstance(grid, list | tuple) else grid.shape[1:3]
        return keras.KerasTensor((tokens.shape[0], *size, tokens.shape[-1]), self.compute_dtype)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "num_prefix_tokens": self.num_prefix_tokens}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return super().from_config(migrations.with_prefix_count(config))
