"""Data sets of normal images, perhaps with defective ones and their masks, as MVTec's are."""

import dataclasses
import os
import re
from collections import defaultdict
from pathlib import Path

import numpy as np

from keras_vit.config import counted, note, noting, some
from keras_vit.data import holdout, names
from keras_vit.data.dataset import SPLITS, Dataset
from keras_vit.data.readers import class_folders, split_lists
from keras_vit.data.readers.ledger import Ledger, Parts
from keras_vit.data.readers.masks import among_photos, places
from keras_vit.data.readers.scanning import scan
from keras_vit.data.sources.files import FileInfo, ImageFiles
from keras_vit.data.splits import Split
from keras_vit.data.targets import Anomalies, Classes
from keras_vit.images import label_maps

_NORMAL = re.compile(
    r"(.* )?(good|ok|okay|normal|free|pass(ed)?|nominal|healthy|intact|flawless)( .*)?"
    r"|(no|non|not) ?(defect|defective|defects|anomaly|anomalous)|0|false"
)
_NEGATED = re.compile(r"(.* )?(no|non|not) (good|ok|okay|normal|pass(ed)?|healthy)( .*)?")
_DEFECTIVE = re.compile(r"(.* )?(bad|ng|nok|ko|fail(ed)?|defect\w*|anomal\w*|abnormal)( .*)?")
_TESTED = 0.2  # The share of the normal images that is set against the defective ones.

Masks = dict[str, list[str]]  # By their images' paths.


def from_folder(ledger: Ledger, skip_corrupt: bool, has_labels: bool) -> Dataset:
    """Reads the folders as classes, which `of_classes` then sorts into normal and defective."""
    root, masks = ledger.place(()), mask_files(ledger)
    photos = {path: parts for path, parts in ledger.images.items() if path not in masks}
    filed = class_folders.read(root, photos)
    labels = {path: place.label if has_labels else "" for path, place in filed.items()}
    if any(labels.values()):
        loose = [path for path, label in labels.items() if not label]
        ledger.leave_out_pictures(
            [x for x in loose if not filed[x].split], len(labels) - len(loose)
        )
        unknown = ledger.unexplained(path for path in loose if filed[path].split != "train")
        ledger.refuse(unknown, "images in no class folder", "Move them into one, such as good.")
    else:  # What lies in a bare test folder may be anything.
        ledger.leave_out(
            "test images without labels", [x for x in filed if filed[x].split == "test"]
        )
    splits = split_lists.apply(ledger, {x: filed[x].split for x in ledger.unexplained(filed)})
    scanned = scan(list(splits), root)
    ledger.leave_out("files that are no images", scanned.others)
    scanned.report(root, skip_corrupt)
    ledger.leave_out("unreadable images", scanned.unreadable)
    ledger.use("images", scanned.images)
    if not scanned.images:
        raise ValueError(f"{root} has no images to learn from.")
    class_names = names.in_order({labels[path] for path in scanned.images} - {""})
    if not any(map(_is_normal, class_names)) and "" in map(labels.get, scanned.images):
        class_names = ["good", *class_names]  # The images that lie straight in the training folder.
    index = {name: label for label, name in enumerate(class_names)}
    index[""] = next((label for name, label in index.items() if _is_normal(name)), 0)

    def split(name: str) -> Split | None:
        paths = [path for path in scanned.images if splits[path] == name]
        classes = Classes(np.array([index[labels[path]] for path in paths]), class_names)
        return Split(scanned.files(paths), classes) if paths else None

    train, validation, test = map(split, SPLITS)
    return Dataset(root.name, class_names, train, validation, test, skipped=scanned.unreadable)


def mask_files(ledger: Ledger) -> dict[str, Parts]:
    """Returns the images that are masks."""
    found = among_photos.masks(ledger.images)
    for path, parts in ledger.images.items():
        if any("".join(names.words(folder)) == "groundtruth" for folder in parts[:-1]):
            found[path] = parts
    return found


def of_classes(dataset: Dataset, ledger: Ledger, seed: int) -> Dataset:
    """Keeps the normal training images for training. All defective ones are for testing."""
    if dataset.multi_label:
        raise ValueError(f"{dataset.name} has several labels for an image. Anomalies have one.")
    class_names = dataset.class_names or ["good"]
    normal = [name for name in class_names if _is_normal(name)]
    if not normal and len(class_names) == 1 and not _DEFECTIVE.fullmatch(_spaced(class_names[0])):
        normal = class_names
    if not normal:
        raise ValueError(
            f"{dataset.name} has the classes {some(class_names)}, and none is called good, ok or "
            'normal. Rename the normal one or, if all the images are normal, pass `label_column=""`'
            " (--label-column)."
        )
    if len(class_names) > 1:
        note(f"The normal images are those of {some(normal)}.")
    kinds = [normal[0], *(name for name in class_names if name not in normal)]
    relabelled = np.array([0 if name in normal else kinds.index(name) for name in class_names])
    masks = _paired(dataset, ledger)
    splits = {k: _converted(split, relabelled, kinds, masks) for k, split in dataset.splits.items()}

    if "train" in splits:
        train = splits.pop("train")
        is_tested = _is_tested(train, splits.get("test"), seed)
        if not is_tested.all():
            splits["train"] = train.subset(~is_tested)
        if is_tested.any():
            splits["test"] = _joined(train.subset(is_tested), splits.get("test"))
            note(
                f"{counted(is_tested.sum(), 'image', 'are')} for testing, the defective ones among "
                "them."
            )
    changes: dict = dict.fromkeys(SPLITS) | splits
    return dataclasses.replace(dataset, class_names=kinds, **changes)


def _spaced(name: str) -> str:
    return " ".join(names.words(name))


def _is_normal(name: str) -> bool:
    return bool(_NORMAL.fullmatch(_spaced(name)) and not _NEGATED.fullmatch(_spaced(name)))


def _paired(dataset: Dataset, ledger: Ledger) -> Masks:
    """Gives each mask to the image of its name that shares the most folders with it."""
    masks, by_key = mask_files(ledger), defaultdict(list)
    for split in dataset.splits.values():
        for path in split.paths or ():
            for key in _keys(ledger.files.get(path) or Path(path).parts[-2:]):
                by_key[key].append(path)
    paired = defaultdict(list)
    for path, parts in masks.items():
        found = next(filter(None, map(by_key.get, _keys(parts, is_mask=True))), [])
        # MVTec numbers its training images afresh, and has masks only for the others.
        found = [x for x in found if "train" not in ledger.files.get(x, ())] or found
        if found[1:]:
            raise ValueError(f"The mask {path} fits {some(found, 2)}. Rename or move one.")
        for image in found:
            try:
                label_maps.turns_for(label_maps.read(path), image)
            except Exception as error:  # Each decoder has its own exceptions for damage.
                raise ValueError(f"The mask {path} cannot be used: {error}.") from None
            paired[image].append(path)
    ledger.use("masks", [path for files in paired.values() for path in files])
    ledger.leave_out("masks of no image", masks)
    return paired


def _keys(parts: Parts, is_mask: bool = False) -> list[tuple[str, ...]]:
    """Returns an image's name with the folders that tell its kind, and then alone."""
    folders = [x.rest for x in map(places.folder_named, parts[:-1]) if x.rest]
    stem = names.loose(os.path.splitext(parts[-1])[0])
    if is_mask and folders[1:] and stem.isdecimal() and parts[-2].isdecimal():
        stem = folders.pop()  # A folder for each image holds its masks.
    stem = re.sub(rf"[ _.-]{places.MARKINGS}([ _.-]?\d+)?$", "", stem) if is_mask else stem
    return [("in", *folders, stem), ("anywhere", stem)]


def _converted(split: Split, relabelled: np.ndarray, kinds: list[str], masks: Masks) -> Split:
    assert isinstance(split.images, ImageFiles)
    labels = np.zeros(len(split), int) if split.labels is None else relabelled[split.labels]
    pairs = zip(split.images.infos, labels, strict=True)
    images = ImageFiles(split.images.paths, [_unlike_any(x) if bad else x for x, bad in pairs])
    targets = Anomalies(labels, kinds, [masks.get(path, []) for path in images.paths])
    return Split(images, targets, groups=split.groups)


def _unlike_any(info: FileInfo) -> FileInfo:
    """A small defect leaves an image's perceptual hash as it was, but it is no duplicate."""
    noise = np.random.default_rng(info.digest).bytes(len(info.perceptual) // 2)
    return info._replace(perceptual=noise.hex())


def _is_tested(train: Split, test: Split | None, seed: int) -> np.ndarray:
    """Marks the defective images and their groups, and normal ones if the test split has none."""
    assert train.labels is not None
    is_tested = train.labels > 0
    tested = [] if test is None or test.labels is None else test.labels.tolist()
    if train.groups is not None:
        is_tested = np.isin(train.groups, train.groups[is_tested])
    if (is_tested.any() or tested) and 0 not in tested and not is_tested.all():
        normal = train.subset(~is_tested)
        with noting():  # Drawing the validation split tells of the duplicates.
            units = holdout.units_of(normal)
        is_tested[~is_tested] = holdout.draw(normal, units, _TESTED, seed)
    return is_tested


def _joined(first: Split, second: Split | None) -> Split:
    if second is None:
        return first
    assert isinstance(first.images, ImageFiles) and isinstance(second.images, ImageFiles)
    paths = first.images.paths + second.images.paths
    infos = first.images.infos + second.images.infos
    return Split(ImageFiles(paths, infos), first.targets.followed_by([second.targets]))
