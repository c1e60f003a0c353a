"""Converts a model in a subprocess whose backend is TensorFlow.

The converters need that backend, and Keras has only one in each process.
"""

import inspect
import os
import pickle
import subprocess
import sys
from pathlib import Path
from typing import Any

import keras

from keras_vit.export import converters, custom_models, libraries

_MODEL, _CODE = "source.keras", "code.pickle"
_REFUSED = 3  # The exit status for a model that the format cannot hold.


def convert(model: keras.Model, kind: str, draft: Path, int8: bool) -> None:
    """As `converters.convert`. The model and the user's classes travel in files beside `draft`."""
    code = _users_code(model)
    advice = ""
    if code:
        advice = (
            f" The model has code of your own: {', '.join(code)}. That must compute with "
            "`keras.ops`, and its `get_config` must give all of its arguments. Or export under "
            "KERAS_BACKEND=tensorflow, where the model need not be saved."
        )
    try:
        model.save(draft.with_name(_MODEL))
        draft.with_name(_CODE).write_bytes(_pickled(code))
    except (NotImplementedError, TypeError, pickle.PicklingError) as cause:
        reason = " ".join(str(cause).split())[:200]
        raise ValueError(
            f"The model cannot be saved for the converter.{advice}\n{reason}"
        ) from cause
    script = f"import sys, {__name__} as process; process.main(*sys.argv[1:])"
    settings = {"KERAS_BACKEND": "tensorflow", "CUDA_VISIBLE_DEVICES": ""}
    process = subprocess.run(
        [sys.executable, "-c", script, kind, str(draft), str(int8)],
        env=os.environ | settings | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        capture_output=True,
        text=True,
        errors="replace",
    )
    if process.returncode == _REFUSED:
        raise ValueError(process.stdout.strip())
    if process.returncode:
        failure = f"The conversion failed with status {process.returncode}.{advice}"
        error = OSError(f"{failure}\n{process.stderr[-1500:]}")
        # `outputs` searches the context for a full disk, so give it all of stderr.
        error.__context__ = ChildProcessError(process.stderr)
        error.__suppress_context__ = True
        raise error


def main(kind: str, path: str, int8: str) -> None:
    """Converts the model that another backend's process has just left beside `path`."""
    draft = Path(path)
    code = pickle.loads(draft.with_name(_CODE).read_bytes())
    model = keras.saving.load_model(draft.with_name(_MODEL), code, compile=False, safe_mode=False)
    draft.with_name(_MODEL).unlink()  # Free the disk space for the export.
    try:
        converters.convert(model, kind, draft, int8 == "True")
    except converters.UnsupportedError as error:
        print(error)
        sys.exit(_REFUSED)


def _users_code(model: keras.Model) -> dict[str, Any]:
    """Returns the classes and functions that a saved model names, but a new process lacks."""
    code: list[Any] = []
    for layer in custom_models.layers_of(model):
        # Among its attributes are its initialisers, regularisers and constraints.
        code += [type(x) for x in (layer, *vars(layer).values()) if hasattr(x, "get_config")]
        functions = (getattr(layer, name, None) for name in ("activation", "function"))
        code += [function for function in functions if inspect.isfunction(function)]
    return {keras.saving.get_registered_name(x): x for x in code if custom_models.is_user_code(x)}


def _pickled(code: dict[str, Any]) -> bytes:
    """Pickles the user's modules by value, since importing a script might start its training."""
    if not code:
        return pickle.dumps(code)
    libraries.require("cloudpickle")
    cloudpickle = libraries.load("cloudpickle")
    names = {x.__module__ for x in code.values()} & sys.modules.keys()
    names -= cloudpickle.list_registry_pickle_by_value()
    modules = [sys.modules[name] for name in names if "-packages" not in repr(sys.modules[name])]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps(code)
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)
