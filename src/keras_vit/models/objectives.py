"""Losses and metrics on logits, and the rules by which `compile` picks them."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import losses, ops

from keras_vit.config import checks
from keras_vit.layers.common import Tensor, register


def _targets(labels: Tensor, logits: Tensor) -> Tensor:
    """Returns a distribution over classes, from either class indices or distributions."""
    labels, classes = ops.convert_to_tensor(labels), logits.shape[-1]
    if len(labels.shape) == 2 and labels.shape[-1] != 1:
        if labels.shape[-1] not in (None, classes):
            raise ValueError(
                f"The labels are one-hot over {labels.shape[-1]} classes, but the head has "
                f"{classes}. Build the model with the data's `class_names=` or `num_classes=`."
            )
        return ops.cast(labels, logits.dtype)
    return ops.one_hot(ops.cast(ops.reshape(labels, (-1,)), "int32"), classes, dtype=logits.dtype)


@register
class CrossEntropy(losses.Loss):
    """Cross-entropy of logits, for class indices and for one-hot or mixed labels alike.

    Args:
        kind: "softmax", or the paper's pre-training "sigmoid", which is summed over classes.
        label_smoothing: The share of each label that is spread evenly over all classes.
        class_weights: A weight for each class, as `Split.class_weights()` returns them. With
            "sigmoid" it weighs the images that have the class against those that lack it.

    Example:
        >>> round(float(CrossEntropy()(np.array([0]), np.zeros((1, 4), "float32"))), 3)  # log 4
        1.386
    """

    def __init__(
        self,
        kind: str = "softmax",
        label_smoothing: float = 0.0,
        class_weights: Mapping[int, float] | Sequence[float] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if isinstance(class_weights, Mapping):
            class_weights = [class_weights.get(c, 1.0) for c in range(max(class_weights) + 1)]
        given = () if class_weights is None else class_weights
        self.class_weights = [checks.number("class_weights", weight, 0) for weight in given]
        self.kind = checks.choice("kind", kind, ("softmax", "sigmoid"))
        self.label_smoothing = checks.rate("label_smoothing", label_smoothing)

    def call(self, labels: Tensor, logits: Tensor) -> Tensor:
        smoothing = self.label_smoothing
        targets = _targets(labels, logits) * (1 - smoothing) + smoothing / logits.shape[-1]
        present = targets
        if self.class_weights:
            weights = self.class_weights + [1.0] * (logits.shape[-1] - len(self.class_weights))
            present = ops.multiply(targets, np.array(weights, self.dtype))
        if self.kind == "sigmoid":
            each = present * ops.softplus(-logits) + (1 - targets) * ops.softplus(logits)
            return ops.sum(each, axis=-1)
        return -ops.sum(present * ops.log_softmax(logits), axis=-1)

    def get_config(self) -> dict[str, Any]:
        own = ("kind", "label_smoothing", "class_weights")
        return super().get_config() | {name: getattr(self, name) for name in own}


@register
class Accuracy(keras.metrics.CategoricalAccuracy):
    """Top-1 accuracy for either kind of label. A mixed label counts as its largest part."""

    def __init__(self, name: str = "accuracy", dtype: Any = None) -> None:
        super().__init__(name=name, dtype=dtype)

    def update_state(self, labels: Tensor, logits: Tensor, sample_weight: Any = None) -> None:
        super().update_state(_targets(labels, logits), logits, sample_weight)


@register
class ExactMatch(keras.metrics.Mean):
    """The accuracy of several labels: the share of images with every one of them right."""

    def __init__(self, name: str = "accuracy", dtype: Any = None) -> None:
        super().__init__(name=name, dtype=dtype)

    def update_state(self, labels: Tensor, logits: Tensor, sample_weight: Any = None) -> None:
        matches = ops.all(ops.equal(_targets(labels, logits) > 0.5, logits > 0), axis=-1)
        super().update_state(ops.cast(matches, self.dtype), sample_weight)


# Keras's losses that read probabilities unless told otherwise.
_ON_LOGITS = {
    losses.sparse_categorical_crossentropy: losses.SparseCategoricalCrossentropy,
    losses.categorical_crossentropy: losses.CategoricalCrossentropy,
    losses.categorical_focal_crossentropy: losses.CategoricalFocalCrossentropy,
    losses.binary_crossentropy: losses.BinaryCrossentropy,
    losses.binary_focal_crossentropy: losses.BinaryFocalCrossentropy,
}
_BINARY = (losses.BinaryCrossentropy, losses.BinaryFocalCrossentropy)


def for_logits(loss: Any, num_classes: int, multi_label: bool) -> Any:
    """Returns the loss to compile with, or raises if it would misread logits."""
    if loss is None and multi_label:
        return CrossEntropy("sigmoid")
    if loss is None:
        return CrossEntropy() if num_classes > 1 else losses.BinaryCrossentropy(from_logits=True)
    if isinstance(loss, dict) and "class_name" in loss:
        loss = losses.get(loss)
    if isinstance(loss, list | tuple | dict) and len(loss) == 1:  # The model has one output.
        return for_logits(keras.tree.flatten(loss)[0], num_classes, multi_label)

    resolved = losses.get(loss) if isinstance(loss, str) else loss
    if resolved is losses.kl_divergence or isinstance(resolved, losses.KLDivergence):
        raise ValueError(
            "KL divergence expects probabilities, but the model returns logits. Write "
            '`loss="categorical_crossentropy"`, which has the same gradient.'
        )
    for function, kind in _ON_LOGITS.items():
        if resolved is function or isinstance(resolved, kind):
            if isinstance(loss, str):
                return kind(from_logits=True)
            if resolved is function or not resolved.get_config()["from_logits"]:
                raise ValueError(
                    "This loss expects probabilities, but the model returns logits. Write "
                    f"`loss=keras.losses.{kind.__name__}(from_logits=True)`."
                )
    return loss


def default_metrics(loss: Any) -> list[str] | None:
    """Returns accuracy, if the loss is a classifier's."""
    return ["accuracy"] if isinstance(loss, (CrossEntropy, *_ON_LOGITS.values())) else None


def metrics_for(loss: Any, metrics: Any, multi_label: bool) -> Any:
    """Returns the metrics to compile with, with any accuracy read from logits."""
    if not isinstance(metrics, list | tuple):
        return metrics

    def resolve(metric: Any) -> Any:
        if multi_label and metric in ("accuracy", "acc"):
            return ExactMatch(name=metric)
        if multi_label and metric == "binary_accuracy":
            return keras.metrics.BinaryAccuracy(threshold=0.0)
        if metric in ("accuracy", "acc", "binary_accuracy") and isinstance(loss, _BINARY):
            return keras.metrics.BinaryAccuracy(name=metric, threshold=0.0)
        return Accuracy(name=metric) if metric in ("accuracy", "acc") else metric

    return [resolve(metric) for metric in metrics]


def takes_class_indices(loss: Any) -> bool:
    """Whether every integer label of this loss must be one of the head's classes."""
    if isinstance(loss, losses.SparseCategoricalCrossentropy):
        return loss.get_config().get("ignore_class") is None
    return isinstance(loss, CrossEntropy)


def accuracy_without_filler(multi_label: bool) -> keras.Metric:
    """Returns a weighted metric that counts each image once, and not at all if its weight is 0."""
    kind: Any = ExactMatch if multi_label else Accuracy

    class WithoutFiller(kind):
        def update_state(self, labels: Tensor, logits: Tensor, sample_weight: Any = None) -> None:
            counts = None if sample_weight is None else ops.sign(sample_weight)
            super().update_state(labels, logits, counts)

    return WithoutFiller()
