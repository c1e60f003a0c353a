"""A table of images without labels, such as a competition's test.csv, in its own order."""

import os
from pathlib import Path
from typing import NamedTuple

from keras_vit.config import some
from keras_vit.data import names
from keras_vit.data.sources.label_files import headings, joining, sheets
from keras_vit.data.sources.label_files.headings import Layout
from keras_vit.data.sources.label_files.sheets import Sheet
from keras_vit.data.sources.opening import as_folder


class Requests(NamedTuple):
    """A table, with the column that names its images, and each row's file."""

    sheet: Sheet
    column: int
    paths: list[str]


def read_sheet(path: str | os.PathLike[str], file_column: str | None = None) -> Sheet:
    """Reads a table's cells as text."""
    if not (path := Path(path).expanduser()).is_file():
        raise FileNotFoundError(f"There is no table at {path}.")
    # A sample's headings may all be unusual. Then the first line of several cells is its header.
    usual = Layout(file_column).score
    sheet = sheets.from_file(path, lambda cells: 2 * usual(cells) or sum(map(bool, cells)) > 1)
    if not sheet.records:
        raise ValueError(f"{sheet.name} has a header but no rows.")
    return sheet


def read_requests(path: str, images: str | None, file_column: str | None) -> Requests:
    """Finds the image of every row, under `images` or else under the table's folder."""
    sheet = read_sheet(path, file_column)
    assert sheet.path is not None
    if (column := headings.find(sheet, "file", file_column, headings.FILE)) is None:
        raise ValueError(headings.lacking(sheet, "file", "file, filename, image, path or id"))
    root = sheet.path.parent if images is None else as_folder(images)
    files, split = joining.Files(root), names.split_named(sheet.path.stem) or "test"
    paths, faults, strays = [], [], []
    for number, cells in sheet.records:
        name = cells[column]
        found = name and (files.outside(name, sheet.path.parent) or files.find(name, (split,)))
        found = found or (name and files.moved(name, ())) or []
        if len(found) != 1:
            faults.append(f"row {number}: {name!r} fits {some(found, 2) or 'none'}")
        elif names.split_among(files.parts.get(found[0], ())[:-1]) not in (None, split):
            strays.append(f"row {number}: {name!r} fits only {found[0]}")
        paths += found[:1]
    if len(strays) < len(paths):  # train/2.jpg must not stand in for a missing test/2.jpg.
        faults += strays
    advice = ". If the images are elsewhere, pass their folder as --images"
    headings.refuse(sheet.name, f"rows that do not name one image in {root}", faults, advice)
    return Requests(sheet, column, paths)
