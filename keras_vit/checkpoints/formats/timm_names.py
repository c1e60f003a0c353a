"""What the name of one of timm's architectures stands for, as the arguments of its class.

Only names that are listed are read: some that look alike differ in ways that no tensor shows.
"""

import re
from typing import Any

_SIZES = {  # The width, the depth, the heads and the MLP's ratio.
    "tiny": (192, 12, 3, 4),
    "wee": (256, 14, 4, 5),
    "little": (320, 14, 5, 5.6),
    "small": (384, 12, 6, 4),
    "small_plus": (384, 12, 6, 4),
    "medium": (512, 12, 8, 4),
    "mediumd": (512, 20, 8, 4),
    "betwixt": (640, 12, 10, 4),
    "base": (768, 12, 12, 4),
    "large": (1024, 24, 16, 4),
    "so400m": (1152, 27, 16, 3.7362),
    "huge": (1280, 32, 16, 4),
    "huge_plus": (1280, 32, 20, 4),
    "giant": (1408, 40, 16, 48 / 11),
    "giantopt": (1536, 40, 16, 4),
    "gigantic": (1664, 48, 16, 64 / 13),
}
_NAME = re.compile(
    rf"(vit|deit3?)_({'|'.join(_SIZES)})(_distilled)?_(?:patch(\d+)|(r\d*_s\d+(?:_p8)?))"
    r"(?:_reg(\d))?((?:_[a-z][a-z\d]*)*)(?:_(\d+))?"
)
_CLIP = {"family": "clip", "pre_norm": True, "norm_epsilon": 1e-5}
_SIGLIP = {"family": "siglip", "class_token": False, "global_pool": "map"}
_DINOV3 = {"family": "dinov3", "norm_epsilon": 1e-5, "init_values": 1e-5, "reg_tokens": 4}
_DINOV3 |= {"global_pool": "avg", "fc_norm": False, "qkv_bias": False}
_SERIES: dict[str, dict[str, Any]] = {
    "vit": {},
    "deit": {"family": "deit"},
    "deit_distilled": {"family": "deit", "distilled": True},
    "deit3": {"family": "deit", "init_values": 1e-6},
    "vit_clip": _CLIP,
    "vit_clip_quickgelu": _CLIP | {"act_layer": "quick_gelu"},
    "vit_siglip": _SIGLIP,
    "vit_siglip_gap": _SIGLIP | {"global_pool": "avg", "fc_norm": False},
    "vit_dinov2": {"family": "dinov2", "init_values": 1e-5},
    "vit_dinov3": _DINOV3,
    "vit_dinov3_qkvb": _DINOV3 | {"qkv_bias": True},
    "vit_gap": {"class_token": False, "global_pool": "avg", "init_values": 1e-5},
}
_WITH_TANH = re.compile(r"vit_(base_patch32|so400m_patch16|giantopt)_.*|vit_large_.*_512")


def arguments_of(name: str) -> dict[str, Any] | None:
    """Returns the arguments, with a few of our own for what timm says by a class or a function."""
    parts = _NAME.fullmatch(name)
    if not parts:
        return None
    start, size, distilled, patch, stem, registers, words, side = parts.groups("")
    series = start + distilled + words
    if series not in _SERIES or (series == "vit_gap" and (not registers or size == "base")):
        return None
    sizes = dict(zip(("embed_dim", "depth", "num_heads", "mlp_ratio"), _SIZES[size], strict=True))
    sizes |= {"img_size": int(side or 224), "reg_tokens": int(registers or 0)}
    sizes |= {"patch_size": int(patch or (8 if stem.endswith("p8") else 1))}
    arguments: dict[str, Any] = {"family": "vit", "stem": stem, **sizes, **_SERIES[series]}
    if arguments["family"] == "siglip" and _WITH_TANH.fullmatch(name):
        arguments["act_layer"] = "gelu_tanh"
    if series == "vit_dinov2" and size == "giant":
        arguments |= {"embed_dim": 1536, "num_heads": 24, "mlp_ratio": 5.33334, "swiglu_mlp": True}
    if size.endswith("_plus"):
        arguments["swiglu_mlp"] = True
    return arguments
