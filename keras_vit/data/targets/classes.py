"""Labels that are classes: one for each image, or any number."""

import itertools
from collections.abc import Hashable
from typing import Any

import keras
import numpy as np
from scipy import sparse

from keras_vit.backend import Function, Tensor, tf
from keras_vit.config import CLASSIFIERS, ModelConfig
from keras_vit.data import batched
from keras_vit.data.targets import class_labels
from keras_vit.data.targets.base import Targets, class_count, has_foreign_head
from keras_vit.data.targets.stores import LabelStore
from keras_vit.images import as_array
from keras_vit.optimization import losses


class Classes(Targets):
    """Each image has one class. Labels are class indices, or one-hot or soft rows."""

    task = "classification"

    @classmethod
    def from_raw(cls, store: LabelStore) -> Targets:
        has_rows = len(store.shape or ()) == 1
        return Tags(store) if has_rows and is_multi_hot(store.sample()) else Classes(store)

    def __str__(self) -> str:
        return class_count(self.names)

    def statistics(self) -> list[str]:
        if (labels := self.store.loaded()) is None:
            return []
        return [f"{count:,}" for count in self._counts(labels).round().astype(int)]

    def as_tags(self) -> "Tags":
        """Returns the labels as multi-label ones, though each image has just one so far."""
        if self.store.is_streamed:
            return Tags(self.store, self.names)
        identity = sparse.csr_array(sparse.eye(len(self.names), dtype="float32"))
        return Tags(identity[self.store.values], self.names)

    def strata(self) -> np.ndarray:
        labels = self.store.values
        return labels if labels.ndim == 1 else labels.argmax(axis=1)

    def classes_present(self) -> sparse.csr_array:
        labels = self.store.values
        if labels.ndim == 2:
            return sparse.csr_array(labels).astype(bool).astype(int)
        return sparse.csr_array((np.ones(len(labels), int), (np.arange(len(labels)), labels)))

    def class_weights(self) -> dict[int, float]:
        labels = self.store.values
        counts = self._counts(labels)
        wanted = self._balanced_counts(counts, labels.shape[0])
        pairs = zip(wanted.tolist(), counts.tolist(), strict=True)
        return {label: a / b if a and b else 1.0 for label, (a, b) in enumerate(pairs)}

    def weights_by_output(self, config: ModelConfig) -> dict[int, float]:
        """Returns `class_weights` by the index of each class's output in a model."""
        outputs, weights = self.head_indices(config), self.class_weights()
        return {int(c if outputs is None else outputs[c]): w for c, w in weights.items()}

    def _counts(self, labels: Any) -> np.ndarray:
        if labels.ndim == 1:
            return np.bincount(labels.astype(int), minlength=len(self.names))
        return labels.sum(axis=0, dtype="float64")

    def _balanced_counts(self, counts: np.ndarray, images: int) -> np.ndarray:
        """Returns the total weight that each class's images should have."""
        return np.full(len(counts), images / max(int(np.count_nonzero(counts)), 1))

    def keys(self) -> list[Hashable]:
        labels = self.store.values
        if labels.ndim == 1:
            return labels.tolist()
        rows = sparse.csr_array(labels)
        return [tuple(rows.indices[a:b].tolist()) for a, b in itertools.pairwise(rows.indptr)]

    def check_task(self, task: str | None) -> None:
        if task not in CLASSIFIERS:
            raise ValueError(
                f'The model\'s task is "{task}", but the labels were read as classes. Load the '
                f'data with `task="{task}"` (--task).'
            )

    def head_indices(self, config: ModelConfig) -> np.ndarray | None:
        """Returns the model's output for each class, or `None` if that is the class's own index."""
        if not config.num_classes:
            return None
        if (outputs := class_labels.outputs_by_name(self.names, config)) is not None:
            return outputs
        if isinstance(self, Tags) and len(self.names) not in (0, config.num_classes):
            raise ValueError(
                f"The model has {config.num_classes} classes and the data has {len(self.names)}. "
                "Build it with `class_names=dataset.class_names`."
            )
        if self.store.is_streamed:  # Its labels are checked as they pass.
            class_labels.check_range(np.arange(len(self.names)), config.num_classes)
        elif (labels := self.store.values) is not None and labels.ndim == 1:
            class_labels.check_range(labels, config.num_classes)
        elif isinstance(labels, np.ndarray) and not has_foreign_head(config):
            class_labels.check_shares(labels)
        return None

    def encoder(self, config: ModelConfig, one_hot: bool = False) -> Function:
        self.check_task(config.task)
        is_ours, classes = not has_foreign_head(config), config.num_classes
        if is_ours and isinstance(self, Tags) and not config.multi_label:
            raise ValueError(class_labels.SEVERAL_LABELS)
        has_only_names = not self.store.is_streamed and self.store.values is None
        outputs = None if has_only_names and not config.class_names else self.head_indices(config)

        def encode_indices(labels: Tensor) -> Tensor:
            if one_hot and classes < 2:
                raise ValueError("MixUp and CutMix need a head of two classes or more.")
            if outputs is not None:
                labels = tf.gather(outputs, tf.cast(labels, tf.int64))
            if classes:
                in_range = classes if is_ours or classes > 2 else 1
                labels = class_labels.assert_in_range(labels, in_range)
            return tf.one_hot(tf.cast(labels, tf.int32), classes) if one_hot else labels

        def encode(labels: Tensor) -> Tensor:
            if labels.shape.rank == 1:
                return encode_indices(labels)
            if outputs is None:
                return labels
            # Each column moves to its output.
            columns = tf.transpose(tf.cast(labels, tf.float32))
            moved = tf.math.unsorted_segment_sum(columns, outputs, max(classes, 2))
            return tf.transpose(moved[-classes:])  # A single output is the second class's.

        return encode

    @classmethod
    def check_fit_data(cls, model: keras.Model, x: Any, y: Any) -> tuple[Any, Any]:
        """JAX and GPUs would otherwise train in silence on labels that the head does not have."""
        config = model.config
        if not config.num_classes:
            return x, y
        read = class_labels.batch_reader(batched.class_names(x), config, model.loss)
        if y is not None:
            read(as_array(y))
        elif not batched.has_labels_for(x, config):
            x = batched.watched(x, read_labels=read)
        else:  # The labels fit the head, but their form may not fit the loss.
            class_labels.check_numbered_order(x.prepared_from.class_names, config)
            x.prepared_from.targets.encoder(config)
            if x.element_spec[1].shape.rank == 1:
                losses.check_takes_indices(model.loss, config.num_classes)
        return x, y


class Tags(Classes):
    """Multi-label: rows of zeros and ones, which may be sparse. A stream may hold class indices."""

    task = "multi_label"

    def __str__(self) -> str:
        return f"{super().__str__()}, several for an image"

    def as_tags(self) -> "Tags":
        return self

    def strata(self) -> np.ndarray:
        """An image is drawn from the rarest of its classes."""
        if self.store.values.ndim == 1:
            return super().strata()
        present = self.classes_present()
        ranks = np.argsort(np.argsort(present.sum(axis=0), kind="stable"))
        strata, has_some = np.full(present.shape[0], -1), np.diff(present.indptr) > 0
        starts = present.indptr[:-1][has_some]
        strata[has_some] = np.minimum.reduceat(ranks[present.indices], starts)
        return strata

    def _balanced_counts(self, counts: np.ndarray, images: int) -> np.ndarray:
        return images - counts


def is_multi_hot(labels: np.ndarray | None) -> bool:
    """Tells several labels for each image from one-hot labels, and from soft ones."""
    if labels is None or labels.ndim != 2 or labels.shape[1] < 2:
        return False
    return bool(np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) != 1).any())
