"""A run's temperature: its fit, its place in the head, and the metrics that depend on it."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import special
from sklearn import linear_model, metrics

from keras_vit import ViT, data, evaluation, training
from keras_vit.training import calibration, folds, report_page
from tests import scenes
from tests.helpers import array_split, arrays, close, pixels, tiny, trained

pytestmark = [
    pytest.mark.any_backend,
    pytest.mark.usefixtures("blank_pictures"),
    pytest.mark.filterwarnings("ignore:The run ends at"),
]
STILL = {"epochs": 1, "learning_rate": 1e-12, "verbose": 0}  # Only calibration changes the model.
NAMES = list("abc")


def true_logits(count, classes, margin, seed=0):
    """Returns the exact log-odds of Gaussian classes, with their labels."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(classes, size=count)
    return margin * rng.normal(margin * np.eye(classes)[labels]), labels


def test_the_temperature_is_that_of_logistic_regression_on_the_logit():
    logits, labels = true_logits(5000, 2, 1.5)
    regression = linear_model.LogisticRegression(C=1e9, fit_intercept=False)
    slope = regression.fit(3 * np.diff(logits), labels).coef_.item()
    assert calibration.fit_temperature(3 * logits, labels) == pytest.approx(1 / slope, rel=0.01)


@pytest.mark.parametrize("factor", [0.3, 1, 3])
def test_many_images_recover_the_true_temperature(factor):
    logits, labels = true_logits(5000, 10, 2.5)
    assert calibration.fit_temperature(factor * logits, labels) == pytest.approx(factor, rel=0.05)


@pytest.mark.parametrize("factor", [0.3, 1, 3])
def test_twenty_images_give_a_sane_temperature_even_if_all_are_right(factor):
    new_logits, new_labels = true_logits(2000, 4, 2.5, seed=99)
    accuracy, gaps = np.mean(new_logits.argmax(axis=1) == new_labels), []
    for seed in range(30):
        logits, labels = true_logits(20, 4, 2.5, seed)
        temperature = calibration.fit_temperature(factor * logits, labels)
        confidence = special.softmax(factor * new_logits / temperature, axis=1).max(axis=1)
        gaps.append(abs(confidence.mean() - accuracy))
    assert np.mean(gaps) < 0.05 and max(gaps) < 0.2

    logits = 5 * factor * np.eye(4)[labels]
    probs = special.softmax(logits / calibration.fit_temperature(logits, labels), axis=1)
    assert 0.9 < probs.max() < 0.995


def test_without_evidence_the_temperature_is_one():
    for count in (0, 20):
        close(calibration.fit_temperature(np.zeros((count, 3)), np.zeros(count, int)), 1, 1e-3)


def classes(seed):
    return array_split(pixels(30, seed=seed), np.arange(30) % 3, NAMES)


def tags(seed):
    return array_split(pixels(30, seed=seed), pixels(30, (1, 1), seed=seed + 9)[:, 0, 0] % 2, NAMES)


@pytest.mark.parametrize(
    ("split", "settings", "recipe"),
    [
        (classes, {"pre_logits_dim": 8, "cosine_head": True}, "finetune"),
        (classes, {}, "linear_probe"),
        (tags, {"multi_label": True}, "finetune"),
    ],
)
def test_the_head_holds_the_temperature_and_the_loss_is_cross_fitted(
    split, settings, recipe, tmp_path
):
    dataset = data.Dataset("noise", NAMES, split(1), split(2))
    images, labels = pixels(30, seed=2), dataset.validation.labels
    options = STILL | {"learning_rate": 0.01}
    plain, run = (
        training.train(
            trained(tiny(num_layers=1, class_names=NAMES, **settings)),
            dataset,
            recipe,
            tmp_path / str(calibrate),
            calibrate=calibrate,
            **options,
        )
        for calibrate in (False, True)
    )
    logits, temperature = plain.model.predict(images, verbose=0), run.metrics["temperature"]
    assert plain.metrics["temperature"] is None and abs(np.log(temperature)) > 0.02
    for model in (run.model, ViT.from_preset(run.output)):
        close(model.predict(images, verbose=0), logits / temperature)
        assert len(model.layers) == len(plain.model.layers)

    if split is tags:  # Each sigmoid is a softmax against a logit of 0.
        logits = np.stack([0 * logits, logits], axis=-1)
    logits = logits.astype("float64")
    probs, count = np.empty(logits.shape), logits.shape[-1]
    for held in np.arange(30) % 5 == np.arange(5)[:, None]:
        others = logits[~held].reshape(-1, count), labels[~held].ravel().astype(int)
        probs[held] = special.softmax(logits[held] / calibration.fit_temperature(*others), axis=-1)
    expected = metrics.log_loss(labels.ravel(), probs.reshape(-1, count))
    close(run.metrics["validation_log_loss"], expected)
    close(run.metrics["validation_loss"], expected * labels[0].size, 1e-4)
    assert evaluation.evaluate(run.model, dataset.validation).log_loss < expected


def test_a_segmenter_is_calibrated_on_its_pixels_and_prints_each_iou(tmp_path):
    scenes.scene_folder(tmp_path, 20, names=NAMES)
    dataset = data.load(tmp_path, task="segmentation", validation_fraction=0.5)
    model = trained(tiny(num_layers=1, task="segmentation", class_names=NAMES))
    before = model.predict(pixels(), verbose=0)
    run = training.train(model, dataset, **STILL)
    assert run.metrics["temperature"] > 1.5  # Its random weights are sure of themselves.
    close(model.predict(pixels(), verbose=0), before / run.metrics["temperature"], 1e-4)

    report = evaluation.evaluate(model, dataset.validation)
    close(run.metrics["validation_mean_iou"], report.mean_iou)
    printed = [line.split() for line in run.metrics["summary"]]
    assert all([row["name"], f"{row['iou']:.3f}"] in printed for row in report.per_class)
    assert "95% interval" in run.metrics["summary"][0]


def test_a_frozen_head_or_a_run_without_validation_is_left_alone():
    for is_frozen in (True, False):
        model = trained(tiny(num_layers=1, class_names=NAMES))
        model.get_layer("head").trainable = not is_frozen
        before = arrays(model)["head/kernel"]
        dataset = data.Dataset("noise", NAMES, classes(1), classes(2) if is_frozen else None)
        assert training.train(model, dataset, **STILL).metrics["temperature"] is None
        close(arrays(model)["head/kernel"], before)


def test_a_run_that_stops_around_its_calibration_applies_it_once(tmp_path, monkeypatch):
    dataset = data.Dataset("noise", NAMES, classes(1), classes(2))
    trained(tiny(num_layers=1, class_names=NAMES)).save(start := tmp_path / "start.keras")

    def train(name):
        return training.train(start, dataset, output=tmp_path / name, **STILL)

    def interrupt(*_):
        raise KeyboardInterrupt

    save = ViT.save

    def save_unless_calibrated(model, path):
        is_calibrated = (tmp_path / "stopped/.keras_vit/calibration.json").exists()
        return interrupt() if is_calibrated else save(model, path)

    expected = train("whole")
    for fault in ((ViT, "save", save_unless_calibrated), (report_page, "page", interrupt)):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(*fault)
            train("stopped")
    for run in (train("stopped"), train("stopped")):
        close(arrays(run.model)["head/kernel"], arrays(expected.model)["head/kernel"])
        for name in ("temperature", "validation_log_loss"):
            close(run.metrics[name], expected.metrics[name])


def test_out_of_fold_probabilities_are_the_cross_fitted_ones(tmp_path):
    trained(tiny(num_layers=1, class_names=NAMES)).save(start := tmp_path / "start.keras")
    dataset = data.Dataset("noise", NAMES, classes(1))
    folds.train_each(2, str(start), dataset, "finetune", tmp_path / "cv", **STILL)
    results = json.loads((tmp_path / "cv/folds.json").read_text())
    table = pd.read_csv(tmp_path / "cv/out_of_fold.csv")
    losses = [metrics.log_loss(rows.label, rows[NAMES]) for _, rows in table.groupby("fold")]
    close(losses, results["validation_log_loss"]["each"], 1e-4)
    accuracy = metrics.accuracy_score(table.label, table.prediction)
    assert f"Out-of-fold accuracy: {accuracy:.3f} (95% interval" in results["summary"][1]
