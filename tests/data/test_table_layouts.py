"""One random data set reads back the same from each way of putting it into tables."""

import tempfile
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_vit import data
from tests.files import described, put

pytestmark = [pytest.mark.any_backend, pytest.mark.filterwarnings("error::UserWarning")]

CLASSES, SPLITS = ("ash", "elm", "oak tree"), ("train", "validation", "test")
_ROW = st.tuples(st.sampled_from(CLASSES), st.sampled_from(SPLITS), st.integers(0, 2))
_FIRST = [("ash", "train", 0), ("elm", "train", 0), ("oak tree", "train", 1)]
ROWS = st.lists(_ROW, max_size=8).map(lambda rows: _FIRST + rows)


def write(frame, root, labels, splits, suffix):
    """Writes the images, and the table or tables that say the rest."""
    table = frame[["file", "patient_id"]].assign(age=frame.index + 30)
    if labels == "folders":
        table["file"] = frame.label + "/" + table.file
    elif labels == "one-hot":
        table = table.join(pd.get_dummies(frame.label, dtype=float)).assign(sample_weight=1.0)
    else:
        table["label"] = frame.label
    if splits == "paths":
        table["file"] = frame.split + "/" + table.file
    elif splits == "flags":
        table = table.assign(is_val=frame.split == "validation", is_test=frame.split == "test")
    elif splits == "column":
        table["split"] = frame.split
    for name in table.file:
        put(root, name)
    for stem, part in table.groupby(frame.split) if splits == "files" else [("all", table)]:
        path = root / f"{stem}.{suffix}"
        if suffix == "jsonl":
            part.to_json(path, orient="records", lines=True)
        else:
            part.to_csv(path, sep=";" if suffix == "csv" else "\t", index=False)


@pytest.mark.parametrize("labels", ["column", "one-hot", "folders"])
@pytest.mark.parametrize("splits", ["column", "flags", "paths", "files"])
@settings(max_examples=4)
@given(rows=ROWS, suffix=st.sampled_from(["csv", "tsv", "jsonl"]))
def test_labels_splits_and_groups_come_back(labels, splits, rows, suffix):
    frame = pd.DataFrame(rows, columns=["label", "split", "patient"])
    frame["file"] = [f"photo {number}.png" for number in frame.index]
    frame["patient_id"] = frame.split.str[:2] + frame.patient.astype(str)
    with tempfile.TemporaryDirectory() as folder:
        write(frame, Path(folder), labels, splits, suffix)
        dataset = data.load(folder, validation_fraction=0)
    found = {Path(path).name: value for path, value in described(dataset, folder).items()}
    assert found == {row.file: (row.split, row.label) for row in frame.itertuples()}
    patients = frame.set_index("file").patient_id
    for split in dataset.splits.values():
        expected = patients[[Path(path).name for path in split.paths]]
        assert pd.factorize(split.groups)[0].tolist() == pd.factorize(expected)[0].tolist()
