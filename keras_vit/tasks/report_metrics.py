"""The measures that the reports of classes share."""

from typing import Any

import numpy as np
from scipy import stats

_BINS = 15


def area_under_roc(truth: np.ndarray, probs: np.ndarray) -> float | None:
    """The chance that an image of the class scores above one that is not. A tie counts half."""
    positives, negatives = int(truth.sum()), int((~truth).sum())
    if not positives or not negatives:
        return None
    above = stats.rankdata(probs)[truth].sum() - positives * (positives + 1) / 2
    return float(above / (positives * negatives))


def mean_of(rows: list[dict[str, Any]], key: str) -> float | None:
    """Averages a figure over the classes that have it."""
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
    z = stats.norm.ppf(0.975)
    centre = (right + z**2 / 2) / (total + z**2)
    half = z * np.sqrt(right * (total - right) / total + z**2 / 4) / (total + z**2)
    return float(max(centre - half, 0)), float(min(centre + half, 1))


class WorstImages:
    """Keeps the pixels of the images with the highest scores, as batches pass."""

    def __init__(self, count: int) -> None:
        self.count, self.seen = count, 0
        self.kept: list[tuple[float, int, np.ndarray]] = []

    def add(self, images: np.ndarray, scores: np.ndarray, where: Any = True) -> None:
        """Considers those of the next images for which `where` holds."""
        chosen = np.flatnonzero(np.broadcast_to(where, len(images))).tolist()
        self.kept += [(-scores[i], self.seen + i, images[i].copy()) for i in chosen]
        self.kept = sorted(self.kept, key=lambda item: item[:2])[: self.count]
        self.seen += len(images)

    def by_index(self) -> dict[int, np.ndarray]:
        """Returns them by their places among all the images, the worst first."""
        return {index: image for _, index, image in self.kept}
