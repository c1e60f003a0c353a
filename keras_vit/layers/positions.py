"""Position embeddings: those added to tokens, and relative ones added to attention."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from keras_vit.backend import Function, Shape, Tensor
from keras_vit.config import POSITION_RESIZES, POSITIONS, BlockConfig, checks, give_role, register
from keras_vit.layers.common import Grid, count_patches, normal, rows_and_columns, with_prefix_count
from keras_vit.layers.interpolation import interpolation_matrix


@dataclasses.dataclass(frozen=True)
class PositionKind:
    """An entry of `POSITIONS`.

    Attributes:
        embed: Maps a `PositionEmbedding`, rows and columns to the `(tokens, width)` to add.
        tables: Maps the stored rows and columns, the prefix and the width to learned shapes.
        start: Maps the same to the value of a table that is not to be trained.
        parts: A number that must divide the width.
        in_attention: A layer for each block, made from its settings. It maps the heads' queries
            and keys, and the grid, to new queries and keys and a bias for the logits.
        why_one_size: Why a model cannot change its size, if it cannot.
    """

    embed: Function | None = None
    tables: Callable[[int, int, int, int], dict[str, Shape]] = lambda *_: {}
    start: Callable[[int, int, int, int], np.ndarray] | None = None
    parts: int = 1
    in_attention: type[keras.Layer] | None = None
    why_one_size: str | None = None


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
        kind, prefix, self.width = POSITIONS[self.kind], self.num_prefix_tokens, input_shape[-1]
        if kind.embed is None:
            return
        if self.width % kind.parts:
            raise ValueError(
                f"{self.kind!r} positions need a `hidden_dim` that {kind.parts} divides. "
                f"Received {self.width}."
            )
        if self.position_grid is None:
            self.position_grid = rows_and_columns(None, count_patches(input_shape, prefix))
        sizes, start = (*self.position_grid, prefix, self.width), kind.start
        initializer = (lambda shape, dtype: start(*sizes)) if start else normal(0.02)
        for name, shape in kind.tables(*sizes).items():
            options = {"initializer": initializer, "trainable": not start, "autocast": False}
            table = self.add_weight(name=name, shape=shape, **options)
            give_role(table, "positions")
            setattr(self, name, table)

    def call(self, tokens: Tensor, grid: Grid = None) -> Tensor:
        if POSITIONS[self.kind].embed is None:
            return tokens
        grid = self.position_grid if grid is None else grid
        rows, columns = rows_and_columns(grid, count_patches(tokens.shape, self.num_prefix_tokens))
        return tokens + ops.cast(self.embeddings(rows, columns), tokens.dtype)

    def embeddings(self, rows: Any, columns: Any) -> Tensor:
        """Returns `(tokens, width)`: what is added to the tokens of such a grid."""
        return POSITIONS[self.kind].embed(self, rows, columns)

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
        return super().from_config(with_prefix_count(config))


def _one_table(layer: PositionEmbedding, rows: Any, columns: Any) -> Tensor:
    prefix = layer.num_prefix_tokens
    stored = ops.reshape(layer.table[prefix:], (*layer.position_grid, layer.width))
    by_column = ops.transpose(layer.resized(stored, rows), (1, 0, 2))
    patches = ops.transpose(layer.resized(by_column, columns), (1, 0, 2))
    patches = ops.reshape(patches, (-1, layer.width))
    return ops.concatenate([layer.table[:prefix], patches]) if prefix else patches


def _two_tables(layer: PositionEmbedding, rows: Any, columns: Any) -> Tensor:
    x, y = layer.resized(layer.x_table, columns), layer.resized(layer.y_table, rows)
    return _from_axes(layer, x, y, rows, columns)


def _waves(layer: PositionEmbedding, rows: Any, columns: Any) -> Tensor:
    frequencies = (10_000.0 ** -np.linspace(0, 1, layer.width // 4)).astype("float32")

    def along(length: Any) -> Tensor:
        angles = ops.outer(ops.cast(ops.arange(length), "float32"), frequencies)
        return ops.concatenate([ops.sin(angles), ops.cos(angles)], axis=-1)

    return _from_axes(layer, along(columns), along(rows), rows, columns)


def _table_of_waves(rows: int, columns: int, prefix: int, width: int) -> np.ndarray:
    """MAE's table. Unlike those of `_waves`, its frequencies stop one step short of 1/10,000."""
    frequencies = 10_000.0 ** -np.linspace(0, 1, width // 4, endpoint=False)
    y, x = (np.outer(axis, frequencies) for axis in np.indices((rows, columns)))
    table = np.hstack([np.sin(x), np.cos(x), np.sin(y), np.cos(y)], dtype="float32")
    return np.pad(table, ((prefix, 0), (0, 0)))


def _from_axes(layer: PositionEmbedding, x: Tensor, y: Tensor, rows: Any, columns: Any) -> Tensor:
    """Joins a half for each axis. A prefix token is itself learned, so zero will do for it."""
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


POSITIONS["1d"] = PositionKind(
    _one_table, lambda rows, columns, prefix, width: {"table": (prefix + rows * columns, width)}
)
POSITIONS["fixed"] = dataclasses.replace(POSITIONS["1d"], start=_table_of_waves, parts=4)
POSITIONS["2d"] = PositionKind(
    _two_tables,
    lambda rows, columns, _, width: {
        "x_table": (columns, width // 2),
        "y_table": (rows, width // 2),
    },
    parts=2,
)
POSITIONS["sincos"] = PositionKind(_waves, parts=4)
POSITIONS["none"] = PositionKind()
POSITIONS["relative"] = PositionKind(
    in_attention=RelativePositions,
    why_one_size="Relative positions are offsets along one grid's raster order",
)
