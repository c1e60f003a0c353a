"""Reads a table's cells as numbers, with a decimal point or a decimal comma."""

import re

from keras_vit.config import warn
from keras_vit.data.readers.tables import headings
from keras_vit.data.readers.tables.sheets import Sheet

_LARGEST = 1e18  # Its square still fits in float32.
_SPACES = re.compile(r"(?<=\d)[ \u2009\u202f'’](?=\d{3}(?!\d))")


def _form(thousands: str, point: str) -> re.Pattern[str]:
    whole = rf"[1-9]\d{{0,2}}(?:[{thousands}]\d{{3}})+|\d+"
    return re.compile(rf"[-+]?(?:(?:{whole})(?:[{point}]\d*)?|[{point}]\d+)(?:[eE][-+]?\d+)?")


_WITH_POINT, _WITH_COMMA = _form(",", "."), _form(".", ",")


def readings(cell: str) -> tuple[float | None, float | None]:
    """Returns what a cell says if the decimal sign is a point, and if it is a comma."""
    cell = _SPACES.sub("", cell.replace("−", "-"))
    return (
        float(cell.replace(",", "")) if _WITH_POINT.fullmatch(cell) else None,
        float(cell.replace(".", "").replace(",", ".")) if _WITH_COMMA.fullmatch(cell) else None,
    )


def is_numeric(sheet: Sheet, column: int) -> bool:
    """Whether most of a column's filled cells are numbers."""
    filled = [readings(cell) != (None, None) for cell in sheet.column(column) if cell]
    return sum(filled) > len(filled) / 2


def read(sheet: Sheet, column: int) -> list[str]:
    """Returns a column's numbers as Python writes them. A blank cell stays blank."""
    cells = {number: row[column] for number, row in sheet.records if row[column]}
    both = {number: readings(cell) for number, cell in cells.items()}
    heading = sheet.header[column]

    def refuse(problem: str, numbers: list[int], advice: str = "") -> None:
        lines = [f"row {number}: {cells[number]!r}" for number in numbers]
        headings.refuse(sheet.name, f"cells of {heading!r} that {problem}", lines, advice)

    refuse("are not numbers", [n for n, pair in both.items() if pair == (None, None)])
    unclear = [n for n, (a, b) in both.items() if None not in (a, b) and a != b]
    # 1,250 may be either number. A cell such as 1,25 or 1,250.5 settles it for the column.
    signs = {pair.index(None) == 0 for pair in both.values() if None in pair}
    written = {"," in cells[number] for number in unclear}
    if not signs and written == {False}:
        signs = {False}
        if sheet.delimiter == ";":
            warn(f"In {sheet.name}, {cells[unclear[0]]} is read with a decimal point.")
    elif not signs and written == {True} and sheet.delimiter == ";":
        signs = {True}
    elif signs == {True} and False in written and sheet.delimiter != ";":
        signs = set()  # One comma that was typed by hand must not make 1.250 a thousand times more.
    if len(signs) != 1:
        advice = ". Write the numbers with a decimal point, and nothing between the thousands"
        refuse("may have a decimal sign or one for thousands", unclear, advice)

    preferred = (1, 0) if signs == {True} else (0, 1)
    values = {
        number: next(value for side in preferred if (value := pair[side]) is not None)
        for number, pair in both.items()
    }
    refuse(f"are beyond {_LARGEST:g}", [n for n, value in values.items() if abs(value) > _LARGEST])
    return [repr(values[number]) if number in values else "" for number, _ in sheet.records]
