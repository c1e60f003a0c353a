"""`export.load`, and the commands that take an export."""

import json
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest

from keras_vit import Ensemble, export, outputs
from keras_vit.cli import main
from keras_vit.export import libraries
from tests.helpers import COLOURS, close, colour_folder, photo, pixels, python, tiny, trained
from tests.scenes import shades

pytestmark = pytest.mark.skipif(
    keras.config.backend() != "tensorflow", reason="Other backends hand the work to TensorFlow"
)


@pytest.fixture(scope="module")
def model():
    return trained(tiny(class_names=list(COLOURS), crop_fraction=0.8, interpolation="bicubic"))


@pytest.fixture(scope="module")
def file(model, tmp_path_factory):
    return export.save(model, tmp_path_factory.mktemp("export") / "a.onnx").path


def check_answers(loaded, model):
    photos = [photo(30, 50), photo(41, 23, 1), photo(16, 16, 2)]
    found, expected = (np.array(x.classify(photos, batch_size=2)) for x in (loaded, model))
    assert (found[..., 0] == expected[..., 0]).all()
    close(found[..., 1].astype(float), expected[..., 1].astype(float), 1e-4)
    close(loaded.embed(photos), model.embed(photos), 1e-4)
    close(loaded.predict(pixels(5), 2), model.predict_on_batch(pixels(5)), 1e-4)
    with ThreadPoolExecutor(4) as server:  # Its threads share the one model.
        answers = list(server.map(loaded.predict, pixels(40)[:, None]))
    close(np.concatenate(answers), model.predict_on_batch(pixels(40)), 1e-4)
    assert loaded.classify([]) == [] and loaded.embed([]).shape == (0, 16)


@pytest.mark.parametrize("runtime", ["openvino", "onnxruntime"])
def test_an_onnx_file_alone_answers_as_the_model_does(model, file, tmp_path, monkeypatch, runtime):
    monkeypatch.setattr(libraries, "has", lambda name: name != "openvino" or name == runtime)
    loaded = export.load(shutil.copy(file, tmp_path / "renamed.ONNX"))
    assert (loaded.runtime, loaded.class_names) == (runtime, list(COLOURS))
    check_answers(loaded, model)


def copy_over(source, target):
    if source.is_dir():
        shutil.copytree(source, target, dirs_exist_ok=True)
    else:
        shutil.copy(source, target)


def as_format_1(done):
    """Returns a copy of a LiteRT file or a SavedModel as 0.2.0 wrote it, described only beside."""
    path, described = done.path.with_stem("old"), json.loads(done.description.read_text())
    if done.path.is_dir():
        shutil.copytree(done.path, path, ignore=shutil.ignore_patterns("assets.extra"))
    else:
        [member] = zipfile.ZipFile(done.path).infolist()
        path.write_bytes(done.path.read_bytes()[: member.header_offset])
    del described["pixel_range"], described["float_range"]
    outputs.write_json(f"{path}.json", described | {"format_version": 1})
    return path


@pytest.mark.parametrize("name", ["a.onnx", "a.tflite", "a"])
def test_a_stale_description_is_never_believed(model, tmp_path, name):
    other = trained(tiny(class_names=["x", "y", "z"], num_layers=1), seed=1)
    mine, theirs = export.save(model, tmp_path / name), export.save(other, tmp_path / "b" / name)
    check_answers(export.load(mine.path), model)
    if name != "a.onnx":
        old = as_format_1(mine)
        assert export.load(old).config == export.load(mine.path).config.replace(
            pixel_range=(0, 65535)
        )
        copy_over(old, theirs.path)
        with pytest.raises(ValueError, match="is not the export that .* describes"):
            export.load(theirs.path)
    copy_over(mine.path, theirs.path)
    assert export.load(theirs.path).class_names == list(COLOURS)


def test_an_untrained_head_gives_no_answers(tmp_path):
    loaded = export.load(export.save(tiny(num_layers=1), tmp_path / "a.onnx").path)
    assert loaded.embed(pixels(2)).any() and not loaded.predict(pixels(2)).any()
    with pytest.raises(ValueError, match="is all zeros"):
        loaded.classify(pixels(2))


def test_the_members_of_an_ensemble_read_deep_images_alike(file, model):
    scans = model.reconfigure(pixel_range=(0, 4095))
    assert Ensemble([export.load(file), scans]).config.pixel_range == (0, 4095)
    for name, stored in (("pixel_range", (0, 1023)), ("float_range", (0, 1))):
        with pytest.raises(ValueError, match=f"must not differ in `{name}`"):
            Ensemble([scans, scans.reconfigure(**{name: stored})])


def test_the_commands_take_an_export(model, file, tmp_path, capsys):
    photos, printed, figures = colour_folder(tmp_path / "photos", 2), [], []
    model.save(tmp_path / "a.keras")
    for name in (file, tmp_path / "a.keras"):
        assert main(["evaluate", str(name), str(photos), "--json"]) == 0
        assert main(["predict", str(name), str(photos), "--json", "--top-k", "1"]) == 0
        report, *lines = map(json.loads, capsys.readouterr().out.splitlines())
        printed.append([line["predictions"][0]["label"] for line in lines])
        del report["per_class"], report["thresholds"]
        figures.append(np.hstack(list(report.values())))
    assert printed[0] == printed[1] and len(printed[0]) == 6
    close(*figures, 1e-4)


def test_what_is_no_whole_export_is_named(model, file, tmp_path):
    (tmp_path / "cut.onnx").write_bytes(file.read_bytes()[:999])
    (tmp_path / "alone.tflite").write_bytes(b"TFL3")
    (tmp_path / "a.keras").touch()
    for name, message in [
        ("none.onnx", "There is no export"),
        ("cut.onnx", "is damaged"),
        ("alone.tflite", "has no description"),
        ("a.keras", "`ViT.from_preset` opens"),
    ]:
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            export.load(tmp_path / name)
    with pytest.raises(ValueError, match=r"shape \(images, 16, 16, 3\)"):
        export.load(file).predict(pixels(2, (20, 20)))


def test_the_package_that_sends_telemetry_is_never_imported(tmp_path):
    (tmp_path / "openvino_telemetry.py").write_text("raise SystemExit('It was imported.')")
    code = (
        "from keras_vit.export import libraries\n"
        "libraries.load('nncf'); print(libraries.load('openvino').Core().available_devices)"
    )
    assert "CPU" in python(code, backend="jax", PYTHONPATH=str(tmp_path)).stdout


@pytest.mark.parametrize(
    "name", ["a.onnx", *(pytest.param(x, marks=pytest.mark.slow) for x in ("a.tflite", "a"))]
)
def test_numbers_and_masks_come_back_with_a_true_description(tmp_path, name):
    images, targets = shades(4)
    numbers = trained(tiny(task="regression", class_names=["price", "share"], num_layers=1))
    numbers.get_layer("target_scale").adapt(targets)
    done = export.save(numbers, tmp_path / "numbers" / name, images=images)
    assert json.loads(done.description.read_text())["output"] == {
        "name": "estimates",
        "activation": None,
    }
    assert export.load(done.path).estimate(images) == pytest.approx(numbers.estimate(images), 1e-4)

    masks = trained(tiny(task="segmentation", image_size=(16, 24), num_layers=1))
    masks.get_layer("head").source_size.assign([20, 30])
    done = export.save(masks, tmp_path / "masks" / name, images=images)
    assert json.loads(done.description.read_text())["output"]["shape"] == [None, 16, 24, 3]
    loaded, photos = export.load(done.path), [photo(45, 70), photo(60, 99)]
    for found, expected in zip(loaded.segment(photos), masks.segment(photos), strict=True):
        assert (found == expected).mean() > 0.999
    close(loaded.embed(photos), masks.embed(photos), 1e-4)
    with pytest.raises(ValueError, match="Use `segment`"):
        loaded.classify(photos)
    with pytest.raises(ValueError, match="cannot hold this head"):
        export.save(masks, tmp_path / "hub", format="transformers")
