"""Thresholds, intervals, highlights and overlays."""

import numpy as np
import pytest
from scipy import special, stats
from sklearn import dummy, metrics

from keras_vit import evaluation, plotting
from keras_vit.html import Document
from keras_vit.tasks.segmentation.report import ConfusionCounter
from tests.helpers import close

pytestmark = pytest.mark.any_backend
NAMES = ["good", "crack", "fray"]


def classified(shares=(0.8, 0.15, 0.05), count=400, seed=0, scale=1):
    rng = np.random.default_rng(seed)
    labels = rng.choice(3, count, p=shares)
    probs = special.softmax(scale * rng.normal(1.5 * np.eye(3)[labels]), axis=1)
    top = np.argsort(-probs)
    return evaluation.Report(NAMES, labels, top, probs.max(axis=1), {}, probabilities=probs)


def test_thresholds_are_points_of_scikit_learns_roc_curve():
    report = classified()
    rounded = report.probabilities.round(1)  # With ties.
    several = evaluation.MultiLabelReport(NAMES, np.eye(3, dtype=bool)[report.labels], rounded)
    for source in (report, several):
        assert [row["recall"] for row in source.as_json()["thresholds"]] == [0.9, 0.95, 0.99] * 3
        for row in source.thresholds:
            label = NAMES.index(row["name"])
            truth, probs = report.labels == label, source.probabilities[:, label]
            rates, recalls, cuts = metrics.roc_curve(truth, probs, drop_intermediate=False)
            first = np.argmax(recalls >= row["recall"])
            close([row["threshold"], row["false_alarm_rate"]], [cuts[first], rates[first]], 1e-12)
            assert row["false_alarms"] == round(rates[first] * (~truth).sum())


def test_the_expected_recall_is_what_new_images_get():
    new = classified(count=100_000, seed=999)
    probs = new.probabilities[new.labels == 2, 2]
    rows = [classified(count=200, seed=seed).thresholds[-1] for seed in range(200)]
    reached = np.mean([np.mean(probs >= row["threshold"]) for row in rows])
    assert reached < 0.93  # Far from the 0.99 that it has on the ten images that chose it.
    close(np.mean([row["expected_recall"] for row in rows]), reached, 0.02)


def test_a_page_rounds_a_threshold_down_and_keeps_it_from_one():
    report = classified(scale=8)
    table = next(report.sections()).contents[1]
    for row, cells in zip(report.thresholds, table.rows, strict=True):
        assert (
            0
            <= row["threshold"] - float(cells[2])
            < 1e-3 * min(row["threshold"], 1 - row["threshold"])
        )
    report.add_to(page := Document(""))
    assert ">recall<" in str(page) and ">accuracy<" not in str(page)


def test_only_unbalanced_classes_get_highlights():
    assert classified((1 / 3,) * 3).highlights() == []
    report = classified()
    labels, predictions = report.labels, report.predictions
    recalls = metrics.recall_score(labels, predictions, average=None)
    guessing = dummy.DummyClassifier().fit(labels, labels).score(labels, labels)
    balanced, weakest, baseline = report.highlights()
    assert balanced.endswith(f"{metrics.balanced_accuracy_score(labels, predictions):.3f}")
    assert f"{recalls.min():.3f} for {NAMES[recalls.argmin()]}" in weakest
    assert baseline == f"Always guessing good scores {guessing:.3f}"
    close([row["recall"] for row in report.per_class], recalls)


def counted(truth, predicted):
    counter = ConfusionCounter(NAMES)
    for pair in zip(truth, predicted, strict=True):
        counter.add(np.zeros((1, 1, 3)), *pair)
    return counter.report(None)


def test_intervals_of_errors_and_masks_are_scipys_bootstrap():
    rng = np.random.default_rng(0)
    options = {"method": "percentile", "n_resamples": 1000, "rng": rng}
    errors = rng.normal(size=(60, 1))
    report = evaluation.RegressionReport(["age"], 0 * errors, errors)
    expected = stats.bootstrap((np.abs(errors[:, 0]),), np.mean, **options).confidence_interval
    close(report.mae_interval, expected, 0.03)

    truth = rng.integers(3, size=(30, 4, 4))
    predicted = np.where(rng.random(truth.shape) < rng.random((30, 1, 1)), truth, 0)

    def mean_iou(indices):
        true, given = (masks[indices, ..., None] == np.arange(3) for masks in (truth, predicted))
        return np.mean((true & given).sum((0, 1, 2)) / (true | given).sum((0, 1, 2)))

    whole = counted(truth, predicted)
    expected = stats.bootstrap((np.arange(30),), mean_iou, **options).confidence_interval
    close(whole.mean_iou_interval, expected, 0.02)
    parts = [counted(truth[part], predicted[part]) for part in (slice(5), slice(5, None))]
    assert parts[0].mean_iou_interval is None
    assert whole.pooled(parts).as_json() == whole.as_json()


@pytest.mark.parametrize(
    ("names", "unpainted"),
    [
        (["pet", "Background", "border"], [1]),
        (["defect", "_background_"], [1]),
        (["good", "defect"], [0]),
        (["0", "1", "2"], [0]),
        (["sky", "road", "car"], []),
    ],
)
def test_an_overlay_leaves_only_the_background_unpainted(names, unpainted):
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    figure = plotting.new_figure(len(names), 1)
    figure.set_layout_engine("none")
    mask = np.arange(len(names))[None]
    plotting.show_mask(figure.add_axes((0, 0, 1, 1)), np.full((1, 1, 3), 90), mask, names, None)
    (canvas := FigureCanvasAgg(figure)).draw()
    centres = np.asarray(canvas.buffer_rgba())[55, 55::110, :3]
    assert np.flatnonzero((centres == 90).all(axis=1)).tolist() == unpainted
