"""A table of images without labels, such as a competition's test.csv, in its own order."""

import contextlib
import os
import re
from pathlib import Path
from typing import NamedTuple

from keras_vit.config import some
from keras_vit.data import names
from keras_vit.data.readers import folders
from keras_vit.data.readers.disk import as_folder
from keras_vit.data.readers.ledger import Ledger, Parts
from keras_vit.data.readers.tables import headings, image_lookup, sheets
from keras_vit.data.readers.tables.headings import Options
from keras_vit.data.readers.tables.sheets import Sheet
from keras_vit.images import is_named_as_image

_PACKED = re.compile(r"\.(zip|7z|rar|tar|tgz|tar\.\w+)$", re.IGNORECASE)


class Requests(NamedTuple):
    """A table, with the column that names its images, and each row's file."""

    sheet: Sheet
    column: int
    paths: list[str]


def read_sheet(path: str | os.PathLike[str], file_column: str | None = None) -> Sheet:
    """Reads a table's cells as text."""
    if not (path := Path(path).expanduser()).is_file():
        raise FileNotFoundError(f"There is no table at {path}.")
    sheet = sheets.from_file(path, Options(file_column).lenient_score)
    if sheet.frame.index.empty:
        raise ValueError(f"{sheet.name} has a header but no rows.")
    return sheet


def read_requests(path: str, images: str | None, file_column: str | None) -> Requests:
    """Finds the image of every row, under `images` or else under the table's folder."""
    sheet = read_sheet(path, file_column)
    assert sheet.path is not None
    column = headings.file_column(sheet, file_column)
    root = sheet.path.parent if images is None else as_folder(images)
    files, split = image_lookup.Files(Ledger(root)), names.split_named(sheet.path.stem) or "test"
    # Images are often numbered afresh in each split, so train/2.jpg would fit a row of test.csv.
    own_place = None if images else _place_of(split, files)
    paths, faults, unplaced = list[str](), [], []
    for number, name in sheet.column(column).items():
        outside = files.outside(name, sheet.path.parent) if name else []
        found = outside or (name and (files.find(name, (split,)) or files.moved(name, ()))) or []
        paths += found[:1]
        if len(found) != 1:
            faults.append(f"row {number}: {name!r} fits {some(found, 2) or 'none'}")
        elif not outside and not files.is_spelled_out(name, found[0]):
            found_in = _splits_among(files.parts[found[0]][:-1])
            if split not in found_in and (found_in or own_place):
                faults.append(f"row {number}: {name!r} fits only {found[0]}")
            elif not found_in and not images:
                unplaced.append(name)
    advice = f". Pass the folder or the archive of the {split} images as --images"
    advice += f", such as {own_place}" if own_place else ""
    headings.refuse(
        sheet.name, f"rows that do not name one {split} image in {root}", faults, advice
    )
    if len(unplaced) == len(paths) and split == "test":
        _check_not_for_training(sheet, unplaced, file_column)
    return Requests(sheet, column, paths)


def _splits_among(parts: Parts) -> set[str]:
    """Returns the splits that the innermost name with any mentions, as train-jpg and Test1 do."""
    for part in reversed(parts):
        if splits := set(filter(None, map(names.split_named, names.words(part)))):
            return splits
    return set()


def _place_of(split: str, files: image_lookup.Files) -> Path | None:
    """Returns an archive or a folder of images that is named after the split, if there is one."""
    assert files.root is not None
    for parts in files.parts.values():
        is_packed = _PACKED.search(parts[-1]) and not folders.is_table(_PACKED.sub("", parts[-1]))
        place = parts if is_packed else parts[:-1] if is_named_as_image(parts[-1]) else ()
        if _splits_among(place) == {split}:
            return files.root.joinpath(*place)
    return None


def _check_not_for_training(sheet: Sheet, wanted: list[str], file_column: str | None) -> None:
    """Where no folder's name tells, a train.csv that lists the same names does."""
    assert sheet.path is not None
    for entry in names.entries(sheet.path.parent):
        if not folders.is_table(entry.name) or names.split_named(Path(entry).stem) != "train":
            continue
        listed: list[str] = []
        with contextlib.suppress(ValueError, OSError):
            training = read_sheet(entry, file_column)
            listed = training.column(headings.file_column(training, file_column)).tolist()
        if set(wanted) <= set(listed):
            raise ValueError(
                f"Every row of {sheet.name} names an image that {entry.name} lists too. Pass the "
                "folder or the archive of the test images as --images."
            )
