"""Data sets in folders: one folder for each class, perhaps under train, validation and test."""

import functools
import os
from pathlib import Path

import numpy as np

from keras_vit.config import note, some, warn
from keras_vit.data import names, targets
from keras_vit.data.dataset import SPLITS, Dataset
from keras_vit.data.readers import layout_checks
from keras_vit.data.readers.scanning import Scan, scan
from keras_vit.data.splits import Split
from keras_vit.images import may_be_image

_LAYOUT = "Put each class's images in a folder of its name, such as photos/cat/1.jpg."

Classes = dict[str, list[str]]  # The files of each class. Those in no folder are under "".
Parts = tuple[str, ...]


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
    _drop_links_to_held_out(folders, listed)
    paths = [path for classes in listed.values() for files in classes.values() for path in files]
    layout_checks.of_arrays(root, paths)
    scanned = scan(paths, root)
    scanned.others += [e.path for e in outside if e.is_file() and not may_be_image(e.path)]
    scanned.report(root, skip_corrupt)
    found = {split: _images(classes, scanned) for split, classes in listed.items()}
    if not any(found.values()):
        raise ValueError(f"{root} has no images: the folder is empty of them. {_LAYOUT}")

    _drop_foreign_splits(root, found)
    class_names = names.in_order({name for classes in found.values() for name in classes} - {""})
    splits = {}
    for split, classes in found.items():
        if class_names and (loose := classes.pop("", None)):
            warn(
                f"{len(loose):,} images are in no class folder and are left out, such as "
                f"{loose[0]}."
            )
        if classes:
            splits[split] = _split(classes, class_names, scanned)
    if class_names:
        note("The classes are the names of the folders.")
    layout_checks.of_folders(folders.get("train", root), found.get("train", {}))
    layout_checks.of_masks(list(scanned.images))
    train, validation, test = map(splits.get, SPLITS)
    return Dataset(root.name, class_names, train, validation, test, skipped=scanned.unreadable)


def _drop_links_to_held_out(folders: dict[str, Path], listed: dict[str, Classes]) -> None:
    """Leaves out the training images that are links into the validation or the test folder."""
    train = folders.get("train", Path()).resolve()
    others = (folder.resolve() for split, folder in folders.items() if split != "train")
    held = tuple(os.path.join(folder, "") for folder in others if not train.is_relative_to(folder))
    real_folder = functools.cache(os.path.realpath)

    def is_held(path: str) -> bool:
        real = (
            os.path.realpath(path) if os.path.islink(path) else real_folder(os.path.dirname(path))
        )
        return os.path.join(real, "").startswith(held)

    classes = listed.get("train", {}) if held else {}
    if linked := {path for paths in classes.values() for path in paths if is_held(path)}:
        warn(
            f"{len(linked):,} training images are links to validation or test images and are "
            f"left out, such as {min(linked)}."
        )
        listed["train"] = {c: [p for p in paths if p not in linked] for c, paths in classes.items()}


def unwrapped(root: Path, is_archive: bool = False) -> Path:
    """Steps into the lone folder that zipping and unzipping put around a data set."""
    while True:
        inner = [root / name for name in names.folders(root)]
        if len(inner) != 1 or names.split_named(inner[0].name) or inner[0].is_symlink():
            return root
        files = (entry for entry in names.entries(root) if not os.path.isdir(entry))
        if any(is_table(file.name) or may_be_image(file.path) for file in files):
            return root
        if not is_archive and not names.folders(inner[0]):  # A lone folder of images is a class.
            return root
        root = inner[0]


def is_table(name: str) -> bool:
    """Whether a file in a folder may be its label file."""
    return name.lower().endswith((".csv", ".tsv", ".jsonl"))


def split_folders(root: Path) -> dict[str, Path]:
    """Returns the folder of each split. Without any, all of `root` is for training."""
    inner = names.folders(root)
    named = {name: split for name in inner if (split := names.split_named(name))}
    # A lone "train" among other folders is a class, as it is in a set of vehicles.
    is_nested = any(names.folders(root / name) for name in named)
    if not named or not (is_nested or len(named) == len(inner) or len(set(named.values())) > 1):
        return {"train": root}
    folders: dict[str, Path] = {}
    for name, split in named.items():
        if folders.setdefault(split, root / name).name != name:
            raise ValueError(f"{root} has two {split} folders: {folders[split].name} and {name}.")
    # Kaggle's downloads unpack to train/train.
    return {
        s: path / path.name if names.folders(path) == [path.name] else path
        for s, path in folders.items()
    }


def has_classes(root: Path) -> bool:
    """Whether the folders alone tell two classes or more."""
    for folder in split_folders(root).values():
        inner = names.folders(folder)
        classes = set(inner).difference(layout_checks.markings(inner))
        if len(classes) > 1 and not layout_checks.are_parts(classes):
            return True
    return False


def _is_unused(entry: os.DirEntry[str]) -> bool:
    if entry.is_dir():
        return not names.split_named(entry.name) and any(names.files(entry.path))
    return entry.is_file() and may_be_image(entry.path)


def _classes(folder: Path) -> Classes:
    start = len(os.path.join(folder, ""))
    parts = {path: tuple(path[start:].split(os.sep)) for path in names.files(folder)}
    masks = _folders_of_masks({found[:-1] for found in parts.values()})
    classes: Classes = {}
    for path, found in parts.items():
        if found[:-1] not in masks:
            classes.setdefault(names.normal(found[0]) if found[1:] else "", []).append(path)
    if masks:
        warn(
            "Folders of masks or annotations lie beside those of the images and are left out, "
            f'such as {folder.joinpath(*min(masks))}. To learn masks, pass `task="segmentation"` '
            "(--task)."
        )
    return classes


def _folders_of_masks(folders: set[Parts]) -> set[Parts]:
    """Returns those of the folders that are of masks or annotations, or lie in one that is."""
    inside: dict[Parts, set[str]] = {}
    for folder in folders:
        for depth, name in enumerate(folder):
            inside.setdefault(folder[:depth], set()).add(name)
    tops = {
        (*above, name) for above, inner in inside.items() for name in layout_checks.markings(inner)
    }
    return {x for x in folders if any(x[: depth + 1] in tops for depth in range(len(x)))}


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


def _split(classes: Classes, class_names: list[str], scanned: Scan) -> Split:
    paths = [path for paths in classes.values() for path in paths]
    index = {name: label for label, name in enumerate(class_names)}
    if not class_names:
        return Split(scanned.files(paths))
    labels = np.repeat([index[name] for name in classes], [len(v) for v in classes.values()])
    return Split(scanned.files(paths), targets.Classes(labels, class_names))
