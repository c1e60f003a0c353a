"""Runs a model over labelled batches."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np

from keras_vit.backend import replicas
from keras_vit.config import warn
from keras_vit.images import as_array


def outputs(
    model: keras.Model, batches: Iterable[Any], verbose: bool
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yields each batch's images, its labels and the model's outputs."""
    total, size = None, 0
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
        if weights is not None and not size:
            warn("Each image counts once here, whatever its sample weight.")
        images, size = as_array(images), max(size, len(images))
        found = np.asarray(replicas.forward(model, images.astype("float32"), size), "float32")
        if not np.isfinite(found).all():
            raise FloatingPointError("The model's outputs are NaN or infinite.")
        yield images, as_array(labels), found
        progress.add(1)
