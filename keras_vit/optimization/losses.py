"""Losses on logits, and the rules by which `compile` pairs a loss with a head."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from keras import losses, ops

from keras_vit.backend import Tensor
from keras_vit.config import checks, register
from keras_vit.optimization.loss_adapters import AdaptedLoss, as_targets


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
        targets = as_targets(labels, logits) * (1 - smoothing) + smoothing / logits.shape[-1]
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
class Divergence(losses.Loss):
    """How far logits are from a teacher's probabilities, which the temperature has softened.

    It is the Kullback-Leibler divergence times the squared temperature, which keeps the size of
    the gradients the same at any temperature.
    """

    def __init__(self, kind: str = "softmax", temperature: float = 1.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.kind, self.temperature = kind, temperature

    def call(self, targets: Tensor, logits: Tensor) -> Tensor:
        logits = logits / self.temperature
        if self.kind == "sigmoid":  # Each class has two outcomes of its own.
            targets = ops.concatenate([targets, 1 - targets], axis=-1)
            own = ops.log_sigmoid(ops.concatenate([logits, -logits], axis=-1))
        else:
            own = ops.log_softmax(logits)
        log_targets = ops.log(ops.maximum(targets, 1e-30))
        return self.temperature**2 * ops.sum(targets * (log_targets - own), axis=-1)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"kind": self.kind, "temperature": self.temperature}


@register
class ScaledError(losses.Loss):
    """The mean squared error, with each target counted in its own standard deviations.

    Always guessing the mean scores 1. `compile` gives it `std`, the model's own weight.
    """

    std: Any = 1.0

    def call(self, targets: Tensor, estimates: Tensor) -> Tensor:
        targets = ops.reshape(targets, (-1, estimates.shape[-1]))
        return ops.mean(ops.square(ops.divide(estimates - targets, self.std)), axis=-1)


@functools.cache
def _family(name: str) -> tuple[Any, ...]:
    """Returns a Keras loss as a class and as a function, if this Keras has it."""
    spelled = name.replace("_", "")
    found = [getattr(losses, key) for key in dir(losses) if key.replace("_", "").lower() == spelled]
    return tuple(sorted(found, key=inspect.isfunction))


# Keras's losses that read probabilities unless told otherwise, by the labels that they take.
_OF_INDICES = ("sparse_categorical_crossentropy", "sparse_categorical_focal_crossentropy")
_OF_ONE_HOT = ("categorical_crossentropy", "categorical_focal_crossentropy")
_BINARY = ("binary_crossentropy", "binary_focal_crossentropy")
_CAN_READ_LOGITS = (*_OF_INDICES, *_OF_ONE_HOT, *_BINARY)
_NEED_PROBABILITIES = ("kl_divergence", "categorical_generalized_cross_entropy", "dice", "tversky")
# These compare each output with a number of its own.
_OF_EACH_OUTPUT = (
    *(*_OF_ONE_HOT, *_BINARY, "hinge", "squared_hinge", "categorical_hinge", "poisson", "huber"),
    *("mean_squared_error", "mean_absolute_error", "mean_absolute_percentage_error"),
    *("mean_squared_logarithmic_error", "cosine_similarity", "log_cosh"),
)


def _name_of(loss: Any) -> str | None:
    """Names the Keras loss behind a name, a function or an object."""
    resolved = losses.get(loss) if isinstance(loss, str) else loss
    for name in (*_OF_INDICES, *_OF_EACH_OUTPUT, *_NEED_PROBABILITIES):
        for form in _family(name):
            if resolved is form or (inspect.isclass(form) and isinstance(resolved, form)):
                return name
    return None


def only(loss: Any) -> Any:
    """Unwraps the list or the dict that Keras allows around the loss of a single output."""
    if isinstance(loss, dict) and "class_name" in loss:
        return losses.get(loss)
    if isinstance(loss, list | tuple | dict) and len(loss) == 1:
        return only(next(iter(loss.values() if isinstance(loss, dict) else loss)))
    return loss


def _picks_by_shape(loss: Any) -> bool:
    return isinstance(loss, str) and loss.lower() in ("crossentropy", "ce")


def check_reads_logits(loss: Any) -> None:
    """Raises a `ValueError` for a loss that would take logits for probabilities."""
    loss = only(loss)
    name = _OF_INDICES[0] if _picks_by_shape(loss) else _name_of(loss)
    if name in _NEED_PROBABILITIES:
        raise ValueError(
            f"The loss {name} expects probabilities, but the model returns logits. Use a "
            "cross-entropy, or train `keras.Sequential([model, keras.layers.Softmax()])`."
        )
    is_told = isinstance(loss, losses.Loss) and name and loss.get_config().get("from_logits")
    if name in _CAN_READ_LOGITS and not is_told:
        raise ValueError(
            "This loss expects probabilities, but the model returns logits. Write "
            f"`loss=keras.losses.{_family(name)[0].__name__}(from_logits=True)`."
        )


def is_focal(loss: Any) -> bool:
    """Whether this is one of Keras's focal losses, by any of its names."""
    return "focal" in (_name_of(loss) or "")


def with_logits(loss: Any) -> Any:
    """Returns a cross-entropy as an object that reads logits, or refuses one that cannot."""
    name = _name_of(loss)
    if name in _CAN_READ_LOGITS:
        kind = _family(name)[0]
        if isinstance(loss, str) or (is_focal(loss) and inspect.isfunction(loss)):
            return kind(from_logits=True)
        if is_focal(loss) and type(loss) is kind:
            return kind.from_config(loss.get_config() | {"from_logits": True})
    check_reads_logits(loss)
    return loss


def for_logits(loss: Any, num_classes: int, judges_each_class: bool) -> Any:
    """Returns the loss to compile with, or raises if it would misread the logits or the head."""
    loss = only(loss)
    if loss is None or _picks_by_shape(loss):
        if judges_each_class:
            return CrossEntropy("sigmoid")
        return CrossEntropy() if num_classes > 1 else losses.BinaryCrossentropy(from_logits=True)
    loss = with_logits(loss.loss if isinstance(loss, AdaptedLoss) else loss)
    name = _name_of(loss)
    is_softmax = activation_of(loss) == "softmax"
    if is_softmax and num_classes == 1:
        raise ValueError(
            "A softmax over one output is always 1, so this loss would learn nothing. Write "
            '`loss="binary_crossentropy"`, or give the model two classes.'
        )
    if is_softmax and judges_each_class:
        raise ValueError(
            "This loss picks one class for each image, but the model has `multi_label=True`. "
            'Write `loss="binary_crossentropy"` or `loss="binary_focal_crossentropy"`.'
        )
    if name in ("poisson", "mean_squared_logarithmic_error"):
        raise ValueError(
            f"The loss {name} takes the outputs' logarithm, but they are logits and may be "
            'negative. For counts, build the model with `task="regression"`.'
        )
    has_softmax_head = num_classes > 1 and not judges_each_class
    if (is_focal(loss) and name not in _OF_INDICES) or (name in _BINARY and has_softmax_head):
        return AdaptedLoss(loss, "softmax" if has_softmax_head else "sigmoid")
    return loss


def is_cross_entropy(loss: Any) -> bool:
    """Whether this is a loss of classes, by any of its names."""
    return _picks_by_shape(loss) or activation_of(loss) is not None


def is_of_indices(loss: Any) -> bool:
    """Whether this is Keras's cross-entropy of class indices."""
    return _picks_by_shape(loss) or _name_of(loss) == _OF_INDICES[0]


def is_known(loss: Any) -> bool:
    """Whether this is one of Keras's losses or our `CrossEntropy`, and not a user's own."""
    return isinstance(loss, CrossEntropy | AdaptedLoss) or _name_of(loss) is not None


def activation_of(loss: Any) -> str | None:
    """Returns "softmax" or "sigmoid" for a cross-entropy, and `None` for any other loss."""
    if isinstance(loss, CrossEntropy):
        return loss.kind
    if isinstance(loss, AdaptedLoss):
        return loss.activation
    name = _name_of(loss)
    return "sigmoid" if name in _BINARY else "softmax" if name in _CAN_READ_LOGITS else None


def check_takes_indices(loss: Any, num_classes: int) -> None:
    """Refuses a loss that cannot take one number for each image, which Keras might broadcast."""
    name = _name_of(loss)
    if name in _OF_EACH_OUTPUT and num_classes > 1:
        raise ValueError(
            f"The loss {name} needs a label for each of the model's {num_classes} outputs, but "
            "each image has one number. For class indices, leave `loss` out or write "
            '`loss="sparse_categorical_crossentropy"`.'
        )


def needs_one_hot(loss: Any) -> bool:
    """Whether this is one of Keras's cross-entropies that take a label for each output."""
    return _name_of(only(loss)) in _CAN_READ_LOGITS and not is_of_indices(only(loss))


def ignored_class(loss: Any) -> int | None:
    """Returns the label that one of Keras's sparse losses was told to leave out."""
    is_sparse = isinstance(loss, losses.Loss) and _name_of(loss) in _OF_INDICES
    return loss.get_config().get("ignore_class") if is_sparse else None
