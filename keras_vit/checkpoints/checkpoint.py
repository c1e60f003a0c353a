"""A checkpoint under our own weights' names, whatever format it was read from."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from keras_vit.config import ModelConfig

LazyArray = Callable[[], np.ndarray]


class Outline(NamedTuple):
    """What is known of a weight before it has a value."""

    shape: tuple[int, ...]
    role: str


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """An architecture and its weights, which are read only when they are assigned.

    `defaults` are overrides that the checkpoint itself asks for: DINOv2 stores positions
    for 518 pixels and is run at 224.
    """

    config: ModelConfig
    weights: Mapping[str, LazyArray] | None
    roles: Mapping[str, str] = dataclasses.field(default_factory=dict)
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
