"""Keras's legacy `.h5` files, in which it names a model's class without its package."""

import json
import os
from typing import Any

import keras

SUFFIXES = (".h5", ".hdf5")


def name_the_class(model: keras.Model, path: Any) -> None:
    """Lets `load_model` find the class of the model that was just saved, if this is such a file."""
    if not os.fspath(path).endswith(SUFFIXES):
        return
    import h5py

    with h5py.File(path, "r+") as file:
        saved = json.loads(file.attrs["model_config"])
        if saved["class_name"] == type(model).__name__:
            saved["class_name"] = keras.saving.get_registered_name(type(model))
            file.attrs["model_config"] = json.dumps(saved)


def classes() -> dict[str, type]:
    """Returns our models by the bare names that `keras.saving.save_model` gives them there."""
    registered = keras.saving.get_custom_objects().items()
    return {kind.__name__: kind for name, kind in registered if name.startswith("keras_vit>")}
