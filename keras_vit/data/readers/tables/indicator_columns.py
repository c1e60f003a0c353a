"""Labels as one-hot or multi-hot columns: a 0/1 column for each class."""

import functools
import itertools

import numpy as np
import pandas as pd

from keras_vit.config import some, warn
from keras_vit.data.readers.tables import headings
from keras_vit.data.readers.tables.sheets import Sheet

_OPTION = headings.option("label")


def guess(sheet: Sheet, others: list[int]) -> list[int]:
    """Returns the columns of classes in a table without a label column, if it has such."""
    flags = _indicators(sheet, others)
    if len(flags) < 2 or len({sheet.header[i] for i in flags}) < len(flags):
        return []
    if ignored := [sheet.header[i] for i in set(others) - set(flags) if sheet.frame[i].count()]:
        warn(
            f"{sheet.name} has no usual label column, so its 0/1 columns are taken as the classes "
            f"and {some(sorted(ignored))} ignored. {_OPTION} names the right ones."
        )
    elif odd := _odd_one_out(sheet, flags):
        warn(
            f"Without {odd!r}, the 0/1 columns of {sheet.name} give each image one class. It is "
            f"taken as a class too. If it is none, list the others in {_OPTION}."
        )
    return flags


def around(sheet: Sheet, label: int, others: list[int]) -> list[int]:
    """Returns the label column, or all the columns of classes if it is just one of them."""
    flags = _indicators(sheet, others) if _indicators(sheet, [label]) else []
    if not flags:
        return [label]
    heading = sheet.header[label]
    is_one_hot = _values(sheet, [label, *flags]).eq(1).sum(axis=1).eq(1).all()
    if is_one_hot and len(flags) > 1:
        warn(
            f"Each row of {sheet.name} has one 1, so {heading!r} is taken as a class like the "
            f"other 0/1 columns. If it holds the labels, name it with {_OPTION}."
        )
        return [label, *flags]
    if is_one_hot or len(flags) == len(others) > 1:
        warn(
            f"The labels are taken from {heading!r} of {sheet.name}. If that is one class among "
            f"its 0/1 columns, list them all in {_OPTION}. If not, name it there."
        )
    return [label]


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
    class_names = [sheet.header[i] for i in columns]
    return [tuple(itertools.compress(class_names, row)) for row in values.eq(1).to_numpy()]


def _indicators(sheet: Sheet, columns: list[int]) -> list[int]:
    """Returns the 0/1 columns. Most cells are enough, so that a typo is reported by its row."""
    invalid = (~_values(sheet, columns).isin([-1, 0, 1])).sum()
    return [i for i in columns if invalid[i] < sheet.frame[i].count() / 2]


def _odd_one_out(sheet: Sheet, flags: list[int]) -> str | None:
    """Names the column without which the others are one-hot, such as a flag for blurred images."""
    is_set = _values(sheet, flags).eq(1)
    surplus = is_set.sum(axis=1) - 1
    if len(flags) > 2 and set(surplus) == {0, 1}:
        return next((sheet.header[i] for i in flags if is_set[i].eq(surplus).all()), None)
    return None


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
