"""A run knows its data, and outlives a file that goes bad."""

import json
import shutil

import keras
import pytest

from keras_vit import data, training
from keras_vit.backend import tf
from keras_vit.cli import main
from tests.files import put
from tests.helpers import close, colour_folder, pixels, tiny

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
        unbroken = train(tmp_path / "photos", None)
        with pytest.raises(KeyboardInterrupt):
            train(tmp_path / "photos", tmp_path / "run", callbacks=before_epoch(1, interrupt))
    shutil.rmtree(tmp_path / "run/.keras_vit")
    saved = json.loads((tmp_path / "run/settings.json").read_text())
    del saved["pictures"]
    (tmp_path / "run/settings.json").write_text(json.dumps(saved, indent=2))

    assert data.load(tmp_path / "photos").class_names == ["2", "9", "10"]
    resumed = train(tmp_path / "photos", tmp_path / "run").model
    assert resumed.class_names == ["10", "2", "9"]
    close(resumed.predict_on_batch(pixels()), unbroken.model.predict_on_batch(pixels()))


@pytest.mark.any_backend
def test_folds_resume_and_answer_for_every_image_once(tmp_path, capsys, monkeypatch):
    import pandas as pd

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
