"""Turns a masked autoencoder's predictions back into pictures."""

from typing import NamedTuple

import keras
import numpy as np

from keras_vit.backend import replicas
from keras_vit.config import ViTConfig

EPSILON = 1e-6  # Beside a patch's variance.
BATCH = 16
_GREY = 128


class Reconstruction(NamedTuple):
    """Three versions of each image, as `(images, height, width, channels)` from 0 to 255.

    Example:
        >>> autoencoder.reconstruct("cat.jpg").restored.shape  # doctest: +SKIP
        (1, 224, 224, 3)
    """

    original: np.ndarray
    masked: np.ndarray
    restored: np.ndarray


def reconstructed(autoencoder: keras.Model, images: np.ndarray) -> Reconstruction:
    """Hides and restores images that already have the model's size."""
    original, config = images.astype("float32"), autoencoder.config
    masked, restored = original.copy(), original.copy()
    for start in range(0, len(original), BATCH):
        part = slice(start, start + BATCH)
        found = replicas.forward(autoencoder, original[part], BATCH, alone=True)
        hidden = np.repeat(found["hidden"][..., None], config.patch_size**2, axis=-1)
        is_hidden = _as_images(hidden, config) > 0
        masked[part] = np.where(is_hidden, _GREY, original[part])
        painted = _as_pixels(autoencoder, found["predictions"], original[part])
        restored[part] = np.where(is_hidden, painted, original[part])
    return Reconstruction(original, masked, restored)


def _as_pixels(autoencoder: keras.Model, predictions: np.ndarray, images: np.ndarray) -> np.ndarray:
    """Undoes each patch's normalisation, and then the model's."""
    config = autoencoder.config
    if autoencoder.decoder.settings.normalize_pixels:
        true = replicas.to_host(autoencoder.exact_patches(autoencoder.exact_pixels(images)))
        spread = np.sqrt(true.var(axis=-1, ddof=1, keepdims=True) + EPSILON)
        predictions = predictions * spread + true.mean(axis=-1, keepdims=True)
    pixels = 255 * (_as_images(predictions, config) * config.std + config.mean)
    is_repeated = pixels.shape[-1] != config.channels  # Grey, for weights that read RGB.
    return np.clip(pixels.mean(axis=-1, keepdims=True) if is_repeated else pixels, 0, 255)


def _as_images(patches: np.ndarray, config: ViTConfig) -> np.ndarray:
    """Lays `(batch, patches, values)` out as images."""
    (rows, columns), size = config.grid, config.patch_size
    cells = patches.reshape(len(patches), rows, columns, size, size, -1).swapaxes(2, 3)
    return cells.reshape(len(patches), rows * size, columns * size, -1)
