"""Duplicates stay on one side of every split, and nothing else is taken for one."""

import shutil
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageEnhance

from keras_vit import data
from keras_vit.data import duplicates
from tests.helpers import photo, pixels
from tests.scenes import save

pytestmark = pytest.mark.any_backend


def save_copy(stem, image, kind):
    """Stores an image in one of the ways that copies of it come about."""
    if kind == "resized":
        image = image.resize((image.width * 5 // 2, image.height * 2))
    elif kind == "darker":
        image = image.point(lambda level: 200 * (level / 255) ** 1.3)
    elif kind == "brighter":
        image = ImageEnhance.Brightness(image).enhance(1.3)
    elif kind == "turned":
        (exif := Image.Exif())[0x0112] = 6
        return save(Path(f"{stem}.jpg"), image.transpose(Image.Transpose.ROTATE_90), exif=exif)
    elif kind == "deep":
        return save(Path(f"{stem}.png"), np.array(image.convert("L"), "uint16") * 16)
    return save(Path(f"{stem}.jpg"), image, quality=70)


KINDS = ("resaved", "resized", "darker", "brighter", "turned", "deep")


def subjects(split):
    return {Path(path).name.split("_")[0] for path in split.paths}


def test_altered_copies_stay_on_one_side(tmp_path):
    for n in range(40):
        save(tmp_path / f"{'ab'[n % 2]}/{n}_first.png", image := photo(40, 48, n))
        save_copy(tmp_path / f"{'ab'[n % 2]}/{n}_copy", image, KINDS[n % len(KINDS)])
    for seed in range(3):
        dataset = data.load(tmp_path, seed=seed, validation_fraction=0.25)
        assert (len(dataset.train), len(dataset.validation)) == (60, 20)
        folds = dataset.folds(4, seed)
        assert [np.bincount(fold.validation.labels).tolist() for fold in folds] == [[10, 10]] * 4
        for fold in (dataset, *folds):
            assert not subjects(fold.train) & subjects(fold.validation)
    assert "80 images are duplicates or nearly so, in 40 sets" in str(dataset)


def test_the_folds_of_a_fold_leave_its_validation_split_alone(tmp_path):
    for n in range(12):
        save(tmp_path / f"{'ab'[n % 2]}/{n}_.png", photo(16, 16, n))
    outer = data.load(tmp_path).folds(3)[0]
    for inner in outer.folds(2):
        assert subjects(inner.train) | subjects(inner.validation) == subjects(outer.train)


def test_training_copies_of_given_splits_are_dropped_and_counted(tmp_path):
    for n in range(30):
        save(tmp_path / f"train/{'ab'[n % 2]}/{n}_.png", photo(40, 48, n))
    for n, kind in enumerate(KINDS):
        split = ("test", "validation")[n % 2]
        save_copy(tmp_path / f"{split}/{'ab'[n % 2]}/{n}_", photo(40, 48, n), kind)
    shutil.copy(tmp_path / "train/a/6_.png", tmp_path / "test/a")
    dataset = data.load(tmp_path)
    assert subjects(dataset.train) == set(map(str, range(7, 30)))
    assert (len(dataset.validation), len(dataset.test)) == (3, 4)
    assert "Left out 7 training images, for duplicating held-out ones." in str(dataset)
    assert all(subjects(x.train) <= subjects(dataset.train) for x in dataset.folds(2))


def test_a_validation_split_that_repeats_the_training_one_is_drawn_anew(tmp_path):
    for n in range(20):
        save(tmp_path / f"train/{'ab'[n % 2]}/{n}_.png", photo(16, 16, n))
    shutil.copytree(tmp_path / "train", tmp_path / "validation")
    with pytest.warns(UserWarning, match="All the validation images are duplicates"):
        dataset = data.load(tmp_path)
    assert (len(dataset.train), len(dataset.validation)) == (18, 2)
    assert not subjects(dataset.train) & subjects(dataset.validation)


def test_parts_under_a_fixed_camera_are_no_duplicates_but_their_copies_are(tmp_path):
    rng, part = np.random.default_rng(0), np.array(photo(48, 48), float)
    for n in range(60):
        image = 0.9 * part + 0.1 * np.array(photo(48, 48, n + 1)) + rng.normal(0, 2, part.shape)
        split = "train" if n < 45 else "test"
        path = save(tmp_path / f"{split}/{'ab'[n % 2]}/{n}_.png", image.astype("uint8"))
    save(tmp_path / "train/b/copy_.bmp", Image.open(path))
    assert subjects(data.load(tmp_path).full_train) == set(map(str, range(45)))


def test_a_video_is_cut_into_even_folds_of_whole_stretches(tmp_path):
    scene = photo(32, 192).resize((432, 32))
    for n in range(200):
        save(tmp_path / f"{'ab'[n % 2]}/{n}_.png", scene.crop((2 * n, 0, 2 * n + 32, 32)))
    with pytest.warns(UserWarning, match="a video's frames"):
        dataset = data.load(tmp_path)
        folds = dataset.folds(5)
    assert 14 <= len(dataset.validation) <= 32
    numbers = np.zeros(200, int)
    for number, fold in enumerate(folds):
        assert 30 <= len(fold.validation) <= 50
        numbers[list(map(int, subjects(fold.validation)))] = number
    assert np.count_nonzero(np.diff(numbers)) < 60  # At random, 160 neighbours would be parted.


@pytest.mark.parametrize("group_column", ["patient", ""])
def test_a_placeholder_leaves_the_folds_even_and_real_copies_together(tmp_path, group_column):
    for n in range(200):
        seed = 1000 if n % 5 < 2 and n < 160 else 2 if n == 199 else n
        save(tmp_path / f"{n}_.png", photo(16, 16, seed))
    rows = [(f"{n}_.png", "ab"[n // 5 % 2], n // 5) for n in range(200)]
    frame = pd.DataFrame(rows, columns=["file", "label", "patient"])
    with warnings.catch_warnings(action="ignore"):
        dataset = data.load(frame, images=tmp_path, group_column=group_column)
    assert 15 <= len(dataset.validation) <= 25
    with pytest.warns(UserWarning, match="placeholder"):
        folds = dataset.folds(5)
    for fold in (dataset, *folds):
        assert len(fold.validation) <= 50
        assert ("2" in subjects(fold.train)) == ("199" in subjects(fold.train))
        assert not group_column or not set(fold.train.groups) & set(fold.validation.groups)


def test_the_trees_find_the_copies_among_many_images(cache, monkeypatch):
    originals = pixels(3000, (8, 8))
    copies = (originals[:300] * 0.8 + pixels(300, (8, 8), seed=1) * 0.05).astype("uint8")
    hashes = data.ImageArray(np.concatenate([originals, copies])).hashes()
    expected = [[n, 3000 + n] for n in range(300)]
    monkeypatch.setattr(duplicates, "_LEAST_CACHED", 3000)
    assert duplicates.duplicate_sets(hashes) == expected
    [file] = (cache / "duplicates").iterdir()
    file.write_bytes(file.read_bytes()[:100])
    assert duplicates.duplicate_sets(hashes) == expected
    monkeypatch.delattr(duplicates, "_search")
    assert duplicates.duplicate_sets(hashes) == expected
