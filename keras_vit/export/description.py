"""What an export says of itself: its input, its resizing rule, its output and its classes."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from keras_vit.config import ModelConfig, covered_size, create, task_of, versions
from keras_vit.export import libraries
from keras_vit.models import ImageModel, source_size

KEY = "keras_vit"  # In an ONNX file's metadata.


def output_name(config: ModelConfig) -> str:
    """Returns the name of an export's first output."""
    return task_of(config).output_name if config.num_classes else "features"


def describe(model: ImageModel, kind: str, int8: bool, **more: Any) -> dict[str, Any]:
    """Returns the description as JSON values."""
    config = model.config
    height, width = config.image_size
    first_step = "stretch" if config.stretch_before_crop else "cover"
    described: dict[str, Any] = {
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
            "name": output_name(config),
            "activation": task_of(config).activation(config) if config.num_classes else None,
        },
        "class_names": config.class_names,
        "task": config.task,
        "int8": int8,
        "merge_tokens": getattr(config, "merge_tokens", 0),
    }
    if task_of(config).has_masks:
        described["output"]["shape"] = list(model.output_shape)
        more["source_size"] = list(source_size(model))
    return versions.stamped(described | more)


def beside(path: Path) -> Path:
    """Returns the place of an export's JSON file."""
    return path.with_name(f"{path.name}.json")


def read(path: Path) -> dict[str, Any]:
    """Returns the description beside an export, or else the one inside an ONNX file."""
    text = beside(path).read_text() if beside(path).is_file() else None
    if text is None and path.suffix.lower() == ".onnx":
        libraries.require("onnx")
        entries = libraries.load("onnx").load(path).metadata_props
        text = next((entry.value for entry in entries if entry.key == KEY), None)
    try:
        described = json.loads(text or "{}")
    except ValueError as error:
        raise ValueError(f"{beside(path)} is not valid JSON: {error}.") from None
    if not isinstance(described, dict) or not {"format", "input", "resize"} <= described.keys():
        raise ValueError(
            f"{path} has no description, so its resizing rule and its classes are unknown. Keep "
            f"the file {beside(path).name}, which `export.save` wrote, beside it."
        )
    return versions.current(described, f"The export {path}")


def as_config(described: dict[str, Any], num_classes: int) -> ModelConfig:
    """Returns the record by which images are prepared for an export, and its outputs are read."""
    (_, *size, channels), resize = described["input"]["shape"], described["resize"]
    # Release 0.1.0 told the task only by the activation.
    judges_each = described["output"]["activation"] == "sigmoid" and num_classes > 1
    fields = {
        "image_size": size,
        "channels": channels,
        "num_classes": num_classes,
        "class_names": described["class_names"],
        "task": described.get("task", "multi_label" if judges_each else "classification"),
        "interpolation": resize["interpolation"],
    }
    if resize["rule"] != "stretch":
        fields["crop_fraction"] = np.divide(size, resize["size"]).tolist()
        fields["stretch_before_crop"] = resize["rule"].startswith("stretch")
    return create(ModelConfig, fields)
