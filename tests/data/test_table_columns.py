"""Each column of a label table has its role, is known not to matter, or stops the loading."""

import os

import pandas as pd
import pytest

from keras_vit import data
from tests.files import put
from tests.tables import found, load, table

pytestmark = [pytest.mark.any_backend, pytest.mark.filterwarnings("error::UserWarning")]


def numbered(root, heading, rows, **options):
    """Loads a table whose rows, between spaces, are for 1.jpg, 2.jpg and so on."""
    put(root, *(f"{n}.jpg" for n, _ in enumerate(rows.split(), 1)))
    return load(root, table(heading, *rows.split()), **options)


def splits_of(dataset):
    by_path = {path: name for name, split in dataset.splits.items() for path in split.paths}
    return " ".join(by_path[path] for path in sorted(by_path))


def groups_of(dataset):
    """Returns a letter for each training image, which those of its group share."""
    groups = dataset.train.groups
    return None if groups is None else "".join("abcdefgh"[n] for n in pd.factorize(groups)[0])


def labelled(rows):
    return " ".join(f"x,{row}" for row in rows.split())


@pytest.mark.parametrize(
    ("heading", "rows", "expected"),
    [
        ("phase", "train val TEST", "train validation test"),
        ("Teil", "train train test", "train train test"),
        ("is_test", "0 0 1", "train train test"),
        ("isTest", "no no yes", "train train test"),
        ("holdout", "0 0 1", "train train test"),
        ("is_valid", "False False True", "train train validation"),
        ("is_training_img", "1E+00 1.0 0", "train train test"),
        ("is_val,is_test", "0,0 1,0 0,1", "train validation test"),
        ("train_mask,val_mask,test_mask", "1,0,0 0,1,0 0,0,1", "train validation test"),
        ("split,is_test", "train,0 train,0 test,1", "train train test"),
        ("fold", "0 1 2", "train train train"),
        ("dataset", "vienna sydney vienna", "train train train"),
    ],
)
def test_splits_that_a_table_states_are_used(heading, rows, expected, tmp_path):
    assert splits_of(numbered(tmp_path, f"label,{heading}", labelled(rows))) == expected
    assert splits_of(load(tmp_path, split_column="")) == "train train train"


@pytest.mark.parametrize(
    ("heading", "rows", "named", "expected"),
    [
        ("partition", "0 1 2", "partition", "train validation test"),
        ("split", "0 1 2", "split", "train validation test"),
        ("train", "1 1 0", "train", "train train test"),
        ("is_valid", "1 1 0", "is_valid", "validation validation train"),
        ("split,is_test", "train,1 train,0 test,0", "split", "train train test"),
        ("is_val,is_test", "0,0 0,0 1,1", "is_test", "train train test"),
        ("part", "train train holdout", "", "train train train"),
        ("split", "0 0 1", "", "train train train"),
    ],
)
def test_splits_that_are_not_plain_need_the_option(heading, rows, named, expected, tmp_path):
    with pytest.raises(ValueError, match="split_column="):
        numbered(tmp_path, f"label,{heading}", labelled(rows))
    assert splits_of(load(tmp_path, split_column=named)) == expected


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("test/1.jpg,a train/2.jpg,a val/3.jpg,b", "test train validation"),
        ("a/test/1.jpg,a a/train/2.jpg,a", "test train"),
        ("train2017/1.jpg,a val2017/2.jpg,b", "train validation"),
        ("images/1.jpg,a test/2.jpg,a", "train test"),
        ("test/train/1.jpg,train train/bus/2.jpg,bus", "test train"),
        ("test_01.jpg,a train_01.jpg,a", "test train"),
        ("test/1.jpg,a test/2.jpg,b", "train train"),
        ("forged/1.jpg,0 valid/2.jpg,1", "train train"),
        ("blood_test/1.jpg,a scan/2.jpg,a", "train train"),
        ("exam/1.jpg,exam test/2.jpg,test train/3.jpg,train", "train train train"),
        ("bus_1.jpg,bus test_1.jpg,car train_1.jpg,train", "train train train"),
    ],
)
def test_splits_that_paths_state_are_used(rows, expected, tmp_path):
    root = put(tmp_path / "test", *(row.split(",")[0] for row in rows.split()))
    tables = {"a.csv": "\n".join(["file,label", *rows.split()])}
    assert splits_of(load(root, tables, "a.csv")) == expected
    frame = pd.read_csv(root / "a.csv")
    frame["file"] = [os.path.join(root, name) for name in frame.file]
    assert splits_of(data.load(frame, validation_fraction=0)) == expected
    assert list(load(root, source="a.csv", split_column="").splits) == ["train"]


@pytest.mark.parametrize(
    ("heading", "rows", "classes"),
    [
        ("a,b,fold", "1,0,0 0,1,1 1,0,1", "a b"),
        ("a,b,is_test", "1,0,0 0,1,0 1,0,1", "a b"),
        ("a,b,score_weight,validation_weight", "1,0,1,1 0,1,1,0 1,0,1,0", "a b"),
        ("a,b,sex,age", "1,0,1,30 0,1,0,30 1,0,0,40", "a b"),
        ("a,b,name", "1,0,a 0,1,b 1,0,a", "a b"),
        ("a,b", "1,-1 -1,1 1,1", "a b"),
        ("bus,scaffold,train", "1,0,0 0,1,1 1,1,1", "bus scaffold train"),
        ("has_cat,has_dog", "1,0 0,1 1,1", "has_cat has_dog"),
        ("target,age", "0,50 1,60 1,70", "0 1"),
        ("label,blurred,dark", "a,0,1 b,1,1 a,0,0", "a b"),
        ("label", "0.5 1.5 0.5", "0.5 1.5"),
    ],
)
def test_only_the_columns_of_classes_become_classes(heading, rows, classes, tmp_path):
    assert numbered(tmp_path, heading, rows).class_names == classes.split()


@pytest.mark.parametrize(
    ("heading", "rows", "doubted"),
    [
        ("dx,ruler,blurred", "nevus,0,1 mel,1,1 nevus,0,0", "'dx' may hold the labels"),
        ("grade,ruler,blurred", "0,0,1 2,1,1 3,0,0", "'grade' may hold the labels"),
        ("malignant,is_blurred", "0,1 1,1 0,0", "'is_blurred' may be a note"),
        ("a,b,blurred", "1,0,0 0,1,1 1,0,1", "'blurred' may be a note"),
        ("a,b,rater_weight", "1,1,1 0,1,1 1,0,1", "'rater_weight' may be a note"),
        ("a,target,z", "1,0,0 0,1,0 0,0,1", "'target' may be the label"),
        ("a,target,z", "1,1,0 0,1,0 0,0,1", "'target' may be the label"),
        ("expired,forged,valid", "1,0,0 0,1,0 0,0,1", "'valid' may be a class too"),
    ],
)
def test_columns_that_may_or_may_not_be_classes_need_the_option(heading, rows, doubted, tmp_path):
    with pytest.raises(ValueError, match=f"{doubted}.*label_column="):
        numbered(tmp_path, heading, rows)
    named = heading.split(",")[0]
    classes = [x[1] for x in found(tmp_path, label_column=named, split_column="").values()]
    assert classes == [row.split(",")[0] for row in rows.split()]


@pytest.mark.parametrize(
    ("heading", "rows", "expected"),
    [
        ("patient_id", "7 007 8 9", "aabc"),
        ("PatientID", "P1 p1 P2 P2", "aabb"),
        ("subject", "ann bo ann cy", "abac"),
        ("video", "a.mp4 a.mp4 b.mp4 c.mp4", "aabc"),
        ("lesion", "L1 L2 L3 L1", "abca"),
        ("patient,age", "P1,5 ,5 unknown,5 P1,5", "abca"),
        ("patient_id,lesion_id", "P1,L1 P1,L2 ,L2 P2,L3", "aaab"),
        ("patient_id,session_id", "P1,1 P1,2 P2,1 P2,2", "aabb"),
        ("lesion", "flat raised flat round", None),
        ("patient_age", "5 5 6 6", None),
        ("patient_id", "1 2 3 4", None),
        ("video", "a a a a", None),
    ],
)
def test_a_column_that_plainly_names_groups_is_used(heading, rows, expected, tmp_path):
    dataset = numbered(tmp_path, f"label,{heading}", labelled(rows))
    assert groups_of(dataset) == expected
    assert (f"its groups in '{heading.split(',')[0]}'" in str(dataset)) == bool(expected)
    assert groups_of(load(tmp_path, group_column="")) is None


def test_a_column_called_train_is_a_class_unless_it_is_named_as_the_split(tmp_path):
    rows = "1,1,1 0,1,0 1,0,0"
    assert numbered(tmp_path, "bus,car,train", rows, split_column="").num_classes == 3
    dataset = load(tmp_path, split_column="train")
    assert (dataset.class_names, splits_of(dataset)) == (["bus", "car"], "train test test")


def test_the_people_to_be_recognised_are_no_groups(tmp_path):
    assert groups_of(numbered(tmp_path, "label,subject_id", "ann,1 ann,1 bo,2 bo,2")) is None


def test_groups_that_cannot_all_be_kept_need_the_option(tmp_path):
    with pytest.raises(ValueError, match="cut across each other.*group_column="):
        numbered(tmp_path, "label,video_id,scene_id", labelled("1,1 1,2 2,1 2,2"))
    assert groups_of(load(tmp_path, group_column="scene_id")) == "abab"
    with pytest.raises(ValueError, match='(?s)two splits.*group_column="".*patient 2: .*3.jpg'):
        numbered(tmp_path, "label,patient,is_test", labelled("1,0 1,0 2,0 2,1"))
    assert splits_of(load(tmp_path, group_column="")) == "train train train test"
    assert groups_of(load(tmp_path, split_column="")) == "aabb"


def test_every_column_is_in_the_summary(tmp_path):
    dataset = numbered(tmp_path, "label,is_test,patient,age", "a,0,P1,5 b,0,P1,5 a,1,P2,6")
    assert (
        "a.csv has its files in 'id', its labels in 'label', its splits in 'is_test', its groups "
        "in 'patient'. Not used: 'age'."
    ) in str(dataset)


def test_an_error_counts_the_rows_and_shows_a_few(tmp_path):
    with pytest.raises(ValueError, match="and 992 more$") as caught:
        load(put(tmp_path, "1.jpg"), table("label", *"a" * 1001))
    assert len(str(caught.value).splitlines()) == 10
