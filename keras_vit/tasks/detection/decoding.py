"""From a detector's outputs to boxes, by soft non-maximum suppression (arXiv 1704.04503)."""

import heapq
import itertools

import numpy as np
from scipy import special

from keras_vit.images import boxes

THRESHOLD = 0.5  # The default least score.
_LEAST_SCORE = 0.001
_SAME_OBJECT = 0.8  # The IoU above which two boxes of a class are of one object,
_MAYBE_SAME = 0.5  # and that above which they probably are.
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

    It moves to the mean of those that nearly agree with it, weighted by their scores. One that
    overlaps it less may be another object, and stays with at most a quarter of its score.
    """
    candidates = candidates[np.argsort(candidates[:, 0], kind="stable")]
    lefts, scores = candidates[:, 0].copy(), candidates[:, 5].copy()
    queue, kept = sorted(zip((-scores).tolist(), itertools.count())), list[list[float]]()
    while queue:
        priority, index = heapq.heappop(queue)
        if (score := scores[index]) < _LEAST_SCORE:
            continue
        if score < -priority:  # It has been lowered since it was queued.
            heapq.heappush(queue, (-score, index))
            continue
        if len(kept) >= _MOST and score < _NEVER_DROPPED:
            break
        left, _, right, _, label, _ = candidates[index]
        # A box with that much overlap begins within a width of this one.
        near = np.arange(*np.searchsorted(lefts, [2 * left - right, right]))
        near = near[(scores[near] > 0) & (candidates[near, 4] == label)]
        overlaps = boxes.iou(candidates[index : index + 1], candidates[near])[0]
        voters = near[overlaps > _SAME_OBJECT]
        kept.append([*np.average(candidates[voters, :4], 0, scores[voters]), label, score])
        scores[near] *= np.where(overlaps > _MAYBE_SAME, np.square(1 - overlaps), 1)
        scores[voters] = 0
    return np.reshape(kept, (-1, 6))
