"""Reads timm checkpoints as they are saved for the hub: plain and hybrid ViTs."""

import re
from typing import Any

from keras_vit.checkpoints.formats.rules import (
    PYTORCH_LEAVES,
    Foreign,
    Format,
    Rule,
    embedding_rules,
    unsupported,
)
from keras_vit.checkpoints.presets import NUMERICS, SIZES, STEMS, TIMM_STEM, imagenet_classes
from keras_vit.checkpoints.tensors import Files, open_safetensors
from keras_vit.config import ViTConfig, checks

_SIZES = {"tiny": "ti", "small": "s", "base": "b", "large": "l", "huge": "h"}
_STEMS = {"r_s16_p8": "r", "r26_s32": "r26", "r50_s16": "r50_16", "r50_s32": "r50"}
_ARCHITECTURE = re.compile(
    rf"(?:vit|deit)_({'|'.join(_SIZES)})_(?:patch(\d+)|({'|'.join(_STEMS)}))_(\d+|dinov2)"
)
_ARGUMENTS = {
    "img_size": "image_size",
    "in_chans": "channels",
    "embed_dim": "hidden_dim",
    "depth": "num_layers",
    "num_heads": "num_heads",
    "qkv_bias": "qkv_bias",
    "init_values": "layer_scale",
    "drop_path_rate": "stochastic_depth",
    "attn_drop_rate": "attention_dropout",
    "proj_drop_rate": "dropout",
}
# These show in the tensors, or leave the outputs as they are.
_HARMLESS = ("no_embed_class", "dynamic_img_size", "drop_rate", "pos_drop_rate", "weight_init")
_UNIT, _BLOCK = r"stem/stage_(\d+)_unit_(\d+)", r"patch_embed.backbone.stages.\1.blocks.\2"
_RULES = [
    *embedding_rules("patch_embed.proj", "cls_token", "pos_embed"),
    Rule(r"block_(\d+)/attention_norm", r"blocks.\1.norm1"),
    Rule(r"block_(\d+)/attention/combine", r"blocks.\1.attn.proj"),
    Rule(r"block_(\d+)/attention/query", r"blocks.\1.attn.qkv", third=0),
    Rule(r"block_(\d+)/attention/key", r"blocks.\1.attn.qkv", third=1),
    Rule(r"block_(\d+)/attention/value", r"blocks.\1.attn.qkv", third=2),
    Rule(r"block_(\d+)/attention_branch/scale", r"blocks.\1.ls1.gamma"),
    Rule(r"block_(\d+)/mlp_norm", r"blocks.\1.norm2"),
    Rule(r"block_(\d+)/mlp/expand", r"blocks.\1.mlp.fc1"),
    Rule(r"block_(\d+)/mlp/project", r"blocks.\1.mlp.fc2"),
    Rule(r"block_(\d+)/mlp_branch/scale", r"blocks.\1.ls2.gamma"),
    Rule(rf"{_UNIT}/shortcut", rf"{_BLOCK}.downsample.conv"),
    Rule(rf"{_UNIT}/shortcut_norm", rf"{_BLOCK}.downsample.norm"),
    Rule(rf"{_UNIT}/(\w+)", rf"{_BLOCK}.\3"),
    Rule("(norm|head)", r"\1"),
]


def read(files: Files, settings: dict[str, Any], load_weights: bool) -> Foreign:
    """Reads a checkpoint whose `config.json` holds `settings`."""
    preprocessing = settings.get("pretrained_cfg", settings)  # Older files are flat.
    config = ViTConfig(
        **NUMERICS["timm"]
        | _architecture(files.name, settings, preprocessing)
        | _preprocessing(files.name, preprocessing)
    )
    config = config.replace(class_names=_class_names(settings, preprocessing, config.num_classes))
    root = "patch_embed.backbone" + (".stem" if config.stem and config.stem.depths else "")
    rules = [*_RULES, Rule("stem/root", f"{root}.conv"), Rule("stem/norm", f"{root}.norm")]
    format = Format(rules, PYTORCH_LEAVES, outputs_first=True)
    return Foreign(files.name, config, format, open_safetensors(files) if load_weights else None)


def _architecture(source: str, settings: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
    name = _ARCHITECTURE.fullmatch(str(settings["architecture"]))
    if not name:
        raise unsupported(
            source,
            f"its architecture is {settings['architecture']!r}, not a plain or hybrid ViT such "
            "as vit_base_patch16_224 or vit_base_r50_s16_384",
        )
    size, patch, stem, resolution = name.groups()
    channels, *image_size = saved.get("input_size") or (3, *[int(resolution)] * 2)
    found: dict[str, Any] = SIZES[_SIZES[size]] | {"image_size": image_size, "channels": channels}
    if stem:
        found["stem"] = {"depths": STEMS[_STEMS[stem]], **TIMM_STEM}
        patch = 8 if stem == "r_s16_p8" else 1
    found["family"] = "dinov2" if resolution == "dinov2" else "vit"
    if resolution == "dinov2":
        found["layer_scale"] = 1e-5

    arguments = dict(settings.get("model_args") or {})
    found |= {ours: arguments.pop(key) for key, ours in _ARGUMENTS.items() if key in arguments}
    sides = checks.pair("patch_size", arguments.pop("patch_size", int(patch)))
    if sides[0] != sides[1]:
        raise unsupported(source, f"its patch_size {sides} is not square")
    found["patch_size"] = sides[0]
    found["mlp_dim"] = int(found["hidden_dim"] * arguments.pop("mlp_ratio", 4))
    classes = arguments.pop("num_classes", saved.get("num_classes", 1000))
    found["num_classes"] = settings.get("num_classes", classes)

    pool = arguments.pop("global_pool", settings.get("global_pool", "token"))
    norm_after_pool = arguments.pop("fc_norm", None)
    readout = (pool, arguments.pop("class_token", True), norm_after_pool is False)
    if readout == ("avg", False, True):
        found["pooling"] = "average"
    elif readout[:2] != ("token", True) or norm_after_pool:
        raise unsupported(
            source,
            f"its global_pool is {pool!r}. Supported are 'token', and 'avg' with "
            "class_token=False and fc_norm=False",
        )
    if unknown := {k: v for k, v in arguments.items() if k not in _HARMLESS}:
        raise unsupported(source, f"its model_args have {unknown}")
    return found


def _preprocessing(source: str, saved: dict[str, Any]) -> dict[str, Any]:
    mode, fraction = saved.get("crop_mode", "center"), saved.get("crop_pct", 0.875)
    if mode != "center" and (mode, fraction) != ("squash", 1):
        raise unsupported(source, f"its crop_mode is {mode!r} at a crop_pct of {fraction}")
    found = {"interpolation": saved.get("interpolation", "bicubic")}
    for key in ("mean", "std"):
        values = saved.get(key, [0.5])
        found[key] = values if len(set(values)) > 1 else values[:1]
    return found | {"crop_fraction": min(fraction, 1.0) if mode == "center" else None}


def _class_names(settings: dict[str, Any], saved: dict[str, Any], count: int) -> Any:
    names = settings.get("label_names")
    if isinstance(names, dict):
        return [names.get(str(index), str(index)) for index in range(count)]
    if not names and count == 1000 and "in1k" in str(saved.get("tag")):
        return imagenet_classes()
    return names if names and count else None
