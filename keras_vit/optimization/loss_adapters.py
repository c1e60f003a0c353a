"""Keras's focal and binary losses, made to read this package's labels and logits."""

from typing import Any

from keras import losses, ops

from keras_vit.backend import Tensor
from keras_vit.config import register


def as_targets(labels: Tensor, logits: Tensor) -> Tensor:
    """Returns a distribution over classes, from either class indices or distributions."""
    labels, classes = ops.convert_to_tensor(labels), logits.shape[-1]
    if len(labels.shape) == 2 and labels.shape[-1] != 1:
        if labels.shape[-1] not in (None, classes):
            raise ValueError(
                f"The labels are one-hot over {labels.shape[-1]} classes, but the head has "
                f"{classes}. Build the model with the data's `class_names=` or `num_classes=`."
            )
        return ops.cast(labels, logits.dtype)
    if classes == 1:  # One output decides between two classes.
        return ops.cast(ops.reshape(labels, (-1, 1)), logits.dtype)
    return ops.one_hot(ops.cast(ops.reshape(labels, (-1,)), "int32"), classes, dtype=logits.dtype)


def _log_odds(logits: Tensor) -> Tensor:
    """Returns the logits whose sigmoids are the softmax of these."""
    is_top = ops.one_hot(ops.argmax(logits, -1), logits.shape[-1], dtype=logits.dtype)
    # Only the top class's probability can round to 1, so its rivals are summed directly.
    rivals = ops.logsumexp(logits - 1e9 * is_top, axis=-1, keepdims=True)
    log_probabilities = ops.log_softmax(logits)
    others = log_probabilities - ops.log1p(-ops.exp(log_probabilities) * (1 - is_top))
    return is_top * (logits - rivals) + (1 - is_top) * others


@register
class AdaptedLoss(losses.Loss):
    """Applies a Keras cross-entropy of logits to class indices and one-hot labels alike.

    Args:
        loss: The Keras loss, with `from_logits=True`.
        activation: The head's. A binary loss on a "softmax" head judges the probabilities that
            `classify` reports: the second class's if there are two, and else each class's.
    """

    def __init__(self, loss: losses.Loss, activation: str, **kwargs: Any) -> None:
        super().__init__(**{"name": loss.name, "reduction": loss.reduction} | kwargs)
        self.loss, self.activation = loss, activation

    def call(self, labels: Tensor, logits: Tensor) -> Tensor:
        return self._of_targets(as_targets(labels, logits), logits)

    def _of_targets(self, targets: Tensor, logits: Tensor) -> Tensor:
        """Returns the loss of each row of `(rows, classes)`."""
        binary = losses.BinaryCrossentropy | losses.BinaryFocalCrossentropy
        if not isinstance(self.loss, binary | losses.CategoricalFocalCrossentropy):
            targets = ops.argmax(targets, -1)  # The sparse focal loss.
        elif isinstance(self.loss, binary) and self.activation == "softmax":
            first = 1 if logits.shape[-1] == 2 else 0
            targets, logits = targets[:, first:], _log_odds(logits)[:, first:]
        return self.loss.call(targets, logits)

    def get_config(self) -> dict[str, Any]:
        own = {"loss": losses.serialize(self.loss), "activation": self.activation}
        return super().get_config() | own

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "AdaptedLoss":
        return cls(**config | {"loss": losses.deserialize(config["loss"])})
