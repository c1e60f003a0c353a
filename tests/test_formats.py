"""What users have stored keeps opening, and what a later release stores is refused clearly."""

import importlib.util
import json
import shutil
import zipfile

import keras
import numpy as np
import pytest

from keras_vit import ViT, training
from tests.helpers import ROOT, close, colour_folder, numpy, tiny
from tests.stored import write

STORED = ROOT / "tests" / "stored"


@pytest.mark.parametrize("file", sorted(STORED.glob("v*/*.keras")), ids=lambda file: file.stem)
def test_a_stored_model_gives_its_outputs(file):
    expected, model = np.load(file.with_name("expected.npz")), keras.models.load_model(file)
    classifier = model.vit if file.stem == "masked" else model
    close(classifier.predict_on_batch(expected["images"]), expected[file.stem], 1e-4)
    if file.stem == "plain":
        assert model.class_names == ["cat", "chien", "鳥"]
    if file.stem == "lora":
        assert numpy(model.optimizer.iterations) == 1 and len(model.trainable_weights) == 6


@pytest.mark.parametrize("stored", sorted(STORED.glob("v*")), ids=lambda stored: stored.name)
def test_a_stored_run_resumes_and_ends_as_an_unbroken_one(stored, tmp_path, blank_pictures):
    shutil.copytree(stored / "run", tmp_path / "run")
    counter, expected = write.Interrupt(), np.load(stored / "expected.npz")
    run = write.train(stored, tmp_path / "run", callbacks=[counter])
    assert 0 < counter.steps < 3 and len(run.history["loss"]) == 2
    close(run.model.predict_on_batch(expected["images"]), expected["run"], 1e-4)


@pytest.mark.any_backend
@pytest.mark.parametrize("load", [keras.models.load_model, ViT.from_preset])
def test_a_model_of_a_later_format_is_refused(load, tmp_path):
    tiny().save(tmp_path / "now.keras")
    with (
        zipfile.ZipFile(tmp_path / "now.keras") as now,
        zipfile.ZipFile(tmp_path / "later.keras", "w") as later,
    ):
        saved = json.loads(now.read("config.json"))
        assert saved["config"]["format_version"] == 2
        saved["config"] |= {"format_version": 99, "a_later_setting": True}
        for name in now.namelist():
            later.writestr(name, json.dumps(saved) if name == "config.json" else now.read(name))
    with pytest.raises(ValueError, match="^The saved model has format version 99.*Upgrade"):
        load(tmp_path / "later.keras")


@pytest.mark.any_backend
def test_a_run_of_a_later_format_is_refused_and_left_as_it_is(tmp_path):
    (run := tmp_path / "run").mkdir()
    (run / "settings.json").write_text(text := '{"format_version": 99, "recipe": {}}')
    with pytest.raises(ValueError, match="run has format version 99.*Upgrade"):
        training.train(tiny(), colour_folder(tmp_path / "photos"), output=run, verbose=0)
    assert (run / "settings.json").read_text() == text


@pytest.mark.any_backend
def test_the_modules_that_stored_files_name_need_not_exist():
    with zipfile.ZipFile(STORED / "v1/multi_label.keras") as file:
        assert b'"keras_vit.models.optimizers"' in file.read("config.json")
    assert importlib.util.find_spec("keras_vit.models.optimizers") is None
    model = keras.models.load_model(STORED / "v1/multi_label.keras")
    assert type(model.optimizer) is training.MomentumSGD and model.config.task == "multi_label"


@pytest.mark.any_backend
def test_a_setting_that_a_stored_run_lacks_takes_its_default(tmp_path, blank_pictures):
    """Its record loses a setting of each kind, as if all of them had been added since."""
    stored = STORED / "v1"
    shutil.copytree(stored / "run", run := tmp_path / "run")
    saved = json.loads((run / "settings.json").read_text())
    del saved["recipe"]["decay"], saved["model"]["mlp"], saved["model"]["multi_label"]
    (run / "settings.json").write_text(json.dumps(saved))
    with pytest.raises(ValueError, match='recipe.decay: was "cosine", now "linear"'):
        write.train(stored, run, decay="linear")
    expected = np.load(stored / "expected.npz")
    close(
        write.train(stored, run).model.predict_on_batch(expected["images"]), expected["run"], 1e-4
    )
