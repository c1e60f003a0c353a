"""Regression: each image has one number, or several."""

from typing import Any, ClassVar

import keras
import numpy as np

from keras_vit import plotting
from keras_vit.backend import replicas
from keras_vit.config import ModelConfig, output_names, warn
from keras_vit.data import Dataset, Split, batched, numbers
from keras_vit.layers import TargetScale
from keras_vit.optimization import ScaledError, Unweighted, losses
from keras_vit.optimization import metrics as logit_metrics
from keras_vit.plotting import Figure
from keras_vit.tasks.base import Batches, Objectives, Task, split_behind
from keras_vit.tasks.regression.report import RegressionReport, caption
from keras_vit.tasks.report import WorstImages

_SCALE = "target_scale"
_SAMPLE = 10_000  # The labels that give the scale, where they come only with their images.
_KEPT = 24  # The worst images.


class Regression(Task):
    """Labels and outputs are `(images, targets)` in the labels' units. The head learns z-scores."""

    name = "regression"
    class_weight_advice = "Regression has no classes to weigh. Pass sample weights instead."
    recipe_defaults: ClassVar = {"": {"label_smoothing": 0.0, "loss": "softmax"}}
    unused_fields = ("balance_classes", "label_smoothing")
    headlines: ClassVar = {"mae": "mean absolute error"}
    monitors: ClassVar = {"loss": -1, "mae": -1, "rmse": -1, "r2": 1}

    def head(self, config: ModelConfig, dtype: Any) -> list[keras.Layer]:
        if not config.num_classes:
            raise ValueError("Regression needs `class_names` or `num_classes`, for its targets.")
        return [*super().head(config, dtype), TargetScale(name=_SCALE, dtype="float32")]

    def adapt(self, model: keras.Model, x: Any, y: Any = None) -> Any:
        """Each new target takes its mean and its deviation from the labels."""
        if not _lacks_scale(model).any():
            return x
        if (split := split_behind(x)) is None:
            x, batches = batched.first_labels(x, y, _SAMPLE)
            if batches:
                _take_scale(model, np.concatenate(batches))
        elif (labels := split.labels) is not None:
            columns = numbers.target_columns(split.class_names, model.config)
            _take_scale(model, labels if columns is None else labels[:, columns])
        return x

    def objectives(self, model: keras.Model, given: Objectives) -> Objectives:
        loss, metrics, weighted = losses.only(given.loss), given.metrics, given.weighted_metrics
        if losses.is_cross_entropy(loss):
            raise ValueError(
                'This loss is for classes, but the task is "regression". Leave `loss` out, or '
                'write `loss="mae"`.'
            )
        for metric in keras.tree.flatten([metrics or [], weighted or []]):
            if logit_metrics.is_of_classes(metric):
                raise ValueError(
                    f"The metric {getattr(metric, 'name', metric)} is for classes, but the task is "
                    '"regression". Leave `metrics` out, or write `metrics=["mae"]`.'
                )
        if metrics is None and weighted is None:
            weighted = [keras.metrics.MeanAbsoluteError("mae")]
        loss = ScaledError() if loss is None else loss
        if isinstance(loss, ScaledError):
            loss.std = model.get_layer(_SCALE).std
        return Objectives(loss, metrics, weighted)

    def run_objectives(self, config: ModelConfig, recipe: Any, split: Split) -> Objectives:
        return Objectives(weighted_metrics=[Unweighted(keras.metrics.MeanAbsoluteError("mae"))])

    def report(
        self, config: ModelConfig, split: Split, batches: Batches, activation: str | None
    ) -> RegressionReport:
        truths, predictions, worst = [], [], WorstImages(_KEPT)
        scale = _spread(split, config)
        for images, labels, estimates in batches:
            labels = labels.reshape(len(labels), -1)
            if labels.shape != estimates.shape:
                raise ValueError(
                    f"The model returns {estimates.shape[1:]} for an image, but the labels are "
                    f"{labels.shape[1:]}."
                )
            truths.append(labels)
            predictions.append(estimates)
            worst.add(images, np.square((estimates - labels) / scale).sum(axis=1))
        labels, estimates = (np.concatenate(x, dtype="float64") for x in (truths, predictions))
        return RegressionReport(
            list(config.class_names or split.class_names or output_names(config)),
            labels,
            estimates,
            worst.by_index(),
            split.paths,
        )

    def plot(self, config: ModelConfig, batches: Batches) -> Figure:
        images, labels, estimates = map(np.concatenate, zip(*batches, strict=True))
        targets = output_names(config)
        figure, axes = plotting.panels(len(images), 6, 2.0, 2.2 + 0.3 * min(len(targets), 3))
        for ax, image, label, estimate in zip(axes, images, labels, estimates, strict=True):
            plotting.show(ax, image, caption(targets, label, estimate), fontsize=8)
        return figure

    def warn_if_near_chance(
        self, dataset: Dataset, metrics: dict[str, Any], history: dict[str, Any]
    ) -> None:
        split = dataset.validation or dataset.train
        error = metrics.get("validation_mae", history["mae"][-1])
        if split is None or (labels := split.labels) is None:
            return
        guessing = float(np.abs(labels - labels.mean(axis=0)).mean())
        if error > 0.9 * guessing > 0:
            warn(
                f"The run ends at a mean absolute error of {error:.4g}, and always guessing the "
                f"mean scores {guessing:.4g}. In a new folder, try more epochs. If that does not "
                "help, check that the numbers belong to their images, and can be seen in them."
            )


def _lacks_scale(model: keras.Model) -> np.ndarray:
    """A target that has been learned keeps its scale, or its predictions would change."""
    has_learned = replicas.to_host(model.get_layer("head").kernel).any(axis=0)
    return model.get_layer(_SCALE).is_unset & ~has_learned


def _take_scale(model: keras.Model, labels: np.ndarray) -> None:
    model.get_layer(_SCALE).adapt(numbers.as_rows(labels, model.config), _lacks_scale(model))


def _spread(split: Split, config: ModelConfig) -> Any:
    """Returns each target's deviation, so that no target's units decide which images are worst."""
    if split.labels is None or split.labels.ndim == 1:
        return 1.0
    columns = numbers.target_columns(split.class_names, config)
    spread = split.labels.std(axis=0)[slice(None) if columns is None else columns]
    return np.where(spread > 0, spread, 1)
