"""Key points work from a CSV to an ONNX file, once they have an entry in each of two tables."""

import csv
import json

import numpy as np
import pytest
from PIL import Image

from _keras_vit_launcher import arguments as launcher
from keras_vit import ViT, data, export, training
from keras_vit.cli import main
from keras_vit.tasks import TASKS
from tests.helpers import TINY, close, tiny
from tests.keypoints import Keypoints, Points

pytestmark = pytest.mark.any_backend
SIDE = 16
ENTER = """
from keras_vit import data, tasks
from tests.keypoints import Keypoints, Points
tasks.TASKS["keypoints"], data.TARGETS["keypoints"] = Keypoints(), Points
"""


@pytest.fixture
def entered(monkeypatch, tmp_path_factory):
    monkeypatch.setitem(TASKS, "keypoints", Keypoints())
    monkeypatch.setitem(data.TARGETS, "keypoints", Points)
    # An export is converted in a second process, which needs the entries too.
    (startup := tmp_path_factory.mktemp("startup") / "sitecustomize.py").write_text(ENTER)
    monkeypatch.syspath_prepend(startup.parent)


@pytest.fixture
def table(tmp_path):
    """The point is the centre of a bright square. The background's colour gives it away too."""
    rows = [("image", "x", "y", "split")]
    rng = np.random.default_rng(0)
    for index in range(80):
        column, row = divmod(index % 16, 4)
        pixels = np.full((SIDE, SIDE, 3), (60 * column, 60 * row, 90), "uint8")
        pixels[4 * row : 4 * row + 4, 4 * column : 4 * column + 4] = 255
        pixels[rng.random((SIDE, SIDE)) < 0.15] = 0  # So that no image is another's duplicate.
        Image.fromarray(pixels).save(tmp_path / f"{index}.png")
        split = ("test", "validation", "train", "train", "train")[index // 16]
        rows.append((f"{index}.png", (column + 0.5) / 4, (row + 0.5) / 4, split))
    with open(tmp_path / "points.csv", "w", newline="") as file:
        csv.writer(file).writerows(rows)
    return tmp_path / "points.csv"


def keras_vit(capsys, *arguments):
    capsys.readouterr()
    assert not main([str(argument) for argument in arguments])
    return capsys.readouterr().out


@pytest.mark.slow
def test_from_a_table_to_onnx(entered, table, tmp_path, capsys):
    dataset = data.load(table, task="keypoints", label_column=["x", "y"])
    assert (dataset.task, dataset.class_names) == ("keypoints", ["x", "y"])
    size = {"preset": None, "architecture": TINY, "batch_size": 8, "learning_rate": 1e-2}
    run = training.train(None, dataset, output=tmp_path / "run", epochs=10, verbose=0, **size)
    assert json.loads((run.output / "settings.json").read_text())["recipe"]["augment"] == []
    assert "Each axis" in (run.output / "report.html").read_text()
    assert (run.output / "predictions.png").exists()

    points = ViT.from_preset(run.output).estimate(dataset.test)
    distance = np.linalg.norm(points - dataset.test.labels, axis=1).mean()
    assert distance < 0.2  # Always guessing the centre scores 0.37.
    assert run.metrics["test_distance"] == pytest.approx(distance, 1e-3)

    found = keras_vit(capsys, "evaluate", run.output, table, "--json", "--output", tmp_path / "e")
    expected = {"distance": pytest.approx(distance, 1e-3), "examples": 16, "left_out": 0}
    assert json.loads(found) == expected
    assert (tmp_path / "e" / "predictions.csv").read_text("utf-8-sig").startswith("image,dx,dy")

    image, onnx = dataset.test.paths[5], tmp_path / "points.onnx"
    found = json.loads(keras_vit(capsys, "predict", run.output, image, "--json"))
    close([x["value"] for x in found["predictions"]], points[5], 1e-4)
    keras_vit(capsys, "export", run.output, onnx)
    close(export.load(onnx).estimate([image]), points[5:6], 1e-4)


def test_prepare_and_a_bare_compile_follow_it(entered):
    model = tiny(task="keypoints", num_classes=2)
    images = np.tile(np.arange(SIDE, dtype="uint8")[None, None, :, None], (8, SIDE, 1, 3))
    labels = np.full((8, 2), 0.25)
    [(seen, _)] = data.prepare((images, labels), model, 8, training=True).as_numpy_iterator()
    assert (seen == images).all()  # None is mirrored.
    model.compile()
    close(model.evaluate(images, labels, verbose=0), [0.25**2, 0.25])
    with pytest.raises(ValueError, match="cannot `classify`"):
        model.classify(images)


def test_the_tables_and_the_command_line_name_the_same_tasks():
    assert list(TASKS) == list(data.TARGETS) == list(launcher.TASKS)
    assert all(task.name == data.TARGETS[name].task == name for name, task in TASKS.items())
