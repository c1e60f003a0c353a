"""Measures of attention."""

import math
from numbers import Integral
from typing import Any

import keras
import numpy as np

from keras_vit.backend import gradient
from keras_vit.config import POOLINGS, ViTConfig, checks, output_names
from keras_vit.inspection.tracing import (
    NotApplicableError,
    model_inputs,
    stacked,
    trace,
    vit_config,
)
from keras_vit.models import ViT, guards
from keras_vit.tasks import task_of


def _each_map(model: ViT, images: Any) -> Any:
    depth = vit_config(model).num_layers
    return (stacked(trace(model, x).attention[:depth]) for x in model_inputs(model, images))


def attention_maps(model: ViT, images: Any) -> np.ndarray:
    """Returns `(images, layers, heads, queries, keys)`. Any class token and registers come first.

    Args:
        model: A `ViT`, plain or hybrid.
        images: One image or several, as `classify` takes them.

    Example:
        >>> model = keras_vit.ViT(image_size=32, patch_size=8, hidden_dim=24, num_layers=2)
        >>> photo = np.zeros((60, 80, 3), "uint8")
        >>> attention_maps(model, photo).shape
        (1, 2, 12, 17, 17)
    """
    return np.stack(list(_each_map(model, images)))


def read_by_head(matrix: np.ndarray, config: ViTConfig) -> np.ndarray:
    """Turns `(..., queries, keys)` into the `(..., rows, columns)` that the pooled output reads."""
    groups = POOLINGS[config.pooling].groups(config.num_prefix_tokens)
    return _on_grid(np.mean([matrix[..., group, :].mean(axis=-2) for group in groups], 0), config)


def _on_grid(row: np.ndarray, config: ViTConfig) -> np.ndarray:
    return row[..., -math.prod(config.grid) :].reshape(*row.shape[:-1], *config.grid)


def attention_rollout(model: ViT, images: Any) -> np.ndarray:
    """Returns `(images, rows, columns)`: how much of each patch reaches the class token, unscaled.

    Each layer's heads are averaged and mixed equally with the identity, and the layers are
    multiplied (arXiv 2005.00928). With other poolings, the map is the mean over the tokens that
    they read, and attention pooling weighs those.

    Example:
        >>> model = keras_vit.ViT(image_size=32, patch_size=8, hidden_dim=24, num_layers=2)
        >>> photo = np.zeros((60, 80, 3), "uint8")
        >>> attention_rollout(model, [photo, photo]).shape
        (2, 4, 4)
    """
    config, rollouts = vit_config(model), []
    for pixels in model_inputs(model, images):
        layers = [stacked([weights])[0].mean(axis=0) for weights in trace(model, pixels).attention]
        reach = np.eye(len(layers[0]))
        for layer in layers[: config.num_layers]:
            reach = (layer @ reach + reach) / 2
        if pooling := layers[config.num_layers :]:
            rollouts.append(_on_grid(pooling[0][0] @ reach[config.num_prefix_tokens :], config))
        else:
            rollouts.append(read_by_head(reach, config))
    return np.array(rollouts, "float32")


def attention_distance(model: ViT, images: Any) -> np.ndarray:
    """Returns `(layers, heads)`: the mean distance in pixels from a patch to what it attends to.

    The class token's row and column are left out, and the rest is not renormalised. The paper
    averages over 128 images; only one image's maps are in memory at a time.

    Example:
        >>> model = keras_vit.ViT(image_size=32, patch_size=8, hidden_dim=24, num_layers=2)
        >>> photo = np.zeros((60, 80, 3), "uint8")
        >>> attention_distance(model, photo).shape
        (2, 12)
    """
    config = vit_config(model)
    places = np.indices(config.grid).reshape(2, -1).T * np.divide(config.image_size, config.grid)
    distances = np.linalg.norm(places[:, None] - places, axis=-1)
    first = config.num_prefix_tokens
    means = [
        np.einsum("lhqk,qk->lh", maps[..., first:, first:], distances) / len(places)
        for maps in _each_map(model, images)
    ]
    return np.mean(means, axis=0).astype("float32")


def class_map(model: ViT, images: Any, label: int | str | None = None) -> np.ndarray:
    """Returns `(images, rows, columns)`: each patch's relevance to one class, unscaled.

    This is a rollout in which each attention weight counts by how much it raises the class's
    logit, and not at all if it lowers it (Chefer, Gur and Wolf, arXiv 2103.15679). That finds
    the objects, but mixes them. So it is multiplied by how much the logit would rise if the last
    block attended more to each patch, which tells one class from another.

    Args:
        model: A `ViT` with a head.
        images: One image or several, as `classify` takes them.
        label: A class's index or name. Of a name with commas, such as ImageNet's, one part
            will do. Defaults to each image's likeliest class.

    Example:
        >>> model = keras_vit.ViT(image_size=32, patch_size=8, hidden_dim=24, num_layers=2,
        ...                       class_names=["cat", "dog"])
        >>> _ = model.get_layer("head").kernel.assign(np.eye(24, 2))  # In place of training.
        >>> photo = np.zeros((60, 80, 3), "uint8")
        >>> class_map(model, photo, "cat").shape
        (1, 4, 4)
    """
    config = vit_config(model)
    if not config.num_classes or not config.is_classifier:
        raise NotApplicableError(
            "A class map needs a classification head, and this model has none."
        )
    try:
        guards.check_head(model)
    except ValueError as error:  # A page then shows the reason in place of the plot.
        raise NotApplicableError(str(error)) from None
    chosen = None if label is None else class_index(config, label)
    return np.array([_relevance(model, x, chosen) for x in model_inputs(model, images)], "float32")


def _relevance(model: ViT, pixels: np.ndarray, chosen: int | None) -> np.ndarray:
    config, plain = model.config, trace(model, pixels)
    weights = [stacked([layer]) for layer in plain.attention]
    chosen = int(stacked([plain.outputs]).argmax()) if chosen is None else chosen
    ends = np.cumsum([layer.size for layer in weights])[:-1].tolist()

    def logit(flat: Any) -> Any:
        parts = zip(keras.ops.split(flat, ends) if ends else [flat], weights, strict=True)
        nudges = [keras.ops.reshape(part, layer.shape) for part, layer in parts]
        logits = trace(model, pixels, nudges).outputs[0]
        # A softmax ignores whatever raises all its logits alike.
        is_softmax = task_of(config).activation(config) == "softmax"
        return logits[chosen] - keras.ops.mean(logits) if is_softmax else logits[chosen]

    slopes = stacked([gradient(logit, keras.ops.zeros((sum(layer.size for layer in weights),)))])
    pairs = [
        (w[0], s.reshape(w.shape[1:])) for w, s in zip(weights, np.split(slopes, ends), strict=True)
    ]
    layers = [np.maximum(w * slope, 0).mean(axis=0, dtype="float64") for w, slope in pairs]
    reach = identity = np.eye(len(layers[0]))
    for layer in layers[: config.num_layers]:
        reach = reach + layer @ reach
    wanted = np.maximum(pairs[-1][1], 0).mean(axis=0)
    if pooling := layers[config.num_layers :]:
        return _on_grid(pooling[0][0] @ reach[config.num_prefix_tokens :] * wanted[0], config)
    return read_by_head(reach - identity, config) * read_by_head(wanted, config)


def class_index(config: ViTConfig, label: int | str) -> int:
    """Returns the output that an index, a name or part of a name stands for."""
    if isinstance(label, Integral):
        if not 0 <= int(label) < config.num_classes:
            raise ValueError(
                f"`label` must be from 0 to {config.num_classes - 1}. Received {label}."
            )
        return int(label)
    names = output_names(config)
    found = [i for i, name in enumerate(names) if name == label]
    found = found or [i for i, name in enumerate(names) if label in name.split(", ")]
    if not found:
        parts = [part for name in names for part in name.split(", ")]
        raise ValueError(f"The model has no class {label!r}.{checks.suggestion(label, parts)}")
    if len(found) > 1:
        raise ValueError(f"{label!r} names the classes {found}. Pass one of those indices.")
    return found[0]
