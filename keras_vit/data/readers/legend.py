"""The classes of a set of masks, as a file or an argument lists them."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from keras_vit.config import note, some
from keras_vit.data import names
from keras_vit.data.readers.class_tables import Entry, entries_of, marked
from keras_vit.images import IGNORED

_FILE = re.compile(
    r"_?(class(es)?([ _-]?(names|dict(_seg)?|colou?rs))?|label[ _-]?(map|colou?rs|names)|labels"
    r"|colou?r[ _-]?map|colou?rs|palette)\.(txt|csv|tsv)",
    re.IGNORECASE,
)
_NO_CLASS = ("void", "ignore", "ignored", "__ignore__")


class Legend(NamedTuple):
    """Class names, with the class that each value of a mask stands for, and each colour."""

    source: str
    names: list[str]
    values: dict[int, int]
    colours: dict[int, int]


def beside(*folders: Path) -> Legend | None:
    """Reads the table of classes in the first of these folders that has one."""
    for folder in folders:
        found = [e for e in names.entries(folder) if _FILE.fullmatch(e.name) and e.is_file()]
        # A labels.csv more often lists images.
        paths = [Path(entry) for entry in found if not re.match(r"(?i)labels\.[ct]sv", entry.name)]
        legends = [_legend(str(path), entries_of(path)) for path in paths]
        if len({tuple(legend.names) for legend in legends}) > 1:
            raise ValueError(
                f"{folder} has tables of classes that differ: {some([p.name for p in paths])}. "
                "Pass the one to use as `class_names=` (--class-file)."
            )
        if legends:
            return max(legends, key=lambda legend: len(legend.colours))
    return None


def given(classes: Any) -> Legend:
    """Reads `class_names=`: a list, a dict of each name's value or colour, or a file's path."""
    if isinstance(classes, str | os.PathLike):
        if not (path := Path(classes).expanduser()).is_file():
            raise FileNotFoundError(f"There is no table of classes at {path}.")
        return _legend(str(path), entries_of(path))
    if not isinstance(classes, Mapping):
        return _legend("`class_names`", [Entry(str(name)) for name in classes])
    entries = []
    for name, mark in classes.items():
        entry = marked(name, mark if isinstance(mark, str) else _listed(mark))
        if not isinstance(name, str) or entry is None or entry[1:] == (None, None):
            raise ValueError(
                '`class_names` must map each name to a value or a colour, as in {"road": 7} or '
                f'{{"road": (128, 64, 128)}}. Received {name!r}: {mark!r}.'
            )
        entries.append(entry)
    return _legend("`class_names`", entries)


def _listed(mark: Any) -> str:
    return " ".join(map(str, mark)) if isinstance(mark, Iterable) else str(mark)


def _legend(source: str, entries: list[Entry]) -> Legend:
    if all(entry.value is not None for entry in entries):
        entries = sorted(entries, key=lambda entry: entry.value or 0)
    kept = [entry for entry in entries if not _is_no_class(entry)]
    found = list(dict.fromkeys(entry.name for entry in kept))  # A class may have several colours.
    is_plain = all(entry[1:] == (None, None) for entry in entries)
    if is_plain and len(found) < len(kept):
        twice = [name for name, count in Counter(x.name for x in kept).items() if count > 1]
        raise ValueError(f"{source} lists {some(twice)} twice.")
    if not 0 < len(found) <= IGNORED:
        raise ValueError(f"{source} has {len(found):,} classes, and masks may have 1 to {IGNORED}.")

    start = int(len(found) == 1)  # One name is that of the foreground.
    legend = Legend(source, ["background", *found] if start else found, {}, {})
    for place, entry in enumerate(entries):
        label = found.index(entry.name) + start if entry in kept else IGNORED
        value = place + start if entry.value is None else entry.value
        for table, key in ((legend.values, value), (legend.colours, entry.colour)):
            if key is not None and table.setdefault(key, label) != label:
                kind = "value" if table is legend.values else "colour"
                raise ValueError(f"In {source}, {entry.name!r} has the {kind} of another class.")
    if start:
        legend.values.setdefault(0, 0)
        legend.colours.update({0: 0} if legend.colours and 0 not in legend.colours else {})
    if ignored := [entry.name for entry in entries if entry not in kept]:
        note(f"Pixels that are {some(ignored)} have no class, and are left out.")
    return legend


def _is_no_class(entry: Entry) -> bool:
    """In a plain list the line is the value, so there every name is a class."""
    is_marked = entry.colour is not None or entry.value == IGNORED
    return is_marked and entry.name.casefold() in _NO_CLASS
