"""Regression: each image has one number, or several."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_vit import plotting
from keras_vit.backend import replicas
from keras_vit.config import TASKS, ModelConfig, as_table, warn
from keras_vit.data import Dataset, Split, batched, numbers
from keras_vit.html import Document
from keras_vit.layers import TargetScale
from keras_vit.models import guards
from keras_vit.optimization import ScaledError, Unweighted, losses
from keras_vit.optimization import metrics as logit_metrics
from keras_vit.plotting import Figure
from keras_vit.tasks.base import Outputs, Task
from keras_vit.tasks.regression import report as regression_report
from keras_vit.tasks.regression.report import RegressionReport, caption
from keras_vit.tasks.report_metrics import WorstImages

_SCALE = "target_scale"
_SAMPLE = 10_000  # The labels that give the scale, where they come only with their images.
_KEPT = 24  # The worst images.


class Regression(Task):
    """Labels and outputs are `(images, targets)` in the labels' units. The head learns z-scores."""

    name = "regression"
    method = "estimate"
    output_name = "estimates"
    usual_outputs = 1
    headlines = (("mae", "mean absolute error"),)
    measures: Mapping[str, int] = {"loss": -1, "mae": -1, "rmse": -1, "r2": 1}

    # The labels

    def settings_for(self, dataset: Dataset) -> dict[str, Any]:
        dataset.targets.check_task(self.name)
        return super().settings_for(dataset)

    def adopt(self, config: ModelConfig, dataset: Dataset) -> ModelConfig:
        dataset.targets.check_task(config.task)
        dataset.targets.encoder(config)
        return config.replace(class_names=config.class_names or dataset.class_names or None)

    def adapt(self, model: keras.Model, split: Split) -> None:
        if _lacks_scale(model).any() and (labels := split.labels) is not None:
            columns = numbers.target_columns(split.class_names, model.config)
            labels = labels if columns is None else labels[:, columns]
            _take_scale(model, labels)

    def begin_fit(self, model: keras.Model, x: Any, y: Any) -> Any:
        if hasattr(x, "prepared_from"):
            self.adapt(model, x.prepared_from)
        elif _lacks_scale(model).any():
            x, labels = batched.first_labels(x, y, _SAMPLE)
            if labels:
                _take_scale(model, np.concatenate(labels))
        return x

    def check_class_weights(self) -> None:
        raise ValueError("Regression has no classes to weigh. Pass sample weights instead.")

    # The head, and training

    def check_config(self, config: ModelConfig) -> None:
        if not config.num_classes:
            raise ValueError("Regression needs `class_names` or `num_classes`, for its targets.")

    def head(self, config: ModelConfig, dtype: Any) -> list[keras.Layer]:
        return [*super().head(config, dtype), TargetScale(name=_SCALE, dtype="float32")]

    def output_names(self, given: Sequence[str] | None, count: int) -> list[str]:
        return ["value"] if count == 1 and not given else super().output_names(given, count)

    def comparable(self, model: keras.Model, outputs: np.ndarray) -> np.ndarray:
        """Returns z-scores. Beside a large mean, any error would look small."""
        mean, std = model.get_layer(_SCALE).get_weights()
        # Where the mean dwarfs the deviation, float32 itself holds only a few digits of the latter.
        return (outputs - mean) / np.maximum(std, 1e-3 * np.abs(mean))

    def objectives(self, config: ModelConfig, loss: Any, metrics: Any, weighted: Any) -> tuple:
        loss = losses.only(loss)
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
        return ScaledError() if loss is None else loss, metrics, weighted

    def attach(self, model: keras.Model, loss: Any) -> None:
        if isinstance(loss, ScaledError):
            loss.std = model.get_layer(_SCALE).std

    def recipe_defaults(self, name: str, dataset: Dataset) -> dict[str, Any]:
        return {"label_smoothing": 0.0, "loss": "softmax"}

    def recipe_changes(self, recipe: Any, dataset: Dataset) -> dict[str, Any]:
        for name in ("balance_classes", "label_smoothing"):
            if getattr(recipe, name):
                raise ValueError(f"`{name}` does not apply to regression. Leave it out.")
        return super().recipe_changes(recipe, dataset)

    def run_objectives(self, config: ModelConfig, recipe: Any, split: Split) -> dict[str, Any]:
        return {"weighted_metrics": [Unweighted(keras.metrics.MeanAbsoluteError("mae"))]}

    # The results

    def check_measurable(self, model: keras.Model, config: ModelConfig, split: Split) -> None:
        if hasattr(model, "config"):
            split.targets.check_task(config.task)
            guards.check_head(model)

    def report(self, model: keras.Model, config: ModelConfig, split: Split, found: Outputs) -> Any:
        truths, answers, worst = [], [], WorstImages(_KEPT)
        scale = _spread(split, config)
        for images, labels, estimates in found:
            labels = labels.reshape(len(labels), -1)
            if labels.shape != estimates.shape:
                raise ValueError(
                    f"The model returns {estimates.shape[1:]} for an image, but the labels are "
                    f"{labels.shape[1:]}."
                )
            truths.append(labels)
            answers.append(estimates)
            worst.add(images, np.square((estimates - labels) / scale).sum(axis=1))
        labels, estimates = (np.concatenate(x, dtype="float64") for x in (truths, answers))
        return RegressionReport(
            self.output_names(config.class_names or split.class_names, labels.shape[1]),
            labels,
            estimates,
            worst.by_index(),
            split.paths,
        )

    def summary(self, report: Any, images: str) -> tuple[dict[str, Any], str]:
        def cell(row: dict[str, Any], key: str) -> str | None:
            return None if row[key] is None else f"{row[key]:.5g}"

        keys = ("mae", "baseline_mae", "rmse", "baseline_rmse", "r2")
        rows = [(row["name"], *(cell(row, key) for key in keys)) for row in report.per_target]
        header = ("target", "MAE", "of the mean", "RMSE", "of the mean", "R²")
        text = f"Errors on {images}, beside those of always guessing their mean:\n"
        main = ("mae", "rmse", "r2", "examples", "per_target")
        return {name: getattr(report, name) for name in main}, text + as_table(header, rows)

    def answers(self, report: Any) -> Iterator[dict[str, Any]]:
        return regression_report.answers(report)

    def describe(self, report: Any, page: Document) -> None:
        regression_report.describe(report, page)

    def picture(self, config: ModelConfig, found: Outputs) -> Figure:
        images, labels, estimates = map(np.concatenate, zip(*found, strict=True))
        targets = self.output_names(config.class_names, config.num_classes)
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


TASKS[Regression.name] = Regression()


def _lacks_scale(model: keras.Model) -> np.ndarray:
    """A target that has been learned keeps its scale, or its answers would change."""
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
