"""`export.save`: converts a model, checks the result, and only then puts it in place."""

import contextlib
import dataclasses
import json
import math
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_vit import checkpoints, outputs
from keras_vit.backend import replicas
from keras_vit.config import ModelConfig, ViTConfig, checks, config_of, inner_model, warn
from keras_vit.export import (
    converters,
    custom_models,
    description,
    hub,
    libraries,
    onnx_graph,
    output_kinds,
    quantize,
    runtimes,
    second_process,
    verification,
)
from keras_vit.export.load import ExportedModel
from keras_vit.export.output_kinds import OutputKind
from keras_vit.models import ImageModel, anomaly_statistics, weights

_SUFFIXES = {".onnx": "onnx", ".tflite": "litert", "": "saved_model"}
FORMATS = (*_SUFFIXES.values(), *hub.FORMATS)
_PACKAGES = {"onnx": ("tf2onnx", "onnxruntime"), "litert": ("ai_edge_litert",), "saved_model": ()}
_CALIBRATION_IMAGES = 64
_MIN_CALIBRATION_IMAGES = 16  # With fewer, the ranges would clip other images' activations.


@dataclasses.dataclass(frozen=True)
class Exported:
    """What `save` wrote, and how it compared with the Keras model.

    Attributes:
        path: The exported model.
        description: The JSON file with its class names.
        format: "onnx", "litert", "saved_model", "transformers" or "timm".
        error: The distance between the two models' outputs, relative to their length, as a
            mean over the images that were tried.
        agreement: Of your `images`, the share that get the same prediction as from your model.
            It counts a mask's pixels, and a detector's boxes. Without classes it is `None`.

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
    model: keras.Model | str | os.PathLike[str],
    path: str | os.PathLike[str],
    *,
    format: str | None = None,
    int8: bool = False,
    merge_tokens: int | Sequence[int] | str | None = None,
    images: Any = None,
    class_names: Sequence[str] | None = None,
) -> Exported:
    """Exports a model from any backend. LoRA adapters are merged into its weights.

    A deployment format takes float32 `images` of shape `(batch, height, width, channels)` from 0
    to 255, in batches of any size. Each export is run and compared with the Keras model before
    it is put in place.

    Args:
        model: A `ViT` or a `BiT`; anything that `from_preset` takes; or a Keras model of your own
            that takes pixels from 0 to 255, or its `.keras` file.
        path: "NAME.onnx", "NAME.tflite" for LiteRT, or a name without an ending for a
            SavedModel folder. An earlier export there is replaced.
        format: "transformers" or "timm" writes a folder for that library instead, with a model
            card. "onnx", "litert" and "saved_model" follow from the name.
        int8: Whether dense layers compute in 8-bit integers. For ONNX and LiteRT.
        merge_tokens: As in `ViTConfig`, in place of the model's own setting.
        images: Real images, as for `classify`, or a folder, a data set or a split. Up to 256
            are used. With NNCF, up to half of them calibrate an int8 ONNX file. The rest check it.
        class_names: The name of each output, for a model of your own.

    Example:
        >>> save("vit_b16", "vit.onnx", int8=True, merge_tokens="gentle",
        ...      images="photos")  # doctest: +SKIP
    """
    path = Path(os.path.abspath(Path(path).expanduser()))
    kind = _format(path, format, checks.flag("int8", int8))
    for_hub = kind in hub.FORMATS
    outputs.check([path] if for_hub else [path, description.beside(path)], "is no earlier export")
    with contextlib.ExitStack() as scope:
        scope.enter_context(replicas.on_host())
        opened = _open_model(model)
        if isinstance(opened, ImageModel):
            source = _ours(opened, merge_tokens, class_names)
        elif for_hub:
            raise ValueError(
                f"A folder for {kind} holds only that library's own architectures, and "
                f"{opened.name} is a model of your own. Export it as ONNX, LiteRT or a SavedModel, "
                f"or export the ViT inside it for {kind}."
            )
        else:
            scope.enter_context(custom_models.in_float32(opened))
            source = _custom_source(opened, merge_tokens, class_names)
        shapes = (x.shape[1:] for x in source.model.outputs)
        output_size = sum(math.prod(side or 1 for side in shape) for shape in shapes)
        pixels = verification.sample_pixels(images, source.meaning.config, output_size)
        if for_hub:
            metrics = hub.metrics_of(model) if source.model is source.original else {}
            return _for_hub(source, kind, path, pixels, metrics)
        exported = _for_deployment(source, kind, path, int8, pixels, are_real=images is not None)
    if int8 and images is None:
        warn(
            f"This int8 file is {exported.error:.1%} away from the model, but was tried only on "
            "made-up images. Real ones, as `images=` (--calibration), also measure how often it "
            "gives the model's prediction."
        )
    return exported


@dataclasses.dataclass(frozen=True)
class _Source:
    """The `model` to convert, and what its outputs mean.

    `original` is the model before `merge_tokens` was applied, and agreement is measured against it.
    """

    model: keras.Model
    original: keras.Model
    meaning: OutputKind


def _for_hub(
    source: _Source, kind: str, path: Path, pixels: np.ndarray, metrics: dict[str, Any]
) -> Exported:
    if (task := source.meaning.config.task) not in checkpoints.WRITTEN_TASKS:
        raise ValueError(
            f"A folder for {kind} cannot hold this head for {task}. Export ONNX, LiteRT or a "
            "SavedModel, or just the encoder: `model.reconfigure(num_classes=0)`."
        )
    with outputs.writing(path) as draft:
        hub.write(source.model, kind, draft, metrics)
        read_back = ImageModel.from_preset(draft, dtype="float32")
        hub.check_resizing(source.meaning.config, read_back.config, kind)
        actual = verification.outputs(read_back, pixels)
        expected = verification.outputs(source.model, pixels)
        error = verification.error(actual, expected, source.meaning, "exact")
    if notice := hub.licence_notice(source.meaning.config):
        warn(notice)
    return Exported(path, path / "config.json", kind, error)


def _for_deployment(
    source: _Source, kind: str, path: Path, int8: bool, pixels: np.ndarray, are_real: bool
) -> Exported:
    model = source.model
    if kind != "saved_model" and 4 * model.count_params() > 2e9:
        raise ValueError(
            "ONNX and LiteRT files hold 2 GB, and this model has more. Export a SavedModel."
        )
    if int8 and source.meaning.config.task == "anomaly":
        raise ValueError("int8 would shift the scores against the threshold. Export it without.")
    calibration = None
    extra: dict[str, Any] = {}
    if kind == "onnx":
        if int8 and are_real:
            calibration, pixels = _split_for_calibration(pixels)
        extra["calibrated"] = calibration is not None
    if isinstance(model, ImageModel):
        extra["features"] = onnx_graph.FEATURES if kind == "onnx" else runtimes.POOLED
    statistics = None if int8 else anomaly_statistics.of(model)
    if statistics and statistics.means is None:
        extra["anomaly_threshold"] = model.anomaly_threshold()
    described = description.describe(model, kind, int8, source.meaning, **extra)

    with (
        outputs.writing(description.beside(path)) as json_draft,
        outputs.writing(path) as model_draft,
    ):
        draft = json_draft.parent / f"model{path.suffix.lower()}"  # Converters need the suffix.
        _convert(source, kind, draft, int8)
        if kind == "onnx" and int8:
            _quantize(draft, source.meaning, calibration)
        description.embed(draft, described, statistics)
        actual = verification.outputs(ExportedModel(draft), pixels)
        expected = verification.outputs(model, pixels)
        tolerance = "merged" if described["merge_tokens"] else "exact"
        if int8:
            checks_agreement = are_real and len(pixels) >= verification.ENOUGH_IMAGES
            has_classes = source.meaning.name in ("logits", "probabilities")
            tolerance = "int8 that agrees" if checks_agreement and has_classes else "int8"
        error = verification.error(actual, expected, source.meaning, tolerance)
        agreement = None
        if are_real:
            if source.original is not model:
                expected = verification.outputs(source.original, pixels)
            agreement = verification.agreement(actual, expected, source.meaning)
        json_draft.write_text(json.dumps(described, indent=2) + "\n")
        shutil.move(draft, model_draft)
    return Exported(path, description.beside(path), kind, error, agreement)


def _format(path: Path, wanted: str | None, int8: bool) -> str:
    """Returns the format. It checks the options and the packages first, as converting is slow."""
    kind = wanted if wanted in hub.FORMATS else _SUFFIXES.get(path.suffix.lower())
    if wanted is not None and checks.choice("format", wanted, FORMATS) != kind:
        suffix = next(suffix for suffix, name in _SUFFIXES.items() if name == wanted)
        raise ValueError(f"For the format {wanted!r}, name it {path.with_suffix(suffix).name}.")
    if kind is None:
        raise ValueError(
            f"{path.name} names no format. End it in .onnx or .tflite, or give it no ending for "
            "a SavedModel folder. `model.save` writes .keras files."
        )
    if int8 and kind not in ("onnx", "litert"):
        raise ValueError(f"{kind} has no fast int8 layers. For int8, export .onnx or .tflite.")
    if kind in _PACKAGES:
        for package in ("tensorflow", *_PACKAGES[kind]):
            libraries.require(package)
    return kind


def _open_model(model: Any) -> keras.Model:
    if isinstance(model, str | os.PathLike):
        file = checkpoints.keras_file(model)
        return weights.load_keras_file(file) if file else ImageModel.from_preset(model)
    if not isinstance(model, keras.Model):
        raise TypeError(f"`model` must be a Keras model or a preset. Received {model!r}.")
    return model


def _ours(model: ImageModel, merge_tokens: Any, class_names: Any) -> _Source:
    if class_names is not None and list(class_names) != model.class_names:
        raise ValueError(
            "`class_names` is for a model of your own. To name this one's classes, use "
            "`model.reconfigure(rename_classes=...)`."
        )
    changes: dict[str, Any] = {"variable_size": False, "dtype": "float32"}
    if isinstance(model.config, ViTConfig):
        changes |= {"lora_rank": None, "rematerialize": False}
    original = converted = model.reconfigure(**changes)
    if merge_tokens is not None and isinstance(model.config, ViTConfig):
        converted = original.reconfigure(merge_tokens=merge_tokens)
    elif merge_tokens:
        raise ValueError(f"A {type(model).__name__} has no tokens to merge.")
    return _Source(converted, original, output_kinds.of_ours(converted))


def _custom_source(model: keras.Model, merge_tokens: Any, class_names: Any) -> _Source:
    if merge_tokens is not None:
        raise ValueError(
            "`merge_tokens` cannot change a model of your own. Build it around "
            "`vit.reconfigure(merge_tokens=...)`."
        )
    traced = custom_models.functional(model)
    # Match `data.prepare`, which follows the ViT inside the model if there is one.
    inputs = verification.input_settings(config_of(traced if inner_model(model) is None else model))
    _, height, width, channels = traced.input_shape
    inputs |= {"image_size": (height, width), "channels": channels}
    config = ModelConfig(**inputs, num_classes=0)
    sample_outputs = verification.outputs(traced, verification.sample_pixels(None, config))
    loss = model.loss if model.compiled else None
    meaning = output_kinds.of_users(traced, config, loss, sample_outputs, class_names)
    return _Source(traced, traced, meaning)


def _split_for_calibration(pixels: np.ndarray) -> tuple[np.ndarray | None, np.ndarray]:
    """Returns the images that calibrate a file, if any can, and others that then check it."""
    if len(pixels) < _MIN_CALIBRATION_IMAGES:
        return None, pixels
    if not libraries.has("nncf"):
        warn("With the `openvino` extra, these images would calibrate a faster int8 file.")
        return None, pixels
    step = max(2, math.ceil(len(pixels) / _CALIBRATION_IMAGES))
    calibrates = np.arange(len(pixels)) % step == 0
    return pixels[calibrates], pixels[~calibrates]


def _quantize(draft: Path, meaning: OutputKind, calibration: np.ndarray | None) -> None:
    onnx = libraries.load("onnx")
    has_head = meaning.name != "features"
    with converters.quietly():
        if calibration is None:  # Any image has the same outlier channels, so synthetic ones do.
            pixels = verification.sample_pixels(None, meaning.config)
            onnx.save(quantize.smoothed(draft, pixels), draft)
            classifies = meaning.name == "logits" and meaning.config.is_classifier
            quantize.dynamically(draft, keeps_head=has_head and not classifies)
        else:
            smoothed = quantize.smoothed(draft, calibration)
            onnx.save(quantize.calibrated(smoothed, calibration, has_head), draft)


def _convert(source: _Source, kind: str, draft: Path, int8: bool) -> None:
    model = source.model
    if not isinstance(model, ImageModel):
        names = keras.tree.flatten(source.meaning.tensors)
        model = keras.Model(model.input, dict(zip(names, model.outputs, strict=True)))
    if keras.config.backend() == "tensorflow" and replicas.strategy(source.model) is None:
        converters.convert(model, kind, draft, int8)
    else:
        second_process.convert(model, kind, draft, int8)
