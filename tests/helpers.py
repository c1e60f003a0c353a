"""Tiny models, images and folders for the tests."""

import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import keras
import numpy as np
from PIL import Image

from keras_vit import ViT, data
from keras_vit.models.weights import named_weights

ROOT = Path(__file__).parent.parent
TINY = {
    "image_size": 16,
    "patch_size": 4,
    "hidden_dim": 16,
    "num_layers": 2,
    "num_heads": 2,
    "mlp_dim": 24,
}
QUICK_START = "import gc; gc.disable()\n"  # Collecting takes a fifth of the imports' time.
# These halve the time to compile a tiny model. XLA aborts on a flag that it does not know, so they
# are only for a release that is known to have them.
QUICK_JAX = (
    {"XLA_FLAGS": "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"}
    if metadata.version("jaxlib").startswith("0.10.")
    else {}
)
COLOURS = {"blue": (30, 60, 220), "green": (40, 200, 60), "red": (220, 40, 30)}


def tiny(**settings):
    head = {} if "class_names" in settings else {"num_classes": 3}
    return ViT(**TINY | head | settings)


def trained(model, seed=0):
    """Gives every weight a random value, so that none hides a fault by being zero or one."""
    rng = np.random.default_rng(seed)
    for weight in model.trainable_weights:
        weight.assign(rng.normal(weight.name == "gamma", 0.25, weight.shape).astype("float32"))
    return model


def arrays(model):
    return {name: numpy(weight).astype("float64") for name, weight in named_weights(model).items()}


def numpy(tensor):
    return np.array(keras.ops.convert_to_numpy(tensor))


def pixels(count=2, size=(16, 16), channels=3, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, *size, channels), dtype="uint8")


def photo(height, width, seed=0):
    """A smooth picture, on which two correct resizers agree closely."""
    coarse = Image.fromarray(pixels(1, (6, 6), seed=seed)[0] // 2 + 64)
    return coarse.resize((width, height), Image.Resampling.BICUBIC)


def colour_folder(root, count=8, classes=COLOURS, suffix=".jpg", seed=0):
    """Class folders of noisy images that their colour tells apart."""
    rng = np.random.default_rng(seed)
    for name in classes:
        (root / name).mkdir(parents=True)
        for index in range(count):
            image = np.clip(rng.normal(COLOURS[name], 25, (20, 24, 3)), 0, 255).astype("uint8")
            Image.fromarray(image).save(root / name / f"{index}{suffix}")
    return root


def python(code, *arguments, backend=None, check=True, **environment):
    """Runs code in a fresh process."""
    environment = os.environ | {"KERAS_BACKEND": backend or keras.config.backend()} | environment
    command = [sys.executable, "-c", QUICK_START + code, *map(str, arguments)]
    done = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert not check or done.returncode == 0, done.stderr[-3000:]
    return done


def close(actual, expected, tolerance=1e-5):
    actual = numpy(actual) if keras.ops.is_tensor(actual) else np.asarray(actual)
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


def array_split(images, labels=None, names=(), weights=None, task="classification"):
    targets = data.Targets() if labels is None else data.TARGETS[task](labels, names)
    if task == "classification" and data.is_multi_hot(labels):
        targets = data.Tags(labels, names)
    return data.Split(data.ImageArray(images), targets, weights)
