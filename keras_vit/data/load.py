"""`data.load`: recognises a source, and gives it a validation split if it has none."""

import dataclasses
import os
import re
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from keras_vit.config import CLASSIFIERS, checks, noting
from keras_vit.data import names
from keras_vit.data.dataset import Dataset
from keras_vit.data.readers import disk, tfds
from keras_vit.data.readers.masks import legend
from keras_vit.data.readers.tables import sheets
from keras_vit.data.readers.tables.headings import Options
from keras_vit.data.sources.arrays import ImageArray
from keras_vit.data.splits import Split
from keras_vit.data.targets import TARGETS, Classes
from keras_vit.data.validation import with_validation


class _Default(str):
    """A default argument, which `is` tells from the same word that a user has passed."""


SAMPLE = _Default("sample")
_SPATIAL = ["segmentation", "detection"]
# Each layout's tasks, unless it suits any.
_LAYOUTS = {
    "folders": [],
    "table": [],
    "coco": _SPATIAL,
    "voc": ["detection"],
    "yolo": ["detection"],
}
_TFDS_NAME = re.compile(r"[a-z]\w*(/[\w.=,+-]+)?(:[\d.*]+)?")


def load(
    source: Any = SAMPLE,
    *,
    validation_fraction: float = 0.1,
    seed: int = 0,
    data_dir: str | os.PathLike[str] | None = None,
    skip_corrupt: bool = False,
    images: str | os.PathLike[str] | None = None,
    file_column: str | None = None,
    label_column: str | Sequence[str] | None = None,
    split_column: str | None = None,
    label_separator: str | None = None,
    group_column: str | None = None,
    task: str | None = None,
    class_names: Any = None,
    masks: str | os.PathLike[str] | None = None,
    layout: str | None = None,
    decimal: str | None = None,
) -> Dataset:
    """Opens a data set. Printing it shows what was understood. Images stay on disk.

    Args:
        source: A folder of class folders, perhaps under train, validation and test; a folder
            of unlabelled images; a label file in CSV, TSV or JSON Lines; a folder of images with
            masks or boxes, a JSON file of COCO's, or YOLO's data.yaml; a zip or tar archive of any
            of these; a pandas DataFrame, which is read as a label file is and keeps its order; a
            TFDS name; or "sample", a little of Fashion-MNIST. A name that you pass means your own
            folder or file, if you have one of that name.
        validation_fraction: The share of each class that is held out where the source has no
            validation split. With 0, none is.
        seed: Decides which images are held out.
        data_dir: Where TFDS keeps its files.
        skip_corrupt: Whether images that are damaged or missing are left out, and recorded in
            the result's `skipped`. By default they are an error.
        images: The folder or archive with a label file's images. By default, the file's folder.
            A DataFrame needs none if it holds paths.
        file_column: The heading of a label file's file names, if it is not a usual one.
        label_column: The same for its labels or its masks, or the headings of a 0/1 column for
            each class, or those of the numbers to predict. With "", the images have no labels.
            For the other tasks it may also name a TFDS data set's features.
        split_column: The same for its splits. With "", no column or path gives any.
        label_separator: What stands between the labels of an image that has several, such as
            " ". Its rows are then merged too. With "", each cell is one label.
        group_column: The heading of a patient, a video or such. A group's images stay on one
            side of the validation split, and of every fold. By default it is a column that is
            plainly called so. With "", none is used.
        task: "regression" reads the labels as numbers, "segmentation" as masks and "detection" as
            boxes. "anomaly" trains on the normal images, and tests on any others. By default the
            labels are classes, and the data says whether that is "classification" or "multi_label".
        class_names: The classes of masks or of YOLO's numbers, in place of a classes.txt: such a
            file's path, a list of names, or a dict of each name's value or colour.
        masks: Which images are the masks, where that is unclear: a folder's name or path, or a
            pattern such as "*_gt.png".
        layout: Where the labels are, if a folder could be read in several ways: "folders" (which
            are the classes, or hold the masks), "table", "coco", "voc" or "yolo".
        decimal: The decimal mark of a label file's numbers, "." or ",", where it is unclear.

    Example:
        >>> sample = load("sample")
        >>> len(sample.train), len(sample.validation), len(sample.test)
        (1000, 100, 500)
    """
    checks.rate("validation_fraction", validation_fraction)
    checks.integer("seed", seed, 0)
    checks.flag("skip_corrupt", skip_corrupt)
    if task is not None:
        checks.choice("task", task, TARGETS)
    if layout is not None:
        checks.choice("layout", layout, _LAYOUTS)
    for name, value, tasks in (
        ("class_names", class_names, _SPATIAL),
        ("masks", masks, ["segmentation"]),
        (f'layout="{layout}"', layout, _LAYOUTS.get(layout or "")),
    ):
        if value is not None and tasks and task not in tasks:
            raise ValueError(f'`{name}` needs `task="{tasks[0]}"` (--task).')
    columns = (file_column, label_column, split_column, label_separator, group_column)
    has_classes = task in (*CLASSIFIERS, "anomaly")
    options = Options(*columns, task=None if has_classes else task, decimal=decimal, layout=layout)
    if options.task and (label_separator or label_column == ""):
        raise ValueError(f"For {task}, each image has one cell in each column of labels.")
    with noting() as notes:
        named = None if class_names is None else legend.given(class_names)
        request = disk.Request(options, images, masks, named, skip_corrupt)
        if task == "anomaly":
            request = request._replace(anomaly_seed=seed)
        dataset = _open(source, request, data_dir)
        if task in CLASSIFIERS:
            _settle_labels(dataset, several=task == "multi_label")
        dataset = with_validation(dataset, validation_fraction, seed)
    return dataclasses.replace(dataset, notes=tuple(notes))


def _settle_labels(dataset: Dataset, several: bool) -> None:
    """Holds the data to one class for each image, or lets it have several though none has yet."""
    if dataset.multi_label and not several:
        raise ValueError(
            f'{dataset.name} has several labels for an image. Use `task="multi_label"`.'
        )
    for split in dataset.splits.values():
        if several and isinstance(split.targets, Classes):
            split.targets = split.targets.as_tags()


def _open(source: Any, request: disk.Request, data_dir: tfds.Location) -> Dataset:
    if sheets.is_frame(source):
        return disk.from_frame(source, request)
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            f"`source` must be a path, a pandas DataFrame or a TFDS name. Received a "
            f"{type(source).__name__}. Arrays, lists of files and tf.data sets go straight to "
            "`data.prepare`."
        )
    path = Path(source).expanduser()
    if source is not SAMPLE and source and path.exists() and not _is_run_named_after(source):
        return disk.from_path(Path(os.path.abspath(path)), request)
    if not isinstance(source, str) or not _TFDS_NAME.fullmatch(source):
        raise FileNotFoundError(f"There is no folder or file at {os.fspath(source)!r}.")
    options, named = request.options, request.named
    of_tables = dataclasses.replace(options, label_column=None) if options.task else options
    if request.images is not None or of_tables.is_given:
        raise ValueError(f"{disk.FOR_LABEL_FILES}, and there is none at {source!r}.")
    if request.anomaly_seed is not None:
        raise FileNotFoundError(f"Anomalies are read from files, and there are none at {source!r}.")
    if source != SAMPLE:
        return tfds.load(source, data_dir, options.task, options.label_columns, named)
    if options.task:
        raise ValueError(
            f'"sample" has classes, and no labels for {options.task}. Pass your own data.'
        )
    return _sample()


def _is_run_named_after(source: object) -> bool:
    """Whether this is the `output` of `train cifar10 --output cifar10`, and holds no data."""
    if not isinstance(source, str) or not _TFDS_NAME.fullmatch(source):
        return False
    is_run = os.path.isfile(os.path.join(source, "settings.json"))
    return is_run and all(x.endswith((".json", ".keras", ".npz")) for x in names.files(source))


def is_sample(dataset: Dataset) -> bool:
    """Whether this is the built-in sample, and not a folder of the same name."""
    is_in_memory = dataset.train is not None and isinstance(dataset.train.images, ImageArray)
    return dataset.name == SAMPLE and is_in_memory


def _sample() -> Dataset:
    file = resources.files("keras_vit.data.readers") / "sample" / "fashion_mnist.npz"
    with file.open("rb") as stream, np.load(stream) as arrays:
        classes = arrays["class_names"].tolist()
        train, validation, test = (
            Split(
                ImageArray(arrays[f"{split}_images"]),
                Classes(arrays[f"{split}_labels"].astype("int64"), classes),
            )
            for split in ("train", "validation", "test")
        )
    return Dataset(str(SAMPLE), classes, train, validation, test)
