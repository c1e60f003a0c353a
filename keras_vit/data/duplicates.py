"""Finds duplicate images by their hashes: exact, re-saved, resized and re-exposed ones.

Embeddings will not do for this: they hold two photos of one thing closer than a photo and its
blurred copy. A distance here is one minus the correlation of two perceptual hashes. Where images
are much alike, as X-rays are, duplicates must be nearer still. So the limits depend on an image's
spacing: its distances to its 9th and its 25th nearest images, which are taken to be merely like it.
"""

import contextlib
import hashlib
import zipfile
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import cluster, sparse
from scipy.sparse import csgraph

from keras_vit.data.readers import cache
from keras_vit.images import hashing

_RANKS = (8, 24)  # Of the neighbours that give the narrow and the wide spacing.
_FEWEST = 8  # Fewer images than this tell nothing of their spacing.
_ROUNDING = 1e-4  # The distance that rounding a hash may hide.
# The farthest that two images may be: in all, and as a share of the wide spacing.
_FARTHEST, _SIMILAR_SHARE = 0.1, 0.35
_FARTHEST_DUPLICATE, _DUPLICATE_SHARE = 0.06, 0.03
_NARROW_SHARE = 0.4  # Of the square of the narrow spacing, which duplicates may reach instead.
_TINT = 12  # The most that duplicates differ in their percentage of red or of blue.
# Up to `_ALL_PAIRS` images, every pair is compared. Beyond, those in a leaf of a random tree are.
_ALL_PAIRS, _TREES, _LEAF = 2048, 8, 256
_LEAST_CACHED = 20_000  # Images.
_VERSION = 1  # Raise it when a search would come out differently.


class Pairs(NamedTuple):
    """Indices of similar images. Those that are not duplicates may show one thing twice."""

    first: np.ndarray
    second: np.ndarray
    distance: np.ndarray
    is_duplicate: np.ndarray


def duplicates_of(hashes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Returns whether each image has a duplicate among the others."""
    if not len(hashes) or not len(others):
        return np.zeros(len(hashes), bool)
    both = np.concatenate([hashes, others])
    _, firsts, numbers = np.unique(both["digest"], return_index=True, return_inverse=True)
    is_other = np.zeros(len(firsts), bool)
    is_other[numbers[len(hashes) :]] = True
    pairs, found = _similar_pairs(both["perceptual"][firsts]), is_other.copy()
    found[pairs.first[pairs.is_duplicate & is_other[pairs.second]]] = True
    found[pairs.second[pairs.is_duplicate & is_other[pairs.first]]] = True
    return found[numbers[: len(hashes)]]


def is_filler(hashes: np.ndarray) -> np.ndarray:
    """Returns whether each image tells nothing: it is a repeated blank, or all are the same."""
    _, copies, counts = np.unique(hashes["digest"], return_inverse=True, return_counts=True)
    is_blank = ~hashes["perceptual"][:, : hashing.SHAPE_BYTES].any(axis=1)
    return (is_blank & (counts[copies] > 1)) | (len(counts) == 1)


def duplicate_sets(hashes: np.ndarray) -> list[list[int]]:
    """Returns the indices in each set of images that duplicates connect."""
    pairs = _pairs(hashes)
    numbers = components(
        len(hashes), pairs.first[pairs.is_duplicate], pairs.second[pairs.is_duplicate]
    )
    order = np.flatnonzero(np.bincount(numbers)[numbers] > 1)
    order = order[np.argsort(numbers[order], kind="stable")]
    sets = np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1)
    return sorted(members.tolist() for members in sets if len(members))


def merge_similar(groups: np.ndarray, hashes: np.ndarray, largest: int) -> tuple[np.ndarray, bool]:
    """Merges groups that have similar images, into groups of at most `largest` images.

    A video or a placeholder may chain more together. Such a chain is cut at its weakest links,
    into pieces of a third of that size, which can be dealt out evenly.

    Returns:
        Each image's new group, and whether any duplicates were parted.
    """
    pairs = _pairs(hashes)
    groups = np.unique(groups, return_inverse=True)[1]
    first, second, sizes = groups[pairs.first], groups[pairs.second], np.bincount(groups)
    chains = components(len(sizes), first, second)
    is_joined = np.bincount(chains, sizes)[chains[first]] <= largest

    _, copies, counts = np.unique(hashes["digest"], return_inverse=True, return_counts=True)
    is_placeholder = counts[copies[pairs.first]] > largest // 3
    order = np.lexsort((pairs.distance, is_placeholder))
    order = order[~is_joined[order]]
    pieces = cluster.hierarchy.DisjointSet(np.union1d(first[order], second[order]).tolist())
    for link, a, b in zip(order, first[order].tolist(), second[order].tolist(), strict=True):
        size = sizes[pieces[a]] + sizes[pieces[b]]
        if size <= largest // 3 and pieces.merge(a, b):
            sizes[pieces[a]], is_joined[link] = size, True

    merged = components(len(sizes), first[is_joined], second[is_joined])
    is_parted = pairs.is_duplicate & (merged[first] != merged[second])
    return merged[groups], not is_filler(hashes)[pairs.first[is_parted]].all()


def components(count: int, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns a number for each of `count` items, which all that the links connect share."""
    graph = sparse.coo_array((np.ones(len(first)), (first, second)), (count, count))
    return csgraph.connected_components(graph, directed=False)[1]


def _pairs(hashes: np.ndarray) -> Pairs:
    """Pairs each exact copy with the one before it, and the first with any similar images."""
    order = np.argsort(hashes["digest"], kind="stable")
    is_copy = np.concatenate([[False], np.diff(hashes["digest"][order]) == 0])
    firsts, copies = order[~is_copy], np.flatnonzero(is_copy)
    exact = (order[copies - 1], order[copies], np.zeros(len(copies)), np.ones(len(copies), bool))
    pairs = _similar_pairs(hashes["perceptual"][firsts])
    pairs = pairs._replace(first=firsts[pairs.first], second=firsts[pairs.second])
    return Pairs(*map(np.concatenate, zip(exact, pairs, strict=True)))


def _similar_pairs(perceptual: np.ndarray) -> Pairs:
    """Searches the hashes, or recalls the result of a long search from the cache."""
    if len(perceptual) < _LEAST_CACHED:
        return _search(perceptual)
    place = cache.entry("duplicates", _VERSION, hashlib.sha256(perceptual.tobytes()).hexdigest())
    damage = (OSError, EOFError, TypeError, ValueError, zipfile.BadZipFile)
    with contextlib.suppress(*damage), open(place, "rb") as stream, np.load(stream) as file:
        return Pairs(*file.values())
    pairs = _search(perceptual)
    with contextlib.suppress(OSError), cache.writing(place) as draft, open(draft, "wb") as output:
        np.savez(output, *pairs)
    return pairs


def _search(perceptual: np.ndarray) -> Pairs:
    # Sums of products of int8 are exact in float32, so every machine finds the same pairs.
    shapes = perceptual[:, : hashing.SHAPE_BYTES].astype("float32")
    lengths = np.sqrt(np.einsum("ij,ij->i", shapes, shapes))
    spacing = np.ones((len(shapes), 2), "float32")
    found: list[tuple[np.ndarray, ...]] = [
        (np.zeros(0, int), np.zeros(0, int), np.zeros(0, "float32"))
    ]
    for leaf in _leaves(shapes, lengths):
        block, scale = shapes[leaf], 1 / lengths[leaf]
        products = block @ np.ascontiguousarray(block.T)
        products *= scale
        np.fill_diagonal(products, -np.inf)
        rows = np.flatnonzero(products.max(axis=1) * scale > 1 - _FARTHEST)
        if not len(rows):
            continue
        distances = np.maximum(1 - products[rows] * scale[rows, None], 0)
        if len(leaf) >= _FEWEST:
            ranks = np.minimum(_RANKS, len(leaf) - 2)
            in_leaf = np.partition(distances, ranks, axis=1)[:, ranks]
            spacing[leaf[rows]] = np.minimum(spacing[leaf[rows]], in_leaf)
        limits = np.minimum(_SIMILAR_SHARE * spacing[leaf[rows], 1], _FARTHEST)
        row, column = np.nonzero(distances + _ROUNDING < limits[:, None])
        first, second = leaf[rows[row]], leaf[column]
        found.append(tuple(x[first < second] for x in (first, second, distances[row, column])))

    first, second, distance = map(np.concatenate, zip(*found, strict=True))
    once = np.unique(first * len(shapes) + second, return_index=True)[1]
    first, second, distance = first[once], second[once], distance[once] + _ROUNDING
    narrow, wide = np.minimum(spacing[first], spacing[second]).T
    limit = np.maximum(_NARROW_SHARE * narrow**2, _DUPLICATE_SHARE * wide)
    limit = np.minimum(limit, _FARTHEST_DUPLICATE)
    tints = perceptual[:, hashing.SHAPE_BYTES :]
    is_duplicate = (distance < limit) & (np.abs(tints[first] - tints[second]).max(axis=1) <= _TINT)
    is_similar = distance < _SIMILAR_SHARE * wide
    return Pairs(*(x[is_similar] for x in (first, second, distance, is_duplicate)))


def _leaves(shapes: np.ndarray, lengths: np.ndarray) -> Iterator[np.ndarray]:
    """Yields sets of images to compare. Two near ones are likely to share at least one."""
    everyone = np.flatnonzero(lengths)  # A blank image is like no other.
    if len(everyone) <= _ALL_PAIRS:
        yield from [everyone] if len(everyone) else []
        return
    random = np.random.RandomState(0)
    depth = int(np.ceil(np.log2(len(everyone) / _LEAF)))
    for _ in range(_TREES):
        directions = random.randint(-8, 9, (depth, shapes.shape[1])).astype("float32")
        nodes = [everyone]
        for heights in directions @ shapes.T / np.maximum(lengths, 1):
            # The index breaks ties, so that the halves do not depend on how NumPy partitions.
            keys = (heights * 2**20).astype("int64") << 32 | np.arange(len(shapes))
            nodes = [half for node in nodes for half in _halves(keys[node])]
        yield from nodes


def _halves(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    middle = len(keys) // 2
    indices = np.partition(keys, middle) & (2**32 - 1)
    return indices[:middle], indices[middle:]
