"""Reads Hugging Face transformers checkpoints: ViT, DINOv2 and BiT."""

from typing import Any

from keras_vit.checkpoints.formats.rules import (
    PYTORCH_LEAVES,
    Foreign,
    Format,
    Rule,
    embedding_rules,
    unsupported,
)
from keras_vit.checkpoints.presets import IMAGENET_STATISTICS
from keras_vit.checkpoints.tensors import Files, Tensors, open_safetensors, read_json
from keras_vit.config import BiTConfig, ModelConfig, ViTConfig, checks, resnet_of, round_channels

_SHARED = [
    *embedding_rules(
        "embeddings.patch_embeddings.projection",
        "embeddings.cls_token",
        "embeddings.position_embeddings",
    ),
    Rule(r"block_(\d+)/attention/combine", r"encoder.layer.\1.attention.output.dense"),
    Rule(r"block_(\d+)/attention/(\w+)", r"encoder.layer.\1.attention.attention.\2"),
    Rule("norm", "layernorm"),
    Rule("head", "classifier"),
]
_RULES = {
    "vit": [
        *_SHARED,
        Rule(r"block_(\d+)/attention_norm", r"encoder.layer.\1.layernorm_before"),
        Rule(r"block_(\d+)/mlp_norm", r"encoder.layer.\1.layernorm_after"),
        Rule(r"block_(\d+)/mlp/expand", r"encoder.layer.\1.intermediate.dense"),
        Rule(r"block_(\d+)/mlp/project", r"encoder.layer.\1.output.dense"),
    ],
    "dinov2": [
        *_SHARED,
        Rule(r"block_(\d+)/attention_norm", r"encoder.layer.\1.norm1"),
        Rule(r"block_(\d+)/mlp_norm", r"encoder.layer.\1.norm2"),
        Rule(r"block_(\d+)/mlp/expand", r"encoder.layer.\1.mlp.fc1"),
        Rule(r"block_(\d+)/mlp/project", r"encoder.layer.\1.mlp.fc2"),
        Rule(r"block_(\d+)/attention_branch/scale", r"encoder.layer.\1.layer_scale1.lambda1"),
        Rule(r"block_(\d+)/mlp_branch/scale", r"encoder.layer.\1.layer_scale2.lambda1"),
    ],
    "bit": [
        Rule("resnet/root", "embedder.convolution"),
        Rule("resnet/norm", "norm"),
        Rule(
            r"resnet/stage_(\d+)_unit_(\d+)/shortcut",
            r"encoder.stages.\1.layers.\2.downsample.conv",
        ),
        Rule(r"resnet/stage_(\d+)_unit_(\d+)/(\w+)", r"encoder.stages.\1.layers.\2.\3"),
        Rule("head", "classifier.1"),
    ],
}
# Left over from pre-training, and no part of the features or the logits.
_DISCARDED = ("pooler.dense.weight", "pooler.dense.bias", "embeddings.mask_token")
_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}
_RESAMPLING = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}


def read(files: Files, settings: dict[str, Any], load_weights: bool) -> Foreign:
    """Reads a checkpoint whose `config.json` holds `settings`."""
    family, source = str(settings["model_type"]), files.name
    if family not in _RULES:
        raise unsupported(source, f"its model_type is {family!r}, not one of {', '.join(_RULES)}")
    config = _bit(source, settings) if family == "bit" else _vit(source, settings)
    preprocessing = _preprocessing(files, family, config.channels)
    size = preprocessing.pop("image_size", config.image_size)
    config = config.replace(**preprocessing, family=family)

    tensors: Tensors = {}
    has_head = any("Classification" in name for name in settings.get("architectures") or [])
    if load_weights:
        stored = {k.removeprefix(f"{family}."): v for k, v in open_safetensors(files).items()}
        tensors = {name: tensor for name, tensor in stored.items() if name not in _DISCARDED}
        has_head = has_head or any(name.startswith("classifier.") for name in tensors)
    if has_head and family == "dinov2":
        raise unsupported(source, "its head reads patch tokens too. Load the backbone instead")
    if has_head:
        several = settings.get("problem_type") == "multi_label_classification"
        config = config.replace(**_labels(source, settings), multi_label=several)

    format = Format(_RULES[family], PYTORCH_LEAVES, outputs_first=True)
    return Foreign(source, config, format, tensors if load_weights else None, {"image_size": size})


def _vit(source: str, settings: dict[str, Any]) -> ModelConfig:
    get, is_dino = settings.get, settings["model_type"] == "dinov2"
    activation = get("hidden_act", "gelu")
    patch = checks.pair("patch_size", get("patch_size", 14 if is_dino else 16))
    if activation not in _ACTIVATIONS:
        raise unsupported(source, f"its hidden_act is {activation!r}")
    if get("use_swiglu_ffn"):
        raise unsupported(source, "its MLP is a SwiGLU (use_swiglu_ffn)")
    if patch[0] != patch[1]:
        raise unsupported(source, f"its patch_size {patch} is not square")
    width = checks.integer("hidden_size", get("hidden_size", 768))
    return ViTConfig(
        image_size=get("image_size", 224),
        channels=get("num_channels", 3),
        num_classes=0,
        patch_size=patch[0],
        hidden_dim=width,
        num_layers=get("num_hidden_layers", 12),
        num_heads=get("num_attention_heads", 12),
        mlp_dim=int(width * get("mlp_ratio", 4)) if is_dino else get("intermediate_size", 3072),
        position_resize="bicubic",
        activation=_ACTIVATIONS[activation],
        norm_epsilon=get("layer_norm_eps", 1e-6 if is_dino else 1e-12),
        qkv_bias=get("qkv_bias", True),
        layer_scale=get("layerscale_value", 1.0) if is_dino else None,
        dropout=get("hidden_dropout_prob", 0.0),
        attention_dropout=get("attention_probs_dropout_prob", 0.0),
        stochastic_depth=get("drop_path_rate", 0.0),
    )


def _bit(source: str, settings: dict[str, Any]) -> ModelConfig:
    get = settings.get
    supported = {
        "layer_type": "preactivation",
        "hidden_act": "relu",
        "global_padding": None,
        "embedding_dynamic_padding": False,
    }
    for key, value in supported.items():
        if get(key, value) != value:
            raise unsupported(source, f"its {key} is {settings[key]!r}, not {value!r}")
    dims = checks.integers("hidden_sizes", get("hidden_sizes", (256, 512, 1024, 2048)))
    config = BiTConfig(
        channels=get("num_channels", 3),
        num_classes=0,
        depths=get("depths", (3, 4, 6, 3)),
        width=get("embedding_size", 64),
        stage_dims=tuple(round_channels(dim * get("width_factor", 1)) for dim in dims),
        groups=get("num_groups", 32),
        kernel_epsilon=1e-8,
    )
    if get("output_stride", 32) < resnet_of(config).stride:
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


def _preprocessing(files: Files, family: str, channels: int) -> dict[str, Any]:
    """Translates the image processor's settings. Its class supplies what the file omits."""
    path = files.find("preprocessor_config.json")
    if path is None:
        return IMAGENET_STATISTICS.copy() if family == "dinov2" and channels == 3 else {}
    get = read_json(path).get
    crops = "bit" in str(get("image_processor_type", "vit" if family == "vit" else "bit")).lower()

    scale = 255 * get("rescale_factor", 1 / 255) if get("do_rescale", True) else 255
    statistics = (get("image_mean", 0.5), get("image_std", 0.5))
    found: dict[str, Any] = {}
    for key, value in zip(("mean", "std"), statistics, strict=True):
        value = value if get("do_normalize", True) else float(key == "std")
        values = [item / scale for item in (value if isinstance(value, list) else [value])]
        # The RGB default is often left in place for a model with other channels.
        found[key] = values if len(set(values)) > 1 and len(values) == channels else values[:1]

    resample = get("resample", 3 if crops else 2)
    if resample not in _RESAMPLING:
        raise unsupported(files.name, f"its images are resized with Pillow's filter {resample}")
    found["interpolation"] = _RESAMPLING[resample]

    size = _size(get("size")) if get("do_resize", True) else None
    crop = _size(get("crop_size")) if get("do_center_crop", crops) else None
    if size or crop:
        found["image_size"] = crop or size
    if crop or (isinstance(stated := get("size"), dict) and stated.get("shortest_edge")):
        found["crop_fraction"] = min(1.0, crop[0] / size[0]) if size and crop else 1.0
    return found


def _size(value: Any) -> tuple[int, int] | None:
    if isinstance(value, dict):
        value = value.get("shortest_edge") or (value.get("height"), value.get("width"))
    return None if value is None else checks.pair("size", value)
