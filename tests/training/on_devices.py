"""What test_devices.py runs in a fresh process, on simulated devices or as one of two hosts."""

import json
import os
import signal
import sys
import warnings
from pathlib import Path

import keras
import numpy as np
import pytest

from keras_vit import data, training
from keras_vit.backend import replicas
from tests.helpers import array_split, pixels, tiny, trained
from tests.scenes import scenes
from tests.training.shared_disk import cache_absence

NAMES = ["a", "b", "c"]


def split(count):
    images = pixels(count, (8, 8), seed=count)
    images[:, 0, 0, 0] = np.arange(count) % 256  # Names each image.
    return array_split(images, np.arange(count) % 3, NAMES)


def new_model(**settings):
    settings = {"image_size": 8, "num_layers": 1, "class_names": NAMES} | settings
    return trained(tiny(**settings))


def flat(model):
    return np.concatenate([replicas.to_host(weight).ravel() for weight in model.weights]).tolist()


def fit():
    """Five updates, the last on a short batch, and then 1,003 images in batches of 251."""
    model = new_model()
    optimizer = training.MomentumSGD(0.1, clip_norm=0.5, weight_decay=0.1)
    model.compile(optimizer, metrics=["accuracy", keras.metrics.SparseTopKCategoricalAccuracy(2)])
    batches = data.prepare(split(75), model, 16, training=True, augment=[], seed=0)
    # Keras peeks at a data set more often on some devices, and each pass has another order.
    batches = batches.cache()
    seen = [int(image[0, 0, 0]) for x, *rest in batches for image in np.array(x)[counted(x, rest)]]
    model.fit(batches, class_weight={1: 2.0}, verbose=0)
    many = data.prepare(split(1003), model, 251)
    return {
        "weights": flat(model),
        "predictions": model.predict(many, verbose=0).tolist(),
        "metrics": model.evaluate(many, verbose=0),
        "seen": seen,
    }


def counted(images, rest):
    return np.array(rest[1]) > 0 if len(rest) > 1 else np.ones(len(images), bool)


def run(output, **options):
    dataset = data.Dataset("made up", NAMES, split(43), split(11), split(13))
    settings = {"epochs": 2, "optimizer": "sgd", "learning_rate": 0.05, "averaging": 0.5}
    done = training.train(new_model(), dataset, output=output, verbose=0, **settings | options)
    losses = [*done.history["loss"], *done.history["val_loss"], done.metrics["test_loss"]]
    return {"weights": flat(done.model), "metrics": losses}


def other_tasks(_folder=None):
    """A run on numbers and one on masks, each with short last batches."""
    images, masks = scenes(16, (8, 8))
    found = {}
    for task, labels in (("regression", images[:, 0, 0] / 255), ("segmentation", masks)):
        parts = (
            array_split(images[cut], labels[cut], NAMES, task=task)
            for cut in (slice(11), slice(11, 16))
        )
        dataset = data.Dataset("made up", NAMES, *parts)
        settings = {"epochs": 1, "batch_size": 8, "optimizer": "sgd", "learning_rate": 0.01}
        with warnings.catch_warnings(action="ignore"):
            done = training.train(new_model(task=task), dataset, verbose=0, **settings)
        figures = [values[0] for name, values in sorted(done.history.items()) if name != "seconds"]
        found[task] = [*flat(done.model), *figures]
    return found


def small_models(folder):
    """A student of both kinds of targets, and a masked autoencoder."""
    dataset = data.Dataset("made up", NAMES, split(11), split(5))
    settings = {"epochs": 1, "batch_size": 8, "optimizer": "sgd", "learning_rate": 0.05}
    teacher = trained(new_model(image_size=12), 1)
    taught = settings | {"teacher": teacher, "unlabelled": split(9), "augment": ["flip"]}
    found = {}
    for recipe in ("distill", "distill_once"):
        done = training.train(new_model(), dataset, recipe, Path(folder, recipe), **taught)
        figures = [done.metrics[name] for name in ("validation_loss", "agreement")]
        found[recipe] = [*flat(done.model), *figures, *done.history["loss"]]
    # Each device draws masks of its own, so only the loss's size can be compared.
    done = training.train(new_model(), dataset, "mae", Path(folder, "mae"), **settings)
    return {"students": found, "autoencoder": done.history["loss"] + done.history["val_loss"]}


def small_models_on_hosts(folder):
    training.setup_devices(verbose=False)  # JAX must join its cluster before a model is built.
    return small_models(folder)


def largest_share():
    """The most that one device holds of a model's weights and optimiser state."""
    model = new_model(hidden_dim=128, mlp_dim=512)
    model.compile()
    model.train_on_batch(pixels(8, (8, 8)), np.arange(8) % 3)
    values = [variable.value for variable in (*model.weights, *model.optimizer.variables)]
    held = np.sum([[shard.data.nbytes for shard in v.addressable_shards] for v in values], axis=0)
    return held.max() / sum(value.nbytes for value in values)


def refusal(action):
    try:
        action()
    except ValueError as error:
        return str(error)


def eight_jax_devices(folder):
    found = {"default": run(folder, device_batch_size=1, steps_per_execution=4)}
    found["left"] = keras.distribution.distribution()
    for layout in ("data", "sharded", "tensor"):
        found[layout] = {"said": str(training.setup_devices(layout, verbose=False)), **fit()}
        found[layout]["share"] = 1 if layout == "data" else largest_share()
    model = new_model()
    model.compile()
    found["refusals"] = [
        refusal(lambda: data.prepare(split(9), model, 10, training=True)),
        refusal(lambda: model.fit(pixels(9, (8, 8)), np.zeros(9, int), verbose=0)),
        refusal(lambda: training.setup_devices("tensor", model_devices=3)),
    ]
    found["one"] = model.classify(pixels(1))
    return found


def two_tensorflow_devices(folder):
    found = {"default": run(folder, device_batch_size=4)}
    found["left"] = replicas.strategy()
    found["data"] = {"said": str(training.setup_devices(verbose=False)), **fit()}

    model = new_model(float_range=(0, 255), dtype="mixed_float16")
    model.compile()
    before, images = flat(model), np.full((2, 8, 8, 3), 100.0, "float32")
    images[1] = np.inf  # Only the second replica overflows.
    model.fit(images, np.arange(2), shuffle=False, verbose=0)
    found["overflow_skipped"] = flat(model) == before
    return found


def host(folder, layout, dies):
    class Die(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            if dies == "yes" and batch == 1 and replicas.hosts()[0] == 1:
                os.kill(os.getpid(), signal.SIGKILL)

    class Starts(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            steps.append(self.params["steps"])

    steps = []
    said = str(training.setup_devices(layout, verbose=False))
    cache_absence(pytest.MonkeyPatch(), folder, 3600, lambda: replicas.hosts()[0])
    found = {"default": run(folder, callbacks=[Die(), Starts()], checkpoint_minutes=0)}
    return found | {"steps": steps, "data": {"said": said, **fit()}}


def main():
    if keras.config.backend() == "tensorflow":
        import tensorflow as tf

        parts = [tf.config.LogicalDeviceConfiguration()] * 2
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], parts)
    found = globals()[sys.argv[1]](*sys.argv[2:])
    Path(sys.argv[2], f"host_{replicas.hosts()[0]}.json").write_text(json.dumps(found))
