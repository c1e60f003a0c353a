"""A model and data that do not belong together give no score and no answer."""

import keras
import numpy as np
import pytest
import torch

from keras_vit import Ensemble, data, evaluation, inspection
from keras_vit.data.targets.class_labels import places_by_name
from tests.helpers import array_split, close, colour_folder, numpy, pixels, tiny, trained

pytestmark = pytest.mark.any_backend
IMAGES = pixels(12)


def small(**settings):
    return tiny(num_layers=1, **settings)


def named(names):
    return array_split(IMAGES, np.arange(12) % len(names), names)


class TestClasses:
    def test_only_case_and_spacing_may_differ(self):
        known = ["Sea Lion", "A-", "A+", "b", "B", "1 2", "-3"]
        wanted = ["sea_lion", "a-", "A", "B", "12", "3"]
        assert places_by_name(wanted, known) == [0, 1, None, 4, None, None]
        assert places_by_name(["cat", "Cat"], ["CAT"]) == [None, None]

    def test_other_classes_are_predicted_but_not_scored(self):
        model, split = trained(small(class_names=["x", "y", "z"])), named(["ok", "bad"])
        with pytest.raises(ValueError, match="pass the split itself to `predict`"):
            data.prepare(split, model)
        close(model.predict(split, verbose=0), numpy(model(IMAGES)))
        with pytest.raises(ValueError, match="3 unnamed classes and the data has 2"):
            data.prepare(split, small())

    def test_one_output_is_for_the_class_that_it_names(self):
        [(_, labels)] = data.prepare(named(["bad", "ok"]), small(class_names=["Bad"]))
        assert labels.numpy().tolist() == [1, 0] * 6

    def test_numbered_classes_need_names_which_fit_gives(self):
        model, split = trained(small(num_classes=11)), named(list(map(str, range(11))))
        model.compile()
        batches = data.prepare(split, model)
        for score in (lambda: evaluation.evaluate(model, split), lambda: model.evaluate(batches)):
            with pytest.raises(ValueError, match="10 before 2"):
                score()
        model.fit(data.prepare(named(sorted(split.class_names)), model), verbose=0)
        assert evaluation.evaluate(model, split).labels.tolist()[:4] == [0, 1, 3, 4]

    @pytest.mark.parametrize("reader", ["int", "categorical", "DataLoader"])
    def test_other_libraries_readers_are_matched_by_name(self, reader, tmp_path):
        options = {"image_size": (16, 16), "shuffle": False, "verbose": False}
        mode = "categorical" if reader == "categorical" else "int"
        batches = keras.utils.image_dataset_from_directory(
            colour_folder(tmp_path, 2), label_mode=mode, **options
        )
        [(images, labels)] = batches.as_numpy_iterator()
        if reader == "DataLoader":
            folder = torch.utils.data.TensorDataset(torch.tensor(images), torch.tensor(labels))
            folder.classes = batches.class_names
            batches = torch.utils.data.DataLoader(torch.utils.data.Subset(folder, range(6)), 4)
        model = trained(small(class_names=["Red", "pink", "Blue", "Green"]))
        model.compile()
        expected = model.evaluate(images, np.array([2, 2, 3, 3, 0, 0]), verbose=0)
        close(model.evaluate(batches, verbose=0), expected)
        (other := small(class_names=["a", "b", "c"])).compile()
        with pytest.raises(ValueError, match="classes that the model does not"):
            other.fit(batches)


class TestTargets:
    def test_another_target_is_refused(self):
        split = array_split(IMAGES, np.arange(12.0)[:, None], ["Weight"], task="regression")
        model = trained(small(task="regression", class_names=["height"]))
        with pytest.raises(ValueError, match="predicts 'height'.*'Weight'"):
            evaluation.evaluate(model, split)
        renamed = model.reconfigure(rename_classes={"height": "weight"})
        assert evaluation.evaluate(renamed, split).labels.ravel().tolist() == list(range(12))

    def test_what_float32_cannot_tell_apart_is_refused(self):
        model, latitudes = small(task="regression", num_classes=1), 48.8566 + np.arange(12) * 1e-6
        model.compile()
        for call in (
            lambda: model.fit(IMAGES, latitudes),
            lambda: model.fit(batch for batch in [(IMAGES, latitudes)]),
            lambda: data.prepare((IMAGES, latitudes), model),
        ):
            with pytest.raises(ValueError, match="float32.*Subtract a constant such as 48.8566"):
                call()
        model.fit(IMAGES, 2000 + np.arange(12), verbose=0)
        assert model.estimate(IMAGES).mean() == pytest.approx(2005.5, abs=0.5)

    def test_a_metric_of_classes_is_refused(self):
        with pytest.raises(ValueError, match="accuracy is for classes"):
            small(task="regression", num_classes=1).compile(metrics=["accuracy"])


@pytest.mark.parametrize("task", ["classification", "multi_label", "regression", "segmentation"])
def test_sample_weights_are_refused_unless_they_are_equal(task):
    model = trained(small(task=task))
    shape = {"classification": (12,), "segmentation": (12, 16, 16)}.get(task, (12, 3))
    labels = np.random.default_rng(0).integers(0, 2, shape)
    with pytest.raises(ValueError, match="sample weights"):
        evaluation.evaluate(model, (IMAGES, labels, np.repeat([1, 2], 6)), batch_size=6)
    assert evaluation.evaluate(model, (IMAGES, labels, np.full(12, 2))).examples == 12


class TestUntrainedHeads:
    @pytest.mark.parametrize(
        ("settings", "method"),
        [
            ({"head_bias": -2.0, "pre_logits_dim": 4}, "classify"),
            ({"task": "regression"}, "estimate"),
            ({"task": "segmentation"}, "segment"),
        ],
    )
    def test_they_give_no_answer(self, settings, method):
        blank = small(class_names=["a", "b"], **settings)
        learned = trained(blank.reconfigure())
        for model in (blank, Ensemble([learned, blank])):
            with pytest.raises(ValueError, match="never trained, so"):
                getattr(model, method)(IMAGES)
        grown = learned.reconfigure(class_names=["b", "new"], keep_classes=True)
        with pytest.raises(ValueError, match="never trained for 'new'"):
            getattr(grown, method)(IMAGES)

    def test_they_are_neither_scored_nor_explained(self):
        blank = small()
        for model in (blank, Ensemble([blank]), keras.Sequential([blank.input, blank])):
            with pytest.raises(ValueError, match="never trained"):
                evaluation.evaluate(model, (IMAGES, np.arange(12) % 3))
        with pytest.raises(ValueError, match="never trained"):
            inspection.class_map(blank, IMAGES[0])

    def test_a_class_added_to_a_zero_shot_head_is_untrained(self):
        model = trained(small(class_names=["a", "b"], cosine_head=True))
        with pytest.raises(ValueError, match="never trained for 'c'"):
            model.reconfigure(class_names=["a", "b", "c"], keep_classes=True).classify(IMAGES)


@pytest.mark.parametrize("task", ["classification", "multi_label", "regression", "segmentation"])
def test_images_without_labels_cannot_be_evaluated(task):
    with pytest.raises(ValueError, match="no labels"):
        evaluation.evaluate(trained(tiny(task=task, num_classes=3)), IMAGES)


@pytest.mark.parametrize(
    ("task", "metric", "shape"),
    [("multi_label", "accuracy", (3,)), ("segmentation", "mean_iou", (16, 16))],
)
def test_early_stopping_knows_that_higher_is_better(task, metric, shape):
    model, stopping = tiny(task=task, num_classes=3), keras.callbacks.EarlyStopping(metric)
    model.compile()
    labels = np.random.default_rng(0).integers(0, 2, (len(IMAGES), *shape))
    model.fit(IMAGES, labels, callbacks=[stopping], verbose=0)
    assert stopping.monitor_op(1.0, 0.0)
