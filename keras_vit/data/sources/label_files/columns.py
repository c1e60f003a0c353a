"""Finds a label file's columns, and says what each row states: a file, labels and a split."""

import dataclasses
import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from keras_vit.config import listed, some, warn
from keras_vit.data import names
from keras_vit.data.sources.label_files import delimited

# Headings without case, spaces or punctuation. Of those for files, an earlier one wins.
_FILE = (
    *("path", "filepath", "filepaths", "imagepath", "imgpath", "paths"),
    *("filename", "file", "fname", "filenames", "imagefile", "imagefilename"),
    *("imagename", "imgname", "image", "img", "images", "imageid", "imgid", "id"),
)
PLURAL = ("labels", "classes", "categories", "tags")
_LABEL = ("label", "class", "category", "classname", "labelname", "target", "tag", *PLURAL)
_SPLIT = ("split", "subset", "partition", "set", "dataset")
_TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Layout:
    """What the user has said of a label file. `data.load` explains each field."""

    file_column: str | None = None
    label_column: str | Sequence[str] | None = None
    split_column: str | None = None
    label_separator: str | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            parts = self.label_columns if name == "label_column" else [value]
            if value is not None and not (parts and all(isinstance(x, str) for x in parts)):
                raise TypeError(f"`{name}` must be text. Received {value!r}.")

    @property
    def label_columns(self) -> list[str]:
        """The headings that were named for the labels."""
        given: Any = self.label_column
        if isinstance(given, list | tuple):
            return list(given)
        return [] if given is None else [given]

    def score(self, cells: list[str]) -> int:
        """Rates a line as the header. A title has one cell, or lacks the columns."""
        keys = {key(cell) for cell in cells} - {""}
        has_file = bool(keys & ({key(self.file_column)} if self.file_column else set(_FILE)))
        has_label = bool(keys & set(map(key, self.label_columns or _LABEL)))
        return 2 * has_file + has_label if len(keys) > 1 else 0


class Row(NamedTuple):
    """`labels` is a cell's text, or the headings of the 0/1 columns that are set."""

    number: int
    file: str
    labels: str | tuple[str, ...]
    split: str | None


class Table(NamedTuple):
    """`classes` are the headings of 0/1 columns, where the labels are in such."""

    path: Path
    rows: list[Row]
    heading: str
    classes: list[str]


class ColumnError(ValueError):
    """A table lacks a column, so it may not be a label file at all."""


def key(heading: str) -> str:
    """Makes "File name", "file_name" and "FILENAME" the same."""
    return re.sub(r"[\s_.:#*-]+", "", names.normal(heading).casefold())


def refuse(path: Path, problem: str, lines: Sequence[str], advice: str = "") -> None:
    """Raises an error that lists the rows with a problem, if there are any."""
    if lines:
        more = [f"and {len(lines) - 50:,} more"] if lines[50:] else []
        raise ValueError(f"{path} has {problem}{advice}:{listed([*lines[:50], *more])}")


def read(path: Path, layout: Layout) -> Table:
    """Reads a label file."""
    header, lines = delimited.read(path, layout.score)
    file = _column(path, header, "file", layout.file_column, _FILE)
    if file is None:
        raise _lacking(path, header, "file", "file, filename, image, path or id")
    records = list(lines)
    if records and _TOTAL.fullmatch(next(filter(None, records[-1][1]))):  # A sheet's footer.
        records.pop()
    if not records:
        raise ValueError(f"{path} has a header but no rows.")
    split = _split_column(path, header, records, layout)
    labels, is_flags = _label_columns(path, header, records, layout, taken=(file, split))

    rows, faults = [], []
    for number, cells in records:
        part = None if split is None else names.split_named(cells[split])
        flags = [_truth(cells[i]) for i in labels] if is_flags else []
        if any("\n" in cells[i] for i in (file, *labels)):
            faults.append(f"row {number} runs over several lines: is a quote left open?")
        elif not cells[file]:
            faults.append(f"row {number} names no file")
        elif split is not None and part is None:
            faults.append(f"row {number}: {cells[split]!r} is not train, validation or test")
        elif None in flags:
            index = labels[flags.index(None)]
            faults.append(f"row {number}: {header[index]!r} is {cells[index]!r}, not 0 or 1")
        stated = tuple(header[i] for i, flag in zip(labels, flags, strict=False) if flag)
        rows.append(Row(number, cells[file], stated if is_flags else cells[labels[0]], part))
    refuse(path, "rows that cannot be read", faults)
    return Table(path, rows, header[labels[0]], [header[i] for i in labels] if is_flags else [])


def _column(
    path: Path, header: list[str], role: str, given: str | None, usual: Sequence[str]
) -> int | None:
    keys = [key(heading) for heading in header]
    if given is not None:
        found = [i for i, heading in enumerate(header) if heading == given]
        found = found or [i for i, heading in enumerate(keys) if heading == key(given)]
        if not found:
            raise ColumnError(f"{path} has no column {given!r}, only {some(header, 12)}.")
    else:
        present = [name for name in usual if name in keys]
        chosen = present[:1] if role == "file" else present  # Any of them names the same file.
        found = [i for i, heading in enumerate(keys) if heading in chosen]
    if len(found) > 1:
        headings = [header[i] for i in found]
        way_out = f"Choose one with {_option(role)}" if len(set(headings)) > 1 else "Rename one"
        raise ValueError(f"{path} has several {role} columns: {some(headings)}. {way_out}.")
    return found[0] if found else None


def _split_column(
    path: Path, header: list[str], records: list[delimited.Row], layout: Layout
) -> int | None:
    if layout.split_column == "":
        return None
    # A column called "set" or "dataset" may hold something else.
    telling = {
        key(h) for h, cell in zip(header, records[0][1], strict=False) if names.split_named(cell)
    }
    usual = [name for name in _SPLIT if name == "split" or name in telling]
    return _column(path, header, "split", layout.split_column, usual)


def _label_columns(
    path: Path,
    header: list[str],
    records: list[delimited.Row],
    layout: Layout,
    taken: tuple[int | None, ...],
) -> tuple[list[int], bool]:
    """Returns the columns, and whether there is one of 0s and 1s for each class."""
    wanted: Sequence[str | None] = [*layout.label_columns] or [None]
    found = [_column(path, header, "label", name, _LABEL) for name in wanted]
    if columns := list(dict.fromkeys(index for index in found if index is not None)):
        return columns, len(columns) > 1
    others = [i for i, h in enumerate(header) if h and i not in taken and key(h) not in _FILE]
    # Mostly is enough, so that a slip in one cell is reported by its row.
    filled = {i: [cells[i] for _, cells in records if cells[i]] for i in others}
    flags = [
        i for i in others if sum(_truth(x) is not None for x in filled[i]) > len(filled[i]) / 2
    ]
    if len(flags) < 2 or len({header[i] for i in flags}) < len(flags):
        raise _lacking(path, header, "label", "label, class or category")
    if ignored := [header[i] for i in others if filled[i] and i not in flags]:
        warn(
            f"{path} has no usual label column, so its 0/1 columns are taken as the classes and "
            f"{some(ignored)} ignored. {_option('label')} names the right ones."
        )
    return flags, True


@functools.lru_cache(maxsize=64)
def _truth(cell: str) -> bool | None:
    """Reads 0 or 1, however it is formatted. A blank is 0."""
    try:
        return {0.0: False, 1.0: True}.get(float(cell.replace(",", ".")))
    except ValueError:
        return {"": False, "false": False, "true": True}.get(cell.lower())


def _lacking(path: Path, header: list[str], role: str, usual: str) -> ColumnError:
    return ColumnError(
        f"{path} has no {role} column. Its header seems to be {some(header, 12)}. Give it "
        f"a header with a column called {usual}, or name the column with {_option(role)}."
    )


def _option(role: str) -> str:
    return f"`{role}_column=` (--{role}-column)"
