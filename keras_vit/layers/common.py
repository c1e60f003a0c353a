"""What the layers share: initialisers, dense layers and grid arithmetic."""

import contextlib
import contextvars
import math
import random
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

import keras
from keras import ops

from keras_vit.backend import Shape, Tensor, prefers_matrices, splitting

# `(rows, columns)`, a tensor of shape `(batch, rows, columns, ...)`, or `None` for a square.
Grid: TypeAlias = Any

_will_be_loaded = contextvars.ContextVar("will_be_loaded", default=False)


@contextlib.contextmanager
def without_random_weights() -> Iterator[None]:
    """Layers made inside start at zero, because a checkpoint is about to fill them."""
    token = _will_be_loaded.set(True)
    try:
        yield
    finally:
        _will_be_loaded.reset(token)


def initializer(name: str) -> keras.Initializer:
    """Returns the Keras initialiser of that name, or zeros if a checkpoint is being loaded."""
    return keras.initializers.get("zeros" if _will_be_loaded.get() else name)


def normal(stddev: float) -> keras.Initializer:
    """Like `initializer`, for a normal distribution."""
    if _will_be_loaded.get():
        return keras.initializers.Zeros()
    return keras.initializers.RandomNormal(stddev=stddev)


def dense(owner: keras.Layer, name: str, units: int, **options: Any) -> keras.layers.Dense:
    """Returns a Xavier-uniform `Dense` with its owner's precision."""
    options.setdefault("kernel_initializer", initializer("glorot_uniform"))
    return keras.layers.Dense(units, name=name, dtype=owner.dtype_policy, **options)


def dropout_of(owner: keras.Layer, rate: float) -> keras.layers.Dropout:
    """Returns a `Dropout` with its owner's precision."""
    return keras.layers.Dropout(rate, name="dropout", dtype=owner.dtype_policy)


def built_dense(
    owner: keras.Layer, name: str, shape: tuple[int, int], split: str, **options: Any
) -> keras.layers.Dense:
    """Returns a built `dense`. Tensor parallelism shards it by `split`: "inputs" or "outputs"."""
    layer = dense(owner, name, shape[1], **options)
    with splitting(split):
        layer.build((None, shape[0]))
    return layer


def first_rows(tokens: Tensor, rows: int | None) -> Tensor:
    """Returns the first `rows` tokens, or all of them without a copy."""
    if rows is None:
        return tokens
    # The reshape gives TensorFlow a static length, which a slice of a dynamic one lacks.
    return ops.reshape(tokens[:, :rows], (-1, rows, *tokens.shape[2:]))


def as_matrix(tokens: Tensor) -> Tensor:
    """Flattens to `(rows, width)`: a product of plain matrices is the fastest on CPUs."""
    return ops.reshape(tokens, (-1, tokens.shape[-1])) if prefers_matrices() else tokens


def as_tokens(matrix: Tensor, like: Tensor) -> Tensor:
    """Undoes `as_matrix`, taking the leading axes from `like`."""
    if len(matrix.shape) == len(like.shape):
        return matrix
    return ops.reshape(matrix, (-1, *ops.shape(like)[1:-1], matrix.shape[-1]))


def bias_for(sizes: Tensor) -> Tensor:
    """Proportional attention: returns `log(sizes)`, so a merged token counts as all its patches."""
    return None if sizes is None else ops.log(sizes)[:, None, None]


def repeated(vectors: Tensor, like: Tensor) -> Tensor:
    """Broadcasts learned tokens to `(batch, tokens, width)`, with the batch size of `like`."""
    vectors = ops.reshape(ops.cast(vectors, like.dtype), (1, -1, like.shape[-1]))
    return ops.zeros_like(like[:, :1]) + vectors


def rows_and_columns(grid: Grid, num_patches: int | None) -> tuple[Any, Any]:
    """Returns rows and columns, which are tensors where TensorFlow does not know them yet."""
    if grid is None:
        side = math.isqrt(num_patches or 0)
        if side * side != num_patches:
            raise ValueError(
                f"{num_patches or 'An unknown number of'} patches do not form a square, so "
                "the layer must be told their rows and columns."
            )
        return side, side
    rows, columns = grid if isinstance(grid, list | tuple) else ops.shape(grid)[1:3]
    known = all(isinstance(value, int) for value in (rows, columns, num_patches))
    if known and rows * columns != num_patches:
        raise ValueError(f"A grid of {rows}x{columns} does not hold {num_patches} patches.")
    return rows, columns


def count_patches(shape: Shape, num_prefix_tokens: int) -> int | None:
    """Returns the patches among tokens of this shape, if their number is known."""
    return None if shape[1] is None else shape[1] - num_prefix_tokens


def without_memory(build: Callable[[], Any]) -> Any:
    """Runs a function whose layers get weights with shapes but no values.

    Keras would initialise them later, from a thread-local list, so it runs in its own thread.
    """

    def run() -> Any:
        with without_random_weights(), keras.StatelessScope(initialize_variables=False):
            return build()

    state = random.getstate()  # A layer with dropout draws its seed from this.
    try:
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(run).result()
    finally:
        random.setstate(state)
