"""What a release stored opens whole: its models, its stopped and finished runs, its exports."""

import shutil
from pathlib import Path

import keras
import numpy as np
import pytest

from keras_vit import ViT, data, evaluation, export
from tests import releases
from tests.helpers import close, numpy, pixels

RELEASES = sorted(releases.STORED.glob("release_*"))
ALIKE = ("lora", "distill_once", "masked")  # Each takes the path of another run.


def stored(pattern):
    """Returns each release's entries. One that an earlier release has too is a slow test."""
    seen, cases = set(ALIKE), []
    for folder in RELEASES:
        for path in sorted(folder.glob(pattern)):
            if path.suffix == ".json":  # An export's description.
                continue
            marks = [pytest.mark.slow] * (path.name in seen)
            cases.append(
                pytest.param(folder, path.name, id=f"{folder.name}-{path.name}", marks=marks)
            )
            seen.add(path.name)
    return cases


@pytest.fixture
def expected(release, monkeypatch):
    """Enters a release's folder, and returns what that release computed."""
    monkeypatch.chdir(release)
    return np.load("expected.npz")


@pytest.mark.slow_to_compile
@pytest.mark.parametrize(("release", "name"), stored("models/*.keras"))
def test_a_model_gives_its_outputs_and_keeps_its_optimizer(release, name, expected):
    model = keras.models.load_model(file := release / "models" / name)
    outputs = expected[f"models/{file.stem}"]
    close(releases.outputs_of(model), outputs, 1e-4 * max(np.abs(outputs).max(), 1))
    if file.stem in ("compact", "merging", "multi_label", "regression", "segmentation"):
        assert numpy(model.optimizer.iterations) == 1


@pytest.mark.any_backend
@pytest.mark.filterwarnings("ignore:The run ends at")
class TestRuns:
    def check(self, model, name, expected):
        outputs = expected[f"outputs/{name}"]
        close(releases.outputs_of(model), outputs, 1e-4 * max(np.abs(outputs).max(), 1))
        close(releases.prediction_rows(model, name), expected[f"answers/{name}"], 1e-3)
        if f"anomalies/{name}" in expected:
            close(releases.anomaly_scores(model), expected[f"anomalies/{name}"], 1e-3)

    @pytest.mark.parametrize(("release", "name"), stored("stopped/*"))
    def test_a_stopped_one_ends_as_it_would_have(self, name, expected, tmp_path, blank_pictures):
        shutil.copytree(f"stopped/{name}", tmp_path / "run")
        counter = releases.Interrupt(stops=False)
        model = releases.train(name, tmp_path / "run", counter)
        if name == "probe":  # Its head is now solved for, which takes no steps.
            photos = data.load("data/photos", validation_fraction=0).train
            before, after = (
                evaluation.evaluate(x, photos, verbose=False).log_loss
                for x in (
                    keras.models.load_model("finished/probe/model.keras"),
                    keras.models.load_model(tmp_path / "run/model.keras"),
                )
            )
            assert after < before
            return
        if name == "folds" and Path("stopped/folds/fold_1/.keras_vit/probe").exists():
            # Fold 2 had not begun, so today's solver fits its first model. Fold 1 was stopped.
            found, finished = (
                ViT.from_preset(x / "fold_1") for x in (tmp_path / "run", Path("finished/folds"))
            )
            images = pixels(2, found.image_size)
            close(found.predict_on_batch(images), finished.predict_on_batch(images), 1e-4)
        else:
            self.check(model, name, expected)
        assert (
            0 < counter.steps <= {"folds": 8, "distill": 5}.get(name, 3)
        )  # It did not start over.

    @pytest.mark.parametrize(("release", "name"), stored("finished/*"))
    def test_a_finished_one_opens_and_is_complete(self, name, expected, tmp_path):
        shutil.copytree(f"finished/{name}", run := tmp_path / "run")
        self.check(ViT.from_preset(run / "fold_2" if name == "folds" else run), name, expected)
        counter = releases.Interrupt(stops=False)
        self.check(releases.train(name, run, counter), name, expected)
        assert counter.steps == 0


@pytest.mark.any_backend
@pytest.mark.parametrize(("release", "name"), stored("exports/export*"))
def test_an_export_gives_its_probabilities(name, expected):
    close(releases.probabilities_of(export.load(f"exports/{name}")), expected["exports"], 1e-4)


@pytest.mark.any_backend
@pytest.mark.parametrize(("release", "name"), stored("exports/detection.onnx"))
def test_an_export_gives_its_boxes(name, expected):
    close(releases.best_boxes(export.load(f"exports/{name}")), expected["boxes"], 1e-2)


@pytest.mark.any_backend
@pytest.mark.parametrize(("release", "name"), stored("exports/anomaly.onnx"))
def test_an_export_gives_its_anomaly_scores(name, expected):
    scores = releases.anomaly_scores(export.load(f"exports/{name}"))
    close(scores, expected["anomalies/anomaly"], 1e-3)
