"""Data sets in folders: one folder for each class, perhaps under train, validation and test."""

import os
from pathlib import Path

import numpy as np

from keras_vit.config import listed, some, warn
from keras_vit.data import names
from keras_vit.data.sources.scanning import Scan, scan
from keras_vit.data.splits import Dataset, FileSplit
from keras_vit.images import may_be_image

_LAYOUT = "Put each class's images in a folder of its name, such as photos/cat/1.jpg."

Classes = dict[str, list[str]]  # The files of each class. Those in no folder are under "".


def load(root: Path, skip_corrupt: bool) -> Dataset:
    """Lists a folder's images, and checks that each decodes."""
    folders = split_folders(root)
    outside = [entry for entry in names.entries(root) if root not in folders.values()]
    if unused := [entry.name for entry in outside if _is_unused(entry)]:
        warn(
            f"{root} has folders or images that are in no split and are left out: "
            f"{some(unused, 10)}."
        )
    listed = {split: _classes(folder) for split, folder in folders.items()}
    scanned = scan([p for found in listed.values() for ps in found.values() for p in ps], root)
    scanned.others += [e.path for e in outside if e.is_file() and not may_be_image(e.path)]
    scanned.report(root, skip_corrupt)
    found = {split: _images(classes, scanned) for split, classes in listed.items()}
    if not any(found.values()):
        raise ValueError(f"{root} has no images: the folder is empty of them. {_LAYOUT}")

    _drop_foreign_splits(root, found)
    class_names = sorted({name for classes in found.values() for name in classes} - {""})
    splits = {}
    for split, classes in found.items():
        if class_names and (loose := classes.pop("", None)):
            warn(
                f"{len(loose):,} images are in no class folder and are left out, such as "
                f"{loose[0]}."
            )
        if classes:
            splits[split] = _split(classes, class_names, scanned)
    train, validation, test = map(splits.get, ("train", "validation", "test"))
    return Dataset(root.name, class_names, train, validation, test, skipped=scanned.unreadable)


def from_files(paths: list[str], labels: np.ndarray) -> FileSplit:
    """Returns these files as a split, having checked that each decodes."""
    root = Path(os.path.commonpath(paths))
    scanned = scan(paths, root)
    if faults := scanned.unreadable | dict.fromkeys(scanned.others, "it is not an image"):
        lines = listed(f"{path}: {why}" for path, why in faults.items())
        raise ValueError(f"{len(faults):,} of the images in {root} cannot be read:{lines}")
    return FileSplit(paths, [scanned.images[path] for path in paths], labels, [])


def unwrapped(root: Path, is_archive: bool = False) -> Path:
    """Steps into the lone folder that zipping and unzipping put around a data set."""
    while True:
        found = names.entries(root)
        inner = [entry for entry in found if entry.is_dir()]
        if len(inner) != 1 or names.split_named(inner[0].name) or inner[0].is_symlink():
            return root
        if any(is_table(e.name) or may_be_image(e.path) for e in found if not e.is_dir()):
            return root
        # On disk, a lone folder of images is a class.
        if not is_archive and not any(e.is_dir() for e in names.entries(inner[0].path)):
            return root
        root = Path(inner[0].path)


def is_table(name: str) -> bool:
    """Whether a file in a folder may be its label file."""
    return name.lower().endswith((".csv", ".tsv"))


def split_folders(root: Path) -> dict[str, Path]:
    """Returns the folder of each split. Without any, all of `root` is for training."""
    inner = _folders(root)
    named = {name: split for name in inner if (split := names.split_named(name))}
    # A lone "train" among other folders is a class, as it is in a set of vehicles.
    is_nested = any(_folders(root / name) for name in named)
    if not named or not (is_nested or len(named) == len(inner) or len(set(named.values())) > 1):
        return {"train": root}
    folders: dict[str, Path] = {}
    for name, split in named.items():
        if folders.setdefault(split, root / name).name != name:
            raise ValueError(f"{root} has two {split} folders: {folders[split].name} and {name}.")
    # Kaggle's downloads unpack to train/train.
    return {
        s: path / path.name if _folders(path) == [path.name] else path
        for s, path in folders.items()
    }


def has_classes(root: Path) -> bool:
    """Whether the folders alone tell two classes or more."""
    return any(len(_folders(folder)) > 1 for folder in split_folders(root).values())


def _folders(folder: Path) -> list[str]:
    return [entry.name for entry in names.entries(folder) if entry.is_dir()]


def _is_unused(entry: os.DirEntry[str]) -> bool:
    if entry.is_dir():
        return not names.split_named(entry.name)
    return entry.is_file() and may_be_image(entry.path)


def _classes(folder: Path) -> Classes:
    classes: Classes = {}
    for path in names.files(folder):
        name, is_inside, _ = path[len(os.path.join(folder, "")) :].partition(os.sep)
        classes.setdefault(names.normal(name) if is_inside else "", []).append(path)
    return classes


def _images(classes: Classes, scanned: Scan) -> Classes:
    kept = {name: [p for p in paths if p in scanned.images] for name, paths in classes.items()}
    return {name: paths for name, paths in kept.items() if paths}


def _drop_foreign_splits(root: Path, found: dict[str, Classes]) -> None:
    """Competitions keep unlabelled images in folders such as test/unknown, which are no class."""
    known = found.get("train", {}).keys() - {""}
    for split, classes in list(found.items()):
        if known and (unknown := sorted(classes.keys() - known - {""})):
            is_foreign = not known & classes.keys()
            outcome = "that split is left out" if is_foreign else "they cannot be learned"
            warn(
                f"The {split} split of {root} has folders that the training split lacks, so "
                f"{outcome}: {', '.join(unknown[:10])}."
            )
            if is_foreign:
                del found[split]


def _split(classes: Classes, class_names: list[str], scanned: Scan) -> FileSplit:
    paths = [path for paths in classes.values() for path in paths]
    index = {name: label for label, name in enumerate(class_names)}
    labels = None
    if class_names:
        labels = np.repeat([index[name] for name in classes], [len(v) for v in classes.values()])
    return FileSplit(paths, [scanned.images[path] for path in paths], labels, class_names)
