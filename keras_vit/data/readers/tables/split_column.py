"""Reads the column that puts each row into the training, the validation or the test split."""

import re
from collections.abc import Collection

from keras_vit.config import note, some, warn
from keras_vit.data import names
from keras_vit.data.readers.tables import headings
from keras_vit.data.readers.tables.headings import key
from keras_vit.data.readers.tables.sheets import Sheet

_USUAL = ("split", "subset", "partition", "set", "dataset")
_FLAG = re.compile(r"(?:is|in|for|use)?(train|val|test)(?:ing|id|idation)?(?:img|image|set)?")
_ABOUT_SPLITS = re.compile(rf"{_FLAG.pattern}|.*(?:split|partition|subset|fold)|phase")
_NUMBERS = {"0": 0, "1": 1, "2": 2, "false": 0, "true": 1, "no": 0, "yes": 1}
# The splits that 0 and 1 mean in a column such as "is_train", "is_valid" or "is_test".
_BY_FLAG = {"train": ("test", "train"), "val": ("train", "validation"), "test": ("train", "test")}


def is_about_splits(heading: str) -> bool:
    """Whether a heading such as "is_valid" or "fold" keeps its column from being a class."""
    return bool(_ABOUT_SPLITS.fullmatch(key(heading))) and key(heading) != "train"  # A vehicle.


def find(sheet: Sheet, given: str | None, taken: Collection[int | None]) -> int | None:
    """Returns the split column, and warns of another that may be one."""
    if given is not None:
        return headings.find(sheet, "split", given) if given else None
    # A column called "set" or "dataset" may hold something else.
    first_row = zip(sheet.header, sheet.frame.iloc[0], strict=True)
    with_splits = {key(heading) for heading, cell in first_row if names.split_named(str(cell))}
    usual = [name for name in _USUAL if name == "split" or name in with_splits]
    if (found := headings.find(sheet, "split", None, usual)) is not None:
        return found

    certain, likely = [], []
    for index, heading in enumerate(sheet.header):
        cells = [] if index in taken else sheet.frame[index].unique()
        splits = {names.split_named(str(cell)) for cell in cells} if len(cells) < 10 else set()
        is_fold = key(heading).endswith("fold")
        if len(splits) > 1 and None not in splits:
            certain.append(index)
        elif len(splits) > 2 or (len(cells) > 1 and is_about_splits(heading) and not is_fold):
            likely.append(index)
    if len(certain) == 1:
        return certain[0]
    if candidates := [sheet.header[index] for index in certain or likely]:
        warn(
            f"{sheet.name} may have its splits in {some(candidates)}, which is ignored. Pass "
            f'`split_column="{candidates[0]}"` (--split-column) to use it, or "" if it is no such.'
        )
    return None


def read(sheet: Sheet, index: int, is_named: bool) -> list[str | None]:
    """Returns each row's split. Numbers and flags count only in a column that the user names."""
    heading, cells = sheet.header[index], sheet.column(index)
    meanings = {cell: names.split_named(cell) for cell in set(cells)}
    numbers = {cell: _NUMBERS.get(cell.lower().removesuffix(".0"), -1) for cell in meanings}
    flag = _FLAG.fullmatch(key(heading))
    if is_named and flag and set(numbers.values()) <= {0, 1}:
        meanings = {cell: _BY_FLAG[flag[1]][number] for cell, number in numbers.items()}
    elif is_named and set(numbers.values()) == {0, 1, 2}:
        meanings = {cell: ("train", "validation", "test")[n] for cell, n in numbers.items()}
    faults = [
        f"row {number}: {cell!r} is not train, validation or test"
        for number, cell in cells.items()
        if meanings[cell] is None
    ]
    advice = (
        f'. With `split_column="{heading}"` (--split-column), 0, 1 and 2 mean train, validation '
        'and test, and with "" the column is ignored. Replace other values with those names'
    )
    headings.refuse(sheet.name, "rows whose split cannot be read", faults, advice)
    aliases = [f"{cell} is {split}" for cell, split in sorted(meanings.items()) if cell != split]
    note(f"The splits are in {heading!r}{': ' if aliases else ''}{', '.join(aliases)}.")
    return [meanings[cell] for cell in cells]
