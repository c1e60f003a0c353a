"""`data.load`: recognises a source, and gives it a validation split if it has none."""

import dataclasses
import os
import re
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

import numpy as np

from keras_vit.config import checks, warn
from keras_vit.data.sources import archives, folders, tfds
from keras_vit.data.sources.label_files import examples
from keras_vit.data.sources.label_files.columns import Layout
from keras_vit.data.splits import ArraySplit, Dataset, hold_out
from keras_vit.images import may_be_image

SAMPLE = "sample"
_TFDS_NAME = re.compile(r"[a-z]\w*(/[\w.=,+-]+)?(:[\d.*]+)?")
_FOR_LABEL_FILES = "The image folder, the columns and the separator are options of a label file"


def load(
    source: str | os.PathLike[str] = SAMPLE,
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
) -> Dataset:
    """Opens a data set. Images stay on disk until `prepare` streams them.

    Args:
        source: A folder of class folders, perhaps under train, validation and test; a folder
            of unlabelled images; a label file in CSV or TSV; a zip or tar archive of any of
            these; a TFDS name; or "sample", a little of Fashion-MNIST.
        validation_fraction: The share of each class that is held out where the source has no
            validation split. With 0, none is.
        seed: Decides which images are held out.
        data_dir: Where TFDS keeps its files.
        skip_corrupt: Whether images that cannot be read are left out, and recorded in the
            result's `skipped`. By default they are an error that lists them all.
        images: The folder or archive with a label file's images. By default, the file's folder.
        file_column: The heading of a label file's file names, if it is not a usual one.
        label_column: The same for its labels, or the headings of a 0/1 column for each class.
        split_column: The same for its splits. With "", a column called "split" is ignored.
        label_separator: What stands between the labels of an image that has several, such as
            " ". Its rows are then merged too. With "", each cell is one label.

    Example:
        >>> sample = load("sample")
        >>> len(sample.train), len(sample.validation), len(sample.test)
        (1000, 100, 500)
    """
    checks.rate("validation_fraction", validation_fraction)
    checks.integer("seed", seed, 0)
    checks.flag("skip_corrupt", skip_corrupt)
    layout = Layout(file_column, label_column, split_column, label_separator)
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            f"`source` must be a path or a TFDS name. Received {source!r}. Arrays and tf.data "
            "sets go straight to `data.prepare`."
        )
    path = Path(source).expanduser()
    if source != SAMPLE and source and path.exists():
        dataset = _from_disk(Path(os.path.abspath(path)), images, layout, skip_corrupt)
    elif not isinstance(source, str) or not _TFDS_NAME.fullmatch(source):
        raise FileNotFoundError(f"There is no folder or file at {os.fspath(source)!r}.")
    elif images is not None or layout != Layout():
        raise ValueError(f"{_FOR_LABEL_FILES}, and there is none at {source!r}.")
    elif source == SAMPLE:
        if path.is_dir():
            warn('"sample" is the built-in data. For your folder, pass "./sample".')
        dataset = _sample()
    else:
        dataset = tfds.load(source, data_dir)

    if dataset.train is None or dataset.validation is not None:
        return dataset
    train, validation = hold_out(dataset.train, validation_fraction, seed)
    return dataclasses.replace(
        dataset, train=train, validation=validation, full_train=dataset.train
    )


def _from_disk(
    path: Path, images: str | os.PathLike[str] | None, layout: Layout, skip_corrupt: bool
) -> Dataset:
    if path.is_dir() or archives.is_archive(path):
        root = _folder(path)
        tables = examples.find(root, layout, is_wanted=images is not None or layout != Layout())
    elif may_be_image(str(path)):
        raise ValueError(f"{path} is one image. Pass a folder, an archive or a label file.")
    else:
        root, tables = path.parent, [path]
    if tables:
        root = root if images is None else _folder(Path(images).expanduser().absolute())
        # Only a file that the user named may point outside the images' folder.
        dataset = examples.load(tables, root, layout, skip_corrupt, may_leave=tables == [path])
    elif images is not None or layout != Layout():
        raise ValueError(f"{_FOR_LABEL_FILES}, and {path} has none with those columns.")
    else:
        dataset = folders.load(root, skip_corrupt)
    return dataclasses.replace(dataset, name=path.name)


def _folder(path: Path) -> Path:
    if path.is_dir():
        return folders.unwrapped(path)
    if path.is_file() and archives.is_archive(path):
        return folders.unwrapped(archives.unpack(path), is_archive=True)
    raise FileNotFoundError(f"There is no folder or archive at {path}.")


def is_sample(dataset: Dataset) -> bool:
    """Whether this is the built-in sample, and not a folder of the same name."""
    return dataset.name == SAMPLE and isinstance(dataset.train, ArraySplit)


def _sample() -> Dataset:
    file = resources.files("keras_vit.data.sources") / "sample" / "fashion_mnist.npz"
    with file.open("rb") as stream, np.load(stream) as arrays:
        names = arrays["class_names"].tolist()
        train, validation, test = (
            ArraySplit(arrays[f"{split}_images"], arrays[f"{split}_labels"].astype("int64"), names)
            for split in ("train", "validation", "test")
        )
    return Dataset(SAMPLE, names, train, validation, test)
