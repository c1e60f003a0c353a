"""Each weight's depth and role, by which it is frozen, given its rate, and adapted."""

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
    """Lets a layer say what its weight is for, wherever that layer comes to stand."""
    weight.role = role


def give_place(weights: Iterable[keras.Variable], depth: int, role: str) -> None:
    """Gives weights their depth, and this role unless their own layer gave them one."""
    for weight in weights:
        weight.place = Place(depth, getattr(weight, "role", role))


def place_of(weight: keras.Variable) -> Place:
    """Returns a weight's place. In a model of the user's own, only its layers' names can tell."""
    if hasattr(weight, "place"):
        return weight.place
    if block := re.search(r"\bblock_(\d+)/", weight.path):
        return Place(int(block[1]) + 1, getattr(weight, "role", "block"))
    layer = weight.path.split("/")[-2:][0]
    role = {"head": "head", "pre_logits": "head", "norm": "norm"}.get(layer, "embedding")
    return Place(0, getattr(weight, "role", role))
