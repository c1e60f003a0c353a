import csv
import html
import io
import json
import os
import re
import runpy
import sys

import keras
import numpy as np
import pytest
from PIL import Image

import keras_vit
from _keras_vit_launcher import arguments as launcher
from keras_vit.cli import main
from keras_vit.training.distillation.teacher import Teacher
from keras_vit.training.distillation.teacher_logits import TeacherLogits
from tests.files import put
from tests.helpers import ROOT, colour_folder, photo, python, tiny, trained

LAUNCH = "import sys, _keras_vit_launcher; sys.exit(_keras_vit_launcher.main())"


def call(capsys, *arguments):
    status = main([str(argument) for argument in arguments])
    return status, *capsys.readouterr()


@pytest.mark.any_backend
def test_train_predict_and_evaluate(tmp_path, capsys):
    photos, run = colour_folder(tmp_path / "my photos"), tmp_path / "run"
    tiny(num_classes=7).save(tmp_path / "start.keras")
    flags = [
        "--image-size",
        "8x12",
        "--epochs",
        4,
        "--batch-size",
        7,
        "--set",
        "learning_rate=3e-3",
    ]
    status, out, _ = call(
        capsys, "train", photos, "--output", run, "--preset", tmp_path / "start.keras", *flags
    )
    assert status == 0 and "Epoch 4/4" in out and "Validation accuracy: 1.000" in out

    images = [photos / "red/0.jpg", photos / "blue/0.jpg"]
    _, out, _ = call(capsys, "predict", run / "model.keras", *images, "--top-k", 2, "--json")
    lines = [json.loads(line) for line in out.splitlines()]
    assert [line["image"] for line in lines] == list(map(str, images))
    assert [line["predictions"][0]["label"] for line in lines] == ["red", "blue"]
    assert [list(entry) for entry in lines[0]["predictions"]] == [["label", "probability"]] * 2
    _, out, _ = call(capsys, "evaluate", run, photos, "--json")
    assert (
        json.loads(out).items() >= {"accuracy": 1, "examples": 3, "left_out": 21, "auc": 1}.items()
    )


@pytest.mark.any_backend
@pytest.mark.parametrize("arguments", [["--help"], ["train", "--help"], ["train", "--epoch", "3"]])
def test_help_and_a_mistyped_flag_need_no_keras(arguments):
    done = python(f"import sys; sys.modules['keras'] = None; {LAUNCH}", *arguments, check=False)
    assert done.returncode == (0 if "--help" in arguments else 2)
    assert (done.stdout or done.stderr).startswith("usage: keras-vit")


@pytest.mark.any_backend
def test_the_parser_offers_the_librarys_choices():
    assert set(launcher.LAYOUTS) == set(keras_vit.backend.LAYOUTS)
    assert launcher.PRECISIONS == keras_vit.backend.PRECISIONS
    assert launcher.FORMATS == keras_vit.export.FORMATS


@pytest.mark.skipif(keras.config.backend() != "tensorflow", reason="The noisiest backend shows it")
@pytest.mark.parametrize("level", [{}, {"TF_CPP_MIN_LOG_LEVEL": "3"}], ids=["unset", "set"])
def test_the_executable_prints_one_message_for_a_mistake(monkeypatch, level):
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL")
    done = python(LAUNCH, "evaluate", "vit_b61", "sample", "--json", check=False, **level)
    assert (done.returncode, done.stdout) == (1, "")
    assert (
        done.stderr.startswith("keras-vit: error: Unknown preset") and done.stderr.count("\n") == 1
    )


@pytest.mark.any_backend
class TestCommands:
    def test_check_reports_and_tries_the_machine(self, capsys):
        status, out, error = call(capsys, "check")
        assert (status, error) == (0, "") and f"keras {keras.__version__}\n" in out
        assert "1 × CPU in float32" in out and "gives the same outputs when loaded" in out

    def test_output_in_a_code_page_that_lacks_a_character(self, tmp_path, monkeypatch):
        photos = colour_folder(tmp_path / "鳥", 2)
        monkeypatch.setattr(sys, "stdout", out := io.TextIOWrapper(io.BytesIO(), "cp437"))
        keras_vit.training.train(tiny(num_layers=1), photos, output=photos / ".run", epochs=1)
        assert main(["predict", str(photos / ".run"), str(photos / "red/0.jpg")]) == 0
        printed = out.buffer.getvalue().decode("cp437")
        assert "Using 1 x CPU" in printed and printed.count("\\u9ce5") == 3

    def test_lists(self, capsys):
        names = [line.split()[0] for line in call(capsys, "presets")[1].splitlines()[1:]]
        assert names == keras_vit.list_presets()
        assert "cifar_locality" in call(capsys, "recipes")[1]
        assert "epochs = 40" in call(capsys, "recipes", "cifar")[1]

    @pytest.mark.parametrize(
        ("arguments", "message"),
        [
            ("train {tmp} --output {tmp}/run", "has no images"),
            ("train --output {tmp}/run --image-size 100", "not divisible"),
            ("train --output {tmp}/run --recipe cifar10", "Did you mean 'cifar'"),
            ("train --output {tmp}/run --set epoch=1", "Did you mean 'epochs'"),
            ("train --output {tmp}/run --set seed=1", "no argument 'seed'"),
            ("train --output gs://bucket/run", "local or mounted folder"),
            ("predict {files}/timm_vit {tmp}/absent.jpg", "no image at"),
            ("evaluate {files}/timm_vit sample", "5 unnamed classes and the data has 10"),
        ],
    )
    def test_mistakes_get_one_message(self, arguments, message, tmp_path, capsys):
        arguments = arguments.format(tmp=tmp_path, files=ROOT / "tests/checkpoints/files").split()
        status, out, error = call(capsys, *arguments)
        assert (status, out) == (1, "") and message in error and "Traceback" not in error
        assert not (tmp_path / "run").exists()

    def test_the_tfds_example_runs(self, tmp_path, monkeypatch):
        photos, preset = (
            colour_folder(tmp_path / "photos"),
            ROOT / "tests/checkpoints/files/timm_vit",
        )
        flags = [
            "--preset",
            preset,
            "--image-size",
            16,
            "--epochs",
            1,
            "--output",
            tmp_path / "m.keras",
        ]
        monkeypatch.setattr(sys, "argv", ["example", *map(str, [photos, *flags])])
        runpy.run_path(str(ROOT / "examples/finetune_tfds.py"), run_name="__main__")
        assert keras_vit.ViT.from_preset(tmp_path / "m.keras").class_names == [
            "blue",
            "green",
            "red",
        ]

    def test_few_shot_and_the_report(self, tmp_path, capsys):
        photos = colour_folder(tmp_path / "photos", 10)
        trained(tiny(class_names=["blue", "green", "red"])).save(model := tmp_path / "m.keras")
        _, out, _ = call(capsys, "evaluate", model, photos, "--shots", 5, "--json")
        assert json.loads(out) == {"accuracy": 1, "examples": 3, "shots": 5}
        _, out, error = call(capsys, "evaluate", model, photos, "--output", tmp_path / "report")
        assert "If the model trained on them" in error
        assert "Top-5" not in out and (tmp_path / "report/mistakes.png").exists()

    def test_top_5_accuracy_is_printed_for_more_than_five_classes(self, tmp_path, capsys):
        model = tiny(num_layers=1, class_names=["blue", "green", "red", "x", "y", "z"])
        model.get_layer("head").set_weights([np.eye(16, 6) * 1e-3, np.array([1, 1, 1, 2, 2, 0])])
        model.save(tmp_path / "m.keras")
        _, out, _ = call(capsys, "evaluate", tmp_path / "m.keras", colour_folder(tmp_path / "p"))
        assert "Accuracy: 0.0000" in out and "Top-5 accuracy: 1.0000" in out

    def test_inspect_keeps_names_as_plain_text(self, tmp_path, capsys):
        names = ["<b>bold", r"$\oops$", "a & b"]  # As a formula, the second would not draw.
        trained(tiny(class_names=names, stem={"depths": ()}, patch_size=1)).save(
            tmp_path / "m.keras"
        )
        photo(20, 30).save(image := tmp_path / "<i>$x$.png")
        assert (
            call(capsys, "inspect", tmp_path / "m.keras", image, "--output", tmp_path / "o")[0] == 0
        )
        page = (tmp_path / "o/index.html").read_text()
        assert "<b>" not in page and "<i>" not in page
        assert all(html.escape(name) in page for name in [*names, image.name])
        assert "they are not pictures" in page  # A hybrid's filters.
        shown = set(re.findall('src="(.*?)"', page))
        assert shown == {path.name for path in (tmp_path / "o").glob("*.png")} and len(shown) == 7

    def test_masks_and_a_teacher_read_scans_by_the_models_range(self, tmp_path, capsys):
        scan = np.random.default_rng(0).integers(0, 1024, (16, 16), dtype="uint16")
        Image.fromarray(scan).save(file := tmp_path / "scan.png")
        model = trained(tiny(num_layers=1, task="segmentation", pixel_range=(0, 4095)))
        model.save(tmp_path / "m.keras")
        _, out, _ = call(capsys, "predict", tmp_path / "m.keras", file, "--json")
        [mask] = model.segment(np.round(scan / 4095 * 255).astype("uint8"))
        shares = {int(x["label"]): x["share"] for x in json.loads(out)["predictions"]}
        assert shares == pytest.approx({x: (mask == x).mean() for x in np.unique(mask)}, abs=0.02)

        teacher = Teacher(trained(tiny(num_layers=1, pixel_range=(0, 4095))), [], False)
        teacher.match_student(student := tiny(num_layers=1, float_range=(0, 1)))
        view = TeacherLogits(teacher, None, None).view(student.config)
        assert (view.pixel_range, view.float_range) == ((0, 4095), (0, 1))

    def test_predict_goes_on_past_unreadable_files(self, tmp_path, capsys, monkeypatch):
        monkeypatch.chdir(tmp_path)
        model = trained(tiny(class_names=["=1+1", "é", "-x"], crop_fraction=0.8))
        model.save("m.keras")
        colour_folder(tmp_path / "=photos", 6)
        put(tmp_path, "=photos/blue/3.jpg", "=photos/notes.txt", "=photos/.a.jpg", content=b"?")
        good = [f"=photos/{name}/{n}.jpg" for name in ("blue", "green", "red") for n in range(6)]
        del good[3]
        (tmp_path / "=photos/closed").mkdir()
        scandir = os.scandir  # Permissions do not stop the superuser, so the refusal is staged.
        monkeypatch.setattr(os, "scandir", lambda p: scandir(str(p).replace("closed", "closed/x")))
        flags = ["--json", "--top-k", 9, "--csv", "out.csv"]
        status, out, error = call(capsys, "predict", "m.keras", "=photos", "absent.jpg", *flags)
        assert status == 1 and len(error.splitlines()) == 4
        assert all(name in error for name in ("blue/3.jpg", "absent.jpg", "notes.txt", "closed"))
        monkeypatch.setattr(os, "scandir", scandir)

        lines, answers = list(map(json.loads, out.splitlines())), model.classify(good)
        with open("out.csv", encoding="utf-8-sig", newline="") as file:
            header, *rows = csv.reader(file)
        assert header[:5] == ["image", "label", "probability", "label_2", "probability_2"]
        for path, answer, line, row in zip(good, answers, lines, rows, strict=True):
            names, chances = zip(*answer, strict=True)
            assert line["image"] == path and row[0] == f"'{path}" and len(row) == len(header)
            assert row[1::2] == [name if name == "é" else f"'{name}" for name in names]
            assert list(map(float, row[2::2])) == pytest.approx(chances, abs=1e-5)
            assert [x["probability"] for x in line["predictions"]] == pytest.approx(chances, 1e-4)

        assert len(keras_vit.data.load("out.csv", validation_fraction=0).train) == 17  # As labels.
        assert call(capsys, "predict", "m.keras", good[0], "--csv", "out.csv")[0] == 0
        status, _, error = call(capsys, "predict", "m.keras", good[0], "--csv", "=photos/notes.txt")
        assert status == 1 and "holds no predictions" in error
        assert (tmp_path / "=photos/notes.txt").read_text() == "?"

    def test_a_label_file_with_several_labels(self, tmp_path, capsys, blank_pictures):
        photos = colour_folder(tmp_path / "photos")
        tags = {"blue": "cold", "green": "cold+leafy", "red": "warm"}
        rows = [f"{name}\\{n};{tag}" for name, tag in tags.items() for n in range(8)]
        put(tmp_path, "tables/a.csv", content="\n".join(["Foto;Art", *rows]).encode())
        put(photos, "red/0.jpg", content=b"")
        source = [tmp_path / "tables/a.csv", "--images", photos, "--label-separator", "+"]
        source += ["--file-column", "Foto", "--label-column", "Art", "--skip-corrupt"]
        tiny().save(start := tmp_path / "start.keras")
        flags = [
            "--preset",
            start,
            "--epochs",
            10,
            "--batch-size",
            4,
            "--set",
            "learning_rate=1e-2",
        ]
        status, _, error = call(capsys, "train", *source, *flags, "--output", tmp_path / "run")
        assert status == 0 and "red/0.jpg: it is empty" in error, error

        _, out, _ = call(capsys, "evaluate", tmp_path / "run", *source, "--json")
        assert (
            json.loads(out).items()
            >= {"accuracy": 1, "examples": 3, "mean_average_precision": 1}.items()
        )
        _, out, _ = call(capsys, "evaluate", tmp_path / "run", *source)
        assert out.splitlines()[-1].split() == ["warm", "1", *["1.0000"] * 4]
        _, out, _ = call(capsys, "predict", tmp_path / "run", photos / "green/0.jpg", "--json")
        likely = {x["label"] for x in json.loads(out)["predictions"] if x["probability"] > 0.5}
        assert likely == {"cold", "leafy"}


@pytest.mark.skipif(keras.config.backend() != "tensorflow", reason="Export is quickest there")
def test_cheap_training_skips_corrupt_files_and_exports(tmp_path, capsys, blank_pictures):
    photos, run = colour_folder(tmp_path / "photos", 4), tmp_path / "run"
    (photos / "red" / "bad.jpg").write_text("no picture")
    trained(tiny()).save(tmp_path / "start.keras")
    flags = [
        "--lora-rank",
        "2",
        "--frozen-blocks",
        "1",
        "--merge-tokens",
        "2",
        "--epochs",
        "1",
        "--skip-corrupt",
    ]
    start = ["--preset", tmp_path / "start.keras", "--output", run]
    assert call(capsys, "train", photos, *start, *flags)[0] == 0
    config = keras_vit.ViT.from_preset(run).config
    assert (config.lora_rank, config.frozen_blocks, config.merge_tokens) == (2, 1, 2)
    assert list(json.loads((run / "skipped.json").read_text())) == [str(photos / "red" / "bad.jpg")]

    assert call(capsys, "export", run, tmp_path / "a.onnx", "--int8", "--merge-tokens", 3)[0] == 0
    notes = json.loads((tmp_path / "a.onnx.json").read_text())
    assert (notes["int8"], notes["merge_tokens"], notes["class_names"][2]) == (True, 3, "red")
