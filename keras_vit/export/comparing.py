"""Compares an export with the Keras model, and refuses one that is too far from it."""

import itertools
import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from keras_vit import data
from keras_vit.config import ModelConfig, task_of
from keras_vit.images import each_source
from keras_vit.inference import ahead, outputs_for_images
from keras_vit.models import ImageModel

MOST_IMAGES = 256
_MOST_OUTPUTS = 2**26  # Of all the images together, which only masks come near.
# The limits on the error. Rounding can change which tokens merge, so that is not exact.
TOLERANCES = {"exact": 1e-3, "merged": 0.1, "int8": 0.5}
_LEAST_AGREEMENT, _CLOSE_CALLS = 0.9, 2  # Among a few images, some are near a tie in any case.


def pixels_of(images: Any, config: ModelConfig) -> np.ndarray:
    """Returns an even spread of the images at the model's size, or else made-up ones."""
    scores = math.prod(config.image_size) * config.num_classes if task_of(config).has_masks else 1
    most = int(np.clip(_MOST_OUTPUTS // scores, 2, MOST_IMAGES))
    if images is None:  # Smooth patterns are more like photos than noise is.
        coarse = np.random.default_rng(0).integers(0, 256, (4, config.channels, 7, 7), "uint8")
        bands = [[Image.fromarray(band).resize((64, 64)) for band in image] for image in coarse]
        images = [np.dstack([np.asarray(band) for band in image]) for image in bands]
    if isinstance(images, str | os.PathLike) and os.path.isdir(os.path.expanduser(images)):
        images = data.load(images, validation_fraction=0)
    if isinstance(images, data.Dataset):
        images = images.train or images.validation or images.test
    if isinstance(images, data.Split):
        unlabelled = ModelConfig(**_input_of(config), num_classes=0)
        chosen = images.subset(data.even_spread(len(images), most))
        batches = data.prepare(chosen, unlabelled).as_numpy_iterator()
        return np.concatenate(
            [x[0] if isinstance(x, tuple) else x for x in batches], dtype="float32"
        )
    sources = each_source(images)
    if isinstance(sources, Sequence | np.ndarray):
        sources = [sources[index] for index in data.even_spread(len(sources), most)]
    found = [x.result() for _, x in ahead(itertools.islice(sources, most), config, 16)]
    if not found:
        raise ValueError("`images` is empty.")
    return np.stack(found, dtype="float32")


def _input_of(config: ModelConfig) -> dict[str, Any]:
    names = ("image_size", "channels", "interpolation", "crop_fraction", "stretch_before_crop")
    return {name: getattr(config, name) for name in names}


def outputs(model: Any, pixels: np.ndarray) -> np.ndarray:
    """Runs a model or an export on pixels of its own size: one image, and then batches."""
    config, parts = model.config.replace(crop_fraction=None), np.split(pixels, [1])
    return np.concatenate([x for part in parts for x in outputs_for_images(model, config, part, 8)])


def error(found: np.ndarray, expected: np.ndarray, model: ImageModel, kind: str) -> float:
    """Returns the mean distance between the outputs, relative to their length, if it is small."""
    found, expected = (task_of(model.config).comparable(model, x) for x in (found, expected))
    # A length under 1 counts as 1, since logits near zero say nothing either way.
    lengths = np.maximum(np.linalg.norm(expected, axis=-1), 1)
    distance = float(np.mean(np.linalg.norm(found - expected, axis=-1) / lengths))
    if not distance <= TOLERANCES[kind]:
        raise ValueError(
            f"The exported model's outputs are {distance:.2%} away from the Keras model's, past "
            f"the limit of {TOLERANCES[kind]:.1%}, so nothing was written."
            + (" Export it without int8." if kind == "int8" else "")
        )
    return distance


def agreement(found: np.ndarray, expected: np.ndarray, config: ModelConfig) -> float | None:
    """Returns the share of images that get the same answer, if that is most of them."""
    activation = task_of(config).activation(config) if config.num_classes else None
    if activation is None:
        return None
    if activation == "softmax":
        differs = found.argmax(axis=-1) != expected.argmax(axis=-1)
        differs = differs.reshape(len(found), -1).mean(axis=-1)  # A mask's pixels share one vote.
    else:  # Each class is a decision of its own.
        said, meant = found > 0, expected > 0
        differs = (said != meant).sum(axis=-1) / np.maximum((said | meant).sum(axis=-1), 1)
    share = 1 - float(differs.mean())
    if share < _LEAST_AGREEMENT and differs.sum() > _CLOSE_CALLS:
        raise ValueError(
            f"The export gives the model's answer for only {share:.1%} of the {len(found)} images, "
            f"under the limit of {_LEAST_AGREEMENT:.0%}, so nothing was written. Merge fewer "
            "tokens, or export it without int8."
        )
    return share
