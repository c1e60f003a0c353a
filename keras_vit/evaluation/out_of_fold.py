"""Out-of-fold predictions of ridge regression on embeddings.

scikit-learn's `Ridge` would refit each fold on dense copies of the data. Here the normal equations
are summed once, in chunks, and each fold's share is subtracted.
"""

from collections.abc import Iterator

import numpy as np
from scipy import linalg, sparse

_FOLDS = 10
_PENALTY = 3.0  # On features of unit length.
_BIAS = 10.0  # The constant feature. It is large, so that the penalty leaves the intercept free.
_CHUNK = 2048  # Rows that are worked on at a time.


def predictions(
    vectors: np.ndarray,
    targets: np.ndarray | sparse.csr_array,
    units: np.ndarray,
    weights: np.ndarray,
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields the rows of one chunk after another, and their `(rows, targets)` predictions.

    Images of one unit, such as duplicates or a patient's photos, share a fold, so that no label
    leaks between them. `weights` are sample weights.
    """
    mean = vectors.mean(axis=0, dtype="float64")

    def features(rows: np.ndarray) -> np.ndarray:
        centred = vectors[rows] - mean
        unit = centred / np.maximum(np.linalg.norm(centred, axis=1, keepdims=True), 1e-12)
        return np.column_stack([unit, np.full(len(rows), _BIAS)])

    def sums(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns XᵀWX and XᵀWY over these rows."""
        gram, moments = np.zeros((width, width)), np.zeros((width, targets.shape[1]))
        for chunk in _chunks(rows):
            x = features(chunk)
            weighted = x * weights[chunk, None]
            gram += weighted.T @ x
            moments += (targets[chunk].T @ weighted).T
        return gram, moments

    width = vectors.shape[1] + 1
    gram, moments = sums(np.arange(len(vectors)))
    gram += _PENALTY * np.eye(width)
    numbers = np.unique(units, return_inverse=True)[1]
    folds = np.random.RandomState(0).permutation(numbers.max() + 1)[numbers] % _FOLDS
    for fold in np.unique(folds):
        rows = np.flatnonzero(folds == fold)
        own_gram, own_moments = sums(rows)
        solution = linalg.solve(gram - own_gram, moments - own_moments, assume_a="pos")
        for chunk in _chunks(rows):
            yield chunk, features(chunk) @ solution


def _chunks(rows: np.ndarray) -> list[np.ndarray]:
    return [rows[start : start + _CHUNK] for start in range(0, len(rows), _CHUNK)]
