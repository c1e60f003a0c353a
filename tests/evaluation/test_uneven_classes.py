"""The figures for uneven classes, the epoch that they pick, and the run's page."""

import html.parser
import json

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from sklearn import calibration, metrics

from keras_vit import data, evaluation, training
from tests.helpers import array_split, close, colour_folder, pixels, tiny, trained
from tests.scenes import save, scene_folder, shade_table
from tests.test_cli import call

pytestmark = pytest.mark.any_backend


@pytest.mark.parametrize("classes", [2, 4])
def test_the_figures_agree_with_scikit_learn_and_scipy(classes):
    rng = np.random.default_rng(classes)
    labels = rng.choice(classes, 300, p=special.softmax(-np.arange(classes)))
    chances = special.softmax(rng.integers(0, 3, (300, classes)) + 1.1 * np.eye(classes)[labels], 1)
    top, said, sure = np.argsort(-chances, kind="stable"), chances.argmax(1), chances.max(1)
    report = evaluation.Report(list("abcd"[:classes]), labels, top, sure, {}, probabilities=chances)
    close(report.balanced_accuracy, metrics.balanced_accuracy_score(labels, said))
    close(report.macro_f1, metrics.f1_score(labels, said, average="macro"))
    close(report.auc, metrics.roc_auc_score(np.eye(classes)[labels], chances))
    close(report.log_loss, metrics.log_loss(labels, chances))
    right, claimed = calibration.calibration_curve(labels == said, sure, n_bins=15)
    sizes = np.histogram(sure, 15, (0, 1))[0]
    close(report.calibration_error, np.average(abs(right - claimed), weights=sizes[sizes > 0]))
    test = stats.binomtest(int((labels == said).sum()), 300)
    close(report.accuracy_interval, test.proportion_ci(method="wilson"))

    truth = rng.random((300, classes)) < chances
    several = evaluation.MultiLabelReport(report.class_names, truth, chances)
    close(several.macro_f1, metrics.f1_score(truth, chances > 0.5, average="macro"))
    close(several.auc, metrics.roc_auc_score(truth, chances))
    close(several.log_loss, metrics.log_loss(truth.ravel(), chances.ravel()))


def test_evaluate_writes_each_files_probabilities(tmp_path, capsys):
    photos = colour_folder(tmp_path / "photos", 2)
    (model := trained(tiny(class_names=["red", "green", "blue", "label"]))).save(
        tmp_path / "a.keras"
    )
    flags = ["--json", "--output", tmp_path / "out"]
    result = json.loads(call(capsys, "evaluate", tmp_path / "a.keras", photos, *flags)[1])
    table = pd.read_csv(tmp_path / "out/predictions.csv")
    assert list(table.label) == [path.split("/")[-2] for path in table.image]
    for (_, row), answer in zip(table.iterrows(), model.classify(list(table.image)), strict=True):
        close(list(row[["red", "label (3)"]]), [dict(answer)["red"], dict(answer)["label"]], 2e-3)
    close(result["log_loss"], -np.mean([np.log(row[row.label]) for _, row in table.iterrows()]))


def test_the_monitor_picks_the_epoch(blank_pictures):
    parts = (array_split(pixels(24, seed=n), np.arange(24) % 4 // 3, ["a", "b"]) for n in (1, 2))
    dataset, best = data.Dataset("noise", ["a", "b"], *parts), set()
    for monitor, pick in (("val_AUC", np.argmax), ("calibration_error", np.argmin)):
        with pytest.warns(UserWarning, match="near chance"):
            run = training.train(
                tiny(num_classes=2, num_layers=1),
                dataset,
                monitor=monitor,
                calibrate=False,
                epochs=4,
                learning_rate=0.01,
                verbose=0,
            )
        name = monitor.removeprefix("val_").lower()
        values = run.history[f"val_{name}"]
        assert values[run.metrics["best_epoch"] - 1] == values[pick(values)]
        close(
            getattr(evaluation.evaluate(run.model, dataset.validation), name), values[pick(values)]
        )
        best.add(len(set(values)))
    assert max(best) > 1
    with pytest.raises(ValueError, match="`monitor` must be .*balanced_accuracy"):
        training.train(tiny(num_classes=2), dataset, monitor="mean_iou")


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.text += text


def mislabelled(root):
    for split, count in (("train", 6), ("test", 1)):
        folder = colour_folder(root / split, count, ["red", "blue"])
        (folder / "red").rename(folder / "<b>&amp;")
        (folder / "blue").rename(folder / "plain")
    save(root / 'test/plain/<i x=">.png', np.full((9, 9, 3), (250, 0, 0), "uint8"))
    return [root], ["The commonest confusions", "truly plain", "<b>&amp;", '<i x=">.png']


def with_several_labels(root):
    return [*mislabelled(root)[0], "--task", "multi_label"], ["wrongly added", "<b>&amp;"]


def with_numbers(root):
    flags = ["--task", "regression", "--label-column", "price"]
    return [shade_table(root)[0], *flags], ["MAE of the mean", "The largest errors"]


def with_masks(root):
    scene_folder(root, 6, names=["<b>", "b", "c"])
    return [root, "--task", "segmentation"], ["taken for", "The worst images", "<b>"]


def without_labels(root):
    return [colour_folder(root, 4), "--set", "loss=masked"], ["The recipe"]


@pytest.mark.parametrize(
    "job", [mislabelled, with_several_labels, with_numbers, with_masks, without_labels]
)
def test_a_runs_page_stands_alone_and_keeps_names_as_text(job, tmp_path, capsys):
    (source, *flags), words = job(tmp_path / "photos")
    trained(tiny(num_layers=1)).save(tmp_path / "start.keras")
    flags += ["--preset", tmp_path / "start.keras", "--epochs", 3, "--learning-rate", "0.02"]
    assert call(capsys, "train", source, *flags, "--output", tmp_path / "my run")[0] == 0
    page = Page(tmp_path / "my run/report.html")
    assert page.sources and all(source.startswith("data:image/") for source in page.sources)
    assert not page.tags & {"b", "i", "script"}
    assert f"--learning-rate 0.02 --output '{tmp_path}/my run'" in page.text
    assert [word for word in [*words, "learning_rate = 0.02"] if word not in page.text] == []
