"""Test-time augmentation, and the averaging of predictions that ensembles share with it."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from scipy import special

from keras_vit.config import ModelConfig, checks, has_sides
from keras_vit.images import resize
from keras_vit.inference.predict import forward
from keras_vit.tasks import task_of

_CROP_FRACTION = 0.875  # Of each side.
# Each crop's (y, x) offset, from 0 to 1. `None` is the whole image. Each is also mirrored.
_CROPS = (None, (0.5, 0.5), (0, 0), (1, 1), (0, 1), (1, 0))
MOST_VIEWS = 2 * len(_CROPS)


def with_views(model: Any, config: ModelConfig, views: int, batch_size: int, alone: bool) -> Any:
    """Returns what to run in the model's place, or refuses views that its task does not allow."""
    if checks.integer("views", views) == 1:
        return model
    if has_sides(config.class_names):
        raise ValueError(
            "`views` mirrors each image, but this model's classes tell left from right. Use "
            "`views=1`."
        )
    limit = task_of(config).max_views
    if views > limit:
        raise ValueError(
            f"`views` may be at most {limit} for this model. Classes allow {MOST_VIEWS}. A mask "
            "can only be mirrored. Numbers and boxes allow no other view."
        )

    def run(images: np.ndarray) -> np.ndarray:
        predictions = []
        for index in range(views):
            is_mirrored = index % 2 == 1
            view = _cropped(images, _CROPS[index // 2], config)
            if is_mirrored:
                view = view[:, :, ::-1]
            outputs = forward(model, np.ascontiguousarray(view, "float32"), batch_size, alone)
            if is_mirrored and outputs.ndim == 4:  # Mirror the mask back.
                outputs = outputs[:, :, ::-1]
            predictions.append(outputs)
        activation = None if gives_probabilities(model) else task_of(config).activation(config)
        return averaged(predictions, activation)

    return run


def _cropped(images: np.ndarray, offset: Any, config: ModelConfig) -> np.ndarray:
    if offset is None:
        return images
    height, width = size = np.round(np.multiply(images.shape[1:3], _CROP_FRACTION)).astype(int)
    top, left = np.round((images.shape[1:3] - size) * offset).astype(int)
    whole = config.replace(crop_fraction=None)
    return np.stack([resize(x[top : top + height, left : left + width], whole) for x in images])


def averaged(outputs: Sequence[np.ndarray], activation: str | None) -> np.ndarray:
    """Returns the logits of the mean probabilities or, without an activation, the mean."""
    if activation is None:
        return np.mean(outputs, axis=0)
    if activation == "softmax" and outputs[0].shape[-1] > 1:
        return special.logsumexp(special.log_softmax(outputs, axis=-1), axis=0)
    log_positive = special.logsumexp(special.log_expit(outputs), axis=0)
    log_negative = special.logsumexp(special.log_expit(np.negative(outputs)), axis=0)
    return log_positive - log_negative


def gives_probabilities(model: Any) -> bool:
    """Whether a Keras model ends in a softmax or a sigmoid."""
    last = model
    while isinstance(last, keras.Model) and last.layers:
        last = last.layers[-1]
    activations = (keras.activations.softmax, keras.activations.sigmoid)
    return getattr(last, "activation", None) in activations or type(last) is keras.layers.Softmax
