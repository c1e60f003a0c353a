"""Tells whether a table that nobody has named lists a data set's images, and in which column."""

import re
from pathlib import Path

import pandas as pd

from keras_vit.data.readers.tables import group_columns, headings, sheets
from keras_vit.data.readers.tables.headings import Options, key
from keras_vit.data.readers.tables.image_lookup import Files
from keras_vit.data.readers.tables.sheets import Sheet
from keras_vit.images import is_named_as_image


def start_of(path: Path) -> str:
    """Returns the ASCII of a file's first lines, whatever its encoding."""
    with path.open("rb") as file:
        return file.read(10_000).decode("ascii", "ignore").replace("\0", "")


def read(path: Path, files: Files) -> Sheet | None:
    """Reads a table, which needs no header. A broken one is an error only if it names images."""
    try:
        sheet = sheets.from_file(path, Options().lenient_score)
    except ValueError:
        if any(map(is_named_as_image, re.split(r'[,;|"\s]+', start_of(path)))):
            raise
        return None
    if not any(is_named_as_image(cell) and files.find(cell, ()) for cell in sheet.header):
        return sheet
    first_row = pd.DataFrame([[cell or None for cell in sheet.header]], [1], dtype=object)
    header = [f"column {index + 1}" for index in sheet.frame]
    return Sheet(sheet.name, path, header, pd.concat([first_row, sheet.frame]))


def file_column(sheet: Sheet, files: Files, classes: int = 0) -> int | None:
    """Returns the column of images. One of no more numbers than `classes` is taken for those."""
    usual = headings.among(sheet, headings.FILE)
    for index in usual:
        if _share_found(sheet, index, files, classes, 1000) > 0:
            return index
    for index in sheet.frame:
        if index not in usual and _share_found(sheet, index, files, classes, 10) > 0.5:
            return index
    return None


def _share_found(sheet: Sheet, index: int, files: Files, classes: int, count: int) -> float:
    """Returns the share of about `count` of a column's cells that name an image."""
    cells, heading = sheet.column(index).unique(), key(sheet.header[index])
    # A count, or the number of a class or a patient, would fit 7.jpg too.
    is_id = heading in headings.FILE or heading.endswith("id")
    are_images = is_id and len(cells) > classes and not group_columns.find(sheet, [index])
    sample = cells[:: 1 + len(cells) // count]
    found = [x for x in sample if x and (are_images or not x.isdecimal()) and files.find(x, ())]
    return len(found) / max(len(sample), 1)
