"""Reads a file that lists classes, each perhaps with a mark: its value or its colour in masks."""

import csv
import re
from pathlib import Path
from typing import NamedTuple

from keras_vit.data.readers.tables import sheets
from keras_vit.data.readers.tables.headings import key

_HEX = re.compile(r"#([0-9a-f]{6})\b", re.IGNORECASE)
_MARK = re.compile(r"-\d+|(?:#[0-9a-f]{6}|[\d\s,()\[\]])+", re.IGNORECASE)  # Numbers or a colour.
# Headings, without case or spaces. Of those for values, an earlier one wins.
_NAME = re.compile(r"(class(es)?|labels?|categor(y|ies)|objects?)?(names?)?")
_ALSO_CLASSES = ("object", "objects", "label", "labels")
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
    lines = [line.rstrip() for line in sheets.text_of(path).splitlines() if line.strip(" \t,;")]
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
    headers = [index for index, line in enumerate(lines[:3]) if _heads_a_list(line, lines[:index])]
    return list(map(Entry, lines[headers[0] + 1 :] if headers else lines))


def marked(name: str, marks: str) -> Entry | None:
    """Returns a class with what these numbers say: a value, a colour, or the two in that order."""
    hex_code = _HEX.search(marks)
    numbers = list(map(int, re.findall(r"-?\d+", _HEX.sub(" ", marks))))
    is_rgb = len(numbers) in (3, 4) and max(numbers[-3:]) <= 255 and not hex_code
    if not _MARK.fullmatch(marks) or (len(numbers) > 1 and not is_rgb):
        return None
    value = numbers[0] if len(numbers) in (1, 4) else None
    if hex_code:
        return Entry(name, value, int(hex_code[1], 16))
    return Entry(name, value, int.from_bytes(bytes(numbers[-3:])) if is_rgb else None)


def _is_name_heading(text: str) -> bool:
    return bool(key(text) and _NAME.fullmatch(key(text)))


def _heads_a_list(line: str, above: list[str]) -> bool:
    """Whether a line is a header, perhaps under a title. "object" and "label" may be classes."""
    is_under_title = all(" " in title.strip() for title in above)
    return _is_name_heading(line) and key(line) not in _ALSO_CLASSES and is_under_title


def _cells(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def _by_header(path: Path, lines: list[str]) -> list[Entry]:
    """Reads a table whose header is among its first five lines. Without one, returns nothing."""
    for place, line in enumerate(lines[:-1][:5]):
        delimiter = max(",;\t|", key=line.count)
        header = list(map(key, _cells(line, delimiter)))
        if sum(map(bool, header)) < 2 or any(map(_MARK.fullmatch, header)):
            continue
        rows = [_cells(below, delimiter) + [""] * len(header) for below in lines[place + 1 :]]
        named = [i for i, heading in enumerate(header) if _is_name_heading(heading)]
        # "class" may head either names or ids, so prefer a column of text, and then "name".
        named.sort(key=lambda i: (rows[0][i].isdecimal(), "name" not in header[i]))
        if not named:
            continue
        header[named[0]] = ""  # So that it is not taken for the values too.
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
    """Returns the marks before a line's name, the name, those after, and if it is delimited."""
    delimiter = next((x for x in "\t;:=|," if x in line), None)
    cells = [x for x in _cells(line, delimiter) if x] if delimiter else []
    is_delimited = sum(not _MARK.fullmatch(cell) for cell in cells) == 1 < len(cells)
    # In "road 128,64,128" the commas delimit only the numbers.
    is_delimited = is_delimited and not (
        delimiter == "," and len(cells) == 3 and re.search(r"\s\(?\d+$", cells[0])
    )
    words = cells if is_delimited else re.sub(r"^(\d+)\. ", r"\1 ", line).split()
    inside = [index for index, word in enumerate(words) if not _MARK.fullmatch(word)]
    if not inside:
        return [], line, [], False
    first, last = inside[0], inside[-1] + 1
    before, after = (
        re.findall(r"#\w{6}|-?\d+", " ".join(x)) for x in (words[:first], words[last:])
    )
    return before, " ".join(words[first:last]), after, is_delimited


def _without_header(path: Path, lines: list[str]) -> list[Entry]:
    parts = list(map(_parts, lines))
    has_marks = [bool(before or after) for before, _, after, _ in parts]
    start = has_marks.index(True) if any(has_marks) else len(parts)
    parts = parts[start:]  # What stands above is a title.
    counts = [len(after) for _, _, after, _ in parts]
    entries = []
    for before, name, after, is_delimited in parts:
        if not is_delimited:  # In "grade 3 255 0 0", the 3 is what the other lines lack.
            extra = len(after) - min(counts)
            name, after = " ".join([name, *after[:extra]]), after[extra:]
        marks = after + before if len(before) == 3 else before + after  # The colour comes last.
        entries.append(marked(name, " ".join(marks)))
    found = [entry for entry in entries if entry]
    is_plainly_marked = any(is_delimited for *_, is_delimited in parts)
    is_plainly_marked |= any(entry.colour is not None for entry in found)
    if is_plainly_marked and len(found) < len(entries):
        line = lines[start + entries.index(None)]
        raise ValueError(f"In {path}, {line!r} is not a name with one value or one colour.")
    # "lane 1" and "lane 2" are names, and so is "2 wheels" among lines that have no number.
    are_values = len({entry.name for entry in found}) == len(entries) > 1
    return found if is_plainly_marked or are_values else []
