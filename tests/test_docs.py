"""Runs the manual's Python examples, with tiny stand-ins for what would be downloaded."""

import ast
import json
import re
import shutil
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest

import keras_vit
from keras_vit.backend.tf_data import tf
from keras_vit.export.description import describe
from keras_vit.training import box_probe
from tests.helpers import ROOT, close, colour_folder, photo, pixels, tiny, trained
from tests.models.test_zero_shot import with_words
from tests.objects import objects, write_voc
from tests.scenes import scene_folder
from tests.tasks.test_autoencoder import saved_peer

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
STAND_INS = {
    '"vit_b16"': '"tiny.keras"',
    '"dinov2_s14"': '"tiny.keras"',
    '"mae_b16"': '"mae"',
    '"vit_r50_b16"': '"vit_r_ti16", load_weights=False',
    '"bit_r152x4"': '"bit_r50x1", depths=[1], width=32',
    '"oxford_iiit_pet"': '"photos"',
    "EfficientNetB0(include_top=False), num_layers=4": (
        "MobileNet(include_top=False, weights=None, alpha=0.25), num_layers=1, hidden_dim=24"
    ),
    '"siglip_b16", ["cat", "dog"]': '"words", ["red", "blue"]',
    "[2, 5, 8, 11]": "[0]",
    "scores >= 0.5": "scores >= 0.05",
    "Resampling.BICUBIC": "Resampling.BILINEAR",
    '"more_photos"': '"photos/train/red"',
}


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def on_one_backend(pages):
    """Pages with exports run on TensorFlow, since others start a process for each export."""
    is_other = keras.config.backend() != "tensorflow"
    on_tensorflow = pytest.mark.skipif(is_other, reason="Export is quickest there")
    marks = dict.fromkeys(("export", "detection", "quickstart"), on_tensorflow)
    return [
        pytest.param(page, id=page.stem, marks=marks.get(page.stem, pytest.mark.any_backend))
        for page in pages
    ]


@pytest.fixture
def a_users_folder(tmp_path, monkeypatch, blank_pictures):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(keras_vit.backend.devices, "_asked", {})
    real = keras_vit.evaluation.imagenet_real  # It needs ImageNet, so only the call is checked.
    monkeypatch.setattr(keras_vit.evaluation, "imagenet_real", mock.create_autospec(real))
    trained(tiny(num_layers=1, class_names=["blue", "green", "red"])).save("tiny.keras")
    colour_folder(tmp_path / "photos" / "train", 12)
    colour_folder(tmp_path / "photos" / "test", 2, seed=1)
    shutil.make_archive("photos", "zip", "photos")
    for name in ("cat", "a", "b"):
        photo(20, 30).save(f"{name}.jpg")
    files = [(path.as_posix(), path.parent.name) for path in tmp_path.glob("photos/*/*/*")]
    rows = [(name.removeprefix(f"{tmp_path}/photos/"), label) for name, label in files]
    table = "".join(f"{name},{label},{name},{label}\n" for name, label in rows)
    (tmp_path / "labels.csv").write_text(f"file,label,Foto,Art\n{table}")
    table = "".join(f"{name},{label},{at // 2}\n" for at, (name, label) in enumerate(rows))
    (tmp_path / "lesions.csv").write_text(f"file,label,patient\n{table}")
    table = "".join(f"{name},{10 * len(label)}\n" for name, label in rows)
    (tmp_path / "ages.csv").write_text(f"file,age\n{table}")
    table = "".join(f"{name},{label} bright\n" for name, label in rows)
    (tmp_path / "tags.csv").write_text(f"file,label\n{table}")


@pytest.mark.parametrize("page", on_one_backend(filter(examples, PAGES)))
def test_a_pages_examples_run(page, a_users_folder, monkeypatch):
    names = {"keras_vit": keras_vit, "ViT": keras_vit.ViT, "data": keras_vit.data}
    names |= {
        "model": keras_vit.ViT.from_preset("tiny.keras"),
        "pets": names["data"].load("photos"),
    }
    if "camvid" in "".join(examples(page)):
        scene_folder(Path("camvid"), 6)
    if "bccd" in "".join(examples(page)):
        write_voc(Path("bccd"), *objects(8))
        monkeypatch.setattr(box_probe, "_MOST_VIEWS", 24)
    if "good_parts" in "".join(examples(page)):
        shutil.copytree("photos/train/red", "good_parts")
    if "siglip_b16" in "".join(examples(page)):
        with_words("siglip", Path("words"))
    if "mae_b16" in "".join(examples(page)):
        saved_peer(Path("mae"))
    for source in examples(page):
        for real, small in STAND_INS.items():
            source = source.replace(real, small)
        *statements, last = ast.parse(source).body
        exec(compile(ast.Module(statements, []), page.name, "exec"), names)
        shown = (eval if isinstance(last, ast.Expr) else exec)(ast.unparse(last), names)
        for path in re.findall(r'(?:output=|savefig\(|save\(\w+, |save\()"(.*?)"', source):
            assert Path(path).stat().st_size, path
        if "suppression" in source:  # The deployed file finds what the model does.
            [expected] = names["model"].detect("a.jpg", 0.05)
            assert 0 < len(names["found"]) <= len(expected["scores"])
            close(names["found"][0][0], expected["boxes"][0], 2)
        elif "InferenceSession" in source:
            assert shown == names["model"].classify("cat.jpg")[0][0][0]
    for model in (value for value in names.values() if isinstance(value, keras_vit.ViT)):
        assert np.isfinite(model.embed("cat.jpg")).all()


@pytest.mark.any_backend
@pytest.mark.parametrize("size", [(50, 83), (83, 50)])
@pytest.mark.parametrize(
    "rule",
    [
        {},
        {"crop_fraction": 0.875, "interpolation": "bicubic"},
        {"crop_fraction": 0.875, "stretch_before_crop": True},
    ],
)
def test_the_deployed_example_resizes_as_the_model_does(rule, size, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = trained(tiny(image_size=(16, 24), class_names=["a", "b", "c"], **rule))
    metadata = {"keras_vit": json.dumps(describe(model, "onnx", int8=False))}
    photo(*size).save("cat.jpg")
    session = mock.Mock(run=lambda _, inputs: [model.predict_on_batch(inputs["images"])])
    session.get_modelmeta().custom_metadata_map = metadata
    monkeypatch.setattr("onnxruntime.InferenceSession", lambda _: session)
    exec(examples(ROOT / "docs/export.md")[1], names := {})
    odds = np.exp(names["logits"][0])
    close(odds / odds.sum(), [chance for _, chance in sorted(model.classify("cat.jpg")[0])], 1e-5)


def code_in_tables(page):
    """Returns each call in a table, but for other libraries' in the first column."""
    rows = re.findall(r"^\|(.*)\|$", page.read_text(), re.MULTILINE)
    cells = [row.partition("|")[2] if page.stem == "models" else row for row in rows]
    spans = [span for cell in cells for span in re.findall(r"`([^`]+)`", cell)]
    return [span for span in spans if re.search(r"[\w\]]\(", span) and "..." not in span]


@pytest.mark.parametrize("page", on_one_backend(filter(code_in_tables, PAGES)))
def test_the_code_in_a_pages_tables_runs(page, a_users_folder):
    import onnxruntime
    from ai_edge_litert.interpreter import Interpreter

    model = keras_vit.ViT.from_preset("tiny.keras")
    names = vars(keras_vit) | vars(keras_vit.data) | {"keras_vit": keras_vit, "keras": keras}
    names |= {"onnxruntime": onnxruntime, "Interpreter": Interpreter, "tf": tf, "blocks": [0]}
    names |= {"model": model, "compile": model.compile, "x": pixels().astype("float32")}
    names |= {"split": keras_vit.data.load("photos").test, "image": "cat.jpg", "path": "cat.jpg"}
    names |= {"folder": ROOT / "tests/checkpoints/files/timm_vit"}
    formats = {"onnxruntime.": "m.onnx", "Interpreter(": "m.tflite", "saved_model.": "m"}
    for source in code_in_tables(page):
        for preset in re.findall(r'from_preset\("(\w+)"', source):  # Paths have other characters.
            assert preset in keras_vit.list_presets()
        source = re.sub(r'from_preset\("[^"]*"', 'from_preset("tiny.keras"', source)
        file = next((file for word, file in formats.items() if word in source), None)
        if file is None:
            exec(source, names)
            continue
        *statements, last = source.split("; ")
        names["path"] = str(keras_vit.export.save(model, file).path)
        exec("\n".join(statements), names)
        close(np.array(eval(last, names)), model.predict_on_batch(names["x"]), 1e-4)


@pytest.mark.any_backend
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_pages_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
