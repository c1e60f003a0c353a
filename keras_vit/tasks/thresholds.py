"""The probability at which each class reaches a given recall, and its cost in false alarms."""

import decimal
import math
from collections.abc import Iterator, Sequence

import numpy as np

from keras_vit.tasks.report import Row, Section, Table

_RECALLS = (90, 95, 99)  # Per cent.


def for_recalls(name: str, truth: np.ndarray, probs: np.ndarray) -> Iterator[Row]:
    """Yields the highest threshold for each recall. An image counts at or above it."""
    positives, negatives = np.sort(probs[truth])[::-1], probs[~truth]
    if not len(positives) or not len(negatives):
        return
    for percent in _RECALLS:
        rank = math.ceil(percent * len(positives) / 100)
        false_alarms = int(np.count_nonzero(negatives >= positives[rank - 1]))
        yield {
            "name": name,
            "recall": percent / 100,
            "threshold": float(positives[rank - 1]),
            "false_alarms": false_alarms,
            "false_alarm_rate": false_alarms / len(negatives),
            # A new image of the class is as likely to fall in any gap between these.
            "expected_recall": rank / (len(positives) + 1),
        }


def section(rows: Sequence[Row]) -> Iterator[Section]:
    """Yields the page's section for these rows of `for_recalls`, if there are any."""
    if not rows:
        return
    header = ("class", "recall", "threshold", "false alarms", "their rate", "expected recall")
    cells = [
        (name, f"{recall:.0%}", _rounded_down(threshold), *rest)
        for name, recall, threshold, *rest in map(dict.values, rows)
    ]
    text = (
        "Flag an image where a class's probability is at least the threshold. False alarms are the "
        "images of other classes that this flags. These same images chose the thresholds, so the "
        "last column gives the recall to expect on new ones. It is lower where a class has few."
    )
    yield Section("Thresholds for a high recall", [text, Table(header, cells)])


def _rounded_down(threshold: float) -> str:
    """Keeps four digits of the distance from 0 or from 1, since thresholds crowd at both ends."""
    nines = int(-math.log10(1 - threshold)) if threshold < 1 else 0
    return f"{decimal.Context(4 + nines, decimal.ROUND_DOWN).create_decimal(threshold):g}"
