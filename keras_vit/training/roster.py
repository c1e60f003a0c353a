"""Which images a run began with, so that it can go on when a few of them go bad.

To load the data again without them would draw another validation split, and mix the two.
"""

import dataclasses
import hashlib
import os
from collections import defaultdict
from collections.abc import Hashable, Mapping

import numpy as np

from keras_vit import outputs
from keras_vit.config import listed, warn
from keras_vit.data import (
    SPLITS,
    Dataset,
    FileSplit,
    compact_labels,
    each_label,
    gone_bad,
    names,
    stated_task,
)
from keras_vit.training.store import SKIPPED, RunFolder

_FILE = f"{outputs.OWN}/roster.npz"
_FEW, _SHARE = 3, 0.01  # More than both at once is a fault of the disk, and not of a file.


def remember(folder: RunFolder, dataset: Dataset) -> None:
    """Records the images of each split."""
    arrays: dict = {name: _keys(split) for name, split in _of_files(dataset).items()}
    if arrays:
        folder.write(_FILE, lambda path: np.savez(path, **arrays))


def is_kept(folder: RunFolder) -> bool:
    """Whether the folder has such a record."""
    return folder.has(_FILE)


def as_begun(folder: RunFolder, dataset: Dataset) -> Dataset | None:
    """Returns the run's own splits, if the data has lost only images that are known to be bad.

    For any other data it returns `None`.
    """
    splits = _of_files(dataset)
    if not is_kept(folder) or not splits:
        return None
    with np.load(folder.path / _FILE) as file:
        begun = dict(file)
    keys = {name: _keys(split) for name, split in splits.items()}
    if keys.keys() == begun.keys() and all(np.array_equal(keys[x], begun[x]) for x in keys):
        return dataset
    bad = dataset.skipped | (folder.read_json(SKIPPED) if folder.has(SKIPPED) else {})
    if not bad:
        return None

    parts = [splits[name] for name in SPLITS if name in splits]
    whole = parts[0].joined(parts)
    present = _keys(whole)[:, 1].tolist()
    places = defaultdict(list)  # Copies of an image may have one name too.
    for place, key in reversed(list(enumerate(present))):
        places[key].append(place)
    excused, restored = {_hash(_stem(path)) for path in bad}, {}
    for name in SPLITS:
        rows = begun[name].tolist() if name in begun else []
        found = [places[key].pop() if places[key] else -1 for _, key, _ in rows]
        if any(at < 0 and row[0] not in excused for at, row in zip(found, rows, strict=True)):
            return None
        restored[name] = np.array(found, int)
    if any(places.values()) or all((found >= 0).all() for found in restored.values()):
        return None
    if "full_train" in begun:
        place_of = {key: place for place, key in enumerate(present)}
        wanted = begun["full_train"][:, 1].tolist()
        restored["full_train"] = np.array([place_of.get(key, -1) for key in wanted])
    changes: dict = {"full_train": None}
    for name, indices in restored.items():
        changes[name] = _mended(name, whole, indices, begun[name][:, 2]) if len(indices) else None
    return dataclasses.replace(dataset, **changes, skipped=bad)


def without_new_faults(dataset: Dataset) -> Dataset | None:
    """Returns the data without the files that have gone bad since it was loaded, if any have."""
    splits = _of_files(dataset)
    bad = {path: why for split in splits.values() for path, why in gone_bad(split).items()}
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
        found = np.array([-1 if path in bad else i for i, path in enumerate(split.paths)])
        changes[name] = _mended(name, split, found, _keys(split)[:, 2])
    return dataclasses.replace(dataset, **changes, skipped=dataset.skipped | bad)


def _mended(
    name: str, source: FileSplit, found: np.ndarray, labels: np.ndarray
) -> FileSplit | None:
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


def _of_files(dataset: Dataset) -> Mapping[str, FileSplit]:
    splits = {name: getattr(dataset, name) for name in (*SPLITS, "full_train")}
    present = {name: split for name, split in splits.items() if split is not None}
    return present if all(isinstance(split, FileSplit) for split in present.values()) else {}


def _keys(split: FileSplit) -> np.ndarray:
    """Returns a row for each image, with hashes of its name, of all about it, and of its label."""
    labels = compact_labels(split)
    each = [None] * len(split) if labels is None or stated_task(split) else each_label(labels)
    rows = [
        (_hash(stem), _hash((stem, found.digest, label)), _hash(label))
        for stem, found, label in zip(map(_stem, split.paths), split.found, each, strict=True)
    ]
    return np.array(rows, "<u8")


def _stem(path: str) -> str:
    return names.normal(os.path.splitext(os.path.basename(path))[0])


def _hash(value: Hashable) -> int:
    return int.from_bytes(hashlib.sha256(ascii(value).encode()).digest()[:8])
