"""Finds a table's columns by their headings, the usual ones or those that the user names."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

from keras_vit.config import checks, listed, some
from keras_vit.data import names
from keras_vit.data.readers.tables.sheets import Sheet
from keras_vit.data.targets import TARGETS, Classes, Masks, Numbers, Targets

# Headings without case, spaces or punctuation. Of those for files, an earlier one wins.
FILE = (
    *("path", "filepath", "filepaths", "imagepath", "imgpath", "paths"),
    *("filename", "file", "fname", "filenames", "imagefile", "imagefilename"),
    *("imagename", "imgname", "image", "img", "images", "imageid", "imgid", "id"),
)
PLURAL = ("labels", "classes", "categories", "tags")
LABEL = ("label", "class", "category", "classname", "labelname", "target", "tag", *PLURAL)
_OF_MASKS = ("mask", "segmentation", "segmentationmask", "annotation", "label", "seg", "gt")
# The usual headings of each kind of labels.
_LABELS: dict[type[Targets], tuple[str, ...]] = {
    Classes: LABEL,
    Numbers: ("label", "target", "value", "y"),
    Masks: tuple(
        name + ending for name in _OF_MASKS for ending in ("", "s", "path", "file", "filename")
    ),
}
# Words in the headings of columns that describe a photo, and are not taken for its classes.
_METADATA = re.compile(
    r"(width|height|size|channel|resolution|format|extension|byte|hash|md|sha|checksum|index"
    r"|unnamed|age|sex|gender|source|url|link|note|comment|remark|caption|text|description|title"
    r"|prompt|date|time|timestamp|year|month|day|hour|author|photographer|annotator|uploader|owner"
    r"|verified|reviewed|licen[cs]e|copyright|camera|lens|iso|device|scanner|exposure|brightness"
    r"|blurred|blurry|hospital|site|location|lat|latitude|lon|longitude|weight|k?fold|batch|frame"
    r"|bbox|roi|[xy]m(in|ax))s?"
)


@dataclasses.dataclass(frozen=True)
class Options:
    """What the user has said of a table. `data.load` explains each field."""

    file_column: str | None = None
    label_column: str | Sequence[str] | None = None
    split_column: str | None = None
    label_separator: str | None = None
    group_column: str | None = None
    task: str | None = None  # Set where the labels are numbers or masks.
    decimal: str | None = None
    layout: str | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            parts = self.label_columns if name == "label_column" else [value]
            if value is not None and not (parts and all(isinstance(x, str) for x in parts)):
                raise TypeError(f"`{name}` must be text. Received {value!r}.")
        if self.decimal is not None:
            checks.choice("decimal", self.decimal, (".", ","))

    def holds(self, kind: type[Targets]) -> bool:
        """Whether the labels are of this kind."""
        return issubclass(TARGETS[self.task or "classification"], kind)

    @property
    def usual_headings(self) -> tuple[str, ...]:
        """The headings that a column of such labels usually has."""
        return next((names for kind, names in _LABELS.items() if self.holds(kind)), LABEL)

    @property
    def label_columns(self) -> list[str]:
        """The headings that were named for the labels."""
        given: Any = self.label_column
        if isinstance(given, list | tuple) or getattr(given, "ndim", 0) == 1:  # `frame.columns`
            return list(given)
        return [] if given is None else [given]

    @property
    def is_for_labels(self) -> bool:
        """Whether an option is given that only a table of labels can have."""
        given = (self.file_column, self.label_column, self.label_separator, self.decimal)
        return self.layout == "table" or any(value is not None for value in given)

    @property
    def is_given(self) -> bool:
        """Whether an option is given that needs a table of any kind."""
        return self.is_for_labels or bool(self.split_column or self.group_column)

    def present_in(self, sheet: Sheet) -> "Options":
        """Turns off a split or group column that a table lacks, as another table may have it."""
        options = self
        if self.split_column and not among(sheet, [key(self.split_column)]):
            options = dataclasses.replace(options, split_column="")
        if self.group_column and not among(sheet, [key(self.group_column)]):
            options = dataclasses.replace(options, group_column="")
        return options

    def score(self, cells: list[str]) -> int:
        """Rates a line as the header. A title has one cell, or lacks the columns."""
        keys = {key(cell) for cell in cells} - {""}
        has_file = bool(keys & ({key(self.file_column)} if self.file_column else set(FILE)))
        has_label = bool(keys & set(map(key, self.label_columns or self.usual_headings)))
        return 4 * has_file + 2 * has_label if len(keys) > 1 else int(has_file)

    def lenient_score(self, cells: list[str]) -> int:
        """Where no heading is a usual one, the first line of several cells is the header."""
        return 2 * self.score(cells) or sum(map(bool, cells)) > 1


class ColumnError(ValueError):
    """A table lacks a column, so it may not be a label file at all."""


def key(heading: str) -> str:
    """Makes "File name", "file_name" and "FILENAME" the same."""
    return re.sub(r"[\s_.:#*-]+", "", names.normal(heading).casefold())


def may_be_labels(sheet: Sheet, index: int) -> bool:
    """Whether a column is not known to be something else, and its cells repeat as classes do."""
    heading, cells = sheet.header[index], sheet.frame[index]
    is_known = key(heading) in FILE or any(map(_METADATA.fullmatch, names.words(heading)))
    return not is_known and 1 < cells.nunique(dropna=False) <= max(20, len(cells) / 2)


def among(sheet: Sheet, usual: Sequence[str]) -> list[int]:
    """Returns the columns that have these headings, in the order of `usual`."""
    keys = [key(heading) for heading in sheet.header]
    return [keys.index(name) for name in usual if name in keys]


def file_column(sheet: Sheet, given: str | None) -> int:
    """Returns the column that names the images."""
    if (index := find(sheet, "file", given, FILE)) is None:
        raise ColumnError(lacking(sheet, "file", "file, filename, image, path or id"))
    return index


def find(sheet: Sheet, role: str, given: str | None, usual: Sequence[str] = ()) -> int | None:
    """Returns the column that was named, or else the one with a usual heading, if any."""
    keys = [key(heading) for heading in sheet.header]
    if given is not None:
        found = [i for i, heading in enumerate(sheet.header) if heading == given]
        found = found or [i for i, heading in enumerate(keys) if heading == key(given)]
        if not found:
            raise ColumnError(
                f"{sheet.name} has no column {given!r}, only {some(sheet.header, 12)}."
            )
    else:
        present = [name for name in usual if name in keys]
        chosen = present[:1] if role == "file" else present  # Any of them names the same file.
        found = [i for i, heading in enumerate(keys) if heading in chosen]
    if len(found) > 1:
        headings = sheet.headings(found)
        way_out = f"Choose one with {option(role)}" if len(set(headings)) > 1 else "Rename one"
        raise ValueError(f"{sheet.name} has several {role} columns: {some(headings)}. {way_out}.")
    return found[0] if found else None


def lacking(sheet: Sheet, role: str, usual: str) -> str:
    """Words the want of a column."""
    return (
        f"{sheet.name} has no {role} column. Its header seems to be {some(sheet.header, 12)}. Give "
        f"it a header with a column called {usual}, or name the column with {option(role)}."
    )


def option(role: str) -> str:
    """Names the option that chooses a column."""
    return f"`{role}_column=` (--{role}-column)"


def refuse(name: str, problem: str, lines: Sequence[str], advice: str = "") -> None:
    """Raises an error that lists the rows with a problem, if there are any."""
    if lines:
        raise ValueError(f"{name} has {problem}{advice}:{listed(lines)}")
