"""Ranks likely label errors by their distance from out-of-fold predictions."""

from typing import Any

import numpy as np
from scipy import sparse

from keras_vit.config import CLASSIFIERS
from keras_vit.data import Dataset, Numbers, Split
from keras_vit.evaluation.out_of_fold import predictions

_SHARE, _FEWEST = 0.1, 50  # At least this share and this number of images are listed.


class Labels:
    """Labels that cannot be judged from one vector for each image: masks, or none."""

    def __init__(self, names: list[str], targets: Any = None) -> None:
        self.names, self.targets = names, targets

    def of(self, index: int) -> Any:
        """Returns an image's label, for a reader."""
        return None if self.targets is None else self._format(self._rows([index])[0])

    def suspects(self, vectors: np.ndarray, units: np.ndarray) -> list[tuple[int, Any, float]]:
        """Returns each suspect's index, a better label and a score, the likeliest first."""
        if self.targets is None or len(np.unique(units)) < 2:
            return []
        scores, suggested = np.zeros(len(vectors)), dict[int, Any]()
        targets, weights = self._regression_targets(), self._weights()
        for rows, predicted in predictions(vectors, targets, units, weights):
            scores[rows], better = self._score(self._rows(rows), predicted)
            suggested.update(zip(rows.tolist(), map(self._format, better), strict=True))
        count = max(np.count_nonzero(scores > 0), round(_SHARE * len(scores)), _FEWEST)
        order = np.argsort(-scores, kind="stable")[:count].tolist()
        return [(index, suggested[index], float(scores[index])) for index in order]

    def _rows(self, rows: Any) -> np.ndarray:
        return self.targets[rows].toarray()

    def _regression_targets(self) -> Any:
        return self.targets

    def _weights(self) -> np.ndarray:
        return np.ones(self.targets.shape[0])

    def _format(self, row: np.ndarray) -> Any:
        return "|".join(self.names[label] for label in np.flatnonzero(row))

    def _score(self, given: np.ndarray, predicted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns each image's score, and the label that would suit it better."""
        raise NotImplementedError


class _OneClass(Labels):
    def _weights(self) -> np.ndarray:
        """Balances the classes, or every image of a rare one would be suspect."""
        weights = 1 / (self.targets @ self.targets.sum(axis=0))
        return weights / weights.mean()

    def _score(self, given: np.ndarray, predicted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        others = np.where(given > 0, -np.inf, predicted)
        better = np.arange(given.shape[1]) == others.argmax(axis=1)[:, None]
        # An image between two classes is likelier hard than wrong, so its own label counts double.
        return others.max(axis=1) - 2 * (predicted * given).sum(axis=1), better


class _SeveralClasses(Labels):
    def _score(self, given: np.ndarray, predicted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        errors = np.where(given > 0, 0.5 - predicted, predicted - 0.5)
        is_worst = np.arange(given.shape[1]) == errors.argmax(axis=1)[:, None]
        return 2 * errors.max(axis=1), (given > 0) ^ (is_worst | (errors > 0))


class _Numbers(Labels):
    """A score of 0 is an error of two standard deviations of the labels."""

    def _rows(self, rows: Any) -> np.ndarray:
        return self.targets[rows]

    def _regression_targets(self) -> np.ndarray:
        """Standardises, after clipping outliers that would drag every prediction along."""
        low, middle, high = np.percentile(self.targets, [5, 50, 95], axis=0)
        margin = np.where(high > low, high - low, np.inf)
        clipped = np.clip(self.targets, low - margin, high + margin)
        std = clipped.std(axis=0)
        self.middle, self.spread = middle, np.where(std > 0, std, 1)
        return (clipped - middle) / self.spread

    def _format(self, row: np.ndarray) -> Any:
        return "|".join(f"{value:.7g}" for value in row)

    def _score(self, given: np.ndarray, predicted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        better = predicted * self.spread + self.middle
        return (np.abs(better - given) / self.spread).max(axis=1) - 2, better


def labels_of(dataset: Dataset, splits: list[Split]) -> Labels:
    """Returns the labels of the splits, one after another."""
    parts, names = [split.targets.store.values for split in splits], dataset.class_names
    if isinstance(dataset.targets, Numbers):
        return _Numbers(names, np.concatenate(parts))
    if dataset.task not in CLASSIFIERS or len(names) < 2 or any(part is None for part in parts):
        return Labels(names)
    identity = sparse.eye(len(names), format="csr")
    rows = [identity[part] if part.ndim == 1 else sparse.csr_array(part) for part in parts]
    kind = _SeveralClasses if dataset.multi_label else _OneClass
    return kind(names, sparse.csr_array(sparse.vstack(rows)))
