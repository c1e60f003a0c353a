"""Which pixels a `keras.applications` network expects. Most leave their scaling to the caller."""

import re
from typing import Any

import keras

_RAW = {"mean": [0.0], "std": [1 / 255]}
_SYMMETRIC = {"mean": [0.5], "std": [0.5]}  # From -1 to 1.
_CAFFE = {"mean": [123.68 / 255, 116.779 / 255, 103.939 / 255], "std": [1 / 255], "bgr": True}
_IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}

# Each family by the names of its first layers, which survive cutting and renaming the network.
_FAMILIES = (
    (r"block1_conv1 block1_conv2 ", _CAFFE),  # VGG
    (r"conv1_pad conv1_conv conv1_bn ", _CAFFE),  # ResNet
    (r"conv1_pad conv1_conv pool1_pad ", _SYMMETRIC),  # ResNetV2
    (r"zero_padding2d\S* conv1_conv conv1_bn ", _IMAGENET),  # DenseNet
    (r"\S+_stem_conv\S* \S+_stem_layernorm", _IMAGENET),  # ConvNeXt without its preprocessing
    (r"block1_conv1 block1_conv1_bn ", _SYMMETRIC),  # Xception
    (r"[Cc]onv1 (conv1_bn conv1_relu conv_dw_1|bn_Conv1) ", _SYMMETRIC),  # MobileNet and V2
    (r"stem_conv1 stem_bn1 ", _SYMMETRIC),  # NASNet
)


def keeps_range(step: Any) -> bool:
    """Whether a layer, such as one of augmentation, returns pixels on the scale that it gets."""
    keeping = ("InputLayer", "Identity", "Rand", "Resizing", "CenterCrop", "Cropping2D")
    return type(step).__name__.startswith(keeping)


def _steps(model: Any) -> list[Any]:
    """Lists the layers and operations that change the pixels' scale, through nested models."""
    parts = (
        model.layers if isinstance(model, keras.Sequential) else getattr(model, "operations", [])
    )
    if not parts:
        return [] if keeps_range(model) else [model]
    return [step for part in parts for step in _steps(part)]


def _model_names(model: Any) -> list[str]:
    inner = [layer for layer in model.layers if isinstance(layer, keras.Model)]
    return [model.name, *(name for layer in inner for name in _model_names(layer))]


def _family_pixels(steps: list[Any]) -> dict[str, Any] | None:
    names = "".join(f"{step.name} " for step in steps[:4])
    return next((pixels for pattern, pixels in _FAMILIES if re.match(pattern, names)), None)


def _scales_pixels(steps: list[Any]) -> bool:
    scaling = keras.layers.Rescaling | keras.layers.Normalization
    return bool(steps) and isinstance(steps[0], scaling)


def _expected_pixels(stem: keras.Model) -> dict[str, Any]:
    steps = _steps(stem)
    if _scales_pixels(steps):
        return _RAW
    if pixels := _family_pixels(steps):
        return pixels
    if steps and steps[0].name == "stem_conv":  # EfficientNetV2 without its preprocessing.
        is_b = any(name.startswith("efficientnetv2-b") for name in _model_names(stem))
        return _IMAGENET if is_b else _SYMMETRIC
    starts_with_op = steps and (
        isinstance(steps[0], keras.layers.Lambda) or not isinstance(steps[0], keras.Layer)
    )
    has_pretrained_part = any(
        _family_pixels(steps[start:]) not in (None, _SYMMETRIC) for start in range(1, 8)
    )
    if starts_with_op or has_pretrained_part:
        raise ValueError(
            f"The stem starts with {steps[0].name!r}, so it is unclear which pixels it expects. If "
            "it preprocesses them itself, pass `mean=0, std=1 / 255`, which leaves them from 0 to "
            "255. Otherwise pass its `mean` and `std`, or the bare `keras.applications` network."
        )
    return _SYMMETRIC


def with_stem_defaults(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns a ViT's settings with defaults for `mean`, `std` and `bgr` that suit a Keras stem."""
    stem = settings.get("stem")
    if not isinstance(stem, keras.Model) or {"mean", "std"} <= settings.keys():
        return settings
    is_stated = "mean" in settings or "std" in settings
    if is_stated:
        pixels = dict(_RAW if _scales_pixels(_steps(stem)) else _SYMMETRIC)
    else:
        pixels = dict(_expected_pixels(stem))
    stem_channels = getattr(stem, "input_shape", [None])[-1]
    if stem_channels not in (3, None) and len(pixels["mean"]) == 3:
        pixels = dict(_SYMMETRIC)  # Such a network cannot have ImageNet's weights.
    if stem_channels == 3 and settings.get("channels") == 1 and len(pixels["mean"]) == 1:
        pixels["mean"] = pixels["mean"] * 3  # Three means repeat a grey image.
    return pixels | settings


def check_takes_pixels(model: Any) -> None:
    """Refuses a bare `keras.applications` network that cannot read pixels from 0 to 255."""
    if not isinstance(model, keras.Model) or hasattr(model, "config"):
        return
    steps = _steps(model)
    # Inception's first layers have no names of their own.
    is_inception = any("inception" in name for name in _model_names(model))
    starts_with_convolution = bool(steps) and type(steps[0]) is keras.layers.Conv2D
    if _family_pixels(steps) or (is_inception and starts_with_convolution):
        raise ValueError(
            f"{model.name} expects what its family's `preprocess_input` returns, but would get "
            "pixels from 0 to 255. Put that function into the model: `images = keras.Input(shape)`"
            ", then `keras.Model(images, model(preprocess_input(images)))`. If it was trained on "
            "raw pixels, put `keras.layers.Rescaling(1.0)` there instead."
        )
