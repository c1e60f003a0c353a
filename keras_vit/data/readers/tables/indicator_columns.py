"""Labels in a column for each class, whose cells say whether the image has it."""

import functools
from collections import Counter

from keras_vit.config import some, warn
from keras_vit.data.readers.tables import headings
from keras_vit.data.readers.tables.sheets import Sheet

_OPTION = headings.option("label")


def among(sheet: Sheet, columns: list[int]) -> list[int]:
    """Returns the columns of flags. Mostly is enough, so that a slip is reported by its row."""
    found = []
    for index in columns:
        values = Counter(_value(cell) for cell in sheet.column(index) if cell)
        if values[None] < values.total() / 2:
            found.append(index)
    return found


def guess(sheet: Sheet, others: list[int]) -> list[int]:
    """Returns the columns of classes in a table without a label column, if it has such."""
    flags = among(sheet, others)
    if len(flags) < 2 or len({sheet.header[i] for i in flags}) < len(flags):
        return []
    if ignored := [sheet.header[i] for i in set(others) - set(flags) if any(sheet.column(i))]:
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
    flags = among(sheet, others) if among(sheet, [label]) else []
    if not flags:
        return [label]
    heading, is_one_hot = sheet.header[label], set(_sums(sheet, [label, *flags])) == {1}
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
    values = {_value(cells[i]) for _, cells in sheet.records for i in columns}
    allowed = (-1, 1) if values <= {-1, 1} else (0, 1)  # Beside zeros, -1 may mean "unsure".
    faults = [
        f"row {number}: {sheet.header[i]!r} is {cells[i]!r}, not 0 or 1"
        for number, cells in ([] if values.issubset(allowed) else sheet.records)
        for i in columns
        if _value(cells[i]) not in allowed
    ]
    advice = f". If these are not its columns of classes, name the labels with {_OPTION}"
    if -1 in values:
        advice = (
            ". Beside 0 or a blank, -1 may mean unsure. Replace it with what it is to count as, "
            "as in `data.load(pandas.read_csv(...).replace(-1, 0), images=...)`"
        )
    headings.refuse(sheet.name, "rows that cannot be read", faults, advice)
    return [
        tuple(sheet.header[i] for i in columns if _value(cells[i]) == 1)
        for _, cells in sheet.records
    ]


def _sums(sheet: Sheet, columns: list[int]) -> list[int]:
    return [sum(_value(cells[i]) == 1 for i in columns) for _, cells in sheet.records]


def _odd_one_out(sheet: Sheet, flags: list[int]) -> str | None:
    """Names the column without which the others are one-hot, such as a flag for blurred images."""
    extra = [total - 1 for total in _sums(sheet, flags)]
    if len(flags) > 2 and set(extra) == {0, 1}:
        for index in flags:
            if [_value(cell) == 1 for cell in sheet.column(index)] == extra:
                return sheet.header[index]
    return None


@functools.lru_cache(maxsize=64)
def _value(cell: str) -> int | None:
    """Reads -1, 0 or 1, however it is formatted. A blank is 0."""
    try:
        return {-1.0: -1, 0.0: 0, 1.0: 1}.get(float(cell.replace(",", ".")))
    except ValueError:
        return {"": 0, "false": 0, "true": 1}.get(cell.lower())
