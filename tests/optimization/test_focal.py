"""Keras's focal losses on `prepare`'s labels, against their definitions."""

import keras
import numpy as np
import pytest
from keras import losses
from scipy import special

from keras_vit import data
from keras_vit.optimization.loss_adapters import _log_odds
from tests.helpers import close, numpy, pixels, tiny, trained

IMAGES = pixels(6)


def categorical(targets, probabilities, alpha=0.25, gamma=2):
    return -(alpha * targets * (1 - probabilities) ** gamma * np.log(probabilities)).sum(-1)


def binary(targets, probabilities, gamma=2):
    of_truth = np.where(targets == 1, probabilities, 1 - probabilities)
    return -((1 - of_truth) ** gamma * np.log(of_truth)).mean(-1)


def evaluated(model, loss, labels):
    model.compile(loss=loss)
    found = model.evaluate(data.prepare((IMAGES, labels), model, 6), verbose=0)[0]
    return found, numpy(model(IMAGES)).astype("float64")


@pytest.mark.any_backend
@pytest.mark.parametrize(
    ("classes", "loss", "expected"),
    [
        (3, "categorical_focal_crossentropy", categorical),
        (
            3,
            losses.CategoricalFocalCrossentropy([0.1, 0.5, 2.0], 1.0),
            lambda *x: categorical(*x, np.array([0.1, 0.5, 2]), 1),
        ),
        (3, losses.binary_focal_crossentropy, binary),
        (2, losses.BinaryFocalCrossentropy(gamma=3.0, from_logits=True), lambda *x: binary(*x, 3)),
        (2, "binary_crossentropy", lambda *x: binary(*x, 0)),
    ],
)
def test_on_a_softmax(classes, loss, expected):
    labels = np.arange(6) % classes
    found, logits = evaluated(trained(tiny(num_layers=1, num_classes=classes)), loss, labels)
    close(found, expected(np.eye(classes)[labels], special.softmax(logits, -1)).mean())


@pytest.mark.any_backend
@pytest.mark.parametrize("outputs", [1, 3])
def test_on_sigmoids(outputs):
    model = trained(tiny(num_layers=1, num_classes=outputs, multi_label=outputs > 1))
    labels = np.random.default_rng(0).integers(0, 2, (6, outputs))
    found, logits = evaluated(model, "binary_focal_crossentropy", labels)
    close(found, binary(labels, special.expit(logits)).mean())


@pytest.mark.parametrize(
    ("classes", "loss", "expected"),
    [(3, "categorical_focal_crossentropy", categorical), (2, "binary_focal_crossentropy", binary)],
)
@pytest.mark.slow_to_compile
def test_on_masks_with_pixels_of_no_class(classes, loss, expected, tmp_path):
    masks = np.random.default_rng(0).integers(0, classes, (6, 16, 16)).astype("uint8")
    masks[:, :5] = 255
    model = trained(tiny(num_layers=1, num_classes=classes, task="segmentation"))
    for layer in (model.get_layer("head").cell_scores, model.get_layer("head").patch_scores):
        layer.kernel.assign(layer.kernel * 0.02)  # Keras clips probabilities at 1e-7.
    found, logits = evaluated(model, loss, masks)
    probabilities = special.softmax(logits[:, 5:], -1)
    close(found, expected(np.eye(classes)[masks[:, 5:]], probabilities).mean(), 1e-4)
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    close(loaded.fit(IMAGES, masks, verbose=0).history["loss"], [found], 1e-4)


def test_log_odds_stay_exact_where_a_probability_rounds_to_one():
    logits = keras.ops.convert_to_tensor(np.array([[60, 0, 0]], "float32"))
    close(_log_odds(logits), [[60 - np.log(2), -60, -60]], 1e-4)
