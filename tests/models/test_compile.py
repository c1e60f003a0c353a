import keras
import numpy as np
import pytest
from scipy import special

from keras_vit import data, training
from keras_vit.backend.tf_data import tf
from keras_vit.training import CrossEntropy
from tests import reference
from tests.helpers import array_split, arrays, close, numpy, pixels, tiny, trained

LABELS = np.array([0, 2, 1, 2])
ONE_HOT = np.eye(3, dtype="float32")[LABELS]


@pytest.fixture(scope="module")
def model():
    return trained(tiny())


@pytest.mark.parametrize(
    ("loss", "labels"),
    [
        (None, LABELS),
        (None, LABELS[:, None]),
        (None, ONE_HOT),
        ("sparse_categorical_crossentropy", LABELS),
        (["SparseCategoricalCrossentropy"], LABELS),
        ("categorical_crossentropy", ONE_HOT),
    ],
)
def test_losses_read_logits(model, loss, labels):
    model.compile(loss=loss)
    logits = reference.logits(pixels(4), arrays(model), model.config)
    assert model.evaluate(pixels(4), labels, verbose=0, return_dict=True) == {
        "loss": pytest.approx(-special.log_softmax(logits, 1)[range(4), LABELS].mean(), abs=1e-5),
        "accuracy": np.mean(logits.argmax(1) == LABELS),
    }


@pytest.mark.parametrize("metrics", ["metrics", "weighted_metrics"])
def test_one_output_is_a_sigmoid(metrics):
    model = tiny(num_classes=1, head_bias=0.2)  # Above 0 as a logit, below 0.5 as a probability.
    model.compile(loss="binary_crossentropy", **{metrics: ["accuracy"]})
    loss, accuracy = model.evaluate(pixels(), np.ones((2, 1)), verbose=0)
    assert (loss, accuracy) == (pytest.approx(-np.log(special.expit(0.2))), 1)


@pytest.mark.parametrize("kind", ["softmax", "sigmoid"])
def test_smoothed_losses(kind):
    logits = np.random.default_rng(0).normal(size=(4, 3)).astype("float32") * 3
    targets = 0.9 * ONE_HOT + 0.1 / 3
    terms = {
        "softmax": targets * special.log_softmax(logits, 1),
        "sigmoid": targets * special.log_expit(logits) + (1 - targets) * special.log_expit(-logits),
    }
    loss = CrossEntropy(kind, label_smoothing=0.1)(LABELS, logits)
    assert float(loss) == pytest.approx(-terms[kind].sum(1).mean(), abs=1e-5)


@pytest.mark.parametrize(
    "loss",
    [
        keras.losses.SparseCategoricalCrossentropy(),
        keras.losses.CategoricalCrossentropy(),
        keras.losses.categorical_crossentropy,
        {"head": keras.losses.BinaryCrossentropy()},
    ],
)
@pytest.mark.any_backend
def test_losses_on_probabilities_are_refused(model, loss):
    with pytest.raises(ValueError, match=r"Write `loss=keras.losses.\w+\(from_logits=True\)`"):
        model.compile(loss=loss)


def test_wrong_batches_point_to_prepare(model):
    model.compile()
    images = pixels(4, (20, 20))
    dataset = tf.data.Dataset.from_tensor_slices((pixels(4), LABELS))  # Not batched.
    for call in (
        lambda: model.fit(images, LABELS, verbose=0),
        lambda: model.fit(pixels(4), LABELS, validation_data=(images, LABELS), verbose=0),
        lambda: model.evaluate(dataset, verbose=0),
        lambda: model.predict(images, verbose=0),
        lambda: model(images),
        lambda: model.fit(data.load().train),
    ):
        with pytest.raises(ValueError, match="data.prepare"):
            call()


@pytest.mark.any_backend
def test_a_model_without_a_head_says_so():
    model = tiny(num_classes=0)
    model.compile()
    with pytest.raises(ValueError, match="no head to train"):
        model.fit(pixels(), np.arange(2), verbose=0)


def test_the_default_rate_warms_up_and_decays_over_each_fit():
    model, rates = tiny(num_layers=1, num_classes=2), []
    for layer in model.layers[:-1]:
        layer.trainable = False
    model.compile(loss=lambda _, logits: logits[:, 0], metrics=[])  # Adam moves by just its rate.

    class Record(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            rates.append(-numpy(self.model.get_layer("head").bias)[0])

    for _ in range(2):
        model.fit(pixels(1).repeat(10, 0), np.zeros(10), 1, 2, verbose=0, callbacks=[Record()])
    shape = [1 / 3, 2 / 3, *(1 + np.cos(np.pi * np.arange(18) / 18)) / 2]
    close(np.diff([0, *rates]) / (5 * 3e-4), shape * 2, 1e-3)


@pytest.mark.any_backend
def test_callbacks_can_watch_accuracy_and_change_the_rate():
    model = tiny(num_layers=1)
    model.compile()
    callbacks = [
        keras.callbacks.EarlyStopping("accuracy", min_delta=2),
        keras.callbacks.LearningRateScheduler(lambda *_: 0.5),
    ]
    history = model.fit(pixels(4), LABELS, epochs=9, callbacks=callbacks, verbose=0).history
    assert history["learning_rate"] == [0.5, 0.5]


def rates_seen(*callbacks, epochs=4):
    """Returns the rate that each update reported and the one that it took, and the history."""
    model, reported, biases = tiny(num_layers=1, num_classes=2), [], [0]
    for layer in model.layers[:-1]:
        layer.trainable = False
    model.compile(loss=lambda _, logits: logits[:, 0], metrics=[])

    class Record(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            reported.append(float(numpy(self.model.optimizer.learning_rate)))

        def on_train_batch_end(self, batch, logs=None):
            biases.append(-numpy(self.model.get_layer("head").bias)[0])

    data = (pixels(1).repeat(5, 0), np.zeros(5))
    history = model.fit(*data, 1, epochs, 0, [*callbacks, Record()]).history
    close(np.diff(biases) / 5, reported, 1e-6)
    return np.array(reported), history, model


def test_the_logged_rate_is_the_one_that_is_taken():
    reported, history, model = rates_seen(keras.callbacks.ReduceLROnPlateau("loss"))
    shape = [1 / 3, 2 / 3, *(1 + np.cos(np.pi * np.arange(19) / 18)) / 2]
    close(reported / 3e-4, shape[:20], 1e-4)
    close(np.divide(history["learning_rate"], 3e-4), shape[5::5], 1e-4)
    assert numpy(model.optimizer.learning_rate) == pytest.approx(3e-4)


def test_a_callback_that_sets_the_rate_is_in_charge():
    halving = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
    close(rates_seen(halving, epochs=2)[0], [1.5e-4] * 5 + [0.75e-4] * 5, 1e-9)
    once = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: once.model.optimizer.learning_rate.assign(1e-3)
    )
    close(rates_seen(once, epochs=2)[0][5:], [1e-3] * 5, 1e-9)


def test_the_next_fit_keeps_a_callbacks_cut_but_not_the_annealing():
    stuck = keras.callbacks.ReduceLROnPlateau("loss", 0.5, patience=3, min_delta=9)
    assert numpy(rates_seen(stuck, epochs=5)[2].optimizer.learning_rate) == pytest.approx(1.5e-4)


def test_frozen_layers_stay_frozen_in_a_saved_model(tmp_path):
    model = tiny(num_layers=1)
    model.get_layer("embedding").trainable = model.get_layer("block_0").mlp.trainable = False
    model.compile()
    model.fit(pixels(4), LABELS, verbose=0)
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert [w.path for w in loaded.trainable_weights] == [w.path for w in model.trainable_weights]
    assert numpy(loaded.optimizer.iterations) == 1


@pytest.mark.any_backend
def test_a_frozen_model_says_so_and_a_new_head_on_it_trains():
    model = tiny(trainable=False)
    model.compile()
    with pytest.raises(ValueError, match="no trainable weights"):
        model.fit(pixels(4), LABELS)
    probe = model.reconfigure(num_classes=4)
    assert [w.path for w in probe.trainable_weights] == ["head/kernel", "head/bias"]


@pytest.mark.any_backend
def test_a_config_without_a_list_of_frozen_weights_keeps_loras_base_frozen():
    model = type(tiny()).from_config(tiny(num_layers=1, lora_rank=2).config.to_dict())
    names = [weight.name for weight in model.trainable_weights]
    assert sorted(names) == ["bias", "down", "down", "kernel", "up", "up"]


@pytest.mark.skipif(keras.config.backend() != "tensorflow", reason="The warning is TensorFlow's")
@pytest.mark.parametrize("job", ["classify", "train"])
def test_a_new_model_brings_no_warning_of_retracing(job, monkeypatch, caplog, blank_pictures):
    from tensorflow.python.eager.polymorphic_function import polymorphic_function

    # TensorFlow warns twice in a process, from the fifth tracing on. Here it warns of every one.
    monkeypatch.setattr(polymorphic_function, "FREQUENT_TRACING_WARNING_THRESHOLD", 1)
    monkeypatch.setattr(
        polymorphic_function, "FREQUENT_TRACING_WARNING_MAX_WARNING_PER_DETECTOR", 10**6
    )
    model = trained(tiny(num_layers=1, class_names=["a", "b"]))
    if job == "classify":
        model.classify(pixels())
    else:
        split = array_split(pixels(2), np.arange(2), ["a", "b"])
        training.train(model, data.Dataset("two", ["a", "b"], split, split), epochs=1, verbose=0)
    assert "retracing" not in caplog.text
    model.make_predict_function(force=True)
    model.predict_on_batch(pixels())
    assert "retracing" in caplog.text
