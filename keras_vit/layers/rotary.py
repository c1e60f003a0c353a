"""Axial rotary positions, as DINOv3 has them (arXiv 2508.10104)."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_vit.backend import Shape, Tensor
from keras_vit.config import POSITIONS, BlockConfig
from keras_vit.layers.common import Grid, count_patches, rows_and_columns
from keras_vit.layers.positions import PositionKind

LONGEST_PERIOD = 100.0  # The image runs from -1 to 1 at any size, and the shortest period is 1.


class RotaryPositions(keras.layers.Layer):
    """Turns pairs of a head's values: half of them by the patch's row, and half by its column."""

    def __init__(self, settings: BlockConfig, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.prefix = settings.num_prefix_tokens

    def build(self, input_shape: Shape) -> None:
        if input_shape[-1] % 4:
            raise ValueError(
                f"Rotary positions need heads whose width 4 divides. These have {input_shape[-1]}."
            )
        self.per_axis = input_shape[-1] // 4

    def call(self, queries: Tensor, keys: Tensor, grid: Grid) -> tuple[Tensor, Tensor, None]:
        rows, columns = rows_and_columns(grid, count_patches(keys.shape, self.prefix))
        half = (rows, columns, self.per_axis)
        by_row = ops.broadcast_to(self._angles(rows)[:, None], half)
        by_column = ops.broadcast_to(self._angles(columns)[None], half)
        angles = ops.reshape(ops.concatenate([by_row, by_column], -1), (-1, 1, 2 * self.per_axis))
        angles = ops.pad(angles, ((self.prefix, 0), (0, 0), (0, 0)))  # The prefix is not turned.
        is_first_only = queries.shape[1] == 1
        return _turn(queries, angles[:1] if is_first_only else angles), _turn(keys, angles), None

    def _angles(self, length: Any) -> Tensor:
        centres = (ops.cast(ops.arange(length), "float32") + 0.5) / ops.cast(length, "float32")
        periods = LONGEST_PERIOD ** (np.arange(self.per_axis) / self.per_axis)
        return ops.outer(2 * centres - 1, (2 * math.pi / periods).astype("float32"))


def _turn(heads: Tensor, angles: Tensor) -> Tensor:
    cos, sin = ops.cast(ops.cos(angles), heads.dtype), ops.cast(ops.sin(angles), heads.dtype)
    first, second = ops.split(heads, 2, axis=-1)
    return ops.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


POSITIONS["rope"] = PositionKind(in_attention=RotaryPositions)
