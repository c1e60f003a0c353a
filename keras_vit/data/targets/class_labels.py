"""Ties class labels to a head: by name where both have names, and within its range."""

import functools
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_vit.backend import Tensor, tf
from keras_vit.checkpoints import imagenet_wordnet_ids
from keras_vit.config import ModelConfig, some
from keras_vit.data import names
from keras_vit.optimization import losses

SEVERAL_LABELS = (
    "The data has several labels for an image, or none, but the model picks one class. Build it "
    "with `multi_label=True`, or call `model.reconfigure(multi_label=True)`."
)
_WITHOUT_LABELS = "For predictions alone, pass the split itself to `predict` or `classify`."


def _spelling(name: str) -> str:
    """Drops case and spacing. A sign stays, as in "A-", and so does a gap between numbers."""
    spaced = re.sub(r"(?<=[^\W_])[\s_-]+(?=[^\W_])", " ", names.loose(name).strip())
    return re.sub(r"(?<=\D) | (?=\D)", "", spaced)


def places_by_name(wanted: Sequence[str], known: Sequence[str]) -> list[int | None]:
    """Returns where each name is among the known ones. Only a unique spelling may be loose."""
    known_counts, wanted_counts = (Counter(map(_spelling, x)) for x in (known, wanted))
    exact = {names.normal(name): place for place, name in enumerate(known)}
    loose = {
        _spelling(name): place
        for place, name in enumerate(known)
        if known_counts[_spelling(name)] == wanted_counts[_spelling(name)] == 1
    }
    return [exact.get(names.normal(name), loose.get(_spelling(name))) for name in wanted]


def has_imagenet_order(config: ModelConfig) -> bool:
    """Whether a head may be ImageNet's. All have one order, however they spell the names."""
    first = (config.class_names or ("0",))[0].lower()
    return config.num_classes == 1000 and first.startswith(("tench", "n01440764", "label_0", "0"))


def outputs_by_name(theirs: list[str], config: ModelConfig) -> np.ndarray | None:
    """Returns the output for each of the data's classes, or `None` if that is its label."""
    ours, classes = list(config.class_names or ()), config.num_classes
    if not theirs or ours == theirs:
        return None
    known = ours
    if has_imagenet_order(config) and all(re.fullmatch(r"n\d{8}", name) for name in theirs):
        is_imagenet = (ours and ours[0].lower().startswith("tench")) or len(theirs) == 1000
        known = list(imagenet_wordnet_ids()) if is_imagenet else ours
    if not known:
        # A bare `ModelConfig` stands for some other Keras model, whose outputs may be features.
        is_matched = len(theirs) == (2 if classes == 1 and not config.multi_label else classes)
        if type(config) is not ModelConfig and not is_matched:
            raise ValueError(
                f"The model has {classes} unnamed classes and the data has {len(theirs)}, so they "
                "cannot be matched. To fine-tune, build it with `class_names=dataset.class_names`. "
                f"To name a trained head's outputs, use `rename_classes=`. {_WITHOUT_LABELS}"
            )
        return None
    places = places_by_name(theirs, known)
    if classes == 1 and not config.multi_label and len(places) == 2 and 0 in places:
        return np.array([int(place == 0) for place in places])  # The output names the positive.
    if unknown := [name for name, place in zip(theirs, places, strict=True) if place is None]:
        raise ValueError(
            f"The data has classes that the model does not: {some(unknown)}. The model's are "
            f"{some(ours)}. To fine-tune, build it with `class_names=dataset.class_names`, and add "
            "`keep_classes=True` to keep what it knows. If only the names differ, use "
            f"`rename_classes=`. {_WITHOUT_LABELS}"
        )
    if classes == 1 and not config.multi_label:
        return np.array([1])
    return None if places == list(range(classes)) else np.array(places)


def check_numbered_order(theirs: list[str], config: ModelConfig) -> None:
    """Refuses to score an unnamed head on numbered classes, which have two usual orders."""
    if config.class_names or not all(name.isdecimal() for name in theirs):
        return
    as_text = sorted(theirs)
    # Any other Keras model has learned from Keras's own readers, which sort as text.
    if as_text != (theirs if type(config) is ModelConfig else sorted(theirs, key=int)):
        raise ValueError(
            f"The model's classes have no names, and the data's are numbers: {some(theirs)}. "
            "Keras and torchvision put 10 before 2, and `data.load` does not. State the order that "
            "the model learned, as `class_names=` of `evaluation.evaluate`, or with "
            "`model.reconfigure(rename_classes=dict(enumerate(names)))`."
        )


def batch_reader(theirs: list[str], config: ModelConfig, loss: Any) -> Callable[..., np.ndarray]:
    """Returns a function that checks a batch's labels for this loss, and orders them by name."""
    outputs = outputs_by_name(theirs, config)
    check_numbered_order(theirs, config)
    return functools.partial(_read_batch, outputs, config.num_classes, loss)


def _read_batch(outputs: np.ndarray | None, classes: int, loss: Any, labels: np.ndarray) -> Any:
    activation = losses.activation_of(loss)  # Any other loss has labels of its own kind.
    if labels.ndim == 1 or labels.shape[1:] == (1,):
        losses.check_takes_indices(loss, classes)
        if outputs is not None:
            check_range(labels, len(outputs))
            return outputs[labels.astype(int)].astype(labels.dtype)
        if activation:
            ignored = losses.ignored_class(loss)
            check_range(labels if ignored is None else labels[labels != ignored], classes)
    elif labels.ndim == 2:
        if outputs is not None:
            labels = (labels @ np.eye(max(classes, 2))[outputs][:, -classes:]).astype(labels.dtype)
        if activation and labels.shape[1] == classes:
            check_shares(labels)
            # `one_hot` turns a label that is out of range into a row of zeros.
            if activation == "softmax" and (np.abs(labels.sum(axis=1) - 1) > 0.05).any():
                raise ValueError(SEVERAL_LABELS)
    return labels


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
    if num_classes == 1:  # One output decides between two classes, and may have soft labels.
        outside, num_classes = labels[~((labels >= 0) & (labels <= 1))], 2
    elif labels.dtype.kind == "f" and (odd := labels[labels % 1 != 0]).size:
        raise ValueError(
            f"The label {odd[0]:g} is no class index. For numbers, build the model with "
            '`task="regression"`.'
        )
    else:
        outside = labels[(labels < 0) | (labels >= num_classes)]
    if outside.size:
        raise ValueError(f"The label {outside[0]} {_explanation(num_classes)}")


def check_shares(labels: np.ndarray) -> None:
    """Refuses rows of labels, with a column for each class, that are not from 0 to 1."""
    if (outside := labels[~((labels >= -1e-3) & (labels <= 1 + 1e-3))]).size:
        raise ValueError(
            f"The label {outside[0]} is outside the range of the head: with a column for each "
            'class, labels run from 0 to 1. For numbers, build the model with `task="regression"`.'
        )


def assert_in_range(labels: Tensor, num_classes: int) -> Any:
    """Returns `labels` through the same check, inside a `tf.data` function."""
    if tf.executing_eagerly():
        check_range(labels.numpy(), num_classes)
    values, classes = tf.reshape(tf.cast(labels, tf.float64), [-1]), max(num_classes, 2)
    is_valid = (values >= 0) & (values <= classes - 1)
    if num_classes > 1:
        is_valid &= values == tf.round(values)
    outside = tf.boolean_mask(values, ~is_valid)
    message = ["The label", outside[:1], _explanation(classes)]
    with tf.control_dependencies([tf.debugging.Assert(tf.size(outside) == 0, message)]):
        return tf.identity(labels)
