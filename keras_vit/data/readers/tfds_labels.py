"""The features of a TFDS data set that hold numbers or masks."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_vit.backend import Tensor, TFDataset, tf
from keras_vit.data.readers.masks import legend, values
from keras_vit.data.readers.masks.legend import Legend
from keras_vit.data.targets import TARGETS, Masks, Numbers
from keras_vit.images import IGNORED, label_maps

# The values of masks that TFDS does not name. They are from each data set's own description.
_CLASSES = {"oxford_iiit_pet": {"pet": 1, "background": 2, "border": 3}}
_PROBE = 256  # The masks that are read to tell what their values mean.


def choose(
    tfds: Any, name: str, info: Any, image: str, task: str, columns: Sequence[str]
) -> list[str]:
    """Returns the features that the user named, or else the only one that suits the task."""
    others = {key: info.features[key] for key in info.features if key != image}
    if TARGETS[task] is Masks:
        fit = [key for key, feature in others.items() if isinstance(feature, tfds.features.Image)]
        likely = [key for key in fit if re.search("mask|segment|annot|label", key)]
    else:
        fit = [key for key, feature in others.items() if _is_numeric(tfds, feature)]
        likely = [key for key in fit if not isinstance(others[key], tfds.features.ClassLabel)]
        likely = [key for key in likely if key in (info.supervised_keys or ())] or likely
    chosen = list(columns) or likely
    takes_several = bool(columns) and issubclass(TARGETS[task], Numbers)
    if not chosen or not set(chosen) <= set(fit) or (chosen[1:] and not takes_several):
        raise ValueError(
            f"The features of {name} that suit {task} are {fit}. Name the labels' among them with "
            "`label_column=` (--label-column)."
            if fit
            else f"No feature of {name} suits {task}. It has {list(info.features)}."
        )
    return chosen


def _is_numeric(tfds: Any, feature: Any) -> bool:
    is_tensor = isinstance(feature, tfds.features.Tensor) and None not in feature.shape
    return is_tensor and np.dtype(feature.np_dtype).kind in "iuf"


def numbers(parts: Sequence[Tensor]) -> Tensor:
    """Returns an example's features as one row of targets."""
    return tf.concat([tf.reshape(tf.cast(part, tf.float64), [-1]) for part in parts], axis=0)


def target_names(features: Any, keys: Sequence[str]) -> list[str]:
    """Returns a name for each number in those features."""
    sizes = {key: math.prod(features[key].shape) for key in keys}
    return [key if n == 1 else f"{key}_{i}" for key, n in sizes.items() for i in range(n)]


def classes_of_masks(
    builder: Any, key: str, records: TFDataset, named: Legend | None
) -> tuple[list[str], dict[int, int]]:
    """Returns the names of the masks' classes, and the class of each stored value."""
    known = _CLASSES.get(builder.name) or getattr(builder.info.features[key], "names", None)
    named = named or (legend.given(known) if known else None)
    first = {
        f"mask {index} of {builder.name}": values.marks_of(label_maps.read(record["label"]))
        for index, record in enumerate(records.take(_PROBE).as_numpy_iterator())
    }
    class_names, tables = values.decide(first, named)
    table = {IGNORED: IGNORED} | (
        named.values if named else dict(enumerate(range(len(class_names))))
    )
    if any(found.kind == "colours" for found in first.values()):  # Later masks may have others.
        table = {value * label_maps.GREY: label for value, label in table.items()}
        table |= named.colours if named else {}
    for own in tables.values():
        table |= own
    return class_names, table
