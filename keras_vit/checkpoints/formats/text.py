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
        words: The embedding of each token, and `positions` that of each place.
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


def read(files: Files) -> TextTower:
    """Returns the tower, with the tensors of its blocks still on disk."""
    settings, source = check(files), files.name
    is_clip, own = settings["model_type"] == "clip", transformers.tower(settings, "text")
    found = {ours: own.get(key, defaults[not is_clip]) for ours, (key, *defaults) in _KEYS.items()}
    if found["activation"] not in transformers.ACTIVATIONS:
        raise unsupported(source, f"its text tower's hidden_act is {found['activation']!r}")
    found["activation"] = transformers.ACTIVATIONS[found["activation"]]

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
    return TextTower(source, is_clip, found, format, tensors, words, positions, scale, bias)


def token_ids(files: Files, texts: Sequence[str]) -> list[list[int]]:
    """Returns each text's tokens. SigLIP's are padded, since it reads the last of all places."""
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
    is_clip, (key, *defaults) = settings["model_type"] == "clip", _KEYS["length"]
    length = transformers.tower(settings, "text").get(key, defaults[not is_clip])

    # The first SigLIP learned from texts without punctuation, which it padded with their end mark.
    end = tokenizer.encode("").ids[-1:]
    is_first_siglip = not is_clip and end == [tokenizer.token_to_id("</s>")]
    dropped = str.maketrans("", "", string.punctuation if is_first_siglip else "")
    padding = [] if is_clip else end if is_first_siglip else [tokenizer.token_to_id("<pad>")]
    rows = [tokenizer.encode(text.lower().translate(dropped)).ids for text in texts]
    for text, row in zip(texts, rows, strict=True):
        if len(row) > length:
            raise ValueError(
                f"{text[:60]!r} has {len(row)} tokens, and {files.name} reads {length}."
            )
    return [row + padding * (length - len(row)) for row in rows]
