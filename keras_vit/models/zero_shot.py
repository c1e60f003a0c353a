"""Zero-shot classification: a text tower runs once, and its embeddings become a ViT's head."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_vit import checkpoints
from keras_vit.backend import replicas
from keras_vit.checkpoints import Checkpoint, Outline, text
from keras_vit.config import ModelConfig, create, some
from keras_vit.layers import CausalBlock, TransformerBlock, without_random_weights
from keras_vit.models import weights
from keras_vit.models.vit import ViT

TEMPLATES = ("a photo of a {}.",)
_BATCH = 16


def zero_shot(
    preset: str | os.PathLike[str],
    class_names: Sequence[str],
    templates: str | Sequence[str] = TEMPLATES,
    **overrides: Any,
) -> ViT:
    """Returns an ordinary `ViT` whose head comes from the classes' names, with no training.

    It classifies, saves, exports and fine-tunes like any other, and holds no text model.

    Args:
        preset: A SigLIP or a CLIP checkpoint, as `from_preset` takes it.
        class_names: Two or more. An underscore is read as a space.
        templates: Sentences with `{}` for the name. A class gets the mean of its sentences.
        **overrides: As for `from_preset`. With `multi_label=True`, each of SigLIP's classes has
            its own probability, and one class will do.

    Example:
        >>> model = keras_vit.zero_shot("siglip_b16", ["cat", "dog"])  # doctest: +SKIP
        >>> model.classify("cat.jpg", top_k=1)  # doctest: +SKIP
        [[('cat', 0.99)]]
    """
    names = create(ModelConfig, {"class_names": class_names}).class_names or ()
    templates = [templates] if isinstance(templates, str) else list(templates)
    if not templates or not all(isinstance(x, str) and "{}" in x for x in templates):
        raise ValueError(f"Each of the `templates` needs {{}} for the name. Received {templates}.")
    is_multi_label = overrides.get("multi_label") or overrides.get("task") == "multi_label"
    if len(names) < (1 if is_multi_label else 2) or not all(name.strip() for name in names):
        raise ValueError(
            f"`class_names` needs two names or more, and none may be blank. Received {some(names)}."
        )
    embeddings = _class_embeddings(preset, names, templates)
    if is_multi_label and not embeddings.bias:
        raise ValueError(
            "CLIP only compares classes with each other. For several labels, use SigLIP."
        )
    model = ViT.from_preset(preset, class_names=names, cosine_head=True, **overrides)
    kernel = embeddings.directions.T * embeddings.scale / model.get_layer("length").scale
    model.get_layer("head").set_weights([kernel, np.full(len(names), embeddings.bias)])
    return model


def kernel_from_names(preset: str, class_names: Sequence[str]) -> np.ndarray:
    """Returns the kernel that gives zero-shot logits from features of unit length."""
    embeddings = _class_embeddings(preset, class_names, TEMPLATES)
    return embeddings.directions.T * embeddings.scale


def text_embeddings(preset: str | os.PathLike[str], texts: Sequence[str]) -> np.ndarray:
    """Returns a unit vector for each text, to compare with what the same preset embeds."""
    files = _files(preset)
    return _encode(text.read(files), text.token_ids(files, list(texts))).directions


class TextEmbeddings(NamedTuple):
    """Texts as unit vectors. Their logit for an image is `scale · cosine + bias`."""

    directions: np.ndarray
    scale: float
    bias: float


def _class_embeddings(
    preset: str | os.PathLike[str], names: Sequence[str], templates: Sequence[str]
) -> TextEmbeddings:
    texts = [x.replace("{}", name.replace("_", " ")) for name in names for x in templates]
    files = _files(preset)
    rows = text.token_ids(files, texts)
    _check_distinct(names, rows[:: len(templates)])
    embeddings = _encode(text.read(files), rows)
    by_class = embeddings.directions.reshape(len(names), len(templates), -1)
    return embeddings._replace(directions=_unit(by_class.mean(axis=1)))


def _files(preset: str | os.PathLike[str]) -> Any:
    is_preset = preset in checkpoints.PRESETS
    if is_preset and checkpoints.PRESETS[str(preset)].family not in checkpoints.WITH_TEXT:
        raise text.no_text(preset)
    if (files := checkpoints.files_of(preset)) is None:
        raise text.no_text(preset)
    return files


def _check_distinct(names: Sequence[str], rows: list[list[int]]) -> None:
    firsts: dict[tuple[int, ...], int] = {}
    for index, row in enumerate(rows):
        first = firsts.setdefault(tuple(row), index)
        if first != index:
            raise ValueError(
                f"The model reads {names[first]!r} and {names[index]!r} as the same words, so it "
                "cannot tell them apart. Describe one of them in other words."
            )


def _encode(tower: text.TextTower, rows: list[list[int]]) -> TextEmbeddings:
    """Pools each text at its last token. In a causal tower, later padding cannot affect that."""
    longest = max(map(len, rows))
    pooled = []
    with replicas.on_host():
        blocks, projection = _build(tower, longest)
        for start in range(0, len(rows), _BATCH):
            batch = rows[start : start + _BATCH]
            ids = np.array([row + [0] * (longest - len(row)) for row in batch])
            positions = tower.positions[:longest].astype("float32")
            tokens = tower.words[ids].astype("float32") + positions
            outputs = replicas.forward(blocks, tokens, min(_BATCH, len(rows)), alone=True)
            last = [len(row) - 1 for row in batch]
            pooled.append(np.asarray(outputs)[range(len(batch)), last])
        projected = keras.ops.convert_to_numpy(projection(np.concatenate(pooled)))
    return TextEmbeddings(_unit(projected), tower.scale, tower.bias)


def _build(tower: text.TextTower, length: int) -> tuple[keras.Model, keras.Layer]:
    """Returns a model from embedded tokens to normalised ones, and the layer that follows it."""
    settings = tower.settings
    options = {key: settings[key] for key in ("num_heads", "mlp_dim", "activation", "norm_epsilon")}
    kind = CausalBlock if tower.is_clip else TransformerBlock
    outputs = tower.tensors.get(tower.format.find("projection/kernel")[1])
    with without_random_weights():
        z = tokens = keras.Input((length, settings["width"]))
        for index in range(min(settings["depth"], len(tower.tensors))):
            z = kind(**options, name=f"block_{index}", dtype="float32")(z)
        epsilon = settings["norm_epsilon"]
        z = keras.layers.LayerNormalization(epsilon=epsilon, name="norm", dtype="float32")(z)
        projection = keras.layers.Dense(
            outputs.shape[0] if outputs else 1,
            use_bias=not tower.is_clip,
            kernel_initializer="zeros",
            name="projection",
            dtype="float32",
        )
        whole = keras.Model(tokens, projection(z))
    named, config = weights.named_weights(whole), ModelConfig()
    wanted = {name: Outline(tuple(weight.shape), "block") for name, weight in named.items()}
    arrays = tower.format.read(tower.source, config, tower.tensors, wanted)
    weights.assign(whole, Checkpoint(config, arrays))
    return keras.Model(tokens, z), projection


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
