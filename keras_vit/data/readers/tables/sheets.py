"""Reads a delimited file, JSON Lines or a user's DataFrame into a `Sheet`."""

import csv
import dataclasses
import io
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import chardet
import numpy as np
import pandas as pd
from PIL import Image

from keras_vit.config import Limit, some
from keras_vit.data import names

BYTES = Limit("KERAS_VIT_MAX_LABEL_BYTES", 500 * 10**6, "bytes")

_DELIMITERS = (",", ";", "\t", "|")
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_HEADER_LINES, _HEADER_LENGTH = 100, 100_000  # How far the header is searched for.
# How a spreadsheet's cell is kept from being taken for a number or a formula: ="007", and '=name.
_ESCAPED = re.compile(r"=\"(.*)\"|'([=+@-].*)")
_FLAGS = {"": 0, "0": 0, "1": 1, "false": 0, "true": 1, "no": 0, "yes": 1}
_ZEROS = re.compile(r"(?<=\d)([.,]0+)?(e\+?0+)?$")

HeaderScore = Callable[[list[str]], int]  # The higher, the likelier these cells are the header.


@dataclasses.dataclass(frozen=True)
class Sheet:
    """A table whose columns have no roles yet.

    Attributes:
        path: `None` for a user's DataFrame.
        frame: The cells, by row number and by position in `header`, since headings may repeat. A
            blank cell is missing. Numbers of a DataFrame or of JSON stay numeric. Other columns
            hold text with the dtype `object`, because pandas's `str` rejects some files' names.
    """

    name: str
    path: Path | None
    header: list[str]
    frame: pd.DataFrame
    delimiter: str | None = None

    def column(self, index: int) -> pd.Series:
        """Returns a column as text, by row number. A blank cell is ""."""
        cells = self.frame[index]
        text = cells if cells.dtype == object else pd.Series(map(str, cells), cells.index, object)
        return text.mask(cells.isna(), "")

    def headings(self, columns: Iterable[int]) -> list[str]:
        """Returns the headings of these columns."""
        return [self.header[index] for index in columns]

    def flags(self, index: int) -> pd.Series:
        """Returns 1 for each cell that is 1, true or yes, 0 for the opposite or a blank, or NaN."""
        cells = self.column(index)
        values = {cell: _FLAGS.get(_ZEROS.sub("", cell.lower())) for cell in set(cells)}
        return cells.map(values).astype(float)

    def has_flags(self, index: int) -> bool:
        """Whether most cells are such. Any others are typos, which are reported by their rows."""
        return bool(self.flags(index).isna().sum() < self.frame[index].count() / 2)


def from_file(path: Path, score: HeaderScore) -> Sheet:
    """Reads a file. Its rows are numbered as a spreadsheet shows them."""
    if path.suffix.lower() == ".jsonl":
        return _from_json_lines(path)
    text = io.StringIO(text_of(path), newline=None)
    header, header_number, delimiter = _find_header(text, score)
    if not any(header):
        raise ValueError(f"{path} is empty.")
    numbers, cells = _read_rows(path, _split_lines(text, delimiter), header, header_number)
    grid = np.array([cell or None for cell in cells], object).reshape(-1, len(header))
    frame = pd.DataFrame(grid, index=numbers, dtype=object)
    return Sheet(str(path), path, header, frame, delimiter)


def is_frame(source: Any) -> bool:
    """Whether this is a pandas DataFrame, or has its interface."""
    return hasattr(source, "iloc") and hasattr(source, "columns")


def from_frame(frame: pd.DataFrame) -> Sheet:
    """Reads a DataFrame. Rows are numbered as `iloc` has them, and a named index is a column."""
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(levels) if levels else frame
    columns = {index: _frame_column(column) for index, (_, column) in enumerate(frame.items())}
    header = [_text(name) for name in frame.columns]
    return Sheet("The DataFrame", None, header, pd.DataFrame(columns))


def _frame_column(column: pd.Series) -> pd.Series:
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "iuf":
        return column.reset_index(drop=True)
    if pd.api.types.infer_dtype(column) in ("floating", "mixed-integer-float"):
        return pd.Series(column.to_numpy(float, na_value=np.nan))
    pairs = zip(column.tolist(), column.isna(), strict=True)
    cells = ["" if is_blank else _text(value) for value, is_blank in pairs]
    return pd.Series([cell or None for cell in cells], dtype=object)


def _text(value: Any) -> str:
    """Writes a value as a CSV file would hold it, and what none could hold as its type."""
    if value is None:
        return ""
    if isinstance(value, str | os.PathLike):
        return names.visible(os.fspath(value)).strip()
    if isinstance(value, list | tuple | set) or (isinstance(value, np.ndarray) and value.ndim == 1):
        return repr([_text(item) for item in value])
    is_content = isinstance(value, bytes | dict | np.ndarray | Image.Image)
    return f"<{type(value).__name__}>" if is_content else str(value)


def _from_json_lines(path: Path) -> Sheet:
    objects = {}
    for number, line in enumerate(io.StringIO(text_of(path), newline=None), 1):
        try:
            if line.strip():
                objects[number] = {**json.loads(line)}
        except (ValueError, TypeError, RecursionError) as error:
            raise ValueError(f"Line {number} of {path} is not a JSON object: {error}.") from None
    sheet = from_frame(pd.DataFrame(list(objects.values()), dtype=object))
    return Sheet(str(path), path, sheet.header, sheet.frame.set_axis(list(objects)))


def _find_header(text: io.StringIO, score: HeaderScore) -> tuple[list[str], int, str]:
    """Returns the header, its row number and the delimiter, and leaves `text` just below it.

    The header is the first line, under any delimiter, that gets the highest score.
    """
    best, best_rank, end = (list[str](), 0, ","), (-1, 0), 0
    for number in range(1, _HEADER_LINES + 1):
        if not (line := text.readline(_HEADER_LENGTH)):
            break
        for delimiter in _DELIMITERS:
            cells = next(_split_lines([line], delimiter))
            points = score(cells)
            # Among lines that score nothing, the widest is the one to show in the error.
            rank = (points, 0 if points else sum(map(bool, cells)))
            if rank > best_rank:
                best, best_rank, end = (cells, number, delimiter), rank, text.tell()
    text.seek(end)
    return best


def _split_lines(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    # Not `pandas.read_csv`: it either refuses a row's surplus empty cells or drops filled ones.
    for cells in csv.reader(lines, delimiter=delimiter, skipinitialspace=True):
        yield [_unescaped(x) if x.startswith(("=", "'")) else x for x in map(str.strip, cells)]


def _unescaped(cell: str) -> str:
    match = _ESCAPED.fullmatch(cell)
    return match[match.lastindex or 0] if match else cell


def _read_rows(
    path: Path, lines: Iterator[list[str]], header: list[str], number: int
) -> tuple[list[int], list[str]]:
    """Returns the numbers of the filled rows below row `number`, and their cells in one list."""
    width = max(index for index, heading in enumerate(header, 1) if heading)
    numbers, flat = [], []  # A list for each row would keep the garbage collector busy.
    try:
        for cells in lines:
            number += 1
            if any(cells[len(header) :]):
                raise ValueError(
                    f"Row {number} of {path} has more cells than the header's {width}: "
                    f"{some(cells, 8)}. Put quotes around a cell that holds the delimiter."
                )
            cells = cells[: len(header)] + [""] * (len(header) - len(cells))
            is_header = cells[:width] == header[:width]  # Concatenated files repeat it.
            if any(cells) and not is_header:
                numbers.append(number)
                flat += cells
    except csv.Error as error:
        raise ValueError(
            f"Cannot read {path} past row {number}: {error}. Is a quote left open?"
        ) from None
    return numbers, flat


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
