"""The names that `activation`, `mlp`, `positions` and `pooling` take, and what each implies.

The code for each name is in `layers`: in block.py, mlps.py, positions.py and readout.py.
"""

from collections.abc import Callable
from typing import NamedTuple

ACTIVATIONS = ("gelu", "gelu_tanh", "quick_gelu", "relu", "silu")


class MLPKind(NamedTuple):
    """An entry of `MLPS`."""

    needs_grid: bool = False  # Whether it needs one token for each patch, and the grid's shape.


MLPS = {
    "dense": MLPKind(),
    "gated": MLPKind(),
    "swiglu": MLPKind(),
    "locality": MLPKind(needs_grid=True),
}


class PositionKind(NamedTuple):
    """An entry of `POSITIONS`.

    Attributes:
        embed: What is added to the tokens, if anything: one "table", "axis_tables" or "sincos".
        width_divisor: A number that must divide the tokens' width.
        in_attention: Whether it acts on the queries and keys of each block instead.
        why_one_size: Why a model cannot change its image size, if it cannot.
    """

    embed: str | None = None
    width_divisor: int = 1
    in_attention: bool = False
    why_one_size: str | None = None


POSITIONS = {
    "1d": PositionKind("table"),
    "fixed": PositionKind("table", width_divisor=4),
    "2d": PositionKind("axis_tables", width_divisor=2),
    "sincos": PositionKind("sincos", width_divisor=4),
    "none": PositionKind(),
    "relative": PositionKind(
        in_attention=True,
        why_one_size="Relative positions are offsets along one grid's raster order",
    ),
    "rope": PositionKind(in_attention=True),
}


class PoolingKind(NamedTuple):
    """An entry of `POOLINGS`.

    Attributes:
        groups: Maps the number of prefix tokens to the groups of tokens that it reads.
        has_class_token: Whether the model has one.
        has_weights: Whether it is learned, so that it cannot be put onto a trained encoder.
    """

    groups: Callable[[int], list[slice]]
    has_class_token: bool = True
    has_weights: bool = False

    @property
    def reads_first_token(self) -> bool:
        """Whether it reads only the first token, so that the last block can skip the others."""
        return self.groups(1) == [slice(0, 1)]


POOLINGS = {
    "token": PoolingKind(lambda _: [slice(0, 1)]),
    "distilled": PoolingKind(lambda _: [slice(0, 1), slice(1, 2)]),
    "patch_average": PoolingKind(lambda prefix: [slice(prefix, None)]),
    "token_and_average": PoolingKind(lambda prefix: [slice(0, 1), slice(prefix, None)]),
    "average": PoolingKind(lambda prefix: [slice(prefix, None)], has_class_token=False),
    "attention": PoolingKind(
        lambda prefix: [slice(prefix, None)], has_class_token=False, has_weights=True
    ),
}
