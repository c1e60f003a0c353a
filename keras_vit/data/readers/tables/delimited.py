"""Reads delimited text as spreadsheets write it. Every cell stays text."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import chardet

from keras_vit.config import Limit, some
from keras_vit.data import names

BYTES = Limit("KERAS_VIT_MAX_LABEL_BYTES", 500 * 10**6, "bytes")

_DELIMITERS = (",", ";", "\t", "|")
_PREAMBLE = 100  # Lines that are searched for the header.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
# How a cell is kept from being taken for a number or a formula: ="007", and '=name.
_AS_TEXT = re.compile(r"=\"(.*)\"|'([=+@-].*)")
_SCAN_LIMIT = 100_000  # Characters of a line that may be a header.

Row = tuple[int, list[str]]  # Its number as a spreadsheet shows it, and its cells.


def read(path: Path, score: Callable[[list[str]], int]) -> tuple[list[str], Iterator[Row], str]:
    """Returns the header, the rows below it that are not empty, and the delimiter.

    The header is the first line, under any delimiter, that gets the highest `score`. Each row is
    as long as the header.
    """
    text = io.StringIO(text_of(path), newline=None)
    best: tuple[tuple[int, int], int, int, str, list[str]] = ((-1, 0), 0, 0, ",", [])
    for number in range(1, _PREAMBLE + 1):
        line = text.readline(_SCAN_LIMIT)
        for delimiter in _DELIMITERS if line else ():
            cells = next(_records([line], delimiter))
            # Among lines that score nothing, the widest is the one to show in the message.
            rank = (points := score(cells), 0 if points else sum(map(bool, cells)))
            if rank > best[0]:
                best = (rank, number, text.tell(), delimiter, cells)
    _, number, start, delimiter, header = best
    if not any(header):
        raise ValueError(f"{path} is empty.")
    text.seek(start)
    return header, _rows(path, _records(text, delimiter), header, number), delimiter


def _records(lines: io.StringIO | list[str], delimiter: str) -> Iterator[list[str]]:
    for cells in csv.reader(lines, delimiter=delimiter, skipinitialspace=True):
        yield [_unwrapped(cell.strip()) for cell in cells]


def _unwrapped(cell: str) -> str:
    match = _AS_TEXT.fullmatch(cell) if cell.startswith(("=", "'")) else None
    return match[match.lastindex or 0] if match else cell


def _rows(
    path: Path, records: Iterator[list[str]], header: list[str], number: int
) -> Iterator[Row]:
    width = max(index for index, heading in enumerate(header, 1) if heading)
    try:
        for number, cells in enumerate(records, number + 1):  # noqa: B020
            if any(cells[len(header) :]):
                raise ValueError(
                    f"Row {number} of {path} has more cells than the header's {width}: "
                    f"{some(cells, 8)}. Put quotes around a cell that holds the delimiter."
                )
            cells += [""] * (len(header) - len(cells))
            if any(cells) and cells[:width] != header[:width]:  # Files that were joined repeat it.
                yield number, cells
    except csv.Error as error:
        raise ValueError(
            f"Cannot read {path} past row {number}: {error}. Is a quote left open?"
        ) from None


def text_of(path: Path) -> str:
    """Returns a label file's text."""
    if path.stat().st_size > BYTES.value:
        raise BYTES.error(str(path))
    content = path.read_bytes().removesuffix(b"\x1a")  # How DOS programs end a file.
    if not content:
        return ""
    if content.startswith((b"PAR1", b"ARROW1", b"\x89HDF")):
        raise ValueError(f"{path} is not text. Read it into a pandas DataFrame, and pass that.")
    if content.startswith((b"\xd0\xcf\x11\xe0", b"PK\x03\x04")):
        raise ValueError(f"{path} is a spreadsheet's own file. {names.FOR_WORKBOOKS}")
    found = chardet.detect(content, max_bytes=len(content), include_encodings=_ENCODINGS)
    if found["encoding"] is None:
        raise ValueError(
            f"{path} is not text. Pass a folder, a zip, a tar, or a table in CSV, TSV or JSON "
            "Lines. Read any other table, such as Parquet, into a pandas DataFrame and pass that."
        )
    try:
        text = content.decode(found["encoding"])
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{path} is not text in one of UTF-8, UTF-16 and Windows-1252: see line {line}. Save "
            "it as CSV in UTF-8."
        ) from None
    return names.visible(text)
