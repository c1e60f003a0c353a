"""Refuses a table whose labels are not those that a data set has from elsewhere."""

import pandas as pd

from keras_vit.data.dataset import Dataset
from keras_vit.data.readers.tables import columns, headings, indicator_columns
from keras_vit.data.readers.tables.columns import Table
from keras_vit.data.readers.tables.headings import key
from keras_vit.data.readers.tables.image_lookup import Files, as_number
from keras_vit.data.targets.mask_stores import MaskFiles

WAYS_OUT = (
    '. Pass `layout="folders"` (--data-layout) to go by the folders. To go by a table, pass its '
    f'path or `layout="table"`, with {headings.option("label")} if its heading is not a usual one'
)

Known = dict[str, str | None]  # Each image's class or mask, if it has just one.


def labels_in(dataset: Dataset) -> Known:
    """Returns what a data set says of its images."""
    known: Known = {}
    for split in dataset.splits.values():
        paths, store = split.paths or [], split.targets.store
        known |= dict.fromkeys(paths)
        if isinstance(store, MaskFiles):
            known |= zip(paths, (str(mask.source) for mask in store.files), strict=True)
        elif split.task == "classification":
            class_names = pd.Series(split.class_names, dtype=object)
            known |= zip(paths, class_names[split.labels], strict=True)
    return known


def check_masks(table: Table, paths: pd.Series, known: Known, files: Files) -> None:
    """Refuses rows that give an image another mask. `paths` has each row's image."""
    lines = []
    for index in table.labels:
        for number, cell in table.sheet.column(index)[paths.index].items():
            mask = known.get(paths[number])
            if mask and (found := files.find(cell, ())) and mask not in found:
                lines.append(f"row {number}: {cell!r}, but the mask of {paths[number]} is {mask}")
    headings.refuse(table.sheet.name, "masks that contradict the folders", lines, WAYS_OUT)


def check_classes(table: Table, paths: pd.Series, known: Known, class_names: list[str]) -> None:
    """Refuses a table that has a column which may be the labels, and none that agrees."""
    sheet = table.sheet
    rivals = table.labels or [i for i in table.others if headings.may_be_labels(sheet, i)]
    if not rivals:
        return
    if len(class_names) < 2 and not table.labels:
        raise columns.no_labels(sheet)
    readings = [sheet.column(index) for index in rivals]
    if not table.labels and len(flags := indicator_columns.of_classes(sheet, rivals)) > 1:
        rows = map("|".join, indicator_columns.read(sheet, flags))
        readings.append(pd.Series(rows, sheet.frame.index, object))
    conflicts = [_conflicts(cells[paths.index], paths, known, class_names) for cells in readings]
    if all(conflicts):
        problem = f"labels in {sheet.header[rivals[0]]!r} that contradict the images' classes"
        headings.refuse(sheet.name, problem, conflicts[0], WAYS_OUT)


def _conflicts(cells: pd.Series, paths: pd.Series, known: Known, classes: list[str]) -> list[str]:
    """Lists the rows that disagree. A table may call the classes by other names, or number them."""
    keys = {cell: key(as_number(cell)) for cell in {*cells, *classes}}
    meanings = {keys[name]: name for name in classes}  # The class that each cell stands for.
    spellings: dict[str, str] = {}  # And the reverse.
    lines = []
    for (number, cell), path in zip(cells.items(), paths, strict=True):
        name = known.get(path)
        if not cell or cell == name:
            spellings.setdefault(cell, keys[cell])
        elif name is None:
            lines.append(f"row {number}: {cell!r}, but {path} is in no class")
        elif (
            meanings.setdefault(keys[cell], name) != name
            or spellings.setdefault(name, keys[cell]) != keys[cell]
        ):
            lines.append(f"row {number}: {cell!r}, but {path} is in {name!r}")
    return lines
