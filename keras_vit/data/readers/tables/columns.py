"""Accounts for a sheet's columns: the file, the labels, the splits, the groups and the rest."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any

from keras_vit.config import note, some
from keras_vit.data.readers.tables import (
    group_columns,
    headings,
    indicator_columns,
    numeric_cells,
    split_columns,
)
from keras_vit.data.readers.tables.headings import ColumnError, Options, key
from keras_vit.data.readers.tables.sheets import Sheet
from keras_vit.data.targets import Masks, Numbers

_TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)
_CONTENT = re.compile(r"<(bytes|dict|ndarray|\w*Image\w*)>")


@dataclasses.dataclass(frozen=True)
class Table:
    """A sheet, with the columns that have each role. `others` may yet be labels."""

    sheet: Sheet
    file: int
    labels: list[int]
    splits: list[int]
    groups: list[int]
    others: list[int]

    @property
    def headings(self) -> list[str]:
        """Those of the label columns."""
        return self.sheet.headings(self.labels)

    def summary(self, name: str, used_groups: Sequence[str]) -> str:
        """Says what became of each column. `used_groups` are the keys of those that gave groups."""
        sheet = self.sheet
        groups = sorted(headings.among(sheet, used_groups))
        roles = {"labels": self.labels, "splits": self.splits, "groups": groups}
        parts = [f"its files in {sheet.header[self.file]!r}"]
        for role, columns in roles.items():
            if columns:
                parts.append(f"its {role} in {some(sheet.headings(columns), 8)}")
        text = f"{name} has {', '.join(parts)}."
        used = {self.file, *self.labels, *self.splits, *groups}
        if unused := [index for index in _filled(sheet) if index not in used]:
            text += f" Not used: {some(sheet.headings(unused), 8)}."
        return text


def roles(sheet: Sheet, file: int, labels: list[int], options: Options) -> Table:
    """Finds the splits and the groups among the columns that are not the file or the labels."""
    free = [index for index in _filled(sheet) if index != file and index not in labels]
    groups = group_columns.find(sheet, free)
    splits = split_columns.find(sheet, [index for index in free if index not in groups])
    taken = {*groups, *splits}  # These are no labels, even if the user turns them off.
    if options.group_column is not None:
        groups = group_columns.named(sheet, options.group_column)
    if options.split_column is not None:
        named = headings.find(sheet, "split", options.split_column or None)
        splits = [] if named is None else [named]
    taken.update(groups, splits)
    others = [index for index in free if index not in taken]
    return Table(sheet, file, labels, splits, groups, others)


def _filled(sheet: Sheet) -> list[int]:
    return [i for i in sheet.frame if sheet.header[i] and sheet.frame[i].notna().any()]


def read(sheet: Sheet, options: Options, is_image: Callable[[str], object]) -> Table:
    """Gives the columns of a label table their roles."""
    file = headings.file_column(sheet, options.file_column)
    sheet = without_totals(sheet, file, is_image)
    if sheet.frame.empty:
        raise ValueError(f"{sheet.name} has a header but no rows.")

    wanted: Sequence[str | None] = options.label_columns or [None]
    found = [headings.find(sheet, "label", x, options.usual_headings) for x in wanted if x != ""]
    table = roles(sheet, file, list(dict.fromkeys(x for x in found if x is not None)), options)
    others = [i for i in table.others if key(sheet.header[i]) not in headings.FILE]
    if options.holds(Masks) and len(table.labels) != 1:
        raise ColumnError(headings.lacking(sheet, "label", "mask"))
    if options.holds(Numbers) and not table.labels:
        return roles(sheet, file, [_lone_numeric(sheet, others)], options)
    if options.task or options.label_column is not None:
        return table
    if table.labels:
        indicator_columns.check_beside(sheet, table.labels[0], others)
        return table
    named = table.splits if options.split_column else []
    split_like = [i for i in split_columns.find(sheet, _filled(sheet)) if i not in (file, *named)]
    labels = indicator_columns.find(sheet, others, split_like)
    if not labels and any(not split_columns.is_about_splits(sheet.header[i]) for i in others):
        raise no_labels(sheet)
    return roles(sheet, file, labels, options)


def no_labels(sheet: Sheet) -> ColumnError:
    """Returns the error for a table in which no column plainly holds the classes."""
    message = headings.lacking(sheet, "label", "label, class or category")
    if headings.among(sheet, Options(task="segmentation").usual_headings):
        message += ' For its masks, pass `task="segmentation"` (--task).'
    return ColumnError(f'{message} For images without labels, pass `label_column=""`.')


def without_totals(sheet: Sheet, file: int, is_image: Callable[[str], object]) -> Sheet:
    """Drops a last row of totals. `is_image` tells it from one for a file called "sum"."""
    if sheet.path is None or sheet.frame.empty:
        return sheet
    last = sheet.frame.iloc[-1]
    first_cell = next(filter(None, last.dropna().map(str)), "")
    if not _TOTAL.fullmatch(first_cell) or is_image(last[file] or ""):
        return sheet
    note(f"Row {last.name} of {sheet.name} is taken for its totals.")
    return dataclasses.replace(sheet, frame=sheet.frame.iloc[:-1])


def _lone_numeric(sheet: Sheet, others: list[int]) -> int:
    free = [i for i in others if not split_columns.is_about_splits(sheet.header[i])]
    numeric = [index for index in free if numeric_cells.is_numeric(sheet, index)]
    if not numeric:
        raise ColumnError(headings.lacking(sheet, "label", "target"))
    if numeric[1:]:
        raise ValueError(
            f"{sheet.name} has several columns of numbers: {some(sheet.headings(numeric), 12)}. "
            f"Name those to predict with {headings.option('label')}."
        )
    return numeric[0]


def labels_of(table: Table, options: Options) -> list[Any]:
    """Returns each row's cell of classes as text, or else a tuple, with `None` for a blank.

    That has the headings of the 0/1 columns that are set, the numbers, or the mask's file.
    """
    sheet, columns = table.sheet, table.labels
    _check_cells(sheet, table.file, columns)
    if options.holds(Numbers):
        numbers = (numeric_cells.read(sheet, index, options.decimal) for index in columns)
        return list(zip(*numbers, strict=True))
    if options.task:
        return [(cell or None,) for cell in sheet.column(columns[0])]
    if len(columns) == 1:
        return sheet.column(columns[0]).tolist()
    return indicator_columns.read(sheet, columns)


def _check_cells(sheet: Sheet, file: int, labels: list[int]) -> None:
    first_labels = sheet.column(labels[0]) if labels else [""] * len(sheet.frame)
    faults = []
    for (number, name), label in zip(sheet.column(file).items(), first_labels, strict=True):
        if "\n" in name + label:
            faults.append(f"row {number} runs over several lines: is a quote left open?")
        elif _CONTENT.fullmatch(name):
            faults.append(f"row {number} holds {name}, not a name: save each image as a file")
        elif label in ("<dict>", "<ndarray>"):
            faults.append(f"row {number} holds {label}, not a label")
        elif not name:
            faults.append(f"row {number} names no file")
    headings.refuse(sheet.name, "rows that cannot be read", faults)
