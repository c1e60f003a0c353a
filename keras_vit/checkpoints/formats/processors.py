"""Reads and writes transformers' image processors: how a photo becomes a model's input."""

import re
from typing import Any

from keras_vit.checkpoints.families import CLIP_STATISTICS, IMAGENET_STATISTICS
from keras_vit.checkpoints.formats.rules import unsupported
from keras_vit.checkpoints.tensors import Files, read_json
from keras_vit.config import ModelConfig, checks, covered_size, keeps_shape, warn

FILE = "preprocessor_config.json"
_RESAMPLING = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}


def _statistics(ours: dict[str, Any]) -> dict[str, Any]:
    return {"image_mean": list(ours["mean"]), "image_std": list(ours["std"])}


# What each class supplies where its file is silent.
_VIT = {"size": 224, "resample": 2, "image_mean": 0.5, "image_std": 0.5, "default_to_square": True}
_CROPS = {"resample": 3, "do_center_crop": True, "crop_size": 224}
_CLIP = _VIT | _CROPS | _statistics(CLIP_STATISTICS) | {"default_to_square": False}
_CLASSES: dict[str, dict[str, Any]] = {
    "vit": _VIT,
    "deit": _VIT | _CROPS | {"size": 256},
    "clip": _CLIP,
    "bit": _CLIP,
    "siglip": _VIT | {"resample": 3, "size": [224, 224], "default_to_square": False},
    "dinov3vit": _VIT | _statistics(IMAGENET_STATISTICS),
}


def read(files: Files, usual_class: str, channels: int) -> dict[str, Any] | None:
    """Returns our settings for the checkpoint's processor, if it has one."""
    alone = files.find(FILE)
    try:
        with_tokeniser = files.find("processor_config.json")
    except OSError:  # Offline, a cache that was filled by 0.1.0 cannot say that there is none.
        if alone is None:
            raise
        with_tokeniser = None
    # transformers prefers the second file too, and leaves a stale first one when it writes that.
    saved = read_json(with_tokeniser).get("image_processor") if with_tokeniser else None
    if not saved and alone:
        saved = read_json(alone)
    return translate(files.name, saved, usual_class, channels) if saved else None


def translate(
    source: str, saved: dict[str, Any], usual_class: str, channels: int
) -> dict[str, Any]:
    """Returns our settings for those of a processor."""
    saved = {key: value for key, value in saved.items() if value is not None}
    name = str(saved.get("image_processor_type", saved.get("feature_extractor_type", usual_class)))
    name = re.sub("(imageprocessor|featureextractor).*", "", name.lower())
    saved = _CLASSES.get(name, _VIT) | saved
    if saved["resample"] not in _RESAMPLING:
        raise unsupported(
            source, f"its images are resized with Pillow's filter {saved['resample']}"
        )
    found = {"interpolation": _RESAMPLING[saved["resample"]]}
    return found | _normalization(saved, channels) | _resizing(source, saved)


def _normalization(saved: dict[str, Any], channels: int) -> dict[str, Any]:
    scale = 255 * saved.get("rescale_factor", 1 / 255) if saved.get("do_rescale", True) else 255
    found = {}
    for key, neutral in (("mean", 0.0), ("std", 1.0)):
        value = saved[f"image_{key}"] if saved.get("do_normalize", True) else neutral
        values = [item / scale for item in (value if isinstance(value, list) else [value])]
        # The RGB default is often left in place for a model with other channels.
        found[key] = values if len(set(values)) > 1 and len(values) == channels else values[:1]
    return found


def _resizing(source: str, saved: dict[str, Any]) -> dict[str, Any]:
    crop = _sides(saved.get("crop_size", 224)) if saved.get("do_center_crop") else None
    stated = saved["size"] if saved.get("do_resize", True) else None
    if isinstance(stated, int) and not saved["default_to_square"]:
        stated = stated if saved.get("use_square_size") else {"shortest_edge": stated}
    keys = {key for key in stated if stated[key]} if isinstance(stated, dict) else set()
    size, stretches = _sides(stated) if stated else crop, "shortest_edge" not in keys
    if size is None:
        return {}

    fractions = [wanted / side for wanted, side in zip(crop or size, size, strict=True)]
    faults = {
        "limits the longer side": keys - {"height", "width", "shortest_edge"},
        "crops without resizing": not stated,
        "leaves the images' shapes as they are": not stretches and not crop,
        "pads": max(fractions) > 1 or saved.get("pad_size"),
        "has a crop_pct": "crop_pct" in saved,
    }
    found: dict[str, Any] = {"image_size": crop or size}
    if not stated or not stretches or min(fractions) < 1:
        found["crop_fraction"] = [min(1.0, fraction) for fraction in fractions]
        found["stretch_before_crop"] = bool(stated) and stretches
    if fault := next((what for what, applies in faults.items() if applies), None):
        warn(
            f"The image processor of {source} {fault}, which this package does not do. Its images "
            f"are resized by {found}. To do otherwise, pass arrays of that size."
        )
    return found


def _sides(size: Any) -> tuple[int, int]:
    if isinstance(size, dict):
        get = size.get
        height, width = get("height") or get("max_height"), get("width") or get("max_width")
        size = get("shortest_edge") or get("longest_edge") or (height, width)
    return checks.pair("size", size)


def write(config: ModelConfig) -> dict[str, Any]:
    """Returns the settings of a processor that does what `classify` does."""
    (height, width), (rows, columns) = covered_size(config), config.image_size
    name, size = (
        "ViT" if config.crop_fraction is None else "DeiT",
        {"height": height, "width": width},
    )
    if keeps_shape(config):
        if height != width:
            raise ValueError(
                f"transformers cannot express `crop_fraction={config.crop_fraction}` at "
                f"{rows}x{columns}: its processors keep an image's shape only by its shorter side. "
                "Stretch the images, with `model.reconfigure(crop_fraction=None)`."
            )
        name, size = "Bit", {"shortest_edge": height}
    channels = config.channels
    return {
        "image_processor_type": f"{name}ImageProcessor",
        "do_convert_rgb": channels == 3,
        "do_resize": True,
        "size": size,
        "resample": next(k for k, v in _RESAMPLING.items() if v == config.interpolation),
        "do_center_crop": config.crop_fraction is not None,
        "crop_size": {"height": rows, "width": columns},
        "do_rescale": True,
        "rescale_factor": 1 / 255,
        "do_normalize": True,
        "image_mean": list(config.mean * channels)[:channels],
        "image_std": list(config.std * channels)[:channels],
    }
