"""`export.save`: converts a model, checks the result, and only then puts it in place."""

import dataclasses
import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import keras
import numpy as np
from PIL import Image

from keras_vit import checkpoints, outputs
from keras_vit.backend import replicas
from keras_vit.config import ModelConfig, ViTConfig, checks, covered_size, task_of, versions
from keras_vit.export import converters, hub_folder
from keras_vit.images import each_image, resize
from keras_vit.inference import outputs_for_images
from keras_vit.models import ImageModel, weights

_FORMATS = {".onnx": "onnx", ".tflite": "litert", "": "saved_model"}
FORMATS = (*_FORMATS.values(), *hub_folder.FORMATS)
_PACKAGES = {"onnx": ("tf2onnx", "onnxruntime"), "litert": ("ai_edge_litert",), "saved_model": ()}
# The limit on `Exported.error`. Rounding can change which tokens merge, so that is not exact.
_TOLERANCES = {"exact": 1e-3, "merged": 0.1, "int8": 0.5}


@dataclasses.dataclass(frozen=True)
class Exported:
    """What `save` wrote, and how it compared with the Keras model.

    Attributes:
        path: The exported model.
        description: The JSON file with its class names and its resizing rule.
        format: "onnx", "litert", "saved_model", "transformers" or "timm".
        error: The distance between the two models' outputs, relative to their length, as a
            mean over the images that were tried.

    Example:
        >>> save(model, "pets.onnx").error  # doctest: +SKIP
        1.2e-06
    """

    path: Path
    description: Path
    format: str
    error: float


def save(
    model: ImageModel | str | os.PathLike[str],
    path: str | os.PathLike[str],
    *,
    format: str | None = None,
    int8: bool = False,
    merge_tokens: int | None = None,
    images: Any = None,
) -> Exported:
    """Exports a model from any backend. LoRA adapters are merged into its weights.

    A deployment format takes float32 `images` of shape `(batch, height, width, channels)` from 0
    to 255, in batches of any size. Each export is run and compared with the Keras model before
    it is put in place.

    Args:
        model: A `ViT` or a `BiT`, or anything that `from_preset` takes.
        path: "NAME.onnx", "NAME.tflite" for LiteRT, or a name without an ending for a
            SavedModel folder. An earlier export there is replaced.
        format: "transformers" or "timm" writes a folder for that library instead, with a model
            card. "onnx", "litert" and "saved_model" follow from the name.
        int8: Whether dense layers compute in 8-bit integers. For ONNX and LiteRT.
        merge_tokens: Tokens that each block merges, if not the model's own number.
        images: What to compare the two models on, as for `classify`. Defaults to made-up ones.

    Example:
        >>> save("vit_b16", "vit.onnx", int8=True, merge_tokens=13)  # doctest: +SKIP
    """
    path = Path(os.path.abspath(Path(path).expanduser()))
    if format in hub_folder.FORMATS:
        if int8:
            raise ValueError(f"{format} has no int8 files. For int8, export .onnx or .tflite.")
        return _for_the_hub(model, path, format, merge_tokens, images)
    kind = _format(path, format, checks.flag("int8", int8))
    description = path.with_name(f"{path.name}.json")
    outputs.check([path, description], "is no earlier export")
    with replicas.on_host():
        model = _for_export(model, merge_tokens)
    if kind != "saved_model" and 4 * model.count_params() > 2e9:
        raise ValueError(
            "ONNX and LiteRT files hold 2 GB, and this model has more. Export a SavedModel."
        )
    pixels = _pixels(images, model.config)

    with outputs.writing(description) as notes, outputs.writing(path) as whole:
        draft = notes.parent / f"model{path.suffix.lower()}"  # Converters go by the ending.
        error = _convert(model, kind, draft, int8, pixels)
        merges = getattr(model.config, "merge_tokens", 0)
        _check(error, "int8" if int8 else "merged" if merges else "exact")
        described = versions.stamped(_describe(model.config, kind, int8))
        notes.write_text(json.dumps(described, indent=2) + "\n")
        shutil.move(draft, whole)
    return Exported(path, description, kind, error)


def _for_the_hub(
    given: Any, path: Path, kind: str, merge_tokens: int | None, images: Any
) -> Exported:
    """Writes the folder, and checks it by opening it again."""
    outputs.check([path], "is no earlier export")
    with replicas.on_host(), outputs.writing(path) as draft:
        model = _for_export(given, merge_tokens)
        metrics = {} if merge_tokens is not None else _metrics(given)
        hub_folder.write(model, kind, draft, metrics)
        pixels, copy = _pixels(images, model.config), ImageModel.from_preset(draft, dtype="float32")
        expected, found = (
            np.concatenate(list(outputs_for_images(x, model.config, pixels, 8)))
            for x in (model, copy)
        )
        _check(error := converters.distance(found, expected), "exact")
    return Exported(path, path / "config.json", kind, error)


def _metrics(given: Any) -> dict[str, Any]:
    """Returns what a run measured of a model, if it has not been trained since."""
    if isinstance(given, ImageModel):
        digest, metrics = weights.measured.get(given, ("", {}))
        return metrics if digest == weights.digest(given) else {}
    file = checkpoints.keras_file(given)
    if file and file.name == "model.keras" and outputs.is_ours(file):
        results = file.with_name("metrics.json")
        return json.loads(results.read_bytes()) if results.exists() else {}
    return {}


def _check(error: float, kind: str) -> None:
    if not error <= _TOLERANCES[kind]:
        raise ValueError(
            f"The exported model's outputs are {error:.2%} away from the Keras model's, past "
            f"the limit of {_TOLERANCES[kind]:.1%}, so nothing was written."
            + (" Export it without int8." if kind == "int8" else "")
        )


def _format(path: Path, wanted: str | None, int8: bool) -> str:
    """Names the format, having refused whatever would fail after a long conversion."""
    kind = _FORMATS.get(path.suffix.lower())
    if wanted is not None and checks.choice("format", wanted, FORMATS) != kind:
        ending = next(ending for ending, name in _FORMATS.items() if name == wanted)
        raise ValueError(f"For the format {wanted!r}, name it {path.with_suffix(ending).name}.")
    if kind is None:
        raise ValueError(
            f"{path.name} names no format. End it in .onnx or .tflite, or give it no ending for "
            "a SavedModel folder. `model.save` writes .keras files."
        )
    if kind == "saved_model" and int8:
        raise ValueError("TensorFlow has no fast int8 layers. For int8, export .onnx or .tflite.")
    for package in ("tensorflow", *_PACKAGES[kind]):
        if importlib.util.find_spec(package) is None:
            raise ImportError(
                f"This export needs {package}. Install this package with its `export` extra: "
                '`pip install ".[export]"` in its folder.'
            )
    return kind


def _for_export(model: Any, merge_tokens: int | None) -> ImageModel:
    if isinstance(model, str | os.PathLike):
        model = ImageModel.from_preset(model)
    if not isinstance(model, ImageModel):
        raise TypeError(f"`model` must be a ViT, a BiT or a preset. Received {model!r}.")
    changes: dict[str, Any] = {"variable_size": False, "dtype": "float32"}
    if isinstance(model.config, ViTConfig):
        changes |= {"lora_rank": None, "rematerialize": False}
        changes |= {} if merge_tokens is None else {"merge_tokens": merge_tokens}
    elif merge_tokens:
        raise ValueError(f"A {type(model).__name__} has no tokens to merge.")
    return model.reconfigure(**changes)


def _pixels(images: Any, config: ModelConfig) -> np.ndarray:
    if images is None:  # Smooth patterns are more like photos than noise is.
        coarse = np.random.default_rng(0).integers(0, 256, (4, config.channels, 7, 7), "uint8")
        bands = [[Image.fromarray(band).resize((64, 64)) for band in image] for image in coarse]
        images = [np.dstack([np.asarray(band) for band in image]) for image in bands]
    resized = [resize(pixels, config) for pixels in each_image(images, config.channels)]
    if not resized:
        raise ValueError("`images` is empty.")
    return np.stack(resized, dtype="float32")


def _convert(model: ImageModel, kind: str, draft: Path, int8: bool, pixels: np.ndarray) -> float:
    """Only TensorFlow reaches all three formats, and a process has one backend."""
    if keras.config.backend() == "tensorflow" and replicas.strategy() is None:
        return converters.convert(model, kind, draft, int8, pixels)
    model.save(draft.parent / "source.keras")
    np.save(draft.parent / "pixels.npy", pixels)
    code = "import sys; from keras_vit.export import converters; converters.main(*sys.argv[1:])"
    done = subprocess.run(
        [sys.executable, "-c", code, kind, str(draft), str(int8)],
        env=os.environ | {"KERAS_BACKEND": "tensorflow", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode:
        raise OSError(
            f"The conversion failed with status {done.returncode}. A stem with layers of your own "
            f"must be exported under KERAS_BACKEND=tensorflow.\n{done.stderr[-1500:]}"
        )
    return float((draft.parent / "error.txt").read_text())


def _describe(config: ModelConfig, kind: str, int8: bool) -> dict[str, Any]:
    height, width = config.image_size
    activation = task_of(config).activation(config)
    first_step = "stretch" if config.stretch_before_crop else "cover"
    return {
        "format": kind,
        "input": {
            "name": "images",
            "shape": [None, height, width, config.channels],
            "dtype": "float32",
            "range": [0, 255],
        },
        "resize": {
            "rule": "stretch" if config.crop_fraction is None else f"{first_step}_then_center_crop",
            "size": list(covered_size(config)),
            "interpolation": config.interpolation,
            "antialias": True,
        },
        "output": {
            "name": "logits" if config.num_classes else "features",
            "activation": activation if config.num_classes else None,
        },
        "class_names": config.class_names,
        "int8": int8,
        "merge_tokens": getattr(config, "merge_tokens", 0),
    }
