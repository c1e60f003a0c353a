"""Position embeddings: those added to tokens, and relative ones added to attention."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_vit.backend import Shape, Tensor
from keras_vit.config import ADDED_POSITIONS, POSITION_RESIZES, checks, register
from keras_vit.layers.common import Grid, count_patches, normal, rows_and_columns
from keras_vit.layers.interpolation import interpolation_matrix


@register
class PositionEmbedding(keras.layers.Layer):
    """Adds positions to tokens. Learned ones are stored at `position_grid` and interpolated.

    Only the 1-D table has an entry for the class token. That token is itself a learned
    vector, so the other kinds lose nothing by adding zero to it.
    """

    def __init__(
        self,
        kind: str,
        position_grid: Sequence[int] | None,
        class_token: bool,
        resize: str,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.kind = checks.choice("positions", kind, ADDED_POSITIONS)
        self.position_grid: Any = position_grid and checks.pair("position_grid", position_grid)
        self.class_token = class_token
        self.resize = checks.choice("position_resize", resize, POSITION_RESIZES)

    def build(self, input_shape: Shape) -> None:
        self.width = input_shape[-1]
        if self.kind == "none":
            return
        parts = {"1d": 1, "2d": 2, "sincos": 4}[self.kind]
        if self.width % parts:
            raise ValueError(
                f"{self.kind!r} positions need a `hidden_dim` that {parts} divides. "
                f"Received {self.width}."
            )
        if self.position_grid is None:
            self.position_grid = rows_and_columns(
                None, count_patches(input_shape, self.class_token)
            )
        rows, columns = self.position_grid
        if self.kind == "1d":
            self.table = self._add_table("table", self.class_token + rows * columns, self.width)
        elif self.kind == "2d":
            self.x_table = self._add_table("x_table", columns, self.width // 2)
            self.y_table = self._add_table("y_table", rows, self.width // 2)

    def _add_table(self, name: str, *shape: int) -> keras.Variable:
        return self.add_weight(name=name, shape=shape, initializer=normal(0.02), autocast=False)

    def call(self, tokens: Tensor, grid: Grid = None) -> Tensor:
        if self.kind == "none":
            return tokens
        grid = self.position_grid if grid is None else grid
        rows, columns = rows_and_columns(grid, count_patches(tokens.shape, self.class_token))
        return tokens + ops.cast(self.embeddings(rows, columns), tokens.dtype)

    def embeddings(self, rows: Any, columns: Any) -> Tensor:
        """Returns `(tokens, width)`: what is added to the tokens of such a grid."""
        first = int(self.class_token)
        if self.kind == "1d":
            stored = ops.reshape(self.table[first:], (*self.position_grid, self.width))
            by_column = ops.transpose(self._resized(stored, rows), (1, 0, 2))
            patches = ops.transpose(self._resized(by_column, columns), (1, 0, 2))
            for_class = self.table[:first]
        else:
            if self.kind == "2d":
                x, y = self._resized(self.x_table, columns), self._resized(self.y_table, rows)
            else:
                x, y = self._waves(columns), self._waves(rows)
            half = (rows, columns, self.width // 2)
            halves = [ops.broadcast_to(x[None], half), ops.broadcast_to(y[:, None], half)]
            patches = ops.concatenate(halves, axis=-1)
            for_class = ops.zeros((first, self.width), patches.dtype)
        patches = ops.reshape(patches, (-1, self.width))
        return ops.concatenate([for_class, patches]) if first else patches

    def _resized(self, table: Tensor, length: Any) -> Tensor:
        """Interpolates the first axis."""
        if isinstance(length, int) and length == table.shape[0]:
            return table
        matrix = interpolation_matrix(table.shape[0], length, self.resize)
        return ops.einsum("no,o...->n...", ops.cast(matrix, table.dtype), table)

    def _waves(self, length: Any) -> Tensor:
        frequencies = 10_000.0 ** -np.linspace(0, 1, self.width // 4)
        angles = ops.outer(ops.cast(ops.arange(length), "float32"), frequencies.astype("float32"))
        return ops.concatenate([ops.sin(angles), ops.cos(angles)], axis=-1)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def compute_output_spec(self, tokens: Tensor, grid: Grid = None) -> keras.KerasTensor:
        return keras.KerasTensor(tokens.shape, self.compute_dtype)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "kind": self.kind,
            "position_grid": self.position_grid,
            "class_token": self.class_token,
            "resize": self.resize,
        }


class RelativePositions(keras.layers.Layer):
    """Attention logits from one embedding for each offset between a query and a key.

    Offsets run along the token sequence, class token first. The heads share the table.
    """

    def __init__(self, num_tokens: int | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if num_tokens is None:
            raise ValueError("Relative positions need a fixed number of tokens.")
        self.num_tokens = num_tokens

    def build(self, input_shape: Shape) -> None:
        shape = (2 * self.num_tokens - 1, input_shape[-1])
        self.table = self.add_weight(name="table", shape=shape, initializer=normal(0.02))

    def call(self, queries: Tensor) -> Tensor:
        """Maps `(batch, queries, heads, width)` to `(batch, heads, queries, keys)`."""
        offsets = np.arange(queries.shape[1])[:, None] - np.arange(self.num_tokens)
        embeddings = ops.take(self.table, (offsets + self.num_tokens - 1).astype("int32"), axis=0)
        return ops.einsum("bqhd,qkd->bhqk", queries, embeddings)
