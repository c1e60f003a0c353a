"""What `keras-vit check` reports: the installation, the devices, and whether they train."""

import platform
import tempfile
from collections.abc import Iterator
from importlib import metadata
from typing import Any

import numpy as np

from keras_vit import data
from keras_vit.backend import Placement
from keras_vit.data import tfds
from keras_vit.models import ViT
from keras_vit.training.train import train

_PACKAGES = (
    *("keras-vit", "keras", "jax", "jaxlib", "jax-cuda12-plugin", "jax-cuda13-plugin", "libtpu"),
    *("tensorflow", "tensorflow-cpu", "tensorflow-tpu", "torch", "tensorflow-datasets"),
    *("tensorflow-metadata", "protobuf", "numpy"),
)


def lines() -> Iterator[str]:
    """Yields each finding as soon as it is known, and raises at the first fault."""
    yield f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    for name in _PACKAGES:
        for distribution in metadata.distributions(name=name):
            yield f"{name} {distribution.version}"
            break
    placement = Placement.for_run(None)
    yield str(placement)
    yield _small_run(placement.devices.count)
    tfds.library()
    yield "TFDS imports."


def _small_run(devices: int) -> str:
    """Exercises what differs between devices: odd token counts, accumulation, rematerialisation."""
    labels, names = np.arange(32) % 2, ["dark", "light"]
    noise = np.random.default_rng(0).integers(0, 96, (32, 16, 16, 3))
    images = (noise + 160 * labels[:, None, None, None]).astype("uint8")
    size: dict[str, Any] = {
        "image_size": 16,
        "patch_size": 8,
        "hidden_dim": 64,
        "num_layers": 2,
        "num_heads": 1,
    }
    batches: dict[str, Any] = {
        "batch_size": 8 * devices,
        "device_batch_size": 4,
        "rematerialize": True,
    }
    with tempfile.TemporaryDirectory() as folder:
        dataset = data.Dataset(
            "a check", names, data.Split(data.ImageArray(images), data.Classes(labels, names))
        )
        model = ViT(class_names=names, **size)
        train(model, dataset, output=folder, epochs=3, learning_rate=1e-3, verbose=0, **batches)
        reloaded = ViT.from_preset(folder)
    before, after = (m.predict(images, verbose=0) for m in (model, reloaded))
    if not np.array_equal(before.argmax(axis=1), labels):
        raise FloatingPointError("A small model failed to tell dark images from light ones.")
    if not np.allclose(before, after, atol=0.01):
        raise FloatingPointError("A small model gives other outputs once it is saved and loaded.")
    return "A small model learned, was saved, and gives the same outputs when loaded."
