"""Numbers in tables, as people type them."""

import pandas as pd
import pytest

from keras_vit import data
from tests.scenes import shade_table

pytestmark = pytest.mark.any_backend


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    table, _ = shade_table(tmp_path_factory.mktemp("shades"), 3)
    table.unlink()
    return table.parent


@pytest.fixture
def load(photos, tmp_path):
    def read(cells, delimiter=",", header="file,age", **options):
        lines = [header.replace(",", delimiter)]
        lines += [f"{n:02}.png{delimiter}{cell}" for n, cell in enumerate(cells)]
        (tmp_path / "a.csv").write_text("\n".join(lines), "utf-8")
        options |= {"task": "regression", "validation_fraction": 0, "images": photos}
        return data.load(tmp_path / "a.csv", **options)

    return read


@pytest.mark.parametrize(
    ("delimiter", "cells", "numbers"),
    [
        (",", ["1", "-2.5", "3e2"], [1, -2.5, 300]),
        (",", ["1.250", "2.375", "7.5"], [1.25, 2.375, 7.5]),
        (";", ["1,250", "2,375", "0,007"], [1.25, 2.375, 0.007]),
        (";", ["1.250,5", "300.000", "−,5"], [1250.5, 300_000, -0.5]),
        (";", ["0.125", "1.250", "2"], [0.125, 1.25, 2]),
        (";", ["1,5", "2.5", "1 200,5"], [1.5, 2.5, 1200.5]),
        (",", ['"1,250,000"', '"300,000"', "5"], [1_250_000, 300_000, 5]),
        ("\t", ["0,5", "1,250", "1'000"], [0.5, 1.25, 1000]),
    ],
)
def test_numbers(load, delimiter, cells, numbers):
    dataset = load(cells, delimiter)
    assert dataset.train.labels.tolist() == [[number] for number in numbers]
    assert (dataset.class_names, dataset.task, dataset.multi_label) == (
        ["age"],
        "regression",
        False,
    )


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1", "", "3"], "row 3 has no 'age'"),
        (["1", "2", "n/a"], "not numbers:\n  row 4: 'n/a'"),
        (["1.250", '"0,5"', "3"], "one for thousands.*\n  row 2"),
        (["nan", "2", "3"], "row 2: 'nan'"),
        (["1", "2", "1e99"], "beyond 1e.18:\n  row 4"),
        (["1", '"1,250"', "3"], "a decimal sign or one for thousands.*\n  row 3"),
    ],
)
def test_a_cell_that_is_no_number_names_its_row(load, cells, message):
    with pytest.raises(ValueError, match=message):
        load(cells)


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize(("sign", "other"), [".,", ",."])
def test_a_sign_that_may_be_for_thousands_is_never_guessed(load, delimiter, sign, other):
    cells = [f'"1{sign}250"', f'"300{sign}000"', "7"]
    with pytest.raises(ValueError, match="one for thousands.*decimal=.*\n  row 2"):
        load(cells, delimiter)
    assert load(cells, delimiter, decimal=sign).train.labels.ravel().tolist() == [1.25, 300, 7]
    assert load(cells, delimiter, decimal=other).train.labels.ravel().tolist() == [1250, 3e5, 7]


def test_the_columns_are_named_unless_only_one_fits(load):
    rows = {"cells": ["1,x,0", "2,y,1", "3,z,0"], "header": "file,age,town,Wet"}
    with pytest.raises(ValueError, match="several columns of numbers: 'age', 'Wet'"):
        load(**rows)
    dataset = load(**rows, label_column=["wet", "age"])
    assert dataset.class_names == ["Wet", "age"]
    assert dataset.train.subset([1]).labels.tolist() == [[1, 2]]
    assert "2 ± 0.816" in str(dataset)
    assert load(["1,x", "2,y", "3,z"], header="file,age,town").class_names == ["age"]


def test_a_frame_and_a_secret_test_split(photos):
    frame = pd.DataFrame({"file": ["02.png", "00.png", "01.png"], "target": [0.1, 1e-9, None]})
    with pytest.raises(ValueError, match="row 2 has no 'target'"):
        data.load(frame, images=photos, task="regression")
    frame["split"] = ["train", "train", "test"]
    dataset = data.load(frame, images=photos, task="regression", validation_fraction=0)
    assert dataset.train.labels.tolist() == [[0.1], [1e-9]] and dataset.test is None


def test_measurements_read_as_classes_point_to_regression(tmp_path):
    table, _ = shade_table(tmp_path)
    with pytest.raises(ValueError, match='pass `task="regression"`'):
        data.load(table, label_column="share")
    with pytest.warns(UserWarning, match='For numbers, pass `task="regression"`'):
        several = data.load(table, label_column="price", task="multi_label", validation_fraction=0)
    assert several.multi_label and (several.train.labels.sum(axis=1) == 1).all()
