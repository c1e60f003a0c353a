"""Layouts that can be read in two ways give the right classes, or a message with the way out."""

import json
import zipfile

import numpy as np
import pytest

import keras_vit
from keras_vit import data, evaluation
from tests.files import npy, put
from tests.helpers import tiny, trained
from tests.tables import found, load, table

pytestmark = [pytest.mark.any_backend, pytest.mark.filterwarnings("error::UserWarning")]


def test_numbers_that_are_no_classes_are_refused_with_the_way_out(tmp_path):
    put(tmp_path, *(f"{n}.jpg" for n in range(1, 9)))
    with pytest.raises(ValueError, match='8 different decimals.*label_separator=""'):
        load(tmp_path, table("label", *np.linspace(1, 2, 8)))
    assert load(tmp_path, label_separator="").num_classes == 8
    with pytest.raises(ValueError, match=r"(?s)replace\(-1, 0\).*row 2: 'a' is '-1'"):
        load(tmp_path, table("a,b", "-1,0", "1,1"))


def test_a_last_row_for_a_file_called_sum_is_no_footer(tmp_path):
    put(tmp_path, "minus.png", "sum.png")
    assert found(tmp_path, {"a.csv": "id,label\nminus,a\nsum,b"})["sum.png"] == ("train", "b")


@pytest.mark.parametrize("name", ["_classes.csv", "metadata.jsonl"])
def test_a_table_in_each_splits_folder(name, tmp_path):
    put(tmp_path, "train/1.png", "train/2.png", "valid/1.png")
    tables = {}
    for folder, rows in {"train": ["1.png,a", "2.png,b"], "valid": ["1.png,b"]}.items():
        objects = [dict(zip(("file_name", "label"), row.split(","), strict=True)) for row in rows]
        lines = ["file,label", *rows] if name.endswith("csv") else map(json.dumps, objects)
        tables[f"{folder}/{name}"] = "\n".join(lines)
    assert list(found(tmp_path, tables).values()) == [
        ("train", "a"),
        ("train", "b"),
        ("validation", "b"),
    ]


def test_a_full_path_finds_its_image_a_folder_down_but_not_in_another_class(tmp_path):
    put(tmp_path, "images/1.jpg", "cat/2.jpg")
    text = "image,label\nC:\\up\\7\\1.jpg,dog\nhttps://a.example/cat/2.jpg,cat"
    assert found(tmp_path, {"a.csv": text}, "a.csv")["images/1.jpg"] == ("train", "dog")
    with pytest.raises(ValueError, match="(?s)are not in.*skip_corrupt.*row 2"):
        load(tmp_path, {"a.csv": "image,label\n/x/dog/2.jpg,dog\n/x/1.jpg,cat"}, "a.csv")
    with pytest.warns(UserWarning):
        skipped = load(tmp_path, source="a.csv", skip_corrupt=True).skipped
    assert skipped == {"/x/dog/2.jpg": "it is missing (row 2)"}


def test_containers_of_other_things_are_refused(tmp_path):
    np.savez(tmp_path / "a.npz", x_train=np.zeros((9, 8, 8), "uint8"))
    put(tmp_path, "b/x_train.npy", "b/y_train.npy", content=npy(np.zeros((9, 8), "uint8")))
    put(tmp_path, "c.parquet", content=b"PAR1 and so on")
    with zipfile.ZipFile(tmp_path / "d.pptx", "w") as slides:
        slides.writestr("[Content_Types].xml", "")
    messages = {"a.npz": "prepare", "b": "prepare", "c.parquet": "DataFrame", "d.pptx": "document"}
    for name, message in messages.items():
        with pytest.raises(ValueError, match=message):
            data.load(tmp_path / name)


def test_numbered_folders_are_the_classes_of_a_numbered_column(tmp_path):
    folders = load(put(tmp_path / "a", *(f"{n}/{n}.png" for n in range(12))))
    rows = "\n".join(["id,label", *(f"{n},{n}" for n in range(12))])
    column = load(tmp_path, {"a.csv": rows}, "a.csv")
    assert folders.class_names == column.class_names == list(map(str, range(12)))
    assert folders.train.labels.tolist() == column.train.labels.tolist()
    with pytest.raises(ValueError, match="10 before 2"):
        evaluation.evaluate(trained(tiny(num_layers=1, num_classes=12)), folders.train)


def test_some_of_imagenets_folders_are_matched_by_their_wordnet_ids(tmp_path):
    names = keras_vit.checkpoints.PRESETS["vit_b16"].config().class_names
    split = load(put(tmp_path, "n02102040/1.png", "n03888257/1.png")).train
    report = evaluation.evaluate(trained(tiny(num_layers=1, class_names=names)), split)
    assert [names[label][:9] for label in report.labels] == ["English s", "parachute"]
