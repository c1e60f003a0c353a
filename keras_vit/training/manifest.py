"""Which images and labels a run began with, so that it can go on when a few images go bad.

To load the data again without them would draw another validation split, and mix the two.

For each split NAME the file has `NAME` with its `_keys`, `NAME_targets` and `NAME_groups`. Release
0.2.0 wrote only the first. Where the validation split was drawn, `held` marks its images.
"""

import dataclasses
import hashlib
import itertools
import os
from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from keras_vit import outputs
from keras_vit.config import listed, warn
from keras_vit.data import SPLITS, Dataset, Draw, ImageFiles, Split, names, unreadable_files
from keras_vit.training.run_folder import SKIPPED, RunFolder

_FILE = f"{outputs.OWN}/roster.npz"
_FEW, _SHARE = 3, 0.01  # More than both at once is a fault of the disk, and not of a file.

Arrays = dict[str, np.ndarray]


def remember(folder: RunFolder, dataset: Dataset) -> None:
    """Records the images of each split, and all that is known of them."""
    arrays: dict = {f"{name}_targets": _targets(split) for name, split in _splits(dataset).items()}
    for name, split in _of_files(dataset).items():
        arrays |= {name: _keys(split), f"{name}_groups": _groups(split)}
    arrays["is_validation_drawn"] = dataset.draw is not None or dataset.full_train is not None
    if (draw := dataset.draw) is not None:
        arrays |= {"draw": _draw_key(draw), "held": draw.held}
    if _splits(dataset):
        folder.write(_FILE, lambda path: np.savez(path, **arrays))


def with_stored_split(folder: RunFolder, dataset: Dataset) -> Dataset:
    """Returns the data with the run's own validation split, if that was drawn in the same way.

    The same images, fraction and seed may give another split in a later release.
    """
    begun, draw = _read(folder), dataset.draw
    if draw is None or "held" not in begun or np.array_equal(begun["held"], draw.held):
        return dataset
    if begun["draw"] != _draw_key(draw):
        return dataset
    how = {"fraction": draw.fraction, "fold": draw.fold}
    train, validation = draw.whole.divide(begun["held"], draw.seed, **how)
    return dataclasses.replace(dataset, train=train, validation=validation)


def _draw_key(draw: Draw) -> str:
    """Describes all that a draw was made from."""
    groups = None if draw.whole.groups is None else _hash(draw.whole.groups.tolist())
    images = draw.whole.fingerprint(), draw.whole.content_digest(), groups
    return ascii((images, draw.seed, draw.fraction, draw.fold))


def is_kept(folder: RunFolder) -> bool:
    """Whether the folder has a record of image files."""
    return "train" in _read(folder)


def as_begun(folder: RunFolder, dataset: Dataset) -> Dataset | None:
    """Returns the run's own splits, if the data has lost only images that are known to be bad.

    For any other data it returns `None`, and the run's settings then show the difference. They
    would miss some corrections, so for those it raises if the folder holds work.
    """
    begun, splits = _read(folder), _of_files(dataset)
    if not splits:
        for name, split in _splits(dataset).items():
            recorded = begun.get(f"{name}_targets", ())
            if len(recorded) and not np.array_equal(recorded, _targets(split)):
                _refuse_if_begun(folder, f"the {name} split has other labels or sample weights")
        return None
    if "train" not in begun:
        return None

    parts = {name: splits[name] for name in SPLITS if name in splits}
    whole, starts = _joined(parts)
    is_same = splits.keys() == begun.keys() & {*SPLITS, "full_train"} and all(
        np.array_equal(_keys(split), begun[name]) for name, split in splits.items()
    )
    if is_same and "train_targets" not in begun:
        return None if folder.has_work() else dataset
    bad = dataset.skipped | (folder.read_json(SKIPPED) if folder.has(SKIPPED) else {})
    if is_same:
        places = {name: starts[name] + np.arange(len(split)) for name, split in parts.items()}
    else:
        places = _places(begun, whole, bad) if bad else {}
    if not places:
        return None
    if "train_targets" in begun and (change := _correction(begun, places, whole, parts)):
        _refuse_if_begun(folder, change)
        return None
    return dataset if is_same else _restored(dataset, begun, places, whole, bad)


def _refuse_if_begun(folder: RunFolder, change: str) -> None:
    if folder.has_work():
        raise ValueError(
            f"{folder.path} holds a run with other settings: {change}. To train on the data as it "
            "is now, choose another folder."
        )


def _places(begun: Arrays, whole: Split, bad: Mapping[str, str]) -> Arrays:
    """Returns where in `whole` each split's images are now, with -1 for a bad one.

    It is empty unless some are lost, all of those are bad, and no image is new.
    """
    candidates, targets = defaultdict(list), _targets(whole)
    for place, key in enumerate(_keys(whole)[:, 1].tolist()):
        candidates[key].append(place)  # Copies of an image may have one name too.
    excused, places = {_hash(_stem(path)) for path in bad}, {}
    for name in (name for name in SPLITS if name in begun):
        recorded, found = begun.get(f"{name}_targets"), []
        for row, (stem, key, _) in enumerate(begun[name].tolist()):
            copies = candidates[key]
            if not copies and stem not in excused:
                return {}
            alike = [x for x in copies if recorded is None or targets[x] == recorded[row]]
            found.append((alike or copies or [-1])[0])
            if copies:
                copies.remove(found[-1])
        places[name] = np.array(found, int)
    is_any_lost = any((found < 0).any() for found in places.values())
    return places if is_any_lost and not any(candidates.values()) else {}


def _correction(
    begun: Arrays, places: Arrays, whole: Split, parts: Mapping[str, Split]
) -> str | None:
    """Names an image that is the same file as when the run began, but is described otherwise."""
    targets, groups = _targets(whole), _groups(whole)
    split_of = [name for name, split in parts.items() for _ in range(len(split))]
    redrawn = {"train", "validation"} if begun["is_validation_drawn"] else set()
    # A group's number shifts when another group is lost, so only the pairing must stay.
    new_group: dict[Hashable, int] = {}
    old_group: dict[int, Hashable] = {}
    for name, found in places.items():
        recorded = zip(begun[f"{name}_targets"], begun[f"{name}_groups"].tolist(), strict=True)
        for place, (target, number) in zip(found.tolist(), recorded, strict=True):
            if place < 0:
                continue
            path, old, new = _files(whole).paths[place], (name, number), int(groups[place])
            if targets[place] != target:
                return f"{path} has another label or sample weight"
            if split_of[place] != name and not {name, split_of[place]} <= redrawn:
                return f"{path} has moved from the {name} split to the {split_of[place]} split"
            if new_group.setdefault(old, new) != new or old_group.setdefault(new, old) != old:
                return f"{path} is in another group"
    return None


def _restored(
    dataset: Dataset, begun: Arrays, places: Arrays, whole: Split, bad: dict[str, str]
) -> Dataset:
    if whole.groups is not None and "train_groups" in begun:  # A sweep divides by their numbers.
        for name, found in places.items():
            whole.groups[found[found >= 0]] = begun[f"{name}_groups"][found >= 0]
    if "full_train" in begun:
        place_of = {key: place for place, key in enumerate(_keys(whole)[:, 1].tolist())}
        wanted = begun["full_train"][:, 1].tolist()
        places = places | {"full_train": np.array([place_of.get(key, -1) for key in wanted])}
    changes: dict = dict.fromkeys((*SPLITS, "full_train"))
    for name, found in places.items():
        changes[name] = _mended(name, whole, found, begun[name][:, 2])
    return dataclasses.replace(dataset, **changes, skipped=bad)


def without_unreadable(dataset: Dataset) -> Dataset | None:
    """Returns the data without the files that have gone bad since it was loaded, if any have."""
    splits = _of_files(dataset)
    bad = {
        path: why
        for split in splits.values()
        for path, why in unreadable_files(_files(split)).items()
    }
    if not bad:
        return None
    lines = listed(f"{path}: {why}" for path, why in list(bad.items())[:50])
    total = sum(len(split) for name, split in splits.items() if name in SPLITS)
    if len(bad) > max(_FEW, _SHARE * total):
        raise OSError(
            f"{len(bad):,} images can no longer be read. Is their disk still there? Once they are "
            "back, the same command resumes the run. To go on without them, add "
            f"`skip_corrupt=True` (--skip-corrupt):{lines}"
        )
    warn(f"{len(bad):,} of the images can no longer be read, and the run goes on without:{lines}")
    changes: dict = {}
    for name, split in splits.items():
        found = np.array([-1 if path in bad else i for i, path in enumerate(_files(split).paths)])
        changes[name] = _mended(name, split, found, _keys(split)[:, 2])
    return dataclasses.replace(dataset, **changes, skipped=dataset.skipped | bad)


def _mended(name: str, source: Split, found: np.ndarray, labels: np.ndarray) -> Split | None:
    """Returns the images at `found`, where -1 marks a lost one.

    In training, the nearest image of its class stands in, so that the steps stay as they were.
    """
    sound = np.flatnonzero(found >= 0)
    if not len(sound):
        return None
    if "train" not in name:
        return source.at(found[sound])
    found = found.copy()
    for lost in np.flatnonzero(found < 0):
        alike = sound[labels[sound] == labels[lost]]
        choices = alike if len(alike) else sound
        found[lost] = found[choices[np.abs(choices - lost).argmin()]]
    return source.at(found)


def _read(folder: RunFolder) -> Arrays:
    if not folder.has(_FILE):
        return {}
    with np.load(folder.file(_FILE)) as file:
        return dict(file)


def _splits(dataset: Dataset) -> dict[str, Any]:
    splits = {name: getattr(dataset, name) for name in (*SPLITS, "full_train")}
    return {name: split for name, split in splits.items() if split is not None}


def _of_files(dataset: Dataset) -> Mapping[str, Split]:
    splits = _splits(dataset)
    return splits if all(isinstance(x.images, ImageFiles) for x in splits.values()) else {}


def _files(split: Split) -> ImageFiles:
    assert isinstance(split.images, ImageFiles)
    return split.images


def _joined(parts: Mapping[str, Split]) -> tuple[Split, dict[str, int]]:
    """Returns the splits as one, with their groups and weights, and where each starts in it."""
    splits = list(parts.values())
    paths = [path for split in splits for path in _files(split).paths]
    infos = [info for split in splits for info in _files(split).infos]
    targets = splits[0].targets.followed_by([split.targets for split in splits[1:]])
    whole = Split(ImageFiles(paths, infos), targets)
    if any(split.weights is not None for split in splits):
        whole.weights = np.concatenate([_weights(split) for split in splits])
    if any(split.groups is not None for split in splits):  # No group is in two splits.
        apart = [_groups(split) * len(splits) + index for index, split in enumerate(splits)]
        whole.groups = np.concatenate(apart)
    starts = itertools.accumulate(map(len, splits), initial=0)
    return whole, dict(zip(parts, starts, strict=False))


def _groups(split: Split) -> np.ndarray:
    return np.arange(len(split)) if split.groups is None else split.groups


def _weights(split: Split) -> np.ndarray:
    return np.ones(len(split)) if split.weights is None else split.weights.astype("float64")


def _targets(split: Split) -> np.ndarray:
    """Returns a hash of each image's exact label and its sample weight."""
    signatures = split.targets.store.signatures(_weights(split).tolist())
    return np.array([_hash(signature) for signature in signatures], "<u8")


def _keys(split: Split) -> np.ndarray:
    """Returns a row for each image, with hashes of its name, of all about it, and of its label."""
    files, labels, rows = _files(split), split.targets.keys() or [None] * len(split), []
    for path, info, label in zip(files.paths, files.infos, labels, strict=True):
        stem = _stem(path)
        rows.append((_hash(stem), _hash((stem, info.digest, label)), _hash(label)))
    return np.array(rows, "<u8")


def _stem(path: str) -> str:
    return names.normal(os.path.splitext(os.path.basename(path))[0])


def _hash(value: object) -> int:
    return int.from_bytes(hashlib.sha256(ascii(value).encode()).digest()[:8])
