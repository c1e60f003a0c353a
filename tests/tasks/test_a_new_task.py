"""A task that the package has never heard of works once it is in `TASKS`."""

import json
from types import SimpleNamespace

import keras
import numpy as np
import pytest

from keras_vit import ViT, data, evaluation, plotting, training
from keras_vit.config.variants import TASKS
from keras_vit.tasks.base import Task
from tests.helpers import TINY, array_split, close, tiny


class Differences(data.Targets):
    task = "lopsidedness"

    @classmethod
    def safe_steps(cls, steps, names):
        return ()


class Lopsidedness(Task):
    """By how much each patch's left half is brighter than its right. A mirror negates it."""

    name = "lopsidedness"

    def settings_for(self, dataset):
        return {"task": self.name, "num_classes": 1}

    def head(self, config, dtype):
        return [keras.layers.Dense(8, "tanh", name="hidden"), *super().head(config, dtype)]

    def objectives(self, config, loss, metrics, weighted):
        return loss or "mse", metrics or ["mae"], weighted

    def report(self, model, config, split, found):
        errors = np.concatenate([np.abs(outputs[:, 0] - labels) for _, labels, outputs in found])
        return SimpleNamespace(mae=errors.mean(), examples=len(errors))

    def picture(self, config, found):
        return plotting.new_figure(1, 1)


def split(count, seed):
    labels = np.random.default_rng(seed).uniform(-1, 1, count).astype("float32")
    row = 128 + 100 * labels[:, None] * np.tile([1, 1, -1, -1], 4)
    images = np.broadcast_to(row[:, None, :, None], (count, 16, 16, 3)).astype("uint8")
    return array_split(images, labels, task="lopsidedness")


@pytest.fixture(autouse=True)
def entered(monkeypatch):
    monkeypatch.setitem(TASKS, Lopsidedness.name, Lopsidedness())
    monkeypatch.setitem(data.TARGETS, Lopsidedness.name, Differences)


@pytest.mark.any_backend
def test_a_run_trains_saves_and_reports_it(tmp_path):
    dataset = data.Dataset("halves", [], split(64, 0), split(16, 1), split(16, 2))
    size = {"preset": None, "architecture": TINY | {"num_layers": 1}, "batch_size": 8}
    size |= {"learning_rate": 3e-3}
    run = training.train(None, dataset, output=tmp_path, epochs=8, verbose=0, **size)
    assert run.metrics["test_mae"] < 0.2  # To guess 0 would score 0.5.
    assert json.loads((tmp_path / "settings.json").read_text())["recipe"]["augment"] == []
    assert (tmp_path / "predictions.png").exists()

    model = ViT.from_preset(tmp_path)
    assert model.config.task == "lopsidedness"
    assert evaluation.evaluate(model, dataset.test).mae == pytest.approx(
        run.metrics["test_mae"], 1e-3
    )
    with pytest.raises(ValueError, match='"lopsidedness" has no classes'):
        model.classify(dataset.test)


@pytest.mark.any_backend
def test_prepare_and_a_bare_compile_follow_it():
    model, source = tiny(task="lopsidedness", num_classes=1), split(16, 0)
    [(images, labels)] = data.prepare(source, model, 16, training=True).as_numpy_iterator()
    close((images[:, 0, 0, 0] - 128.0) / 100, labels, 0.011)  # None is mirrored.
    model.compile()
    close(model.evaluate(images, labels, verbose=0), [np.mean(labels**2), np.abs(labels).mean()])
