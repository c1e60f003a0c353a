"""Reads a file that lists classes, each perhaps with its value or its colour in the masks."""

import csv
import re
from pathlib import Path
from typing import NamedTuple

from keras_vit.data.readers.tables import delimited
from keras_vit.data.readers.tables.headings import key

_HEX = re.compile(r"#([0-9a-f]{6})\b", re.IGNORECASE)
_MARK = re.compile(r"(?:#[0-9a-f]{6}|[\d\s,()\[\]])+", re.IGNORECASE)  # Numbers, or a colour.
# Headings, without case or spaces. Of those for values, an earlier one wins.
_NAME = re.compile(r"(class(es)?|labels?|categor(y|ies)|objects?)?(names?)?")
_VALUES = ("pixelvalue", "value", "id", "classid", "labelid", "index", "idx", "class", "label")
_COLOURS = (("r", "g", "b"), ("red", "green", "blue"), ("color",), ("colour",), ("hex",), ("rgb",))
_MOST_LINES, _LONGEST_LINE = 10_000, 1000


class Entry(NamedTuple):
    """A class. A colour is held as 0xRRGGBB."""

    name: str
    value: int | None = None
    colour: int | None = None


def entries_of(path: Path) -> list[Entry]:
    """Returns the classes of a table with a header, of one without, or of a plain list."""
    lines = [line.rstrip() for line in delimited.text_of(path).splitlines() if line.strip(" \t,;")]
    lines = [line for line in lines if line[0] != "#" or _HEX.match(line)]
    if len(lines) > _MOST_LINES or max(map(len, lines), default=0) > _LONGEST_LINE:
        raise ValueError(f"{path} is too long for a table of classes, which has one on each line.")
    if found := _by_header(path, lines):
        return found
    lines = [line.strip(" \t,;") for line in lines]
    if found := _without_header(path, lines):
        return found
    if len(lines) == 1:
        lines = re.split(r"\s*[,;\t]\s*", lines[0])
    # LabelMe's list has `__ignore__` before class 0.
    lines = [line.strip('"') for line in lines if line != "__ignore__"]
    headers = [index for index, line in enumerate(lines[:3]) if _is_name_heading(line)]
    return list(map(Entry, lines[headers[0] + 1 :] if headers else lines))


def marked(name: str, marks: str) -> Entry | None:
    """Returns a class with what these numbers say: a value, a colour, or the two in that order."""
    code, numbers = _HEX.search(marks), list(map(int, re.findall(r"\d+", _HEX.sub(" ", marks))))
    is_colour = len(numbers) in (3, 4) and max(numbers[-3:]) <= 255 and not code
    if not _MARK.fullmatch(marks) or not (is_colour or len(numbers) < 2):
        return None
    colour = int.from_bytes(bytes(numbers[-3:])) if is_colour else code and int(code[1], 16)
    return Entry(name, numbers[0] if len(numbers) in (1, 4) else None, colour)


def _is_name_heading(text: str) -> bool:
    return bool(key(text) and _NAME.fullmatch(key(text)))


def _cells(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def _by_header(path: Path, lines: list[str]) -> list[Entry]:
    for place, line in enumerate(lines[:-1][:5]):
        delimiter = max(",;\t|", key=line.count)
        header = list(map(key, _cells(line, delimiter)))
        if sum(map(bool, header)) < 2 or any(map(_MARK.fullmatch, header)):
            continue
        rows = [_cells(below, delimiter) + [""] * len(header) for below in lines[place + 1 :]]
        named = [i for i, heading in enumerate(header) if _is_name_heading(heading)]
        named.sort(key=lambda i: (rows[0][i].isdecimal(), "name" not in header[i]))
        if not named:
            continue
        header[named[0]] = ""
        wanted = [x for x in _VALUES if x in header][:1]
        wanted += next((x for x in _COLOURS if set(x) <= set(header)), ())
        columns, entries = list(map(header.index, wanted)), []
        for row, text in zip(rows, lines[place + 1 :], strict=True):
            marks = " ".join(row[column].removesuffix(".0") or "?" for column in columns)
            entry = marked(row[named[0]], marks) if columns else Entry(row[named[0]])
            if entry is None or not entry.name:
                raise ValueError(f"In {path}, {text!r} does not fit the header {line!r}.")
            entries.append(entry)
        return entries
    return []


def _parts(line: str) -> tuple[list[str], str, list[str], bool]:
    """Returns the marks before a line's name, the name, those after, and if a sign parts them."""
    delimiter = next((x for x in "\t;:=|," if x in line), None)
    cells = [x for x in _cells(line, delimiter) if x] if delimiter else []
    is_parted = sum(not _MARK.fullmatch(cell) for cell in cells) == 1 < len(cells)
    # In "road 128,64,128" the commas part only the numbers.
    is_parted = is_parted and not (
        delimiter == "," and len(cells) == 3 and re.search(r"\s\(?\d+$", cells[0])
    )
    words = cells if is_parted else re.sub(r"^(\d+)\. ", r"\1 ", line).split()
    inside = [index for index, word in enumerate(words) if not _MARK.fullmatch(word)]
    if not inside:
        return [], line, [], False
    first, last = inside[0], inside[-1] + 1
    before, after = (re.findall(r"#\w{6}|\d+", " ".join(x)) for x in (words[:first], words[last:]))
    return before, " ".join(words[first:last]), after, is_parted


def _without_header(path: Path, lines: list[str]) -> list[Entry]:
    parts = list(map(_parts, lines))
    start = next(
        (i for i, (before, _, after, _) in enumerate(parts) if before or after), len(parts)
    )
    parts = parts[start:]  # What stands above is a title.
    counts = [len(after) for _, _, after, _ in parts]
    entries = []
    for before, name, after, is_parted in parts:
        if not is_parted:  # In "grade 3 255 0 0", the 3 is what the other lines lack.
            extra = len(after) - min(counts)
            name, after = " ".join([name, *after[:extra]]), after[extra:]
        is_colour_first = len(before) == 3
        entries.append(
            marked(name, " ".join(after + before if is_colour_first else before + after))
        )
    found = [entry for entry in entries if entry]
    is_plainly_marked = any(x[3] for x in parts) or any(x.colour is not None for x in found)
    if is_plainly_marked and len(found) < len(entries):
        line = lines[start + entries.index(None)]
        raise ValueError(f"In {path}, {line!r} is not a name with one value or one colour.")
    # "lane 1" and "lane 2" are names, and so is "2 wheels" among lines that have no number.
    are_values = len({entry.name for entry in found}) == len(entries) > 1
    return found if is_plainly_marked or are_values else []
