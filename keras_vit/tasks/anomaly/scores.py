"""From the distances of an image's patches to its score and its map, and to a threshold."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image
from scipy import ndimage, stats

FALSE_ALARMS = 0.05  # The default share of normal images that are past the threshold.
_TOP_SHARE = 0.01  # Of the patches, whose mean distance is the image's score.
_SMOOTHING = 1.2  # Patches.


def image_scores(distances: np.ndarray) -> np.ndarray:
    """Returns a score for each of `(images, rows, columns, 1)`."""
    flat = np.sort(distances.reshape(len(distances), -1))
    return flat[:, -math.ceil(_TOP_SHARE * flat.shape[1]) :].mean(axis=1)


def anomaly_map(distances: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Smooths one image's `(rows, columns, 1)`, and resizes that to a height and a width."""
    smooth = ndimage.gaussian_filter(
        distances[..., 0].astype("float32"), _SMOOTHING, mode="nearest"
    )
    return np.array(Image.fromarray(smooth).resize((size[1], size[0]), Image.Resampling.BILINEAR))


def threshold_of(normal_scores: np.ndarray, false_alarms: float) -> float:
    """Returns the score that this share of new normal images is expected to exceed.

    Past the highest of the scores, that is a prediction interval of a normal distribution.
    """
    count, scores = len(normal_scores), normal_scores.astype("float64")
    threshold = float(np.quantile(scores, 1 - false_alarms, method="weibull"))
    if false_alarms * (count + 1) >= 1:
        return threshold
    spread = stats.t.isf(false_alarms, count - 1) * scores.std(ddof=1) * math.sqrt(1 + 1 / count)
    return max(threshold, float(scores.mean() + spread))
