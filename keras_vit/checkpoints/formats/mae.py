"""Reads the decoder of transformers' `ViTMAEForPreTraining`."""

from collections.abc import Mapping
from typing import Any

from keras_vit.checkpoints.checkpoint import LazyArray, Outline
from keras_vit.checkpoints.formats.model_types import MODEL_TYPES, VIT_BLOCK
from keras_vit.checkpoints.formats.rules import (
    PYTORCH_LEAVES,
    Format,
    Rule,
    block_rules,
    token_rule,
    whole_patches,
)
from keras_vit.checkpoints.formats.transformers import ACTIVATIONS, open_tensors
from keras_vit.checkpoints.tensors import Files, read_json
from keras_vit.config import ModelConfig

_KEYS = {  # Ours, and then their key with its default.
    "hidden_dim": ("decoder_hidden_size", 512),
    "num_layers": ("decoder_num_hidden_layers", 8),
    "num_heads": ("decoder_num_attention_heads", 16),
    "mlp_dim": ("decoder_intermediate_size", 2048),
    "normalize_pixels": ("norm_pix_loss", False),
    "norm_epsilon": ("layer_norm_eps", 1e-12),
}
_ATTENTION = {
    **{f"attention/{x}": f"attention.attention.{x}" for x in ("query", "key", "value")},
    "attention/combine": "attention.output.dense",
}
_FORMAT = Format(
    [
        Rule("embedding", "decoder.decoder_embed"),
        token_rule("mask_token", "decoder.mask_token"),
        token_rule("positions/table", "decoder.decoder_pos_embed"),
        *block_rules("decoder.decoder_layers", _ATTENTION | VIT_BLOCK),
        Rule("norm", "decoder.decoder_norm"),
        Rule("head", "decoder.decoder_pred"),
    ],
    PYTORCH_LEAVES,
    outputs_first=True,
)


def decoder_settings(files: Files) -> dict[str, Any] | None:
    """Returns the settings of the checkpoint's decoder, or `None` if it has none."""
    path = files.find("config.json")
    settings = read_json(path) if path else {}
    if settings.get("model_type") != "vit_mae" or settings.get("architectures") == ["ViTMAEModel"]:
        return None
    patch = settings.get("patch_size", 16)
    sides = whole_patches(settings.get("image_size", 224), patch)
    return {
        **{ours: settings.get(key, default) for ours, (key, default) in _KEYS.items()},
        "activation": ACTIVATIONS[settings.get("hidden_act", "gelu")],
        "position_grid": [side // patch for side in sides],
    }


def decoder_weights(files: Files, wanted: Mapping[str, Outline]) -> dict[str, LazyArray]:
    """Returns the decoder's weights, or raises for one that is missing or misshapen."""
    stored = open_tensors(files, MODEL_TYPES["vit_mae"])
    tensors = {name: tensor for name, tensor in stored.items() if name.startswith("decoder.")}
    return _FORMAT.read(files.name, ModelConfig(), tensors, wanted)
