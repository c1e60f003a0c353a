"""Decides which tables in a folder hold its labels, if any do."""

import re
from pathlib import Path

from keras_vit.config import noting, some
from keras_vit.data import names
from keras_vit.data.dataset import Dataset
from keras_vit.data.readers import folders
from keras_vit.data.readers.ledger import Ledger
from keras_vit.data.readers.tables import columns, listings, sheets, side_tables
from keras_vit.data.readers.tables.headings import ColumnError, Options
from keras_vit.data.readers.tables.image_lookup import Files

_NAMED_FOR_LABELS = re.compile(r"label|truth", re.IGNORECASE)


def tables(ledger: Ledger, options: Options, is_wanted: bool) -> dict[Path, str]:
    """Returns the label files with their splits. Unless they are wanted, class folders come first.

    Those at the top of the folder come before any that lie deeper, as in each split's folder.
    """
    if options.layout not in (None, "table") or not (paths := side_tables.unexplained(ledger)):
        return {}
    is_wanted = is_wanted or options.is_for_labels or options.task is not None
    has_classes = not is_wanted and folders.has_classes(ledger)
    if has_classes and not options.is_given:
        return {}
    faults: dict[Path, ValueError] = {}
    at_top = [x for x in paths if x.parent == ledger.root and _has_labels(x, options, faults)]
    deeper = (x for x in paths if x.parent != ledger.root and _has_labels(x, options, faults))
    found = at_top or list(deeper)
    for path, fault in faults.items() if not found else ():
        if is_wanted:
            raise fault
        if _NAMED_FOR_LABELS.search(path.name) and not has_classes:
            raise ValueError(f'{fault} To do without it, pass `layout="folders"` (--data-layout).')
    splits = {path: _split_of(path, ledger) for path in found}
    if len(at_top) != 1 and None in splits.values():
        files = Files(ledger)  # A table with an id and a label may just list the classes.
        of_images = {x: splits[x] for x in found if splits[x] or _lists_images(x, files)}
        if of_images or not is_wanted:
            splits = of_images
    if len(splits) == 1:  # A lone test.csv is all the data there is.
        return dict.fromkeys(splits, "train")
    if len(set(splits.values()) - {None}) < len(splits):
        several = some([ledger.name(str(path)) for path in splits])
        raise ValueError(
            f"{ledger.root} has several label files: {several}. Pass the path of the one to use."
        )
    return {path: split for path, split in splits.items() if split}


def reconciled(dataset: Dataset, ledger: Ledger, options: Options) -> Dataset:
    """Accounts for the tables of a data set whose labels came from its folders or its masks."""
    side_tables.check_unreadable(dataset, ledger, options)
    if not side_tables.unexplained(ledger) and not options.is_given:
        return dataset
    return side_tables.reconcile(dataset, Files(ledger), options, [])


def _lists_images(path: Path, files: Files) -> bool:
    sheet = listings.read(path, files)
    return sheet is not None and listings.file_column(sheet, files) is not None


def _split_of(path: Path, ledger: Ledger) -> str | None:
    return names.split_in(path.stem) or names.split_among(ledger.files[str(path)][:-1])


def _has_labels(path: Path, options: Options, faults: dict[Path, ValueError]) -> bool:
    """Whether a table has files and labels. If not, `faults` gets the reason."""
    sheet = None
    try:
        with noting():  # It is read again if it is used.
            sheet = sheets.from_file(path, options.score)
            table = columns.read(sheet, options.present_in(sheet), bool)
            return bool(table.labels) or options.label_columns == [""]
    except ValueError as error:
        faults[path] = error
        return sheet is not None and not sheet.frame.empty and not isinstance(error, ColumnError)
