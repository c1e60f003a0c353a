"""Data sets that tables describe, with a row for each image."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import sparse

from keras_vit.config import note, some, warn
from keras_vit.data import names
from keras_vit.data.dataset import SPLITS, Dataset
from keras_vit.data.sources import doubts
from keras_vit.data.sources.label_files import cells, columns, joining
from keras_vit.data.sources.label_files.cells import Labels
from keras_vit.data.sources.label_files.columns import Table
from keras_vit.data.sources.label_files.headings import Layout, refuse
from keras_vit.data.sources.label_files.sheets import Sheet
from keras_vit.data.sources.scanning import Scan, scan
from keras_vit.data.splits import FileSplit
from keras_vit.images import is_named_as_image


class _Example(NamedTuple):
    labels: Labels
    split: str
    group: str | None
    table: str
    row: int


Examples = dict[str, _Example]  # By their images' paths.


class _Join:
    """Gathers the examples of one table after another."""

    def __init__(self, files: joining.Files, layout: Layout, by_cell: dict[str, Labels]) -> None:
        self.files, self.layout, self.by_cell = files, layout, by_cell
        self.classes = {label for labels in by_cell.values() for label in labels}
        self.examples: Examples = {}
        self.absent: dict[str, str] = {}

    def add(self, table: Table, split: str, may_leave: bool, may_skip: bool) -> None:
        """Finds the images of a table's rows, which are of `split` unless they name another."""
        missing, unclear, conflicts, repeats = {}, [], [], []
        files, name, path = self.files, table.sheet.name, table.sheet.path
        base = path.parent if path else files.root or Path.cwd()
        own_split = (names.split_named(path.stem) or names.split_named(base.name)) if path else None
        for row in table.rows:
            labels = self.by_cell[row.labels] if isinstance(row.labels, str) else row.labels
            found = files.outside(row.file, base) if may_leave else []
            found = found or files.find(row.file, (row.split or own_split, *labels[:1]))
            found = found or files.moved(row.file, self.classes)
            if not found:
                missing[row.number] = row.file
            elif len(found) > 1:
                unclear.append(f"row {row.number}: {row.file!r} fits {some(found, 2)}")
            else:
                group = row.group and joining.as_number(row.group)
                new = _Example(labels, row.split or split, group, name, row.number)
                old = self.examples.setdefault(found[0], new)
                if old[1:3] == new[1:3] and self.layout.label_separator:
                    merged = tuple(sorted({*old.labels, *labels}))
                    self.examples[found[0]] = old._replace(labels=merged)
                elif old[:3] != new[:3]:
                    conflicts.append(
                        f"{row.file!r}: {_stated(old, name)}, but {_stated(new, name)}"
                    )
                elif old is not new:
                    repeats.append(row.number)

        if not may_skip or len(missing) == len(table.rows):
            advice = (
                ". If they are elsewhere, pass their folder as `images=` (--images). To go on "
                "without them, pass `skip_corrupt=True` (--skip-corrupt)"
            )
            lines = [f"row {number}: {file!r}" for number, file in missing.items()]
            refuse(name, f"rows whose images are not in {files.root or base}", lines, advice)
        for number, file in missing.items():
            self.absent[os.path.join(files.root or base, file)] = f"it is missing (row {number})"
        advice = ". Write more of each path, or pass the right folder as `images=` (--images)"
        refuse(name, "rows that fit several images", unclear, advice)
        advice = (
            '. If an image has a row for each label, pass `label_separator="|"` (--label-separator)'
        )
        refuse(name, "rows that conflict", conflicts, advice)
        if repeats:  # In a DataFrame, they are meant to weigh more, and they shift the indices.
            (note if path else warn)(
                f"{len(repeats):,} rows repeat an earlier one, such as row {repeats[0]}, and each "
                "image is kept once. To give rare classes more weight, use `class_weights()` or "
                "`balance_classes=True`."
            )


def load(
    sheets: list[tuple[Sheet, str]],
    root: Path | None,
    layout: Layout,
    skip_corrupt: bool,
    may_leave: bool,
) -> Dataset:
    """Joins tables, each with its split, to the images under `root`. Each must decode."""
    files, first = joining.Files(root), sheets[0][0]
    tables = [columns.read(sheet, layout, lambda x: files.find(x, ())) for sheet, _ in sheets]
    by_cell, multi_label = cells.parse(tables, layout.label_separator)
    join = _Join(files, layout, by_cell)
    for table, (_, split) in zip(tables, sheets, strict=True):
        join.add(table, split, may_leave, may_skip=skip_corrupt)
    examples = join.examples
    if unused := [path for path in files.parts if path not in examples and is_named_as_image(path)]:
        (warn if first.path else note)(  # A DataFrame is often a part of the data by design.
            f"{len(unused):,} images have no row in {first.path.name if first.path else 'it'} and "
            f"are left out, such as {unused[0]}."
        )
    class_names = _class_names(tables, examples)
    multi_label = bool(class_names) and (
        multi_label or any(len(example.labels) > 1 for example in examples.values())
    )
    if class_names:
        examples = _labelled(examples, multi_label)
    if layout.split_column is None and len(tables) == 1 and not tables[0].rows[0].split:
        _warn_of_split_folders(first.name, [files.parts.get(path, ()) for path in examples])
    _check_groups(first.name, examples)

    order = list(examples)
    if first.path:  # So that sorting a file's rows changes nothing, not even what is held out.
        order.sort(key=lambda path: files.parts.get(path) or (path,))
    place = root or Path(os.path.commonpath(order))
    scanned = scan(order, first.path or place)
    scanned.unreadable |= dict.fromkeys(scanned.others, "it is not an image in a known format")
    scanned.unreadable |= join.absent
    scanned.others = []
    scanned.report(place, skip_corrupt)
    if not scanned.images:
        raise ValueError(f"{first.name} has no labelled image that can be read.")
    if not multi_label:
        doubts.of_counts(len(class_names), len(order), f"The labels of {first.name}")
    splits = (_split(name, examples, scanned, class_names, multi_label) for name in SPLITS)
    train, validation, test = splits
    return Dataset(first.name, class_names, train, validation, test, skipped=scanned.unreadable)


def _stated(example: _Example, table: str) -> str:
    where = "" if example.table == table else f" of {example.table}"
    labels, place = some(example.labels) or "no label", filter(None, example[1:3])
    return f"row {example.row}{where} says {labels} ({', '.join(map(str, place))})"


def _labelled(examples: Examples, multi_label: bool) -> Examples:
    """Leaves out a test split whose labels are secret. Elsewhere a blank must mean "none"."""
    tests = [example for example in examples.values() if example.split == "test"]
    if tests and not any(example.labels for example in tests):
        warn(f"The test rows of {tests[0].table} have no labels and are left out.")
        examples = {path: example for path, example in examples.items() if example.split != "test"}
    if not multi_label and (blank := [x for x in examples.values() if not x.labels]):
        rows = [f"row {example.row}" for example in blank if example.table == blank[0].table]
        advice = '. Fill them in or remove them. If they mean "none", pass `label_separator="|"`'
        refuse(blank[0].table, "rows without a label", rows, advice)
    return examples


def _class_names(tables: list[Table], examples: Examples) -> list[str]:
    found = {label for example in examples.values() for label in example.labels}
    ordered = names.in_order(found.union(*(x.headings for x in tables if len(x.headings) > 1)))
    spellings: dict[str, str] = {}
    twins = [(a, b) for b in ordered if (a := spellings.setdefault(names.loose(b), b)) != b]
    name = tables[0].sheet.name
    if twins:
        warn(
            f"{name} has labels that differ only in case or typography, and they are separate "
            f"classes: {some(twins)}."
        )
    if ordered[:3] == ["-1", "0", "1"] and len(ordered) > 3:
        warn(f"The label -1 of {name} is taken as a class. If it means none, remove those rows.")
    return ordered


def _warn_of_split_folders(name: str, paths: list[joining.Parts]) -> None:
    folders = {folder for parts in paths for folder in parts[:-1]}
    splits = {names.split_named(folder): folder for folder in sorted(folders)}
    splits.pop(None, None)
    if len(splits) > 1:
        warn(
            f"{name} has no split column, so all its images are for training, though they lie in "
            f'{some(list(splits.values()))}. Add a column "split", or pass `split_column=""` '
            "(--split-column) if that is meant."
        )


def _check_groups(name: str, examples: Examples) -> None:
    firsts: dict[str, _Example] = {}
    crossing = {}
    for example in examples.values():
        if example.group and firsts.setdefault(example.group, example).split != example.split:
            first = firsts[example.group]
            crossing[example.group] = f"{_stated(first, name)}, but {_stated(example, name)}"
    advice = (
        '. Mend the table, or pass `split_column=""` (--split-column) to have the validation split '
        "drawn by group"
    )
    refuse(name, "groups that are in two splits", list(crossing.values()), advice)


def _split(
    name: str, examples: Examples, scanned: Scan, class_names: list[str], multi_label: bool
) -> FileSplit | None:
    paths = [path for path in scanned.images if examples[path].split == name]
    if not paths:
        return None
    own = [examples[path] for path in paths]
    index = {name: label for label, name in enumerate(class_names)}
    classes = [sorted(index[label] for label in example.labels) for example in own]
    labels = np.array([label for row in classes for label in row], int) if class_names else None
    if labels is not None and multi_label:
        starts = np.cumsum([0, *map(len, classes)])
        ones = np.ones(len(labels), "float32")
        labels = sparse.csr_array((ones, labels, starts), (len(paths), len(index)))
    groups = None
    if own[0].group is not None:
        groups = np.unique([str(example.group) for example in own], return_inverse=True)[1]
    return FileSplit(paths, [scanned.images[path] for path in paths], labels, class_names, groups)
