"""Runs a model on a user's images or on batches, a batch at a time."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np

from keras_vit.backend import replicas
from keras_vit.config import ModelConfig, checks
from keras_vit.images import as_array
from keras_vit.inference.prefetch import prefetched
from keras_vit.optimization import probabilities
from keras_vit.tasks import task_of


def outputs_for_images(
    model: Any, config: ModelConfig, images: Any, batch_size: int
) -> Iterator[np.ndarray]:
    """Yields the outputs of each batch. The next batch of files is read meanwhile."""
    checks.integer("batch_size", batch_size)
    remaining = (pixels.result() for _, pixels in prefetched(images, config, batch_size))
    while batch := list(itertools.islice(remaining, batch_size)):
        yield forward(model, np.stack(batch, dtype="float32"), batch_size, alone=True)


def outputs_for_pixels(
    model: Any, images: Iterable[np.ndarray], batch_size: int
) -> Iterator[np.ndarray]:
    """Yields the outputs for each image that has the model's size already."""
    remaining, batch_size = iter(images), checks.integer("batch_size", batch_size)
    while batch := list(itertools.islice(remaining, batch_size)):
        yield from forward(model, np.stack(batch, dtype="float32"), batch_size, alone=True)


def forward(model: Any, images: np.ndarray, batch_size: int, alone: bool = False) -> np.ndarray:
    """Runs a Keras model, or any other function of a batch, such as an export's."""
    is_keras = isinstance(model, keras.Model)
    outputs = replicas.forward(model, images, batch_size, alone) if is_keras else model(images)
    return _finite(np.asarray(outputs, "float32"))


def outputs_for_batches(
    model: keras.Model, batches: Iterable[Any], verbose: bool
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yields each batch's images, its labels and the model's outputs."""
    total = None
    size = 0  # The largest batch so far, to which a short one is padded.
    seen_weights: set[float] = set()
    with contextlib.suppress(TypeError):
        total = len(batches)  # type: ignore[arg-type]
    progress = keras.utils.Progbar(total, verbose=int(verbose))
    for batch in batches:
        images, labels, weights = keras.utils.unpack_x_y_sample_weight(batch)
        if labels is None:
            raise ValueError(
                "These images have no labels to measure accuracy against. In a folder, put each "
                "class's images in a folder of its name, or pass a label file."
            )
        if weights is not None:
            seen_weights.update(np.unique(as_array(weights)).tolist())
            check_equal_weights(list(seen_weights))
        size = max(size, len(images))
        images = as_array(images)
        yield images, as_array(labels), forward(model, images.astype("float32"), size)
        progress.add(1)
    if not size:
        raise ValueError("The split is empty: it has no images.")


def check_equal_weights(sample_weights: Any) -> None:
    """Refuses sample weights that would change a metric in which each image counts once."""
    if np.ptp(np.asarray(sample_weights, "float32")) > 0 or np.min(sample_weights) <= 0:
        raise ValueError(
            "These images have sample weights, but here each counts once. Leave the weights out, "
            "with any images of weight 0, or get weighted metrics from `model.compile()` and "
            "`model.evaluate`."
        )


def _finite(outputs: np.ndarray) -> np.ndarray:
    if not np.isfinite(outputs).all():
        raise FloatingPointError(
            "The model's outputs are NaN or infinite, so it cannot predict. Its weights are "
            "damaged, or its training diverged: use an earlier copy, or train at a lower rate."
        )
    return outputs


def top_k_classes(logits: np.ndarray, config: ModelConfig, top_k: int) -> list[tuple[str, float]]:
    """Returns one image's likeliest classes with their probabilities."""
    activation = task_of(config).activation(config)
    if activation is None:
        raise ValueError(f'The task "{config.task}" has no classes. Use `predict` for its outputs.')
    probs, names = probabilities(logits, activation), config.class_names
    best = np.argsort(-logits, kind="stable")[:top_k]
    return [(names[i] if names else str(i), float(probs[i])) for i in best]
