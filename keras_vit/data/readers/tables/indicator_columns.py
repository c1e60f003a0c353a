"""Labels as one-hot or multi-hot columns: a 0/1 column for each class."""

import functools
import itertools
import re

import numpy as np
import pandas as pd

from keras_vit.config import some
from keras_vit.data import names
from keras_vit.data.readers.tables import headings, split_columns
from keras_vit.data.readers.tables.headings import key
from keras_vit.data.readers.tables.sheets import Sheet

_OPTION = headings.option("label")
_NO_CLASS = re.compile(
    r"(sample|score|loss|class|row|image|example|instance|train|test|val|validation)?weights?"
    r"|sex|gender"
)


def find(sheet: Sheet, others: list[int], split_like: list[int]) -> list[int]:
    """Returns the columns of classes in a table without a label column, if it has such."""
    flags = _indicators(sheet, sorted(others + split_like))
    keys = {index: key(sheet.header[index]) for index in flags}
    bare = [i for i in flags if keys[i] in ("train", "test", "val", "valid")]
    classes = of_classes(sheet, others)
    if [keys[index] for index in bare] == ["train"]:  # Alone, it is a vehicle.
        classes = sorted(classes + bare)
    # A class may be called "valid" or "weight", and then it completes the others.
    rest = [i for i in flags if i not in classes and (i in bare or keys[i] == "weight")]
    if classes and not _is_one_hot(sheet, classes) and _is_one_hot(sheet, classes + rest):
        raise _doubt(sheet, classes, f"{some(sheet.headings(rest))} may be a class too")
    if len(classes) < 2 or len(set(sheet.headings(classes))) < len(classes):
        return []
    rivals = [i for i in others if i not in flags and headings.may_be_labels(sheet, i)]
    if rivals and not any(_repeats(sheet, index, classes) for index in rivals):
        raise _doubt(sheet, classes, f"{some(sheet.headings(rivals))} may hold the labels")
    if odd := _odd_ones(sheet, classes):
        raise _doubt(sheet, classes, f"{some(sheet.headings(odd))} may be a note and no class")
    return classes


def of_classes(sheet: Sheet, columns: list[int]) -> list[int]:
    """Returns the 0/1 columns that are not weights, folds or such."""
    free = [i for i in columns if not split_columns.is_about_splits(sheet.header[i])]
    return _indicators(sheet, [i for i in free if not _NO_CLASS.fullmatch(key(sheet.header[i]))])


def check_beside(sheet: Sheet, label: int, others: list[int]) -> None:
    """Refuses a label column that may be just one of the columns of classes."""
    if _indicators(sheet, [label]):
        flags = of_classes(sheet, others)
        is_like_them = flags == others and key(sheet.header[label]) in ("target", "tag")
        if flags[1:] and (is_like_them or _is_one_hot(sheet, [label, *flags])):
            raise _doubt(
                sheet, sorted([label, *flags]), f"{sheet.header[label]!r} may be the label"
            )


def _doubt(sheet: Sheet, classes: list[int], doubt: str) -> ValueError:
    return ValueError(
        f"The 0/1 columns of {sheet.name} may be its classes: {some(sheet.headings(classes), 8)}. "
        f"But {doubt}. Name the column of labels, or list those of the classes, in {_OPTION}."
    )


def read(sheet: Sheet, columns: list[int]) -> list[tuple[str, ...]]:
    """Returns the headings that are set in each row."""
    values = _values(sheet, columns)
    is_signed = values.isin([-1, 1]).all(axis=None)  # Beside zeros, -1 may mean "unsure".
    is_faulty = ~values.isin([-1, 1] if is_signed else [0, 1])
    faults = []
    for row, place in np.argwhere(is_faulty):
        number, index = values.index[row], columns[place]
        cell = str(sheet.frame.at[number, index])
        faults.append(f"row {number}: {sheet.header[index]!r} is {cell!r}, not 0 or 1")
    advice = f". If these are not its columns of classes, name the labels with {_OPTION}"
    if values.eq(-1).any(axis=None):
        advice = (
            ". Beside 0 or a blank, -1 may mean unsure. Replace it with what it is to count as, "
            "as in `data.load(pandas.read_csv(...).replace(-1, 0), images=...)`"
        )
    headings.refuse(sheet.name, "rows that cannot be read", faults, advice)
    class_names = sheet.headings(columns)
    return [tuple(itertools.compress(class_names, row)) for row in values.eq(1).to_numpy()]


def _indicators(sheet: Sheet, columns: list[int]) -> list[int]:
    """Returns the 0/1 columns. Most cells are enough, so that a typo is reported by its row."""
    invalid = (~_values(sheet, columns).isin([-1, 0, 1])).sum()
    return [i for i in columns if invalid[i] < sheet.frame[i].count() / 2]


def _is_one_hot(sheet: Sheet, columns: list[int]) -> bool:
    return bool(_values(sheet, columns).eq(1).sum(axis=1).eq(1).all())


def _repeats(sheet: Sheet, column: int, classes: list[int]) -> bool:
    """Whether a column names the classes that are set in each row."""
    rows = set(zip(sheet.column(column), read(sheet, classes), strict=True))
    return all(key(name) in key(cell) for cell, row in rows for name in row)


def _odd_ones(sheet: Sheet, flags: list[int]) -> list[int]:
    """Returns those that are named unlike the rest, or the one without which they are one-hot."""
    words = {i: names.words(sheet.header[i]) or [""] for i in flags}
    odd = [i for i in flags if words[i][0] in ("is", "has") or words[i][-1] == "weight"]
    is_set = _values(sheet, flags).eq(1)
    surplus = is_set.sum(axis=1) - 1
    if odd != flags and odd and surplus.any():
        return odd
    return [i for i in flags if flags[2:] and surplus.any() and is_set[i].eq(surplus).all()]


def _values(sheet: Sheet, columns: list[int]) -> pd.DataFrame:
    """Returns the columns as numbers. A blank is 0, and what is no number is NaN."""
    values = {}
    for index, cells in sheet.frame[columns].items():
        values[index] = cells.map(_parse) if cells.dtype == object else cells.fillna(0)
    return pd.DataFrame(values, sheet.frame.index, dtype=float)


@functools.lru_cache(maxsize=64)
def _parse(cell: str | None) -> float:
    if cell is None:
        return 0.0
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return {"false": 0.0, "true": 1.0}.get(cell.lower(), np.nan)
