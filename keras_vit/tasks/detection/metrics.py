"""Average precision, as COCO's benchmark defines it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from keras_vit.images import boxes
from keras_vit.tasks.detection.decoding import THRESHOLD

IOUS = np.linspace(0.5, 0.95, 10)
RECALLS = np.linspace(0, 1, 101)
FALSE_ALARM, HIT, IGNORED = range(3)
_MOST_SCORED = 100  # Of a class's predictions for an image, unless it has more objects than that.


class Matches(NamedTuple):
    """What became of an image's predictions, and of its objects."""

    predicted: np.ndarray  # The boxes that are scored, best first.
    outcomes: np.ndarray  # `(predicted, IOUS)`: FALSE_ALARM, HIT or IGNORED.
    objects: np.ndarray  # The true boxes that count.
    found_with: np.ndarray  # The score that found each of those at an IoU of 0.5, or 0.

    def error(self) -> float:
        """Returns one less the F1 score at the default threshold, averaged over the IoUs."""
        outcomes = self.outcomes[self.predicted[:, 5] >= THRESHOLD]
        total = len(self.objects) + (outcomes != IGNORED).sum(axis=0)
        return float(np.mean((total - 2 * (outcomes == HIT).sum(axis=0)) / np.maximum(total, 1)))


def match(truth: np.ndarray, predicted: np.ndarray) -> Matches:
    """Gives each prediction, from the best on, the free object that it overlaps most."""
    truth = truth[truth[:, 4] >= 0]
    is_scored = np.zeros(len(predicted), bool)
    outcomes = np.full((len(predicted), len(IOUS)), FALSE_ALARM, "int8")
    found_with = np.zeros(len(truth))
    for label in np.unique(predicted[:, 4]):
        own = np.flatnonzero(truth[:, 4] == label)
        most = _MOST_SCORED if len(own) <= _MOST_SCORED else 2 * len(own)
        indices = np.flatnonzero(predicted[:, 4] == label)[:most]
        is_scored[indices] = True
        is_crowd, is_taken = truth[own, 5] > 0, np.zeros((len(IOUS), len(own)), bool)
        for index in indices if len(own) else ():
            overlaps = boxes.iou(predicted[index : index + 1], truth[own], is_crowd)
            reaches = overlaps >= IOUS[:, None]
            free = np.where(reaches & ~is_crowd & ~is_taken, overlaps, 0)
            best, hits = len(own) - 1 - free[:, ::-1].argmax(axis=1), free.max(axis=1) > 0
            is_taken[hits, best[hits]] = True
            outcomes[index, (reaches & is_crowd).any(axis=1)] = IGNORED
            outcomes[index, hits] = HIT
            if hits[0]:
                found_with[own[best[0]]] = predicted[index, 5]
    counts = truth[:, 5] == 0
    return Matches(predicted[is_scored], outcomes[is_scored], truth[counts], found_with[counts])


class Ranking:
    """Each class's predictions for all the images, in the order of their scores."""

    def __init__(self, matches: Sequence[Matches], classes: int) -> None:
        predicted, outcomes, objects, _ = map(np.concatenate, zip(*matches, strict=True))
        images = np.repeat(np.arange(len(matches)), [len(x.predicted) for x in matches])
        order = np.lexsort((-predicted[:, 5], predicted[:, 4]))
        ends = np.searchsorted(predicted[order, 4], np.arange(1, classes))
        self.by_class = [(images[own], outcomes[own].T) for own in np.split(order, ends)]
        self.object_images = np.repeat(np.arange(len(matches)), [len(x.objects) for x in matches])
        self.object_classes = objects[:, 4].astype(int)

    def precisions(self, weights: np.ndarray) -> np.ndarray:
        """Returns `(classes, IOUS, RECALLS)`, with NaN for a class without objects.

        `weights` says how often each image counts.
        """
        classes = len(self.by_class)
        totals = np.bincount(self.object_classes, weights[self.object_images], classes)
        result = np.full((classes, len(IOUS), len(RECALLS)), np.nan)
        for label in np.flatnonzero(totals):
            images, outcomes = self.by_class[label]
            hits = np.cumsum((outcomes == HIT) * weights[images], axis=1)
            scored = np.cumsum((outcomes != IGNORED) * weights[images], axis=1)
            precision = np.pad(hits / np.maximum(scored, 1), ((0, 0), (0, 1)))
            # At each recall, the best precision that is had with at least that recall.
            precision = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
            for row, recall in enumerate(hits / totals[label]):
                result[label, row] = precision[row, np.searchsorted(recall, RECALLS)]
        return result
