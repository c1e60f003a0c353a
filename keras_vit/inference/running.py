"""From a user's images to a model's outputs, a batch at a time."""

import itertools
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_vit.backend import replicas
from keras_vit.config import ModelConfig, checks
from keras_vit.images import each_image, resize, warn_if_scaled


def run(
    model: keras.Model, config: ModelConfig, images: Any, batch_size: int
) -> Iterator[np.ndarray]:
    """Yields the outputs of each batch. Only one batch of images is in memory at a time."""
    checks.integer("batch_size", batch_size)
    remaining = (resize(pixels, config) for pixels in each_image(images, config.channels))
    warned = False
    while batch := list(itertools.islice(remaining, batch_size)):
        for pixels in batch:
            warned = warned or warn_if_scaled(pixels)
        stacked = np.stack(batch, dtype="float32")
        yield np.asarray(replicas.forward(model, stacked, batch_size, alone=True))


def probabilities(logits: np.ndarray, multi_label: bool = False) -> np.ndarray:
    """Returns the softmax over the last axis, or sigmoids for one logit or several labels."""
    logits = logits.astype("float64")
    if multi_label or logits.shape[-1] == 1:
        return np.exp(-np.logaddexp(0, -logits))
    odds = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return odds / odds.sum(axis=-1, keepdims=True)


def likeliest(logits: np.ndarray, config: ModelConfig, top_k: int) -> list[tuple[str, float]]:
    """Returns one image's likeliest classes with their probabilities."""
    chances, names = probabilities(logits, config.multi_label), config.class_names
    best = np.argsort(-logits, kind="stable")[:top_k]
    return [(names[i] if names else str(i), float(chances[i])) for i in best]
