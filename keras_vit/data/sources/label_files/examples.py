"""Data sets that a CSV or TSV file describes, with a row for each image."""

import re
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np

from keras_vit.config import some, warn
from keras_vit.data import names
from keras_vit.data.sources import folders
from keras_vit.data.sources.label_files import cells, columns, joining
from keras_vit.data.sources.label_files.cells import Labels
from keras_vit.data.sources.label_files.columns import Layout, Table, refuse
from keras_vit.data.sources.scanning import Scan, scan
from keras_vit.data.splits import Dataset, FileSplit
from keras_vit.images import is_named_as_image


class _Example(NamedTuple):
    labels: Labels
    split: str
    table: Path
    row: int


def find(root: Path, layout: Layout, is_wanted: bool) -> list[Path]:
    """Returns the label files at the top of a folder. Unless wanted, class folders come first."""
    paths = [Path(e.path) for e in names.entries(root) if folders.is_table(e.name) and e.is_file()]
    paths = [path for path in paths if not _holds_no_truth(path)]
    has_classes = bool(paths) and not is_wanted and folders.has_classes(root)
    found, lacking = [], []
    for path in paths:
        try:
            with warnings.catch_warnings(action="ignore"):  # It is read again if it is used.
                columns.read(path, layout)
            found.append(path)
        except ValueError as error:
            if not has_classes and not isinstance(error, columns.ColumnError):
                raise
            lacking.append(error)
    if has_classes:
        if found:
            warn(
                f"The classes are the folders of {root}. To take them from {found[0].name}, pass "
                "that file's path."
            )
        return []
    if lacking and not found:
        if is_wanted:
            raise lacking[0]
        warn(f"{lacking[0]} The images are loaded without it.")
    splits = {names.split_named(path.stem) for path in found} - {None}
    if len(found) > 1 and len(splits) < len(found):
        raise ValueError(
            f"{root} has several label files: {some([path.name for path in found])}. Pass "
            "the path of the one to use."
        )
    return found


def _holds_no_truth(path: Path) -> bool:
    """Whether a table is empty, a competition's sample answer, or what `predict` wrote."""
    with path.open("rb") as file:
        start = file.read(40)
    return not start or b"image,label,probability" in start or "submission" in path.name.lower()


def load(
    paths: list[Path], root: Path, layout: Layout, skip_corrupt: bool, may_leave: bool
) -> Dataset:
    """Joins the rows of label files to the images under `root`, and checks that each decodes."""
    tables = [columns.read(path, layout) for path in paths]
    by_cell, multi_label = cells.parse(tables, layout.label_separator)
    files, examples = joining.Files(root), dict[str, _Example]()
    for table in tables:
        # A lone test.csv is all the data there is. Beside train.csv, it is the test split.
        split = names.split_named(table.path.stem) if len(tables) > 1 else None
        _join(table, split or "train", by_cell, files, examples, layout, may_leave)
    multi_label |= any(len(example.labels) > 1 for example in examples.values())
    if unused := [path for path in files.parts if path not in examples and is_named_as_image(path)]:
        warn(
            f"{len(unused):,} images have no row in {paths[0].name} and are left out, such as "
            f"{unused[0]}."
        )
    examples = _labelled(examples, multi_label)
    class_names = _class_names(tables, examples)

    # In the files' order, so that sorting the rows changes nothing, not even what is held out.
    order = sorted(examples, key=lambda path: files.parts.get(path) or (path,))
    scanned = scan(order, paths[0])
    scanned.unreadable |= dict.fromkeys(scanned.others, "it is not an image in a known format")
    scanned.others = []
    scanned.report(root, skip_corrupt)
    if not scanned.images:
        raise ValueError(f"{paths[0]} has no labelled image that can be read.")
    train, validation, test = (
        _split(name, examples, scanned, class_names, multi_label)
        for name in ("train", "validation", "test")
    )
    return Dataset(paths[0].name, class_names, train, validation, test, skipped=scanned.unreadable)


def _join(
    table: Table,
    split: str,
    by_cell: dict[str, Labels],
    files: joining.Files,
    examples: dict[str, _Example],
    layout: Layout,
    may_leave: bool,
) -> None:
    """Adds a table's rows to `examples`, by their images' paths."""
    missing, unclear, conflicts = [], [], []
    named = names.split_named(table.path.stem)
    for row in table.rows:
        labels = by_cell[row.labels] if isinstance(row.labels, str) else row.labels
        found = files.outside(row.file, table.path) if may_leave else []
        found = found or files.find(row.file, (row.split or named, *labels[:1]))
        if not found:
            missing.append(f"row {row.number}: {row.file!r}")
        elif len(found) > 1:
            unclear.append(f"row {row.number}: {row.file!r} fits {some(found, 2)}")
        else:
            new = _Example(labels, row.split or split, table.path, row.number)
            old = examples.setdefault(found[0], new)
            if old.split == new.split and layout.label_separator:
                examples[found[0]] = old._replace(labels=tuple(sorted({*old.labels, *labels})))
            elif old[:2] != new[:2]:
                conflicts.append(f"{row.file!r}: {_stated(old, table)}, but {_stated(new, table)}")
    advice = ". If they are elsewhere, pass their folder as `images=` (--images)"
    refuse(table.path, f"rows whose images are not in {files.root}", missing, advice)
    advice = ". Write more of each path, or pass the right folder as `images=` (--images)"
    refuse(table.path, "rows that fit several images", unclear, advice)
    advice = (
        '. If an image has a row for each label, pass `label_separator="|"` (--label-separator)'
    )
    refuse(table.path, "rows that conflict", conflicts, advice)


def _stated(example: _Example, table: Table) -> str:
    where = "" if example.table == table.path else f" of {example.table.name}"
    labels = some(example.labels) or "no label"
    return f"row {example.row}{where} says {labels} ({example.split})"


def _labelled(examples: dict[str, _Example], multi_label: bool) -> dict[str, _Example]:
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


def _class_names(tables: list[Table], examples: dict[str, _Example]) -> list[str]:
    found = {label for example in examples.values() for label in example.labels}
    ordered = sorted(found.union(*(table.classes for table in tables)))
    if all(re.fullmatch(r"-?\d{1,18}", name) for name in ordered):
        ordered.sort(key=int)  # So that class 10 is output 10, and not output 2.
    spellings: dict[str, str] = {}
    twins = [(a, b) for b in ordered if (a := spellings.setdefault(names.loose(b), b)) != b]
    if twins:
        warn(
            f"{tables[0].path} has labels that differ only in case or typography, and they "
            f"are separate classes: {some(twins)}."
        )
    return ordered


def _split(
    name: str,
    examples: dict[str, _Example],
    scanned: Scan,
    class_names: list[str],
    multi_label: bool,
) -> FileSplit | None:
    paths = [path for path in scanned.images if examples[path].split == name]
    index = {name: label for label, name in enumerate(class_names)}
    if multi_label:
        labels = np.zeros((len(paths), len(index)), "float32")
        for row, path in zip(labels, paths, strict=True):
            row[[index[label] for label in examples[path].labels]] = 1
    else:
        labels = np.array([index[examples[path].labels[0]] for path in paths])
    forms = [scanned.images[path] for path in paths]
    return FileSplit(paths, forms, labels, class_names) if paths else None
