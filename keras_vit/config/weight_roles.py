"""Each weight's depth and role, which decide its freezing, learning rate and adaptation."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import keras


class Place(NamedTuple):
    """Where a weight is in its model.

    Attributes:
        depth: 0 below the first block, and `i + 1` in block `i`. The head's is not used.
        role: "embedding", "positions", "block", "adapter", "norm" for the last one, or "head".
    """

    depth: int
    role: str


def give_role(weight: keras.Variable, role: str) -> None:
    """Sets a weight's role from its own layer. `give_place` does not override it."""
    weight.role = role


def give_place(weights: Iterable[keras.Variable], depth: int, role: str) -> None:
    """Gives weights their depth, and this role unless their own layer gave them one."""
    for weight in weights:
        weight.place = Place(depth, getattr(weight, "role", role))


def place_of(weight: keras.Variable) -> Place:
    """Returns a weight's place. In a user's own model, it is inferred from the layers' names."""
    if hasattr(weight, "place"):
        return weight.place
    if block := re.search(r"\bblock_(\d+)/", weight.path):
        return Place(int(block[1]) + 1, getattr(weight, "role", "block"))
    layer = weight.path.split("/")[-2:][0]
    role = {"head": "head", "pre_logits": "head", "norm": "norm"}.get(layer, "embedding")
    return Place(0, getattr(weight, "role", role))
