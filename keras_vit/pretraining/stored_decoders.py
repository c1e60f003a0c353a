"""A masked autoencoder's decoder apart from its ViT: in a checkpoint, or beside a run's model."""

import dataclasses
import functools
import json
import os
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

import keras
import numpy as np

from keras_vit import checkpoints
from keras_vit.backend import replicas
from keras_vit.checkpoints import Outline, mae
from keras_vit.config import versions
from keras_vit.layers import Restorer

FILE = "decoder.npz"
_MISMATCH_ADVICE = (
    "A decoder keeps its sizes, its `channels` and its class token. To change those, start a new "
    "one from the encoder alone: `ViT.from_preset(...)`."
)


@dataclasses.dataclass(frozen=True)
class StoredDecoder:
    """A decoder's settings. `read` maps the expected shapes to a lazy reader for each weight."""

    settings: Mapping[str, Any]
    read: Callable[[Mapping[str, Outline]], Mapping[str, Callable[[], np.ndarray]]]

    @classmethod
    def of(cls, preset: str | os.PathLike[str]) -> Self | None:
        """Returns the decoder of what `from_preset` takes, if that has one."""
        if model := checkpoints.keras_file(preset):
            is_of_run = model.name == "model.keras" and model.with_name(FILE).is_file()
            return cls._load(model.with_name(FILE)) if is_of_run else None
        is_preset = preset in checkpoints.PRESETS
        if is_preset and checkpoints.PRESETS[str(preset)].family not in checkpoints.WITH_DECODER:
            return None
        files = checkpoints.files_of(preset)
        if files is None or (settings := mae.decoder_settings(files)) is None:
            return None
        return cls(settings, functools.partial(mae.decoder_weights, files))

    @classmethod
    def copy_of(cls, decoder: Restorer) -> Self:
        """Returns a decoder as it is now."""
        arrays = {name: np.array(replicas.to_host(w)) for name, w in _named(decoder).items()}
        return cls._of_arrays(decoder.settings.to_dict(), arrays)

    @classmethod
    def _of_arrays(cls, settings: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> Self:
        return cls(settings, lambda _: {name: array.copy for name, array in arrays.items()})

    @classmethod
    def _load(cls, path: Path) -> Self:
        try:
            with np.load(path) as file:
                arrays = dict(file)
            settings = json.loads(str(arrays.pop("settings")))
        except (zipfile.BadZipFile, KeyError, ValueError, EOFError) as error:
            raise ValueError(f"{path} is damaged: {error}.") from error
        return cls._of_arrays(versions.current(settings, str(path)), arrays)

    def save(self, path: Path) -> None:
        """Writes a copy that was taken with `copy_of`."""
        arrays: Any = {name: read() for name, read in self.read({}).items()}
        np.savez(path, settings=json.dumps(versions.stamped(dict(self.settings))), **arrays)

    def fill(self, decoder: Restorer) -> None:
        """Gives a decoder these weights."""
        named = _named(decoder)
        expected = {name: Outline(tuple(weight.shape), "block") for name, weight in named.items()}
        try:
            arrays = {name: read() for name, read in self.read(expected).items()}
        except ValueError as error:
            raise ValueError(f"{error} {_MISMATCH_ADVICE}") from error
        shapes = {name: array.shape for name, array in arrays.items()}
        if shapes != {name: outline.shape for name, outline in expected.items()}:
            raise ValueError(f"The stored decoder's weights have other shapes. {_MISMATCH_ADVICE}")
        for name, weight in named.items():
            weight.assign(arrays[name].astype(weight.dtype, order="C"))


def _named(decoder: Restorer) -> dict[str, keras.Variable]:
    return {weight.path.rpartition("decoder/")[2]: weight for weight in decoder.weights}
