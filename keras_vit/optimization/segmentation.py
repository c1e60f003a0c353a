"""The loss and the metrics of masks. Each leaves out the pixels that have no class."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_vit.backend import Tensor
from keras_vit.config import checks, register
from keras_vit.images import IGNORED
from keras_vit.optimization import losses, metrics
from keras_vit.optimization.loss_adapters import AdaptedLoss
from keras_vit.optimization.metrics import Around


def _one_hot(masks: Tensor, logits: Tensor) -> Tensor:
    """Returns `(images, pixels, classes)`. A pixel without a class is all zeros."""
    masks, classes = ops.convert_to_tensor(masks), logits.shape[-1]
    indices = ops.cast(ops.reshape(masks, (ops.shape(masks)[0], -1, 1)), "int32")
    return ops.cast(ops.equal(indices, ops.arange(classes, dtype="int32")), "float32")


def _flat(logits: Tensor) -> Tensor:
    return ops.reshape(logits, (ops.shape(logits)[0], -1, logits.shape[-1]))


def _pixel_weights(sample_weight: Tensor, logits: Tensor) -> Tensor:
    """Returns `(images, 1)` or `(images, pixels)`, for weights of images or of pixels."""
    return ops.cast(ops.reshape(sample_weight, (ops.shape(logits)[0], -1)), "float32")


@register
class MaskLoss(keras.losses.Loss):
    """Each image's mean cross-entropy, plus its mean Dice loss over the classes that it has.

    Dice weighs a thin pole as much as the road, and so does mean IoU.
    """

    def __init__(
        self, label_smoothing: float = 0.0, class_weights: Sequence[float] = (), **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.label_smoothing = checks.rate("label_smoothing", label_smoothing)
        self.class_weights = [float(weight) for weight in class_weights]

    def call(self, masks: Tensor, logits: Tensor) -> Tensor:
        truth, surprises = _one_hot(masks, logits), -ops.log_softmax(_flat(logits))
        counts, sizes = ops.sum(truth, axis=-1, keepdims=True), ops.sum(truth, axis=1)
        smoothing, weights = self.label_smoothing, np.array(self.class_weights or [1], "float32")
        targets = truth * (1 - smoothing) + counts * smoothing / logits.shape[-1]
        entropy = ops.sum(ops.multiply(ops.sum(targets * surprises, axis=1), weights), axis=-1)
        entropy = entropy / ops.maximum(ops.sum(ops.multiply(sizes, weights), axis=-1), 1e-6)

        probs, is_present = ops.exp(-surprises) * counts, ops.sign(sizes)
        overlap = 2 * ops.sum(probs * truth, axis=1) + 1
        dice = (1 - overlap / (ops.sum(probs, axis=1) + sizes + 1)) * is_present
        return entropy + ops.sum(dice, axis=-1) / ops.maximum(ops.sum(is_present, axis=-1), 1.0)

    def get_config(self) -> dict[str, Any]:
        own = {"label_smoothing": self.label_smoothing, "class_weights": self.class_weights}
        return super().get_config() | own


@register
class AdaptedMaskLoss(AdaptedLoss):
    """Each image's mean of a Keras focal loss, over the pixels that have a class."""

    def call(self, masks: Tensor, logits: Tensor) -> Tensor:
        targets, classes = _one_hot(masks, logits), logits.shape[-1]
        has_class = ops.sum(targets, axis=-1)
        rows = (ops.reshape(x, (-1, classes)) for x in (targets, logits))
        pixel_losses = ops.reshape(self._of_targets(*rows), ops.shape(has_class))
        total = ops.sum(pixel_losses * has_class, axis=1)
        return total / ops.maximum(ops.sum(has_class, axis=1), 1.0)


class _Counting(keras.metrics.Accuracy):
    """Adds up each class's true pixels, its predicted ones, and those that are both.

    The base class tells callbacks such as `EarlyStopping` that higher is better.
    """

    def __init__(self, num_classes: int, name: str, dtype: Any = None) -> None:
        super().__init__(name=name, dtype=dtype or "float32")
        self.num_classes = num_classes
        self.counts = self.add_variable((3, num_classes), "zeros", name="counts")

    def update_state(self, masks: Tensor, logits: Tensor, sample_weight: Any = None) -> None:
        truth = _one_hot(masks, logits)
        predicted = _one_hot(ops.argmax(logits, -1), logits)
        if sample_weight is not None:
            truth = truth * _pixel_weights(sample_weight, logits)[..., None]
        parts = (truth, predicted * ops.sum(truth, -1, keepdims=True), truth * predicted)
        counts = ops.stack([ops.sum(x, axis=1) for x in parts], axis=1)
        self.counts.assign_add(ops.cast(ops.sum(counts, axis=0), self.dtype))

    def reset_state(self) -> None:
        self.counts.assign(ops.zeros(self.counts.shape, self.dtype))

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"num_classes": self.num_classes}


@register
class MeanOverlap(_Counting):
    """The mean IoU of the classes that are in the masks or in the predictions."""

    def __init__(self, num_classes: int, name: str = "mean_iou", dtype: Any = None) -> None:
        super().__init__(num_classes, name, dtype)

    def result(self) -> Tensor:
        truth, predicted, both = ops.unstack(ops.convert_to_tensor(self.counts), 3)
        union = truth + predicted - both
        return ops.divide_no_nan(ops.sum(ops.divide_no_nan(both, union)), ops.sum(ops.sign(union)))


@register
class PixelAccuracy(_Counting):
    """The share of the pixels that get their class."""

    def __init__(self, num_classes: int, name: str = "pixel_accuracy", dtype: Any = None) -> None:
        super().__init__(num_classes, name, dtype)

    def result(self) -> Tensor:
        truth, _, both = ops.unstack(ops.convert_to_tensor(self.counts), 3)
        return ops.divide_no_nan(ops.sum(both), ops.sum(truth))


@register
class OnClasses(Around):
    """Gives one of Keras's IoU metrics each pixel's class, and the weight 0 where it has none."""

    def update_state(self, masks: Tensor, logits: Tensor, sample_weight: Any = None) -> None:
        truth = _one_hot(masks, logits)
        weights = ops.sum(truth, axis=-1)
        if sample_weight is not None:
            weights = weights * _pixel_weights(sample_weight, logits)
        self.metric.update_state(ops.argmax(truth, -1), ops.argmax(_flat(logits), -1), weights)


def loss_for_logits(loss: Any) -> Any:
    """Returns the loss to compile with, or raises if it would misread the logits or the masks."""
    loss = losses.only(loss)
    if loss is None:
        return MaskLoss()
    if isinstance(loss, AdaptedMaskLoss):
        return loss
    if losses.is_focal(loss):
        return AdaptedMaskLoss(losses.with_logits(loss), "softmax")
    if losses.is_of_indices(loss) and isinstance(loss, str):
        return keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=IGNORED)
    if losses.is_of_indices(loss):
        losses.check_reads_logits(loss)
        config = loss.get_config()
        is_told = config.get("ignore_class") is not None
        return loss if is_told else type(loss).from_config(config | {"ignore_class": IGNORED})
    if losses.is_known(loss):
        raise ValueError(
            "This loss cannot read masks of class indices beside logits. Leave `loss` out, for "
            'cross-entropy plus Dice, or write `loss="sparse_categorical_crossentropy"` or '
            '`loss="categorical_focal_crossentropy"`.'
        )
    return loss


def for_logits(given: Any, classes: int) -> Any:
    """Returns the metrics to compile with, each of which reads masks and logits rightly."""
    own = {"mean_iou": MeanOverlap, "pixel_accuracy": PixelAccuracy}
    own |= dict.fromkeys(("accuracy", "acc", "sparse_categorical_accuracy"), PixelAccuracy)

    def resolve(metric: Any) -> Any:
        if isinstance(metric, str) and metric in own:
            return own[metric](classes, metric)
        if type(metric) in (keras.metrics.SparseCategoricalAccuracy, keras.metrics.Accuracy):
            return PixelAccuracy(classes, metric.name)
        if type(metric) in (keras.metrics.IoU, keras.metrics.MeanIoU):
            metric.sparse_y_true = metric.sparse_y_pred = True
            return OnClasses(metric)
        if metrics.is_of_classes(metric):
            raise ValueError(
                f"The metric {getattr(metric, 'name', metric)} cannot read masks beside logits. "
                'Use "mean_iou", "pixel_accuracy", or Keras\'s `IoU` for chosen classes.'
            )
        return metric

    is_structure = isinstance(given, list | tuple | dict)
    return keras.tree.map_structure(resolve, given) if is_structure else given
