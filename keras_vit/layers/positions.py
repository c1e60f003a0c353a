"""Position embeddings: those added to tokens, and relative and rotary ones in attention."""

import math
from collections.abc import Sequence
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from keras_vit import migrations
from keras_vit.backend import Shape, Tensor
from keras_vit.config import POSITION_RESIZES, POSITIONS, BlockConfig, checks, give_role, register
from keras_vit.layers.common import Grid, count_patches, normal, rows_and_columns
from keras_vit.layers.interpolation import interpolation_matrix

_LONGEST_PERIOD = 100.0  # Of rotary positions. The image spans -1 to 1, and the shortest is 1.


@register
class PositionEmbedding(keras.layers.Layer):
    """Adds positions to tokens. Learned ones are stored at `position_grid` and interpolated."""

    def __init__(
        self,
        kind: str,
        position_grid: Sequence[int] | None,
        num_prefix_tokens: int,
        resize: str,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        added = [name for name, entry in POSITIONS.items() if not entry.in_attention]
        self.kind = checks.choice("positions", kind, added)
        self.position_grid: Any = position_grid and checks.pair("position_grid", position_grid)
        self.num_prefix_tokens = int(num_prefix_tokens)
        self.resize = checks.choice("position_resize", resize, POSITION_RESIZES)

    def build(self, input_shape: Shape) -> None:
        kind, prefix = POSITIONS[self.kind], self.num_prefix_tokens
        self.width = width = input_shape[-1]
        if kind.embed is None:
            return
        if width % kind.width_divisor:
            raise ValueError(
                f"{self.kind!r} positions need a `hidden_dim` that {kind.width_divisor} divides. "
                f"Received {width}."
            )
        if self.position_grid is None:
            self.position_grid = rows_and_columns(None, count_patches(input_shape, prefix))
        rows, columns = self.position_grid

        def mae_initializer(shape: Shape, dtype: Any) -> np.ndarray:
            return _mae_table(rows, columns, prefix, width)

        is_fixed = self.kind == "fixed"
        initializer = mae_initializer if is_fixed else normal(0.02)
        options = {"initializer": initializer, "trainable": not is_fixed, "autocast": False}
        if kind.embed == "table":
            self.table = self._add_table("table", (prefix + rows * columns, width), options)
        elif kind.embed == "axis_tables":
            self.x_table = self._add_table("x_table", (columns, width // 2), options)
            self.y_table = self._add_table("y_table", (rows, width // 2), options)

    def _add_table(self, name: str, shape: Shape, options: dict[str, Any]) -> keras.Variable:
        table = self.add_weight(name=name, shape=shape, **options)
        give_role(table, "positions")
        return table

    def call(self, tokens: Tensor, grid: Grid = None) -> Tensor:
        if POSITIONS[self.kind].embed is None:
            return tokens
        grid = self.position_grid if grid is None else grid
        rows, columns = rows_and_columns(grid, count_patches(tokens.shape, self.num_prefix_tokens))
        return tokens + ops.cast(self.embeddings(rows, columns), tokens.dtype)

    def embeddings(self, rows: Any, columns: Any) -> Tensor:
        """Returns `(tokens, width)`: what is added to the tokens of such a grid."""
        embed = POSITIONS[self.kind].embed
        assert embed is not None
        return _EMBEDDINGS[embed](self, rows, columns)

    def resized(self, table: Tensor, length: Any) -> Tensor:
        """Interpolates the first axis."""
        if isinstance(length, int) and length == table.shape[0]:
            return table
        matrix = interpolation_matrix(table.shape[0], length, self.resize)
        return ops.einsum("no,o...->n...", ops.cast(matrix, table.dtype), table)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def compute_output_spec(self, tokens: Tensor, grid: Grid = None) -> keras.KerasTensor:
        return keras.KerasTensor(tokens.shape, self.compute_dtype)

    def get_config(self) -> dict[str, Any]:
        own = ("kind", "position_grid", "num_prefix_tokens", "resize")
        return super().get_config() | {name: getattr(self, name) for name in own}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return super().from_config(migrations.with_prefix_count(config))


def _one_table(layer: PositionEmbedding, rows: Any, columns: Any) -> Tensor:
    prefix = layer.num_prefix_tokens
    stored = ops.reshape(layer.table[prefix:], (*layer.position_grid, layer.width))
    by_column = ops.transpose(layer.resized(stored, rows), (1, 0, 2))
    patches = ops.transpose(layer.resized(by_column, columns), (1, 0, 2))
    patches = ops.reshape(patches, (-1, layer.width))
    return ops.concatenate([layer.table[:prefix], patches]) if prefix else patches


def _axis_tables(layer: PositionEmbedding, rows: Any, columns: Any) -> Tensor:
    x, y = layer.resized(layer.x_table, columns), layer.resized(layer.y_table, rows)
    return _from_axes(layer, x, y, rows, columns)


def _sincos(layer: PositionEmbedding, rows: Any, columns: Any) -> Tensor:
    frequencies = (10_000.0 ** -np.linspace(0, 1, layer.width // 4)).astype("float32")

    def along(length: Any) -> Tensor:
        angles = ops.outer(ops.cast(ops.arange(length), "float32"), frequencies)
        return ops.concatenate([ops.sin(angles), ops.cos(angles)], axis=-1)

    return _from_axes(layer, along(columns), along(rows), rows, columns)


_EMBEDDINGS = {"table": _one_table, "axis_tables": _axis_tables, "sincos": _sincos}


def _mae_table(rows: int, columns: int, prefix: int, width: int) -> np.ndarray:
    """MAE's table. Unlike those of `_sincos`, its frequencies stop one step short of 1/10,000."""
    frequencies = 10_000.0 ** -np.linspace(0, 1, width // 4, endpoint=False)
    y, x = (np.outer(axis, frequencies) for axis in np.indices((rows, columns)))
    table = np.hstack([np.sin(x), np.cos(x), np.sin(y), np.cos(y)], dtype="float32")
    return np.pad(table, ((prefix, 0), (0, 0)))


def _from_axes(layer: PositionEmbedding, x: Tensor, y: Tensor, rows: Any, columns: Any) -> Tensor:
    """Concatenates the two axes' embeddings. Prefix tokens are learned, so they get zeros."""
    half = (rows, columns, layer.width // 2)
    halves = [ops.broadcast_to(x[None], half), ops.broadcast_to(y[:, None], half)]
    patches = ops.reshape(ops.concatenate(halves, axis=-1), (-1, layer.width))
    return ops.pad(patches, ((layer.num_prefix_tokens, 0), (0, 0)))


class RelativePositions(keras.layers.Layer):
    """Attention logits from one embedding for each offset between a query and a key.

    Offsets run along the token sequence, class token first. The heads share the table.
    """

    def __init__(self, settings: BlockConfig, **kwargs: Any) -> None:
        super().__init__(**kwargs)

    def build(self, input_shape: Shape) -> None:
        _, self.num_tokens, _, head_dim = input_shape
        if self.num_tokens is None:
            raise ValueError("Relative positions need a fixed number of tokens.")
        shape = (2 * self.num_tokens - 1, head_dim)
        self.table = self.add_weight(name="table", shape=shape, initializer=normal(0.02))

    def call(self, queries: Tensor, keys: Tensor, grid: Grid) -> tuple[Tensor, Tensor, Tensor]:
        offsets = np.arange(queries.shape[1])[:, None] - np.arange(self.num_tokens)
        embeddings = ops.take(self.table, (offsets + self.num_tokens - 1).astype("int32"), axis=0)
        scaled = queries * queries.shape[-1] ** -0.5
        return queries, keys, ops.einsum("bqhd,qkd->bhqk", scaled, embeddings)


class RotaryPositions(keras.layers.Layer):
    """Axial RoPE, as in DINOv3 (arXiv 2508.10104).

    Half of a head's pairs of channels are rotated by the patch's row, and half by its column.
    """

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
        angles = ops.pad(angles, ((self.prefix, 0), (0, 0), (0, 0)))  # The prefix is not rotated.
        query_angles = angles[:1] if queries.shape[1] == 1 else angles  # For `class_token_only`.
        return _rotate(queries, query_angles), _rotate(keys, angles), None

    def _angles(self, length: Any) -> Tensor:
        centres = (ops.cast(ops.arange(length), "float32") + 0.5) / ops.cast(length, "float32")
        periods = _LONGEST_PERIOD ** (np.arange(self.per_axis) / self.per_axis)
        return ops.outer(2 * centres - 1, (2 * math.pi / periods).astype("float32"))


def _rotate(heads: Tensor, angles: Tensor) -> Tensor:
    cos, sin = ops.cast(ops.cos(angles), heads.dtype), ops.cast(ops.sin(angles), heads.dtype)
    first, second = ops.split(heads, 2, axis=-1)
    return ops.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


# Each maps the heads' queries and keys, and the grid, to new ones and a bias for the logits.
ATTENTION_POSITIONS: dict[str, Any] = {"relative": RelativePositions, "rope": RotaryPositions}
