"""A run knows its data, and outlives a file that goes bad."""

import json
import shutil

import keras
import numpy as np
import pandas as pd
import pytest

from keras_vit import data, training
from keras_vit.backend import tf
from keras_vit.cli import main
from keras_vit.training import RunFolder, manifest
from tests.files import put
from tests.helpers import array_split, close, colour_folder, pixels, tiny, trained
from tests.scenes import save, scenes

pytestmark = pytest.mark.usefixtures("blank_pictures")


def train(photos, output, **options):
    keras.utils.set_random_seed(0)
    options = {"epochs": 3, "batch_size": 8, "verbose": 0} | options
    return training.train(tiny(num_layers=1), photos, output=output, **options)


def before_epoch(number, action):
    return [keras.callbacks.LambdaCallback(on_epoch_begin=lambda n, _: n == number and action())]


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.any_backend
def test_a_copy_is_the_same_data_and_another_picture_is_not(tmp_path, capsys):
    train(colour_folder(tmp_path / "photos"), tmp_path / "run", epochs=1)
    copy = shutil.copytree(tmp_path / "photos", tmp_path / "copy", copy_function=shutil.copy)
    train(copy, tmp_path / "run", epochs=1, verbose=2)
    assert "already complete" in capsys.readouterr().out
    shutil.copy(copy / "red/0.jpg", data.load(copy).train.paths[3])
    with pytest.raises(ValueError, match="pictures.train: was"):
        train(copy, tmp_path / "run", epochs=1)


@pytest.mark.any_backend
@pytest.mark.filterwarnings("error::UserWarning", "ignore:The run ends")
@pytest.mark.parametrize("place", ["run", "runs/first", ".", "red/run"])
def test_a_run_inside_the_data_is_no_part_of_it(place, tmp_path):
    before = data.load(colour_folder(tmp_path, 3))
    train(before, tmp_path / place, epochs=1)
    for _ in range(2):
        after = data.load(tmp_path)
        assert (after.class_names, after.train.paths) == (before.class_names, before.train.paths)
        shutil.rmtree(tmp_path / place / ".keras_vit", ignore_errors=True)  # As 0.1.0 left it.


@pytest.mark.any_backend
def test_a_run_names_a_file_that_goes_bad_and_goes_on(tmp_path):
    photos = data.load(colour_folder(tmp_path / "photos"))
    cut, gone = photos.train.paths[0], photos.validation.paths[0]

    def damage():
        put(tmp_path, cut, content=b"\xff\xd8\xff")
        (tmp_path / gone).unlink(missing_ok=True)

    with pytest.warns(UserWarning, match=f"(?s)goes on without.*{cut}"):
        run = train(photos, tmp_path / "run", callbacks=before_epoch(1, damage))
    assert run.history["updates"] == [3, 6, 9]
    assert json.loads((tmp_path / "run/skipped.json").read_text()).keys() == {cut, gone}


@pytest.mark.any_backend
@pytest.mark.filterwarnings("ignore:1 of the images")
@pytest.mark.parametrize("suffix", [".jpg", ".png"])
def test_skipping_a_bad_file_resumes_the_run_with_its_own_splits(suffix, tmp_path):
    def started(name):
        photos = data.load(colour_folder(tmp_path / name, suffix=suffix))
        return photos, lambda: put(tmp_path, photos.train.paths[0], content=b"")

    photos, damage = started("a")
    unbroken = train(photos, None, callbacks=before_epoch(1, damage))
    photos, damage = started("b")
    with pytest.raises(KeyboardInterrupt):
        train(photos, tmp_path / "run", callbacks=before_epoch(1, interrupt))
    damage()
    reloaded = data.load(tmp_path / "b", skip_corrupt=True)
    assert reloaded.validation.paths != photos.validation.paths
    resumed = train(reloaded, tmp_path / "run")
    close(resumed.history["val_loss"], unbroken.history["val_loss"])

    (tmp_path / photos.train.paths[1]).unlink()  # Nobody has said that this one is bad.
    with pytest.raises(ValueError, match="other settings"):
        train(data.load(tmp_path / "b", skip_corrupt=True), tmp_path / "run")


@pytest.mark.any_backend
def test_a_lost_disk_stops_the_run_and_a_pipeline_names_the_file(tmp_path):
    photos = data.load(colour_folder(tmp_path / "photos"))
    batches = data.prepare(photos.train, tiny())
    put(tmp_path, photos.train.paths[0], content=b"?")
    with pytest.raises(tf.errors.InvalidArgumentError, match=photos.train.paths[0]):
        list(batches)
    shutil.rmtree(tmp_path / "photos")
    with pytest.raises(OSError, match="24 images can no longer be read"):
        train(photos, None)


@pytest.mark.any_backend
def test_a_run_of_the_first_release_keeps_its_order_of_numbered_folders(tmp_path):
    for old, new in zip(("blue", "green", "red"), ("10", "2", "9"), strict=True):
        colour_folder(tmp_path / "photos", classes=[old]).joinpath(old).rename(
            tmp_path / "photos" / new
        )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(data.names, "in_order", sorted)
        patch.setattr(data.holdout, "units_of", lambda _: None)
        unbroken = train(tmp_path / "photos", None, monitor="accuracy", calibrate=False)
        with pytest.raises(KeyboardInterrupt):
            train(tmp_path / "photos", tmp_path / "run", callbacks=before_epoch(1, interrupt))
    shutil.rmtree(tmp_path / "run/.keras_vit")
    saved = json.loads((tmp_path / "run/settings.json").read_text())
    del saved["pictures"], saved["plan"]
    (tmp_path / "run/settings.json").write_text(json.dumps(saved, indent=2))

    assert data.load(tmp_path / "photos").class_names == ["2", "9", "10"]
    resumed = train(tmp_path / "photos", tmp_path / "run").model
    assert resumed.class_names == ["10", "2", "9"]
    close(resumed.predict_on_batch(pixels()), unbroken.model.predict_on_batch(pixels()))


@pytest.mark.any_backend
def test_folds_resume_and_answer_for_every_image_once(tmp_path, capsys, monkeypatch):
    photos = colour_folder(tmp_path / "photos", 6)
    rows = [(f"{c}/{n}.jpg", c, f"p{n}") for c in ("blue", "green", "red") for n in range(6)]
    pd.DataFrame(rows, columns=["file", "label", "patient"]).to_csv(photos / "a.csv", index=False)
    tiny(num_layers=1).save(tmp_path / "start.keras")
    command = f"train {photos} --group-column patient --preset {tmp_path}/start.keras --epochs 4"
    command = f"{command} --batch-size 4 --set learning_rate=0.01 --output {tmp_path}/run".split()

    def stop_in_the_second(folder, variables, state):
        write(folder, variables, state)
        if folder.path.name == "fold_2":
            raise KeyboardInterrupt

    write = training.RunFolder.write_checkpoint
    with monkeypatch.context() as patch:
        patch.setattr(training.RunFolder, "write_checkpoint", stop_in_the_second)
        assert main([*command, "--folds", "3"]) == 130
    put(photos, "red/0.jpg", content=b"")
    capsys.readouterr()
    assert main([*command, "--folds", "3", "--skip-corrupt"]) == 0
    out = capsys.readouterr().out
    assert "already complete" in out and "Resuming" in out and "1.000 ± 0.000 over 3 folds" in out

    answers = pd.read_csv(tmp_path / "run/out_of_fold.csv")
    assert sorted(answers.image) == [f"{photos}/{row[0]}" for row in rows if row[0] != "red/0.jpg"]
    assert (answers.label == answers.image.str.split("/").str[-2]).all()
    assert (answers.label == answers.prediction).all() and answers.probability.between(
        0.34, 1
    ).all()
    assert (answers.groupby(answers.image.str[-5]).fold.nunique() == 1).all()
    for other in (["--folds", "2"], []):
        assert main([*command, "--skip-corrupt", *other]) == 1
        assert "other settings" in capsys.readouterr().err


def with_work(path, dataset, **options):
    """Returns a folder in which a run has begun on this data."""
    folder = RunFolder(path)
    manifest.record(folder, dataset, **options)
    for name in ("settings.json", "history.json"):
        folder.write_json(name, {})
    return folder


CORRECTIONS = {
    "number": ({"task": "regression", "label_column": "depth"}, "depth", 0.5001, "another label"),
    "mask": ({"task": "segmentation", "label_column": "mask"}, "mask", "m0.png", "another label"),
    "group": ({"label_column": "kind", "group_column": "ward"}, "ward", "w2", "another group"),
    "weight": ({"label_column": "kind"}, "weight", 0.5, "sample weight"),
}


@pytest.mark.any_backend
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("lost", ["none", "before", "since"])
@pytest.mark.parametrize("kind", CORRECTIONS)
def test_a_correction_is_noticed_whether_or_not_a_file_is_skipped(kind, lost, tmp_path):
    options, column, value, message = CORRECTIONS[kind]
    for n, (image, mask) in enumerate(zip(*scenes(12), strict=True)):
        save(tmp_path / f"images/{n}.png", image)
        save(tmp_path / f"m{n}.png", mask)
    rows = [(f"images/{n}.png", n / 10, f"m{n}.png", "ab"[n % 2], f"w{n // 2}") for n in range(12)]
    table = pd.DataFrame(rows, columns=["file", "depth", "mask", "kind", "ward"]).assign(weight=1.0)
    options = options | ({"class_names": ["a", "b", "c"]} if kind == "mask" else {})

    def load():
        loaded = data.load(table, images=tmp_path, skip_corrupt=True, **options)
        weights = dict(zip((str(tmp_path / x) for x in table.file), table.weight, strict=True))
        for split in (loaded.train, loaded.validation):
            split.weights = np.array([weights[path] for path in split.paths])
        return loaded

    put(tmp_path, *["images/0.png"] * (lost == "before"), content=b"")
    folder = with_work(tmp_path / ".run", begun := load())
    put(tmp_path, *["images/0.png"] * (lost == "since"), content=b"")
    resumed = manifest.stored_dataset(folder, load())
    assert set(resumed.validation.paths) == set(begun.validation.paths) - set(resumed.skipped)
    assert (resumed.train.groups is None) == (kind != "group")

    table.loc[5 if kind != "group" else slice(6, 7), column] = value
    try:
        assert (
            manifest.stored_dataset(folder, load()) is None
        )  # Other splits, which the settings show.
        assert kind == "group" and lost != "since"
    except ValueError as error:
        assert message in str(error)


@pytest.mark.any_backend
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_skipped_file_hides_no_new_tag_and_no_move_to_the_test_split(tmp_path):
    photos = colour_folder(tmp_path / "photos", 4)
    files = sorted(map(str, photos.rglob("*.jpg")))
    splits = ["train"] * 8 + ["validation", "validation", "test", "test"]
    table = pd.DataFrame({"file": files, "tags": ["a|b", "b", "a"] * 4, "split": splits})

    def load(**changes):
        options = {"label_column": "tags", "label_separator": "|", "skip_corrupt": True}
        return data.load(table.assign(**changes), **options)

    folder = with_work(tmp_path / "run", load())
    put(tmp_path, files[0], content=b"")
    assert len(manifest.stored_dataset(folder, load()).train) == 8
    assert manifest.stored_dataset(folder, load(tags=["a|b", "a|b", "a"] * 4)) is None
    for other in ("validation", "test"):
        with pytest.raises(ValueError, match=f"moved from the train split to the {other}"):
            manifest.stored_dataset(folder, load(split=[*splits[:7], other, *splits[8:]]))


@pytest.mark.any_backend
def test_soft_labels_and_weights_of_arrays_count(tmp_path):
    def dataset(first=0.75, weight=1):
        labels = np.array([[first, 1 - first], [0.5, 0.5]])
        return data.Dataset("a", ["x", "y"], array_split(pixels(), labels, [], np.full(2, weight)))

    folder = with_work(tmp_path, dataset())
    assert manifest.stored_dataset(folder, dataset()) is None
    for corrected in (dataset(first=0.25), dataset(weight=2)):
        with pytest.raises(ValueError, match="other labels or sample weights"):
            manifest.stored_dataset(folder, corrected)


@pytest.mark.any_backend
def test_folds_notice_corrected_numbers_beside_a_skipped_file(tmp_path, capsys):
    photos = colour_folder(tmp_path / "photos", 6, classes=["red"])
    put(photos, "red/5.jpg", content=b"")
    tiny(num_layers=1).save(tmp_path / "start.keras")
    command = f"train {photos}/a.csv --task regression --preset {tmp_path}/start.keras --epochs 1"
    command = f"{command} --skip-corrupt --folds 2 --output {tmp_path}/run".split()
    for last, status in ((4, 0), (40, 1)):
        rows = [f"red/{n}.jpg,{value}" for n, value in enumerate([0, 1, 2, 3, last, 5])]
        (photos / "a.csv").write_text("\n".join(["file,age", *rows]))
        assert main(command) == status
    assert "red/4.jpg has another label" in capsys.readouterr().err


@pytest.mark.any_backend
def test_a_stopped_probe_is_work_and_goes_when_the_visible_files_do(tmp_path):
    photos, run = colour_folder(tmp_path / "photos", 2), tmp_path / "run"
    trained(tiny(num_layers=1, num_classes=0)).save(start := tmp_path / "start.keras")
    with pytest.raises(KeyboardInterrupt):
        training.train(start, photos, output=run, callbacks=before_epoch(0, interrupt))
    (photos / "red/0.jpg").rename(photos / "blue/9.jpg")
    with pytest.raises(ValueError, match="other settings"):
        training.train(start, photos, output=run)
    for name in ("settings.json", "model.keras"):
        (run / name).unlink()
    RunFolder(run).claim({}, dict)
    assert not (run / ".keras_vit/probe").exists()
