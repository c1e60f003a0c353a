"""Runs a ViT's own layers on every token, and keeps what passes between them."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np

from keras_vit.backend import Tensor
from keras_vit.config import ViTConfig, check_unmerged
from keras_vit.images import each_image, rescale_for, resize, to_uint8
from keras_vit.layers import watching_attention
from keras_vit.models import Encoder, ViT, head_of
from keras_vit.tasks import task_of


class NotApplicableError(ValueError):
    """The model lacks the part that a measure looks at."""


def vit_config(model: Any) -> ViTConfig:
    """Returns the model's config, or says why it cannot be inspected."""
    if not isinstance(model, ViT):
        raise NotApplicableError(
            f"Inspection looks at patches, positions and attention, which a {type(model).__name__} "
            "does not have. Pass a ViT."
        )
    return model.config


def model_inputs(model: ViT, images: Any) -> Iterator[np.ndarray]:
    """Yields each image as the model sees it, and raises if there is none."""
    config, count = vit_config(model), 0
    for pixels in each_image(images, config.channels, rescale_for(config, images)):
        count += 1
        yield resize(pixels, config).astype("float32")
    if not count:
        raise ValueError("There are no images to inspect.")


def one_image(model: ViT, image: Any) -> tuple[np.ndarray, np.ndarray]:
    """Returns a single image's own pixels, for the measures, and those that the model sees."""
    config = vit_config(model)
    found = list(each_image(image, config.channels, rescale_for(config, image)))
    if len(found) != 1:
        raise ValueError(f"This takes one image, but received {len(found)}.")
    # As uint8, the measures will not rescale them a second time.
    return to_uint8(found[0]), resize(found[0], config).astype("float32")


@dataclasses.dataclass
class Trace:
    """One image's tensors, each with a batch axis of 1."""

    embeddings: Tensor
    blocks: list[Tensor]
    attention: list[Tensor]  # Each block's, and then the pooling's if that attends.
    outputs: Tensor


def trace(model: ViT, pixels: np.ndarray, nudges: Sequence[Tensor] = ()) -> Trace:
    """Runs one image. Any `nudges` are added to the attention weights, one to each layer's."""
    check_unmerged(model.config, "Inspection")
    attention: list[Tensor] = []

    def watch(weights: Tensor) -> Tensor:
        if nudges:
            weights = weights + keras.ops.cast(nudges[len(attention)], weights.dtype)
        attention.append(weights)
        return weights

    with watching_attention(watch):
        encoded = Encoder.of(model)(keras.ops.convert_to_tensor(pixels[None]))
    outputs = encoded.features
    for layer in () if task_of(model.config).is_dense else head_of(model):
        outputs = layer(outputs)
    return Trace(encoded.embeddings, encoded.blocks, attention, outputs)


def stacked(tensors: Sequence[Tensor]) -> np.ndarray:
    """Joins a trace's tensors along their batch axis, as float32."""
    return np.concatenate([keras.ops.convert_to_numpy(t).astype("float32") for t in tensors])
