"""Reads the splits that a table states: by name, by flags such as `is_test`, or by its paths."""

import itertools
import os
import re

import pandas as pd

from keras_vit.config import note, some
from keras_vit.data import names
from keras_vit.data.dataset import SPLITS
from keras_vit.data.readers.tables import headings
from keras_vit.data.readers.tables.headings import key
from keras_vit.data.readers.tables.sheets import Sheet

_FLAG = re.compile(
    r"(?P<verb>is|in|for|use)?(?P<split>train|val|test|eval|holdout|heldout)(?:ing|id|idation)?"
    r"(?:img|image|set|mask|flag)?"
)
_ALIASES = {"eval": "validation", "holdout": "test", "heldout": "test"}
_OF_SPLITS = re.compile(r".*(?:split|partition|subset)")
_MAYBE_OF_SPLITS = ("set", "dataset", "phase", "stage", "usage", "mode")
_WAY_OUT = 'pass `split_column=""` (--split-column)'

Classes = tuple[str, ...]


def is_about_splits(heading: str) -> bool:
    """Whether a heading such as "is_valid" or "fold" keeps its column from being the labels."""
    is_fold = not {"fold", "kfold"}.isdisjoint(names.words(heading))
    return is_fold or bool(_FLAG.fullmatch(key(heading)) or _OF_SPLITS.fullmatch(key(heading)))


def find(sheet: Sheet, free: list[int]) -> list[int]:
    """Returns the columns that may state splits."""
    return [index for index in free if _may_state_splits(sheet, index)]


def _may_state_splits(sheet: Sheet, index: int) -> bool:
    heading, cells = key(sheet.header[index]), sheet.frame[index].dropna().unique()
    if flag := _FLAG.fullmatch(heading):
        return bool(flag["verb"]) or sheet.has_flags(index)
    splits = {_split_meant(key(str(cell))) for cell in cells[:20]} - {None}
    if _OF_SPLITS.fullmatch(heading):
        return bool(splits) or len(cells) > 1 or heading == "split"
    return len(splits) >= (1 if heading in _MAYBE_OF_SPLITS else 2)


def _split_meant(word: str) -> str | None:
    return names.split_named(word) or _ALIASES.get(word)


def read(sheet: Sheet, columns: list[int], is_named: bool, rest: str) -> list[str]:
    """Returns each row's split. Rows that nothing puts elsewhere are of the split `rest`."""
    flags, readings = [], []
    for index in columns:
        flag = _FLAG.fullmatch(key(sheet.header[index]))
        if flag and sheet.has_flags(index):
            flags.append(_flag(sheet, index, flag, is_named or bool(columns[1:]), rest))
        else:
            readings.append(_by_name(sheet, index, is_named))
    if flags:
        readings.append(_by_flags(sheet, pd.concat(flags, axis=1), rest))
    if any(reading != readings[0] for reading in readings):
        raise ValueError(
            f"{sheet.name} has columns that give different splits: "
            f"{some(sheet.headings(columns))}. Choose one with {headings.option('split')}."
        )
    return readings[0] if readings else [rest] * len(sheet.frame)


def _flag(sheet: Sheet, index: int, flag: re.Match[str], is_certain: bool, rest: str) -> pd.Series:
    """Returns whether each row is in the split that the column is named after."""
    heading, values = sheet.header[index], sheet.flags(index)
    faults = [f"row {n}: {cell!r}" for n, cell in sheet.column(index)[values.isna()].items()]
    advice = f". To ignore the column, {_WAY_OUT}"
    headings.refuse(sheet.name, f"cells of {heading!r} that are not 0 or 1", faults, advice)
    # "train" may be a vehicle, and "valid" may mean sound, as it would if most rows are.
    is_mostly_valid = flag[0] == "isvalid" and values.mean() > 0.5 and rest != "validation"
    if not is_certain and (flag[0] in ("train", "valid") or is_mostly_valid):
        raise ValueError(
            f"The 0/1 column {heading!r} of {sheet.name} may mark a split. If it does, pass "
            f'`split_column="{heading}"`. If not, {_WAY_OUT}.'
        )
    return values.astype(bool).rename(_split_meant(flag["split"]))


def _by_name(sheet: Sheet, index: int, is_named: bool) -> list[str]:
    heading, cells = sheet.header[index], sheet.column(index)
    splits = {cell: names.split_named(cell) or "" for cell in set(cells)}
    if is_named and {cell.removesuffix(".0") for cell in splits} == set("012"):
        splits = {cell: SPLITS[int(cell[0])] for cell in splits}
    unknown = [(number, cell) for number, cell in cells.items() if not splits[cell]]
    faults = [f"row {n}: {cell!r} is not train, validation or test" for n, cell in unknown]
    advice = (
        f'. With `split_column="{heading}"` (--split-column), 0, 1 and 2 mean train, validation '
        'and test, or 1 the split that the heading names. With "" the column is ignored'
    )
    headings.refuse(sheet.name, f"splits in {heading!r} that cannot be read", faults, advice)
    return [splits[cell] for cell in cells]


def _by_flags(sheet: Sheet, flags: pd.DataFrame, rest: str) -> list[str]:
    counts = flags.sum(axis=1)
    is_faulty = counts != 1 if {"train", "test"} <= set(flags) else counts > 1
    faults = [f"row {number} is in {count}" for number, count in counts[is_faulty].items()]
    advice = f'. Choose one flag with {headings.option("split")}, or pass "" for none'
    headings.refuse(sheet.name, "rows that are not in one split", faults, advice)
    rest = "test" if "train" in flags and rest != "validation" else rest
    return flags.idxmax(axis=1).where(counts > 0, rest).tolist()


def of_paths(classes: dict[str, Classes]) -> dict[str, str]:
    """Returns the splits that paths state, as test/1.jpg and test_1.jpg do.

    It takes each image's classes, since a folder called "train" or "valid" may be one of those.
    """
    splits = _of_folders(classes) or _of_file_names(classes)
    held_out = [path for path, split in splits.items() if split != "train"]
    if not held_out or (len(splits) == len(classes) and len(set(splits.values())) == 1):
        return {}
    note(f"The splits are in the paths, unless you {_WAY_OUT}.")
    return splits


def _of_folders(classes: dict[str, Classes]) -> dict[str, str]:
    places: dict[tuple[str, Classes], list[str]] = {}
    for path, labels in classes.items():
        places.setdefault((path.rpartition(os.sep)[0], labels), []).append(path)
    levels = zip(*(folder.split(os.sep) for folder, _ in places), strict=False)
    shared = len(list(itertools.takewhile(lambda level: len(set(level)) == 1, levels)))
    named, mentioned = {}, {}
    for folder, labels in places:
        parts = folder.split(os.sep)[shared:]
        if own := [part for part in parts if part in labels]:  # In test/train it is a class.
            parts.remove(own[-1])
        named[folder, labels] = names.split_among(parts)
        mentioned[folder, labels] = next(filter(None, map(names.split_in, parts)), None)
    splits = mentioned
    if "train" not in mentioned.values():  # Then "blood_test" is no split.
        splits = named
        inside = {labels for (_, labels), split in named.items() if split}
        outside = {labels for (_, labels), split in named.items() if not split}
        if outside and inside.isdisjoint(outside):  # As with the folders valid and forged.
            return {}
    return {path: split for place, split in splits.items() if split for path in places[place]}


def _of_file_names(classes: dict[str, Classes]) -> dict[str, str]:
    """These count only if every name begins with a split that is not its class."""
    splits = {}
    for path, labels in classes.items():
        word = (names.words(os.path.basename(path)) or [""])[0]
        if not (split := names.split_named(word)) or word in labels:
            return {}
        splits[path] = split
    return splits if "train" in splits.values() else {}
