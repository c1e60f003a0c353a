"""Compares an export with the Keras model, and refuses one that is too far from it."""

import itertools
import os
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from PIL import Image

from keras_vit import data
from keras_vit.backend import precision, replicas
from keras_vit.config import ModelConfig
from keras_vit.export.load import ExportedModel, as_logits, run_export
from keras_vit.export.output_kinds import OutputKind
from keras_vit.images import each_source
from keras_vit.inference import prefetched
from keras_vit.layers import TargetScale
from keras_vit.tasks import THRESHOLD, decode_boxes, match_boxes, task_of

_MAX_IMAGES = 256
_MAX_OUTPUTS = 2**26  # Of all the images together, which only masks and feature maps come near.
_BATCH_SIZE = 8
# The limits on the error. Rounding can change which tokens merge, so that is not exact.
TOLERANCES = {"exact": 1e-3, "merged": 0.1, "int8": 0.2, "int8 that agrees": 0.5}
_MIN_AGREEMENT = 0.9
_ALLOWED_DISAGREEMENTS = 2  # However few the images, since some are near a tie.
ENOUGH_IMAGES = 20  # With this many, that allowance is no looser than `_MIN_AGREEMENT`.


def sample_pixels(images: Any, config: ModelConfig, output_size: int = 1) -> np.ndarray:
    """Returns evenly spaced images at the model's size, or synthetic ones for `None`."""
    limit = int(np.clip(_MAX_OUTPUTS // output_size, 2, _MAX_IMAGES))
    if images is None:  # Smooth patterns are more like photos than noise is.
        coarse = np.random.default_rng(0).integers(0, 256, (4, config.channels, 7, 7), "uint8")
        bands = [[Image.fromarray(band).resize((64, 64)) for band in image] for image in coarse]
        images = [np.dstack([np.asarray(band) for band in image]) for image in bands]
    if isinstance(images, str | os.PathLike) and os.path.isdir(os.path.expanduser(images)):
        images = data.load(images, validation_fraction=0)
    if isinstance(images, data.Dataset):
        images = images.train or images.validation or images.test
    if isinstance(images, data.Split):
        unlabelled = ModelConfig(**input_settings(config), num_classes=0)
        chosen = images.subset(data.even_spread(len(images), limit))
        batches = data.prepare(chosen, unlabelled).as_numpy_iterator()
        return np.concatenate(
            [x[0] if isinstance(x, tuple) else x for x in batches], dtype="float32"
        )
    sources = each_source(images)
    if isinstance(sources, Sequence | np.ndarray):
        sources = [sources[index] for index in data.even_spread(len(sources), limit)]
    pixels = [x.result() for _, x in prefetched(itertools.islice(sources, limit), config, 16)]
    if not pixels:
        raise ValueError("`images` is empty.")
    return np.stack(pixels, dtype="float32")


def input_settings(config: ModelConfig) -> dict[str, Any]:
    """Returns the settings by which an image is read and resized."""
    names = ("image_size", "channels", "interpolation", "crop_fraction", "stretch_before_crop")
    return {name: getattr(config, name) for name in (*names, "pixel_range", "float_range")}


def outputs(model: keras.Model | ExportedModel, pixels: np.ndarray) -> Any:
    """Runs a model or an export on pixels of its own size: one image, and then batches."""
    batches = np.split(pixels, range(1, len(pixels), _BATCH_SIZE))
    with precision.full_float32():
        if isinstance(model, ExportedModel):
            results = [run_export(model, batch) for batch in batches]
        else:
            results = [replicas.forward(model, batch, _BATCH_SIZE, alone=True) for batch in batches]
    return keras.tree.map_structure(lambda *parts: np.concatenate(parts, dtype="float32"), *results)


def error(actual: Any, expected: Any, meaning: OutputKind, kind: str) -> float:
    """Returns the mean relative L2 error of the outputs, or raises if it is past the tolerance."""
    pairs = zip(keras.tree.flatten(actual), keras.tree.flatten(expected), strict=True)
    distance = float(np.max([_distance(*pair, meaning) for pair in pairs]))
    if not distance <= TOLERANCES[kind]:
        advice = " Export it without int8." if kind.startswith("int8") else ""
        if kind == "int8" and _activation(meaning):
            advice += (
                f" Or pass at least {2 * ENOUGH_IMAGES} real images as `images=` (--calibration), "
                "so that it is judged by its predictions."
            )
        raise ValueError(
            f"The exported model's outputs are {distance:.2%} away from the Keras model's, past "
            f"the limit of {TOLERANCES[kind]:.1%}, so nothing was written.{advice}"
        )
    return distance


def _distance(actual: np.ndarray, expected: np.ndarray, meaning: OutputKind) -> float:
    if not np.isfinite(expected).all():
        raise FloatingPointError(
            "The model's outputs are NaN or infinite, so nothing was written. Its weights are "
            "damaged, or its training diverged."
        )
    if actual.shape != expected.shape:
        return np.inf
    if expected.ndim == 1:
        actual, expected = actual[:, None], expected[:, None]
    if (owner := meaning.owner) is not None:
        actual, expected = (_standardised(owner, x) for x in (actual, expected))
    # A norm under 1 counts as 1, or logits near zero would inflate the relative error.
    lengths = np.maximum(np.linalg.norm(expected, axis=-1), 1)
    return float(np.mean(np.linalg.norm(actual - expected, axis=-1) / lengths))


def _activation(meaning: OutputKind) -> str | None:
    has_classes = meaning.name in ("logits", "probabilities")
    return task_of(meaning.config).activation(meaning.config) if has_classes else None


def agreement(actual: Any, expected: Any, meaning: OutputKind) -> float | None:
    """Returns the share of images with the same prediction, or raises if it is too low."""
    if meaning.name == "boxes":
        differs = np.array(list(map(_boxes_that_differ, actual, expected)))
    elif activation := _activation(meaning):
        if meaning.name == "probabilities":
            actual, expected = as_logits(actual, activation), as_logits(expected, activation)
        differs = _classes_that_differ(actual, expected, activation)
    else:
        return None
    share = 1 - float(differs.mean())
    if share < _MIN_AGREEMENT and differs.sum() > _ALLOWED_DISAGREEMENTS:
        raise ValueError(
            f"The export gives the model's prediction for only {share:.1%} of the {len(actual)} "
            f"images, under the limit of {_MIN_AGREEMENT:.0%}, so nothing was written. Merge fewer "
            "tokens, or export it without int8."
        )
    return share


def _classes_that_differ(actual: np.ndarray, expected: np.ndarray, activation: str) -> np.ndarray:
    if activation == "softmax":
        differs = actual.argmax(axis=-1) != expected.argmax(axis=-1)
        return differs.reshape(len(actual), -1).mean(axis=-1)  # A mask's pixels share one vote.
    actual_tags, expected_tags = actual > 0, expected > 0  # The Jaccard distance of the two sets.
    union = (actual_tags | expected_tags).sum(axis=-1)
    return (actual_tags != expected_tags).sum(axis=-1) / np.maximum(union, 1)


def _boxes_that_differ(*outputs: np.ndarray) -> float:
    """Returns the share of an image's confident boxes that the other model has not nearly."""
    scores = []
    for own, other in itertools.permutations(map(decode_boxes, outputs)):
        confident = own[own[:, 5] >= THRESHOLD] * [1, 1, 1, 1, 1, 0]
        scores += match_boxes(confident, other).found_with.tolist()
    return float(np.mean(np.less(scores or [1], 0.8 * THRESHOLD)))


def _standardised(model: Any, outputs: np.ndarray) -> np.ndarray:
    """Returns a regressor's outputs as z-scores, since a large mean would hide any error."""
    scale = next((layer for layer in model.layers if isinstance(layer, TargetScale)), None)
    if scale is None:
        return outputs
    mean, std = scale.get_weights()
    # Where the mean dwarfs the deviation, float32 itself holds only a few digits of the latter.
    return (outputs - mean) / np.maximum(std, 1e-3 * np.abs(mean))
