"""The families of checkpoints: how each differs from the paper's ViT, and how it is fine-tuned."""

from typing import Any

IMAGENET_STATISTICS = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
CLIP_STATISTICS = {
    "mean": (0.48145466, 0.4578275, 0.40821073),
    "std": (0.26862954, 0.26130258, 0.27577711),
}

# What every member has, whichever library saved it.
TRAITS: dict[str, dict[str, Any]] = {
    "clip": {"pre_norm": True, "patch_bias": False, "norm_epsilon": 1e-5},
    "dinov3": {"positions": "rope", "key_bias": False, "norm_epsilon": 1e-5},
    "mae": {"positions": "fixed"},
    "siglip": {"pooling": "attention"},
}

# How the published checkpoints resize an image, where that is not a bilinear stretch.
RESIZING: dict[str, dict[str, Any]] = {
    "bit": {"image_size": 448, "crop_fraction": 1.0},
    "clip": {"interpolation": "bicubic", "crop_fraction": 1.0},
    "deit": {"interpolation": "bicubic", "crop_fraction": 224 / 256, "stretch_before_crop": True},
    "dinov2": {"interpolation": "bicubic", "crop_fraction": 224 / 256},
    "siglip": {"interpolation": "bicubic"},
}

# The families whose checkpoints hold more than the encoder.
WITH_TEXT = ("clip", "siglip")
WITH_DECODER = ("mae",)

# Measured by benchmarks/defaults.py. The head's learning rate is `head_rate` × `learning_rate`.
USUAL_RATES: dict[str, Any] = {"learning_rate": 3e-4, "head_rate": 5.0, "layer_decay": 0.9}
_LOW_RATES = {"learning_rate": 5e-5, "head_rate": 40.0, "layer_decay": 0.8}
RATES = {
    "dinov2": _LOW_RATES,
    "siglip": _LOW_RATES,
    "mae": _LOW_RATES | {"learning_rate": 3e-4},
    # Not measured: these take the rates of the most similar families.
    "dinov3": _LOW_RATES,
    "clip": _LOW_RATES,
}
