"""Layers that read features out of a token sequence."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import keras
from keras import ops

from keras_vit.backend import Tensor
from keras_vit.config import POOLINGS, register
from keras_vit.layers.common import Grid, count_patches, rows_and_columns, with_prefix_count


@register
class Pooling(keras.layers.Layer):
    """Returns the class "token", or the "average" over every axis but the first and last.

    Merged tokens count by their `sizes`.
    """

    def __init__(self, kind: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.kind = kind

    def call(self, x: Tensor, sizes: Tensor = None) -> Tensor:
        if self.kind == "token":
            return x[:, 0]
        if sizes is not None:
            return ops.sum(x * sizes[..., None], axis=1) / ops.sum(sizes, axis=1, keepdims=True)
        return ops.mean(x, tuple(range(1, len(x.shape) - 1))) if len(x.shape) > 2 else x

    def compute_output_spec(self, x: Tensor, **_: Any) -> keras.KerasTensor:
        return keras.KerasTensor((x.shape[0], x.shape[-1]), self.compute_dtype)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "kind": self.kind}


@dataclasses.dataclass(frozen=True)
class PoolingKind:
    """An entry of `POOLINGS`.

    Attributes:
        layer: Makes the layer from a `ViTConfig` and Keras's arguments. It is called as `Pooling`.
        has_class_token: Whether the model has one.
        reads_first_token: Whether that is all it reads, so the last block can skip the others.
    """

    layer: Callable[..., keras.Layer]
    has_class_token: bool = False
    reads_first_token: bool = False


POOLINGS["token"] = PoolingKind(lambda _, **kwargs: Pooling("token", **kwargs), True, True)
POOLINGS["average"] = PoolingKind(lambda _, **kwargs: Pooling("average", **kwargs))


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
