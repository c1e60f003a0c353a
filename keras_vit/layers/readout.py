"""Layers that read features out of a token sequence."""

from typing import Any

import keras
from keras import ops

from keras_vit.backend import Tensor
from keras_vit.config import register
from keras_vit.layers.common import Grid, count_patches, rows_and_columns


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


@register
class FeatureGrid(keras.layers.Layer):
    """Drops the class token and returns patch tokens as `(batch, rows, columns, width)`."""

    def __init__(self, class_token: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.class_token = class_token

    def call(self, tokens: Tensor, grid: Grid) -> Tensor:
        rows, columns = rows_and_columns(grid, count_patches(tokens.shape, self.class_token))
        patches = tokens[:, int(self.class_token) :]
        return ops.reshape(patches, (-1, rows, columns, tokens.shape[-1]))

    def compute_output_spec(self, tokens: Tensor, grid: Grid) -> keras.KerasTensor:
        size = grid if isinstance(grid, list | tuple) else grid.shape[1:3]
        return keras.KerasTensor((tokens.shape[0], *size, tokens.shape[-1]), self.compute_dtype)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "class_token": self.class_token}
