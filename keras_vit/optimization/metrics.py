"""Metrics for a model that returns logits, and Keras's own made to read them rightly."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import metrics, ops
from scipy import special

from keras_vit.backend import Tensor
from keras_vit.config import register
from keras_vit.optimization.loss_adapters import as_targets


@register
class Accuracy(metrics.CategoricalAccuracy):
    """Top-1 accuracy for either kind of label. A mixed label counts as its largest part."""

    def __init__(self, name: str = "accuracy", dtype: Any = None) -> None:
        super().__init__(name=name, dtype=dtype)

    def update_state(self, labels: Tensor, logits: Tensor, sample_weight: Any = None) -> None:
        super().update_state(as_targets(labels, logits), logits, sample_weight)


@register
class ExactMatch(metrics.Accuracy):
    """The accuracy of several labels: the share of images with every one of them right.

    The base class tells callbacks such as `EarlyStopping` that higher is better.
    """

    def __init__(self, name: str = "accuracy", dtype: Any = None) -> None:
        super().__init__(name=name, dtype=dtype)

    def update_state(self, labels: Tensor, logits: Tensor, sample_weight: Any = None) -> None:
        matches = ops.all(ops.equal(as_targets(labels, logits) > 0.5, logits > 0), axis=-1)
        super().update_state(matches, ops.ones_like(matches), sample_weight)


class Around(metrics.Metric):
    """Changes what a metric is fed, and is otherwise that metric."""

    def __init__(self, metric: metrics.Metric, name: str | None = None, dtype: Any = None) -> None:
        super().__init__(name=name or metric.name, dtype=dtype)
        self.metric = counting_in_floats(metric)

    def __getattr__(self, name: str) -> Any:
        # Callbacks ask a metric whether higher is better.
        if "metric" not in vars(self) or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.metric, name)

    def result(self) -> Any:
        return self.metric.result()

    def reset_state(self) -> None:
        self.metric.reset_state()

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"metric": metrics.serialize(self.metric)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Around":
        return cls(**config | {"metric": metrics.deserialize(config["metric"])})


@register
class Unweighted(Around):
    """Counts each image once, and not at all if its weight is 0, as a batch's filling has."""

    def update_state(self, labels: Tensor, logits: Tensor, sample_weight: Any = None) -> None:
        counts = None if sample_weight is None else ops.sign(sample_weight)
        self.metric.update_state(labels, logits, counts)


@register
class FromLogits(Around):
    """Gives one of Keras's metrics the labels and the predictions in the form that it reads."""

    def __init__(self, metric: metrics.Metric, activation: str, **options: Any) -> None:
        super().__init__(metric, **options)
        self.activation, self.form, self.is_binary = (
            activation,
            _form_of(metric),
            _is_binary(metric),
        )
        if activation == "sigmoid" and isinstance(metric, metrics.FBetaScore):
            metric.threshold = metric.threshold or 0.5  # Otherwise just the largest output counts.

    def update_state(self, labels: Tensor, logits: Tensor, sample_weight: Any = None) -> None:
        labels = ops.convert_to_tensor(labels)
        targets, probs = as_targets(labels, logits), getattr(ops, self.activation)(logits)
        has_indices = len(labels.shape) == 1 or labels.shape[-1] == 1
        if has_indices and logits.shape[-1] == 2 and self.is_binary:
            targets, probs = targets[:, 1:], probs[:, 1:]  # The second class is the positive.
        if logits.shape[-1] == 1 and self.form in _OF_ONE_CLASS:
            targets, probs = (ops.concatenate([1 - x, x], axis=1) for x in (targets, probs))
        y_true, y_pred = self.form(targets, probs, logits)
        if sample_weight is not None and type(self.metric) in _THRESHOLDED:
            sample_weight = self._for_each_output(sample_weight, y_true)
        self.metric.update_state(y_true, y_pred, sample_weight)

    def _for_each_output(self, weights: Tensor, like: Tensor) -> Tensor:
        """Keras's counting metrics do not spread an image's weight over its outputs."""
        if isinstance(self.metric, metrics.Mean):
            return weights
        return ops.reshape(weights, (ops.shape(like)[0], -1)) * ops.ones_like(like, weights.dtype)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"activation": self.activation}


# Each form maps one-hot labels, probabilities and logits to a metric's `y_true` and `y_pred`.
Form = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def _each_chance(targets: Tensor, probs: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    return ops.round(targets), probs  # A mixed label counts as its larger part.


def _each_share(targets: Tensor, probs: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    return targets, probs


def _each_logit(targets: Tensor, probs: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    return targets, logits


def _one_hot(targets: Tensor, probs: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    return targets, probs


def _index(targets: Tensor, probs: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    return ops.argmax(targets, -1), probs


def _index_and_prediction(targets: Tensor, probs: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    return ops.argmax(targets, -1), ops.argmax(probs, -1)


def _one_hot_and_answer(targets: Tensor, probs: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    return targets, ops.argmax(probs, -1)


_OF_ONE_CLASS = (_one_hot, _index, _index_and_prediction, _one_hot_and_answer)
_THRESHOLDED = (
    *(metrics.Precision, metrics.Recall, metrics.AUC, metrics.BinaryAccuracy, metrics.BinaryIoU),
    *(metrics.TruePositives, metrics.TrueNegatives, metrics.FalsePositives, metrics.FalseNegatives),
    *(metrics.PrecisionAtRecall, metrics.RecallAtPrecision),
    *(metrics.SensitivityAtSpecificity, metrics.SpecificityAtSensitivity),
)
_FORMS: dict[type, Form] = {
    **dict.fromkeys((*_THRESHOLDED, metrics.F1Score, metrics.FBetaScore), _each_chance),
    metrics.BinaryCrossentropy: _each_share,
    metrics.Hinge: _each_logit,
    metrics.SquaredHinge: _each_logit,
    metrics.CategoricalHinge: _each_logit,
    metrics.CategoricalAccuracy: _one_hot,
    metrics.TopKCategoricalAccuracy: _one_hot,
    metrics.CategoricalCrossentropy: _one_hot,
    metrics.KLDivergence: _one_hot,
    metrics.SparseCategoricalAccuracy: _index,
    metrics.SparseTopKCategoricalAccuracy: _index,
    metrics.SparseCategoricalCrossentropy: _index,
    metrics.Accuracy: _index_and_prediction,
}
_FORMS_OF_IOU: dict[tuple[bool, bool], Form] = {  # By `sparse_y_true` and `sparse_y_pred`.
    (True, True): _index_and_prediction,
    (True, False): _index,
    (False, True): _one_hot_and_answer,
    (False, False): _one_hot,
}
_IOU = (metrics.IoU, metrics.MeanIoU, metrics.OneHotIoU, metrics.OneHotMeanIoU)


def counting_in_floats(metric: Any) -> Any:
    """Keras's IoU counts in int32, which overflows at 8,192 masks of 512x512 and cuts weights."""
    if type(metric) in (*_IOU, metrics.BinaryIoU) and "int" in metric.dtype:
        # In place, since its owner may read the result from this very object.
        type(metric).__init__(metric, **metric.get_config() | {"dtype": "float32"})
    return metric


def counts_in_integers(saved: Any) -> bool:
    """Whether this is the saved form of one of Keras's IoU metrics, with its default `dtype`."""
    is_iou = isinstance(saved, dict) and saved["class_name"].endswith("IoU")
    return is_iou and "int" in str(saved["config"].get("dtype"))


def _form(kind: Any, config: dict[str, Any]) -> Any:
    """Returns the form of one of Keras's classification metrics. A subclass is its owner's."""
    if kind in _IOU:
        has_indices = kind in (metrics.IoU, metrics.MeanIoU) and config.get("sparse_y_true", True)
        return _FORMS_OF_IOU[has_indices, config.get("sparse_y_pred", True)]
    # Keras's ways to tell a metric of logits are `from_logits=True`, and a threshold of 0.
    threshold = config.get("thresholds", config.get("threshold"))
    if config.get("from_logits") or (threshold is not None and np.max(threshold) <= 0):
        return None
    return _FORMS.get(kind)


def _form_of(metric: Any) -> Any:
    is_keras = type(metric) in (*_FORMS, *_IOU)
    return _form(type(metric), metric.get_config()) if is_keras else None


def _is_binary(metric: metrics.Metric) -> bool:
    """Whether the metric has just a positive and a negative class in mind."""
    config = metric.get_config()
    names_classes = config.get("class_id") is not None or config.get("top_k") is not None
    return type(metric) in _THRESHOLDED and not names_classes and not config.get("multi_label")


def _as_object(metric: Any) -> Any:
    """Returns the class's instance for a name, or for the Keras function of that name."""
    is_keras_function = getattr(metrics, getattr(metric, "__name__", ""), None) is metric
    if not isinstance(metric, str) and not is_keras_function:
        return metric
    name = metric if isinstance(metric, str) else metric.__name__
    try:
        found = metrics.get(name)
    except ValueError:  # Keras has no class for it, or will report the name itself.
        return metric
    found.name = name
    return found


def _is_accuracy(metric: Any) -> bool:
    return isinstance(metric, str) and metric.lower() in ("accuracy", "acc")


def is_of_classes(metric: Any) -> bool:
    """Whether this is one of Keras's classification metrics, or the name of one."""
    return _is_accuracy(metric) or type(_as_object(metric)) in (*_FORMS, *_IOU)


def misreads_logits(saved: Any, outputs: int) -> bool:
    """Whether a metric's name or saved form is of one that expects probabilities or classes."""
    if _is_accuracy(saved):
        return outputs == 1
    name, config = (saved, {}) if isinstance(saved, str) else (saved["class_name"], saved["config"])
    if name == "function":
        name, config = config, {}
    spelled = str(name).replace("_", "").lower()
    kind = next((kind for kind in (*_FORMS, *_IOU) if kind.__name__.lower() == spelled), None)
    form = kind and _form(kind, config)
    if spelled.endswith(("crossentropy", "divergence")):
        return form is not None
    return form in (_each_chance, _index_and_prediction, _one_hot_and_answer)


def accuracy(outputs: int, judges_each_class: bool, name: str = "accuracy") -> metrics.Metric:
    """Returns the share of images that a head classifies correctly."""
    if judges_each_class:
        return ExactMatch(name)
    return Accuracy(name) if outputs > 1 else metrics.BinaryAccuracy(name, threshold=0.0)


def for_logits(given: Any, outputs: int, judges_each_class: bool) -> Any:
    """Returns the metrics to compile with, each of which reads this head rightly."""

    def resolve(metric: Any) -> Any:
        if _is_accuracy(metric):
            return accuracy(outputs, judges_each_class, metric)
        found = _as_object(metric)
        form = _form_of(found)
        if form is None:
            return counting_in_floats(metric)
        if judges_each_class and form in _OF_ONE_CLASS:
            raise ValueError(
                f"The metric {found.name} expects one class for each image, but the model has "
                '`multi_label=True`. Use "accuracy", "binary_accuracy", "auc" or an F1Score.'
            )
        is_sigmoid = judges_each_class or outputs == 1
        return FromLogits(found, "sigmoid" if is_sigmoid else "softmax")

    is_structure = isinstance(given, list | tuple | dict)
    return keras.tree.map_structure(resolve, given) if is_structure else given


def probabilities(logits: np.ndarray, activation: str | None) -> np.ndarray:
    """Applies a "softmax" over the last axis, or a "sigmoid" to each logit."""
    logits = logits.astype("float64")
    return special.expit(logits) if activation == "sigmoid" else special.softmax(logits, axis=-1)
