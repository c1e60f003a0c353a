"""Files of tensors. Shapes come from headers, and values are read one tensor at a time."""

import dataclasses
import functools
import json
import math
import re
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import ml_dtypes
import numpy as np
import safetensors

from keras_vit.checkpoints.checkpoint import LazyArray

PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
SAFETENSORS = ("model.safetensors", "model.safetensors.index.json")
ADAPTER = "adapter_config.json"
# What torch.compile, DataParallel and transformers' TimmWrapper put into the tensors' names.
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|module|timm_model)\.")


@dataclasses.dataclass(frozen=True)
class Stored:
    """A tensor that has not been read yet."""

    shape: tuple[int, ...]
    read: LazyArray


Tensors = dict[str, Stored]


class Files(Protocol):
    """A checkpoint's folder, here or on the hub."""

    name: str

    def find(self, file: str, optional: bool = False) -> Path | None:
        """Returns a file's local path, or `None` if the checkpoint has no such file.

        An `optional` one also counts as absent where only a cache or a mirror can be asked.
        """

    def has(self, file: str) -> bool:
        """Whether the file exists. It is not fetched."""

    def converted(self) -> "Files | None":
        """Returns a safetensors copy of a pickle-only checkpoint, if one is known."""


class Folder:
    """A local folder, as `Files`."""

    def __init__(self, path: Path) -> None:
        self.path, self.name = path, str(path)

    def find(self, file: str, optional: bool = False) -> Path | None:
        return self.path / file if self.has(file) else None

    def has(self, file: str) -> bool:
        return (self.path / file).is_file()

    def converted(self) -> None:
        return None


def read_json(path: Path) -> dict[str, Any]:
    """Returns the object in a JSON file."""
    try:
        value = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(value, dict):
        raise ValueError(f"{path} must hold a JSON object, not a {type(value).__name__}.")
    return value


def refuse_pickle(name: object) -> ValueError:
    """Returns the error for weights that only unpickling could read."""
    return ValueError(
        f"{name} has its weights only as a pickle, which can run code when opened, so it is "
        "not read. If you trust it, convert it to safetensors: load it with transformers and "
        "call `model.save_pretrained(folder)`, or with timm and call "
        "`timm.models.save_for_hf(model, folder, safe_serialization=True)`. Then pass that folder."
    )


def renamed(source: str, tensors: Tensors, rename: Callable[[str], str]) -> Tensors:
    """Returns the tensors under other names, and refuses two that would share one."""
    old_names: dict[str, str] = {}
    for name in tensors:
        other = old_names.setdefault(rename(name), name)
        if other != name:
            raise ValueError(f"{source} has one tensor twice, as {other!r} and as {name!r}.")
    return {new: tensors[old] for new, old in old_names.items()}


def unwrapped(name: str) -> str:
    """Returns a tensor's name in the model itself."""
    return _WRAPPERS.sub("", name)


def open_safetensors(files: Files) -> Tensors:
    """Opens `model.safetensors`, or the shards that its index lists."""
    if single := files.find(SAFETENSORS[0]):
        return renamed(files.name, open_file(single), unwrapped)
    if index := files.find(SAFETENSORS[1]):
        return renamed(files.name, _shards(files, index), unwrapped)
    if not any(files.has(name) for name in PICKLES):
        raise FileNotFoundError(f"{files.name} has a config.json but no model.safetensors.")
    if copy := files.converted():
        return open_safetensors(copy)
    raise refuse_pickle(files.name)


def _shards(files: Files, index: Path) -> Tensors:
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(v, str) for v in shards.values()):
        raise ValueError(f"{index} has no `weight_map` from tensors to files.")
    tensors: Tensors = {}
    for shard in sorted(set(shards.values())):
        path = files.find(shard) if Path(shard).name == shard else None
        if path is None:
            raise FileNotFoundError(f"{files.name} lacks the shard {shard}, which its index lists.")
        in_shard = open_file(path)
        if duplicates := sorted(in_shard.keys() & tensors.keys()):
            raise ValueError(
                f"{files.name} has the tensor {duplicates[0]!r} in more than one shard."
            )
        tensors |= in_shard
    return tensors


def open_file(path: Path) -> Tensors:
    """Opens one safetensors file."""

    def read(name: str) -> np.ndarray:
        # Opening again releases the mapped pages, which would otherwise add up to the file.
        with safetensors.safe_open(path, "np") as file:
            return file.get_tensor(name)

    tensors = {}
    try:
        with safetensors.safe_open(path, "np") as file:
            for name in file.keys():  # noqa: SIM118 (not a dict)
                header = file.get_slice(name)
                if name.endswith(".position_ids"):  # Older CLIP files store 0, 1, 2 and so on.
                    continue
                if header.get_dtype() not in ("F16", "BF16", "F32", "F64"):
                    raise _not_floats(path, name, header.get_dtype())
                tensors[name] = Stored(tuple(header.get_shape()), functools.partial(read, name))
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated or is not a safetensors file: {error}") from error
    return tensors


def open_npz(path: Path) -> Tensors:
    """Opens a NumPy archive. Object arrays, which are pickles, are refused."""
    damaged = f"{path} is truncated or is not an .npz file"
    zip_errors = (zipfile.BadZipFile, zlib.error, EOFError)

    def read(member: str) -> np.ndarray:
        try:
            with zipfile.ZipFile(path) as archive, archive.open(member) as file:
                array = np.lib.format.read_array(file, allow_pickle=False)
        except zip_errors as error:
            raise ValueError(f"{damaged}: {error}.") from error
        # NumPy stores bfloat16 as two-byte voids.
        return array.view(ml_dtypes.bfloat16) if array.dtype.kind == "V" else array

    tensors = {}
    try:
        with zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                name = member.filename.removesuffix(".npy")
                with archive.open(member) as file:
                    shape, dtype = _npy_header(file, f"{damaged}: {name!r} is not an array.")
                    size = member.file_size - file.tell()
                if dtype.hasobject:
                    raise ValueError(
                        f"{name!r} in {path} is a pickle, which is never read. If you trust the "
                        "file, load it with NumPy and save its float arrays with `np.savez`."
                    )
                if size < math.prod(shape) * dtype.itemsize:
                    raise ValueError(f"{damaged}: {name!r} has too few bytes for {shape}.")
                is_float = dtype.kind == "f" or (dtype.kind, dtype.itemsize) == ("V", 2)
                if not is_float and len(shape) > 1:  # Counters of a training state are scalars.
                    raise _not_floats(path, name, dtype)
                tensors[name] = Stored(shape, functools.partial(read, member.filename))
    except zip_errors as error:
        raise ValueError(f"{damaged}: {error}.") from error
    return tensors


def _npy_header(file: Any, message: str) -> tuple[tuple[int, ...], np.dtype]:
    npy = np.lib.format
    try:
        if npy.read_magic(file) == (1, 0):
            shape, _, dtype = npy.read_array_header_1_0(file)
        else:
            shape, _, dtype = npy.read_array_header_2_0(file)
    except ValueError as error:
        raise ValueError(message) from error
    return shape, dtype


def _not_floats(path: Path, name: str, dtype: object) -> ValueError:
    return ValueError(
        f"The tensor {name!r} in {path} is {dtype}. Only 16-, 32- and 64-bit floats are "
        "supported, so use the checkpoint's unquantised copy."
    )
