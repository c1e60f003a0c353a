"""Reads the text tower of a CLIP or a SigLIP checkpoint, and its tokeniser."""

import dataclasses
import string
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_vit.checkpoints.formats import transformers
from keras_vit.checkpoints.formats.model_types import MODEL_TYPES, TOWER_BLOCKS
from keras_vit.checkpoints.formats.rules import PYTORCH_LEAVES, Format, Rule, require, unsupported
from keras_vit.checkpoints.tensors import Files, Tensors, read_json

_KEYS = {  # Ours, and then their key with CLIP's default and SigLIP's.
    "width": ("hidden_size", 512, 768),
    "depth": ("num_hidden_layers", 12, 12),
    "length": ("max_position_embeddings", 77, 64),
    "num_heads": ("num_attention_heads", 8, 12),
    "mlp_dim": ("intermediate_size", 2048, 3072),
    "activation": ("hidden_act", "quick_gelu", "gelu_pytorch_tanh"),
    "norm_epsilon": ("layer_norm_eps", 1e-5, 1e-6),
}


@dataclasses.dataclass(frozen=True)
class TextTower:
    """A text encoder that has not been built yet.

    Attributes:
        source: The checkpoint's name.
        is_clip: CLIP's blocks are causal, and its projection has no bias.
        settings: The values of `_KEYS`.
        tensors: Those that `format` reads.
        words: The embedding of each token, and `positions` that of each position.
        scale: What turns a cosine into a logit, together with `bias`.
    """

    source: str
    is_clip: bool
    settings: dict[str, Any]
    format: Format
    tensors: Tensors
    words: np.ndarray
    positions: np.ndarray
    scale: float
    bias: float


def check(files: Files) -> dict[str, Any]:
    """Returns the config of a checkpoint that has a text tower, and refuses any other."""
    path = files.find("config.json")
    settings = read_json(path) if path else {}
    is_classifier = "Classification" in str(settings.get("architectures"))
    if settings.get("model_type") not in ("clip", "siglip") or is_classifier:
        raise no_text(files.name)
    return settings


def no_text(source: object) -> ValueError:
    """Returns the error for a model that cannot read words."""
    return ValueError(
        f"{source} has no text tower. Use a SigLIP or CLIP preset, such as siglip_b16, or a whole "
        "SiglipModel or CLIPModel as transformers saves it."
    )


def _tower_settings(settings: dict[str, Any]) -> dict[str, Any]:
    own = transformers.tower(settings, "text")
    is_clip = settings["model_type"] == "clip"
    return {
        ours: own.get(key, clip_default if is_clip else siglip_default)
        for ours, (key, clip_default, siglip_default) in _KEYS.items()
    }


def read(files: Files) -> TextTower:
    """Returns the tower, with the tensors of its blocks still on disk."""
    settings, source = check(files), files.name
    is_clip = settings["model_type"] == "clip"
    fields = _tower_settings(settings)
    if fields["activation"] not in transformers.ACTIVATIONS:
        raise unsupported(source, f"its text tower's hidden_act is {fields['activation']!r}")
    fields["activation"] = transformers.ACTIVATIONS[fields["activation"]]

    stored = transformers.open_tensors(files, MODEL_TYPES[settings["model_type"]])
    words, positions = (
        require(source, stored, f"text_model.embeddings.{kind}_embedding.weight", 2).read()
        for kind in ("token", "position")
    )
    scale = np.exp(require(source, stored, "logit_scale").read().astype("float64").item())
    bias = 0.0 if is_clip else require(source, stored, "logit_bias").read().item()
    tensors = {
        name.removeprefix("text_model."): tensor
        for name, tensor in stored.items()
        if name.startswith("text_") and ".embeddings." not in name
    }
    ends = [
        Rule("norm", "final_layer_norm"),
        Rule("projection", "text_projection" if is_clip else "head"),
    ]
    format = Format([*TOWER_BLOCKS, *ends], PYTORCH_LEAVES, outputs_first=True)
    return TextTower(source, is_clip, fields, format, tensors, words, positions, scale, bias)


def token_ids(files: Files, texts: Sequence[str]) -> list[list[int]]:
    """Returns each text's tokens. SigLIP's are padded, since it pools the last position."""
    try:
        from tokenizers import Tokenizer
    except ImportError as error:
        raise ImportError(
            "Reading words needs the tokenizers library. Install this package with its `text` "
            "extra, or run `pip install tokenizers`."
        ) from error
    settings = check(files)
    if (path := files.find("tokenizer.json")) is None:
        raise FileNotFoundError(
            f"{files.name} has no tokenizer.json. Copy it from the model that it was tuned from."
        )
    tokenizer: Any = Tokenizer.from_str(path.read_text(encoding="utf-8"))
    if hasattr(tokenizer, "compile"):  # From version 1 of the library, only the result encodes.
        tokenizer.padding = tokenizer.truncation = None
        tokenizer = tokenizer.compile()
    else:
        tokenizer.no_padding()
        tokenizer.no_truncation()
    is_clip = settings["model_type"] == "clip"
    length = _tower_settings(settings)["length"]

    # The first SigLIP was trained on texts without punctuation, padded with the EOS token.
    end = tokenizer.encode("").ids[-1:]
    is_first_siglip = not is_clip and end == [tokenizer.token_to_id("</s>")]
    dropped = str.maketrans("", "", string.punctuation if is_first_siglip else "")
    padding: list[int] = []
    if not is_clip:
        padding = end if is_first_siglip else [tokenizer.token_to_id("<pad>")]
    rows = [tokenizer.encode(text.lower().translate(dropped)).ids for text in texts]
    for text, row in zip(texts, rows, strict=True):
        if len(row) > length:
            raise ValueError(
                f"{text[:60]!r} has {len(row)} tokens, and {files.name} reads {length}."
            )
    return [row + padding * (length - len(row)) for row in rows]
