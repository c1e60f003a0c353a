"""Tables with a row for each box."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from keras_vit.config import note, noting, some
from keras_vit.data import names
from keras_vit.data.readers import split_lists
from keras_vit.data.readers.boxes.annotations import EXCESS, Annotation, Labels
from keras_vit.data.readers.ledger import Ledger
from keras_vit.data.readers.tables import (
    columns,
    headings,
    numeric_cells,
    sheets,
    side_tables,
    split_columns,
)
from keras_vit.data.readers.tables.headings import Options
from keras_vit.data.readers.tables.image_lookup import Files
from keras_vit.data.readers.tables.sheets import Sheet
from keras_vit.images import boxes, label_maps

_CONVENTIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "xyxy": np.asarray,
    "xywh": boxes.from_corner_and_size,
    "cxcywh": boxes.from_centre_and_size,
}
_LEFT, _TOP = "xmin|minx|x1|x0|left|xtl|startx", "ymin|miny|y1|y0|top|ytl|starty"
# Patterns of the coordinates' headings, with the conventions that they may stand for.
_HEADINGS = [
    (("x0", "y0", "x1", "y1"), ["xyxy"]),
    ((_LEFT, _TOP, "xmax|maxx|x2|right|xbr|endx", "ymax|maxy|y2|bottom|ybr|endy"), ["xyxy"]),
    (("cx|xc|xcent(er|re)|cent(er|re)x", "cy|yc|ycent(er|re)|cent(er|re)y", "w", "h"), ["cxcywh"]),
    ((_LEFT, _TOP, "w", "h"), ["xywh"]),
    (("x", "y", "w", "h"), ["xywh", "cxcywh"]),
]
_WORDS = {"w": "w|width", "h": "h|height"}
_PREFIX = "(?:b?box|bb|rect)"
_LABELS = (*headings.LABEL, "name", "categoryname", "classid", "categoryid")


class _Coordinates(NamedTuple):
    columns: list[int]  # Four, or one whose cells are lists.
    conventions: list[str]


def tables_in(ledger: Ledger, options: Options) -> list[Sheet]:
    """Returns the folder's tables that have the columns of boxes."""
    found = []
    for path in side_tables.unexplained(ledger):
        try:
            with noting():
                sheet = sheets.from_file(path, options.lenient_score)
        except ValueError:  # It is reported with the other tables.
            continue
        if _coordinates(sheet):
            found.append(sheet)
    return found


def _coordinates(sheet: Sheet) -> _Coordinates | None:
    keys = list(map(headings.key, sheet.header))

    def column(pattern: str) -> int | None:
        # "bbox_width" and "w" come before "width", which may be the image's.
        words = _WORDS.get(pattern, pattern)
        for whole in (f"{_PREFIX}({words})", pattern, words):
            if found := [i for i, key in enumerate(keys) if re.fullmatch(whole, key)]:
                return found[0]
        return None

    for patterns, conventions in _HEADINGS:
        found = [index for index in map(column, patterns) if index is not None]
        if len(found) == 4:
            return _Coordinates(found, conventions)
    for index, key in enumerate(keys):
        if match := re.fullmatch(f"{_PREFIX}(?:es)?|{_PREFIX}?({'|'.join(_CONVENTIONS)})", key):
            return _Coordinates([index], [match[1]] if match[1] else list(_CONVENTIONS))
    return None


def read(
    given: list[Sheet], files: Files, options: Options, may_leave: bool
) -> tuple[Labels, list[side_tables.Located]]:
    """Joins the tables to the images. With `may_leave`, a row may name a file outside `files`."""
    ledger, located = files.ledger, []
    annotations: dict[str, Annotation] = {}
    splits: dict[str, str] = {}
    missing: dict[str, str] = {}
    for sheet in given:
        table, coordinates = _roles(sheet, options if may_leave else options.present_in(sheet))
        split = _split_of(sheet, ledger) if given[1:] else None
        if given[1:] and not split:
            several = some([ledger.name(x.name) for x in given])
            raise ValueError(f"{ledger.root} has {several}. Pass the path of the one to use.")
        own = split_columns.read(sheet, table.splits, bool(options.split_column), split or "train")
        stated = pd.Series(own, sheet.frame.index)
        paths = _images(table, stated, files, may_leave, missing)
        for path, row_split in zip(paths, stated[paths.index], strict=True):
            if splits.setdefault(path, row_split) != row_split or path in annotations:
                raise ValueError(f"{path} is in two splits or two tables. Keep it in one.")
        annotations |= _annotations(table, coordinates, paths, options, ledger)
        located.append((table, paths[~paths.duplicated()]))
    if options.split_column is None and not given[1:] and not located[0][0].splits:
        splits = split_lists.of_paths_or_lists(ledger, annotations, () if may_leave else None)
    ledger.use("boxes", [sheet.path for sheet in given if sheet.path])
    if may_leave:
        ledger.leave_out("other tables", side_tables.unexplained(ledger))
    classes = {name for annotation in annotations.values() for name in annotation.classes}
    return Labels(annotations, splits, names.in_order(classes), missing), located


def _split_of(sheet: Sheet, ledger: Ledger) -> str | None:
    parts = ledger.files.get(sheet.name) or Path(sheet.name).parts
    return names.split_in(parts[-1]) or names.split_among(parts[:-1])


def _roles(sheet: Sheet, options: Options) -> tuple[columns.Table, _Coordinates]:
    file = headings.file_column(sheet, options.file_column)
    if not (coordinates := _coordinates(sheet)):
        raise ValueError(
            f"{sheet.name} has no columns of boxes. Its header seems to be {some(sheet.header, 12)}"
            ". Call them xmin, ymin, xmax, ymax; or left, top, w, h; or cx, cy, w, h."
        )
    if options.label_columns:
        label = headings.find(sheet, "label", options.label_columns[0])
    else:
        label = next(iter(headings.among(sheet, _LABELS)), None)
    labels = [*([] if label is None else [label]), *coordinates.columns]
    return columns.roles(sheet, file, labels, options), coordinates


def _images(
    table: columns.Table, splits: pd.Series, files: Files, may_leave: bool, missing: dict[str, str]
) -> pd.Series:
    """Returns the image of each row that has one, and enters the others in `missing`."""
    sheet = table.sheet
    base = sheet.path.parent if sheet.path else files.root or Path.cwd()
    known: dict[tuple[str, str], list[str]] = {}
    paths = {}
    for (number, name), split in zip(sheet.column(table.file).items(), splits, strict=True):
        if (name, split) not in known:
            found = files.outside(name, base) if may_leave else []
            found = found or files.find(name, (base.name, split)) or files.moved(name, ())
            if found[1:]:
                raise ValueError(
                    f"{name!r} in row {number} of {sheet.name} fits {some(found, 2)}. Write more "
                    "of its path, or pass the right folder as `images=` (--images)."
                )
            if not found:
                missing[os.path.join(files.root or base, name)] = f"it is missing (row {number})"
            known[name, split] = found
        if known[name, split]:
            paths[number] = known[name, split][0]
    if not paths:
        raise ValueError(
            f"No image of {sheet.name} is in {files.root or base}. Pass their folder as `images=` "
            "(--images)."
        )
    return pd.Series(paths, dtype=object)


def _annotations(
    table: columns.Table,
    coordinates: _Coordinates,
    paths: pd.Series,
    options: Options,
    ledger: Ledger,
) -> dict[str, Annotation]:
    sheet, rows = table.sheet, table.sheet.frame.index.get_indexer(paths.index)
    values = _values(sheet, coordinates.columns, options.decimal)[rows]
    has_box = ~np.isnan(values).all(axis=1)  # A row without one is for an image without objects.
    has_classes = len(table.labels) > len(coordinates.columns)
    classes = np.array(sheet.column(table.labels[0]) if has_classes else "object", object)
    classes = np.broadcast_to(classes, len(sheet.frame))[rows]
    is_faulty = has_box & (np.isnan(values).any(axis=1) | (classes == ""))
    faults = [f"row {number}" for number in paths.index[is_faulty]]
    headings.refuse(sheet.name, "boxes that lack a coordinate or a class", faults)

    convention = _convention(sheet, coordinates, values[has_box], paths[has_box])
    corners = _CONVENTIONS[convention](values)
    is_ignored = np.zeros(len(rows), bool)
    for index in headings.among(sheet, ("iscrowd", "isgroupof", "difficult")):
        is_ignored |= sheet.flags(index).to_numpy()[rows] == 1
    sizes = _image_sizes(sheet, coordinates, options.decimal)[rows]
    annotations = {}
    for path, own in paths.groupby(paths.to_numpy(), sort=False).indices.items():
        size = tuple(sizes[own[0]].astype(int).tolist()) if (sizes[own] >= 1).all() else None
        own = own[has_box[own]]
        parts = (corners[own], classes[own].tolist(), is_ignored[own].tolist(), size)
        annotations[path] = Annotation(ledger.name(sheet.name), *parts)
    return annotations


def _values(sheet: Sheet, indices: list[int], decimal: str | None) -> np.ndarray:
    """Returns `(rows, 4)` numbers, with NaN for a blank."""
    if indices[1:]:
        # No image is thousands of pixels wide and has such a coordinate as 1.250, so it is no more.
        sign = decimal or ("," if _has_commas(sheet, indices) else ".")
        return np.array([numeric_cells.read(sheet, index, sign) for index in indices], float).T
    values, faults = np.full((len(sheet.frame), 4), np.nan), []
    for row, (number, cell) in enumerate(sheet.column(indices[0]).items()):
        numbers = re.findall(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?", cell)
        if len(numbers) == 4:
            values[row] = list(map(float, numbers))
        elif cell.strip("[]() "):
            faults.append(f"row {number}: {cell[:60]!r}")
    advice = ". Give each box a row of its own"
    headings.refuse(sheet.name, "boxes that are not four numbers", faults, advice)
    return values


def _has_commas(sheet: Sheet, indices: list[int]) -> bool:
    """Whether the decimal mark is a comma. In 1,250 it is one for thousands, unless others tell."""
    cells = pd.concat([sheet.column(index) for index in indices])
    return any(re.search(r"^-?0,|,(?!\d{3}(?!\d))", cell) for cell in set(cells))


def _image_sizes(sheet: Sheet, coordinates: _Coordinates, decimal: str | None) -> np.ndarray:
    """Returns the height and the width that each row gives its image, or NaN."""
    sides = []
    for side in ("height", "width"):
        found = headings.among(sheet, [f"image{side}", f"img{side}", side])
        if not (found := [index for index in found if index not in coordinates.columns]):
            return np.full((len(sheet.frame), 2), np.nan)
        sides.append(numeric_cells.read(sheet, found[0], decimal))
    return np.array(sides, float).T


def _convention(
    sheet: Sheet, coordinates: _Coordinates, values: np.ndarray, paths: pd.Series
) -> str:
    """Returns the one that the headings state, or else the only one by which all the boxes fit."""
    if len(coordinates.conventions) == 1 or not len(values):
        return coordinates.conventions[0]
    limits = np.ones((len(values), 4))
    if values.max() > 1 + EXCESS:
        sizes = {path: boxes.scale_of(_size_of(path)) for path in set(paths)}
        limits = np.array([sizes[path] for path in paths])
    fitting = []
    for name in coordinates.conventions:
        corners = _CONVENTIONS[name](values)
        is_ordered = (corners[:, 2:] >= corners[:, :2]).all(axis=1)
        is_inside = (np.abs(corners / limits - 0.5) <= 0.5 + EXCESS).all(axis=1)
        if (is_ordered & is_inside).mean() > 0.99:
            fitting.append(name)
    shown = some(sheet.headings(coordinates.columns))
    if len(fitting) != 1:
        if len(coordinates.columns) == 1:
            way_out = "Call it xyxy for two corners, xywh for a corner and a size, or cxcywh"
        else:
            way_out = "Call x and y left and top, or cx and cy"
        raise ValueError(
            f"{sheet.name} does not tell what the numbers in {shown} mean. {way_out} for a centre."
        )
    note(f"The boxes in {shown} fit their images only as {fitting[0]}.")
    return fitting[0]


def _size_of(path: str) -> tuple[float, ...]:
    try:
        return label_maps.upright_size(path)
    except Exception:  # The scan names the damage.
        return np.inf, np.inf
