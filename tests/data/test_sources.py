import shutil
import sys
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_vit import data, training
from keras_vit.cli import main
from keras_vit.data.holdout import hold_out
from tests.files import put
from tests.helpers import array_split, colour_folder

pytestmark = pytest.mark.any_backend


def test_the_sample_is_the_default_and_is_balanced():
    sample = data.load()
    for split, count in ((sample.train, 100), (sample.validation, 10), (sample.test, 50)):
        assert np.bincount(split.labels).tolist() == [count] * 10
    images = np.concatenate(
        [sample.train.images.pixels, sample.validation.images.pixels, sample.test.images.pixels]
    )
    assert len(np.unique(images, axis=0)) == 1600


def test_a_name_means_the_users_folder_and_the_default_does_not(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    put(tmp_path, "sample/settings.json", "sample/model.keras")  # A run with that `output`.
    assert len(data.load("sample").class_names) == 10
    for name in ("sample", "mnist"):
        colour_folder(tmp_path / name, 2)
        with warnings.catch_warnings(action="ignore"):
            assert data.load(name).class_names == ["blue", "green", "red"]
    assert len(data.load().class_names) == 10
    monkeypatch.setattr(training, "train", lambda _, dataset, *__, **___: sys.exit(dataset))
    for words, classes in (([], 10), (["sample"], 3)):
        with pytest.raises(SystemExit) as stopped:
            main(["train", *words, "--output", "run"])
        assert stopped.value.code.num_classes == classes


def test_class_folders_get_a_seeded_validation_split(tmp_path):
    photos = data.load(colour_folder(tmp_path, 20))
    assert photos.class_names == ["blue", "green", "red"] and photos.test is None
    assert np.bincount(photos.validation.labels).tolist() == [2, 2, 2]
    assert sorted(photos.train.paths + photos.validation.paths) == sorted(photos.full_train.paths)
    assert data.load(tmp_path).validation.paths == photos.validation.paths
    assert data.load(tmp_path, seed=1).validation.paths != photos.validation.paths
    assert data.load(tmp_path, validation_fraction=0).validation is None


@given(st.lists(st.integers(0, 5), min_size=1, max_size=60), st.floats(0.01, 0.99))
def test_holding_out_loses_no_image_and_no_class(labels, fraction):
    whole = array_split(np.arange(len(labels)), np.array(labels), list("abcdef"))
    parts = [part for part in hold_out(whole, fraction, 0) if part is not None]
    assert sorted(np.concatenate([part.images.pixels for part in parts])) == list(
        range(len(labels))
    )
    assert set(parts[0].labels) == set(labels)
    assert all((whole.labels[part.images.pixels] == part.labels).all() for part in parts)


def test_split_folders_share_their_labels(tmp_path):
    colour_folder(tmp_path / "Train", 3)
    colour_folder(tmp_path / "val", 2, ["red"])
    colour_folder(tmp_path / "test", 1, ["green", "red"], ".png")
    (tmp_path / "Train/.ipynb_checkpoints").mkdir()
    shutil.copy(tmp_path / "val/red/0.jpg", tmp_path / "Train/.ipynb_checkpoints")
    (tmp_path / "Train/red/notes.txt").write_text("not an image")
    (tmp_path / "Train/red/1.CR2").write_text("a camera's own format")
    with pytest.warns(UserWarning, match="1 file .* cannot be read.*1.CR2"):
        photos = data.load(tmp_path)
    assert (len(photos.train), photos.num_classes) == (9, 3)
    assert photos.validation.labels.tolist() == [2, 2] and photos.test.labels.tolist() == [1, 2]


def test_a_class_may_be_called_train(tmp_path):
    (colour_folder(tmp_path, 2) / "red").rename(tmp_path / "train")
    assert data.load(tmp_path).class_names == ["blue", "green", "train"]


def test_images_in_no_folder_are_unlabelled(tmp_path):
    photos = data.load(colour_folder(tmp_path, 10) / "red")
    assert (photos.class_names, photos.train.labels, len(photos.train)) == ([], None, 9)


def test_every_unreadable_image_is_listed(tmp_path):
    colour_folder(tmp_path, 2)
    (tmp_path / "red/0.jpg").write_bytes((tmp_path / "red/0.jpg").read_bytes()[:-60])
    (tmp_path / "blue/empty.png").touch()
    with pytest.raises(ValueError, match="(?s)2 of the images.*empty.png.*red/0.jpg: .*truncated"):
        data.load(tmp_path)


def test_bad_sources_are_explained(tmp_path):
    (tmp_path / "cat").mkdir()
    with pytest.raises(ValueError, match="has no images"):
        data.load(tmp_path)
    with pytest.raises(FileNotFoundError, match="no folder or file at .*absent"):
        data.load(tmp_path / "absent")


def test_a_competitions_unlabelled_folder_is_no_class(tmp_path):
    colour_folder(tmp_path / "train", 2, ["blue", "green"])
    colour_folder(tmp_path / "test", 1, ["red"])
    photos = data.load(tmp_path)
    assert "test images without labels (test/red/0.jpg)" in str(photos)
    assert (photos.class_names, photos.test) == (["blue", "green"], None)
