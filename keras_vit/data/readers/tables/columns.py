"""Gives a sheet's columns their roles: the file, the labels, the split and the group."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from keras_vit.config import note, some, warn
from keras_vit.data.readers.tables import headings, indicator_columns, numeric_cells, split_column
from keras_vit.data.readers.tables.headings import ColumnError, Options, key
from keras_vit.data.readers.tables.sheets import Sheet
from keras_vit.data.targets import Masks, Numbers

_TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Table:
    """A label table.

    Attributes:
        rows: `file`, `labels`, `split` and `group`, by row number. The last two may be `None`.
            `labels` is the text of one column of classes, or else a tuple: the headings of the 0/1
            columns that are set, the regression targets, or the mask's file. A blank is `None`.
        headings: Those of the label columns.
    """

    name: str
    path: Path | None
    rows: pd.DataFrame
    headings: list[str]


def read(sheet: Sheet, options: Options, is_image: Callable[[str], object]) -> Table:
    """Reads a table. `is_image` tells a last row for a file called "sum" from a row of totals."""
    file = headings.find(sheet, "file", options.file_column, headings.FILE)
    if file is None:
        raise ColumnError(headings.lacking(sheet, "file", "file, filename, image, path or id"))
    if sheet.path and not sheet.frame.empty:
        sheet = _without_totals(sheet, file, is_image)
    if sheet.frame.empty:
        raise ValueError(f"{sheet.name} has a header but no rows.")

    group = headings.find(sheet, "group", options.group_column or None)
    wanted: Sequence[str | None] = options.label_columns or [None]
    found = [headings.find(sheet, "label", x, options.usual_headings) for x in wanted if x != ""]
    labels = list(dict.fromkeys(index for index in found if index is not None))
    split = split_column.find(sheet, options.split_column, taken={file, group, *labels})
    others = _others(sheet, taken={file, group, split, *labels})
    if options.task:
        labels = _labels_for(options, sheet, labels, others)
    elif options.label_column is None:
        labels = _guess_labels(sheet, labels, others)
    _check_cells(sheet, file, labels, group)
    label_headings = [sheet.header[index] for index in labels]
    note(
        f"{sheet.name} has its files in {sheet.header[file]!r}"
        + (f", its labels in {some(label_headings, 8)}" if labels else "")
        + ("." if group is None else f", its groups in {sheet.header[group]!r}.")
    )

    is_split_named = bool(options.split_column)
    rows = {
        "file": sheet.column(file),
        "labels": _read_labels(sheet, labels, options),
        "split": None if split is None else split_column.read(sheet, split, is_split_named),
        "group": None if group is None else sheet.column(group),
    }
    return Table(sheet.name, sheet.path, pd.DataFrame(rows, dtype=object), label_headings)


def _without_totals(sheet: Sheet, file: int, is_image: Callable[[str], object]) -> Sheet:
    last = sheet.frame.iloc[-1]
    first_cell = next(filter(None, last), "")
    if not _TOTAL.fullmatch(first_cell) or is_image(last[file] or ""):
        return sheet
    note(f"Row {last.name} of {sheet.name} is taken for its totals.")
    return dataclasses.replace(sheet, frame=sheet.frame.iloc[:-1])


def _read_labels(sheet: Sheet, columns: list[int], options: Options) -> list[Any]:
    if options.holds(Numbers):
        return list(zip(*(numeric_cells.read(sheet, index) for index in columns), strict=True))
    if options.task:
        return [(cell or None,) for cell in sheet.column(columns[0])]
    if len(columns) == 1:
        return sheet.column(columns[0]).tolist()
    return indicator_columns.read(sheet, columns)


def _others(sheet: Sheet, taken: set[int | None]) -> list[int]:
    """Returns the columns that have no role yet, and so may hold labels."""
    return [
        index
        for index, heading in enumerate(sheet.header)
        if heading and index not in taken and key(heading) not in headings.FILE
        if not split_column.is_about_splits(heading)
    ]


def _labels_for(options: Options, sheet: Sheet, found: list[int], others: list[int]) -> list[int]:
    """Returns the columns of numbers, or the one of masks. A lone numeric one needs no name."""
    if options.holds(Masks):
        if len(found) != 1:
            raise ColumnError(headings.lacking(sheet, "label", "mask"))
        return found
    found_or_numeric = found or [
        index for index in others if numeric_cells.is_numeric(sheet, index)
    ]
    if not found_or_numeric:
        raise ColumnError(headings.lacking(sheet, "label", "target"))
    if not found and found_or_numeric[1:]:
        raise ValueError(
            f"{sheet.name} has several columns of numbers: "
            f"{some([sheet.header[index] for index in found_or_numeric], 12)}. Name those to "
            f"predict with {headings.option('label')}."
        )
    return found_or_numeric


def _guess_labels(sheet: Sheet, usual: list[int], others: list[int]) -> list[int]:
    """Returns the columns of classes, where the user has not named them."""
    labels = (
        indicator_columns.around(sheet, usual[0], others)
        if usual
        else indicator_columns.guess(sheet, others)
    )
    if others and not labels:
        message = headings.lacking(sheet, "label", "label, class or category")
        message += ' For images without labels, pass "" there.'
        if sheet.path:
            raise ColumnError(message)
        warn(f"{message} The images are loaded without labels.")
    return labels


def _check_cells(sheet: Sheet, file: int, labels: list[int], group: int | None) -> None:
    blank = [""] * len(sheet.frame)
    first_labels = sheet.column(labels[0]) if labels else blank
    groups = blank if group is None else sheet.column(group)
    rows = zip(sheet.frame.index, sheet.column(file), first_labels, groups, strict=True)
    faults = []
    for number, name, label, group_name in rows:
        if "\n" in name + label:
            faults.append(f"row {number} runs over several lines: is a quote left open?")
        elif re.fullmatch(r"<(bytes|dict|ndarray|\w*Image\w*)>", name):
            faults.append(f"row {number} holds {name}, not a name: save each image as a file")
        elif label in ("<dict>", "<ndarray>"):
            faults.append(f"row {number} holds {label}, not a label")
        elif not name:
            faults.append(f"row {number} names no file")
        elif group is not None and not group_name:
            faults.append(f"row {number} has no {sheet.header[group]!r}, so its group is unknown")
    headings.refuse(sheet.name, "rows that cannot be read", faults)
