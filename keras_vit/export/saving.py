"""`export.save`: converts a model, checks the result, and only then puts it in place."""

import dataclasses
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_vit import checkpoints, outputs
from keras_vit.backend import replicas
from keras_vit.config import ViTConfig, checks, task_of, warn
from keras_vit.export import (
    comparing,
    converters,
    description,
    hub_folder,
    integers,
    libraries,
    onnx_graph,
    runtimes,
)
from keras_vit.export.exported import ExportedModel
from keras_vit.models import ImageModel

_ENDINGS = {".onnx": "onnx", ".tflite": "litert", "": "saved_model"}
FORMATS = (*_ENDINGS.values(), *hub_folder.FORMATS)
_PACKAGES = {"onnx": ("tf2onnx", "onnxruntime"), "litert": ("ai_edge_litert",), "saved_model": ()}
_CALIBRATION_IMAGES = 64


@dataclasses.dataclass(frozen=True)
class Exported:
    """What `save` wrote, and how it compared with the Keras model.

    Attributes:
        path: The exported model.
        description: The JSON file with its class names.
        format: "onnx", "litert", "saved_model", "transformers" or "timm".
        error: The distance between the two models' outputs, relative to their length, as a
            mean over the images that were tried.
        agreement: Of your `images`, the share that get the answer of the model that you passed.
            For masks it is the share of the pixels, and for numbers it is `None`.

    Example:
        >>> save(model, "pets.onnx").error  # doctest: +SKIP
        1.2e-06
    """

    path: Path
    description: Path
    format: str
    error: float
    agreement: float | None = None


def save(
    model: ImageModel | str | os.PathLike[str],
    path: str | os.PathLike[str],
    *,
    format: str | None = None,
    int8: bool = False,
    merge_tokens: int | Sequence[int] | str | None = None,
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
        merge_tokens: As in `ViTConfig`, in place of the model's own setting.
        images: Real images, as for `classify`, or a folder, a data set or a split. Up to 256
            check the export, and 64 of those calibrate an int8 ONNX file if NNCF is installed.

    Example:
        >>> save("vit_b16", "vit.onnx", int8=True, merge_tokens="gentle",
        ...      images="photos")  # doctest: +SKIP
    """
    path = Path(os.path.abspath(Path(path).expanduser()))
    kind = _format(path, format, checks.flag("int8", int8))
    for_hub = kind in hub_folder.FORMATS
    outputs.check([path] if for_hub else [path, description.beside(path)], "is no earlier export")
    with replicas.on_host():
        original = _for_export(model)
        changed = _with_merging(original, merge_tokens)
    if for_hub and (task := changed.config.task) not in checkpoints.WRITTEN_TASKS:
        raise ValueError(
            f"A folder for {kind} cannot hold this head for {task}. Export ONNX, LiteRT or a "
            "SavedModel, or just the encoder: `model.reconfigure(num_classes=0)`."
        )
    pixels = comparing.pixels_of(images, changed.config)
    if for_hub:
        metrics = hub_folder.metrics_of(model) if changed is original else {}
        with replicas.on_host(), outputs.writing(path) as draft:
            hub_folder.write(changed, kind, draft, metrics)
            found = comparing.outputs(ImageModel.from_preset(draft, dtype="float32"), pixels)
            error = comparing.error(found, comparing.outputs(changed, pixels), changed, "exact")
        return Exported(path, path / "config.json", kind, error)

    if kind != "saved_model" and 4 * changed.count_params() > 2e9:
        raise ValueError(
            "ONNX and LiteRT files hold 2 GB, and this model has more. Export a SavedModel."
        )
    with outputs.writing(description.beside(path)) as notes, outputs.writing(path) as whole:
        draft = notes.parent / f"model{path.suffix.lower()}"  # Converters go by the ending.
        described = _write(changed, kind, draft, int8, None if images is None else pixels)
        description.beside(draft).write_text(json.dumps(described, indent=2) + "\n")
        found = comparing.outputs(ExportedModel(draft), pixels)
        with replicas.on_host():
            expected, agreement = comparing.outputs(changed, pixels), None
            exactness = "int8" if int8 else "merged" if described["merge_tokens"] else "exact"
            error = comparing.error(found, expected, changed, exactness)
            if images is not None:
                expected = expected if changed is original else comparing.outputs(original, pixels)
                agreement = comparing.agreement(found, expected, changed.config)
        shutil.move(description.beside(draft), notes)
        shutil.move(draft, whole)
    if int8 and images is None:
        warn(
            "This int8 file was tried only on made-up images, which say little of its accuracy. "
            "Pass real ones as `images=` (--calibration)."
        )
    return Exported(path, description.beside(path), kind, error, agreement)


def _format(path: Path, wanted: str | None, int8: bool) -> str:
    """Names the format, having refused whatever would fail after a long conversion."""
    kind = wanted if wanted in hub_folder.FORMATS else _ENDINGS.get(path.suffix.lower())
    if wanted is not None and checks.choice("format", wanted, FORMATS) != kind:
        ending = next(ending for ending, name in _ENDINGS.items() if name == wanted)
        raise ValueError(f"For the format {wanted!r}, name it {path.with_suffix(ending).name}.")
    if kind is None:
        raise ValueError(
            f"{path.name} names no format. End it in .onnx or .tflite, or give it no ending for "
            "a SavedModel folder. `model.save` writes .keras files."
        )
    if int8 and kind not in ("onnx", "litert"):
        raise ValueError(f"{kind} has no fast int8 layers. For int8, export .onnx or .tflite.")
    for package in ("tensorflow", *_PACKAGES[kind]) if kind in _PACKAGES else ():
        libraries.require(package)
    return kind


def _for_export(model: Any) -> ImageModel:
    if isinstance(model, str | os.PathLike):
        model = ImageModel.from_preset(model)
    if not isinstance(model, ImageModel):
        raise TypeError(f"`model` must be a ViT, a BiT or a preset. Received {model!r}.")
    changes: dict[str, Any] = {"variable_size": False, "dtype": "float32"}
    if isinstance(model.config, ViTConfig):
        changes |= {"lora_rank": None, "rematerialize": False}
    return model.reconfigure(**changes)


def _with_merging(model: ImageModel, merge_tokens: Any) -> ImageModel:
    if merge_tokens is not None and isinstance(model.config, ViTConfig):
        return model.reconfigure(merge_tokens=merge_tokens)
    if merge_tokens:
        raise ValueError(f"A {type(model).__name__} has no tokens to merge.")
    return model


def _write(
    model: ImageModel, kind: str, draft: Path, int8: bool, pixels: np.ndarray | None
) -> dict[str, Any]:
    """Writes the file, and returns its description."""
    _convert(model, kind, draft, int8)
    if kind != "onnx":
        return description.describe(model, kind, int8, features=runtimes.POOLED)
    onnx, calibrates = libraries.load("onnx"), int8 and pixels is not None
    if calibrates and not libraries.has("nncf"):
        calibrates = False
        warn("With the `openvino` extra, these images would calibrate a faster int8 file.")
    with converters.quietly():
        if int8 and not calibrates:
            integers.as_they_come(draft, keeps_head=not task_of(model.config).classifies)
        graph = onnx.load(draft)
        if calibrates and pixels is not None:
            graph = integers.calibrated(graph, pixels[:: -(-len(pixels) // _CALIBRATION_IMAGES)])
    more = {"calibrated": calibrates, "features": onnx_graph.FEATURES}
    described = description.describe(model, kind, int8, **more)
    graph.metadata_props.add(key=description.KEY, value=json.dumps(described))
    onnx.save(graph, draft)
    return described


def _convert(model: ImageModel, kind: str, draft: Path, int8: bool) -> None:
    """Only TensorFlow reaches all three formats, and a process has one backend."""
    if keras.config.backend() == "tensorflow" and replicas.strategy() is None:
        converters.convert(model, kind, draft, int8)
        return
    model.save(draft.parent / "source.keras")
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
