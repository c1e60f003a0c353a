"""Equation 1: from an image to a sequence of tokens."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_vit.backend import Function, Shape, Tensor, linear
from keras_vit.config import checks, register
from keras_vit.layers.common import (
    Grid,
    as_matrix,
    as_tokens,
    dense,
    dropout_of,
    initializer,
    normal,
    repeated,
)
from keras_vit.layers.positions import PositionEmbedding


@register
class Patches(keras.layers.Layer):
    """Cuts images into flattened square patches, row by row.

    Maps `(batch, height, width, channels)` to `(batch, patches, patch_size² × channels)`.

    Args:
        patch_size: The side of a patch. It must divide the height and the width.

    Example:
        >>> Patches(16)(keras.Input((224, 224, 3))).shape
        (None, 196, 768)
    """

    def __init__(self, patch_size: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.patch_size = checks.integer("patch_size", patch_size)

    def call(self, images: Tensor) -> Tensor:
        values = self.compute_output_shape(tuple(images.shape))[-1]
        size = self.patch_size
        _, height, width, channels = ops.shape(images)
        rows, columns = height // size, width // size
        # `extract_patches` would run a convolution. A reshape costs no arithmetic.
        cells = ops.reshape(images, (-1, rows, size, columns, size * channels))
        return ops.reshape(ops.transpose(cells, (0, 1, 3, 2, 4)), (-1, rows * columns, values))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        size = self.patch_size
        if len(input_shape) != 4 or any(side and side % size for side in input_shape[1:3]):
            raise ValueError(
                "Patches takes (batch, height, width, channels), with a height and a width "
                f"divisible by the patch size of {size}. Received {tuple(input_shape)}."
            )
        batch, height, width, channels = input_shape
        count = height * width // size**2 if height and width else None
        return batch, count, size * size * channels

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "patch_size": self.patch_size}


@register
class PatchGrid(keras.layers.Layer):
    """Returns one value for each patch. Its shape tells later layers the grid at call time."""

    def __init__(self, patch_size: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.patch_size = patch_size

    def call(self, images: Tensor) -> Tensor:
        return images[:, :: self.patch_size, :: self.patch_size, :1]

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape[0], *(side and side // self.patch_size for side in input_shape[1:3]), 1

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "patch_size": self.patch_size}


@register
class PatchEncoder(keras.layers.Layer):
    """Projects patches to tokens, puts a class token first and adds positions.

    Maps `(batch, patches, values)` to `(batch, tokens, hidden_dim)`.

    Args:
        hidden_dim: The width of a token.
        position_grid: Rows and columns of patches. Defaults to a square.
        class_token: Whether to put a learned class token before the patches.
        distillation_token: Whether a second such token follows it.
        registers: Learned tokens that follow those, and get no positions.
        use_bias: Whether the projection has a bias.
        positions: Learned "1d" or "2d" tables, a "fixed" one, "sincos" or "none".
        position_resize: How learned positions are interpolated to another grid:
            "bilinear_corners", "bicubic" or "bicubic_antialias".
        dropout: The rate of dropout on the result.

    Call arguments:
        patches: The output of `Patches`.
        grid: Only for another grid than `position_grid`: `(rows, columns)`, or any tensor of
            shape `(batch, rows, columns, ...)`.

    Example:
        >>> PatchEncoder(192)(keras.Input((196, 768))).shape
        (None, 197, 192)
    """

    def __init__(
        self,
        hidden_dim: int,
        position_grid: Sequence[int] | None = None,
        *,
        class_token: bool = True,
        distillation_token: bool = False,
        registers: int = 0,
        use_bias: bool = True,
        positions: str = "1d",
        position_resize: str = "bilinear_corners",
        dropout: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        policy = self.dtype_policy
        self.hidden_dim = checks.integer("hidden_dim", hidden_dim)
        self.has_class_token = checks.flag("class_token", class_token)
        self.has_distillation_token = checks.flag("distillation_token", distillation_token)
        self.num_registers = checks.integer("registers", registers, 0)
        options = {"use_bias": use_bias, "kernel_initializer": initializer("lecun_normal")}
        self.projection = dense(self, "projection", hidden_dim, **options)
        self.positions = PositionEmbedding(
            positions,
            position_grid,
            class_token + distillation_token,
            position_resize,
            name="positions",
            dtype=policy,
        )
        self.dropout = dropout_of(self, dropout)

    def build(self, input_shape: Shape) -> None:
        self.projection.build((None, input_shape[-1]))
        if self.has_class_token:
            self.class_token = self.add_weight(
                name="class_token", shape=(self.hidden_dim,), initializer="zeros"
            )
        if self.has_distillation_token:
            self.distillation_token = self.add_weight(
                name="distillation_token", shape=(self.hidden_dim,), initializer=normal(0.02)
            )
        if self.num_registers:
            shape = (self.num_registers, self.hidden_dim)
            self.registers = self.add_weight(
                name="registers", shape=shape, initializer=normal(0.02)
            )
        batch, tokens, width = self.compute_output_shape(input_shape)
        self.positions.build((batch, tokens and tokens - self.num_registers, width))

    def call(self, patches: Tensor, grid: Grid = None, training: bool | None = None) -> Tensor:
        return first_tokens(self, patches, grid, training=training)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        if len(input_shape) != 3:
            raise ValueError(
                "PatchEncoder takes (batch, patches, values), as `Patches` returns them. "
                f"Received {tuple(input_shape)}."
            )
        batch, patches, _ = input_shape
        prefix = self.positions.num_prefix_tokens + self.num_registers
        return batch, patches and patches + prefix, self.hidden_dim

    def compute_output_spec(self, patches: Tensor, **_: Any) -> keras.KerasTensor:
        return keras.KerasTensor(self.compute_output_shape(patches.shape), self.compute_dtype)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "hidden_dim": self.hidden_dim,
            "position_grid": self.positions.position_grid,
            "class_token": self.has_class_token,
            "distillation_token": self.has_distillation_token,
            "registers": self.num_registers,
            "use_bias": self.projection.use_bias,
            "positions": self.positions.kind,
            "position_resize": self.positions.resize,
            "dropout": self.dropout.rate,
        }


def first_tokens(
    layer: PatchEncoder,
    patches: Tensor,
    grid: Grid,
    corrupt: Function | None = None,
    training: bool | None = None,
) -> Tensor:
    """Equation 1, z₀ = [class; xE] + positions. `corrupt` changes the patch embeddings xE."""
    z = as_tokens(linear(layer.projection, as_matrix(patches)), like=patches)
    if corrupt:
        z = corrupt(z)
    if layer.has_distillation_token:
        z = ops.concatenate([repeated(layer.distillation_token, z), z], axis=1)
    if layer.has_class_token:
        z = ops.concatenate([repeated(layer.class_token, z), z], axis=1)
    z = layer.positions(z, grid=grid)
    if layer.num_registers:
        prefix = layer.positions.num_prefix_tokens
        before = [z[:, :prefix]] if prefix else []  # LiteRT cannot concatenate an empty slice.
        z = ops.concatenate([*before, repeated(layer.registers, z), z[:, prefix:]], axis=1)
    return layer.dropout(z, training=training)
