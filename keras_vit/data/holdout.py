"""Draws images so that each part has its share of every class, and no group is in two.

A `unit` is what must stay on one side: a group, such as a patient, or a set of similar images.
"""

from collections import Counter, defaultdict

import numpy as np
from scipy import sparse

from keras_vit.config import counted, note, warn
from keras_vit.data import duplicates
from keras_vit.data.splits import Split

_NEVER_CUT = 12  # So many similar images stay together even in a small data set.
_MOST_HELD_OUT = 0.4  # The share that may be held out so that each class is scored.


def even_spread(count: int, most: int) -> np.ndarray:
    """Returns up to `most` of the indices below `count`, from the first to the last."""
    return np.linspace(0, count - 1, min(count, most)).astype(int)


def hold_out(split: Split, fraction: float, seed: int) -> tuple[Split, Split | None]:
    """Returns the rest and a seeded share of each class, with no regard to duplicates."""
    held = draw(split, split.groups, fraction, seed)
    return (split.subset(~held), split.subset(held)) if held.any() else (split, None)


def units_of(split: Split, folds: int | None = None) -> np.ndarray | None:
    """Returns each image's unit for a validation split or for folds, or `None` if all are alone."""
    if not split.images.is_quick_to_hash:
        return split.groups
    hashes, groups = split.images.hashes(), split.groups
    if (hashes["digest"] == hashes["digest"][0]).all():
        return groups
    largest = max(len(split) // (folds or 5), _NEVER_CUT)
    if groups is not None:
        largest = max(largest, 2 * np.unique(groups, return_counts=True)[1].max())
    else:  # Any number of exact copies can stay in training, but each fold takes its share.
        groups = np.arange(len(split)) if folds else hashes["digest"]
    units, is_cut = duplicates.merge_similar(groups, hashes, largest)
    if is_cut:
        warn(
            "Too many images are duplicates of each other for all to stay on one side of a split, "
            "as a video's frames or a placeholder are. They are divided where they differ most."
        )
    if split.groups is not None:
        return units if units.max() + 1 < len(np.unique(split.groups)) else split.groups
    sizes = np.bincount(units)
    if not (together := sizes[sizes > 1]).size:
        return None
    note(
        f"{counted(together.sum(), 'image', 'are')} duplicates or nearly so, in "
        f"{counted(len(together), 'set')}. Each set stays on one side of the validation split."
    )
    return units


def draw(split: Split, units: np.ndarray | None, fraction: float, seed: int) -> np.ndarray:
    """Returns whether each image is held out. No class loses its last image."""
    held = np.zeros(len(split), bool)
    if not fraction or not len(split):
        return held
    if units is not None and split.groups is not None:
        held = _deal_groups(split, units, np.array([1 - fraction, fraction]), seed) == 1
    else:
        strata = _strata(split)
        order = _shuffled_by_class(strata, seed)
        for members in np.split(order, np.flatnonzero(np.diff(strata[order])) + 1):
            held[members[: min(max(round(fraction * len(members)), 1), len(members) - 1)]] = True
        if units is not None:
            held = _with_units_together(held, units, strata, order)
    # Strata alone do not keep every class in training, where images or groups have several.
    if split.task != "classification" or split.groups is not None:
        held = sparing_each_class(split, held, units)
    return held & (not held.all())


def sparing_each_class(split: Split, taken: np.ndarray, units: np.ndarray | None) -> np.ndarray:
    """Returns `taken` without the first unit of each class that it would take whole."""
    taken = taken.copy()
    if (present := split.targets.classes_present()) is not None:
        present = present.tocsc()
        for label in np.flatnonzero((present.sum(axis=0) > 0) & (~taken @ present == 0)):
            first = present.indices[present.indptr[label]]
            taken[first if units is None else units == units[first]] = False
    return taken


def with_each_class(split: Split, held: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Also holds out the smallest unit of each class that has none there, and has two to spare.

    A tenth of a few groups may be of a single class, whose score would say nothing of the rest.
    """
    units, labels = np.unique(units, return_inverse=True)[1], _strata(split)
    sizes, added = np.bincount(units), []
    present = sparse.csr_array((np.ones(len(units)), (labels, units)))
    for label in np.setdiff1d(labels, labels[held]):
        own = present.indices[present.indptr[label] : present.indptr[label + 1]]
        if len(own) > 2:
            added.append(own[sizes[own].argmin()])
    wider = sparing_each_class(split, held | np.isin(units, added), units)
    return wider if wider.mean() <= _MOST_HELD_OUT else held


def _with_units_together(
    held: np.ndarray, units: np.ndarray, strata: np.ndarray, order: np.ndarray
) -> np.ndarray:
    """Draws as many of each class again, in the same order, but each image with its unit."""
    wanted, left = Counter(strata[held].tolist()), Counter(strata.tolist())
    members, stratum = defaultdict(list), strata.tolist()
    for index, unit in zip(order.tolist(), units[order].tolist(), strict=True):
        members[unit].append(index)

    def excess(indices: list[int]) -> int:
        return max(len(indices) - 2 * wanted[stratum[indices[0]]], 0)

    held, begun = np.zeros(len(held), bool), set[int]()
    for indices, is_large in [(x, excess(x) > 0) for x in sorted(members.values(), key=excess)]:
        # A unit that would swamp its class's share is the last resort.
        if wanted[stratum[indices[0]]] <= 0 or (is_large and stratum[indices[0]] in begun):
            continue
        counts = Counter(stratum[index] for index in indices)
        if all(left[c] > count for c, count in counts.items()):
            held[indices] = True
            wanted.subtract(counts)
            left.subtract(counts)
            begun.update(counts)
    return held


def fold_numbers(split: Split, units: np.ndarray | None, count: int, seed: int) -> np.ndarray:
    """Returns the fold, from 0, in which each image is for validation."""
    if units is not None and len(np.unique(units)) < count:
        units = split.groups  # Duplicates leave too few to deal out.
    available = len(split) if units is None else len(np.unique(units))
    if available < count:
        kind = "images" if units is None else "groups"
        raise ValueError(f"{count} folds need at least {count} {kind}, but there are {available}.")
    if units is not None:
        return _deal_groups(split, units, np.full(count, 1 / count), seed)
    numbers = np.empty(len(split), int)
    numbers[_shuffled_by_class(_strata(split), seed)] = np.arange(len(split)) % count
    return numbers


def quick_folds(split: Split, count: int, seed: int) -> np.ndarray:
    """Returns folds for choosing a setting: with no message, and fewer if the images are."""
    units = np.arange(len(split)) if split.groups is None else split.groups
    if split.images.is_quick_to_hash:
        largest = max(len(split) // count, _NEVER_CUT)
        units = duplicates.merge_similar(units, split.images.hashes(), largest)[0]
    if len(np.unique(units)) < count:
        units = np.arange(len(split))
    return _deal_groups(split, units, np.full(count, 1 / count), seed)


def _shuffled_by_class(strata: np.ndarray, seed: int) -> np.ndarray:
    # RandomState's stream is frozen, so the same images are drawn under every NumPy.
    order = np.random.RandomState(seed).permutation(len(strata))
    return order[np.argsort(strata[order], kind="stable")]


def _deal_groups(split: Split, groups: np.ndarray, shares: np.ndarray, seed: int) -> np.ndarray:
    """Returns each image's part. Each group in turn goes where its classes are most lacking."""
    groups, strata = (np.unique(x, return_inverse=True)[1] for x in (groups, _strata(split)))
    # Each group's share of each class.
    portions = sparse.csr_array((1 / np.bincount(strata)[strata], (groups, strata)))
    order = np.random.RandomState(seed).permutation(portions.shape[0])
    heaviness = np.round(np.log2(portions.power(2).sum(axis=1)) / 2)
    order = order[np.argsort(-heaviness[order], kind="stable")]  # Light ones even things out.

    sizes, parts = np.bincount(groups), np.empty(len(order), int)
    filled, images = np.zeros((len(shares), portions.shape[1])), np.zeros(len(shares))
    for turn, group in enumerate(order):
        own = slice(*portions.indptr[group : group + 2])
        classes, amounts = portions.indices[own], portions.data[own]
        # How much the sum of squares would grow, which is least where all have their share.
        growth = np.round((2 * filled[:, classes] + amounts) @ amounts / shares / amounts.max(), 9)
        if len(order) - turn <= np.count_nonzero(images == 0):  # No part may stay empty.
            growth[images > 0] = np.inf
        parts[group] = part = np.lexsort((images / shares, growth))[0]
        filled[part, classes] += amounts
        images[part] += sizes[group]
    return parts[groups]


def _strata(split: Split) -> np.ndarray:
    strata = split.targets.strata()
    return np.zeros(len(split), int) if strata is None else strata
