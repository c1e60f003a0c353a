"""Decides which tables in a folder hold its labels, if any do."""

import contextlib
import os
import re
import warnings
from pathlib import Path

from keras_vit.config import noting, some, warn
from keras_vit.data import names
from keras_vit.data.dataset import Dataset
from keras_vit.data.readers import folders
from keras_vit.data.readers.ledger import Ledger
from keras_vit.data.readers.tables import columns, headings, sheets
from keras_vit.data.readers.tables.headings import Options
from keras_vit.images import is_named_as_image

_MOST_TABLES = 20  # That are searched for the images' names.


def tables(ledger: Ledger, options: Options, is_wanted: bool) -> dict[Path, str]:
    """Returns the label files with their splits. Unless they are wanted, class folders come first.

    They lie at the top of the folder, or else one lies in each split's folder.
    """
    root = ledger.root or Path()
    is_wanted = is_wanted or options.task is not None
    if not is_wanted and folders.has_classes(root):
        return {}
    faults: list[ValueError] = []
    at_top = _usable(root, options, faults)
    # A lone test.csv is all the data there is. Beside train.csv, it is the test split.
    found = {path: names.split_named(path.stem) if at_top[1:] else "train" for path in at_top}
    for split, folder in folders.split_folders(root).items() if not found else ():
        found |= dict.fromkeys(_usable(folder, options, faults) if folder != root else (), split)
    if len(set(found.values()) - {None}) < len(found):
        raise ValueError(
            f"{root} has several label files: {some([os.path.relpath(p, root) for p in found])}. "
            "Pass the path of the one to use."
        )
    if faults and not found:
        if is_wanted:
            raise faults[0]
        warn(f"{faults[0]} The images are loaded without it.")
    return {path: split for path, split in found.items() if split}


def reconciled(dataset: Dataset, ledger: Ledger) -> Dataset:
    """Accounts for the tables of a data set whose labels came from its folders or its masks."""
    _warn_of_tables(ledger.root or Path())
    return dataset


def _usable(folder: Path, options: Options, faults: list[ValueError]) -> list[Path]:
    """Returns a folder's tables that have files and labels. `faults` gets what the others lack."""
    paths = [
        Path(e.path) for e in names.entries(folder) if folders.is_table(e.name) and e.is_file()
    ]
    found = []
    for path in sorted(filter(_may_hold_labels, paths), key=os.path.getsize, reverse=True):
        try:
            with warnings.catch_warnings(action="ignore"), noting():  # It is read again if used.
                table = columns.read(
                    sheets.from_file(path, options.score), options, lambda _: False
                )
            if table.headings or options.label_columns == [""]:
                found.append(path)
        except headings.ColumnError as error:
            faults.append(error)
    return sorted(found)


def _may_hold_labels(path: Path) -> bool:
    """Whether a table is not empty, a competition's sample submission, or what `predict` wrote."""
    with path.open("rb") as file:
        start = file.read(40)
    is_predictions = b"image,label,probability" in start or "submission" in path.name.lower()
    return bool(start) and not is_predictions


def _warn_of_tables(root: Path) -> None:
    """Names the table, at any depth, that lists the most of the folder's images."""
    files = list(names.files(root))
    paths = [Path(path) for path in files if folders.is_table(path) and os.path.isfile(path)]
    paths = sorted(filter(_may_hold_labels, paths), key=lambda path: len(path.parts))
    stems = {_stem(os.path.basename(path)) for path in files if paths and is_named_as_image(path)}
    counts = {}
    for path in paths[:_MOST_TABLES]:
        with contextlib.suppress(ValueError):
            words = re.finditer(r'[^,;|"/\\\t\r\n]+', sheets.text_of(path))
            counts[path] = sum(_stem(word[0].strip()) in stems for word in words)
    if any(counts.values()):
        listing = [path for path, count in counts.items() if count]
        best = max(listing, key=lambda path: ("train" in path.name.lower(), counts[path]))
        name = best.relative_to(root)
        warn(
            f"The classes come from the folders of {root}, but a table lists its images too. To "
            f"take them from {name}, pass that file's path, with {headings.option('label')} if "
            "its heading is not a usual one"
            + ("." if best.parent == root else ", and this folder as `images=` (--images).")
        )


def _stem(name: str) -> str:
    return names.loose(name.rpartition(".")[0] if is_named_as_image(name) else name)
