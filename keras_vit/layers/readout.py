"""Layers that read features out of a token sequence."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import keras
from keras import ops

from keras_vit.backend import Shape, Tensor
from keras_vit.config import POOLINGS, BlockConfig, ViTConfig, block_of, register
from keras_vit.layers.block import MLP, Attention
from keras_vit.layers.common import (
    Grid,
    bias_for,
    count_patches,
    normal,
    repeated,
    rows_and_columns,
    with_prefix_count,
)


@register
class Pooling(keras.layers.Layer):
    """Averages each group of tokens that its kind reads, and joins the results.

    Merged tokens count by their `sizes`. A feature map is averaged over its rows and columns.
    """

    def __init__(self, kind: str, num_prefix_tokens: int = 0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.kind, self.num_prefix_tokens = kind, num_prefix_tokens

    def call(self, x: Tensor, sizes: Tensor = None) -> Tensor:
        if len(x.shape) != 3:
            return ops.mean(x, tuple(range(1, len(x.shape) - 1))) if len(x.shape) > 2 else x
        groups = POOLINGS[self.kind].groups(self.num_prefix_tokens)
        means = [_mean(x, sizes, group) for group in groups]
        return ops.concatenate(means, axis=-1) if means[1:] else means[0]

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
        self.settings, policy = BlockConfig(**settings), self.dtype_policy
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
        z, _ = self.attention(x[:, prefix:], askers=repeated(self.probe, x), bias=bias)
        return (z + self.mlp(self.mlp_norm(z)))[:, 0]

    def compute_output_spec(self, x: Tensor, **_: Any) -> keras.KerasTensor:
        return keras.KerasTensor((x.shape[0], x.shape[-1]), self.compute_dtype)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "settings": self.settings.to_dict()}


def _by_averages(config: ViTConfig, **kwargs: Any) -> keras.Layer:
    return Pooling(config.pooling, config.num_prefix_tokens, **kwargs)


def _by_attention(config: ViTConfig, **kwargs: Any) -> keras.Layer:
    plain = {"positions": "none", "lora_rank": None, "dropout": 0.0, "attention_dropout": 0.0}
    settings = block_of(config).replace(**plain, qkv_bias=True, key_bias=True)
    return AttentionPooling(settings.to_dict(), **kwargs)


@dataclasses.dataclass(frozen=True)
class PoolingKind:
    """An entry of `POOLINGS`.

    Attributes:
        groups: Maps the number of prefix tokens to the groups of tokens that it reads.
        has_class_token: Whether the model has one.
        layer: Makes the layer from a `ViTConfig` and Keras's arguments. It is called as `Pooling`.
    """

    groups: Callable[[int], list[slice]]
    has_class_token: bool = True
    layer: Callable[..., keras.Layer] = _by_averages

    @property
    def reads_first_token(self) -> bool:
        """Whether that is all it reads, so that the last block can skip the others."""
        return self.groups(1) == [slice(0, 1)]

    @property
    def has_weights(self) -> bool:
        """Whether it is learned, so that it cannot be put onto a trained encoder."""
        return self.layer is not _by_averages


POOLINGS.update(
    token=PoolingKind(lambda _: [slice(0, 1)]),
    distilled=PoolingKind(lambda _: [slice(0, 1), slice(1, 2)]),
    patch_average=PoolingKind(lambda prefix: [slice(prefix, None)]),
    token_and_average=PoolingKind(lambda prefix: [slice(0, 1), slice(prefix, None)]),
    average=PoolingKind(lambda prefix: [slice(prefix, None)], has_class_token=False),
    attention=PoolingKind(lambda prefix: [slice(prefix, None)], False, _by_attention),
)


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
        return super().from_config(with_prefix_count(config))
