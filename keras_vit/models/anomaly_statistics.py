"""What a model remembers of its normal images, for `anomaly_score` and `anomaly_threshold`."""

import dataclasses
import hashlib
import io
from typing import Any, Self

import keras
import numpy as np
from scipy import linalg

from keras_vit.backend import replicas
from keras_vit.config import place_of
from keras_vit.models.state import state_of

_SMALL_WEIGHT = 100_000  # Values.
_SHRINKAGE = 1e-3  # The least share of the covariance that is the identity.
_PRIOR_IMAGES = 10  # A class's radius starts as the common one, with the weight of so many images.


@dataclasses.dataclass(frozen=True)
class AnomalyStatistics:
    """The scores of held-out normal images and, for a classifier, a Gaussian for each class.

    Attributes:
        normal_scores: It is empty where no image was held out.
        whitening: `(width, width)`: gives unit features the identity as their shared covariance.
        means: `(classes, width)`, whitened.
        radii: `(classes,)`: how far each class's images lie from its mean, with 1 as usual.
    """

    normal_scores: np.ndarray
    whitening: np.ndarray | None = None
    means: np.ndarray | None = None
    radii: np.ndarray | None = None

    @classmethod
    def of_classes(cls, features: np.ndarray, labels: np.ndarray) -> Self:
        """Fits the Gaussians to the features of training images."""
        from sklearn import covariance

        units, labels = _unit(features), np.unique(labels, return_inverse=True)[1]
        means = np.stack([units[labels == x].mean(axis=0) for x in range(labels.max() + 1)])
        spread = units - means[labels]
        shrinkage = covariance.ledoit_wolf_shrinkage(spread, assume_centered=True)
        shared = spread.T @ spread / len(spread)
        shared = covariance.shrunk_covariance(shared, np.clip(shrinkage, _SHRINKAGE, 1))
        variances, axes = linalg.eigh(shared)
        whitening = axes / np.sqrt(np.maximum(variances, 1e-10))
        squares = np.bincount(labels, np.square(spread @ whitening).sum(axis=1)) + 1e-12
        degrees_of_freedom = np.bincount(labels) - 1
        scaled = squares / squares.sum() * degrees_of_freedom.sum()  # The pooled variance is 1.
        radii = np.sqrt((scaled + _PRIOR_IMAGES) / (degrees_of_freedom + _PRIOR_IMAGES))
        arrays = (np.empty(0), whitening, means @ whitening, radii)
        return cls(*(array.astype("float32") for array in arrays))

    def scores(self, features: np.ndarray) -> np.ndarray:
        """Returns the least Mahalanobis distance to a class (arXiv 2505.18032), in its radii."""
        from sklearn import metrics

        assert self.means is not None and self.radii is not None
        whitened, means = _unit(features) @ self.whitening, self.means.astype("float64")
        distances = metrics.euclidean_distances(whitened, means)
        return (distances / self.radii).min(axis=1).astype("float32")

    def to_bytes(self) -> bytes:
        """Returns an `.npz` file's content."""
        np.savez(file := io.BytesIO(), **{k: x for k, x in vars(self).items() if x is not None})
        return file.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        """Undoes `to_bytes`."""
        return cls(**np.load(io.BytesIO(content)))


def _unit(features: np.ndarray) -> np.ndarray:
    features = features.astype("float64")
    return features / np.maximum(np.linalg.norm(features, axis=1, keepdims=True), 1e-12)


def attach(model: keras.Model, statistics: AnomalyStatistics | None) -> None:
    """Has a model keep statistics, for as long as its encoder stays as it is now."""
    state_of(model).anomaly_statistics = (digest(model), statistics) if statistics else None


def of(model: Any) -> AnomalyStatistics | None:
    """Returns the statistics of a model or of an export, unless it has been trained since."""
    if not isinstance(model, keras.Model):
        return getattr(model, "anomaly_statistics", None)
    former, statistics = state_of(model).anomaly_statistics or (b"", None)
    return statistics if statistics and former == digest(model) else None


def required(model: Any) -> AnomalyStatistics:
    """As `of`, but says how to get them."""
    if statistics := of(model):
        return statistics
    raise ValueError(
        "This model does not know its normal images, or has changed since it learned them. A "
        "classifier gets their statistics from `training.train` (keras-vit train), and keeps them "
        "in any export but an int8 one. To leave its encoder as it is, use the recipe "
        '"linear_probe". For normal images alone, load them with `task="anomaly"`.'
    )


def digest(model: keras.Model) -> bytes:
    """Identifies an encoder by its small weights, since any training changes some of those."""
    small = (x for x in model.weights if np.prod(x.shape) <= _SMALL_WEIGHT)
    values = (replicas.to_host(x).tobytes() for x in small if place_of(x).role != "head")
    return hashlib.sha256(b"".join(sorted(hashlib.sha256(x).digest() for x in values))).digest()
