"""Moves weights between a model and a checkpoint's named arrays, and opens Keras's own files."""

import functools
import hashlib
import json
import os
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import keras

from keras_vit.backend import replicas
from keras_vit.checkpoints import Checkpoint
from keras_vit.config import place_of
from keras_vit.layers import without_random_weights
from keras_vit.models.state import state_of

_H5_SUFFIXES = (".h5", ".hdf5")


def named_weights(model: keras.Model) -> dict[str, keras.Variable]:
    """Returns weights by their paths within the model, without those of a Keras stem."""
    named = {}
    for layer in model.layers:
        if not isinstance(layer, keras.Model):
            for weight in layer.weights:
                start = f"/{weight.path}".rindex(f"/{layer.name}/")
                named[weight.path[start:]] = weight
    return named


def snapshot(model: keras.Model, with_weights: bool) -> Checkpoint:
    """Describes a model as a checkpoint, from which another can be built."""
    if with_weights and state_of(model).quantizations:
        raise ValueError(
            "A quantised model cannot be changed or exported. Start from the original, and "
            "quantise last: `export` has `int8=True` for that."
        )
    config = model.config
    stem = getattr(config, "stem", None)
    if isinstance(stem, keras.Model):
        try:
            copy = keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(stem))
        except (TypeError, ValueError, NotImplementedError) as error:
            raise ValueError(
                f"The Keras model {stem.name!r} cannot be saved and loaded again. Decorate its "
                "custom layers with `@keras.saving.register_keras_serializable()`, give them a "
                "`get_config`, and replace any `Lambda` layer."
            ) from error
        if with_weights:
            copy.set_weights([replicas.to_host(weight) for weight in stem.weights])
        config = config.replace(stem=copy)
    if not with_weights:
        return Checkpoint(config.replace(source=None, family=None), None)
    named = named_weights(model).items()
    arrays = {name: functools.partial(replicas.to_host, weight) for name, weight in named}
    return Checkpoint(config, arrays, {name: place_of(weight).role for name, weight in named})


def assign(model: keras.Model, checkpoint: Checkpoint) -> None:
    """Fills the weights, reading one array at a time. A new head or adapter stays as it is."""
    named, arrays = named_weights(model), checkpoint.weights or {}
    new = {name for name, w in named.items() if place_of(w).role in ("head", "adapter")}
    missing = named.keys() - new - arrays.keys()
    unexpected = arrays.keys() - named.keys()
    if names := sorted(missing | unexpected):
        raise ValueError(f"The model and the weights to load differ in {', '.join(names[:5])}.")
    for name, read in arrays.items():
        # The copy keeps JAX from sharing memory with the array's owner.
        named[name].assign(read().astype(named[name].dtype, order="C"))


def frozen(model: keras.Model) -> list[str]:
    """Names the frozen layers, and the frozen weights of the other layers."""
    layers = [layer.name for layer in model.layers if layer.weights and not layer.trainable]
    others = (name for name, weight in named_weights(model).items() if not weight.trainable)
    return layers + [name for name in others if name.split("/")[0] not in layers]


def freeze(model: keras.Model, names: Collection[str]) -> None:
    """Freezes what `frozen` named, and thaws the rest but for the layers of a Keras stem."""
    for layer in model.layers:
        if layer.weights and (layer.name in names or not isinstance(layer, keras.Model)):
            layer.trainable = layer.name not in names
    for name, weight in named_weights(model).items():
        if name in names:
            weight.trainable = False


def digest(model: keras.Model) -> str:
    """Hashes a few weights, chosen so that full, head-only and LoRA training each change some."""
    hashed = hashlib.sha256()
    # Runs record the result, so these names are part of the saved format.
    parts = ("block_0/", "norm/", "head/", "resnet/stage_0_unit_0/", "resnet/norm/")
    for name, weight in named_weights(model).items():
        # A new adapter's first factor is random.
        if name.endswith("_lora/up") or (name.startswith(parts) and "_lora/" not in name):
            hashed.update(replicas.to_host(weight).tobytes())
    return hashed.hexdigest()[:12]


def load_keras_file(file: Path) -> keras.Model:
    """Opens a `.keras` or `.h5` file in Keras's safe mode, without its optimiser."""
    is_legacy = file.suffix in _H5_SUFFIXES
    if not is_legacy and not zipfile.is_zipfile(file):
        raise ValueError(f"{file} is truncated, or is not a .keras file.")
    classes = _h5_classes() if is_legacy else None
    try:
        with without_random_weights():
            return keras.saving.load_model(file, classes, compile=False, safe_mode=True)
    except (zipfile.BadZipFile, KeyError, OSError, TypeError) as error:
        raise ValueError(f"Cannot open {file} as a Keras model: {error}") from error


def qualify_h5_class(model: keras.Model, path: Any) -> None:
    """Keras writes a bare class name to an `.h5` file. `load_model` needs the registered one."""
    if not os.fspath(path).endswith(_H5_SUFFIXES):
        return
    import h5py

    with h5py.File(path, "r+") as file:
        saved = json.loads(file.attrs["model_config"])
        if saved["class_name"] == type(model).__name__:
            saved["class_name"] = keras.saving.get_registered_name(type(model))
            file.attrs["model_config"] = json.dumps(saved)


def _h5_classes() -> dict[str, type]:
    """Returns our classes by the bare names that `keras.saving.save_model` writes to `.h5`."""
    registered = keras.saving.get_custom_objects().items()
    return {kind.__name__: kind for name, kind in registered if name.startswith("keras_vit>")}
