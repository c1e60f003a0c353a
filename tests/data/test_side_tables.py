"""A table that does not give the labels agrees with them, and may add splits and groups."""

import pytest

from keras_vit import data
from tests.files import put
from tests.tables import found, load, table

pytestmark = pytest.mark.any_backend

PETS = ("cat/1.jpg", "cat/2.jpg", "dog/3.jpg", "dog/4.jpg")
BY_FOLDER = {path: ("train", path[:3]) for path in PETS}


@pytest.fixture
def pets(tmp_path):
    return put(tmp_path, *PETS)


@pytest.mark.parametrize(
    "tables",
    [
        table("label", "cat", "Cat", "dog", "dog"),
        table("label", 0, 0, 1, 1),
        table("species,weather", "cat,sun", "cat,rain", "dog,sun", "dog,rain"),
        table("cat,dog", "1,0", "1,0", "0,1", "0,1"),
        table("width,hospital", "5,a", "6,b", "5,a", "6,b"),
        {"classes.csv": "id,label\n1,dog\n2,cat"},
        {"cat/1.csv": "x,y\n1,2", "empty.csv": ""},
        {"answers.csv": "image,label,probability\n1.jpg,dog,0.9"},
        {"sample_submission.csv": "id,label\n1,dog\n3,dog"},
        {"sources.xlsx": "PK"},
    ],
)
def test_a_table_that_changes_nothing_needs_no_option(pets, tables):
    assert found(pets, tables) == BY_FOLDER


@pytest.mark.parametrize(
    "tables",
    [
        table("label", "cat", "dog", "dog", "dog"),
        table("label", "dog", "dog", "cat", "cat"),
        table("label", "pet", "pet", "pet", "pet"),
        table("breed", "manx", "rex", "pug", "pug"),
        table("cat,dog", "1,0", "0,1", "0,1", "0,1"),
        {"info/all.csv": "Bild;Art\n1.jpg;x\n2.jpg;y\n3.jpg;x"},
        {"no_header.csv": "1.jpg,x\n2.jpg,y\n3.jpg,x"},
        {"a.jsonl": '{"file_name": "cat/1.jpg", "label": "dog"}'},
        {"broken.csv": "file,label\n1.jpg,a,b"},
        {"labels.xlsx": "PK"},
    ],
)
def test_a_table_that_may_contradict_the_folders_is_refused(pets, tables):
    with pytest.raises(ValueError, match='layout="folders"'):
        load(pets, tables)
    assert found(pets, layout="folders") == BY_FOLDER


def test_either_way_out_keeps_the_tables_splits_and_groups(pets):
    tables = table("label,is_test,patient", "x,0,1", "y,0,1", "y,0,2", "x,1,3")
    for layout, classes in {"folders": ["cat", "dog"], "table": ["x", "y"]}.items():
        dataset = load(pets, tables, layout=layout)
        assert dataset.class_names == classes
        assert dataset.train.groups.tolist() == [0, 0, 1] and len(dataset.test) == 1


def test_a_label_table_takes_its_splits_from_lists(tmp_path):
    put(tmp_path, "1.jpg", "2.jpg", "3.jpg")
    tables = table("label", "a", "b", "a") | {"train.txt": "1.jpg\n2.jpg", "test.txt": "3.jpg"}
    assert [split for split, _ in found(tmp_path, tables).values()] == ["train", "train", "test"]
    assert load(tmp_path, split_column="").test is None


def test_a_table_is_read_where_the_folders_are_no_classes(tmp_path):
    put(tmp_path, "part_1/1.png", "part_2/2.png", "a.png")
    assert load(tmp_path, table("label", "ash", "elm")).class_names == ["ash", "elm"]


def test_images_without_classes_are_not_loaded_past_a_table_that_may_have_them(tmp_path):
    put(tmp_path, "1.png", "2.png")
    with pytest.raises(ValueError, match='no label column.*label_column=""'):
        load(tmp_path, table("dx", "ash", "elm"))
    assert load(tmp_path, label_column="dx").class_names == ["ash", "elm"]
    assert load(tmp_path, label_column="").class_names == []
    assert load(tmp_path, table("caption", "An ash", "An elm")).class_names == []


@pytest.mark.parametrize(
    "tables",
    [
        {"labels.csv": ""},
        {"labels.csv": "label\nash\nelm"},
        {"metadata.jsonl": '{"file_name": "a 1.png", "label": "ash"},'},
        {"trees.parquet": "PAR1"},
    ],
)
def test_nor_past_one_that_cannot_be_read(tmp_path, tables):
    with pytest.raises(ValueError, match='layout="folders"'):
        load(put(tmp_path, "a 1.png", "a 2.png"), tables)
    assert len(load(tmp_path, layout="folders").train) == 2


@pytest.mark.parametrize(
    "tables",
    [
        table("split", "train", "test", "train", "test"),
        table("label,is_test", "cat,0", "cat,1", "dog,0", "dog,1"),
        {"a.csv": "id,is_test\n1,0\n2,1\n3,0\n4,1\nTotal,2"},
        {"test.csv": "file\ncat/2.jpg\ndog/4.jpg"},
        {"train_list.csv": "cat/1.jpg\ndog/3.jpg", "test_list.csv": "cat/2.jpg\ndog/4.jpg"},
    ],
)
def test_class_folders_take_their_splits_from_tables(pets, tables):
    tests = {"cat/2.jpg": ("test", "cat"), "dog/4.jpg": ("test", "dog")}
    assert found(pets, tables) == BY_FOLDER | tests
    assert found(pets, split_column="") == BY_FOLDER


def test_splits_that_contradict_the_folders_are_refused(tmp_path):
    put(tmp_path, "train/a/1.jpg", "train/b/2.jpg", "test/a/3.jpg")
    with pytest.raises(ValueError, match='2.jpg is in the train split.*test.*split_column=""'):
        load(tmp_path, table("split", "train", "test", "test"))
    assert len(load(tmp_path, split_column="").test) == 1


def test_splits_of_patients_are_not_taken_for_those_of_images_with_their_numbers(pets):
    with pytest.raises(ValueError, match="a split for each 'patient_id', but names no images"):
        load(pets, {"a.csv": "patient_id,split\n1,train\n2,train\n3,test"})
    assert found(pets, split_column="") == BY_FOLDER


def test_class_folders_take_their_groups_from_a_table(pets):
    dataset = load(pets, table("patient,age", "P1,5", "P2,6", "P2,6", "P3,7"))
    assert dataset.train.groups.tolist() == [0, 1, 1, 2]
    assert "a.csv has its files in 'id', its groups in 'patient'. Not used: 'age'." in str(dataset)
    assert load(pets, group_column="").train.groups is None
    assert load(pets, group_column="age").train.groups.tolist() == [0, 1, 1, 2]
    with pytest.raises(ValueError, match="no table of its images with a column 'owner'"):
        load(pets, group_column="owner")


def test_groups_are_decided_for_all_tables_at_once(pets):
    assert load(pets, table("subject_id", 1, 1, 2, 2)).train.groups is None  # They are the classes.
    tables = {
        "train.csv": "id,label,slide\n1,a,S1\n2,b,S2\n3,a,S3",
        "val.csv": "id,label,slide\n4,a,S1",
    }
    with pytest.raises(ValueError, match="groups that are in two splits"):
        load(put(pets / "flat", "1.jpg", "2.jpg", "3.jpg", "4.jpg"), tables)


def test_a_label_table_takes_splits_and_groups_from_others_unless_it_is_named(tmp_path):
    put(tmp_path, "1.jpg", "2.jpg", "3.jpg")
    others = {"people.csv": "id,subject\n1,x\n2,x\n3,y", "test.csv": "id\n3"}
    dataset = load(tmp_path, table("label", "a", "b", "a") | others)
    assert dataset.train.groups.tolist() == [0, 0] and len(dataset.test) == 1
    assert "test.csv lists the test split." in str(dataset)
    named = load(tmp_path, source="a.csv")
    assert named.test is None and "other tables (2, such as people.csv)" in str(named)


def test_a_named_split_column_may_be_in_another_table_than_the_labels(tmp_path):
    put(tmp_path, "1.jpg", "2.jpg", "3.jpg")
    parts = {"parts.csv": "id,partition\n1,0\n2,1\n3,2"}
    with pytest.raises(ValueError, match='parts.csv.*split_column="partition"'):
        load(tmp_path, table("label", "a", "b", "a") | parts)
    splits = [split for split, _ in found(tmp_path, split_column="partition").values()]
    assert splits == ["train", "validation", "test"]


def test_a_competitions_test_table_takes_no_training_images_of_the_same_names(tmp_path):
    put(tmp_path, "train/1.jpg", "train/2.jpg", "test/1.jpg")
    tables = {"train.csv": "id,label\n1,a\n2,b", "test.csv": "id\n1\n2"}
    assert found(tmp_path, tables) == {"train/1.jpg": ("train", "a"), "train/2.jpg": ("train", "b")}
    summary = str(data.load(tmp_path))
    assert "images with no row (test/1.jpg), tables that change nothing (test.csv)" in summary
