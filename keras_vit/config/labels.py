"""The rule that ties labels to a head: each is the index of one of its outputs."""

from typing import Any

import numpy as np


def _explanation(num_classes: int) -> str:
    return (
        f"is outside the range of the head, which has {num_classes} classes, so labels run "
        f"from 0 to {num_classes - 1}. Build the model with the `class_names=` or `num_classes=` "
        "of the data."
    )


def check_range(labels: np.ndarray, num_classes: int) -> None:
    """Raises a `ValueError` that names the first label that the head does not have."""
    if labels.dtype.kind not in "biuf":
        raise ValueError(f"Labels must be class indices. Received values of type {labels.dtype}.")
    outside = labels[(labels < 0) | (labels >= num_classes)]
    if outside.size:
        raise ValueError(f"The label {outside[0]} {_explanation(num_classes)}")


def assert_in_range(tf: Any, labels: Any, num_classes: int) -> Any:
    """Returns `labels` through the same check, inside a `tf.data` function."""
    indices = tf.reshape(tf.cast(labels, tf.int64), [-1])
    outside = tf.boolean_mask(indices, (indices < 0) | (indices >= num_classes))
    message = ["The label", outside[:1], _explanation(num_classes)]
    with tf.control_dependencies([tf.debugging.Assert(tf.size(outside) == 0, message)]):
        return tf.identity(labels)
