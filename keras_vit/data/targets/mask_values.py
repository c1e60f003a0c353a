"""Ties the values of masks to a head: by name where both have names, and within its range."""

from collections.abc import Collection, Sequence

import numpy as np

from keras_vit.backend import Tensor, tf
from keras_vit.config import ModelConfig, some
from keras_vit.data.targets.class_labels import places_by_name
from keras_vit.images import IGNORED, label_maps

UNNAMED_PAIR = ["background", "foreground"]
_UNKNOWN = -1
_SHAPE = (
    "Each image needs a mask of class indices, (height, width), of its own size. One-hot masks "
    "become that by `argmax(-1)`, and masks in colours are read from their files by `data.load`."
)


def _explanation(classes: int) -> str:
    return (
        f"but the model has {classes} classes, so its masks run from 0 to {classes - 1}, with "
        f"{IGNORED} for a pixel that has no class."
    )


def table_by_value(values: Collection[int], classes: int) -> np.ndarray:
    """Returns the class of each value from 0 to 255, in masks that have these values."""
    table = np.full(IGNORED + 1, _UNKNOWN)
    table[:classes] = np.arange(classes)
    table[IGNORED] = 1 if classes == 2 and 1 not in values else IGNORED
    return table


def table_by_name(theirs: list[str], config: ModelConfig) -> np.ndarray:
    """Returns the model's class for each value from 0 to 255, in masks of these classes."""
    ours, classes = config.class_names, config.num_classes
    table = table_by_value([1], len(theirs))
    is_unnamed = theirs in (UNNAMED_PAIR, list(map(str, range(len(theirs)))))
    places = places_by_name(theirs, ours or ())
    unknown = [name for name, place in zip(theirs, places, strict=True) if place is None]
    if not unknown and len(set(ours or ())) == classes:
        table[: len(theirs)] = places
    elif ours and not is_unnamed and list(ours) != theirs:
        raise ValueError(
            f"The masks have classes that the model does not: {some(unknown)}. The model's are "
            f"{some(list(ours))}. To fine-tune, build it with `class_names=dataset.class_names`."
        )
    elif len(theirs) > classes or (len(theirs) < classes and not is_unnamed):
        raise ValueError(f"The masks have {len(theirs)} classes, {_explanation(classes)}")
    elif theirs == UNNAMED_PAIR and classes > 2:  # Whether 255 was a class is no longer known.
        raise ValueError(
            f"The masks seem to have two classes, and the model has {classes}. Load them with "
            "`class_names=model.class_names`, or put a classes.txt beside them."
        )
    return table


def looked_up(table: np.ndarray, classes: int, masks: Tensor) -> Tensor:
    """Returns a batch of masks as the model's classes, inside a `tf.data` function."""
    masks = tf.convert_to_tensor(masks)
    masks = masks[..., 0] if masks.shape.rank == 4 and masks.shape[-1] in (1, None) else masks
    if masks.shape.rank != 3:
        raise shape_error(masks.shape[1:])
    values = tf.cast(masks, tf.int32)
    indices = tf.gather(tf.constant(table, tf.int32), tf.clip_by_value(values, 0, IGNORED))
    is_exact = (tf.cast(values, masks.dtype) == masks) & (values >= 0) & (values <= IGNORED)
    odd = tf.boolean_mask(masks, ~is_exact | (indices == _UNKNOWN))
    message = ["A mask has the value", odd[:1], _explanation(classes)]
    with tf.control_dependencies([tf.debugging.Assert(tf.size(odd) == 0, message)]):
        return tf.cast(indices, tf.uint8)


def shape_error(shape: object) -> ValueError:
    """Returns the error for labels of a shape that no mask has."""
    return ValueError(f"{_SHAPE} Received labels of shape {shape}.")


def check_shape(masks: np.ndarray) -> None:
    """Refuses an array that is no batch of masks."""
    if masks.ndim < 3 or masks.shape[3:] not in ((), (1,)):
        raise shape_error(masks.shape[1:])


def check_values(masks: np.ndarray, values: Collection[int], classes: int) -> None:
    """Refuses masks that have these `values`, if one of them is no class of the model."""
    if odd := [value for value in values if value not in (*range(classes), IGNORED)]:
        index = next(i for i, mask in enumerate(masks) if (mask == odd[0]).any())
        raise ValueError(
            f"The mask at index {index} has the value {odd[0]:g}, {_explanation(classes)}"
        )


def _values(masks: Sequence[np.ndarray] | np.ndarray) -> set[int]:
    return {value for mask in masks for value in label_maps.count_values(mask)}


def as_indices(masks: np.ndarray, classes: int, size: Sequence[int]) -> np.ndarray:
    """Returns an array of masks as `(images, height, width)` class indices, or refuses it."""
    masks = masks[..., 0] if masks.shape[3:] == (1,) else masks
    if masks.shape[1:] != tuple(size) or masks.dtype.kind not in "biuf":
        raise ValueError(f"{_SHAPE} For images of {tuple(size)}, received {masks.shape}.")
    check_values(masks, values := _values(masks), classes)
    return table_by_value(values, classes).astype("uint8")[masks.astype("uint8")]


def checked_batch(classes: int, masks: np.ndarray) -> np.ndarray:
    """Returns a batch of masks as it is, unless a value is no class of the model."""
    check_shape(masks)
    check_values(masks, _values(masks), classes)
    return masks


def check_ready(batches: Sequence[np.ndarray], classes: int) -> None:
    """Refuses batches of masks that `fit` would misread, since it takes them as they are."""
    for masks in batches:
        checked_batch(classes, masks)
    if classes == 2 and _values(batches) - {0} == {IGNORED}:
        raise ValueError(
            f"These masks are black and white, but in a batch {IGNORED} means no class. Divide "
            f"them by {IGNORED}, or pass the unbatched examples through `data.prepare`."
        )
