"""Says what each row of a table states: a file, its labels, its split and its group."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from keras_vit.config import note, some, warn
from keras_vit.data.readers.tables import headings, indicator_columns, numeric_cells, split_column
from keras_vit.data.readers.tables.headings import ColumnError, Layout, key
from keras_vit.data.readers.tables.sheets import Sheet
from keras_vit.data.targets import Masks, Numbers

_TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)


class Row(NamedTuple):
    """`labels` is a cell's text, the headings of the 0/1 columns that are set, or several cells."""

    number: int
    file: str
    labels: str | tuple[str, ...]
    split: str | None
    group: str | None


class Table(NamedTuple):
    """`headings` are those of the labels: none, one, or one for each class."""

    sheet: Sheet
    rows: list[Row]
    headings: list[str]


def read(sheet: Sheet, layout: Layout, is_image: Callable[[str], object]) -> Table:
    """Reads a table. `is_image` tells a last row for a file called "sum" from a row of totals."""
    file = headings.find(sheet, "file", layout.file_column, headings.FILE)
    if file is None:
        raise ColumnError(headings.lacking(sheet, "file", "file, filename, image, path or id"))
    last = sheet.records[-1][1] if sheet.records and sheet.path else []
    if _TOTAL.fullmatch(next(filter(None, last), "")) and not is_image(last[file]):
        note(f"Row {sheet.records[-1][0]} of {sheet.name} is taken for its totals.")
        sheet = sheet._replace(records=sheet.records[:-1])
    if not sheet.records:
        raise ValueError(f"{sheet.name} has a header but no rows.")

    group = headings.find(sheet, "group", layout.group_column or None)
    wanted: Sequence[str | None] = layout.label_columns or [None]
    usual = layout.usual_headings
    found = [headings.find(sheet, "label", x, usual) for x in wanted if x != ""]
    labels = list(dict.fromkeys(index for index in found if index is not None))
    split = split_column.find(sheet, layout.split_column, taken={file, group, *labels})
    taken = {file, group, split, *labels}
    if layout.task:
        labels = _labels_for(layout, sheet, labels, _others(sheet, taken))
    elif layout.label_column is None:
        labels = _guess_labels(sheet, labels, _others(sheet, taken))
    _check_cells(sheet, file, labels, group)
    named = [sheet.header[index] for index in labels]
    note(
        f"{sheet.name} has its files in {sheet.header[file]!r}"
        + (f", its labels in {some(named, 8)}" if named else "")
        + ("." if group is None else f", its groups in {sheet.header[group]!r}.")
    )

    nothing = [None] * len(sheet.records)
    stated: Sequence[str | tuple[str, ...]]
    if layout.task:
        read = numeric_cells.read if layout.holds(Numbers) else Sheet.column
        stated = list(zip(*(read(sheet, index) for index in labels), strict=True))
    else:
        stated = (
            sheet.column(labels[0]) if len(labels) == 1 else indicator_columns.read(sheet, labels)
        )
    splits = (
        nothing if split is None else split_column.read(sheet, split, bool(layout.split_column))
    )
    groups = nothing if group is None else sheet.column(group)
    numbers = [number for number, _ in sheet.records]
    rows = list(map(Row, numbers, sheet.column(file), stated, splits, groups))
    return Table(sheet._replace(records=[]), rows, named)


def _others(sheet: Sheet, taken: set[int | None]) -> list[int]:
    return [
        index
        for index, heading in enumerate(sheet.header)
        if heading and index not in taken and key(heading) not in headings.FILE
        if not split_column.is_about_splits(heading)
    ]


def _labels_for(layout: Layout, sheet: Sheet, found: list[int], others: list[int]) -> list[int]:
    """Returns the columns of numbers, or the one of masks. A lone numeric one needs no name."""
    if layout.holds(Masks):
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
    faults = []
    for number, cells in sheet.records:
        used = [cells[index] for index in (file, *labels[:1])]
        if any("\n" in cell for cell in used):
            faults.append(f"row {number} runs over several lines: is a quote left open?")
        elif re.fullmatch(r"<(bytes|dict|ndarray|\w*Image\w*)>", cells[file]):
            faults.append(
                f"row {number} holds {cells[file]}, not a name: save each image as a file"
            )
        elif "<dict>" in used[1:] or "<ndarray>" in used[1:]:
            faults.append(f"row {number} holds {used[1]}, not a label")
        elif not cells[file]:
            faults.append(f"row {number} names no file")
        elif group is not None and not cells[group]:
            faults.append(f"row {number} has no {sheet.header[group]!r}, so its group is unknown")
    headings.refuse(sheet.name, "rows that cannot be read", faults)
