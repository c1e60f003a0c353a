"""Gives a run the split that it began with, which a later release might draw otherwise."""

import dataclasses
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_vit import migrations
from keras_vit.data import DRAWN, Dataset, Division, ImageFiles, ImageStream, Provenance, holdout
from keras_vit.training import manifest
from keras_vit.training.run_folder import FOLDS, RunFolder


def split_for_run(dataset: Dataset, earlier: Provenance, folder: RunFolder | None) -> Dataset:
    """Returns the data as the folder's run divided it, or else as a new run must."""
    division = dataset.division
    if folder is not None and (saved := leading_settings(folder) or own_settings(folder)):
        if migrations.has_no_plan(saved):
            return _divided(dataset, _of_format_1(division.as_given(), folder))
        if stored := manifest.stored_division(folder, division):
            return _divided(dataset, stored)
    is_loaded = division.fraction is not None or division.fold
    if is_loaded and dataset.train is not None and isinstance(dataset.train.images, ImageStream):
        division = division.without_duplicates()  # `data.load` does that only for files.
    return _divided(dataset, division.after(earlier))


def own_settings(folder: RunFolder) -> dict[str, Any]:
    """Returns the settings of the folder's run, if it has begun."""
    return folder.settings() if folder.has_work() else {}


def leading_settings(folder: RunFolder) -> dict[str, Any]:
    """As `own_settings`, but for a fold those of the first: folds form an ensemble."""
    is_fold = re.fullmatch(r"fold_\d+", folder.path.name) and (folder.path.parent / FOLDS).is_file()
    return own_settings(RunFolder(folder.path.parent / "fold_1") if is_fold else folder)


def _divided(dataset: Dataset, division: Division) -> Dataset:
    """Keeps the user's own `Split` objects where nothing changes."""
    now = dataset.division
    is_same = division.given == now.given and all(
        np.array_equal(roles, now.roles[name]) for name, roles in division.roles.items()
    )
    return dataset if is_same else dataset.divided(division)


def _of_format_1(division: Division, folder: RunFolder) -> Division:
    """Format 1 left no image out, and stored only digests of the split that it drew."""
    if "train" not in division.given or "validation" in division.given:
        return division
    candidates = list(_format_1_draws(division, folder))
    fingerprint = own_settings(folder).get("data", {}).get("validation")
    for candidate in candidates:
        validation = candidate.splits["validation"]
        if validation and (
            validation.fingerprint() == fingerprint or manifest.has_validation(folder, validation)
        ):
            return candidate
    return candidates[0]


def _format_1_draws(division: Division, folder: RunFolder) -> Iterator[Division]:
    """It knew only the groups that the user named, and from release 0.2.0 only exact copies."""
    whole = division.given["train"]
    for train in (
        [whole] if whole.groups is None else [whole, dataclasses.replace(whole, groups=None)]
    ):
        base = dataclasses.replace(division, given={**division.given, "train": train})
        if division.fold:
            number, count = division.fold
            held = holdout.fold_numbers(train, train.groups, count, division.seed) == number
        else:
            held = holdout.draw(train, train.groups, division.fraction or 0, division.seed)
        yield base.with_role("train", held, DRAWN)
    files = whole.images
    if isinstance(files, ImageFiles) and len(set(files.digests())) < len(files) and held.any():
        yield division.with_role("train", manifest.is_validation(folder, whole), DRAWN)
