"""transformers' model types. Each is a row: its settings, its classes and its tensors."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from keras_vit.checkpoints.families import CLIP_STATISTICS, IMAGENET_STATISTICS, TRAITS
from keras_vit.checkpoints.formats.rules import (
    POSITION_TABLE,
    Rule,
    block_rules,
    embedding_rules,
    joined_rules,
    patch_rule,
    token_rule,
)


@dataclasses.dataclass(frozen=True)
class ModelType:
    """How transformers stores one family.

    Attributes:
        family: Our name for it.
        keys: For each of our settings, their config's key and its default.
        classes: For each of their classes, the settings that it implies. The first has no head.
        rules: Where the weights are, after the prefix.
        prefix: What precedes those names in a class with a head.
        processor: The class of its image processor.
        fixed: Our settings that their config has no key for.
        required: The only values of these keys of theirs that we can follow.
        mask_token: The leading axes of that tensor, which is left over from pre-training.
        is_square: Whether their code assumes that the stored positions form a square grid.
        renamed: Patterns for names in a `state_dict` of version 5, and those in a saved file.
        unused: Tensors that are left over from pre-training, by the starts of their names.
    """

    family: str
    keys: Mapping[str, tuple[str, Any]]
    classes: Mapping[str, Mapping[str, Any]]
    rules: Sequence[Rule]
    prefix: str
    processor: str
    fixed: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    required: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    mask_token: tuple[int, ...] = ()
    is_square: bool = False
    renamed: Mapping[str, str] = dataclasses.field(default_factory=dict)
    unused: tuple[str, ...] = ()


def _keys(**changes: tuple[str, Any] | None) -> dict[str, tuple[str, Any]]:
    keys = {
        "image_size": ("image_size", 224),
        "channels": ("num_channels", 3),
        "patch_size": ("patch_size", 16),
        "hidden_dim": ("hidden_size", 768),
        "num_layers": ("num_hidden_layers", 12),
        "num_heads": ("num_attention_heads", 12),
        "mlp_dim": ("intermediate_size", 3072),
        "activation": ("hidden_act", "gelu"),
        "norm_epsilon": ("layer_norm_eps", 1e-6),
        "attention_dropout": ("attention_dropout", 0.0),
    }
    return {ours: theirs for ours, theirs in (keys | changes).items() if theirs}


_AS_BERT = {
    "qkv_bias": ("qkv_bias", True),
    "dropout": ("hidden_dropout_prob", 0.0),
    "attention_dropout": ("attention_probs_dropout_prob", 0.0),
}
_AS_DINO = {"layer_scale": ("layerscale_value", 1.0), "stochastic_depth": ("drop_path_rate", 0.0)}
_HEAD = Rule("head", "classifier")
_SHARED = [
    *embedding_rules(
        "embeddings.patch_embeddings.projection",
        "embeddings.cls_token",
        "embeddings.position_embeddings",
    ),
    token_rule("embedding/distillation_token", "embeddings.distillation_token"),
    token_rule("embedding/registers", "embeddings.register_tokens"),
    Rule(r"block_(\d+)/attention/combine", r"encoder.layer.\1.attention.output.dense"),
    Rule(r"block_(\d+)/attention/(\w+)", r"encoder.layer.\1.attention.attention.\2"),
    Rule("norm", "layernorm"),
    _HEAD,
]
_QKV = ("query", "key", "value")
_PROJECTIONS = {f"attention/{name}": f"{name[0]}_proj" for name in _QKV}

_RENAMED_ATTENTION = {
    **{rf"\.attention\.{x[0]}_proj\.": f".attention.attention.{x}." for x in _QKV},
    r"\.attention\.o_proj\.": ".attention.output.dense.",
}
_TEXT = ("text_model.", "text_projection.", "logit_scale", "logit_bias")

VIT_BLOCK = {
    "attention_norm": "layernorm_before",
    "mlp_norm": "layernorm_after",
    "mlp/expand": "intermediate.dense",
    "mlp/project": "output.dense",
}
_VIT = ModelType(
    "vit",
    _keys(**_AS_BERT, norm_epsilon=("layer_norm_eps", 1e-12)),
    {"ViTModel": {}, "ViTForImageClassification": {}},
    [*_SHARED, *block_rules("encoder.layer", VIT_BLOCK)],
    "vit.",
    "vit",
    renamed={
        **_RENAMED_ATTENTION,
        r"^layers\.": "encoder.layer.",
        r"\.mlp\.fc1\.": ".intermediate.dense.",
        r"\.mlp\.fc2\.": ".output.dense.",
        r"\.decoder_encoder\.layer\.": ".decoder_layers.",  # MAE's, as version 5 saves it.
    },
    unused=("decoder.0.",),  # That of masked image modelling.
)
_MAE = dataclasses.replace(
    _VIT,
    family="mae",
    classes={"ViTMAEModel": {}},
    fixed=TRAITS["mae"] | IMAGENET_STATISTICS,
    unused=("decoder.",),
)
_DEIT = dataclasses.replace(
    _VIT,
    family="deit",
    classes={
        "DeiTModel": {},
        "DeiTForImageClassification": {},
        "DeiTForImageClassificationWithTeacher": {"pooling": "distilled"},
    },
    prefix="deit.",
    processor="deit",
    fixed={"distillation_token": True, **IMAGENET_STATISTICS},
)

_DINO_BLOCK = {
    "attention_norm": "norm1",
    "mlp_norm": "norm2",
    "attention_branch/scale": "layer_scale1.lambda1",
    "mlp_branch/scale": "layer_scale2.lambda1",
}
_DINOV2_BLOCK = _DINO_BLOCK | {"mlp/expand": "mlp.fc1", "mlp/project": "mlp.fc2"}
DINOV2_SWIGLU = block_rules(
    "encoder.layer", {"mlp/gate,mlp/expand": "mlp.weights_in", "mlp/project": "mlp.weights_out"}
)
_DINOV2 = ModelType(
    "dinov2",
    _keys(**_AS_BERT, **_AS_DINO, patch_size=("patch_size", 14), mlp_dim=None),
    {"Dinov2Model": {}, "Dinov2ForImageClassification": {"pooling": "token_and_average"}},
    [*_SHARED, *block_rules("encoder.layer", _DINOV2_BLOCK)],
    "dinov2.",
    "bit",
    IMAGENET_STATISTICS,
    mask_token=(1,),
    is_square=True,
    renamed=_RENAMED_ATTENTION | {r"\.mlp\.down_proj\.": ".mlp.weights_out."},
)
_DINOV2_WITH_REGISTERS = dataclasses.replace(
    _DINOV2,
    keys=_keys(**_AS_BERT, **_AS_DINO, mlp_dim=None, registers=("num_register_tokens", 4)),
    classes={name.replace("v2", "v2WithRegisters"): x for name, x in _DINOV2.classes.items()},
    prefix="dinov2_with_registers.",
    fixed=IMAGENET_STATISTICS | {"position_resize": "bicubic_antialias"},
)

_DINOV3_BLOCK = _DINO_BLOCK | {
    **{ours: f"attention.{theirs}" for ours, theirs in _PROJECTIONS.items()},
    "attention/combine": "attention.o_proj",
    "mlp/gate": "mlp.gate_proj",
    "mlp/expand": "mlp.up_proj",
    "mlp/project": "mlp.down_proj",
}
_DINOV3 = ModelType(
    "dinov3",
    _keys(
        **_AS_DINO,
        hidden_dim=("hidden_size", 384),
        mlp_dim=("intermediate_size", 1536),
        num_heads=("num_attention_heads", 6),
        norm_epsilon=("layer_norm_eps", 1e-5),
        registers=("num_register_tokens", 0),
        qkv_bias=("query_bias", True),
        key_bias=("key_bias", False),
    ),
    {"DINOv3ViTModel": {}},
    [
        patch_rule("embeddings.patch_embeddings"),
        token_rule("embedding/class_token", "embeddings.cls_token"),
        token_rule("embedding/registers", "embeddings.register_tokens"),
        *block_rules("layer", _DINOV3_BLOCK),
        Rule("norm", "norm"),
    ],
    "model.",
    "dinov3vit",
    TRAITS["dinov3"] | IMAGENET_STATISTICS,
    {"rope_theta": 100, "proj_bias": True, "mlp_bias": True},
    mask_token=(1, 1),
)

# CLIP's and SigLIP's blocks, which their text towers have too.
TOWER_BLOCKS = block_rules(
    "encoder.layers",
    {
        **{ours: f"self_attn.{theirs}" for ours, theirs in _PROJECTIONS.items()},
        "attention/combine": "self_attn.out_proj",
        "attention_norm": "layer_norm1",
        "mlp_norm": "layer_norm2",
        "mlp/expand": "mlp.fc1",
        "mlp/project": "mlp.fc2",
    },
)
_TOWER = [
    patch_rule("embeddings.patch_embedding"),
    Rule(POSITION_TABLE, "embeddings.position_embedding.weight"),
    *TOWER_BLOCKS,
    Rule("norm", "post_layernorm"),
    _HEAD,
]
_CLIP = ModelType(
    "clip",
    _keys(
        patch_size=("patch_size", 32),
        activation=("hidden_act", "quick_gelu"),
        norm_epsilon=("layer_norm_eps", 1e-5),
        projection_dim=("projection_dim", 512),
    ),
    {
        "CLIPVisionModelWithProjection": {},
        "CLIPVisionModel": {"projection_dim": None},
        "CLIPForImageClassification": {
            "pooling": "patch_average",
            "final_norm": "none",
            "projection_dim": None,
        },
    },
    [
        *_TOWER,
        Rule("embedding/class_token", "embeddings.class_embedding"),
        Rule("pre_norm", "pre_layrnorm"),  # The typo is theirs.
        Rule("projection", "visual_projection"),
    ],
    "vision_model.",
    "clip",
    TRAITS["clip"] | CLIP_STATISTICS,
    is_square=True,
    unused=_TEXT,
)
_POOLED = [f"pooling/{name}" for name in _PROJECTIONS]
_SIGLIP = ModelType(
    "siglip",
    _keys(activation=("hidden_act", "gelu_pytorch_tanh")),
    {"SiglipVisionModel": {}, "SiglipForImageClassification": {"pooling": "average"}},
    [
        *_TOWER,
        token_rule("pooling/probe", "head.probe"),
        *joined_rules([f"{name}/kernel" for name in _POOLED], "head.attention.in_proj_weight"),
        *joined_rules([f"{name}/bias" for name in _POOLED], "head.attention.in_proj_bias"),
        Rule("pooling/attention/combine", "head.attention.out_proj"),
        Rule("pooling/mlp_norm", "head.layernorm"),
        Rule("pooling/mlp/expand", "head.mlp.fc1"),
        Rule("pooling/mlp/project", "head.mlp.fc2"),
    ],
    "vision_model.",
    "siglip",
    TRAITS["siglip"],
    is_square=True,
    unused=_TEXT,
)

_UNIT, _LAYER = r"resnet/stage_(\d+)_unit_(\d+)", r"encoder.stages.\1.layers.\2"
_BIT = ModelType(
    "bit",
    {
        "channels": ("num_channels", 3),
        "depths": ("depths", (3, 4, 6, 3)),
        "width": ("embedding_size", 64),
        "groups": ("num_groups", 32),
    },
    {"BitModel": {}, "BitForImageClassification": {}},
    [
        Rule("resnet/root", "embedder.convolution"),
        Rule("resnet/norm", "norm"),
        Rule(f"{_UNIT}/shortcut", f"{_LAYER}.downsample.conv"),
        Rule(rf"{_UNIT}/(\w+)", rf"{_LAYER}.\3"),
        Rule("head", "classifier.1"),
    ],
    "bit.",
    "bit",
    {"kernel_epsilon": 1e-8},
    {
        "layer_type": "preactivation",
        "hidden_act": "relu",
        "global_padding": None,
        "embedding_dynamic_padding": False,
    },
)

MODEL_TYPES = {
    "vit": _VIT,
    "vit_mae": _MAE,
    "deit": _DEIT,
    "dinov2": _DINOV2,
    "dinov2_with_registers": _DINOV2_WITH_REGISTERS,
    "dinov3_vit": _DINOV3,
    "clip": _CLIP,
    "siglip": _SIGLIP,
    "bit": _BIT,
}
