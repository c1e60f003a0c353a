"""Hands a folder, a file or a DataFrame to the reader of its layout, and closes its ledger."""

import dataclasses
import os
from pathlib import Path
from typing import Any, NamedTuple

from keras_vit.data import names
from keras_vit.data.dataset import Dataset
from keras_vit.data.readers import anomalies, archives, coco_index, folders, split_lists
from keras_vit.data.readers.boxes import layouts as box_layouts
from keras_vit.data.readers.boxes import yolo
from keras_vit.data.readers.ledger import Ledger
from keras_vit.data.readers.masks import coco, paired, published, run_lengths
from keras_vit.data.readers.masks.legend import Legend
from keras_vit.data.readers.tables import discovery, label_tables, sheets
from keras_vit.data.readers.tables.headings import Options
from keras_vit.data.readers.tables.sheets import Sheet
from keras_vit.data.targets import Boxes, Masks, Numbers
from keras_vit.images import may_be_image

FOR_LABEL_FILES = "The image folder, the columns and the separator are options of a label file"


class Request(NamedTuple):
    """What the user has said of a source. `data.load` explains each field."""

    options: Options
    images: str | os.PathLike[str] | None
    masks: str | os.PathLike[str] | None
    named: Legend | None
    skip_corrupt: bool
    anomaly_seed: int | None = None  # Set where the classes are to be sorted into normal and not.


def from_frame(frame: Any, request: Request) -> Dataset:
    """Opens a DataFrame."""
    ledger = Ledger(None if request.images is None else as_folder(request.images))
    dataset = _from_tables([(sheets.from_frame(frame), "train")], ledger, request, is_named=True)
    return _closed(dataclasses.replace(dataset, name="DataFrame"), ledger, request)


def from_path(path: Path, request: Request) -> Dataset:
    """Opens a folder, an archive, a label file or a file of COCO's."""
    is_folder = path.is_dir() or archives.is_archive(path)
    if not is_folder and may_be_image(str(path)):
        raise ValueError(
            f"{path} holds an array, not image files. {names.FOR_ARRAYS}"
            if path.suffix.lower() == ".npy"
            else f"{path} is one image. Pass a folder, an archive or a label file."
        )
    if request.masks and (not is_folder or request.images or request.options.is_for_labels):
        raise ValueError("`masks` chooses among a folder's images. A table has `label_column=`.")
    options = request.options
    is_coco = not is_folder and coco_index.is_index(str(path))
    is_yolo = not is_folder and yolo.is_settings(path)
    if (is_coco or is_yolo) and not options.holds(Boxes) and not (is_coco and options.holds(Masks)):
        or_masks = ' or `task="segmentation"`' if is_coco else ""
        raise ValueError(f'{path} describes objects. Pass `task="detection"`{or_masks} (--task).')
    folder = as_folder(path) if is_folder else yolo.folder_of(path) if is_yolo else path.parent
    if is_coco and folder.name.lower() == "annotations":  # It lies beside the images' folders.
        folder = folder.parent
    ledger = Ledger(folder if request.images is None else as_folder(request.images))
    if options.split_column == "":
        split_lists.ignore(ledger)
    with run_lengths.long_cells(options.holds(Masks)):
        if is_folder or is_yolo:
            own = ledger if request.images is None else Ledger(folder)
            dataset = _from_folder(own, ledger, request, path if is_yolo else None)
        elif is_coco and options.holds(Boxes):
            dataset = box_layouts.from_coco(path, ledger, request.skip_corrupt)
        elif is_coco:
            dataset = coco.load([str(path)], ledger, request.named, request.skip_corrupt)
        else:
            table = [(sheets.from_file(path, options.score), "train")]
            dataset = _from_tables(table, ledger, request, is_named=True)
    return _closed(dataclasses.replace(dataset, name=path.name), ledger, request)


def _closed(dataset: Dataset, ledger: Ledger, request: Request) -> Dataset:
    if request.anomaly_seed is not None:
        dataset = anomalies.of_classes(dataset, ledger, request.anomaly_seed)
    ledger.close()
    return dataset


def _from_folder(own: Ledger, ledger: Ledger, request: Request, yaml: Path | None) -> Dataset:
    """`own` is the folder that was given, and `ledger` that of the images, which may be another."""
    options = request.options
    if options.holds(Boxes):
        named = request.named and request.named.names
        return box_layouts.from_folder(own, ledger, options, named, request.skip_corrupt, yaml)
    is_for_anomalies = request.anomaly_seed is not None
    if is_for_anomalies and options.label_column == "" and own is ledger:
        dataset = anomalies.from_folder(ledger, request.skip_corrupt, has_labels=False)
        return discovery.reconciled(
            dataset, ledger, dataclasses.replace(options, label_column=None)
        )
    is_wanted = own is not ledger or options.is_for_labels
    if options.holds(Masks):
        if not is_wanted and (sides := _masks_in_files(ledger, request)):
            dataset = paired.load(ledger, sides, request.skip_corrupt)
            return discovery.reconciled(dataset, ledger, options)
        if options.layout in (None, "coco") and (indices := coco_index.files_in(own)):
            dataset = coco.load(indices, ledger, request.named, request.skip_corrupt)
            return discovery.reconciled(dataset, ledger, options)
        if options.layout == "coco":
            raise ValueError(f"{own.root} has no JSON file of images, categories and annotations.")
        if options.layout != "folders" and (tables := run_lengths.tables_in(own, options)):
            return _from_tables(tables, ledger, request, is_named=False)
    if found := discovery.tables(own, options, is_wanted):
        tables = [(sheets.from_file(file, options.score), split) for file, split in found.items()]
        return _from_tables(tables, ledger, request, is_named=False)
    if is_wanted:
        raise ValueError(f"{FOR_LABEL_FILES}, and {own.root} has none with those columns.")
    if options.holds(Masks):
        raise ValueError(f"{own.root} has no masks. {paired.LAYOUT}")
    if options.holds(Numbers):
        raise ValueError(f"{own.root} has no table with each image's file and its numbers.")
    if is_for_anomalies:
        dataset = anomalies.from_folder(ledger, request.skip_corrupt, has_labels=True)
    else:
        dataset = folders.load(ledger, request.skip_corrupt, is_chosen=options.layout == "folders")
    return discovery.reconciled(dataset, ledger, options)


def _masks_in_files(ledger: Ledger, request: Request) -> paired.Sides | None:
    """Recognises a published layout, or else masks by their names, or else by their pixels."""
    if request.options.layout == "coco":
        return None
    if request.masks:
        sides = paired.by_names(ledger, request.named, ledger.matching(os.fspath(request.masks)))
        return sides._replace(lists=published.voc_lists(ledger), is_chosen=True)
    for reader in (published.voc, published.cityscapes, published.ade20k):
        if known := reader(ledger, request.named):
            return known
    sides = paired.by_names(ledger, request.named)
    if not (sides.masks and sides.photos):
        sides = paired.by_appearance(ledger, request.named)
    if sides.masks and request.options.layout is None:
        way_out = 'Choose with `layout="folders"` or `layout="coco"` (--data-layout).'
        ledger.refuse(coco_index.files_in(ledger), "masks, and also COCO's annotations", way_out)
    return sides if sides.masks else None


def _from_tables(
    tables: list[tuple[Sheet, str]], ledger: Ledger, request: Request, is_named: bool
) -> Dataset:
    """Only a table that the user has named may point outside the images' folder."""
    options, named, skip_corrupt = request.options, request.named, request.skip_corrupt
    if request.anomaly_seed is not None:
        ledger.use("masks", anomalies.mask_files(ledger))
    if options.holds(Boxes):
        return box_layouts.from_tables([tables[0][0]], ledger, options, skip_corrupt, is_named)
    has_runs = options.holds(Masks) and run_lengths.columns_in(tables[0][0], options)
    reader = run_lengths if has_runs else label_tables
    return reader.load(tables, ledger, options, skip_corrupt, is_named, named)


def as_folder(given: str | os.PathLike[str]) -> Path:
    """Returns the folder with a data set's files, having unpacked it if it is an archive."""
    path = Path(given).expanduser().absolute()
    if path.is_dir():
        return folders.unwrapped(path)
    if path.is_file() and archives.is_archive(path):
        return folders.unwrapped(archives.unpack(path), is_archive=True)
    raise FileNotFoundError(f"There is no folder or archive at {path}.")
