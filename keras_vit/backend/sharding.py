"""How a model's weights are laid out over JAX's devices."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import keras
from keras.distribution import DeviceMesh, LayoutMap, ModelParallel, TensorLayout

LAYOUTS = ("data", "sharded", "tensor")

_side = contextvars.ContextVar[str | None]("side", default=None)


@contextlib.contextmanager
def splitting(side: str) -> Iterator[None]:
    """Under the "tensor" layout, a dense layer built inside is split by "inputs" or "outputs"."""
    token = _side.set(side)
    try:
        yield
    finally:
        _side.reset(token)


class _ShardingRule(ModelParallel):
    """Splits each weight along at most one axis. Its optimiser slots follow it.

    A `LayoutMap` sees only paths, and fails on a weight that its devices do not divide.
    """

    def __init__(self, mesh: DeviceMesh) -> None:
        super().__init__(layout_map=LayoutMap(mesh), auto_shard_dataset=False)

    def axes(self, variable: keras.Variable) -> list[int]:
        """Returns the axes that may be split, the best first."""
        raise NotImplementedError

    def get_variable_layout(self, variable: keras.Variable) -> TensorLayout:
        mesh, shape = self.device_mesh, variable.shape
        axis = next((a for a in self.axes(variable) if shape[a] % mesh.shape[-1] == 0), None)
        return TensorLayout(
            [mesh.axis_names[-1] if a == axis else None for a in range(len(shape))], mesh
        )


class _FullySharded(_ShardingRule):
    """Every device holds a part of each matrix, and a part of each batch (FSDP)."""

    def axes(self, variable: keras.Variable) -> list[int]:
        shape = variable.shape
        return sorted(range(len(shape)), key=lambda axis: -shape[axis]) if len(shape) > 1 else []


class _TensorParallel(_ShardingRule):
    """Devices share a block's heads and its MLP's units, and add their results (Megatron)."""

    def axes(self, variable: keras.Variable) -> list[int]:
        side = _side.get()
        rank = len(variable.shape)
        if side == "outputs":  # The last axis of a kernel or a bias.
            return [rank - 1]
        return [0] if side == "inputs" and rank > 1 else []


def distribution(layout: str, devices: list[str], model_devices: int) -> Any:
    """Returns the Keras distribution. Hosts read their own data, so it shards none."""
    if layout == "data":
        return keras.distribution.DataParallel(devices=devices, auto_shard_dataset=False)
    if layout == "sharded":
        return _FullySharded(DeviceMesh((len(devices),), ["batch"], devices))
    if len(devices) % model_devices:
        raise ValueError(
            f"`model_devices={model_devices}` must divide the number of devices, {len(devices)}."
        )
    shape = (len(devices) // model_devices, model_devices)
    return _TensorParallel(DeviceMesh(shape, ["batch", "model"], devices))


def name_of(distribution: Any) -> str:
    """Names a distribution's layout."""
    names = {_FullySharded: "sharded", _TensorParallel: "tensor"}
    default = "custom" if isinstance(distribution, ModelParallel) else "data"
    return names.get(type(distribution), default)
