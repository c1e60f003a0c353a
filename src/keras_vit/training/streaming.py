"""Runs a model over a split, a batch at a time."""

from collections.abc import Iterator

import keras
import numpy as np

from keras_vit import replicas
from keras_vit.data.lazy import TFDataset


def outputs(
    model: keras.Model, batches: TFDataset, verbose: bool
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yields each batch's images, its labels and the model's outputs."""
    if not isinstance(batches.element_spec, tuple):
        raise ValueError(
            "These images have no labels to measure accuracy against. In a folder, put each "
            "class's images in a folder of its name, or pass a label file."
        )
    progress, size = keras.utils.Progbar(len(batches), verbose=int(verbose)), 0
    for images, labels in batches.as_numpy_iterator():
        size = max(size, len(images))
        found = np.asarray(replicas.forward(model, images.astype("float32"), size), "float32")
        if not np.isfinite(found).all():
            raise FloatingPointError("The model's outputs are NaN or infinite.")
        yield images, labels, found
        progress.add(1)
