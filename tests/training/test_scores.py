"""A run's scores come from images that decided nothing, or say what those decided."""

import json
import re
import shutil

import keras
import numpy as np
import pytest
from scipy import stats

from keras_vit import ViT, data, evaluation, training
from keras_vit.training import folds
from tests import releases
from tests.helpers import array_split, arrays, close, pixels, tiny, trained

pytestmark = [
    pytest.mark.any_backend,
    pytest.mark.usefixtures("blank_pictures"),
    pytest.mark.filterwarnings("ignore:The run ends at"),
]
NAMES = ["a", "b"]
# At this learning rate every epoch is a new guess, so the best of them is far above chance.
ERRATIC = {"epochs": 6, "batch_size": 16, "learning_rate": 0.05, "decay": "constant", "verbose": 0}


def noise(count, seed):
    return array_split(pixels(count, (8, 8), seed=seed), np.arange(count) % 2, NAMES)


def small(seed=0):
    return trained(tiny(image_size=8, num_layers=1, class_names=NAMES), seed)


@pytest.mark.filterwarnings("ignore:20 images are left out")
@pytest.mark.slow
def test_on_noise_every_score_of_runs_folds_and_evaluate_averages_chance(tmp_path):
    scores, best = [], []
    for seed in range(4):
        small(seed).save(start := tmp_path / f"{seed}.keras")
        dataset = data.Dataset("noise", NAMES, noise(30, seed), test=noise(30, seed + 100))
        output = tmp_path / str(seed)
        results = folds.train_each(3, str(start), dataset, "finetune", output, seed, **ERRATIC)
        assert "chose" not in "".join(results["summary"])
        for number in range(3):
            metrics, history = (
                json.loads((output / f"fold_{number + 1}/{name}.json").read_text())
                for name in ("metrics", "history")
            )
            assert (metrics["best_epoch"], metrics["epoch_chosen_by"]) == (6, None)
            assert results["validation_accuracy"]["each"][number] == metrics["validation_accuracy"]
            model = ViT.from_preset(output / f"fold_{number + 1}")
            report = evaluation.evaluate(model, dataset.train)
            assert (report.examples, report.left_out) == (10, 20)
            scores.append(metrics | {f"evaluate_{x}": getattr(report, x) for x in report.METRICS})
            best.append(max(history["val_accuracy"]))

    def is_chance(values):
        return stats.ttest_1samp(values, 0.5).pvalue > 0.01

    assert not is_chance(best)  # So this test would see a chosen epoch.
    for split in ("validation", "test", "evaluate"):
        for name in ("accuracy", "balanced_accuracy", "auc"):
            assert is_chance([metrics[f"{split}_{name}"] for metrics in scores]), (split, name)
        assert np.mean([metrics[f"{split}_macro_f1"] for metrics in scores]) < 0.55
        log_losses = [metrics[f"{split}_log_loss"] for metrics in scores]
        assert np.mean(log_losses) > np.log(2)


@pytest.fixture
def dataset():
    return data.Dataset("noise", NAMES, noise(16, 1), noise(20, 2), noise(20, 3))


def test_a_score_says_that_its_images_chose_the_epoch(dataset, tmp_path, capsys):
    options = ERRATIC | {"epochs": 2, "monitor": "auc", "verbose": 2}
    run = training.train(small(), dataset, **options)
    validation, test = re.findall(r"(?:Validation|Test) accuracy.*", capsys.readouterr().out)
    assert "on 20 images, which chose the epoch by their AUC" in validation
    assert test.endswith("on 20 images") and run.metrics["epoch_chosen_by"] == "auc"

    small().save(start := tmp_path / "start.keras")
    results = folds.train_each(2, str(start), dataset, "finetune", tmp_path / "cv", **options)
    assert "on 16 images, which chose the epoch" in folds.summary(results, tmp_path)


@pytest.mark.parametrize("restores", [False, True])
def test_early_stopping_keeps_the_epoch_that_it_means_to_and_is_named(dataset, restores):
    stopping = keras.callbacks.EarlyStopping(min_delta=9, patience=2, restore_best_weights=restores)
    heads, model = [], small()
    record = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: heads.append(arrays(model)["head/kernel"])
    )
    run = training.train(model, dataset, callbacks=[stopping, record], calibrate=False, **ERRATIC)
    assert (run.metrics["epochs"], run.metrics["best_epoch"]) == (3, 1 if restores else 3)
    close(arrays(run.model)["head/kernel"], heads[run.metrics["best_epoch"] - 1], 0)
    assert "chose the epoch through a callback" in run.metrics["summary"][0]


def test_a_finished_run_of_format_1_says_that_its_images_chose_the_epoch(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(releases.STORED / "release_0.2.0")
    shutil.copytree("finished/classification", run := tmp_path / "run")
    training.train("start.keras", "data/photos", output=run, epochs=2, batch_size=3, verbose=2)
    line = capsys.readouterr().out.splitlines()[-1]
    assert line.startswith("Validation accuracy") and "chose the epoch" in line


def test_validation_is_measured_as_fully_as_the_test_split(dataset):
    run = training.train(small(), dataset, **ERRATIC | {"epochs": 1})
    validation, test = (
        {key.removeprefix(start): x for key, x in run.metrics.items() if key.startswith(start)}
        for start in ("validation_", "test_")
    )
    assert validation.keys() == test.keys()
    report = evaluation.evaluate(run.model, dataset.validation)
    for name in ("accuracy", "balanced_accuracy", "baseline_accuracy", "auc", "examples"):
        close(validation[name], getattr(report, name))
