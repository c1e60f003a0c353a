"""Data sets in folders: one folder for each class, perhaps under train, validation and test."""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from keras_vit.config import note, some, warn
from keras_vit.data import names, targets
from keras_vit.data.dataset import SPLITS, Dataset
from keras_vit.data.readers import class_folders, split_lists
from keras_vit.data.readers.class_folders import AS_THEY_ARE, Filed
from keras_vit.data.readers.ledger import Ledger
from keras_vit.data.readers.masks import among_photos
from keras_vit.data.readers.scanning import scan
from keras_vit.data.splits import Split
from keras_vit.images import may_be_image

_LAYOUT = "Put each class's images in a folder of its name, such as photos/cat/1.jpg."
_ARRAYS = re.compile(r"(?i)((train|test|val)_?)?(x|y|images|labels)(_?(train|test|val))?\.npy")


def load(ledger: Ledger, skip_corrupt: bool, is_chosen: bool = False) -> Dataset:
    """Lists a folder's images, and checks that each decodes.

    With `is_chosen`, the user has said that the folders are the classes, whatever they look like.
    """
    root = ledger.root or Path()
    if ledger.images and all(_ARRAYS.fullmatch(parts[-1]) for parts in ledger.images.values()):
        raise ValueError(f"{root} holds arrays, not a file for each image. {names.FOR_ARRAYS}")
    masks = among_photos.masks(ledger.images)
    ledger.leave_out('masks, which `task="segmentation"` or `task="anomaly"` reads', masks)
    of_boxes = [x for x in ledger.files if x.lower().endswith((".xml", f"{os.sep}data.yaml"))]
    ledger.leave_out('annotations, which `task="detection"` may read', of_boxes)
    if not is_chosen:
        ledger.leave_out("pictures beside the data", class_folders.pictures(ledger.images))
    filed = class_folders.read(
        root, {x: ledger.images[x] for x in ledger.unexplained(ledger.images)}
    )
    _leave_out_links(ledger, filed)
    _leave_out_unsplit(ledger, filed, is_chosen)
    _leave_out_unlabelled(ledger, filed, is_chosen)
    filed = {path: filed[path] for path in ledger.unexplained(filed)}
    if not is_chosen:
        class_folders.check(root, filed)
    splits = split_lists.apply(ledger, {path: place.split for path, place in filed.items()})

    scanned = scan(list(splits), root)
    ledger.leave_out("files that are no images", scanned.others)
    scanned.report(root, skip_corrupt)
    if not scanned.images:
        raise ValueError(f"{root} has no images: the folder is empty of them. {_LAYOUT}")
    ledger.leave_out("unreadable images", scanned.unreadable)
    ledger.use("images", scanned.images)
    found = {split: defaultdict[str, list[str]](list) for split in SPLITS}
    for path in scanned.images:
        found[splits[path]][filed[path].label].append(path)
    class_names = names.in_order({name for classes in found.values() for name in classes} - {""})
    if class_names:
        note("The classes are the names of the folders.")
    if found["train"] and (unknown := [x for x in class_names if x not in found["train"]]):
        warn(f"{root} has no training images of the classes {some(unknown)}.")

    def split(classes: Mapping[str, list[str]]) -> Split | None:
        paths = [path for own in classes.values() for path in own]
        if not paths or not class_names:
            return Split(scanned.files(paths)) if paths else None
        index = {name: label for label, name in enumerate(class_names)}
        labels = np.repeat([index[name] for name in classes], [len(x) for x in classes.values()])
        return Split(scanned.files(paths), targets.Classes(labels, class_names))

    train, validation, test = map(split, found.values())
    return Dataset(root.name, class_names, train, validation, test, skipped=scanned.unreadable)


def _leave_out_unsplit(ledger: Ledger, filed: dict[str, Filed], is_chosen: bool) -> None:
    """Enters the images beside the splits, or refuses them if they are in class folders."""
    labels = {place.label for place in filed.values() if place.split}
    outside = [path for path, place in filed.items() if labels and not place.split]
    labelled = [x for x in outside if not is_chosen and labels & set(ledger.files[x][:-1])]
    way_out = f"Move them into a split, or to leave them out, {AS_THEY_ARE}"
    ledger.refuse(labelled, "images of its classes that are in no split", way_out)
    ledger.leave_out("images in no split", outside)


def _leave_out_unlabelled(ledger: Ledger, filed: dict[str, Filed], is_chosen: bool) -> None:
    """Enters the images that are in no class, as those of a competition's test/unknown are."""
    by_split = defaultdict[str, list[str]](list)
    for path in ledger.unexplained(filed):
        by_split[filed[path].split or "train"].append(path)
    labels = {split: {filed[x].label for x in paths} - {""} for split, paths in by_split.items()}
    if not any(labels.values()):
        return
    for split in SPLITS[1:] if labels.get("train") else ():
        if split in labels and not labels[split] & labels["train"]:
            if len(labels[split]) > 1 and not is_chosen:
                problem = f"a {split} split with none of the training classes"
                way_out = f"Name them alike, or to leave it out, {AS_THEY_ARE}"
                ledger.refuse(by_split[split], problem, way_out)
            ledger.leave_out(f"{split} images without labels", by_split[split])
    loose = ledger.unexplained(path for path, place in filed.items() if not place.label)
    ledger.leave_out_pictures(loose, len(filed) - len(loose))
    if not is_chosen:
        way_out = f"Move them into their classes, or to leave them out, {AS_THEY_ARE}"
        ledger.refuse(ledger.unexplained(loose), "images in no class folder", way_out)
    ledger.leave_out("images in no class folder", loose)


def _leave_out_links(ledger: Ledger, filed: dict[str, Filed]) -> None:
    """Enters the training images that are links to validation or test images."""
    real_folder = functools.cache(os.path.realpath)

    def real(path: str) -> str:
        folder, name = os.path.split(path)
        return os.path.realpath(path) if os.path.islink(path) else f"{real_folder(folder)}/{name}"

    held = {real(path) for path, place in filed.items() if place.split in SPLITS[1:]}
    train = (path for path, place in filed.items() if held and place.split == "train")
    ledger.leave_out("links to held-out images", [path for path in train if real(path) in held])


def unwrapped(root: Path, is_archive: bool = False) -> Path:
    """Steps into the lone folder that zipping and unzipping put around a data set."""
    while True:
        inner = [root / name for name in names.folders(root)]
        if len(inner) != 1 or names.split_named(inner[0].name) or inner[0].is_symlink():
            return root
        files = (entry for entry in names.entries(root) if not os.path.isdir(entry))
        if any(_is_about_images(file.name) or may_be_image(file.path) for file in files):
            return root
        if not is_archive and not names.folders(inner[0]):  # A lone folder of images is a class.
            return root
        root = inner[0]


def _is_about_images(name: str) -> bool:
    is_list = name.lower().endswith(".txt") and not re.match("(?i)read|licen|cit|copy", name)
    return is_table(name) or is_list or name.lower().endswith(".json")


def is_table(name: str) -> bool:
    """Whether a file in a folder may be its label file."""
    return name.lower().endswith((".csv", ".tsv", ".jsonl"))


def has_classes(ledger: Ledger) -> bool:
    """Whether the folders alone tell two classes or more."""
    masks = among_photos.masks(ledger.images)
    photos = {path: parts for path, parts in ledger.images.items() if path not in masks}
    filed = class_folders.read(ledger.root or Path(), photos).values()
    splits = {place.split for place in filed} - {None} or {None}
    by_split = ({x.label for x in filed if x.split == split} - {""} for split in splits)
    return any(len(labels) > 1 and not class_folders.are_parts(labels) for labels in by_split)
