"""An export's metadata: its input, its resizing rule, its output and its classes."""

import base64
import hashlib
import json
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from keras_vit import migrations, outputs
from keras_vit.config import ModelConfig, covered_size, create, versions
from keras_vit.export import custom_models, libraries, output_kinds
from keras_vit.layers import MergingBlock
from keras_vit.models import source_size, uses_tiles
from keras_vit.tasks import task_of

KEY = "keras_vit"  # In an ONNX file's metadata.
STATISTICS = "anomaly_statistics"
_MEMBER = "keras_vit.json"  # In the zip archive that ends a LiteRT file.


def describe(
    model: Any, kind: str, int8: bool, meaning: output_kinds.OutputKind | None = None, **extra: Any
) -> dict[str, Any]:
    """Returns the description as JSON values. A user's own model needs its `OutputKind`."""
    meaning = meaning or output_kinds.of_ours(model)
    config, task = meaning.config, task_of(meaning.config)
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
        "pixel_range": config.pixel_range,
        "float_range": config.float_range,
        "output": {
            "name": meaning.name,
            "activation": task.activation(config) if meaning.name == "logits" else None,
        },
        "class_names": config.class_names,
        "task": None if meaning.name == output_kinds.UNKNOWN else config.task,
        "int8": int8,
        "merge_tokens": _merging(model),
    }
    if meaning.tensors != meaning.name:
        described["output"]["tensors"] = meaning.tensors
    if task.gives_masks:
        described["output"]["shape"] = [None, height, width, config.num_classes]
    if task.method in ("segment", "detect"):
        extra["source_size"] = list(source_size(meaning.owner))
    if task.method == "detect":
        described["output"]["columns"] = ["x1", "y1", "x2", "y2", "a logit for each class"]
        extra["uses_tiles"] = uses_tiles(meaning.owner)
    if output_kinds.has_untrained_head(meaning):
        extra["untrained"] = True
    return versions.stamped(described | extra)


def _merging(model: Any) -> Any:
    """Returns our model's setting, or for any other whether it merges tokens at all."""
    setting = getattr(getattr(model, "config", None), "merge_tokens", 0)
    return setting or int(any(isinstance(x, MergingBlock) for x in custom_models.layers_of(model)))


def beside(path: Path) -> Path:
    """Returns the place of an export's JSON file."""
    return path.with_name(f"{path.name}.json")


def embed(path: Path, described: dict[str, Any], statistics: Any = None) -> None:
    """Stores the description inside the export, so that it survives copying the file alone.

    A model's anomaly `statistics` go there too, and are too large for the file beside it.
    """
    if statistics:
        described = described | {STATISTICS: base64.b64encode(statistics.to_bytes()).decode()}
    text = json.dumps(described)
    if described["format"] == "onnx":
        onnx = libraries.load("onnx")
        model = onnx.load(path)
        model.metadata_props.add(key=KEY, value=text)
        onnx.save(model, path)
    elif described["format"] == "litert":  # LiteRT's own tools append label files in this way.
        with zipfile.ZipFile(path, "a") as archive:
            archive.writestr(zipfile.ZipInfo(_MEMBER), text)
    else:
        file = _in_saved_model(path)
        file.parent.mkdir(exist_ok=True)
        file.write_text(text)


def _embedded(path: Path) -> str | None:
    if path.is_dir():
        file = _in_saved_model(path)
        return file.read_text() if file.is_file() else None
    if path.suffix.lower() == ".onnx":
        libraries.require("onnx")
        entries = libraries.load("onnx").load(path).metadata_props
        return next((entry.value for entry in entries if entry.key == KEY), None)
    if not zipfile.is_zipfile(path):
        return None
    with zipfile.ZipFile(path) as archive:
        return archive.read(_MEMBER).decode() if _MEMBER in archive.namelist() else None


def _in_saved_model(folder: Path) -> Path:
    """Returns the description's path, which is named after the model's digest.

    Copying another model over the folder leaves this file behind, and it must then not match.
    """
    parts = ("saved_model.pb", "variables/variables.index")  # The index has each weight's checksum.
    digest = hashlib.sha256(b"".join((folder / part).read_bytes() for part in parts))
    return folder / "assets.extra" / f"keras_vit_{digest.hexdigest()[:16]}.json"


def read(path: Path) -> dict[str, Any]:
    """Returns an export's own description. Only those of format 1 rely on the file beside them."""
    text = _embedded(path)
    described = _read_beside(path) if text is None else json.loads(text)
    return versions.current(migrations.with_pixel_range(described), f"The export {path}")


def _read_beside(path: Path) -> dict[str, Any]:
    file = beside(path)
    try:
        described = json.loads(file.read_text()) if file.is_file() else {}
    except ValueError as error:
        raise ValueError(f"{file} is not valid JSON: {error}.") from None
    if not isinstance(described, dict) or not {"format", "input", "resize"} <= described.keys():
        raise ValueError(
            f"{path} has no description, so its resizing rule and its classes are unknown. Keep "
            f"the file {file.name}, which `export.save` wrote, beside it."
        )
    # Since format 2, which added "pixel_range", an export embeds its description. This has none.
    if "pixel_range" in described or (_is_replaced(path) and outputs.is_ours(file)):
        raise ValueError(
            f"{path} is not the export that {file.name} describes: it has been changed or replaced "
            "since. Export the model again."
        )
    return described


def _is_replaced(path: Path) -> bool:
    """Whether the model differs from the one that was written here. Added files do not count."""
    parts = {"saved_model.pb", "fingerprint.pb", "variables", "assets"}
    if path.is_dir() and not parts.issuperset(entry.name for entry in path.iterdir()):
        return False
    return outputs.is_recorded(path) and not outputs.is_ours(path)


def as_config(described: dict[str, Any], num_classes: int) -> ModelConfig:
    """Returns the config for preprocessing an export's images and decoding its outputs."""
    _, *size, channels = described["input"]["shape"]
    resize = described["resize"]
    fields = {
        "image_size": size,
        "channels": channels,
        "num_classes": num_classes,
        "class_names": described["class_names"],
        "task": migrations.export_task(described, num_classes),
        "pixel_range": described["pixel_range"],
        "float_range": described.get("float_range"),
        "interpolation": resize["interpolation"],
    }
    if resize["rule"] != "stretch":
        fields["crop_fraction"] = np.divide(size, resize["size"]).tolist()
        fields["stretch_before_crop"] = resize["rule"].startswith("stretch")
    return create(ModelConfig, fields)
