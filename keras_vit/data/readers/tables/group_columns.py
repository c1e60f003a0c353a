"""Reads the columns that name groups, such as patients, whose images must stay in one split."""

import re

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse import csgraph

from keras_vit.config import counted, note, some
from keras_vit.data.dataset import Dataset
from keras_vit.data.readers.tables import headings
from keras_vit.data.readers.tables.headings import key
from keras_vit.data.readers.tables.image_lookup import as_number
from keras_vit.data.readers.tables.sheets import Sheet

# Of several columns, an earlier one leads.
_PEOPLE = ("patient", "subject", "subj", "participant", "volunteer", "donor")
_MAYBE_KINDS = ("person", "case", "slide", "study", "lesion", "clip", "group")
_ONLY_WITH_ID = (
    *("animal", "specimen", "exam", "visit", "session", "recording", "scene"),
    *("series", "sequence", "seq", "scan"),
)
_NOUNS = (*_PEOPLE, "video", *_MAYBE_KINDS, *_ONLY_WITH_ID)
_HEADING = re.compile(
    rf"(?:anon|source)?({'|'.join(_NOUNS)})(?:((?:instance)?u?id|no|nr|num|number)|name|code|file)?"
)
_UNKNOWN = ("", "-", "-1", "-1.0", "?", "na", "n/a", "nan", "none", "null", "unknown")


def find(sheet: Sheet, free: list[int]) -> list[int]:
    """Returns the columns that plainly name groups."""
    return [index for index in free if _names_groups(sheet, index)]


def named(sheet: Sheet, heading: str) -> list[int]:
    """Returns the column that the user has named, if any. It must have no blanks."""
    if (index := headings.find(sheet, "group", heading or None)) is None:
        return []
    blank = sheet.frame.index[sheet.frame[index].isna()]
    faults = [f"row {number} has no {sheet.header[index]!r}" for number in blank]
    headings.refuse(sheet.name, "rows whose group is unknown", faults)
    return [index]


def _names_groups(sheet: Sheet, index: int) -> bool:
    match = _HEADING.fullmatch(key(sheet.header[index]))
    if not match:
        return False
    noun, has_id = match.groups()
    if has_id:
        return True
    if noun in _ONLY_WITH_ID or sheet.flags(index).notna().all():
        return False
    if noun not in _MAYBE_KINDS:
        return True
    # A "lesion" may be L17, or a nevus.
    cells = [cell for cell in set(sheet.column(index)) if cell.lower() not in _UNKNOWN]
    return len(cells) > 2 and all(re.search(r"\d", cell) for cell in cells)


def read(sheet: Sheet, columns: list[int], paths: pd.Series) -> pd.DataFrame:
    """Returns the cells by image and by their heading's key. `paths` has each row's image."""
    cells = {key(sheet.header[i]): sheet.column(i)[paths.index].tolist() for i in columns}
    return pd.DataFrame(cells, pd.Index(paths, dtype=object), dtype=object)


def assign(dataset: Dataset, cells: pd.DataFrame, is_named: bool) -> list[str]:
    """Gives the splits their groups, and returns which of the columns of `cells` decided them."""
    unknown = () if is_named else _UNKNOWN
    for name, column in cells.items():
        ids = {x: None if x.lower() in unknown else as_number(x) for x in column.dropna().unique()}
        cells[name] = column.map(ids)
    if not (used := list(cells) if is_named else _deciding(dataset, cells)):
        return []
    groups = _joined(cells[used])
    firsts: dict[str, tuple[str, str]] = {}  # The split and the path of each group's first image.
    crossing, alone = {}, 0
    for name, split in dataset.splits.items():
        paths = split.paths or []
        own = [groups.get(path, path) for path in paths]
        alone += sum(path not in groups for path in paths)
        split.groups = pd.factorize(np.array(own, object), sort=True)[0]
        for group, path in zip(own, paths, strict=True):
            first_split, first_path = firsts.setdefault(group, (name, path))
            if first_split != name:
                crossing[group] = f"{group}: {first_path} ({first_split}) and {path} ({name})"
    advice = (
        ', so its scores would flatter. Pass `split_column=""` (--split-column) to have the '
        'validation split drawn by group, or `group_column=""` (--group-column) to keep the splits'
    )
    headings.refuse(dataset.name, "groups that are in two splits", [*crossing.values()], advice)
    if alone:
        note(f"{counted(alone, 'image', 'have')} no group, so each counts as its own.")
    return used


def _deciding(dataset: Dataset, cells: pd.DataFrame) -> list[str]:
    """Returns the columns that join some images but not all, and fit the leading one."""
    ranks = {}
    for name, column in cells.items():
        is_telling = column.nunique(dropna=False) > 1 and column.nunique() < column.count()
        if (
            is_telling
            and not _is_class_again(dataset, column)
            and (match := _HEADING.fullmatch(str(name)))
        ):
            ranks[str(name)] = _NOUNS.index(match[1])
    used = sorted(ranks, key=ranks.__getitem__)
    for other in used[1:]:
        pairs = cells[[used[0], other]].dropna().drop_duplicates()
        if pairs[other].is_unique:  # As a patient's lesions are, which fill in for blanks.
            continue
        if ranks[used[0]] < len(_PEOPLE) <= ranks[other]:  # Such as each patient's session 1.
            used.remove(other)
        elif not pairs[used[0]].is_unique:
            raise ValueError(
                f"{dataset.name} has columns whose groups cut across each other: "
                f'{some([used[0], other])}. Choose one with {headings.option("group")}, or "".'
            )
    return used


def _is_class_again(dataset: Dataset, column: pd.Series) -> bool:
    """Whether each group is one whole class, as it is where the task is to tell who is shown."""
    if dataset.task != "classification" or not 1 < column.nunique() == dataset.num_classes:
        return False
    classes: dict[str, int] = {}
    for split in dataset.splits.values():
        if split.labels is not None:
            classes.update(zip(split.paths or (), split.labels.tolist(), strict=True))
    pairs = {(cell, classes[path]) for path, cell in column.dropna().items() if path in classes}
    return len(pairs) == len({label for _, label in pairs}) == dataset.num_classes


def _joined(cells: pd.DataFrame) -> dict[str, str]:
    """Returns a name for each image's group. Images that share any cell are in one."""
    links = pd.concat([f"{name} " + cells[name].dropna().astype(object) for name in cells])
    images, paths = pd.factorize(links.index)
    ids, names = pd.factorize(links)
    size = len(names) + len(paths)
    graph = sparse.coo_array((np.ones(len(links)), (ids, len(names) + images)), (size, size))
    components = csgraph.connected_components(graph, directed=False)[1]
    firsts = np.unique(components, return_index=True)[1]
    return dict(zip(paths, names[firsts[components[len(names) :]]], strict=True))
