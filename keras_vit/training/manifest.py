"""Records a run's images and labels, so that it can resume after a few become unreadable.

Reloading the data without them would draw another validation split, with images already trained on.

For each split NAME the file has `NAME` (see `_keys`), `NAME_targets` and `NAME_groups`. Release
0.2.0 wrote only the first. For each of the source's own splits, `NAME_roles` is from the run's
`Division`, and `NAME_left_out` has the keys of the images that it does not use.
"""

import dataclasses
import itertools
import os
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from keras_vit import outputs
from keras_vit.config import listed, warn
from keras_vit.data import (
    SPLITS,
    Dataset,
    Division,
    ImageFiles,
    Provenance,
    Split,
    digest_of,
    hashes_of,
    names,
    unreadable_files,
)
from keras_vit.training.run_folder import SETTINGS, SKIPPED, SWEEP, RunFolder

_FILE = f"{outputs.OWN}/roster.npz"
# More unreadable images than both limits suggest a missing disk, so the run stops.
_MAX_LOST, _MAX_LOST_FRACTION = 3, 0.01

Arrays = dict[str, np.ndarray]


def record(folder: RunFolder, dataset: Dataset) -> None:
    """Records each split's images, targets and groups, and how the source was divided."""
    arrays: dict = {
        f"{name}_targets": _target_hashes(split) for name, split in _splits(dataset).items()
    }
    for name, split in _file_splits(dataset).items():
        arrays |= {name: _keys(split), f"{name}_groups": _groups(split)}
    division = dataset.division
    arrays["division"] = _division_key(division)
    arrays["is_validation_drawn"] = len(division.drawn) > 0 or dataset.full_train is not None
    for name, split in division.given.items():
        arrays[f"{name}_roles"] = division.roles[name]
        if isinstance(split.images, ImageFiles) and (indices := division.unused(name)).size:
            arrays[f"{name}_left_out"] = _keys(split.at(indices))[:, 1]
    if _splits(dataset):
        folder.write(_FILE, lambda path: np.savez(path, **arrays))


def stored_division(folder: RunFolder, division: Division) -> Division | None:
    """Returns the run's own division, if that was of the same images with the same options."""
    stored = _read(folder)
    if stored.get("division") != _division_key(division):
        return None
    roles = {name: stored[f"{name}_roles"] for name in division.given}
    return dataclasses.replace(division, roles=roles)


def _division_key(division: Division) -> str:
    images = {}
    for name, split in sorted(division.given.items()):
        groups = None if split.groups is None else _hash(split.groups.tolist())
        images[name] = split.fingerprint(), split.content_digest(), groups
    return ascii((images, division.seed, division.fraction, division.fold))


def is_validation(folder: RunFolder, split: Split) -> np.ndarray:
    """Returns whether each of these files is in the run's validation split."""
    return np.isin(_keys(split)[:, 1], _stored_keys(_read(folder), "validation"))


def has_validation(folder: RunFolder, split: Split) -> bool:
    """Whether these are the files of the run's validation split."""
    is_files = isinstance(split.images, ImageFiles)
    return is_files and np.array_equal(_keys(split), _read(folder).get("validation", ()))


def provenance(folder: RunFolder, splits: Iterable[Split]) -> Provenance:
    """Finds the images of a run that recorded no hashes among these files, by their keys."""
    stored = _read(folder)
    splits = [split for split in splits if isinstance(split.images, ImageFiles)]
    if "train" not in stored or not splits or not folder.has(SETTINGS):
        return Provenance()
    class_names = folder.settings()["model"]["class_names"] or []
    label_of = {name: label for label, name in enumerate(class_names)}
    keys = []
    for split in splits:
        labels = split.targets.keys() or [None] * len(split)
        # A class that was added since then has renumbered the others.
        former = [
            label_of.get(split.class_names[x], x) if isinstance(x, int) else x for x in labels
        ]
        keys.append(np.stack([_keys(split)[:, 1], _keys(split, former)[:, 1]], axis=1))
    hashes, all_keys = hashes_of(split.images for split in splits), np.concatenate(keys)
    # After a sweep, a run trains on its drawn validation split too.
    trained = "full_train" if folder.has(SWEEP) and "full_train" in stored else "train"
    is_trained = np.isin(all_keys, _stored_keys(stored, trained)).any(axis=1)
    is_held = np.isin(all_keys, _stored_keys(stored, "validation", "test")).any(axis=1)
    return Provenance(hashes[is_trained], hashes[is_held & ~is_trained])


def _stored_keys(stored: Arrays, *names: str) -> np.ndarray:
    return np.concatenate([np.zeros(0, "<u8"), *(stored[x][:, 1] for x in names if x in stored)])


def lists_files(folder: RunFolder) -> bool:
    """Whether the folder has a record of image files."""
    return "train" in _read(folder)


def stored_dataset(folder: RunFolder, dataset: Dataset) -> Dataset | None:
    """Returns the splits that the run began with, if the data lacks only known unreadable images.

    For any other data it returns `None`, and `RunFolder.claim` then reports the difference. That
    would miss some changed labels, weights and groups, so this raises for them once a run has work.
    """
    stored, splits = _read(folder), _file_splits(dataset)
    if not splits:
        for name, split in _splits(dataset).items():
            recorded = stored.get(f"{name}_targets", ())
            if len(recorded) and not np.array_equal(recorded, _target_hashes(split)):
                _refuse_if_started(folder, f"the {name} split has other labels or sample weights")
        return None
    if "train" not in stored:
        return None

    is_same = splits.keys() == stored.keys() & {*SPLITS, "full_train"} and all(
        np.array_equal(_keys(split), stored[name]) for name, split in splits.items()
    )
    parts = dataset.splits if is_same else _used_by_run(stored, dataset)
    whole, starts = _concatenate(parts)
    if is_same and "train_targets" not in stored:  # Release 0.2.0 stored no more to compare.
        return None if folder.has_work() else dataset
    bad = dataset.skipped | (folder.read_json(SKIPPED) if folder.has(SKIPPED) else {})
    if is_same:
        indices = {name: starts[name] + np.arange(len(split)) for name, split in parts.items()}
    else:
        indices = _current_indices(stored, whole, bad) if bad else {}
    if not indices:
        return None
    if "train_targets" in stored and (change := _first_change(stored, indices, whole, parts)):
        _refuse_if_started(folder, change)
        return None
    return dataset if is_same else _restore_splits(dataset, stored, indices, whole, bad)


def _used_by_run(stored: Arrays, dataset: Dataset) -> dict[str, Split]:
    """Returns the source's splits without the images that the run left out when it began."""
    if not dataset.division.left_out() and not any(x.endswith("_left_out") for x in stored):
        return dataset.splits
    parts = dict(dataset.division.given)
    for name, split in parts.items():
        if f"{name}_left_out" in stored:
            parts[name] = split.subset(~np.isin(_keys(split)[:, 1], stored[f"{name}_left_out"]))
    return {name: split for name, split in parts.items() if len(split)} or dataset.splits


def _refuse_if_started(folder: RunFolder, change: str) -> None:
    if folder.has_work():
        raise ValueError(
            f"{folder.path} holds a run with other settings: {change}. To train on the data as it "
            "is now, choose another folder."
        )


def _current_indices(stored: Arrays, whole: Split, bad: Mapping[str, str]) -> Arrays:
    """Returns the index in `whole` of each stored split's images, with -1 for an unreadable one.

    The result is empty unless some images are missing, all of those are in `bad`, and none is new.
    """
    targets = _target_hashes(whole)
    candidates = defaultdict(list)
    for index, key in enumerate(_keys(whole)[:, 1].tolist()):
        candidates[key].append(index)  # Duplicates may share a name, and so a key.
    bad_stems = {_hash(_stem(path)) for path in bad}
    indices = {}
    for name in SPLITS:
        if name not in stored:
            continue
        stored_targets = stored.get(f"{name}_targets")
        matches = []
        for row, (stem, key, _) in enumerate(stored[name].tolist()):
            duplicates = candidates[key]
            if duplicates:
                target = None if stored_targets is None else stored_targets[row]
                match = next((x for x in duplicates if targets[x] == target), duplicates[0])
                duplicates.remove(match)
                matches.append(match)
            elif stem in bad_stems:
                matches.append(-1)
            else:
                return {}
        indices[name] = np.array(matches, int)
    is_any_lost = any((matches < 0).any() for matches in indices.values())
    return indices if is_any_lost and not any(candidates.values()) else {}


def _first_change(
    stored: Arrays, indices: Arrays, whole: Split, parts: Mapping[str, Split]
) -> str | None:
    """Describes the first image whose target, split or group has changed since the run began."""
    targets, groups = _target_hashes(whole), _groups(whole)
    split_of = [name for name, split in parts.items() for _ in range(len(split))]
    redrawn = {"train", "validation"} if stored["is_validation_drawn"] else set()
    # Groups are renumbered when one is lost, so old and new need only map one to one.
    new_group: dict[Hashable, int] = {}
    old_group: dict[int, Hashable] = {}
    for name, split_indices in indices.items():
        recorded = zip(stored[f"{name}_targets"], stored[f"{name}_groups"].tolist(), strict=True)
        for index, (target, group) in zip(split_indices.tolist(), recorded, strict=True):
            if index < 0:
                continue
            path = _files(whole).paths[index]
            old, new = (name, group), int(groups[index])
            if targets[index] != target:
                return f"{path} has another label or sample weight"
            if split_of[index] != name and not {name, split_of[index]} <= redrawn:
                return f"{path} has moved from the {name} split to the {split_of[index]} split"
            if new_group.setdefault(old, new) != new or old_group.setdefault(new, old) != old:
                return f"{path} is in another group"
    return None


def _restore_splits(
    dataset: Dataset, stored: Arrays, indices: Arrays, whole: Split, bad: dict[str, str]
) -> Dataset:
    # Restore the groups' numbers, because a sweep draws its development split by them.
    if whole.groups is not None and "train_groups" in stored:
        for name, split_indices in indices.items():
            present = split_indices >= 0
            whole.groups[split_indices[present]] = stored[f"{name}_groups"][present]
    if "full_train" in stored:
        index_of = {key: index for index, key in enumerate(_keys(whole)[:, 1].tolist())}
        keys = stored["full_train"][:, 1].tolist()
        indices = indices | {"full_train": np.array([index_of.get(key, -1) for key in keys])}
    changes: dict = dict.fromkeys((*SPLITS, "full_train"))
    for name, split_indices in indices.items():
        changes[name] = _without_lost(name, whole, split_indices, stored[name][:, 2])
    return dataclasses.replace(dataset, **changes, skipped=bad)


def without_unreadable(dataset: Dataset) -> Dataset | None:
    """Returns the data without files that have become unreadable, or `None` if none has."""
    splits = _file_splits(dataset)
    bad = {
        path: reason
        for split in splits.values()
        for path, reason in unreadable_files(_files(split)).items()
    }
    if not bad:
        return None
    lines = listed(f"{path}: {reason}" for path, reason in bad.items())
    total = sum(len(split) for name, split in splits.items() if name in SPLITS)
    if len(bad) > max(_MAX_LOST, _MAX_LOST_FRACTION * total):
        raise OSError(
            f"{len(bad):,} images can no longer be read. Is their disk still there? Once they are "
            "back, the same command resumes the run. To go on without them, add "
            f"`skip_corrupt=True` (--skip-corrupt):{lines}"
        )
    warn(f"{len(bad):,} of the images can no longer be read, and the run goes on without:{lines}")
    changes: dict = {}
    for name, split in splits.items():
        indices = np.array([-1 if path in bad else i for i, path in enumerate(_files(split).paths)])
        changes[name] = _without_lost(name, split, indices, _keys(split)[:, 2])
    return dataclasses.replace(dataset, **changes, skipped=dataset.skipped | bad)


def _without_lost(
    name: str, source: Split, indices: np.ndarray, labels: np.ndarray
) -> Split | None:
    """Returns the images at `indices`, where -1 marks a lost one.

    A training split repeats the nearest image of the same class in its place, so that the number of
    steps and the order of the other images do not change.
    """
    readable = np.flatnonzero(indices >= 0)
    if not len(readable):
        return None
    if "train" not in name:
        return source.at(indices[readable])
    indices = indices.copy()
    for lost in np.flatnonzero(indices < 0):
        same_class = readable[labels[readable] == labels[lost]]
        choices = same_class if len(same_class) else readable
        indices[lost] = indices[choices[np.abs(choices - lost).argmin()]]
    return source.at(indices)


def _read(folder: RunFolder) -> Arrays:
    if not folder.has(_FILE):
        return {}
    with np.load(folder.file(_FILE)) as file:
        return dict(file)


def _splits(dataset: Dataset) -> dict[str, Any]:
    splits = {name: getattr(dataset, name) for name in (*SPLITS, "full_train")}
    return {name: split for name, split in splits.items() if split is not None}


def _file_splits(dataset: Dataset) -> Mapping[str, Split]:
    splits = _splits(dataset)
    return splits if all(isinstance(x.images, ImageFiles) for x in splits.values()) else {}


def _files(split: Split) -> ImageFiles:
    assert isinstance(split.images, ImageFiles)
    return split.images


def _concatenate(parts: Mapping[str, Split]) -> tuple[Split, dict[str, int]]:
    """Returns the splits as one, with their groups and weights, and where each starts in it."""
    splits = list(parts.values())
    paths = [path for split in splits for path in _files(split).paths]
    infos = [info for split in splits for info in _files(split).infos]
    targets = splits[0].targets.followed_by([split.targets for split in splits[1:]])
    whole = Split(ImageFiles(paths, infos), targets)
    if any(split.weights is not None for split in splits):
        whole.weights = np.concatenate([_weights(split) for split in splits])
    if any(split.groups is not None for split in splits):  # No group is in two splits.
        disjoint = [_groups(split) * len(splits) + index for index, split in enumerate(splits)]
        whole.groups = np.concatenate(disjoint)
    starts = itertools.accumulate(map(len, splits), initial=0)
    return whole, dict(zip(parts, starts, strict=False))


def _groups(split: Split) -> np.ndarray:
    return np.arange(len(split)) if split.groups is None else split.groups


def _weights(split: Split) -> np.ndarray:
    return np.ones(len(split)) if split.weights is None else split.weights.astype("float64")


def _target_hashes(split: Split) -> np.ndarray:
    """Returns a hash of each image's exact label and its sample weight."""
    signatures = split.targets.store.signatures(_weights(split).tolist())
    return np.array([_hash(signature) for signature in signatures], "<u8")


def _keys(split: Split, labels: list[Any] | None = None) -> np.ndarray:
    """Returns `(images, 3)` hashes: of the name; of the name, content and label; of the label."""
    files = _files(split)
    labels = labels or split.targets.keys() or [None] * len(split)
    rows = []
    for path, info, label in zip(files.paths, files.infos, labels, strict=True):
        stem = _stem(path)
        rows.append((_hash(stem), _hash((stem, info.digest, label)), _hash(label)))
    return np.array(rows, "<u8")


def _stem(path: str) -> str:
    return names.normal(os.path.splitext(os.path.basename(path))[0])


def _hash(value: object) -> int:
    return digest_of(ascii(value).encode())
