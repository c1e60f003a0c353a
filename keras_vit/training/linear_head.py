"""Fits a head to fixed features: logistic or ridge regression, with a cross-validated penalty.

scikit-learn's models cannot be drawn towards a head that is already known, nor take soft labels.
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
import threadpoolctl
from scipy import optimize, special

from keras_vit.data import even_spread

FOLDS = 5
_PENALTIES = 3.0 ** np.arange(9, -3, -1)  # On the summed loss, for features of unit variance.
_BIAS_PENALTY = 0.01  # It keeps the bias of a class without images finite.
_MOST_SEARCHED = 10_000  # Images among which the penalty is chosen,
_ENOUGH_HELD_OUT = 1000  # and how many held-out ones make further folds needless.
_CHUNK = 4096  # Rows whose outputs are in memory at once.


class Head(NamedTuple):
    """A dense layer's weights."""

    kernel: np.ndarray
    bias: np.ndarray

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return features @ self.kernel + self.bias


class Examples(NamedTuple):
    """Each image's features, with its label in the order of the model's outputs."""

    features: np.ndarray
    labels: np.ndarray  # Class indices, or `(images, outputs)`.
    weights: np.ndarray

    def at(self, rows: np.ndarray | slice) -> "Examples":
        """Returns some of the images."""
        return Examples(*(part[rows] for part in self))


@dataclasses.dataclass(frozen=True)
class Objective:
    """A run's loss, in NumPy.

    Attributes:
        kind: "softmax", "sigmoid", or "squared" for regression.
        class_weights: One for each output. They and `smoothing` are as in `CrossEntropy`.
    """

    kind: str
    class_weights: np.ndarray
    smoothing: float = 0.0

    def __call__(self, outputs: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns each image's loss, and its gradient by the outputs."""
        if self.kind == "squared":
            return np.square(outputs - labels).sum(axis=1) / 2, outputs - labels
        targets = self._targets(labels) * (1 - self.smoothing) + self.smoothing / outputs.shape[1]
        present = targets * self.class_weights
        if self.kind == "sigmoid":
            absent, log_probs = 1 - targets, special.log_expit(outputs)
            losses = absent * outputs - (present + absent) * log_probs
            return losses.sum(axis=1), (present + absent) * np.exp(log_probs) - present
        log_probs = special.log_softmax(outputs, axis=1)
        gradient = present.sum(axis=1, keepdims=True) * np.exp(log_probs) - present
        return -(present * log_probs).sum(axis=1), gradient

    def errors(self, outputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Returns each image's weighted mistakes, or its absolute error. Confidence has no part."""
        if self.kind == "squared":
            return np.abs(outputs - labels).sum(axis=1)
        targets = self._targets(labels)
        if self.kind == "sigmoid":
            return np.where(outputs > 0, 1 - targets, targets * self.class_weights).sum(axis=1)
        is_missed = np.arange(outputs.shape[1]) != outputs.argmax(axis=1)[:, None]
        return (targets * self.class_weights * is_missed).sum(axis=1)

    def _targets(self, labels: np.ndarray) -> np.ndarray:
        count = len(self.class_weights)
        if labels.ndim == 1 and count > 1:
            labels = labels[:, None] == np.arange(count)
        return labels.reshape(-1, count).astype("float32")


def fit(examples: Examples, objective: Objective, folds: np.ndarray, prior: np.ndarray) -> Head:
    """Returns the head for these examples.

    Args:
        examples: The training images.
        objective: The loss.
        folds: Each image's fold.
        prior: A kernel that is known already, such as that of the class names, or zeros. The
            penalty draws the result towards the multiple of it that fits best.
    """
    mean, std = examples.features.mean(axis=0), examples.features.std(axis=0)
    # Scale outlying features down, but no faint one up, since fine-tuning would swamp it.
    std = np.maximum(std, max(float(np.median(std)), 1e-6))
    examples = examples._replace(features=(examples.features - mean) / std)
    searched = even_spread(len(folds), _MOST_SEARCHED)
    # NumPy and SciPy each have a pool of threads, and the two spin against each other.
    with threadpoolctl.threadpool_limits(1, "blas"):
        start = _scaled_prior(examples.at(searched), objective, prior * std[:, None])
        penalty, scale = _best_penalty(examples.at(searched), objective, folds[searched], start)
        kernel, bias = _solve(examples, objective, penalty, start.kernel, start)
    kernel = kernel / std[:, None]
    return Head(scale * kernel, scale * (bias - mean @ kernel))


def _scaled_prior(examples: Examples, objective: Objective, kernel: np.ndarray) -> Head:
    """Names that mean nothing get a scale near 0. The bias is fitted along with the scale."""
    outputs = examples.features @ kernel

    def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
        scale, bias = values[0], values[1:]
        losses, gradient = objective(scale * outputs + bias, examples.labels)
        gradient = gradient * examples.weights[:, None]
        by_bias = gradient.sum(axis=0) + _BIAS_PENALTY * bias
        total = examples.weights @ losses + _BIAS_PENALTY * (bias @ bias) / 2
        return total, np.append((gradient * outputs).sum(), by_bias)

    bounds = [(0, 1), *[(None, None)] * kernel.shape[1]]
    values = optimize.minimize(loss, np.zeros(len(bounds)), jac=True, bounds=bounds).x
    return Head(values[0] * kernel, values[1:])


def _best_penalty(
    examples: Examples, objective: Objective, folds: np.ndarray, start: Head
) -> tuple[float, float]:
    """Lowers the penalty until the loss on held-out images has risen twice.

    Returns the best one, with the factor that its head's outputs need.
    """
    parts: list[tuple[Examples, Examples]] = []
    for fold in np.unique(folds):
        if sum(len(held.labels) for _, held in parts) < _ENOUGH_HELD_OUT:
            parts.append((examples.at(folds != fold), examples.at(folds == fold)))
    held_out = Examples(*map(np.concatenate, zip(*[held for _, held in parts], strict=True)))
    heads, losses, scales = [start] * len(parts), list[float](), list[float]()
    for penalty in _PENALTIES:
        outputs = []
        for index, (rest, held) in enumerate(parts):
            heads[index] = head = _solve(rest, objective, penalty, start.kernel, heads[index])
            outputs.append(head(held.features))
        loss, scale = _at_best_scale(np.concatenate(outputs), held_out, objective)
        losses.append(loss)
        scales.append(scale)
        if np.argmin(losses) < len(losses) - 2:
            break
    return _PENALTIES[np.argmin(losses)], scales[np.argmin(losses)]


def _at_best_scale(
    outputs: np.ndarray, held_out: Examples, objective: Objective
) -> tuple[float, float]:
    """Returns the loss at the logits' best scale, and that scale, which has a log-normal prior.

    The plain loss would choose the penalty that is rightly confident, not the most accurate one.
    """

    def loss(log_scale: float) -> float:
        losses, _ = objective(math.exp(log_scale) * outputs, held_out.labels)
        return held_out.weights @ losses + log_scale**2 / 2

    if objective.kind == "squared":
        return loss(0), 1.0
    best = optimize.minimize_scalar(loss, bounds=(-3, 3), options={"xatol": 0.01})
    return best.fun, math.exp(best.x)


def _solve(
    examples: Examples, objective: Objective, penalty: float, prior: np.ndarray, start: Head
) -> Head:
    def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
        weights = values.reshape(centre.shape)
        head = Head(weights[:-1].astype("float32"), weights[-1].astype("float32"))
        gradient = penalties * (weights - centre)
        total = np.vdot(gradient, weights - centre) / 2
        for first in range(0, len(examples.labels), _CHUNK):
            chunk = examples.at(slice(first, first + _CHUNK))
            losses, by_outputs = objective(head(chunk.features), chunk.labels)
            by_outputs = by_outputs * chunk.weights[:, None]
            gradient[:-1] += chunk.features.T @ by_outputs
            gradient[-1] += by_outputs.sum(axis=0)
            total += chunk.weights @ losses.astype("float64")
        return total, gradient.ravel()

    centre = np.vstack([prior, np.zeros_like(start.bias)])
    penalties = np.append(np.full(len(prior), penalty), _BIAS_PENALTY)[:, None]
    options = {"maxiter": 200, "ftol": 1e-6}
    first_values = np.vstack(start).ravel()
    found = optimize.minimize(loss, first_values, jac=True, method="L-BFGS-B", options=options)
    weights = found.x.reshape(centre.shape).astype("float32")
    return Head(weights[:-1], weights[-1])
