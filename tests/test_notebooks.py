"""Runs each notebook's cells on the CPU, with small values for its parameters."""

import importlib.metadata
import importlib.util
import json
import subprocess
import sys

import keras
import matplotlib
import pytest

from keras_vit import cli
from keras_vit.backend import devices
from keras_vit.training import box_probe
from tests.files import put
from tests.helpers import ROOT, colour_folder, tiny, trained
from tests.objects import objects, write_voc
from tests.scenes import scene_folder

NOTEBOOKS = sorted((ROOT / "examples").glob("*.ipynb"))


def cells(path):
    found = json.loads(path.read_text())["cells"]
    code = [cell for cell in found if cell["cell_type"] == "code"]
    assert not any(cell["outputs"] for cell in code)
    return [("".join(cell["source"]), cell["metadata"].get("tags", [])) for cell in code]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs(path, tmp_path, monkeypatch):
    if keras.config.backend() != ("jax" if path.stem in ("flowers_tpu", "quickstart") else "torch"):
        pytest.skip("Each notebook runs on one backend")
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(devices, "_asked", {})
    trained(tiny(num_layers=1)).save("tiny.keras")
    colour_folder(tmp_path / "photos" / "train", 9)
    colour_folder(tmp_path / "photos" / "test", 1, seed=1)
    small = {"PRESET": "tiny.keras", "DATA": "photos", "EPOCHS": 1, "IMAGE_SIZE": 16, "TPU": False}
    if path.stem == "segment_pets":
        scene_folder(tmp_path / "scenes", 8)
        small["DATA"] = "scenes"
    if path.stem == "detect_objects":
        small["DATA"] = str(write_voc(tmp_path / "cells", *objects(6)))
        monkeypatch.setattr(box_probe, "_MOST_VIEWS", 4)
    names = {"cli": cli}
    for source, tags in cells(path):
        if "check" not in tags or path.stem == "own_photos":  # It is the same in all of them.
            exec(source, names)
        names |= small if "parameters" in tags else {}
    if path.stem == "quickstart":
        assert len(names["model"].classify(names["photo"])[0]) == 3
    else:
        [saved] = set(tmp_path.rglob("*.keras")) - {tmp_path / "tiny.keras"}
        assert keras.models.load_model(saved).class_names == ["blue", "green", "red"]


@pytest.mark.any_backend
class TestTheInstallCell:
    """`make test-colab` runs it for real. Here pip is staged, to see what it is asked."""

    @pytest.fixture
    def install(self, monkeypatch, tmp_path):
        [source] = {cells(path)[0][0] for path in NOTEBOOKS}
        needs = ["jax", "tensorflow>=2.18", "tensorflow-datasets>=4.9"]
        report = json.dumps({"install": [{"metadata": {"requires_dist": needs}}]})

        def run(folder, has_tensorflow=True):
            commands = []
            with monkeypatch.context() as patch:
                patch.chdir(folder)
                patch.setattr(importlib.metadata, "distributions", lambda name: [])
                patch.setattr(importlib.util, "find_spec", lambda name: has_tensorflow or None)
                patch.setattr(subprocess, "check_output", lambda command: report)
                patch.setattr(subprocess, "run", lambda words, check: commands.append(words[5:]))
                exec(source.replace("/kaggle/input", str(tmp_path / "input")), {})
            return commands

        return run

    def test_it_takes_the_clone_that_it_is_in(self, install):
        needs, package = install(ROOT / "examples")
        assert needs == ["jax", "tensorflow-datasets>=4.9"] and package == ["--no-deps", ROOT]

    @pytest.mark.parametrize("folder", ["work", "input/wheel", "input/datasets/owner/wheel"])
    def test_it_finds_an_uploaded_or_attached_wheel(self, install, tmp_path, folder):
        put(tmp_path, "work/a.txt", wheel := f"{folder}/keras_vit-0.1.0-py3-none-any.whl")
        assert install(tmp_path / "work")[1] == ["--no-deps", tmp_path / wheel]

    def test_it_says_what_to_upload(self, install, tmp_path):
        with pytest.raises(FileNotFoundError, match="Upload keras_vit-.*make wheel"):
            install(tmp_path)

    @pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has tensorflow-cpu")
    def test_a_tpu_host_gets_tensorflow_for_its_cpu(self, install):
        assert install(ROOT, has_tensorflow=False)[0][-1] == "tensorflow-cpu"
