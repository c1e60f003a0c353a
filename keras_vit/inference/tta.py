"""Averages the answers of several models, or of one model on several views of each image."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from scipy import special

from keras_vit.config import ModelConfig, checks, has_sides
from keras_vit.images import resize
from keras_vit.inference.predict import forward
from keras_vit.tasks import task_of

_KEPT = 0.875  # Of each side, by a crop.
# Where each crop lies, down and across. Each comes as it is and then mirrored.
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
    if views > (most := task_of(config).max_views):
        raise ValueError(
            f"`views` may be at most {most} for this model. Classes allow {MOST_VIEWS}. A mask can "
            "only be mirrored. Any other view may change a number."
        )

    def run(images: np.ndarray) -> np.ndarray:
        found = []
        for index in range(views):
            seen = _cropped(images, _CROPS[index // 2], config)
            seen = np.ascontiguousarray(seen[:, :, ::-1] if index % 2 else seen, "float32")
            outputs = forward(model, seen, batch_size, alone)
            found.append(outputs[:, :, ::-1] if index % 2 and outputs.ndim == 4 else outputs)
        return averaged(
            found, None if gives_probabilities(model) else task_of(config).activation(config)
        )

    return run


def _cropped(images: np.ndarray, place: Any, config: ModelConfig) -> np.ndarray:
    if place is None:
        return images
    height, width = size = np.round(np.multiply(images.shape[1:3], _KEPT)).astype(int)
    top, left = np.round((images.shape[1:3] - size) * place).astype(int)
    whole = config.replace(crop_fraction=None)
    return np.stack([resize(x[top : top + height, left : left + width], whole) for x in images])


def averaged(outputs: Sequence[np.ndarray], activation: str | None) -> np.ndarray:
    """Returns the logits of the mean probabilities or, without an activation, the mean."""
    if activation is None:
        return np.mean(outputs, axis=0)
    if activation == "softmax" and outputs[0].shape[-1] > 1:
        return special.logsumexp(special.log_softmax(outputs, axis=-1), axis=0)
    yes, no = (
        special.logsumexp(special.log_expit(x), axis=0) for x in (outputs, np.negative(outputs))
    )
    return yes - no


def gives_probabilities(model: Any) -> bool:
    """Whether a Keras model ends in a softmax or a sigmoid."""
    last = model
    while isinstance(last, keras.Model) and last.layers:
        last = last.layers[-1]
    squashing = (keras.activations.softmax, keras.activations.sigmoid)
    return getattr(last, "activation", None) in squashing or type(last) is keras.layers.Softmax
