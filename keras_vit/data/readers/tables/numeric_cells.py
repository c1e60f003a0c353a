"""Reads a table's cells as numbers, with a decimal point or a decimal comma."""

import re

import numpy as np
import pandas as pd

from keras_vit.data.readers.tables import headings
from keras_vit.data.readers.tables.sheets import Sheet

_LARGEST = 1e18  # Its square still fits in float32.
_THOUSANDS_SPACE = re.compile(r"(?<=\d)[ \u2009\u202f'’](?=\d{3}(?!\d))")


def _pattern(thousands: str, point: str) -> re.Pattern[str]:
    whole = rf"[1-9]\d{{0,2}}(?:[{thousands}]\d{{3}})+|\d+"
    return re.compile(rf"[-+]?(?:(?:{whole})(?:[{point}]\d*)?|[{point}]\d+)(?:[eE][-+]?\d+)?")


_WITH_POINT, _WITH_COMMA = _pattern(",", "."), _pattern(".", ",")


def is_numeric(sheet: Sheet, column: int) -> bool:
    """Whether most of a column's filled cells are numbers."""
    return _readings(sheet, column).notna().any(axis=1).mean() > 0.5


def read(sheet: Sheet, column: int, decimal: str | None) -> list[float | None]:
    """Returns a column's numbers, with `None` for a blank cell. `decimal` is the user's sign."""
    cells, readings = sheet.frame[column].dropna(), _readings(sheet, column)

    def refuse(problem: str, is_faulty: pd.Series, advice: str = "") -> None:
        lines = [f"row {number}: {str(cell)!r}" for number, cell in cells[is_faulty].items()]
        problem = f"cells of {sheet.header[column]!r} that {problem}"
        headings.refuse(sheet.name, problem, lines, advice)

    refuse("are not numbers", readings.isna().all(axis=1))
    values = readings["."].fillna(readings[","])
    is_ambiguous = readings.notna().all(axis=1) & (readings["."] != readings[","])
    if is_ambiguous.any():
        sign = decimal or _decimal_sign(sheet, readings, cells[is_ambiguous].tolist())
        if sign is None:
            advice = '. Give the decimal sign as `decimal="."` or `decimal=","` (--decimal)'
            refuse("may have a decimal sign or one for thousands", is_ambiguous, advice)
        values = readings[sign].fillna(values)
    refuse(f"are beyond {_LARGEST:g}", values.abs() > _LARGEST)
    return list(map(values.to_dict().get, sheet.frame.index))


def _readings(sheet: Sheet, column: int) -> pd.DataFrame:
    """Returns each filled cell's value under the decimal signs "." and ",", or NaN if none."""
    cells = sheet.frame[column].dropna()
    if cells.dtype == object:
        return pd.DataFrame(map(_parse, cells), cells.index, columns=[".", ","], dtype=float)
    values = cells.astype(float).where(np.isfinite)
    return pd.DataFrame({".": values, ",": values})


def _parse(cell: str) -> tuple[float, float]:
    cell = _THOUSANDS_SPACE.sub("", cell.replace("−", "-"))
    return (
        float(cell.replace(",", "")) if _WITH_POINT.fullmatch(cell) else np.nan,
        float(cell.replace(".", "").replace(",", ".")) if _WITH_COMMA.fullmatch(cell) else np.nan,
    )


def _decimal_sign(sheet: Sheet, readings: pd.DataFrame, ambiguous: list[str]) -> str | None:
    """Decides whether cells such as 1,250 have decimals or thousands. `None` if nothing tells."""
    # A cell that only one sign can read, such as 1,25 or 1,250.5, is evidence for that sign.
    evidence = {sign for sign, other in (".,", ",.") if readings[other].isna().any()}
    # Spreadsheets save semicolons where commas are decimal. Elsewhere, one comma that was typed by
    # hand must not turn 1.250 into 1250.
    if evidence == {","} and sheet.delimiter != ";" and any("." in cell for cell in ambiguous):
        return None
    return evidence.pop() if len(evidence) == 1 else None
