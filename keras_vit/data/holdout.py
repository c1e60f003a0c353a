"""Divides a split so that each part has its share of every class, and no group is in two."""

from collections import Counter, defaultdict

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from keras_vit.config import note, warn
from keras_vit.data.sources.files import ImageFiles
from keras_vit.data.splits import Split

_ALL_COPIES = (
    "The images are copies of so few others that the validation split shares some with training."
)


def even_spread(count: int, most: int) -> np.ndarray:
    """Returns up to `most` of the indices below `count`, from the first to the last."""
    return np.linspace(0, count - 1, min(count, most)).astype(int)


def hold_out(
    split: Split, fraction: float, seed: int, by_content: bool = False
) -> tuple[Split, Split | None]:
    """Returns the rest and a seeded share of each class. No class loses its last image.

    With `by_content`, files that are copies of each other stay on one side.
    """
    if not fraction:
        return split, None
    held = _held(split, fraction, seed, by_content)
    if not held.any() and by_content and (held := _held(split, fraction, seed, False)).any():
        note(_ALL_COPIES)
    if held.any():
        return split.divide(held, seed, fraction=fraction)
    if split.groups is not None:
        warn(
            "There are too few groups to hold one out, so there is no validation split. If they "
            'need not stay together, pass `group_column=""` (--group-column).'
        )
    return split, None


def _held(split: Split, fraction: float, seed: int, by_content: bool) -> np.ndarray:
    """Returns whether each image is held out, which is never true of all."""
    groups, held = _groups(split, by_content), np.zeros(len(split), bool)
    copies = copy_numbers(split) if by_content else None
    if groups is None:
        strata = _strata(split)
        order = _shuffled_by_class(strata, seed)
        for members in np.split(order, np.flatnonzero(np.diff(strata[order])) + 1):
            held[members[: min(max(round(fraction * len(members)), 1), len(members) - 1)]] = True
        if copies is not None:
            held = _with_copies_together(held, copies, strata, order)
    else:
        held = _deal_groups(split, groups, np.array([1 - fraction, fraction]), seed) == 1

    # Strata alone do not keep every class in training, where images or groups have several.
    present = split.targets.classes_present() if split.multi_label or groups is not None else None
    if present is not None:
        present, units = present.tocsc(), copies if groups is None else groups
        for label in np.flatnonzero((present.sum(axis=0) > 0) & (~held @ present == 0)):
            first = present.indices[present.indptr[label]]
            held[first if units is None else units == units[first]] = False
    return held & (not held.all())


def copy_numbers(split: Split) -> np.ndarray | None:
    """Returns a number for each file that only its exact copies share, if any file has one."""
    if not isinstance(split.images, ImageFiles):
        return None
    digests = np.array(split.images.digests(), "uint64")
    distinct, numbers = np.unique(digests, return_inverse=True)
    return numbers if len(distinct) < len(split) else None


def _groups(split: Split, by_content: bool) -> np.ndarray | None:
    """Returns the split's groups, of which any two that share a file's content count as one."""
    groups = split.groups
    if groups is None or not by_content or (copies := copy_numbers(split)) is None:
        return groups
    size = groups.max() + copies.max() + 2
    links = sparse.coo_array(
        (np.ones(len(split)), (groups, groups.max() + 1 + copies)), (size, size)
    )
    return csgraph.connected_components(links, directed=False)[1][groups]


def _with_copies_together(
    held: np.ndarray, copies: np.ndarray, strata: np.ndarray, order: np.ndarray
) -> np.ndarray:
    """Draws as many of each class again, in the same order, but each image with its copies."""
    wanted, left = Counter(strata[held].tolist()), Counter(strata.tolist())
    members = defaultdict(list)
    for index in order.tolist():
        members[copies[index]].append(index)
    held = np.zeros(len(held), bool)
    for indices in members.values():
        counts = Counter(strata[indices].tolist())
        if wanted[strata[indices[0]]] > 0 and all(left[c] > count for c, count in counts.items()):
            held[indices] = True
            wanted.subtract(counts)
            left.subtract(counts)
    return held


def fold_numbers(split: Split, count: int, seed: int) -> np.ndarray:
    """Returns the fold, from 0, in which each image is for validation."""
    groups = _groups(split, by_content=True)
    groups = copy_numbers(split) if groups is None else groups
    if groups is not None and len(np.unique(groups)) < count:
        groups = _groups(split, by_content=False)  # Copies leave too few to deal out.
    units = len(split) if groups is None else len(np.unique(groups))
    if units < count:
        kind = "images" if groups is None else "groups"
        raise ValueError(f"{count} folds need at least {count} {kind}, but there are {units}.")
    if groups is not None:
        return _deal_groups(split, groups, np.full(count, 1 / count), seed)
    numbers = np.empty(len(split), int)
    numbers[_shuffled_by_class(_strata(split), seed)] = np.arange(len(split)) % count
    return numbers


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
