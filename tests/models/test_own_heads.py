"""`prepare` serves a head of the user's own with the labels that its loss needs."""

import keras
import numpy as np
import pytest

from keras_vit import data
from keras_vit.backend.tf_data import tf
from tests.helpers import close, pixels, tiny, trained


def own(outputs, activation=None):
    vit = trained(tiny(num_layers=1, num_classes=0))
    head = keras.layers.Dense(outputs, activation)
    return keras.Sequential([keras.Input((16, 16, 3)), vit, head])


def test_a_focal_loss_gets_one_hot_labels():
    model, images, labels = own(3, "softmax"), pixels(4), np.array([0, 2, 1, 2])
    too_early = data.prepare((images, labels), model)
    model.compile("sgd", keras.losses.CategoricalFocalCrossentropy())
    with pytest.raises(ValueError, match="Compile the model before `data.prepare`"):
        model.evaluate(too_early, verbose=0)
    right = model.predict_on_batch(images)[range(4), labels]
    loss = model.evaluate(data.prepare((images, labels), model), verbose=0)
    close(loss, np.mean(-0.25 * (1 - right) ** 2 * np.log(right)))


@pytest.mark.any_backend
def test_one_output_takes_numbers_unless_its_loss_is_of_classes():
    model, source = own(1), (pixels(16), np.arange(30, 46))
    model.compile(loss="mae")
    batches = data.prepare(source, model, training=True, seed=0)
    images, ages = next(batches.as_numpy_iterator())
    close(images, source[0][ages - 30], 0)  # None is mirrored.
    model.compile(loss=keras.losses.BinaryCrossentropy(from_logits=True))
    with pytest.raises(ValueError, match="outside the range"):
        data.prepare(source, model)


def test_scaled_pixels_from_tf_data_are_refused_unless_the_model_undoes_that():
    batches = tf.data.Dataset.from_tensors((pixels().astype("float32") / 255, np.arange(2)))
    model = own(2, "softmax")
    undoing = keras.Sequential([keras.Input((16, 16, 3)), keras.layers.Rescaling(255.0), model])
    for each in (model, undoing):
        each.compile("sgd", "sparse_categorical_crossentropy")
    with pytest.raises(ValueError, match="already scaled"):
        model.fit(batches, verbose=0, shuffle=False)
    right = model.predict_on_batch(pixels())[range(2), range(2)]
    close(undoing.evaluate(batches, verbose=0), -np.log(right).mean(), 1e-4)
