"""Reads and writes Hugging Face transformers checkpoints, by the table in `model_types`."""

import contextlib
import functools
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from keras import ops

from keras_vit.checkpoints.families import RESIZING
from keras_vit.checkpoints.formats import heads, peft, processors
from keras_vit.checkpoints.formats.model_types import DINOV2_SWIGLU, MODEL_TYPES, ModelType
from keras_vit.checkpoints.formats.rules import (
    POSITION_TABLE,
    PYTORCH_LEAVES,
    Foreign,
    Format,
    Rule,
    Written,
    differences,
    uncovered,
    unsupported,
    whole_patches,
)
from keras_vit.checkpoints.tensors import Files, Stored, Tensors, open_safetensors, renamed
from keras_vit.config import (
    BiTConfig,
    ModelConfig,
    ViTConfig,
    checks,
    feature_stride,
    resnet_of,
    round_channels,
    stages,
)
from keras_vit.layers import interpolation_matrix

_HEADS = ("classifier.", "cls_classifier.", "distillation_classifier.")
_UNPREFIXED = (*_HEADS, "visual_projection.")  # These never have the prefix.
_TAKE_ANY_SIZE = ("bit", "dinov2", "dinov3")  # The others' classes refuse all sizes but one.
_GATE_OR_UP = re.compile(r"\.(gate|up)_proj\.")  # DINOv2's files stack these two as `weights_in`.
ACTIVATIONS = {  # Of several names for one of ours, the last is written.
    **dict.fromkeys(("gelu_python", "gelu"), "gelu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"),
    **dict.fromkeys(("swish", "silu"), "silu"),
    "quick_gelu": "quick_gelu",
    "relu": "relu",
}


def read(files: Files, settings: dict[str, Any], load_weights: bool) -> Foreign:
    """Reads a checkpoint whose `config.json` holds `settings`."""
    source = files.name
    name = str(settings["model_type"]).removesuffix("_vision_model")
    if name not in MODEL_TYPES:
        problem = f"its model_type is {name!r}, not one of {', '.join(MODEL_TYPES)}"
        if name == "siglip2":
            problem += ". Of SigLIP 2, use a checkpoint of a fixed size"
        raise unsupported(source, problem)
    kind = MODEL_TYPES[name]
    # Validate the config first, because the download can take minutes.
    _config(source, settings, kind, _class_of(settings, kind, {}))
    stored = open_tensors(files, kind) if load_weights else {}
    adapter = files.tensors if isinstance(files, peft.Adapter) else {}
    config = _config(source, settings, kind, _class_of(settings, kind, stored or adapter))

    processor = processors.read(files, kind.processor, config.channels)
    preprocessing, undecided = processor or (_default_resizing(settings, config), {})
    if processor and "image_size" not in preprocessing and kind.family in _TAKE_ANY_SIZE:
        undecided |= processors.unfollowed(source, "leaves the images' sizes as they are")
    own_size = tower(settings, "vision").get("image_size", config.image_size)
    size = preprocessing.pop("image_size", own_size)
    if isinstance(config, ViTConfig):
        undecided |= uncovered(source, size, config.patch_size)
        size = whole_patches(size, config.patch_size)
    config = config.replace(**preprocessing)
    ignored = _ignored_prefixes(settings, config, kind)
    tensors = {name: tensor for name, tensor in stored.items() if not name.startswith(ignored)}
    tensors = {name: tensor for name, tensor in tensors.items() if 0 not in tensor.shape}
    format, defaults = _format(config, kind), {"image_size": size}
    return Foreign(source, config, format, tensors if load_weights else None, defaults, undecided)


def _default_resizing(settings: dict[str, Any], config: Any) -> dict[str, Any]:
    """Returns what the family's published processors do, for a checkpoint that has none."""
    resizing = dict(RESIZING.get(config.family, {}))
    if config.family == "dinov2" and config.image_size == (518, 518):
        resizing["image_size"] = 224  # Its config gives only the size of its stored positions.
    if config.family == "siglip" and tower(settings, "text").get("vocab_size") == 256_000:
        resizing["interpolation"] = "bilinear"  # SigLIP 2.
    return resizing


def open_tensors(files: Files, kind: ModelType) -> Tensors:
    """Returns the tensors as `save_pretrained` names them, less the prefix, with any adapter's."""

    def rename(name: str) -> str:
        name = name.removeprefix(kind.prefix)
        for pattern, replacement in kind.renamed.items():
            name = re.sub(pattern, replacement, name)
        return name

    tensors = renamed(files.name, open_safetensors(peft.base_of(files)), rename)
    if isinstance(files, peft.Adapter):
        if kind.family == "dinov2" and any(_GATE_OR_UP.search(name) for name in files.tensors):
            tensors = _with_gates_apart(tensors)
        if files.head_size:  # The adapter's head replaces both of DeiT's.
            tensors = {name: t for name, t in tensors.items() if not name.startswith(_HEADS)}
        tensors = files.merged_into(tensors, rename)
    return _with_gates_joined(tensors) if kind.family == "dinov2" else tensors


def _with_gates_apart(tensors: Tensors) -> Tensors:
    def half(whole: Stored, index: int) -> np.ndarray:
        return np.split(whole.read(), 2)[index]

    apart = {name: tensor for name, tensor in tensors.items() if ".weights_in." not in name}
    for name in tensors.keys() - apart.keys():
        rows, *rest = tensors[name].shape
        for index, part in enumerate(("gate_proj", "up_proj")):
            read = functools.partial(half, tensors[name], index)
            apart[name.replace("weights_in", part)] = Stored((rows // 2, *rest), read)
    return apart


def _with_gates_joined(tensors: Tensors) -> Tensors:
    def join(gate: Stored, up: Stored) -> np.ndarray:
        return np.concatenate([gate.read(), up.read()], dtype="float32")

    joined = dict(tensors)
    for name, gate in tensors.items():
        other = name.replace("gate_proj", "up_proj")
        whole = name.replace("gate_proj", "weights_in")
        if whole not in tensors and other in tensors and tensors[other].shape == gate.shape:
            read = functools.partial(join, joined.pop(name), joined.pop(other))
            joined[whole] = Stored((2 * gate.shape[0], *gate.shape[1:]), read)
    return joined


def _class_of(settings: dict[str, Any], kind: ModelType, tensors: Tensors) -> str:
    """Names the class that saved the checkpoint. Its tensors take precedence over its config."""
    stated = [name for name in settings.get("architectures") or () if name in kind.classes]
    with_heads = [name for name in kind.classes if "Classification" in name]
    if with_heads and any(name.startswith(_HEADS) for name in tensors):
        return with_heads[-1 if "cls_classifier.weight" in tensors else 0]
    return (stated or list(kind.classes))[0]


def _ignored_prefixes(settings: dict[str, Any], config: Any, kind: ModelType) -> tuple[str, ...]:
    """Returns the starts of the names of tensors that are no part of the features or the logits."""
    ignored = ["embeddings.mask_token", *kind.unused]
    is_custom = set(settings.get("architectures") or ()) - set(kind.classes)
    if not (is_custom and config.num_classes):  # Someone's own class may feed its head from this.
        ignored.append("pooler.")
    # The classifiers of SigLIP and CLIP carry the layers of a pooling that they do not use.
    if kind.family == "siglip" and config.pooling == "average":
        ignored.append("head.")
    if kind.family == "clip" and config.final_norm == "none":
        ignored += ["post_layernorm.", "visual_projection."]
    return tuple(ignored)


def _format(config: Any, kind: ModelType) -> Format:
    rules, second_head = list(kind.rules), None
    if kind.family == "dinov2" and config.mlp == "swiglu":
        rules = DINOV2_SWIGLU + rules
    if kind.family == "deit" and config.pooling == "distilled":
        rules = [Rule("head", "cls_classifier"), *rules]
        second_head = "distillation_classifier"
    return Format(rules, PYTORCH_LEAVES, outputs_first=True, second_head=second_head)


def _config(source: str, settings: dict[str, Any], kind: ModelType, their_class: str) -> Any:
    own = tower(settings, "vision")
    for key, value in kind.required.items():
        if own.get(key, value) != value:
            raise unsupported(source, f"its {key} is {own[key]!r}, not {value!r}")
    fields = {"family": kind.family, "num_classes": 0, **kind.fixed}
    fields |= {ours: own.get(key, default) for ours, (key, default) in kind.keys.items()}
    if fields["channels"] != 3:
        fields |= {"mean": 0.5, "std": 0.5}
    if "Classification" in their_class:
        fields |= _labels(source, settings)
        fields["task"] = heads.task_in(settings)
    if kind.family == "bit":
        return _bit(source, own, fields)
    return _vit(source, own, {**fields, **kind.classes[their_class]})


def tower(settings: dict[str, Any], side: str) -> dict[str, Any]:
    """Returns the "vision" or the "text" settings of a model of both, and any other's own."""
    if settings["model_type"] not in ("clip", "siglip"):
        return settings
    own = settings.get(f"{side}_config_dict") or settings.get(f"{side}_config") or {}
    return own | {"projection_dim": settings.get("projection_dim", 512)}


def _vit(source: str, own: dict[str, Any], fields: dict[str, Any]) -> ViTConfig:
    patch = checks.pair("patch_size", fields["patch_size"])
    if patch[0] != patch[1]:
        raise unsupported(source, f"its patch_size {patch} is not square")
    if fields["activation"] not in ACTIVATIONS:
        raise unsupported(source, f"its hidden_act is {fields['activation']!r}")
    fields["activation"] = ACTIVATIONS[fields["activation"]]
    fields["patch_size"] = patch[0]
    fields["image_size"] = whole_patches(fields["image_size"], patch[0])
    if fields["family"] == "dinov2":
        fields["mlp"] = "swiglu" if own.get("use_swiglu_ffn") else "dense"
        width = checks.integer("hidden_size", fields["hidden_dim"])
        fields["mlp_dim"] = _dinov2_width(width, own.get("mlp_ratio", 4), fields["mlp"])
    if own.get("use_gated_mlp"):
        fields["mlp"] = "swiglu" if fields["activation"] == "silu" else "gated"
    if not own.get("vision_use_head", True):
        fields["pooling"] = "average"
    fields.setdefault("position_resize", "bicubic")
    return ViTConfig(**fields)


def _dinov2_width(width: int, ratio: float, mlp: str) -> int:
    """A SwiGLU has three matrices, so it gets two thirds of the width, in multiples of 8."""
    hidden = int(width * ratio)
    return hidden if mlp == "dense" else (hidden * 2 // 3 + 7) // 8 * 8


def _bit(source: str, own: dict[str, Any], fields: dict[str, Any]) -> BiTConfig:
    dims = checks.integers("hidden_sizes", own.get("hidden_sizes", (256, 512, 1024, 2048)))
    stage_dims = tuple(round_channels(dim * own.get("width_factor", 1)) for dim in dims)
    config = BiTConfig(**fields, stage_dims=stage_dims)
    if own.get("output_stride", 32) < resnet_of(config).stride:
        raise unsupported(source, "its output_stride calls for dilated convolutions")
    return config


def _labels(source: str, settings: dict[str, Any]) -> dict[str, Any]:
    names = settings.get("id2label")
    if not names:  # transformers leaves out its default, which is two classes.
        return {"num_classes": settings.get("num_labels", 2)}
    try:
        return {"num_classes": None, "class_names": [names[str(i)] for i in range(len(names))]}
    except KeyError as error:
        raise ValueError(f"The id2label of {source} has no name for class {error}.") from None


def write(config: Any, arrays: Mapping[str, np.ndarray]) -> Written:
    """Returns the model as the class that computes the same, or names what none can express."""
    arrays = heads.with_units_in_head(arrays)
    is_dinov2 = isinstance(config, ViTConfig) and config.layer_scale and config.positions == "1d"
    if is_dinov2 and config.num_classes and config.pooling == "token":
        # DINOv2's classifier also reads the patches' mean, which zeros will ignore.
        config = config.replace(pooling="token_and_average")
        kernel = arrays["head/kernel"]
        arrays = {**arrays, "head/kernel": np.concatenate([kernel, np.zeros_like(kernel)])}
    processor = processors.write(config)
    if is_dinov2 and len(set(config.image_size)) > 1 and not config.position_grid:
        config, arrays = _with_square_positions(config, arrays)
    name, their_class, settings = _nearest_class(config)
    kind = MODEL_TYPES[name]
    tensors = _format(config, kind).write(config, arrays) | _unused_tensors(config, kind)
    if config.num_classes or "visual_projection.weight" in tensors:
        tensors = {
            k if k.startswith(_UNPREFIXED) else kind.prefix + k: v for k, v in tensors.items()
        }
    settings = {"architectures": [their_class], "dtype": "float32"} | settings
    return Written({"config.json": settings, processors.FILE: processor}, tensors)


def _with_square_positions(
    config: ViTConfig, arrays: Mapping[str, np.ndarray]
) -> tuple[ViTConfig, dict[str, np.ndarray]]:
    """Their DINOv2 resizes a square grid to each image. This one then gives our positions."""
    side, patches = max(config.grid), math.prod(config.grid)
    down, across = (
        np.linalg.pinv(ops.convert_to_numpy(interpolation_matrix(side, n, config.position_resize)))
        for n in config.grid
    )
    prefix, table = np.split(arrays[POSITION_TABLE], [-patches])
    square = np.einsum("ir,rjd->ijd", down, across @ table.reshape(*config.grid, -1))
    table = np.concatenate([prefix, square.reshape(side**2, -1)])
    size = side * feature_stride(config)
    return config.replace(image_size=size), {**arrays, POSITION_TABLE: table}


def _nearest_class(config: ModelConfig) -> tuple[str, str, dict[str, Any]]:
    """Writes the config for each class, and reads it again to see what is lost."""
    tried = []
    for name, kind in MODEL_TYPES.items():
        # MAE's own class hides and shuffles patches, and its weights are a plain ViT's.
        if kind.family == "mae" or (kind.family == "bit") != isinstance(config, BiTConfig):
            continue
        for their_class in kind.classes:
            settings = _their_settings(config, name, their_class)
            with contextlib.suppress(ValueError):
                lost = differences(config, _config("", settings, kind, their_class))
                if kind.is_square and len(set(config.image_size)) > 1:
                    lost.append(f"image_size={config.image_size}")
                if not lost:
                    return name, their_class, settings
                family_differs = kind.family != config.family
                head_differs = ("Classification" in their_class) != bool(config.num_classes)
                distance = (family_differs, head_differs, len(lost))
                tried.append((distance, their_class, lost))
    if tried:
        _, nearest, lost = min(tried)
    else:
        nearest, lost = "ViTModel", [f"stem={getattr(config, 'stem', '')}"]
    raise ValueError(
        f"transformers has no class for this model. The nearest, {nearest}, cannot express "
        f"{', '.join(f'`{setting}`' for setting in lost)}."
    )


def _their_settings(config: Any, name: str, their_class: str) -> dict[str, Any]:
    kind = MODEL_TYPES[name]
    own = {key: getattr(config, ours) for ours, (key, _) in kind.keys.items()}
    own = {key: value for key, value in own.items() if value is not None}
    if kind.family == "bit":
        own["hidden_sizes"] = [dim for _, _, dim in stages(resnet_of(config))]
    else:
        activation = "silu" if config.mlp == "swiglu" else config.activation
        own["hidden_act"] = {v: k for k, v in ACTIVATIONS.items()}.get(activation, "gelu")
        height, width = config.image_size
        own["image_size"] = height if height == width else [height, width]
    if kind.family == "dinov2":  # Their ratio must be a whole number.
        ratios = range(1, 2 * config.mlp_dim // config.hidden_dim + 2)
        widths = {_dinov2_width(config.hidden_dim, ratio, config.mlp): ratio for ratio in ratios}
        own |= {
            "mlp_ratio": widths.get(config.mlp_dim, 4),
            "use_swiglu_ffn": config.mlp == "swiglu",
        }
    if kind.family == "dinov3":
        own |= {"use_gated_mlp": config.mlp != "dense", "value_bias": config.qkv_bias}
        own["key_bias"] = config.key_bias and config.qkv_bias
    if kind.family == "siglip":
        own["vision_use_head"] = config.pooling == "attention"

    is_tower = kind.prefix == "vision_model."
    if "Classification" not in their_class:
        return own | {"model_type": f"{name}_vision_model" if is_tower else name}
    settings = {"vision_config": own} if is_tower else own
    names = config.class_names or [f"LABEL_{index}" for index in range(config.num_classes)]
    return settings | {
        "model_type": name,
        "id2label": {str(index): name for index, name in enumerate(names)},
        "label2id": {name: index for index, name in enumerate(names)},
        **heads.settings_of(config),
    }


def _unused_tensors(config: Any, kind: ModelType) -> dict[str, np.ndarray]:
    """Returns zeros for weights that their class has but never uses, so that it does not warn."""
    shapes = {}
    if kind.mask_token:
        shapes["embeddings.mask_token"] = (*kind.mask_token, config.hidden_dim)
    if "registers" in kind.keys and not config.registers:
        shapes["embeddings.register_tokens"] = (1, 0, config.hidden_dim)
    if kind.family == "clip" and config.final_norm == "none":
        shapes |= {f"post_layernorm.{leaf}": (config.hidden_dim,) for leaf in ("weight", "bias")}
    return {name: np.zeros(shape, "float32") for name, shape in shapes.items()}
