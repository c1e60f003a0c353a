"""Groups images that are copies of each other, though resized or encoded anew.

Embeddings will not do for this: they hold two photos of one thing closer than a photo and its
blurred copy. So images are compared by the coarse shapes in their sketches.
"""

import hashlib

import numpy as np
from scipy import fft, sparse
from scipy.sparse import csgraph

_WAVES = 8  # The lowest frequencies along each side, which survive any resizing.
_FARTHEST, _SURELY = 0.1, 0.002  # One minus the correlation of two images' shapes.
# Where images are much alike, as X-rays are, a copy must be nearer still. So between those two the
# limit is a share of the square of the distance to the tenth nearest image.
_NEIGHBOURS, _SHARE = 10, 0.25
_COLOUR = 6  # The most that the mean colours of the two images' quarters may differ, in levels.
_BLOCK_VALUES = 2**22


def copy_groups(sketches: np.ndarray, digests: np.ndarray | None = None) -> list[list[int]]:
    """Returns the indices in each group of copies. Files with one digest are copies in any case."""
    everyone = np.arange(len(sketches))
    hashes = [hashlib.sha256(sketch.tobytes()).digest() for sketch in sketches]
    _, firsts, which = np.unique(hashes, True, True)
    links = [np.stack([everyone, firsts[which]]), firsts[_near_pairs(sketches, firsts)]]
    if digests is not None:
        _, firsts, which = np.unique(digests, True, True)
        links.append(np.stack([everyone, firsts[which]]))
    pairs = np.concatenate(links, axis=1)
    graph = sparse.coo_array((np.ones(pairs.shape[1]), tuple(pairs)), (len(sketches),) * 2)
    numbers = csgraph.connected_components(graph, directed=False)[1]
    order = np.argsort(numbers, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1)
    return sorted(group.tolist() for group in groups if len(group) > 1)


def _shapes(sketches: np.ndarray) -> np.ndarray:
    """Returns unit vectors of the lowest frequencies, weighted so that each has a like say."""
    waves = fft.dctn(sketches.mean(axis=-1, dtype="float32"), axes=(1, 2), norm="ortho")
    weights = np.hypot(*np.indices((_WAVES, _WAVES), "float32"))
    shapes = (waves[:, :_WAVES, :_WAVES] * weights).reshape(len(sketches), -1)
    lengths = np.linalg.norm(shapes, axis=1, keepdims=True)
    return np.where(lengths > 30, shapes / np.maximum(lengths, 30), 0)  # A blank has no shape.


def _near_pairs(sketches: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """Returns `(2, pairs)` of places in `chosen`. Only a few rows of distances exist at a time."""
    count = len(chosen)
    parts = np.array_split(chosen, count // 4096 + 1)
    shapes = np.concatenate([_shapes(sketches[part]) for part in parts])
    _, height, width, _ = sketches.shape
    quarters = sketches.reshape(-1, 2, height // 2, 2, width // 2, 3)
    colours = quarters.mean(axis=(2, 4), dtype="float32")[chosen].reshape(count, -1)
    pairs, step = [], max(_BLOCK_VALUES // count, 1)
    for start in range(0, count, step):
        alike = shapes[start : start + step] @ shapes.T
        np.fill_diagonal(alike[:, start:], -1)
        for row in np.flatnonzero(alike.max(axis=1) > 1 - _FARTHEST):
            distances = 1 - alike[row]
            nearest = np.argpartition(distances, min(_NEIGHBOURS, count) - 1)[:_NEIGHBOURS]
            limit = np.clip(_SHARE * min(distances[nearest].max(), 1) ** 2, _SURELY, _FARTHEST)
            tints = np.abs(colours[nearest] - colours[start + row]).mean(axis=1)
            chosen = nearest[(distances[nearest] < limit) & (tints < _COLOUR)]
            pairs += [(start + row, other) for other in chosen]
    return np.array(pairs, int).reshape(-1, 2).T
