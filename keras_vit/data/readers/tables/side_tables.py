"""Accounts for the tables that did not give the labels: they may state splits or groups."""

import dataclasses
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from keras_vit.config import counted, note, some
from keras_vit.data import names
from keras_vit.data.dataset import Dataset
from keras_vit.data.readers import folders
from keras_vit.data.readers.ledger import Ledger
from keras_vit.data.readers.tables import (
    columns,
    contradictions,
    group_columns,
    headings,
    listings,
    split_columns,
)
from keras_vit.data.readers.tables.columns import Table
from keras_vit.data.readers.tables.contradictions import WAYS_OUT, Known
from keras_vit.data.readers.tables.headings import Options, key
from keras_vit.data.readers.tables.image_lookup import Files
from keras_vit.data.readers.tables.sheets import Sheet

_NOT_TEXT = (".xlsx", ".xls", ".ods", ".parquet", ".feather")
_TELLING_NAME = re.compile(r"label|truth|annot|class|split|train|test|valid", re.IGNORECASE)

Located = tuple[Table, pd.Series]  # With the path of each row's image.


def unexplained(ledger: Ledger) -> list[Path]:
    """Returns the tables that have no entry, once those that cannot hold labels have theirs."""
    paths = ledger.unexplained(filter(os.path.isfile, filter(folders.is_table, ledger.files)))
    by_stem = {path.rpartition(".")[0]: path for path in paths}
    stems = (image.rpartition(".")[0] for image in (ledger.images if paths else ()))
    of_one_image = {by_stem[stem]: None for stem in stems if stem in by_stem}
    if len(of_one_image) > 10:  # A few are read, since labels.png may be a plot of labels.csv.
        ledger.leave_out("tables of one image", of_one_image)
    for path in map(Path, ledger.unexplained(paths)):
        is_ours = re.search(
            "image,(label,probability|label,score|anomaly_score)", listings.start_of(path)[:40]
        )
        if is_ours or "submission" in path.name.lower():
            ledger.leave_out("predictions", [path])
    return list(map(Path, ledger.unexplained(paths)))


def check_unreadable(dataset: Dataset, ledger: Ledger, options: Options) -> None:
    """Refuses a workbook or such that may hold the labels, by its name or for want of any."""
    paths = ledger.unexplained(path for path in ledger.files if path.lower().endswith(_NOT_TEXT))
    if options.layout is None:
        ledger.refuse(
            [x for x in paths if not dataset.task or _TELLING_NAME.search(os.path.basename(x))],
            "tables that may hold labels or splits, in a format that is not read",
            'Save them as CSV, or pass a DataFrame. To go by the folders, pass `layout="folders"` '
            "(--data-layout).",
        )
    ledger.leave_out("tables in other formats", paths)


def reconcile(dataset: Dataset, files: Files, options: Options, used: list[Located]) -> Dataset:
    """Applies the splits and the groups of all tables. `used` are those that gave the labels."""
    tables, ledger = list(used), files.ledger
    stated: dict[str, tuple[str, str]] = {}  # Each image's split, and the table that says so.
    for table, paths, splits in _read(dataset, files, options, used):
        for image, split in zip(paths, splits, strict=True):
            if split and stated.setdefault(image, (split, table.sheet.name))[0] != split:
                raise _conflict(image, stated[image], (split, table.sheet.name))
        if not paths.empty and (table.groups or table.splits or splits.any()):
            tables.append((dataclasses.replace(table, labels=[]), paths))
    _check_named(dataset.name, [table for table, _ in tables], options)
    dataset = _divided(dataset, stated)
    groups = group_columns.assign(dataset, _group_cells(tables), bool(options.group_column))
    for table, _ in tables:
        note(table.summary(ledger.name(table.sheet.name), groups))
    if groups and not options.group_column:
        note('Each group stays in one split, unless you pass `group_column=""` (--group-column).')
    ledger.use("splits or groups", [table.sheet.path for table, _ in tables if table.sheet.path])
    ledger.leave_out("tables that change nothing", unexplained(ledger))
    return dataset


def _group_cells(tables: list[Located]) -> pd.DataFrame:
    """A heading that names groups in one table does so in all. A small one may not show it."""
    keys = sorted({key(name) for table, _ in tables for name in table.sheet.headings(table.groups)})
    cells = []
    for table, paths in tables:
        if found := headings.among(table.sheet, keys):
            cells.append(group_columns.read(table.sheet, found, paths))
    return pd.concat(cells) if cells else pd.DataFrame()


def _check_named(source: str, tables: list[Table], options: Options) -> None:
    for heading, columns_found in (
        (options.split_column, [table.splits for table in tables]),
        (options.group_column, [table.groups for table in tables]),
    ):
        if heading and not any(columns_found):
            raise ValueError(f"{source} has no table of its images with a column {heading!r}.")


def _read(
    dataset: Dataset, files: Files, options: Options, used: list[Located]
) -> Iterator[tuple[Table, pd.Series, pd.Series]]:
    """Yields each table that lists images, with each row's image and its split or ""."""
    left = sorted(unexplained(files.ledger), key=lambda path: not _is_for_training(path))
    if not left:
        return
    known, training = contradictions.labels_in(dataset), set[str]()
    for labels, paths in used:
        if _is_for_training(labels.sheet.path):
            training.update(paths)
    for path in left:
        if not (table := _side_table(path, dataset, files, options)):
            continue
        # Unless a table for training stands beside it, blood_test.csv is no split.
        own = names.split_in(path.stem) if training else names.split_named(path.stem)
        if own is None or own == "train" or options.split_column is not None:
            own = ""
        splits = pd.Series(
            split_columns.read(table.sheet, table.splits, bool(options.split_column), own),
            table.sheet.frame.index,
        )
        paths = _locate(table, splits, files, known, training if own == "test" else None)
        paths = paths[~paths.isin(dataset.skipped)]
        if _is_for_training(path):
            training.update(paths)
        # Beside a table of labels, a column without a usual heading is no rival.
        may_contradict = options.layout is None and (table.labels or not used)
        if may_contradict and dataset.task == "segmentation":
            contradictions.check_masks(table, paths, known, files)
        elif may_contradict and dataset.task in (None, "classification"):
            contradictions.check_classes(table, paths, known, dataset.class_names)
        paths = paths[[image in known for image in paths]]  # A competition's test images are not.
        if own and not table.splits and not paths.empty:
            note(f"{files.ledger.name(str(path))} lists the {own} split.")
        yield table, paths, splits[paths.index]


def _side_table(path: Path, dataset: Dataset, files: Files, options: Options) -> Table | None:
    """Gives a table's columns their roles. If it has none of images, it is left out."""
    try:
        sheet = listings.read(path, files)
    except ValueError as error:
        if options.layout is None:
            raise ValueError(f"{str(error).removesuffix('.')}{WAYS_OUT}.") from None
        sheet = None
    if sheet is None:
        files.ledger.leave_out("tables that cannot be read", [path])
        return None
    classes = 0 if names.split_named(path.stem) else dataset.num_classes
    if (file := listings.file_column(sheet, files, classes)) is None:
        if options.split_column is None and list(dataset.splits) == ["train"]:
            _refuse_splits_of_groups(sheet)
        files.ledger.leave_out("tables that list no images", [path])
        return None
    sheet = columns.without_totals(sheet, file, lambda name: files.find(name, ()))
    labels = headings.among(sheet, Options(task=dataset.task).usual_headings)[:1]
    return columns.roles(sheet, file, labels, options.present_in(sheet))


def _refuse_splits_of_groups(sheet: Sheet) -> None:
    every = list(sheet.frame)
    if (groups := group_columns.find(sheet, every)) and split_columns.find(sheet, every):
        raise ValueError(
            f"{sheet.name} has a split for each {sheet.header[groups[0]]!r}, but names no images. "
            'Join it to them in a DataFrame, or pass `split_column=""` (--split-column).'
        )


def _is_for_training(path: Path | None) -> bool:
    return path is not None and names.split_in(path.stem) == "train"


def _locate(
    table: Table, splits: pd.Series, files: Files, known: Known, training: set[str] | None
) -> pd.Series:
    """Returns the image of each row that has one. `training` is given for a test.csv."""
    sheet, paths, unclear = table.sheet, {}, []
    folder = sheet.path.parent.name if sheet.path else None
    labels = sheet.column((table.labels or [table.file])[0])
    for (number, name), *hints in zip(
        sheet.column(table.file).items(), splits, labels, strict=True
    ):
        found = files.find(name, (folder, *hints)) or files.moved(name, ())
        found = [path for path in found if path in known] or found[:1]
        if found and training is not None and not files.is_spelled_out(name, found[0]):
            # A competition may number its test images afresh, and they may still be packed.
            found = [x for x in found if x not in training]
            found = [x for x in found if "train" not in map(names.split_named, files.parts[x])]
        if found[1:]:
            unclear.append(f"row {number}: {name!r} fits {some(found, 2)}")
        elif found:
            paths[number] = found[0]
    if splits.any() or table.groups:
        advice = (
            '. Write more of each path. To do without its splits and groups, pass `split_column=""`'
            ' and `group_column=""`'
        )
        headings.refuse(sheet.name, "rows that fit several images", unclear, advice)
        if lost := [number for number in sheet.frame.index if number not in paths]:
            note(
                f"{sheet.name} names no image in {counted(len(lost), 'row')}, as in row {lost[0]}."
            )
    return pd.Series(paths, dtype=object)


def _divided(dataset: Dataset, stated: dict[str, tuple[str, str]]) -> Dataset:
    """Moves training images into the splits that tables state, where it has none such yet."""
    splits: dict[str, Any] = {}
    for name, split in dataset.splits.items() if stated else ():
        wanted = [stated.get(path, (name,))[0] for path in split.paths or ()]
        for path, other in zip(split.paths or (), wanted, strict=True):
            if other != name and (name != "train" or getattr(dataset, other)):
                raise _conflict(path, (name, dataset.name), stated[path])
        if len(set(wanted)) > 1:  # A lone test.csv is all the data there is.
            splits[name] = None
            for other in set(wanted):
                splits[other] = split.subset(np.array(wanted) == other)
    return dataclasses.replace(dataset, **splits)


def _conflict(image: str, *claims: tuple[str, str]) -> ValueError:
    first, second = (f"the {split} split of {source}" for split, source in claims)
    return ValueError(
        f'{image} is in {first}, but in {second}. Pass `split_column=""` (--split-column) to '
        "ignore the splits in tables, or pass the path of the table to go by."
    )
