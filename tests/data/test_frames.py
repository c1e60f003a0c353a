"""DataFrames, lists of files, groups and folds."""

import os
import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_vit import data, evaluation
from keras_vit.cli import main
from keras_vit.data import hold_out
from tests.files import described, put
from tests.helpers import array_split, close, colour_folder, tiny, trained

pytestmark = [pytest.mark.any_backend, pytest.mark.filterwarnings("error::UserWarning")]
COLUMNS = {"file_column": "image_id", "label_column": "dx", "group_column": "patient"}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return put(tmp_path_factory.mktemp("skin"), *(f"part_{n % 2}/{n}.jpg" for n in range(120)))


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    patients = rng.integers(0, 40, 120)
    dx = np.array(["nv", "nv", "mel", "bcc"])[patients % 4]
    return pd.DataFrame({"image_id": rng.permutation(120), "dx": dx, "patient": patients})


def ids(split):
    return [int(path.rpartition("/")[2].removesuffix(".jpg")) for path in split.paths]


def test_a_frame_keeps_its_order_so_that_its_indices_hold(frame, photos):
    frame = frame.sample(100, random_state=0)
    split = data.load(frame, images=photos, label_column="dx", validation_fraction=0).train
    assert ids(split) == frame.image_id.tolist()
    assert [split.class_names[label] for label in split.labels] == frame.dx.tolist()
    rows = np.flatnonzero(frame.patient < 9)
    assert ids(split.subset(rows)) == frame.image_id.iloc[rows].tolist()
    with pytest.raises(IndexError, match="validation_fraction=0"):
        data.load(frame, images=photos, label_column="dx").train.subset([99])


def test_repeats_get_a_warning_that_names_class_weights(frame, photos):
    with pytest.warns(UserWarning, match="5 rows repeat.*class_weights"):
        twice = pd.concat([frame, frame[:5]])
        split = data.load(twice, images=photos, label_column="dx").full_train
    with pytest.raises(ValueError, match="1 of the indices are repeats.*class_weights"):
        split.subset([3, 3, 4])


def test_no_patient_is_on_both_sides_and_each_image_is_held_out_once(frame, photos):
    skin, by_id = data.load(frame, images=photos, **COLUMNS), frame.set_index("image_id")
    assert 6 <= len(skin.validation) <= 20
    for dataset in (skin, *skin.folds(5)):
        train, validation = (by_id.loc[ids(split)] for split in (dataset.train, dataset.validation))
        assert not set(train.patient) & set(validation.patient)
        assert len(train) + len(validation) == 120 and train.dx.nunique() == 3
    held = [by_id.loc[ids(fold.validation)] for fold in skin.folds(5)]
    assert sorted(pd.concat(held).index) == list(range(120))
    for part in held:
        assert (part.dx.value_counts() - frame.dx.value_counts() / 5).abs().max(skipna=False) <= 2
    assert ids(skin.folds(5, seed=1)[0].validation) != held[0].index.tolist()


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 9)), min_size=8), st.integers(2, 4))
def test_any_groups_divide_without_an_empty_fold_or_a_lost_class(rows, count):
    labels, groups = np.array(rows).T
    split = array_split(groups.reshape(-1, 1, 1, 1), labels, list("abcd"))
    split.images.is_quick_to_hash = False  # Its pixels only name each image's group.
    for fold in data.Dataset("any", list("abcd"), split).folds(count):
        counts = np.bincount(fold.validation.labels, minlength=4)
        assert np.abs(counts - np.bincount(labels, minlength=4) / count).max() < 1
    split.groups = groups
    if len(set(groups)) >= count:
        for fold in data.Dataset("any", list("abcd"), split).folds(count):
            sides = [set(side.images.pixels.ravel()) for side in (fold.train, fold.validation)]
            assert all(sides) and not sides[0] & sides[1]
    assert set(hold_out(split, 0.3, 0)[0].labels) == set(labels)


@pytest.mark.parametrize(("patients", "expected"), [(9, 3), (12, 3), (6, 1)])
def test_few_groups_still_score_each_class_that_can_spare_one(patients, expected, frame, photos):
    frame["patient"] = np.arange(len(frame)) % patients
    frame["dx"] = [f"kind {patient % 3}" for patient in frame["patient"]]
    validation = data.load(frame, images=photos, **COLUMNS).validation
    assert len(set(validation.labels)) == len(set(validation.groups)) == expected


def test_groups_that_cannot_be_kept_apart_are_an_error(frame, photos):
    with pytest.raises(ValueError, match="(?s)groups that are in two splits.*patient"):
        data.load(frame.assign(split=["train", "test"] * 60), images=photos, **COLUMNS)
    with pytest.raises(ValueError, match="row 0 has no 'patient'"):
        data.load(frame.assign(patient=[None, *range(119)]), images=photos, **COLUMNS)
    with pytest.raises(ValueError, match="5 folds need at least 5 groups, but there are 2"):
        data.load(frame.assign(patient=[0, 1] * 60), images=photos, **COLUMNS).folds(5)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ([2.0, 10.0], [("2",), ("10",)]),
        ([True, False], [("True",), ("False",)]),
        (pd.Categorical(["b", "a"]), [("b",), ("a",)]),
        (pd.array([1, 0], "Int64"), [("1",), ("0",)]),
        ([["a", "b"], []], [("a", "b"), ()]),
        ([np.array([3, 5]), np.array([5])], [("3", "5"), ("5",)]),
    ],
)
def test_cells_of_any_type(labels, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(put(tmp_path, "a/1.jpg", "2.jpg"))
    frame = pd.DataFrame({"path": ["a/1.jpg", tmp_path / "2.jpg"], "label": labels})
    found = described(data.load(frame.set_index("path"), validation_fraction=0), tmp_path)
    assert [classes[1:] for classes in found.values()] == expected


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"image": [{"bytes": b"1"}], "label": [0]}, "row 0 holds <dict>, not a name"),
        ({"id": [1, 2], "label": [[0, 1], [1, 0]]}, "lists of zeros and ones"),
        ({"id": [1, 2], "label": ["a", None]}, "without a label.*row 1"),
        ({"id": [], "label": []}, "no rows"),
    ],
)
def test_a_frames_mistakes_name_their_cause(columns, message, photos):
    with pytest.raises(ValueError, match=f"(?s){message}"):
        data.load(pd.DataFrame(columns), images=photos)


@pytest.mark.parametrize("dtype", ["float32", "float64", "Float64", "object"])
def test_numeric_columns_keep_their_values_and_name_their_rows(photos, dtype):
    frame = pd.DataFrame({"id": [3, 1, 2], "a": [1, None, 0], "b": [0, 1, 1], "y": [1.125, 0.1, 7]})
    frame = frame.astype(dict.fromkeys("aby", dtype)).set_axis([9, 9, 4])
    options = {"images": photos, "validation_fraction": 0}
    classes = data.load(frame, label_column=["a", "b"], **options).train
    assert ids(classes) == [3, 1, 2] and classes.labels.tolist() == [0, 1, 1]
    numbers = data.load(frame, task="regression", **options).train
    assert numbers.labels.ravel().tolist() == frame.y.tolist()
    with pytest.raises(ValueError, match="not numbers:\n  row 2: 'inf'"):
        data.load(frame.assign(y=pd.array([1, 2, np.inf], dtype)), task="regression", **options)
    with pytest.raises(ValueError, match="row 0: 'y' is '1.125', not 0 or 1"):
        data.load(frame, label_column=["a", "y"], **options)


@pytest.mark.skipif(sys.platform != "linux", reason="Elsewhere a file's name is always Unicode.")
def test_a_files_name_need_not_be_unicode(tmp_path):
    files = [os.fsdecode(b"caf\xe9.jpg"), "tea.jpg"]
    frame = pd.DataFrame({"file": files, "label": ["a", "b"]}, dtype=object)
    dataset = data.load(frame, images=put(tmp_path, *files), validation_fraction=0)
    assert described(dataset, tmp_path) == {files[0]: ("train", "a"), files[1]: ("train", "b")}


def test_a_table_without_labels(frame, photos, tmp_path):
    frame[["image_id"]].to_csv(tmp_path / "test.csv", index=False)
    found = [data.load(x, images=photos) for x in (frame[["image_id"]], tmp_path / "test.csv")]
    found.append(data.load(frame, images=photos, label_column=""))
    with pytest.raises(ValueError, match='no label column.*label_column=""'):
        data.load(frame, images=photos)
    assert all(x.class_names == [] and x.train.labels is None for x in found)
    assert ids(found[0].full_train) == frame.image_id.tolist()


def test_prepare_takes_files_with_labels(tmp_path):
    split = data.load(colour_folder(tmp_path, 2), validation_fraction=0).train
    model, names = trained(tiny(class_names=["red", "green", "blue"])), ["blue", "green", "red"]
    frame = pd.DataFrame({"path": split.paths, "name": np.repeat(names, 2)})[::-1]
    [(expected, outputs)] = data.prepare(split, model).as_numpy_iterator()
    for given_labels in (frame.name, outputs[::-1].tolist()):
        [(images, labels)] = data.prepare((frame.path, given_labels), model).as_numpy_iterator()
        close(images, expected[::-1], 0)
        assert labels.tolist() == [0, 0, 1, 1, 2, 2]
    assert evaluation.evaluate(model, (frame.path, frame.name)).files == split.paths[::-1]
    with pytest.raises(ValueError, match="has no class 'blue'.*class_names="):
        data.prepare((frame.path, frame.name), tiny())
    with pytest.raises(ValueError, match="(?s)cannot be read.*absent.jpg"):
        data.prepare([*split.paths, tmp_path / "absent.jpg"], model)


def test_what_was_understood_is_shown(frame, photos, tmp_path, capsys):
    frame.assign(image_id=["lost", *frame.image_id[1:]]).to_csv(tmp_path / "a.csv", index=False)
    flags = f"--images {photos} --label-column dx --group-column patient --skip-corrupt".split()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("warnings.warn", lambda *_, **__: None)
        assert main(["data", str(tmp_path / "a.csv"), *flags]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "a.csv: 3 classes" and lines[1].split() == ["train", "validation"]
    counts = {line.split()[0]: sum(map(int, line.split()[1:])) for line in lines[3:6]}
    assert counts == frame.dx[1:].value_counts().to_dict()
    text = "\n".join(lines)
    assert "files in 'image_id', its labels in 'dx', its groups in 'patient'" in text
    assert "lost: it is missing (row 2)" in text and "images with no row (part_" in text


@pytest.mark.parametrize(
    ("labels", "task"),
    [(["a", "b"], "classification"), ([["a", "b"], ["b"]], "multi_label"), (None, None)],
)
def test_data_names_its_task_as_a_model_takes_it(photos, labels, task):
    columns = {"image": ["part_0/0.jpg", "part_1/1.jpg"]} | ({"label": labels} if labels else {})
    dataset = data.load(pd.DataFrame(columns), images=photos, validation_fraction=0)
    assert dataset.task == dataset.train.task == task
    assert tiny(task=dataset.task).config.multi_label == dataset.multi_label
