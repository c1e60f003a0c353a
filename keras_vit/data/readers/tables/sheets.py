"""A table as text, from a delimited file, from JSON Lines or from a pandas DataFrame."""

import json
import numbers
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from keras_vit.data import names
from keras_vit.data.readers.tables import delimited


class Sheet(NamedTuple):
    """A header, and rows with their numbers. A DataFrame has no path."""

    name: str
    path: Path | None
    header: list[str]
    records: list[delimited.Row]
    delimiter: str | None = None

    def column(self, index: int) -> list[str]:
        """Returns a column's cells."""
        return [cells[index] for _, cells in self.records]


def from_file(path: Path, score: Callable[[list[str]], int]) -> Sheet:
    """Reads a file. `score` rates a line of delimited text as the header."""
    if path.suffix.lower() != ".jsonl":
        header, records, delimiter = delimited.read(path, score)
        return Sheet(str(path), path, header, list(records), delimiter)
    objects = {}
    for number, line in enumerate(delimited.text_of(path).split("\n"), 1):
        try:
            if line.strip():
                objects[number] = {**json.loads(line)}
        except (ValueError, TypeError, RecursionError) as error:
            raise ValueError(f"Line {number} of {path} is not a JSON object: {error}.") from None
    header = list(dict.fromkeys(key for fields in objects.values() for key in fields))
    rows = [(n, [_text(fields.get(key)) for key in header]) for n, fields in objects.items()]
    return Sheet(str(path), path, header, rows)


def is_frame(source: Any) -> bool:
    """Whether this is a pandas DataFrame. pandas is not imported to find out."""
    return hasattr(source, "iloc") and hasattr(source, "columns")


def from_frame(frame: Any) -> Sheet:
    """Reads a DataFrame. Rows are numbered as `iloc` has them, and a named index is a column."""
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(levels) if levels else frame
    columns = []
    for _, column in frame.items():
        pairs = zip(column.tolist(), column.isna().tolist(), strict=True)
        columns.append(["" if is_blank else _text(value) for value, is_blank in pairs])
    rows = [(number, list(cells)) for number, cells in enumerate(zip(*columns, strict=True))]
    return Sheet("The DataFrame", None, [_text(name) for name in frame.columns], rows)


def _text(value: Any) -> str:
    """Writes a value as a CSV file would hold it, and what none could hold as its type."""
    if isinstance(value, str | os.PathLike):
        return names.visible(os.fspath(value)).strip()
    if value is None or isinstance(value, numbers.Number):
        return "" if value is None else str(value)
    if isinstance(value, list | tuple | set) or (isinstance(value, np.ndarray) and value.ndim == 1):
        return repr([_text(item) for item in value])
    is_content = isinstance(value, bytes | dict | np.ndarray | Image.Image)
    return f"<{type(value).__name__}>" if is_content else str(value)
