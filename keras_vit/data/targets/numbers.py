"""Labels that are numbers, for regression."""

import functools
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_vit.backend import Function, Tensor, tf
from keras_vit.config import ModelConfig, some
from keras_vit.data import batched
from keras_vit.data.targets.base import Targets, has_foreign_head
from keras_vit.data.targets.class_labels import places_by_name
from keras_vit.images import as_array
from keras_vit.layers import TargetScale

_FEW = 8  # So few labels may lie close together by chance.


class Numbers(Targets):
    """Each image has one number or several: `(images, targets)`, in the labels' own units."""

    task = "regression"
    digest_dtype = "<f8"

    def __str__(self) -> str:
        return f"{self.task} of {some(self.names)}, shown as mean ± deviation"

    def statistics(self) -> list[str]:
        if (labels := self.store.loaded()) is None:
            return []
        return [f"{column.mean():.6g} ± {column.std():.3g}" for column in labels.T]

    def encoder(self, config: ModelConfig, one_hot: bool = False) -> Function:
        if has_foreign_head(config) and config.task != self.task:
            return super().encoder(config)
        self.check_task(config.task)
        columns = target_columns(self.names, config)
        if (labels := self.store.values) is not None and labels.dtype.kind in "iuf":
            labels = labels.reshape(len(labels), -1)
            _check_precision(labels if columns is None else labels[:, columns])

        def encode(labels: Tensor) -> Tensor:
            labels = tf.cast(labels[:, None] if labels.shape.rank == 1 else labels, tf.float32)
            labels = labels if columns is None else tf.gather(labels, columns, axis=1)
            _check_shape(labels.shape, config)
            return tf.debugging.check_numerics(labels, "A label is not a finite number")

        return encode

    @classmethod
    def check_fit_data(cls, model: keras.Model, x: Any, y: Any) -> tuple[Any, Any]:
        if y is not None:
            y = as_rows(as_array(y), model.config)
            _check_precision(y)
            return x, y
        if isinstance(spec := getattr(x, "element_spec", None), tuple) and spec[1].shape.rank:
            _check_shape(spec[1].shape, model.config)
        if hasattr(x, "prepared_from"):  # Perhaps for another model.
            target_columns(x.prepared_from.class_names, model.config)
            return x, y
        return batched.watched(x, read_labels=functools.partial(_checked_batch, model.config)), y

    @classmethod
    def safe_steps(cls, steps: tuple[Any, ...], names: Sequence[str]) -> tuple[Any, ...]:
        """A flip reverses an angle, a crop changes a count, and brightness may be the target."""
        return ()


def target_columns(names: list[str], config: ModelConfig) -> list[int] | None:
    """Returns the data's column for each of the model's targets, where both have names."""
    ours = list(config.class_names or ())
    if not ours or not names or ours == names:
        return None
    places = places_by_name(ours, names)
    if None in places:
        raise ValueError(
            f"The model predicts {some(ours)}, but the data's labels are {some(names)}. Choose "
            "the columns with `label_column=` (--label-column). If only the names differ, use "
            '`model.reconfigure(rename_classes={"old": "new"})`.'
        )
    return [place for place in places if place is not None]


def as_rows(labels: np.ndarray, config: ModelConfig) -> np.ndarray:
    """Returns labels as `(images, targets)`, or refuses those that the model cannot learn."""
    if labels.dtype.kind not in "biuf":
        raise ValueError(f"The labels must be numbers. Received values of type {labels.dtype}.")
    _check_shape(labels.shape, config)
    labels = labels.reshape(len(labels), -1)
    if (odd := np.argwhere(~np.isfinite(labels))).size:
        raise ValueError(
            f"The label at index {odd[0, 0]} is {labels[tuple(odd[0])]}. Fill it in, or remove "
            "that image."
        )
    return labels


def _checked_batch(config: ModelConfig, labels: np.ndarray) -> np.ndarray:
    as_rows(labels, config)
    return labels


def _check_shape(shape: Any, config: ModelConfig) -> None:
    each = tuple(shape)[1:] or (1,)
    if each not in ((config.num_classes,), (None,)):
        raise ValueError(
            f"The model predicts {config.num_classes} numbers for an image, but each label has the "
            f"shape {each}. Build it with a name for each target in `class_names=`."
        )


def _check_precision(labels: np.ndarray) -> None:
    if len(labels) > _FEW:
        TargetScale.check_precision(labels)
