"""Data sets that tables describe, with a row for each image."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from keras_vit.config import counted, note, some, warn
from keras_vit.data import names
from keras_vit.data.dataset import SPLITS, Dataset
from keras_vit.data.readers import split_lists
from keras_vit.data.readers.ledger import Ledger
from keras_vit.data.readers.masks import examples as mask_examples
from keras_vit.data.readers.masks import legend, places
from keras_vit.data.readers.masks.legend import Legend
from keras_vit.data.readers.scanning import Scan, scan
from keras_vit.data.readers.tables import cells, columns, image_lookup, side_tables, split_columns
from keras_vit.data.readers.tables.cells import Labels
from keras_vit.data.readers.tables.columns import Table
from keras_vit.data.readers.tables.headings import Options, key, refuse
from keras_vit.data.readers.tables.sheets import Sheet
from keras_vit.data.splits import Split
from keras_vit.data.targets import TARGETS, Classes, Masks, Numbers, Tags, Targets


class _Example(NamedTuple):
    """An image's row. `labels` are class names, regression targets, or a mask's file."""

    labels: tuple[Any, ...]
    split: str
    table: str
    row: int


Examples = dict[str, _Example]  # By their images' paths.


class _Join:
    """Matches the rows of one table after another to image files.

    Attributes:
        examples: One for each image, however many rows name it.
        absent: Why each row without an image is skipped, by the path that it names.
    """

    def __init__(
        self, files: image_lookup.Files, options: Options, by_cell: dict[str, Labels]
    ) -> None:
        self.files, self.options, self.by_cell = files, options, by_cell
        self.classes = {label for labels in by_cell.values() for label in labels}
        self.examples: Examples = {}
        self.absent: dict[str, str] = {}

    def add(
        self, table: Table, row_labels: list[Any], split: str, may_leave: bool, may_skip: bool
    ) -> pd.Series:
        """Returns the image of each row that has one. `split` is the table's own."""
        paths, missing, unclear, conflicts, repeats = {}, {}, [], [], []
        files, sheet, name, path = self.files, table.sheet, table.sheet.name, table.sheet.path
        base = path.parent if path else files.root or Path.cwd()
        own_split = (names.split_named(path.stem) or names.split_named(base.name)) if path else None
        splits = split_columns.read(sheet, table.splits, bool(self.options.split_column), split)
        rows = zip(sheet.column(table.file).items(), row_labels, splits, strict=True)
        for (number, file), cell, split in rows:
            labels = self.by_cell[cell] if isinstance(cell, str) else cell
            # Of several images with this name, one in the split's or the class's folder wins.
            hints = (split if table.splits else own_split, str(labels[0]) if labels else None)
            found = files.outside(file, base) if may_leave else []
            found = found or files.find(file, hints) or files.moved(file, self.classes)
            if len(found) > 1 and self.options.holds(Masks):
                found = [x for x in found if not places.is_mask(files.parts[x])] or found
            if not found:
                missing[number] = file
                continue
            if len(found) > 1:
                unclear.append(f"row {number}: {file!r} fits {some(found, 2)}")
                continue
            paths[number], new = found[0], _Example(labels, split, name, number)
            old = self.examples.setdefault(found[0], new)
            if old.split == split and self.options.label_separator:
                merged = tuple(sorted({*old.labels, *labels}))
                self.examples[found[0]] = old._replace(labels=merged)
            elif old.split != split or old.labels != labels:
                conflicts.append(f"{file!r}: {_stated(old, name)}, but {_stated(new, name)}")
            elif old is not new:
                repeats.append(number)

        if not may_skip or len(missing) == len(splits):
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
            ', and if for each box, `task="detection"` (--task)'
        )
        refuse(name, "rows that conflict", conflicts, advice)
        if repeats:  # In a DataFrame, they are meant to weigh more, and they shift the indices.
            (note if path else warn)(
                f"{counted(len(repeats), 'row', 'repeat')} an earlier one, such as row "
                f"{repeats[0]}, and each image is kept once. To give rare classes more weight, use "
                "`class_weights()` or `balance_classes=True`."
            )
        return pd.Series(paths, dtype=object)


def load(
    sheets: list[tuple[Sheet, str]],
    ledger: Ledger,
    options: Options,
    skip_corrupt: bool,
    may_leave: bool,
    named: Legend | None = None,
) -> Dataset:
    """Joins tables, each with its split, to the ledger's images. Each of those must decode.

    With `may_leave` the user has named the table: it is the only one that counts, and its rows may
    name files outside the ledger's folder. `named` gives the classes of masks.
    """
    files, first = image_lookup.Files(ledger), sheets[0][0]
    tables = []
    for sheet, _ in sheets:
        own = options if may_leave else options.present_in(sheet)
        tables.append(columns.read(sheet, own, lambda name: files.find(name, ())))
    row_labels = [columns.labels_of(table, options) for table in tables]
    by_cell, multi_label = dict[str, Labels](), False
    if not options.task:
        by_cell, multi_label = cells.parse(tables, options.label_separator)
    join = _Join(files, options, by_cell)
    used = [
        (table, join.add(table, labels, split, may_leave, may_skip=skip_corrupt))
        for table, labels, (_, split) in zip(tables, row_labels, sheets, strict=True)
    ]
    examples = join.examples
    if options.split_column is None and not tables[1:] and not tables[0].splits:
        examples = _split_by_paths(examples, has_classes=not options.task)
    if options.split_column is None and not may_leave:
        examples = _split_by_lists(examples, ledger)
    examples = _without_unlabelled_tests(examples, ledger) if tables[0].labels else examples
    order = list(examples)
    if first.path:  # So that sorting a file's rows changes nothing, not even what is held out.
        order.sort(key=lambda path: files.parts.get(path) or (path,))
    examples, place = {x: examples[x] for x in order}, ledger.place(order)
    if options.task:
        _check_filled(examples, tables)
    if options.holds(Masks):
        masks = _masks(examples, files, sheets, may_leave)
        paired = {x: mask_examples.Example([masks[x]], examples[x].split) for x in order}
        named = named or legend.beside(*([first.path.parent] if first.path else []), place)
        dataset = mask_examples.load(first.path or place, paired, join.absent, named, skip_corrupt)
        ledger.use("masks", masks.values())
        ledger.use("class table", named.files if named else ())
    else:
        multi_label = multi_label or any(len(example.labels) > 1 for example in examples.values())
        class_names = _class_names(tables, examples, options, multi_label)
        scanned = scan(order, first.path or place)
        scanned.unreadable |= dict.fromkeys(scanned.others, "it is not an image in a known format")
        scanned.unreadable |= join.absent
        scanned.report(place, skip_corrupt)
        if not scanned.images:
            raise ValueError(f"{first.name} has no labelled image that can be read.")
        task = options.task or ("multi_label" if multi_label else None)
        train, validation, test = (_split(x, examples, scanned, class_names, task) for x in SPLITS)
        dataset = Dataset(
            first.name, class_names, train, validation, test, None, scanned.unreadable
        )

    ledger.leave_out("unreadable images", dataset.skipped)
    ledger.use("images", order)
    ledger.use("labels", [sheet.path for sheet, _ in sheets if sheet.path])
    ledger.leave_out("images with no row", ledger.images)
    if may_leave:
        ledger.leave_out("other tables", side_tables.unexplained(ledger))
    return side_tables.reconcile(dataset, files, options, used)


def _split_by_paths(examples: Examples, has_classes: bool) -> Examples:
    classes = {path: example.labels if has_classes else () for path, example in examples.items()}
    for path, split in split_columns.of_paths(classes).items():
        examples[path] = examples[path]._replace(split=split)
    return examples


def _split_by_lists(examples: Examples, ledger: Ledger) -> Examples:
    held_out = {path: None if x.split == "train" else x.split for path, x in examples.items()}
    splits = split_lists.apply(ledger, held_out)
    for path, split in splits.items():
        if split != examples[path].split:
            examples[path] = examples[path]._replace(split=split)
    return {path: examples[path] for path in splits}


def _stated(example: _Example, table: str) -> str:
    where = "" if example.table == table else f" of {example.table}"
    labels = some([label for label in example.labels if label is not None]) or "no label"
    return f"row {example.row}{where} says {labels} ({example.split})"


def _without_unlabelled_tests(examples: Examples, ledger: Ledger) -> Examples:
    """Leaves out a test split whose labels are all withheld, as a competition's are."""
    tests = {path: example for path, example in examples.items() if example.split == "test"}
    if len(tests) == len(examples) or any(x is not None for y in tests.values() for x in y.labels):
        return examples
    ledger.leave_out("test images without labels", tests)
    return {path: example for path, example in examples.items() if path not in tests}


def _check_filled(examples: Examples, tables: list[Table]) -> None:
    """Refuses a blank cell of numbers or masks, and tables that differ in those columns."""
    wanted = tables[0].headings
    for table in tables:
        if list(map(key, table.headings)) != list(map(key, wanted)):
            raise ValueError(
                f"{tables[0].sheet.name} has its labels in {some(wanted)}, but {table.sheet.name} "
                f"in {some(table.headings)}."
            )
        blank = [x for x in examples.values() if None in x.labels and x.table == table.sheet.name]
        rows = [f"row {x.row} has no {wanted[x.labels.index(None)]!r}" for x in blank]
        refuse(table.sheet.name, "blank cells", rows, ". Fill them in, or remove their rows")


def _masks(
    examples: Examples, files: image_lookup.Files, sheets: list[tuple[Sheet, str]], may_leave: bool
) -> dict[str, str]:
    """Returns the file of each image's mask. A missing one keeps the name that it was given."""
    bases = {sheet.name: sheet.path.parent if sheet.path else files.root for sheet, _ in sheets}
    masks = {}
    for path, example in examples.items():
        cell, base = example.labels[0], bases[example.table] or Path.cwd()
        found = files.find(cell, (example.split,)) or files.moved(cell, ())
        found = [x for x in found if x != path]
        if split := names.split_among(files.parts.get(path, ())[:-1]):
            # A mask in another split's folder belongs to another image of the same name.
            found = [x for x in found if names.split_among(files.parts[x][:-1]) in (None, split)]
        found = [x for x in found if places.is_mask(files.parts[x])] or found
        if may_leave:
            found = files.outside(cell, base) or found
        if found[1:]:
            raise ValueError(
                f"The mask {cell!r} in row {example.row} of {example.table} fits {some(found, 2)}. "
                "Write more of its path."
            )
        beside = os.path.normpath(base / (cell if may_leave else os.path.basename(cell)))
        masks[path] = found[0] if found else beside
        if masks[path] == path:
            raise ValueError(f"Row {example.row} of {example.table} has its image as its mask.")
    return masks


def _class_names(
    tables: list[Table], examples: Examples, options: Options, multi_label: bool
) -> list[str]:
    """Returns the classes, or the numbers' names. Unless multi-label, each row needs a class."""
    if options.task:
        return tables[0].headings
    found = {label for example in examples.values() for label in example.labels}
    class_names = names.in_order(found.union(*(x.headings for x in tables if len(x.labels) > 1)))
    if options.label_separator != "":
        cells.check_classes(tables[0].sheet.name, class_names)
    if class_names and not multi_label:
        if blank := [x for x in examples.values() if not x.labels]:
            rows = [f"row {example.row}" for example in blank if example.table == blank[0].table]
            advice = (
                '. Fill them in or remove them. If they mean "none", pass `label_separator="|"`'
            )
            refuse(blank[0].table, "rows without a label", rows, advice)
        cells.warn_of_many_classes(tables[0].sheet.name, len(class_names), len(examples))
    return class_names


def _split(
    name: str, examples: Examples, scanned: Scan, class_names: list[str], task: str | None
) -> Split | None:
    paths = [path for path in scanned.images if examples[path].split == name]
    if not paths:
        return None
    targets = _targets([examples[path].labels for path in paths], class_names, task)
    return Split(scanned.files(paths), targets)


def _targets(rows: list[Any], class_names: list[str], task: str | None) -> Targets:
    """Returns the targets of images whose rows have these labels."""
    kind = TARGETS[task or "classification"]
    if issubclass(kind, Numbers):
        return kind(np.array(rows, "float64"), class_names)
    if not class_names:
        return Targets()
    index = {name: label for label, name in enumerate(class_names)}
    classes = [sorted(index[name] for name in row) for row in rows]
    labels = np.array([label for row in classes for label in row], int)
    if kind is Classes:
        return Classes(labels, class_names)
    row_starts, ones = np.cumsum([0, *map(len, classes)]), np.ones(len(labels), "float32")
    multi_hot = sparse.csr_array((ones, labels, row_starts), (len(rows), len(class_names)))
    return Tags(multi_hot, class_names)
