"""Reads and writes transformers' image processors: how a photo becomes a model's input."""

import re
from typing import Any, NamedTuple

from keras_vit.checkpoints.families import CLIP_STATISTICS, IMAGENET_STATISTICS
from keras_vit.checkpoints.formats.rules import unsupported
from keras_vit.checkpoints.tensors import Files, read_json
from keras_vit.config import ModelConfig, checks, covered_size, keeps_shape

FILE = "preprocessor_config.json"
_RESAMPLING = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}


def _statistics(ours: dict[str, Any]) -> dict[str, Any]:
    return {"image_mean": list(ours["mean"]), "image_std": list(ours["std"])}


# Each class's defaults, for the keys that its file lacks.
_VIT = {"size": 224, "resample": 2, "image_mean": 0.5, "image_std": 0.5, "default_to_square": True}
_CROPS = {"resample": 3, "do_center_crop": True, "crop_size": 224}
_CLIP = _VIT | _CROPS | _statistics(CLIP_STATISTICS) | {"default_to_square": False}
_CLASSES: dict[str, dict[str, Any]] = {
    "vit": _VIT,
    "beit": _VIT | {"resample": 3, "crop_size": 224},
    "convnext": _VIT | {"resample": 3, "size": 384, "default_to_square": False},
    "deit": _VIT | _CROPS | {"size": 256},
    "clip": _CLIP,
    "bit": _CLIP,
    "siglip": _VIT | {"resample": 3, "size": [224, 224], "default_to_square": False},
    "dinov3vit": _VIT | _statistics(IMAGENET_STATISTICS),
}


class Preprocessing(NamedTuple):
    """Our settings for those of a processor, and what is `undecided`, as `Foreign` has it."""

    settings: dict[str, Any]
    undecided: dict[str, str]


def read(files: Files, default_class: str, channels: int) -> Preprocessing | None:
    """Reads the checkpoint's processor, if it has one."""
    standalone = files.find(FILE)
    combined = files.find("processor_config.json", optional=standalone is not None)
    # transformers prefers the combined file too, and leaves the other stale when it writes that.
    saved = read_json(combined).get("image_processor") if combined else None
    if not saved and standalone:
        saved = read_json(standalone)
    return _translate(files.name, saved, default_class, channels) if saved else None


def unfollowed(source: str, what: str) -> dict[str, str]:
    """Returns what is `undecided` for a way of resizing that no settings of ours express."""
    return {
        "crop_fraction": f"The image processor of {source} {what}, which this package cannot do. "
        "To stretch each image to the model's size instead, pass `crop_fraction=None`, with "
        f"`image_size` if wanted, or give {FILE} a `size` with a height and a width."
    }


def _translate(
    source: str, saved: dict[str, Any], default_class: str, channels: int
) -> Preprocessing:
    saved = {key: value for key, value in saved.items() if value is not None}
    stated = str(saved.get("image_processor_type", saved.get("feature_extractor_type", "Auto")))
    name = re.sub("(imageprocessor|featureextractor).*", "", stated.lower())
    name = default_class if name == "auto" else name
    if name not in _CLASSES:  # Others have steps of their own, such as turning RGB into BGR.
        raise unsupported(
            source,
            f"its image processor is a {stated}. If a ViTImageProcessor does the same with "
            f"these settings, name that in {FILE}",
        )
    saved = _CLASSES[name] | saved
    if saved["resample"] not in _RESAMPLING:
        raise unsupported(
            source, f"its images are resized with Pillow's filter {saved['resample']}"
        )
    if name == "convnext":
        saved |= _convnext_resizing(saved)
    statistics, resizing = _normalization(source, saved, channels), _resizing(source, saved)
    return Preprocessing(
        {"interpolation": _RESAMPLING[saved["resample"]]} | statistics.settings | resizing.settings,
        statistics.undecided | resizing.undecided,
    )


def _convnext_resizing(saved: dict[str, Any]) -> dict[str, Any]:
    """Its class crops by `crop_pct` below 384 pixels, and from there on stretches."""
    side = _sides(saved["size"])[0]
    if side >= 384 or not saved.get("do_resize", True):
        return {"size": [side, side]}
    shorter = int(side / saved.get("crop_pct", 224 / 256))
    return {"size": {"shortest_edge": shorter}, "do_center_crop": True, "crop_size": side}


def _normalization(source: str, saved: dict[str, Any], channels: int) -> Preprocessing:
    scale = 255 * saved.get("rescale_factor", 1 / 255) if saved.get("do_rescale", True) else 255
    fields, undecided = {}, {}
    for key, neutral in (("mean", 0.0), ("std", 1.0)):
        value = saved[f"image_{key}"] if saved.get("do_normalize", True) else neutral
        values = [item / scale for item in (value if isinstance(value, list) else [value])]
        # The RGB default is often left in place for a model with other channels.
        fields[key] = values if len(set(values)) > 1 and len(values) == channels else values[:1]
        if len(set(values)) > 1 and len(values) != channels:
            undecided[key] = (
                f"The image processor of {source} has {len(values)} values of image_{key} for "
                f"{channels} channel(s). Pass the `mean` and `std` that it was trained with."
            )
    return Preprocessing(fields, undecided)


def _resizing(source: str, saved: dict[str, Any]) -> Preprocessing:
    crop = _sides(saved.get("crop_size", 224)) if saved.get("do_center_crop") else None
    stated = saved["size"] if saved.get("do_resize", True) else None
    is_square = saved["default_to_square"] or saved.get("use_square_size")
    if isinstance(stated, int) and not is_square:
        stated = {"shortest_edge": stated}
    keys = {key for key in stated if stated[key]} if isinstance(stated, dict) else set()
    size = _sides(stated) if stated else crop
    stretches = "shortest_edge" not in keys
    padded = _sides(saved["pad_size"]) if saved.get("do_pad") and saved.get("pad_size") else None
    problems = {
        "limits the longer side": keys - {"height", "width", "shortest_edge"},
        "crops without resizing": crop and not stated,
        "leaves the images' shapes as they are": not stretches and not crop,
        "pads below and to the right": padded not in (None, crop or size),
    }
    fields: dict[str, Any] = {"image_size": padded or crop or size} if padded or size else {}
    for problem, applies in problems.items():
        if applies:
            return Preprocessing(fields, unfollowed(source, problem))
    if crop and size and (not stretches or crop != size):  # A crop beyond the image pads it.
        fields["crop_fraction"] = [wanted / side for wanted, side in zip(crop, size, strict=True)]
        fields["stretch_before_crop"] = stretches
    return Preprocessing(fields, {})


def _sides(size: Any) -> tuple[int, int]:
    if isinstance(size, dict):
        get = size.get
        height, width = get("height") or get("max_height"), get("width") or get("max_width")
        size = get("shortest_edge") or get("longest_edge") or (height, width)
    return checks.pair("size", size)


def write(config: ModelConfig) -> dict[str, Any]:
    """Returns the settings of a processor that does what `classify` does."""
    height, width = covered_size(config)
    rows, columns = config.image_size
    name = "ViT" if config.crop_fraction is None else "DeiT"
    size = {"height": height, "width": width}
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
