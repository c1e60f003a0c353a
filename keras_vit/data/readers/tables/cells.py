"""Whether a label file's cells hold one label each, or several."""

import ast
import contextlib
import re
from collections import Counter

from keras_vit.config import some, warn
from keras_vit.data import names
from keras_vit.data.readers.tables import headings
from keras_vit.data.readers.tables.columns import Table
from keras_vit.images import is_named_as_image

Labels = tuple[str, ...]
_NUMBER = re.compile(r"[-+]?\d*[.,]?\d+(e[-+]?\d+)?", re.IGNORECASE)
_NO_NUMBER = re.compile(r"nan|n/?a|null|-?inf|[-?]", re.IGNORECASE)
_FORMULA_ERROR = re.compile(r"#(N/A|NAME\?|(DIV/0|REF|VALUE|NUM|NULL)!)")
_AS_THEY_ARE = 'To make each value a class, pass `label_separator=""` (--label-separator).'


def parse(tables: list[Table], separator: str | None) -> tuple[dict[str, Labels], bool]:
    """Returns the labels in each distinct cell, and whether the cells are lists of labels."""
    tables = [table for table in tables if len(table.labels) == 1]
    cells = {cell for table in tables for cell in table.sheet.column(table.labels[0])}
    if not separator and all(re.fullmatch(r"(-?\d+(\.0+)?)?", cell) for cell in cells):
        # pandas writes the class 1 as 1.0 once its column has had a blank.
        return {cell: _parts(cell.partition(".")[0], "") for cell in cells}, False
    if separator is None:
        _refuse_files(cells - {""}, tables[0])
        lists = {cell: _as_list(cell) for cell in cells}
        if any(lists.values()) and None not in lists.values():
            _refuse_vectors([labels for labels in lists.values() if labels], tables[0])
            return {cell: tuple(sorted(set(x or ()))) for cell, x in lists.items()}, True
        separator = _separator(cells - {""}, tables)
        if not separator:
            _refuse_measurements(cells - {""}, tables)
    return {cell: _parts(cell, separator) for cell in cells}, bool(separator)


def check_classes(source: str, class_names: list[str]) -> None:
    """Refuses classes that may be one, typed or exported in two ways, or that may mean "none"."""
    spellings: dict[str, str] = {}
    pairs = [(spellings.setdefault(names.loose(x).rstrip(".\0"), x), x) for x in class_names]
    if twins := [(first, name) for first, name in pairs if first != name]:
        raise ValueError(
            f"{source} has labels that differ only in case or typography: {some(twins)}. Spell "
            f"each class in one way. {_AS_THEY_ARE}"
        )
    numbers = [name for name in class_names if name.isdecimal()]
    others = [name for name in class_names if not name.isdecimal()]
    blanks = list(filter(_FORMULA_ERROR.fullmatch, others))
    is_minus_one = others == ["-1"] and len(numbers) > 2  # Beside just 0 and 1, it is a grade.
    if is_minus_one or (numbers and all(map(_NO_NUMBER.fullmatch, others))):
        blanks = others
    if blanks:
        raise ValueError(
            f"{source} has labels that may stand for a blank: {some(blanks)}. If they do, remove "
            f"their rows. {_AS_THEY_ARE}"
        )


def warn_of_many_classes(source: str, classes: int, images: int) -> None:
    """Nearly every image has a class to itself where the labels are names or numbers."""
    if classes > max(20, images / 2):
        warn(
            f"The labels of {source} give {classes:,} classes for {images:,} images, so they may "
            f"be names or measurements. Name another column with {headings.option('label')}. For "
            'numbers, pass `task="regression"` (--task).'
        )


def _refuse_files(cells: set[str], table: Table) -> None:
    if all(map(is_named_as_image, cells)):
        raise ValueError(
            f"The labels of {table.sheet.name} name images, such as {min(cells)!r}. If those are "
            f'masks, pass `task="segmentation"` (--task). {_AS_THEY_ARE}'
        )


def _refuse_vectors(lists: list[Labels], table: Table) -> None:
    values = {item.lower().removesuffix(".0") for items in lists for item in items}
    is_one_length = len(set(map(len, lists))) == 1 and len(lists[0]) > 1
    if is_one_length and (values <= {"0", "1"} or values <= {"false", "true"}):
        raise ValueError(
            f"The labels of {table.sheet.name} are lists of zeros and ones. Give each class a "
            "column of its own, or list the names of each image's classes."
        )


def _refuse_measurements(cells: set[str], tables: list[Table]) -> None:
    """A few decimals may be grades. Many are a quantity, of which each value would be a class."""
    rows = sum(len(table.sheet.frame) for table in tables)
    is_many = len(cells) > 20 or len(cells) > max(5, rows / 2)
    if is_many and sum(map(bool, map(_NUMBER.fullmatch, cells))) > 0.9 * len(cells):
        raise ValueError(
            f"The labels of {tables[0].sheet.name} are {len(cells):,} different decimals, such as "
            f"{some(sorted(cells)[:3])}, so they look like measurements and not classes. To "
            'predict them, pass `task="regression"` (--task). Or name another column with '
            f"{headings.option('label')}, or put them into ranges. {_AS_THEY_ARE}"
        )


def _parts(cell: str, separator: str) -> Labels:
    parts = cell.split(separator) if separator else [cell]
    return tuple(sorted({part.strip() for part in parts} - {""}))


def _as_list(cell: str) -> Labels | None:
    """pandas writes a list as Python does: ['cat', 'dog']."""
    if cell.startswith("[") and cell.endswith("]"):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            items = ast.literal_eval(cell)
            if all(isinstance(item, str | int) for item in items):
                return tuple(filter(None, (str(item).strip() for item in items)))
    return None if cell else ()


def _separator(cells: set[str], tables: list[Table]) -> str:
    """Returns what separates a cell's labels, or "" if each cell is one. Refuses if in doubt.

    Commas and spaces need more evidence, since they are also found inside one label, as in
    "golden retriever".
    """
    heading = headings.key("".join(tables[0].headings))
    is_plural = heading in headings.PLURAL
    for separator in "|;, ":
        lists = {cell: parts for cell in cells if len(parts := _parts(cell, separator)) > 1}
        if not lists:
            continue
        counts = Counter(part for cell in cells for part in _parts(cell, separator))
        # Two signs of a list: all its parts are labels elsewhere, or one recurs in another cell.
        of_labels = [cell for cell, parts in lists.items() if cells.issuperset(parts)]
        recurring = [cell for cell, parts in lists.items() if any(counts[x] > 1 for x in parts)]
        all_of_labels = len(of_labels) == len(lists)
        if separator == " ":
            is_certain = is_plural and all_of_labels
            may_be_tags = len(cells) > len(counts) or heading == "tags"
            ambiguous = of_labels or (recurring if may_be_tags else [])
        elif separator == ",":
            is_certain, ambiguous = all_of_labels or (is_plural and bool(recurring)), recurring
        else:
            is_certain, ambiguous = all_of_labels or is_plural, list(lists)
        if is_certain:
            return separator
        if ambiguous:
            cell = min(ambiguous)
            name, number = next(
                (table.sheet.name, number)
                for table in tables
                for number, labels in table.sheet.column(table.labels[0]).items()
                if labels == cell
            )
            raise ValueError(
                f"Row {number} of {name} has {cell!r}, which may be one label or several. "
                f'Pass `label_separator="{separator}"` (--label-separator) for several, or "" '
                "for one."
            )
    return ""
