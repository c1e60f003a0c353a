"""The one set of weight names and shapes that every reader translates to."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from keras_vit.config import (
    BiTConfig,
    ModelConfig,
    ResNetConfig,
    ViTConfig,
    output_dim,
    resnet_of,
    stages,
    stored_grid,
    weight_channels,
)

LazyArray = Callable[[], np.ndarray]
Layout = Iterator[tuple[str, tuple[int, ...]]]


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """An architecture and its weights, which are read only when they are assigned.

    `defaults` are overrides that the checkpoint itself asks for: DINOv2 stores positions
    for 518 pixels and is run at 224.
    """

    config: ModelConfig
    weights: Mapping[str, LazyArray] | None
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)


def layout(config: ModelConfig) -> Layout:
    """Yields the name and shape of each weight of an architecture that a reader can return.

    Nothing is allocated, and a reader stops at the first mismatch however large the
    config claims to be.
    """
    if isinstance(config, BiTConfig):
        yield from _resnet("resnet", resnet_of(config), weight_channels(config), preactivation=True)
        width = output_dim(resnet_of(config))
    else:
        assert isinstance(config, ViTConfig)
        yield from _transformer(config)
        width = config.pre_logits_dim or config.hidden_dim
    if config.num_classes:
        yield from _dense("head", width, config.num_classes)


def _dense(name: str, inputs: int, outputs: int, bias: bool = True) -> Layout:
    yield f"{name}/kernel", (inputs, outputs)
    if bias:
        yield f"{name}/bias", (outputs,)


def _norm(name: str, width: int) -> Layout:
    yield f"{name}/gamma", (width,)
    yield f"{name}/beta", (width,)


def _transformer(config: ViTConfig) -> Layout:
    width, channels = config.hidden_dim, weight_channels(config)
    if config.stem:
        yield from _resnet("stem", config.stem, channels, preactivation=False)
        channels = output_dim(config.stem)
    yield from _dense("embedding/projection", config.patch_size**2 * channels, width)
    if config.class_token:
        yield "embedding/class_token", (width,)
    if config.positions == "1d":
        rows, columns = stored_grid(config)
        yield "embedding/positions/table", (config.class_token + rows * columns, width)
    for index in range(config.num_layers):
        block = f"block_{index}"
        for part in ("query", "key", "value"):
            yield from _dense(f"{block}/attention/{part}", width, width, config.qkv_bias)
        yield from _dense(f"{block}/attention/combine", width, width)
        yield from _dense(f"{block}/mlp/expand", width, config.mlp_dim)
        yield from _dense(f"{block}/mlp/project", config.mlp_dim, width)
        for part in ("attention", "mlp"):
            yield from _norm(f"{block}/{part}_norm", width)
            if config.layer_scale is not None:
                yield f"{block}/{part}_branch/scale", (width,)
    yield from _norm("norm", width)
    if config.pre_logits_dim:
        yield from _dense("pre_logits", width, config.pre_logits_dim)


def _resnet(name: str, resnet: ResNetConfig, channels: int, preactivation: bool) -> Layout:
    yield f"{name}/root/kernel", (7, 7, channels, resnet.width)
    yield from _norm(f"{name}/norm", output_dim(resnet) if preactivation else resnet.width)
    inputs = resnet.width
    for stage, (depth, inner, outputs) in enumerate(stages(resnet)):
        for index in range(depth):
            unit = f"{name}/stage_{stage}_unit_{index}"
            convolutions = ((1, inputs, inner), (3, inner, inner), (1, inner, outputs))
            for number, (size, before, after) in enumerate(convolutions, 1):
                yield f"{unit}/conv{number}/kernel", (size, size, before, after)
                yield from _norm(f"{unit}/norm{number}", before if preactivation else after)
            if index == 0:
                yield f"{unit}/shortcut/kernel", (1, 1, inputs, outputs)
                if not preactivation:
                    yield from _norm(f"{unit}/shortcut_norm", outputs)
            inputs = outputs
