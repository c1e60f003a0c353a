"""What a model has trained on is never scored, by `evaluate` or by a run that learns from it."""

import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image

from keras_vit import Ensemble, ViT, data, evaluation, training
from keras_vit.backend import tf
from keras_vit.training import folds
from keras_vit.training.plan import plan_run
from keras_vit.training.run_folder import RunFolder
from tests import releases
from tests.helpers import photo, tiny, trained
from tests.scenes import save
from tests.test_cli import call

pytestmark = [
    pytest.mark.any_backend,
    pytest.mark.usefixtures("blank_pictures"),
    pytest.mark.filterwarnings("ignore:The run ends at", "ignore:.* images are left out"),
]
SHORT = {"steps": 1, "batch_size": 4, "verbose": 0}


def fill(root, numbers, classes="bc"):
    for n in numbers:
        save(root / f"{classes[n % len(classes)]}/{n}.png", photo(24, 24, n))
    return root


def numbers(split):
    return {int(Path(path).stem) for path in split.paths}


def planned(start, dataset, teacher=None, folder=None):
    return plan_run(start, dataset, "finetune", {}, 0, teacher, folder=folder).dataset


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """A run with 16 training images and 4 for validation."""
    root = tmp_path_factory.mktemp("first")
    dataset = data.load(fill(root / "photos", range(20)), validation_fraction=0.2, seed=5)
    model = trained(tiny(num_layers=1, class_names=["b", "c"]))
    with releases.without_pictures():
        return training.train(model, dataset, output=root / "run", **SHORT), dataset


def test_the_command_scores_only_what_the_run_did_not_train_on(first, tmp_path, capsys):
    run, _ = first
    for n in range(22):  # Under other names, in another format and at another size.
        save(tmp_path / f"{'bc'[n % 2]}/copy {n}.jpg", photo(24, 24, n).resize((40, 40)))
    found = json.loads(call(capsys, "evaluate", run.output, tmp_path, "--json")[1])
    assert (found["examples"], found["left_out"]) == (6, 16)
    out = call(capsys, "evaluate", run.output / "model.keras", run.output.parent / "photos")[1]
    assert f"{run.metrics['validation_accuracy']:.4f} on 4 images, without 16 that" in out


@pytest.mark.parametrize("form", ["split", "arrays", "stream", "batches", "prepared", "wrapped"])
def test_evaluate_leaves_them_out_in_any_form(first, form):
    run, dataset = first
    model, whole = ViT.from_preset(run.output).reconfigure(), dataset.full_train
    images = np.stack([np.array(Image.open(path)) for path in whole.paths])
    stream = tf.data.Dataset.from_tensor_slices((images, whole.labels)).shuffle(20)
    sources = {
        "arrays": (images, whole.labels),
        "stream": stream,
        "batches": ((x, y) for x, y in stream.batch(3).as_numpy_iterator()),
        "prepared": data.prepare(whole, model, training=True),
    }
    if form == "wrapped":
        model = keras.Sequential([keras.Input((16, 16, 3)), model])
    with pytest.warns(UserWarning, match="16 images are left out"):
        report = evaluation.evaluate(model, sources.get(form, whole))
    expected = evaluation.evaluate(run.model, dataset.validation)
    assert (report.examples, report.left_out, expected.left_out) == (4, 16, 0)
    assert np.array_equal(report.confusion_matrix, expected.confusion_matrix)


def test_training_images_alone_are_refused(first):
    run, dataset = first
    with pytest.raises(ValueError, match="trained on all these 16 images"):
        evaluation.evaluate(run.model, dataset.train)
    fresh = trained(ViT.from_preset(run.output, load_weights=False))
    assert evaluation.evaluate(fresh, dataset.train).examples == 16


@pytest.mark.parametrize("role", ["folder", "object", "teacher"])
def test_a_later_run_holds_the_same_images_out_and_a_share_of_the_new(first, role, tmp_path):
    run, before = first
    photos = fill(fill(tmp_path, range(20)), range(100, 120))
    start = {"folder": run.output, "object": run.model, "teacher": tiny(num_classes=2)}[role]
    after = planned(start, data.load(photos), run.output if role == "teacher" else None)
    old, new = numbers(before.validation), numbers(after.validation) - numbers(before.validation)
    assert old < numbers(after.validation) and len(new) == 2 and min(new) >= 100
    assert len(after.train) + len(after.validation) == 40


def test_given_splits_lose_what_was_trained_on_and_the_record_is_inherited(first, tmp_path):
    run, before = first
    fill(tmp_path / "photos/train", range(100, 110), "abc")
    fill(tmp_path / "photos/test", range(20))
    second = training.train(run.output, tmp_path / "photos", output=tmp_path / "run", **SHORT)
    assert second.metrics["test_examples"] == 4
    assert "Left out 16 test images" in str(planned(run.output, data.load(tmp_path / "photos")))
    assert evaluation.evaluate(ViT.from_preset(second.output), before.full_train).left_out == 16


def test_folds_score_only_new_images_and_their_ensemble_none(first, tmp_path):
    run, before = first
    dataset = data.load(fill(fill(tmp_path / "photos", range(20)), range(100, 108)))
    folds.train_each(2, str(run.output), dataset, "finetune", tmp_path / "cv", **SHORT)
    rows = (tmp_path / "cv/out_of_fold.csv").read_text("utf-8-sig").splitlines()[1:]
    scored = {int(Path(row.split(",")[0]).stem) for row in rows}
    assert scored == numbers(before.validation) | set(range(100, 108))
    with pytest.raises(ValueError, match="out_of_fold"):
        evaluation.evaluate(Ensemble.from_folds(tmp_path / "cv"), dataset.full_train)
    with pytest.warns(UserWarning, match="All the validation images were trained on"):
        assert planned(tiny(num_classes=2), dataset, tmp_path / "cv").validation is None
    with pytest.raises(ValueError, match="too few"), pytest.warns(UserWarning):
        folds.train_each(
            2, tmp_path / "cv/fold_1", before, "finetune", tmp_path / "x", teacher=tmp_path / "cv"
        )


@pytest.mark.parametrize("form", ["folder", "arrays", "stream"])
def test_held_out_images_are_not_distilled_on(first, form, tmp_path, capsys):
    run, before = first
    dataset = data.load(fill(tmp_path / "photos", range(100, 110)))
    held_out = [*numbers(before.validation), *numbers(dataset.validation)]
    images = np.stack([np.array(photo(24, 24, n).resize((32, 32))) for n in [*held_out, 200, 201]])
    for index, image in enumerate(images):
        save(tmp_path / f"more/{index}.jpg", image)
    forms = {"folder": tmp_path / "more", "arrays": images}
    unlabelled = forms.get(form, tf.data.Dataset.from_tensor_slices(images))
    options = SHORT | {"teacher": run.model, "unlabelled": unlabelled, "verbose": 2}
    student = training.train(tiny(num_layers=1, num_classes=2), dataset, **options).model
    out = capsys.readouterr().out
    assert "6 unlabelled images are left out" in out and "and 2 more without labels" in out
    assert evaluation.evaluate(student, (images, np.zeros(8, int))).left_out == 2


def test_a_run_keeps_its_division_and_survives_the_loss_of_a_test_image(tmp_path, monkeypatch):
    fill(tmp_path / "photos/train", range(20))
    fill(tmp_path / "photos/test", [0, 1, 50, 51])
    tiny(num_layers=1).save(start := tmp_path / "start.keras")
    options = SHORT | {"output": tmp_path / "run"}
    expected = data.load(tmp_path / "photos")
    training.train(start, expected, **options)
    with monkeypatch.context() as later_release:
        later_release.setattr(data.Division, "without_duplicates", lambda self: self)
        resumed = planned(start, data.load(tmp_path / "photos"), folder=RunFolder(tmp_path / "run"))
    assert (resumed.train.paths, len(resumed.train)) == (expected.train.paths, 16)
    (tmp_path / "photos/test/b/0.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    with pytest.warns(UserWarning, match="cannot be read"):
        training.train(start, data.load(tmp_path / "photos", skip_corrupt=True), **options)


@pytest.mark.parametrize("copies", ["resaved", "exact", "patients"])
def test_a_run_of_format_1_keeps_the_split_that_it_had(copies, tmp_path, capsys):
    rows = ["file,label,patient_id" if copies == "patients" else "file,label,"]
    for n in range(24):
        name = (
            f"{'train' if n < 22 else 'test'}/{n}.{'png' if n < 12 or copies == 'exact' else 'jpg'}"
        )
        save(tmp_path / "photos" / name, photo(24, 24, n % 12))
        rows.append(f"{name},{'bc'[n % 2]},{f'P{n // 2}' if copies == 'patients' else ''}")
    (table := tmp_path / "photos/labels.csv").write_text("\n".join(rows))
    given = data.load(table, group_column="").division.given
    # It drew with no regard to near duplicates or to a patient's column, and dropped nothing.
    train, validation = data.hold_out(given["train"], 0.1, 0)
    if copies == "exact":
        is_held = np.isin(np.arange(22), [2, 14])
        train, validation = given["train"].subset(~is_held), given["train"].subset(is_held)
    former = data.Dataset("photos", ["b", "c"], train, validation, given["test"], given["train"])
    tiny(num_layers=1).save(start := tmp_path / "start.keras")
    training.train(start, former, output=(run := tmp_path / "run"), **SHORT)

    settings = json.loads((run / "settings.json").read_text())
    del settings["plan"]
    (run / "settings.json").write_text(json.dumps(settings))
    with np.load(run / (roster := ".keras_vit/roster.npz")) as file:
        keys = {name: file[name] for name in (*data.SPLITS, "full_train")}
    RunFolder(run).write(roster, lambda path: np.savez(path, **keys))
    training.train(start, table, output=run, **SHORT | {"verbose": 2})
    assert "is already complete" in capsys.readouterr().out


def test_the_training_images_of_a_released_run_are_known_too(tmp_path, capsys):
    release = releases.STORED / "release_0.2.0"
    photos = shutil.copytree(release / "data/photos", tmp_path / "photos")
    run = release / "finished/classification"
    before = data.load(photos)
    report = evaluation.evaluate(ViT.from_preset(run), before.full_train)
    assert (report.files, report.left_out) == (before.validation.paths, 9)
    assert "on 3 images, which chose the epoch" in call(capsys, "evaluate", run, photos)[1]
    after = planned(run, data.load(fill(photos, range(100, 104), ["added"]), seed=3))
    assert set(before.validation.paths) < set(after.validation.paths) and len(after.validation) == 4


def test_a_damaged_record_stops_a_score_but_no_prediction(tmp_path):
    old, new = fill(tmp_path / "old", range(12)), fill(tmp_path / "new", range(20, 24))
    training.train(
        tiny(num_layers=1, class_names=["b", "c"]), old, output=tmp_path / "run", **SHORT
    )
    (record := tmp_path / "run" / data.PROVENANCE_FILE).write_bytes(b"PK")
    model, images = ViT.from_preset(tmp_path / "run"), data.load(new, validation_fraction=0).train
    assert len(model.classify(images)) == 4
    with pytest.raises(ValueError, match="provenance.npz .* could include the model's training"):
        evaluation.evaluate(model, data.load(old).train)
    with pytest.raises(ValueError, match="could include the model's training"):
        training.train(tmp_path / "run", old, **SHORT)
    record.unlink()
    assert evaluation.evaluate(ViT.from_preset(tmp_path / "run"), images).examples == 4
