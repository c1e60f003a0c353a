"""Masks as Kaggle's tables have them: each cell is pairs of a first pixel and a count of pixels."""

import contextlib
import csv
import dataclasses
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from keras_vit.config import note
from keras_vit.data import names
from keras_vit.data.dataset import Dataset
from keras_vit.data.readers import split_lists
from keras_vit.data.readers.ledger import Ledger
from keras_vit.data.readers.masks import appearance, examples, legend, places
from keras_vit.data.readers.masks.legend import Legend
from keras_vit.data.readers.tables import columns, headings, sheets, side_tables, split_columns
from keras_vit.data.readers.tables.headings import Options, key
from keras_vit.data.readers.tables.image_lookup import Files
from keras_vit.data.readers.tables.sheets import Sheet
from keras_vit.images import label_maps

_RUNS = re.compile(r"\[?\d+(?:,? +\d+)+\]?")
_HEADING = re.compile("rle|encod|pixels|mask|segmentation|annotation")
_EMPTY = ("", "-1", "-", "nan", "na", "none", "[]")
_CLASS = ("classid", "categoryid", "class", "category", "label", "classname")
_FILE_AND_CLASS = ("imageidclassid", "imagelabel")  # Whose cells are such as "1.jpg_3".


@dataclasses.dataclass(frozen=True, eq=False)
class _Runs:
    """An image's objects, each a class with its cell."""

    name: str
    photo: str
    cells: list[tuple[int, str]] = dataclasses.field(repr=False)
    first: int  # The number of the first pixel.
    size: tuple[int, int] | None  # As the table states it.
    by_rows: bool = False

    def content(self) -> bytes:
        return repr((self.cells, self.first, self.by_rows)).encode()

    def draw(self) -> np.ndarray:
        """Smaller objects lie on larger ones, so that none is hidden."""
        height, width = label_maps.upright_size(self.photo)
        if self.size not in (None, (height, width)):
            raise ValueError(f"its table states another size than its image's {width}x{height}")
        classes = np.zeros(height * width, "uint8")
        objects = [(label, list(map(int, re.findall(r"\d+", cell)))) for label, cell in self.cells]
        for label, numbers in sorted(objects, key=lambda item: -sum(item[1][1::2])):
            if len(numbers) % 2:
                raise ValueError("its run lengths are not pairs of numbers")
            end = 0
            for start, length in zip(numbers[::2], numbers[1::2], strict=True):
                if start - self.first < end:
                    raise ValueError("its runs overlap, so they do not count from the first pixel")
                end = start - self.first + length
                classes[end - length : end] = label
            if end > len(classes):
                raise ValueError(f"its runs go past its image's {width}x{height} pixels")
        return classes.reshape(height, width) if self.by_rows else classes.reshape(width, height).T


@contextlib.contextmanager
def long_cells(are_wanted: bool) -> Iterator[None]:
    """Lets `csv` read cells of any length, as those of large masks are."""
    usual = csv.field_size_limit()
    csv.field_size_limit(2**31 - 1 if are_wanted else usual)
    try:
        yield
    finally:
        csv.field_size_limit(usual)


def tables_in(ledger: Ledger, options: Options) -> list[tuple[Sheet, str]]:
    """Returns a folder's tables of run lengths, each with its split."""
    found = []
    for path in side_tables.unexplained(ledger):
        with contextlib.suppress(ValueError):  # Another reader will account for it.
            sheet = sheets.from_file(path, options.lenient_score)
            if columns_in(sheet, options):
                found.append((sheet, names.split_in(path.stem) or "train"))
    return found if found[1:] else [(sheet, "train") for sheet, _ in found]


def columns_in(sheet: Sheet, options: Options) -> list[int]:
    """Returns the columns of run lengths. A box has four numbers too, so the heading counts."""
    given, found = [key(heading) for heading in options.label_columns], []
    for index, heading in enumerate(map(key, sheet.header)):
        if heading in given if given else _HEADING.search(heading):
            cells = [x for x in sheet.column(index) if x.lower() not in _EMPTY][:100]
            if cells and 2 * sum(bool(_RUNS.match(cell)) for cell in cells) > len(cells):
                found.append(index)
    return found


class _Rows:
    """The rows of one table after another, by their images' paths."""

    def __init__(self) -> None:
        self.objects = defaultdict[str, list[tuple[str, str]]](list)  # Each a class and a cell.
        self.splits: dict[str, str] = {}
        self.sizes: dict[str, tuple[int, int]] = {}
        self.faults: dict[str, str] = {}

    def add(
        self, sheet: Sheet, split: str, files: Files, options: Options, may_leave: bool
    ) -> side_tables.Located:
        """Returns the table with each row's image. `split` is the table's own."""
        runs = columns_in(sheet, options)
        file, image_names, kinds = _names_and_kinds(sheet, runs, options)
        table = columns.roles(sheet, file, runs, options)
        splits = split_columns.read(sheet, table.splits, bool(options.split_column), split)
        base = sheet.path.parent if sheet.path else files.root or Path.cwd()
        paths, unclear = {}, []
        for number, name, split in zip(sheet.frame.index, image_names, splits, strict=True):
            found = files.outside(name, base) if may_leave else []
            found = found or files.find(name, (split,)) or files.moved(name, ())
            found = [x for x in found if not places.is_mask(files.parts.get(x, (x,)))] or found
            if not found:
                self.faults[name] = f"it is missing (row {number} of {sheet.name})"
            elif found[1:] or self.splits.setdefault(found[0], split) != split:
                unclear.append(f"row {number}: {name!r}")
            else:
                paths[number] = found[0]
        for index, own in zip(runs, kinds, strict=True):
            for (number, cell), kind in zip(sheet.column(index).items(), own, strict=True):
                cell = "" if cell.lower() in _EMPTY else cell
                if number in paths:
                    self.objects[paths[number]].append((kind, cell))
                    if cell and not _RUNS.fullmatch(cell):
                        self.faults[paths[number]] = f"row {number} is not run lengths"
        if len(sides := headings.among(sheet, ("height", "width"))) == 2:
            sizes = sheet.frame[sides].apply(pd.to_numeric, errors="coerce").dropna()
            self.sizes |= {
                paths[k]: (int(h), int(w)) for k, h, w in sizes.itertuples() if k in paths
            }
        advice = ". Write more of each path, or pass the right folder as `images=` (--images)"
        headings.refuse(sheet.name, "rows that fit several images or splits", unclear, advice)
        return table, pd.Series(paths, dtype=object)


def load(
    tables: list[tuple[Sheet, str]],
    ledger: Ledger,
    options: Options,
    skip_corrupt: bool,
    may_leave: bool,
    named: Legend | None,
) -> Dataset:
    """Opens the images that have a row. One with only blank cells is all background."""
    files, rows = Files(ledger), _Rows()
    used = [rows.add(sheet, split, files, options, may_leave) for sheet, split in tables]
    objects, faults, splits = rows.objects, rows.faults, rows.splits
    if not may_leave and options.split_column is None and set(splits.values()) == {"train"}:
        splits = split_lists.of_paths_or_lists(ledger, splits)
    kinds = names.in_order({kind for own in objects.values() for kind, cell in own if kind or cell})
    classes, labels = legend.for_objects(kinds, named, tables[0][0].name)
    first = int(not any(re.match(r"\[?0\b", x) for own in objects.values() for _, x in own))
    masks = []
    for path, own in objects.items():
        cells = [(labels[kind], cell) for kind, cell in own if cell]
        if path in splits and path not in faults:
            masks.append(_Runs(f"the mask of {path}", path, cells, first, rows.sizes.get(path)))
    by_rows = _run_along_rows([mask for mask in masks if mask.cells])
    note(f"The masks are run lengths {'along rows' if by_rows else 'down columns'}, from {first}.")
    found_examples = {
        x.photo: examples.Example([dataclasses.replace(x, by_rows=by_rows)], splits[x.photo])
        for x in masks
    }
    root = ledger.root or Path.cwd()
    dataset = examples.load(root, found_examples, faults, classes, skip_corrupt)
    ledger.leave_out("unfit images", dataset.skipped)
    ledger.use("images", found_examples)
    ledger.use("run lengths", [sheet.path for sheet, _ in tables if sheet.path])
    ledger.leave_out("images with no row", ledger.images)
    ledger.leave_out("other tables", side_tables.unexplained(ledger))
    return side_tables.reconcile(dataset, files, options, used)


def _names_and_kinds(
    sheet: Sheet, runs: list[int], options: Options
) -> tuple[int, list[str], list[list[str]]]:
    """Returns the column of files, each row's file, and the class of each cell of run lengths."""
    if not runs:
        raise ValueError(f"{sheet.name} has no run lengths, though another table has.")
    if both := [] if options.file_column else headings.among(sheet, _FILE_AND_CLASS):
        parts = [cell.rpartition("_") for cell in sheet.column(both[0])]
        return both[0], [part[0] for part in parts], [[part[2] for part in parts]] * len(runs)
    file, count = headings.file_column(sheet, options.file_column), len(sheet.frame)
    files = sheet.column(file).tolist()
    if runs[1:]:  # As in "rle_liver" and "rle_tumour".
        words = ([x for x in names.words(y) if not _HEADING.match(x)] for y in sheet.headings(runs))
        return file, files, [[" ".join(own)] * count for own in words]
    wanted = [*map(key, options.label_columns), *_CLASS]
    if found := [index for index in headings.among(sheet, wanted) if index not in runs]:
        return file, files, [[cell.removesuffix(".0") for cell in sheet.column(found[0])]]
    for index in sheet.frame:
        is_rival = index not in (file, *runs) and headings.may_be_labels(sheet, index)
        if is_rival and sheet.column(index).groupby(sheet.column(file)).nunique().max() > 1:
            raise ValueError(
                f"In {sheet.name}, {sheet.header[index]!r} may be the class of each mask. If so, "
                f"pass `label_column={sheet.headings([*runs, index])}`. If not, drop that column."
            )
    return file, files, [[""] * count]


def _run_along_rows(masks: list[_Runs]) -> bool:
    """Most tables count down the columns. Read the wrong way, a mask is streaks, or transposed."""
    readings = []
    for mask in appearance.sample(masks):
        with contextlib.suppress(Exception):  # The check of every mask will name the fault.
            by_rows = dataclasses.replace(mask, by_rows=True)
            readings.append((mask.photo, mask.draw(), by_rows.draw()))
    down = sum(appearance.edges(mask) for _, mask, _ in readings)
    along = sum(appearance.edges(mask) for _, _, mask in readings)
    if max(down, along) > 1.2 * min(down, along):
        return along < down
    return appearance.second_fits_better(readings)
