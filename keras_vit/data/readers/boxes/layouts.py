"""Tells in which format a data set has its boxes, and opens it."""

from pathlib import Path

from keras_vit.config import some
from keras_vit.data.dataset import Dataset
from keras_vit.data.readers import coco_index
from keras_vit.data.readers.boxes import annotations, coco, table, voc, yolo
from keras_vit.data.readers.ledger import Ledger
from keras_vit.data.readers.tables import discovery, side_tables
from keras_vit.data.readers.tables.headings import Options
from keras_vit.data.readers.tables.image_lookup import Files
from keras_vit.data.readers.tables.sheets import Sheet


def from_folder(
    own: Ledger,
    ledger: Ledger,
    options: Options,
    class_names: list[str] | None,
    skip_corrupt: bool,
    settings: Path | None = None,
) -> Dataset:
    """`own` is the folder that was given, and `ledger` that of the images, which may be another.

    `settings` is a data.yaml, if that is what was given.
    """
    ledger.files |= {path: parts for path, parts in own.files.items() if path not in own.images}
    wanted = "yolo" if settings else options.layout or ("table" if options.is_for_labels else None)
    finders = {"coco": coco_index.files_in, "voc": voc.files_in, "yolo": yolo.files_in}
    paths = {name: find(ledger) for name, find in finders.items() if wanted in (None, name)}
    sheets = table.tables_in(ledger, options) if wanted in (None, "table") else []
    present = [name for name, found in (*paths.items(), ("table", sheets)) if found]
    if not present:
        raise ValueError(
            f"{own.root} has no boxes{f' in the layout {wanted!r}' if wanted else ''}. They may be "
            "in COCO's JSON, in Pascal VOC's XML, in YOLO's text files, or in a table with a "
            "header such as file, label, xmin, ymin, xmax, ymax."
        )
    if present[1:]:
        raise ValueError(
            f"{own.root} has boxes in several formats: {some(present)}. Choose one with `layout=` "
            "(--data-layout)."
        )
    if class_names and present != ["yolo"]:
        raise ValueError(f"`class_names` is for YOLO's numbers, but {own.root} names its classes.")
    if sheets:
        return from_tables(sheets, ledger, options, skip_corrupt, is_named=False)
    if wanted:
        rivals = table.tables_in(ledger, options)
        ledger.leave_out("boxes in another format", [sheet.name for sheet in rivals])
    if present == ["coco"]:
        labels = coco.read(paths["coco"], ledger)
    elif present == ["voc"]:
        labels = voc.read(paths["voc"], ledger)
    else:
        labels = yolo.read(paths["yolo"], ledger, class_names, str(settings) if settings else None)
    if options.split_column == "":
        labels = labels._replace(splits=dict.fromkeys(labels.annotations, "train"))
    dataset = annotations.dataset_of(labels, ledger, skip_corrupt)
    return discovery.reconciled(dataset, ledger, options)


def from_coco(path: Path, ledger: Ledger, skip_corrupt: bool) -> Dataset:
    """Opens one file of COCO's."""
    return annotations.dataset_of(coco.read([str(path)], ledger), ledger, skip_corrupt)


def from_tables(
    sheets: list[Sheet], ledger: Ledger, options: Options, skip_corrupt: bool, is_named: bool
) -> Dataset:
    """Only a table that the user has named may point outside the images' folder."""
    files = Files(ledger)
    labels, located = table.read(sheets, files, options, is_named)
    dataset = annotations.dataset_of(labels, ledger, skip_corrupt)
    return side_tables.reconcile(dataset, files, options, located)
