"""Temperature scaling (arXiv 1706.04599), fitted on validation images and folded into the head."""

import math
from typing import NamedTuple

import keras
import numpy as np
from scipy import optimize, special

from keras_vit import outputs
from keras_vit.backend import replicas
from keras_vit.data import Split, prepare
from keras_vit.inference import outputs_for_batches
from keras_vit.layers import MaskHead
from keras_vit.models import ImageModel, anomaly_statistics, weights
from keras_vit.tasks import Batches, calibration_error, task_of
from keras_vit.training.options import Options
from keras_vit.training.recipe import Recipe
from keras_vit.training.run_folder import MODEL, RunFolder

_RECORD = f"{outputs.OWN}/calibration.json"
_FOLDS = 5
_PRIOR_STD = 1.0  # Of the temperature's logarithm, around 0.
_PSEUDO_COUNT = 0.25  # Mistakes that label smoothing adds. Platt's 1 leaves a model underconfident.
_LIMIT = math.log(100)
_MAX_LOGITS = 2**23  # More would only slow the fit of one parameter.


class Examples(NamedTuple):
    """Softmax rows: one for an image, for a pixel, or for the two outcomes of a sigmoid."""

    logits: np.ndarray  # (rows, classes)
    labels: np.ndarray  # (rows,)
    images: np.ndarray  # (rows,): the index of each row's image


class Calibration(NamedTuple):
    """A run's temperature, with the validation metrics that depend on it, cross-fitted."""

    temperature: float
    metrics: dict[str, float]


def calibrate(
    model: ImageModel, split: Split | None, recipe: Recipe, folder: RunFolder, options: Options
) -> Calibration | None:
    """Calibrates the model and the folder's copy of it, unless there is nothing to calibrate."""
    if not (recipe.calibrate and split and options.procedure.task and _has_linear_logits(model)):
        return None
    record = folder.read_json(_RECORD) if folder.has(_RECORD) else {}
    if record.pop("digest", None) == weights.digest(model):
        return Calibration(**record)  # The run was stopped after it had saved the result.

    placed = options.placement.place(model)
    batches = prepare(split, placed, recipe.batch_size // recipe.accumulation)
    examples = _collect(model, split, outputs_for_batches(placed, batches, options.verbose == 1))
    is_dense = options.procedure.task.is_dense
    result = Calibration(
        fit_temperature(examples.logits, examples.labels),
        {} if is_dense else _cross_fitted_metrics(examples, split),
    )
    file = folder.file(MODEL)
    with replicas.on_host():
        saved = ImageModel.from_preset(file)
        _divide_logits(saved, result.temperature)
        anomaly_statistics.attach(saved, anomaly_statistics.of(model))
        # The record comes first, so that a calibrated file is never without it.
        folder.write_json(_RECORD, {"digest": weights.digest(saved), **result._asdict()})
        folder.write(MODEL, saved.save)
    _divide_logits(model, result.temperature)
    return result


def _has_linear_logits(model: ImageModel) -> bool:
    """Whether the model's outputs are logits, from linear layers that the user has not frozen."""
    return task_of(model.config).activation(model.config) is not None and all(
        type(layer) is keras.layers.Dense
        and layer.activation is keras.activations.linear
        and all(weight.trainable for weight in layer.weights)
        for layer in _output_layers(model)
    )


def _divide_logits(model: ImageModel, temperature: float) -> None:
    for layer in _output_layers(model):
        for weight in layer.weights:
            weight.assign(replicas.to_host(weight) / temperature)


def _output_layers(model: ImageModel) -> list[keras.Layer]:
    last = model.layers[-1]
    return [last.patch_scores, last.cell_scores] if isinstance(last, MaskHead) else [last]


def _collect(model: ImageModel, split: Split, batches: Batches) -> Examples:
    """Gathers the model's logits for a split. Of a mask it keeps a sample of the pixels."""
    is_sigmoid = task_of(model.config).activation(model.config) == "sigmoid"
    rng = np.random.default_rng(0)
    max_pixels = max(_MAX_LOGITS // (len(split) * model.num_classes), 16)
    parts = []
    pairs = (pair for _, labels, logits in batches for pair in zip(labels, logits, strict=True))
    for index, (label, logits) in enumerate(pairs):
        rows, labels = _as_softmax_rows(logits, label, is_sigmoid)
        kept = np.flatnonzero(labels < rows.shape[1])  # A pixel may have no class.
        if not is_sigmoid and len(kept) > max_pixels:
            kept = rng.choice(kept, max_pixels, replace=False)
        parts.append((rows[kept], labels[kept], np.full(len(kept), index)))
    return Examples(*map(np.concatenate, zip(*parts, strict=True)))


def _as_softmax_rows(
    logits: np.ndarray, label: np.ndarray, is_sigmoid: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Returns one image's `(rows, classes)` logits, and each row's class."""
    if is_sigmoid:  # Each output is a softmax against a logit of 0.
        if label.ndim == 0 and len(logits) > 1:
            label = np.arange(len(logits)) == label
        logits, label = np.stack([np.zeros_like(logits), logits], axis=-1), label > 0.5
    elif label.shape == logits.shape:  # One-hot.
        label = label.argmax(axis=-1)
    return logits.reshape(-1, logits.shape[-1]), label.reshape(-1).astype(int)


def fit_temperature(logits: np.ndarray, labels: np.ndarray) -> float:
    """Returns the temperature that minimises the cross-entropy, regularised for few examples.

    Smoothed labels keep it from falling to 0 where every prediction is right. A
    log-normal prior keeps it near 1 where the examples say little.
    """
    count, classes = logits.shape
    if count > (most := max(_MAX_LOGITS // classes, 2000)):
        kept = np.random.default_rng(0).choice(count, most, replace=False)
        logits, labels, count = logits[kept], labels[kept], most
    logits = logits.astype("float64")
    true = logits[np.arange(count), labels]
    others = (logits.sum(axis=1) - true) / (classes - 1)
    target_sum = np.sum(true + (others - true) * _PSEUDO_COUNT / (count + 2 * _PSEUDO_COUNT))

    def objective(log_temperature: float) -> float:
        scale = math.exp(-log_temperature)
        loss = special.logsumexp(scale * logits, axis=1).sum() - scale * target_sum
        return loss + (log_temperature / _PRIOR_STD) ** 2 / 2

    return math.exp(optimize.minimize_scalar(objective, bounds=(-_LIMIT, _LIMIT)).x)


def _cross_fit(examples: Examples, split: Split) -> np.ndarray:
    """Returns a temperature for each image, fitted without that image and its group."""
    groups = np.arange(len(split)) if split.groups is None else split.groups
    folds = np.unique(groups, return_inverse=True)[1] % _FOLDS
    temperatures = np.ones(len(split), "float32")
    for fold in range(_FOLDS):
        others = folds[examples.images] != fold
        temperatures[folds == fold] = fit_temperature(
            examples.logits[others], examples.labels[others]
        )
    return temperatures


def cross_fitted(model: ImageModel, split: Split, batches: Batches, temperature: float) -> Batches:
    """Returns a calibrated classifier's validation outputs as other images calibrate each of them.

    They come as one batch, with a single pixel of each image.
    """
    parts = [(x[:, :1, :1].copy(), labels, logits * temperature) for x, labels, logits in batches]
    images, labels, logits = map(np.concatenate, zip(*parts, strict=True))
    temperatures = _cross_fit(_collect(model, split, parts), split)
    return [(images, labels, logits / temperatures[:, None])]


def _cross_fitted_metrics(examples: Examples, split: Split) -> dict[str, float]:
    """Returns a classifier's metrics that a temperature fitted on the same images would flatter."""
    temperatures = _cross_fit(examples, split)[examples.images, None]
    log_probs = special.log_softmax(examples.logits / temperatures, axis=1)
    losses = -log_probs[np.arange(len(log_probs)), examples.labels].astype("float64")
    is_right = examples.logits.argmax(axis=1) == examples.labels
    return {
        "loss": float(losses.sum() / len(split)),
        "log_loss": float(losses.mean()),
        "calibration_error": calibration_error(is_right, np.exp(log_probs.max(axis=1))),
    }
