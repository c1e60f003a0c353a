"""The metrics and the intervals that reports share."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import stats

_BINS = 15
_RESAMPLES, _FEWEST_TO_RESAMPLE = 1000, 10


def area_under_roc(truth: np.ndarray, probs: np.ndarray) -> float | None:
    """The chance that an image of the class scores above one that is not. A tie counts half."""
    from sklearn.metrics import roc_auc_score

    return float(roc_auc_score(truth, probs)) if truth.any() and not truth.all() else None


def average_precision(truth: np.ndarray, probs: np.ndarray) -> float | None:
    """The mean precision at each positive's own score."""
    from sklearn.metrics import average_precision_score

    return float(average_precision_score(truth, probs)) if truth.any() else None


def mean_of(rows: list[dict[str, Any]], key: str) -> float | None:
    """Averages a metric over the classes that have it."""
    values = [row[key] for row in rows if row[key] is not None]
    return float(np.mean(values)) if values else None


def log_loss(probs: np.ndarray) -> float:
    """The mean of minus the logarithm, with a floor that keeps one sure mistake finite."""
    return float(-np.log(np.maximum(probs.astype("float64"), 1e-15)).mean())


def calibration_error(is_right: np.ndarray, confidence: np.ndarray) -> float:
    """The gap between confidence and accuracy in 15 equal bins, weighted by their images."""
    bins = np.searchsorted(np.linspace(0, 1, _BINS + 1)[1:-1], confidence)
    gaps = np.bincount(bins, confidence.astype("float64") - is_right)
    return float(np.abs(gaps).sum() / len(confidence))


def interval(right: int, total: int) -> tuple[float, float]:
    """Wilson's 95% interval around a share."""
    low, high = stats.binomtest(right, total).proportion_ci(method="wilson")
    return float(low), float(high)


def bootstrap_interval(
    rows: np.ndarray, statistic: Callable[[np.ndarray], float] = float
) -> tuple[float, float] | None:
    """The 95% percentile bootstrap interval of a function of the mean of each image's row."""
    if (count := len(rows)) < _FEWEST_TO_RESAMPLE:
        return None
    rng, rows = np.random.default_rng(0), rows.astype("float64")
    draws = (
        np.bincount(rng.integers(count, size=count), minlength=count) for _ in range(_RESAMPLES)
    )
    low, high = np.nanpercentile([statistic(draw @ rows / count) for draw in draws], [2.5, 97.5])
    return float(low), float(high)
