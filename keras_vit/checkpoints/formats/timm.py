"""Reads and writes timm checkpoints as they are saved for the hub."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_vit.checkpoints.families import IMAGENET_STATISTICS, TRAITS
from keras_vit.checkpoints.formats import heads, peft
from keras_vit.checkpoints.formats.rules import (
    POSITION_TABLE,
    PYTORCH_LEAVES,
    Foreign,
    Format,
    Rule,
    Written,
    block_rules,
    differences,
    embedding_rules,
    joined_rules,
    token_rule,
    uncovered,
    unsupported,
    whole_patches,
)
from keras_vit.checkpoints.formats.timm_names import arguments_of
from keras_vit.checkpoints.presets import NUMERICS, STEMS, TIMM_STEM, imagenet_classes
from keras_vit.checkpoints.tensors import Files, open_safetensors
from keras_vit.config import ACTIVATIONS, ViTConfig, checks, keeps_shape

_STEMS = {"r_s16_p8": "r", "r26_s32": "r26", "r50_s16": "r50_16", "r50_s32": "r50"}
_ARGUMENTS = {
    "img_size": "image_size",
    "in_chans": "channels",
    "embed_dim": "hidden_dim",
    "depth": "num_layers",
    "num_heads": "num_heads",
    "qkv_bias": "qkv_bias",
    "init_values": "layer_scale",
    "reg_tokens": "registers",
    "pre_norm": "pre_norm",
    "act_layer": "activation",
    "drop_path_rate": "stochastic_depth",
    "attn_drop_rate": "attention_dropout",
    "proj_drop_rate": "dropout",
}
_EVA = {"num_reg_tokens": "reg_tokens", "use_fc_norm": "fc_norm"}  # DINOv3 is of timm's Eva class.
# These show in the tensors, or leave the outputs as they are.
_IGNORED = {"no_embed_class", "dynamic_img_size", "swiglu_align_to"}
_IGNORED |= {"drop_rate", "pos_drop_rate", "weight_init"}
_POOLINGS = {  # By `global_pool` and `class_token`.
    ("token", True): "token",
    ("avg", True): "patch_average",
    ("avg", False): "average",
    ("map", False): "attention",
}

_UNIT, _BLOCK = r"stem/stage_(\d+)_unit_(\d+)", r"patch_embed.backbone.stages.\1.blocks.\2"
_BLOCK_NAMES = {
    "attention_norm": "norm1",
    "attention/query,attention/key,attention/value": "attn.qkv",
    "attention/combine": "attn.proj",
    "attention_branch/scale": "ls1.gamma",
    "mlp_norm": "norm2",
    "mlp/expand": "mlp.fc1",
    "mlp/project": "mlp.fc2",
    "mlp_branch/scale": "ls2.gamma",
}
_EVA_NAMES = {
    "attention/query/bias": "attn.q_bias",
    "attention/value/bias": "attn.v_bias",
    "attention_branch/scale": "gamma_1",
    "mlp_branch/scale": "gamma_2",
}
_RULES = [
    *embedding_rules("patch_embed.proj", "cls_token", "pos_embed"),
    token_rule("embedding/distillation_token", "dist_token"),
    token_rule("embedding/registers", "reg_token"),
    Rule("pre_norm", "norm_pre"),
    *block_rules("blocks", _BLOCK_NAMES),
    token_rule("pooling/probe", "attn_pool.latent"),
    Rule("pooling/attention/query", "attn_pool.q"),
    *joined_rules(["pooling/attention/key", "pooling/attention/value"], "attn_pool.kv"),
    Rule("pooling/attention/combine", "attn_pool.proj"),
    Rule("pooling/mlp_norm", "attn_pool.norm"),
    Rule("pooling/mlp/expand", "attn_pool.mlp.fc1"),
    Rule("pooling/mlp/project", "attn_pool.mlp.fc2"),
    Rule(rf"{_UNIT}/shortcut", rf"{_BLOCK}.downsample.conv"),
    Rule(rf"{_UNIT}/shortcut_norm", rf"{_BLOCK}.downsample.norm"),
    Rule(rf"{_UNIT}/(\w+)", rf"{_BLOCK}.\3"),
    Rule("(norm|head)", r"\1"),
]


def read(files: Files, settings: dict[str, Any], load_weights: bool) -> Foreign:
    """Reads a checkpoint whose `config.json` holds `settings`."""
    config, undecided = _config(files.name, settings)
    tensors = open_safetensors(peft.base_of(files)) if load_weights else None
    if tensors is not None and isinstance(files, peft.Adapter):
        tensors = files.merged_into(tensors)
    return Foreign(files.name, config, _format(config), tensors, undecided=undecided)


def _format(config: ViTConfig) -> Format:
    root = "patch_embed.backbone" + (".stem" if config.stem and config.stem.depths else "")
    rules = [Rule("stem/root", f"{root}.conv"), Rule("stem/norm", f"{root}.norm")]
    gated = {"mlp/gate,mlp/expand": "mlp.fc1"}
    if config.positions == "rope":
        rules += block_rules("blocks", _EVA_NAMES)
        gated = {"mlp/gate": "mlp.fc1_g", "mlp/expand": "mlp.fc1_x"}
    if config.mlp == "swiglu":
        rules += block_rules("blocks", gated)
    if config.final_norm == "after_pooling":
        rules.append(Rule("norm", "fc_norm"))
    second_head = "head_dist" if config.distillation_token else None
    return Format(rules + _RULES, PYTORCH_LEAVES, outputs_first=True, second_head=second_head)


def _config(source: str, settings: dict[str, Any]) -> tuple[ViTConfig, dict[str, str]]:
    """Returns our config, and what is `undecided` in it."""
    saved = settings.get("pretrained_cfg", settings)  # Older files are flat.
    arguments = arguments_of(str(settings["architecture"]))
    if arguments is None:
        raise unsupported(
            source,
            f"its architecture is {settings['architecture']!r}, not a plain or hybrid ViT such "
            "as vit_base_patch16_224 or vit_base_r50_s16_384",
        )
    if saved.get("input_size"):
        channels, *size = saved["input_size"]
        arguments |= {"in_chans": channels, "img_size": size}
    # From the lowest precedence to the highest.
    arguments["num_classes"] = saved.get("num_classes", 1000)
    if "global_pool" in settings:
        arguments["global_pool"] = settings["global_pool"]
    arguments |= {_EVA.get(k, k): v for k, v in (settings.get("model_args") or {}).items()}
    if "num_classes" in settings:
        arguments["num_classes"] = settings["num_classes"]

    fields = NUMERICS["timm"] | _architecture(source, arguments) | _preprocessing(source, saved)
    undecided = uncovered(source, fields["image_size"], fields["patch_size"])
    fields["image_size"] = whole_patches(fields["image_size"], fields["patch_size"])
    fields["task"] = heads.task_in(settings) if fields["num_classes"] else None
    config = ViTConfig(**fields)
    return config.replace(class_names=_class_names(settings, saved, config.num_classes)), undecided


def _architecture(source: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """Pops each argument that it translates, and refuses any that is left."""
    take = arguments.pop
    fields = {"family": take("family"), "num_classes": take("num_classes")}
    fields |= {ours: take(key) for key, ours in _ARGUMENTS.items() if key in arguments}
    if fields["family"] == "dinov3":
        fields |= TRAITS["dinov3"]
    fields |= {"norm_epsilon": take("norm_epsilon", 1e-6), "patch_bias": not fields.get("pre_norm")}
    if fields.get("activation", "gelu") not in ACTIVATIONS:
        raise unsupported(source, f"its act_layer is {fields['activation']!r}")
    if stem := take("stem"):
        if stem not in _STEMS:
            raise unsupported(source, f"its stem is {stem!r}")
        fields["stem"] = {"depths": STEMS[_STEMS[stem]], **TIMM_STEM}
    sides = checks.pair("patch_size", take("patch_size"))
    if sides[0] != sides[1]:
        raise unsupported(source, f"its patch_size {sides} is not square")
    fields["patch_size"] = sides[0]
    fields["mlp_dim"] = int(fields["hidden_dim"] * take("mlp_ratio"))
    if take("swiglu_mlp", False):
        fields["mlp"] = "swiglu"
        if fields["family"] == "dinov2":  # Its ratio counts the gate too.
            fields["mlp_dim"] //= 2

    pool, class_token = take("global_pool", "token"), take("class_token", True)
    if (pool, class_token) not in _POOLINGS:
        raise unsupported(source, f"its global_pool is {pool!r}, with class_token={class_token}")
    fields["pooling"] = _POOLINGS[pool, class_token]
    if take("distilled", False):
        fields |= {"distillation_token": True, "pooling": "distilled"}
    fc_norm = take("fc_norm", None)
    if fc_norm or (fc_norm is None and pool == "avg"):
        fields["final_norm"] = "after_pooling"
    if not take("final_norm", True):
        fields["final_norm"] = "none"
    if unknown := {k: v for k, v in arguments.items() if k not in _IGNORED}:
        raise unsupported(source, f"its model_args have {unknown}")
    return fields


def _preprocessing(source: str, saved: dict[str, Any]) -> dict[str, Any]:
    mode, fraction = saved.get("crop_mode", "center"), saved.get("crop_pct") or 0.875
    if mode not in ("center", "squash"):
        raise unsupported(source, f"its crop_mode is {mode!r}")
    fields = {"interpolation": saved.get("interpolation", "bicubic")}
    for key in ("mean", "std"):
        values = saved.get(key, IMAGENET_STATISTICS[key])  # timm's default, for any architecture.
        fields[key] = values if len(set(values)) > 1 else values[:1]
    if (mode, fraction) == ("squash", 1):
        return fields
    return fields | {"crop_fraction": fraction, "stretch_before_crop": mode == "squash"}


def _class_names(settings: dict[str, Any], saved: dict[str, Any], count: int) -> Any:
    names = settings.get("label_names") or saved.get("label_names") or saved.get("labels")
    if isinstance(names, dict):
        return [names.get(str(index), str(index)) for index in range(count)]
    if not names and count == 1000 and "in1k" in str(saved.get("tag")):
        return imagenet_classes()
    return names if names and count else None


# With their arguments changed, these are all the plain architectures that we read.
_WRITTEN = (
    "vit_base_patch16_224",
    "vit_base_patch16_clip_224",
    "deit_base_distilled_patch16_224",
    "vit_giant_patch14_dinov2",
    "vit_base_patch16_dinov3_qkvb",
)


def write(config: Any, arrays: Mapping[str, np.ndarray]) -> Written:
    """Returns the model as the architecture that computes the same, or names what none can."""
    if not isinstance(config, ViTConfig) or config.stem:
        raise ValueError("Only a ViT without a `stem` is written for timm.")
    arrays = heads.with_units_in_head(arrays)
    if config.projection_dim and config.num_classes and not config.pre_logits_dim:
        arrays["head/kernel"] = arrays.pop("projection/kernel") @ arrays["head/kernel"]
        config = config.replace(projection_dim=None)
    if config.registers and config.positions in ("1d", "fixed") and config.class_token:
        # timm would give the registers positions too, so fold the class token's into the token.
        class_position, arrays[POSITION_TABLE] = np.split(arrays[POSITION_TABLE], [1])
        arrays["embedding/class_token"] = arrays["embedding/class_token"] + class_position[0]

    tried = []
    for name in _WRITTEN:
        settings = _their_settings(config, name)
        with contextlib.suppress(ValueError):
            read_back, _ = _config("", settings)
            lost = differences(config, read_back)
            if not lost:
                return Written({"config.json": settings}, _format(config).write(config, arrays))
            tried.append(lost)
    named = ", ".join(f"`{setting}`" for setting in min(tried, key=len))
    raise ValueError(f"timm's architectures cannot express {named}.")


def _their_settings(config: ViTConfig, name: str) -> dict[str, Any]:
    arguments = {key: getattr(config, ours) for key, ours in _ARGUMENTS.items()}
    their_poolings = {ours: theirs for theirs, ours in _POOLINGS.items()}
    pool, class_token = their_poolings.get(config.pooling, ("token", True))
    gates = 2 if "dinov2" in name else 1
    arguments |= {
        "patch_size": config.patch_size,
        "mlp_ratio": (gates * config.mlp_dim + 0.5) / config.hidden_dim,  # timm rounds down.
        "global_pool": pool,
        "class_token": class_token,
        "fc_norm": config.final_norm == "after_pooling",
    }
    if config.mlp == "swiglu":
        del arguments["act_layer"]
    if "dinov3" in name:
        arguments |= {eva: arguments.pop(usual) for eva, usual in _EVA.items()}
        arguments = {k: v for k, v in arguments.items() if k not in ("pre_norm", "act_layer")}
        arguments |= {"swiglu_mlp": config.mlp == "swiglu", "swiglu_align_to": 1}
    else:
        arguments |= {"no_embed_class": bool(config.registers)}
        arguments |= {"final_norm": config.final_norm != "none"}

    if isinstance(config.crop_fraction, tuple):
        raise ValueError(f"timm cannot express `crop_fraction={config.crop_fraction}`.")
    saved = {
        "input_size": [config.channels, *config.image_size],
        "fixed_input_size": True,
        "interpolation": config.interpolation,
        "crop_pct": config.crop_fraction or 1.0,
        "crop_mode": "center" if keeps_shape(config) else "squash",
        "mean": list(config.mean * config.channels)[: config.channels],
        "std": list(config.std * config.channels)[: config.channels],
        "num_classes": config.num_classes,
    }
    settings = {"architecture": name, "num_classes": config.num_classes, "global_pool": pool}
    if config.class_names:
        settings["label_names"] = list(config.class_names)
    if config.num_classes:
        settings |= heads.settings_of(config)
    return settings | {"model_args": arguments, "pretrained_cfg": saved}
