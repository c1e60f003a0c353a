"""The classes of a set of masks, as a file or an argument lists them."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from keras_vit.config import note, some
from keras_vit.data import names
from keras_vit.data.sources.label_files import delimited
from keras_vit.images import IGNORED

_FILE = re.compile(
    r"_?(class(es)?([ _-]?(names|dict(_seg)?|colou?rs))?|label[ _-]?(map|colou?rs|names)|labels"
    r"|colou?r[ _-]?map|colou?rs|palette)\.(txt|csv|tsv)",
    re.IGNORECASE,
)
_GAP = r"[\s,;:|=\"'()\[\]]"
_HEX = re.compile(r"#([0-9a-f]{6})\b", re.IGNORECASE)
_NUMBERS = rf"\d+(?:{_GAP}+\d+)*"
_ENTRY = re.compile(
    rf"{_GAP}*(?:(?P<before>{_NUMBERS})\.?{_GAP}+)?(?P<name>.*?)"
    rf"(?:{_GAP}+(?P<after>{_NUMBERS}))?{_GAP}*"
)
_HEADER = re.compile(r"(class(es)?|labels?|categor(y|ies))?[ _]?(names?)?:?", re.IGNORECASE)
_NO_CLASS = ("void", "ignore", "ignored", "__ignore__")
_LONGEST = 10_000, 300  # The lines of a table of classes, and the characters of a line.


class Legend(NamedTuple):
    """Class names, with the class that each value of a mask stands for, and each colour."""

    source: str
    names: list[str]
    values: dict[int, int]
    colours: dict[int, int]


class _Entry(NamedTuple):
    name: str
    value: int | None = None
    colour: int | None = None


def beside(*folders: Path) -> Legend | None:
    """Reads the table of classes in the first of these folders that has one."""
    for folder in folders:
        found = [e for e in names.entries(folder) if _FILE.fullmatch(e.name) and e.is_file()]
        # A labels.csv more often lists images.
        paths = [Path(entry) for entry in found if not re.match(r"(?i)labels\.[ct]sv", entry.name)]
        legends = list(map(_from_file, paths))
        if len({tuple(legend.names) for legend in legends}) > 1:
            raise ValueError(
                f"{folder} has tables of classes that differ: {some([p.name for p in paths])}. "
                "Pass the one to use as `class_names=` (--class-names)."
            )
        if legends:
            return max(legends, key=lambda legend: len(legend.colours))
    return None


def given(classes: Any) -> Legend:
    """Reads `class_names=`: a list, a dict of each name's value or colour, or a file's path."""
    if isinstance(classes, str | os.PathLike):
        if not (path := Path(classes).expanduser()).is_file():
            raise FileNotFoundError(f"There is no table of classes at {path}.")
        return _from_file(path)
    if not isinstance(classes, Mapping):
        return _legend("`class_names`", [_Entry(str(name)) for name in classes])
    entries = []
    for name, mark in classes.items():
        entry = _entry(f"x {mark}" if isinstance(mark, str) else f"x {_listed(mark)}")
        if not isinstance(name, str) or entry is None or entry[1:] == (None, None):
            raise ValueError(
                '`class_names` must map each name to a value or a colour, as in {"road": 7} or '
                f'{{"road": (128, 64, 128)}}. Received {name!r}: {mark!r}.'
            )
        entries.append(entry._replace(name=name))
    return _legend("`class_names`", entries)


def _listed(mark: Any) -> str:
    return " ".join(map(str, mark)) if isinstance(mark, Iterable) else str(mark)


def _from_file(path: Path) -> Legend:
    lines = [line.strip(" \t,;") for line in delimited.text_of(path).splitlines()]
    lines = [line for line in lines if line and (line[0] != "#" or _HEX.match(line))]
    if len(lines) > _LONGEST[0] or max(map(len, lines), default=0) > _LONGEST[1]:
        raise ValueError(f"{path} is too long for a table of classes, which has one on each line.")
    entries = list(map(_entry, lines))
    marked = [i for i, entry in enumerate(entries) if entry and entry[1:] != (None, None)]
    # "lane 1" is a name, and so is "2 wheels", unless the other lines are of that form too.
    if len(marked) < max(len(lines) / 2, 1) or _are_numbered_names(lines):
        return _legend(str(path), [_Entry(name) for name in _plain_names(lines)])
    if odd := sorted(set(range(marked[0], len(lines))).difference(marked)):
        raise ValueError(
            f"In {path}, {lines[odd[0]]!r} has no value or colour, as the other classes have."
        )
    return _legend(str(path), [entry for entry in entries[marked[0] :] if entry])


def _are_numbered_names(lines: list[str]) -> bool:
    found = [re.fullmatch(r"(\D+) \d+", line) for line in lines]
    stems = [match[1] for match in found if match]
    return len(set(stems)) < len(stems)


def _plain_names(lines: list[str]) -> list[str]:
    """Returns the lines below any header. LabelMe's `__ignore__` stands before class 0."""
    if len(lines) == 1:
        lines = re.split(r"\s*[,;\t]\s*", lines[0])
    lines = [line.strip('"') for line in lines if line != "__ignore__"]
    headers = [index for index, line in enumerate(lines[:3]) if _HEADER.fullmatch(line)]
    return lines[headers[0] + 1 :] if headers else lines


def _entry(line: str) -> _Entry | None:
    """Reads a name with a number, three numbers or both, before it or after it."""
    code = _HEX.search(line)
    match = _ENTRY.fullmatch(_HEX.sub(" ", line))
    if match is None or not match["name"] or match["name"].isdecimal():
        return None
    before, after = (
        list(map(int, re.findall(r"\d+", match[side] or ""))) for side in ("before", "after")
    )
    if len(before) == 3:  # The colour comes first.
        before, after = after, before
    numbers, name = before + after, match["name"]
    if len(numbers) not in (0, 1, 3, 4) or (numbers[1:] and max(numbers[-3:]) > 255):
        return None
    colour = int(code[1], 16) if code else None
    if numbers[1:]:
        colour = int.from_bytes(bytes(numbers[-3:]))
    name += ")" * (name.count("(") - name.count(")"))
    return _Entry(name, numbers[0] if len(numbers) in (1, 4) else None, colour)


def _legend(source: str, entries: list[_Entry]) -> Legend:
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


def _is_no_class(entry: _Entry) -> bool:
    """In a plain list the line is the value, so there every name is a class."""
    is_marked = entry.colour is not None or entry.value == IGNORED
    return is_marked and entry.name.casefold() in _NO_CLASS
