"""Ties class labels to a head: by name where both have names, and within its range."""

import re
from typing import Any

import numpy as np

from keras_vit.backend import Tensor, tf
from keras_vit.checkpoints import imagenet_wordnet_ids
from keras_vit.config import ModelConfig, some, warn
from keras_vit.data import Split, StreamSplit, compact_labels, names


def head_indices(split: Split, config: ModelConfig, strict: bool) -> np.ndarray | None:
    """Returns the output for each of the split's classes, or `None` if that is its label.

    Classes are matched by name where both sides have names. Names that the model lacks are an
    error if `strict`, and otherwise a warning, since the labels may not be wanted at all.
    """
    ours, theirs = config.class_names, split.class_names
    if not config.num_classes:
        return None
    if ours and theirs and list(ours) != theirs and not _is_imagenet(theirs, len(ours)):
        # Every ImageNet head has the same order, however its makers spell the names.
        is_imagenet = len(ours) == 1000 and ours[0].lower().startswith("tench")
        wordnet_ids = imagenet_wordnet_ids() if is_imagenet else ()
        outputs = {name: index for index, name in enumerate(wordnet_ids)}
        outputs |= {names.normal(name): index for index, name in enumerate(ours)}
        outputs |= {name: index for index, name in enumerate(ours)}
        unknown = [name for name in theirs if name not in outputs]
        if not unknown:
            return np.array([outputs[name] for name in theirs])
        message = (
            f"The data has classes that the model does not: {some(unknown)}. The model's are "
            f"{some(list(ours))}. To fine-tune, build it with `class_names=dataset.class_names`, "
            "and add `keep_classes=True` to keep what it knows."
        )
        if strict or len(theirs) > config.num_classes:
            raise ValueError(message)
        warn(message)
    if split.multi_label and len(theirs) not in (0, config.num_classes):
        raise ValueError(
            f"The model has {config.num_classes} classes and the data has {len(theirs)}. Build "
            "it with `class_names=dataset.class_names`."
        )
    if isinstance(split, StreamSplit):  # Its labels are checked as they pass.
        check_range(np.arange(len(theirs)), max(config.num_classes, 2))
    elif (labels := compact_labels(split)) is not None and labels.ndim == 1:
        check_range(labels, max(config.num_classes, 2))
    return None


def _is_imagenet(found: list[str], outputs: int) -> bool:
    """ImageNet's folders and TFDS give WordNet ids, whose sorted order is the label order."""
    return len(found) == outputs == 1000 and all(re.fullmatch(r"n\d{8}", name) for name in found)


def _explanation(num_classes: int) -> str:
    return (
        f"is outside the range of the head, which has {num_classes} classes, so labels run "
        f"from 0 to {num_classes - 1}. Build the model with the `class_names=` or `num_classes=` "
        'of the data, or for numbers with `task="regression"`.'
    )


def check_range(labels: np.ndarray, num_classes: int) -> None:
    """Raises a `ValueError` that names the first label that the head does not have."""
    if labels.dtype.kind not in "biuf":
        raise ValueError(f"Labels must be class indices. Received values of type {labels.dtype}.")
    if num_classes > 2 and labels.dtype.kind == "f" and (odd := labels[labels % 1 != 0]).size:
        raise ValueError(
            f"The label {odd[0]:g} is no class index. For numbers, build the model with "
            '`task="regression"`.'
        )
    outside = labels[(labels < 0) | (labels >= num_classes)]
    if outside.size:
        raise ValueError(f"The label {outside[0]} {_explanation(num_classes)}")


def assert_in_range(labels: Tensor, num_classes: int) -> Any:
    """Returns `labels` through the same check, inside a `tf.data` function."""
    if tf.executing_eagerly():
        check_range(labels.numpy(), num_classes)
    indices = tf.reshape(tf.cast(labels, tf.int64), [-1])
    outside = tf.boolean_mask(indices, (indices < 0) | (indices >= num_classes))
    message = ["The label", outside[:1], _explanation(num_classes)]
    with tf.control_dependencies([tf.debugging.Assert(tf.size(outside) == 0, message)]):
        return tf.identity(labels)
