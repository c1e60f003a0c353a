import os
import shutil
import sys
import unicodedata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_vit import data
from keras_vit.data import Split
from keras_vit.data.readers import scanning
from tests import files
from tests.files import described, put
from tests.layouts import random_examples
from tests.scenes import save

pytestmark = [pytest.mark.any_backend, pytest.mark.filterwarnings("error::UserWarning")]

SPLITS = {
    "train": ["train", "TRAIN", "Training", "training_set", "seg_train"],
    "validation": ["val", "Valid", "validation"],
    "test": ["test", "Testing", "test_images"],
}
LITTER = [".DS_Store", "._1.jpg", "Thumbs.db", "desktop.ini", ".git/1.jpg", "__MACOSX/a/1.jpg"]
NAMES = st.text("ab [(*)]é가猫ж7", min_size=1, max_size=4)


@given(st.data(), st.sets(NAMES, min_size=2, max_size=4))
def test_every_image_gets_its_folders_label(tmp_path_factory, draws, classes):
    root, expected, draw = tmp_path_factory.mktemp("[photos]"), {}, draws.draw
    for split, spellings in SPLITS.items():
        top = draw(st.sampled_from(spellings))
        some = st.sets(st.sampled_from(sorted(classes)), min_size=1)
        for name in sorted(classes if split == "train" else draw(some)):
            folder = f"{top}/{unicodedata.normalize(draw(st.sampled_from(['NFC', 'NFD'])), name)}"
            ending = draw(st.sampled_from([".png", ".JPG", "", "/inner/1.png"]))
            expected[f"{folder}/{draw(NAMES)}{ending}"] = (split, name)
            place = draw(st.sampled_from([".", top, folder]))
            put(root, f"{place}/{draw(st.sampled_from(LITTER))}")
    dataset = data.load(put(root, *expected))
    assert described(dataset, root) == expected and dataset.class_names == sorted(classes)


def test_wrapping_folders_and_links_change_nothing(tmp_path):
    put(tmp_path / "pets/pets", "train/train/a/1.png", "train/train/b/1.png", "test/test/b/2.png")
    put(tmp_path, "README", content=b"Pets")
    (tmp_path / "pets/pets/test/test/b/up").symlink_to("..")
    assert described(data.load(tmp_path), tmp_path / "pets/pets") == {
        "train/train/a/1.png": ("train", "a"),
        "train/train/b/1.png": ("train", "b"),
        "test/test/b/2.png": ("test", "b"),
    }


def test_what_is_left_out_is_reported(tmp_path):
    put(tmp_path, "train/a/1.png", "train/b/1.png", "train/loose.png", "spare/1.png", "top.png")
    put(tmp_path, "test/unknown/1.png")
    put(tmp_path, "notes.txt", "train/a/BMI.txt", content=b"BMI of each patient, in a table")
    put(tmp_path, "train/a/labels.npy", content=files.npy([1, 2]))
    dataset = data.load(tmp_path)
    assert described(dataset, tmp_path) == {f"train/{x}/1.png": ("train", x) for x in "ab"}
    assert str(dataset).splitlines()[-1] == (
        "Left out: images in no split (2, such as spare/1.png), test images without labels "
        "(test/unknown/1.png), pictures beside the data (train/loose.png), files that are no "
        "images (train/a/labels.npy), other files (2, such as notes.txt)."
    )


@pytest.mark.parametrize(
    ("folders", "message", "classes"),
    [
        ("images_001/images images_002/images", "parts of a download", 2),
        ("HAM_images_part_1 HAM_images_part_2", "parts of a download", 2),
        ("patient01 patient02", "like subjects", 2),
        ("TrainSplit HoldoutSplit", "named like splits", 2),
        ("lernen/a lernen/b prüfen/a prüfen/b", "hold the same folders, 'a', 'b'", 2),
        (" ".join(f"x{n}y" for n in range(21)), "21 classes for 21 images", 21),
        ("train/cat train/dog test/Cat test/dog", "'Cat', 'cat' differ only in case", 3),
        ("train/a train/b test/a holdout/a", "in no split: 'holdout/a/1.png'", 2),
        ("daisy rose flowers/daisy flowers/rose", "may be a copy", 3),
        ("train/a train/b test/c test/d", "none of the training classes", 2),
    ],
)
def test_folders_that_may_be_no_classes_need_a_word(folders, message, classes, tmp_path, recwarn):
    put(tmp_path, *(f"{folder}/1.png" for folder in folders.split()))
    with pytest.raises(ValueError, match=f'{message}.*layout="folders"'):
        data.load(tmp_path)
    assert data.load(tmp_path, layout="folders", validation_fraction=0).num_classes == classes


@pytest.mark.parametrize(
    "classes",
    [
        "bus car train",
        "mask no_mask",
        "with_mask without_mask",
        "class_1 class_2",
        "labels photos",
        "ant bee bullet_train cat test_tube",
    ],
)
def test_ordinary_classes_need_none(classes, tmp_path):
    put(tmp_path, *(f"{name}/{number}.png" for name in classes.split() for number in (1, 2)))
    dataset = data.load(tmp_path, validation_fraction=0)
    assert dataset.class_names == classes.split() and len(dataset.train) == 2 * dataset.num_classes


@pytest.mark.parametrize("line", ["{0}.jpg", "{0} 3", "{0}.png 1 1", "7 {0}.jpg", '"{0}.jpg",a'])
@pytest.mark.parametrize("lists", [("train", "val"), ("train", "val_ids"), ("Train_list", "eval")])
def test_split_lists_as_people_write_them(line, lists, tmp_path):
    expected = {}
    for name, split, number in zip(lists, ("train", "validation"), "12", strict=True):
        stems = [f"{label}/{number}" for label in ("pear", "red apple")]
        expected |= {f"{stem}.jpg": (split, stem[:-2]) for stem in stems}
        (tmp_path / f"{name}.txt").write_text("\n".join(map(line.format, stems)))
    assert described(data.load(put(tmp_path, *expected)), tmp_path) == expected


@pytest.mark.parametrize(
    ("name", "message"), [("test.txt", "name no image"), ("splits.json", "cannot be read")]
)
def test_splits_that_are_not_understood_are_not_passed_over(name, message, tmp_path):
    put(put(tmp_path, "a/x.png", "b/y.png"), name, content=b"17\n18\n")
    with pytest.raises(ValueError, match=f'{message}.*split_column=""'):
        data.load(tmp_path)
    assert len(data.load(tmp_path, split_column="").train) == 2


def test_a_folder_of_figures_is_no_class(tmp_path):
    expected = {f"data/{x}/{y}/1.png": (x, y) for x in ("train", "test") for y in "ab"}
    assert described(data.load(put(tmp_path, "docs/1.png", *expected)), tmp_path) == expected


def test_many_images_beside_the_classes_are_not_dropped_unasked(tmp_path):
    put(tmp_path, "a/1.png", "b/1.png", *(f"{number}.png" for number in range(11)))
    with pytest.raises(ValueError, match="in no class folder: '0.png'.* and 8 more"):
        data.load(tmp_path)


def test_folders_of_masks_are_left_out(tmp_path):
    put(tmp_path, *(f"one/{c}/{kind}/1.png" for c in "ab" for kind in ("Images", "masks/fine")))
    expected = {f"{c}/Images/1.png": ("train", c) for c in "ab"}
    assert described(data.load(tmp_path / "one"), tmp_path / "one") == expected
    for name, _, photo, mask in random_examples(np.random.default_rng(0), 2):
        for label in ("bus", "car"):
            save(tmp_path / f"two/{label}/{label}{name}.jpg", photo)
            save(tmp_path / f"two/{label}_masks/{label}{name}.png", mask * 255)
    assert data.load(tmp_path / "two").class_names == ["bus", "car"]


def test_links_put_no_test_image_into_training(tmp_path):
    put(tmp_path, "train/a/1.png", "train/b/1.png", "test/a/2.png")
    expected = described(data.load(tmp_path), tmp_path)
    (tmp_path / "train/a/all").symlink_to(tmp_path)
    (tmp_path / "train/above").symlink_to(tmp_path.parent)
    (tmp_path / "train/b/more").symlink_to(tmp_path / "test")
    dataset = data.load(tmp_path)
    assert described(dataset, tmp_path) == expected and "links to held-out" in str(dataset)


def test_damage_anywhere_is_listed_or_skipped_and_no_file_is_changed(tmp_path):
    whole, forms = files.jpeg(), files.forms()
    damaged = {
        "a/zeroed.jpg": whole[:1000] + bytes(600) + whole[1600:],
        "a/gap.jpg": whole[:1000] + whole[1400:],
        "a/marker.jpg": whole[:1000] + b"\xff\x02" + whole[1002:],
        "a/no extension": whole[:-300],
        "a/page.jpg": b"<html>Not found</html>",
        **{
            f"b/{name}": forms[name][0][:-150]
            for name in ("png", "gif", "bmp", "webp turned", "avif turned", "heic turned", "npy")
        },
        "b/tiff": forms["tiff deep colour"][0][:-150],
    }
    for name, content in damaged.items():
        put(tmp_path, name, content=content)
    put(tmp_path, "a/1.png", "b/1.png")
    (tmp_path / "b/link.png").symlink_to("absent")
    paths = {str(tmp_path / name) for name in [*damaged, "b/link.png"]}
    with pytest.raises(ValueError, match="skip_corrupt") as caught:
        data.load(tmp_path)
    first, *examples, rest = str(caught.value).splitlines()
    assert first.startswith(f"{len(paths)} of") and rest == f"  and {len(paths) - 8} more"
    assert {line.split(": ")[0].strip() for line in examples} < paths
    with pytest.warns(UserWarning, match="14 of the images"):
        dataset = data.load(tmp_path, skip_corrupt=True)
    assert dataset.skipped.keys() == paths
    assert described(dataset, tmp_path) == {"a/1.png": ("train", "a"), "b/1.png": ("train", "b")}
    assert all((tmp_path / name).read_bytes() == content for name, content in damaged.items())
    assert len(list(tmp_path.rglob("*"))) == len(paths) + 4


def test_a_missing_extra_is_not_taken_for_damage(tmp_path, monkeypatch):
    put(tmp_path, "1.heic", content=files.encoded(files.PICTURE, "HEIF"))
    assert len(data.load(tmp_path).train) == 1
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(ImportError, match="1.heic.*`heic` extra"):
        data.load(tmp_path, skip_corrupt=True)


def test_a_second_scan_reads_only_what_has_changed(tmp_path, cache, monkeypatch):
    put(tmp_path, "a/1.png", "a/2.png", "b/1.png")
    first, read, examine = data.load(tmp_path), [], scanning._examine
    monkeypatch.setattr(scanning, "_examine", lambda path: read.append(path) or examine(path))
    assert (
        Split.fingerprint(data.load(tmp_path).train) == Split.fingerprint(first.train) and not read
    )

    put(tmp_path, "b/2.png")
    (tmp_path / "a/2.png").unlink()
    assert len(data.load(tmp_path).full_train) == 3 and read == [str(tmp_path / "b/2.png")]

    before = (changed := tmp_path / "a/1.png").stat()
    while changed.stat().st_ctime_ns == before.st_ctime_ns:  # Until the system's clock ticks.
        changed.write_bytes(bytes(before.st_size))
        os.utime(changed, ns=(before.st_atime_ns, before.st_mtime_ns))
    for _ in range(2):
        with pytest.raises(ValueError, match="a/1.png"):
            data.load(tmp_path)


def test_a_broken_cache_costs_only_time(tmp_path, cache, monkeypatch):
    data.load(put(tmp_path, "a/1.png", "b/1.png"))
    (kept,) = (cache / "scans").iterdir()
    for content in ("[[[true", "[1]", '{"a": 1}'):
        kept.write_text(content)
        assert len(data.load(tmp_path).train) == 2
    monkeypatch.setenv("KERAS_VIT_CACHE", str(kept))
    with pytest.warns(UserWarning, match="cannot be kept"):
        assert len(data.load(tmp_path).train) == 2
    shutil.rmtree(cache / "scans")
    monkeypatch.delenv("KERAS_VIT_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    data.load(tmp_path)
    assert [path.name for path in (cache / "keras_vit/scans").iterdir()] == [kept.name]
