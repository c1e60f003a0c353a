"""From a detector's outputs to boxes, by non-maximum suppression."""

import numpy as np
from scipy import special

from keras_vit.images import boxes

THRESHOLD = 0.5  # The default least score.
_LEAST_SCORE = 0.001
_SAME_OBJECT = 0.5  # The IoU above which two boxes of a class are of one object,
_VOTES = 0.7  # and that above which the lesser has a say in where the object is.
_MOST, _NEVER_DROPPED = 300, 0.25  # Past this many boxes, only those with this score are kept.


def decode(outputs: np.ndarray) -> np.ndarray:
    """Returns the boxes of one image's `(rows, columns, 4 + classes)`, best first."""
    cells = outputs.reshape(-1, outputs.shape[-1])
    scores = special.expit(cells[:, 4:])
    count = min(len(cells), int(np.count_nonzero(scores >= _LEAST_SCORE)))
    best = np.sort(np.argpartition(-scores, count - 1, axis=None)[:count])
    cell, label = np.unravel_index(best, scores.shape)
    candidates = np.column_stack([cells[cell, :4].clip(0, 1), label, scores[cell, label]])
    return suppressed(candidates[boxes.area(candidates) > 1e-12])


def suppressed(candidates: np.ndarray) -> np.ndarray:
    """Keeps the best of each class's boxes that overlap, and returns them best first.

    It moves to the mean of those that nearly agree with it, weighted by their scores.
    """
    candidates = candidates[np.argsort(-candidates[:, 5], kind="stable")]
    by_left = np.argsort(candidates[:, 0])
    lefts = candidates[by_left, 0]
    is_left, kept = np.ones(len(candidates), bool), list[list[float]]()
    for index, (left, _, right, _, label, score) in enumerate(candidates.tolist()):
        if len(kept) >= _MOST and score < _NEVER_DROPPED:
            break
        if is_left[index]:
            # A box with that much overlap begins within a width of this one.
            start, stop = np.searchsorted(lefts, [2 * left - right, right])
            near = by_left[start:stop]
            near = near[is_left[near] & (candidates[near, 4] == label)]
            overlaps = boxes.iou(candidates[index : index + 1], candidates[near])[0]
            is_left[near[overlaps > _SAME_OBJECT]] = False
            voters = candidates[near[overlaps > _VOTES]]
            kept.append([*np.average(voters[:, :4], 0, voters[:, 5]), label, score])
    return np.reshape(kept, (-1, 6))
