"""Data sets that tables describe, with a row for each image."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from keras_vit.config import note, some, warn
from keras_vit.data import names
from keras_vit.data.dataset import SPLITS, Dataset
from keras_vit.data.readers import layout_checks, legend, mask_folders
from keras_vit.data.readers.ledger import Ledger
from keras_vit.data.readers.legend import Legend
from keras_vit.data.readers.scanning import Scan, scan
from keras_vit.data.readers.tables import cells, columns, image_lookup
from keras_vit.data.readers.tables.cells import Labels
from keras_vit.data.readers.tables.columns import Table
from keras_vit.data.readers.tables.headings import Options, key, refuse
from keras_vit.data.readers.tables.sheets import Sheet
from keras_vit.data.splits import Split
from keras_vit.data.targets import TARGETS, Classes, Masks, Numbers, Tags, Targets
from keras_vit.images import is_named_as_image


class _Example(NamedTuple):
    """An image's row. `labels` are class names, regression targets, or a mask's file."""

    labels: tuple[Any, ...]
    split: str
    group: str | None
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

    def add(self, table: Table, split: str, may_leave: bool, may_skip: bool) -> None:
        """Finds the images of a table's rows, which are of `split` unless they name another."""
        missing, unclear, conflicts, repeats = {}, [], [], []
        files, name, path = self.files, table.name, table.path
        base = path.parent if path else files.root or Path.cwd()
        own_split = (names.split_named(path.stem) or names.split_named(base.name)) if path else None
        for row in table.rows.itertuples():
            labels = self.by_cell[row.labels] if isinstance(row.labels, str) else row.labels
            # Of several images with this name, one in the split's or the class's folder wins.
            hints = (row.split or own_split, *(str(x) for x in labels[:1] if x is not None))
            found = files.outside(row.file, base) if may_leave else []
            found = found or files.find(row.file, hints) or files.moved(row.file, self.classes)
            if len(found) > 1 and self.options.holds(Masks):
                found = [x for x in found if not mask_folders.is_mask(files.parts[x])] or found
            if not found:
                missing[row.Index] = row.file
                continue
            if len(found) > 1:
                unclear.append(f"row {row.Index}: {row.file!r} fits {some(found, 2)}")
                continue
            group = row.group and image_lookup.as_number(row.group)
            new = _Example(labels, row.split or split, group, name, row.Index)
            old = self.examples.setdefault(found[0], new)
            is_same_place = (old.split, old.group) == (new.split, new.group)
            if is_same_place and self.options.label_separator:
                merged = tuple(sorted({*old.labels, *labels}))
                self.examples[found[0]] = old._replace(labels=merged)
            elif not is_same_place or old.labels != labels:
                conflicts.append(f"{row.file!r}: {_stated(old, name)}, but {_stated(new, name)}")
            elif old is not new:
                repeats.append(row.Index)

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
    ledger: Ledger,
    options: Options,
    skip_corrupt: bool,
    may_leave: bool,
    named: Legend | None = None,
) -> Dataset:
    """Joins tables, each with its split, to the images under `root`. Each must decode.

    `may_leave` lets a row name a file outside `root`. `named` gives the classes of masks.
    """
    root = ledger.root
    files, first = image_lookup.Files(root), sheets[0][0]
    tables = [columns.read(sheet, options, lambda x: files.find(x, ())) for sheet, _ in sheets]
    by_cell, multi_label = dict[str, Labels](), False
    if not options.task:
        by_cell, multi_label = cells.parse(tables, options.label_separator)
    join = _Join(files, options, by_cell)
    for table, (_, split) in zip(tables, sheets, strict=True):
        join.add(table, split, may_leave, may_skip=skip_corrupt)
    examples = _filled(join.examples, tables) if options.task else join.examples
    masks = _masks(examples, files, sheets, may_leave) if options.holds(Masks) else {}
    used = {*join.examples, *masks.values()}
    if unused := [path for path in files.parts if path not in used and is_named_as_image(path)]:
        (warn if first.path else note)(  # A DataFrame is often a part of the data by design.
            f"{len(unused):,} images have no row in {first.path.name if first.path else 'it'} and "
            f"are left out, such as {unused[0]}."
        )
    class_names = tables[0].headings if options.task else _class_names(tables, examples)
    if not options.task and class_names:
        multi_label = multi_label or any(len(example.labels) > 1 for example in examples.values())
        examples = _labelled(examples, multi_label)
    if options.split_column is None and len(tables) == 1 and tables[0].rows.split.isna().all():
        _warn_of_split_folders(first.name, [files.parts.get(path, ()) for path in examples])
    _check_groups(first.name, examples)

    order = list(examples)
    if first.path:  # So that sorting a file's rows changes nothing, not even what is held out.
        order.sort(key=lambda path: files.parts.get(path) or (path,))
    place = root or Path(os.path.commonpath(order))
    if masks:
        paired = {
            x: mask_folders.Example(masks[x], examples[x].split, examples[x].group) for x in order
        }
        named = named or legend.beside(*([first.path.parent] if first.path else []), place)
        return mask_folders.load(first.path or place, paired, join.absent, named, skip_corrupt)
    scanned = scan(order, first.path or place)
    scanned.unreadable |= dict.fromkeys(scanned.others, "it is not an image in a known format")
    scanned.unreadable |= join.absent
    scanned.others = []
    scanned.report(place, skip_corrupt)
    if not scanned.images:
        raise ValueError(f"{first.name} has no labelled image that can be read.")
    multi_label = multi_label and bool(class_names)
    if not multi_label and not options.task:
        layout_checks.of_counts(len(class_names), len(order), f"The labels of {first.name}")
    task = "multi_label" if multi_label else options.task
    train, validation, test = (_split(x, examples, scanned, class_names, task) for x in SPLITS)
    return Dataset(first.name, class_names, train, validation, test, skipped=scanned.unreadable)


def _stated(example: _Example, table: str) -> str:
    where = "" if example.table == table else f" of {example.table}"
    labels = some([label for label in example.labels if label is not None]) or "no label"
    place = ", ".join(filter(None, (example.split, example.group)))
    return f"row {example.row}{where} says {labels} ({place})"


def _without_unlabelled_tests(examples: Examples) -> Examples:
    """Leaves out a test split whose labels are all withheld, as a competition's are."""
    tests = [example for example in examples.values() if example.split == "test"]
    if not tests or any(label is not None for example in tests for label in example.labels):
        return examples
    warn(f"The test rows of {tests[0].table} have no labels and are left out.")
    return {path: example for path, example in examples.items() if example.split != "test"}


def _filled(examples: Examples, tables: list[Table]) -> Examples:
    """Refuses a blank cell of numbers or masks, and tables that differ in those columns."""
    examples, wanted = _without_unlabelled_tests(examples), tables[0].headings
    for table in tables:
        if list(map(key, table.headings)) != list(map(key, wanted)):
            raise ValueError(
                f"{tables[0].name} has its labels in {some(wanted)}, but {table.name} in "
                f"{some(table.headings)}."
            )
        blank = [x for x in examples.values() if x.table == table.name and None in x.labels]
        rows = [f"row {x.row} has no {wanted[x.labels.index(None)]!r}" for x in blank]
        refuse(table.name, "blank cells", rows, ". Fill them in, or remove their rows")
    return examples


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
        found = [x for x in found if mask_folders.is_mask(files.parts[x])] or found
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


def _labelled(examples: Examples, multi_label: bool) -> Examples:
    """Refuses a row without a class, unless the data is multi-label."""
    examples = _without_unlabelled_tests(examples)
    if not multi_label and (blank := [x for x in examples.values() if not x.labels]):
        rows = [f"row {example.row}" for example in blank if example.table == blank[0].table]
        advice = '. Fill them in or remove them. If they mean "none", pass `label_separator="|"`'
        refuse(blank[0].table, "rows without a label", rows, advice)
    return examples


def _class_names(tables: list[Table], examples: Examples) -> list[str]:
    found = {label for example in examples.values() for label in example.labels}
    ordered = names.in_order(found.union(*(x.headings for x in tables if len(x.headings) > 1)))
    name = tables[0].name
    if twins := _twins(ordered):
        warn(
            f"{name} has labels that differ only in case or typography, and they are separate "
            f"classes: {some(twins)}."
        )
    if ordered[:3] == ["-1", "0", "1"] and len(ordered) > 3:
        warn(f"The label -1 of {name} is taken as a class. If it means none, remove those rows.")
    return ordered


def _warn_of_split_folders(name: str, paths: list[image_lookup.Parts]) -> None:
    folders = {folder for parts in paths for folder in parts[:-1]}
    splits = {names.split_named(folder): folder for folder in sorted(folders)}
    splits.pop(None, None)
    if len(splits) > 1:
        warn(
            f"{name} has no split column, so all its images are for training, though they lie in "
            f'{some(list(splits.values()))}. Add a column "split", or pass `split_column=""` '
            "(--split-column) if that is meant."
        )


def _twins(values: list[str]) -> list[tuple[str, str]]:
    """Returns the pairs that may be one value, typed or exported in two ways."""
    first_spellings: dict[str, str] = {}
    pairs = [(first_spellings.setdefault(names.loose(x).rstrip(".\0"), x), x) for x in values]
    return [(first, value) for first, value in pairs if first != value]


def _check_groups(name: str, examples: Examples) -> None:
    """Refuses a group, such as a patient, that would leak from one split into another."""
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
    name: str, examples: Examples, scanned: Scan, class_names: list[str], task: str | None
) -> Split | None:
    paths = [path for path in scanned.images if examples[path].split == name]
    if not paths:
        return None
    own = [examples[path] for path in paths]
    groups = None
    if own[0].group is not None:
        groups = np.unique([str(example.group) for example in own], return_inverse=True)[1]
    targets = _targets([example.labels for example in own], class_names, task)
    return Split(scanned.files(paths), targets, groups=groups)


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
