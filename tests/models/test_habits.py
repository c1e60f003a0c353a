"""What Keras users do by habit gives the right result, or a message."""

import json
import zipfile

import keras
import numpy as np
import pytest
import torch

from keras_vit import MaskedPatchModel, ViT, data, evaluation, training
from keras_vit.backend.tf_data import tf
from tests import reference
from tests.helpers import arrays, close, colour_folder, pixels, tiny, trained

IMAGES, LABELS = pixels(6), np.arange(6) % 3
SPARSE = "sparse_categorical_crossentropy"


class Batches(keras.utils.PyDataset):
    def __init__(self, images, labels):
        super().__init__()
        self.images, self.labels = images, labels

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.images[4 * index : 4 * index + 4], self.labels[4 * index : 4 * index + 4]


SOURCES = {
    "tf.data": lambda *arrays: tf.data.Dataset.from_tensor_slices(arrays).batch(4),
    "PyDataset": Batches,
    "generator": lambda *arrays: (Batches(*arrays)[index] for index in range(2)),
    "DataLoader": lambda *arrays: torch.utils.data.DataLoader(list(zip(*arrays, strict=True)), 4),
}


class TestInsideAnotherModel:
    def test_a_loss_on_probabilities_is_refused(self):
        model = keras.Sequential([keras.layers.RandomFlip(), tiny(num_layers=1)])
        model.compile("adam", SPARSE)
        with pytest.raises(Exception, match=r"ends in vit.*Crossentropy\(from_logits=True\)"):
            model.fit(IMAGES, LABELS, verbose=0)
        model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        assert model.fit(IMAGES, LABELS, verbose=0).history["loss"] == [pytest.approx(np.log(3))]

    @pytest.mark.any_backend
    @pytest.mark.parametrize("softmax", [keras.ops.softmax, keras.layers.Softmax()])
    def test_a_softmax_after_it_is_fine(self, softmax):
        images = keras.Input((16, 16, 3))
        model = keras.Model(images, softmax(tiny(num_layers=1)(images)))
        model.compile("adam", SPARSE)
        assert model.evaluate(IMAGES, LABELS, verbose=0) == pytest.approx(np.log(3))

    @pytest.mark.parametrize(
        ("before", "metric", "labels", "message"),
        [
            (keras.layers.Rescaling(1 / 127.5, -1), None, LABELS, "Remove the `Rescaling`"),
            (keras.layers.Normalization(mean=99, variance=999), None, LABELS, "`Normalization`"),
            (keras.layers.Identity(), "auc", LABELS, "metric auc would misread"),
            (keras.layers.Identity(), "accuracy", LABELS + 1, "label 3 is outside"),
        ],
    )
    @pytest.mark.slow_to_compile
    def test_a_mismatch_is_refused(self, before, metric, labels, message):
        images = keras.Input((16, 16, 3))
        model = keras.Model(images, tiny(num_layers=1)(before(images)))
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile("adam", loss, metrics=metric and [metric])
        for _ in range(2):
            with pytest.raises(ValueError, match=message):
                model.evaluate(IMAGES, labels, verbose=0)

    @pytest.mark.slow_to_compile
    def test_a_head_of_numbers_needs_its_scale(self):
        vit, prices = tiny(num_layers=1, task="regression", num_classes=1), LABELS * 1e3 + 500
        model = keras.Sequential([keras.Input((16, 16, 3)), vit])
        model.compile("sgd", "mae")
        with pytest.raises(ValueError, match="scale of its targets"):
            model.fit(IMAGES, prices, verbose=0)
        vit.get_layer("target_scale").adapt(prices)
        loss = model.fit(IMAGES, prices, verbose=0).history["loss"]
        assert loss == [pytest.approx(np.abs(prices - prices.mean()).mean())]


@pytest.mark.parametrize("kind", ["arrays", *SOURCES])
@pytest.mark.slow_to_compile
def test_scaled_pixels_are_refused_and_no_batch_is_lost(kind):
    model, source = trained(tiny(num_layers=1)), SOURCES.get(kind, lambda images, _: images)
    for wrong in (IMAGES / np.float32(255), IMAGES.astype("int32") * 16):
        with pytest.raises(ValueError, match="0 to 255"):
            model.predict(source(wrong, LABELS), verbose=0)
    images = IMAGES.astype("float32")
    images[:4] /= 255  # A whole batch is dark.
    found = model.predict(source(images, LABELS), verbose=0)
    close(found, reference.logits(images, arrays(model), model.config), 1e-4)


@pytest.mark.parametrize("kind", ["arrays", *SOURCES])
def test_a_label_outside_the_head_stops_any_batch_and_the_weights_survive(kind):
    model, labels = trained(tiny(num_layers=1)), np.array([0, 1, 2, 0, 1, 3])
    model.compile(keras.optimizers.SGD(0.0))
    before = arrays(model)
    for loop in (model.fit, model.evaluate):
        given = (SOURCES[kind](IMAGES, labels),) if kind in SOURCES else (IMAGES, labels)
        with pytest.raises(ValueError, match="^The label 3 is outside the range of the head"):
            loop(*given, verbose=0)
        close(arrays(model)["head/kernel"], before["head/kernel"], 0)


@pytest.mark.slow_to_compile
def test_a_late_batch_and_validation_data_are_checked_too():
    model = trained(tiny(num_layers=1))
    model.compile(keras.optimizers.SGD(0.0))
    expected = model.evaluate(IMAGES, LABELS, verbose=0)

    def batches():
        return ((IMAGES, LABELS - (step == 5)) for step in range(9))

    for call in (
        lambda: model.fit(batches(), shuffle=False, verbose=0),
        lambda: model.fit(IMAGES, LABELS, validation_data=batches(), verbose=0),
        lambda: model.train_on_batch(IMAGES, LABELS - 1),
        lambda: model.test_on_batch(IMAGES, {"head": LABELS - 1}),
    ):
        with pytest.raises(ValueError, match="label -1 is outside"):
            call()
        close(model.evaluate(IMAGES, LABELS, verbose=0), expected)


@pytest.mark.any_backend
@pytest.mark.parametrize(
    ("settings", "labels", "message"),
    [
        ({"num_classes": 2}, LABELS / 2, "0.5 is no class index"),
        ({"num_classes": 1}, LABELS * 0.75, "1.5 is outside"),
        ({}, np.eye(4)[[0, 1, 2, 0, 1, 3], :3], "several labels for an image, or none"),
        ({"multi_label": True}, np.eye(3)[LABELS] * 2 - 1, "labels run from 0 to 1"),
        ({"task": "regression", "num_classes": 1}, np.array([1, 2, 3, 4, 5, np.nan]), "is nan"),
    ],
)
def test_other_labels_that_a_head_cannot_learn(settings, labels, message):
    model = tiny(num_layers=1, **settings)
    model.compile()
    with pytest.raises(ValueError, match=message):
        model.evaluate(Batches(IMAGES, labels), verbose=0)


@pytest.mark.any_backend
def test_a_mask_out_of_range_stops_a_late_batch():
    model = tiny(num_layers=1, task="segmentation")
    model.compile()
    batches = ((IMAGES, np.full((6, 16, 16), 3 if step == 7 else 1)) for step in range(9))
    with pytest.raises(ValueError, match="has the value 3"):
        model.evaluate(batches, verbose=0)


@pytest.mark.any_backend
def test_each_loop_looks_at_the_pixels():
    model, scaled = tiny(num_layers=1), (IMAGES / 255).astype("float32")
    masked = MaskedPatchModel(tiny(num_layers=1))
    model.compile()
    masked.compile()
    rescaled = data.prepare((IMAGES, LABELS), model).map(lambda x, y: (x / 255, y))
    for call in (
        lambda: model.fit(scaled, LABELS, verbose=0),
        lambda: model.fit(rescaled, verbose=0),
        lambda: model.fit(IMAGES, LABELS, validation_data=(scaled, LABELS), verbose=0),
        lambda: model.evaluate(scaled, LABELS, verbose=0),
        lambda: model.train_on_batch(scaled, LABELS),
        lambda: model.predict_on_batch(scaled),
        lambda: masked.fit(scaled, verbose=0),
    ):
        with pytest.raises(ValueError, match="0 to 255"):
            call()
    with pytest.raises(ValueError, match="channels last.*Transpose"):
        model.predict(IMAGES.transpose(0, 3, 1, 2))


@pytest.mark.parametrize("settings", [{}, {"lora_rank": 2, "stem": {"depths": ()}}])
@pytest.mark.slow_to_compile
def test_an_h5_file_opens_again(settings, tmp_path):
    model = trained(tiny(class_names=["a", "b", "鳥"], num_layers=1, **settings))
    model.compile(metrics=["accuracy", "auc"])
    model.fit(IMAGES, LABELS, callbacks=keras.callbacks.ModelCheckpoint(tmp_path / "m.h5"))
    loaded = keras.models.load_model(tmp_path / "m.h5")
    close(loaded.evaluate(IMAGES, LABELS), model.evaluate(IMAGES, LABELS))
    keras.saving.save_model(model, tmp_path / "bare.h5")  # This names the class without a package.
    found = ViT.from_preset(tmp_path / "bare.h5")
    assert found.config == model.config
    close(found.predict_on_batch(IMAGES), model.predict_on_batch(IMAGES))


@pytest.mark.slow_to_compile
def test_a_checkpoint_that_a_callback_saves_during_a_run_opens(tmp_path, blank_pictures):
    photos, file = data.load(colour_folder(tmp_path / "photos", 4)), tmp_path / "best.keras"
    saver = keras.callbacks.ModelCheckpoint(file, "val_accuracy", save_best_only=True)
    options = {"epochs": 1, "calibrate": False, "callbacks": [saver], "verbose": 0}
    run = training.train(tiny(num_layers=1), photos, **options)

    with zipfile.ZipFile(file) as new, zipfile.ZipFile(tmp_path / "v1.keras", "w") as old:
        saved = json.loads(new.read("config.json"))
        metric = {"class_name": "WithoutFiller", "registered_name": "WithoutFiller"}
        metric |= {"module": "keras_vit.models.objectives", "config": {"name": "accuracy"}}
        saved["compile_config"]["weighted_metrics"] = [metric]  # As format 1 first had it.
        for name in new.namelist():
            old.writestr(name, json.dumps(saved) if name == "config.json" else new.read(name))
    for model in map(keras.models.load_model, (file, tmp_path / "v1.keras")):
        found = model.evaluate(data.prepare(photos.validation, model), verbose=0)
        close(found, [run.metrics["validation_loss"], run.metrics["validation_accuracy"]])


@pytest.mark.any_backend
class TestEvaluatingBatches:
    @pytest.mark.parametrize("kind", SOURCES)
    @pytest.mark.parametrize("labels", [LABELS, np.eye(3)[LABELS]], ids=["indices", "one_hot"])
    def test_batches_are_not_cropped_again(self, kind, labels):
        model = trained(tiny(num_layers=1, crop_fraction=0.5))
        report = evaluation.evaluate(model, SOURCES[kind](IMAGES, labels))
        logits = reference.logits(IMAGES, arrays(model), model.config)
        assert report.labels.tolist() == LABELS.tolist()
        close(report.confidence, np.exp(logits.max(1)) / np.exp(logits).sum(1))

    @pytest.mark.parametrize("mode", ["int", "categorical"])
    def test_keras_folders_are_matched_by_name_and_resized(self, tmp_path, mode):
        batches = keras.utils.image_dataset_from_directory(
            colour_folder(tmp_path, 2), label_mode=mode, shuffle=False, verbose=False
        )
        model = trained(tiny(num_layers=1, class_names=["red", "x", "blue", "green"]))
        assert evaluation.evaluate(model, batches).labels.tolist() == [2, 2, 3, 3, 0, 0]

    @pytest.mark.parametrize("source", [tuple, lambda arrays: Batches(*arrays)])
    @pytest.mark.parametrize("width", [2, 4])
    def test_one_hot_labels_of_another_width_are_refused(self, source, width):
        with pytest.raises(ValueError, match=f"one-hot over {width} classes, but the model has 3"):
            evaluation.evaluate(trained(tiny()), source((IMAGES, np.eye(width)[LABELS % 2])))

    def test_endless_batches_are_refused(self):
        with pytest.raises(ValueError, match="no end"):
            evaluation.evaluate(trained(tiny()), SOURCES["tf.data"](IMAGES, LABELS).repeat())


@pytest.mark.any_backend
def test_a_validation_generator_loses_no_batch_between_epochs():
    drawn = []

    def batches():
        while True:
            drawn.append(1)
            yield IMAGES, LABELS

    def count(model):
        drawn.clear()
        model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        options = {"validation_data": batches(), "validation_steps": 2, "verbose": 0}
        model.fit(IMAGES, LABELS, epochs=4, **options)
        return len(drawn)

    assert count(tiny(num_layers=1)) == count(keras.Sequential([tiny(num_layers=1)]))


@pytest.mark.any_backend
def test_looking_at_a_loader_draws_no_random_number_and_needs_no_index():
    class Noisy(torch.utils.data.Dataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return IMAGES[index] + np.float32(np.random.rand() + torch.rand(1).item())

    class Stream(torch.utils.data.IterableDataset):
        def __len__(self):
            return 6

        def __iter__(self):
            return iter(IMAGES)

    def seeded(model):
        keras.utils.set_random_seed(1)
        return model.predict(torch.utils.data.DataLoader(Noisy()), verbose=0)

    model = trained(tiny(num_layers=1))
    close(seeded(model), seeded(keras.Sequential([keras.Input((16, 16, 3)), model])), 0)
    assert model.predict(torch.utils.data.DataLoader(Stream(), 3), verbose=0).shape == (6, 3)


def test_scaled_pixels_are_refused_inside_another_model():
    outer = keras.Sequential([keras.layers.RandomFlip(), tiny(num_layers=1)])
    outer.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    with pytest.raises(ValueError, match="already scaled"):
        outer.fit(IMAGES / np.float32(255), LABELS, verbose=0)


@pytest.mark.filterwarnings("error:Skipping variable loading")
def test_a_compiled_model_that_has_not_trained_loads_quietly_and_trains(tmp_path):
    model = tiny(num_layers=1)
    model.compile()
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    loaded.fit(IMAGES, LABELS, verbose=0)
    loaded.save(tmp_path / "model.keras")
    assert int(keras.models.load_model(tmp_path / "model.keras").optimizer.iterations.numpy()) == 1


@pytest.mark.any_backend
def test_a_file_opens_even_with_a_metric_that_compile_refuses(tmp_path):
    model = tiny(num_layers=1, multi_label=True)
    top = keras.metrics.TopKCategoricalAccuracy(2)
    keras.Model.compile(model, "adam", training.CrossEntropy("sigmoid"), metrics=[top])
    model.fit(IMAGES, np.eye(3)[LABELS], verbose=0)
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    with pytest.raises(ValueError, match="saved with a loss or a metric that misreads it"):
        loaded.evaluate(IMAGES, np.eye(3)[LABELS], verbose=0)
    loaded.compile(loaded.optimizer)
    loaded.fit(IMAGES, np.eye(3)[LABELS], verbose=0)
    assert int(loaded.optimizer.iterations.numpy()) == 2
