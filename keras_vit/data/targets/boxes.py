"""Labels that are boxes, for detection."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import keras
import numpy as np
from scipy import sparse

from keras_vit.backend import Function, Tensor, tf
from keras_vit.config import ModelConfig
from keras_vit.data import batched, decoding
from keras_vit.data.augmentation.augmenter import Augmenter
from keras_vit.data.augmentation.steps import PadCrop
from keras_vit.data.sources.base import Record, captured, digest_of
from keras_vit.data.targets import class_labels
from keras_vit.data.targets.base import Targets, class_count
from keras_vit.data.targets.classes import Tags
from keras_vit.data.targets.masks import Masks
from keras_vit.data.targets.stores import LabelStore
from keras_vit.images import as_array, boxes

_SHIFT = 0.03  # Of a side: about a patch. More would cut objects off, as no photo of the set does.
_FORM = (
    "Boxes are an array of shape (images, boxes, 5). A row is x1, y1, x2 and y2 as fractions of "
    "the image's width and height, and then the class. Rows of -1 fill up an image with fewer."
)


class BoxLists(LabelStore):
    """Each image's boxes, in the rows of `images.boxes`, and its height and width if known."""

    def __init__(self, lists: Sequence[np.ndarray], sizes: np.ndarray | None = None) -> None:
        self.lists, self.sizes = list(lists), sizes

    @functools.cached_property
    def rows(self) -> np.ndarray:
        """The boxes of all the images."""
        return np.concatenate([np.empty((0, 6)), *self.lists])

    @functools.cached_property
    def owners(self) -> np.ndarray:
        """The image of each of the `rows`."""
        return np.repeat(np.arange(len(self.lists)), list(map(len, self.lists)))

    def at(self, indices: np.ndarray) -> Self:
        sizes = None if self.sizes is None else self.sizes[indices]
        return type(self)([self.lists[index] for index in indices], sizes)

    def read(self, record: Record) -> Tensor:
        """Every image is filled up to the boxes of the fullest, so that batches have one shape."""
        counts = np.array(list(map(len, self.lists)), int)
        most, index = int(counts.max(initial=1)), record["index"]
        starts = captured(np.cumsum([0, *counts]))
        own = captured(self.rows.astype("float32"))[starts[index] : starts[index + 1]]
        filled = tf.pad(own, [[0, most - tf.shape(own)[0]], [0, 0]], constant_values=-1)
        return tf.ensure_shape(filled, (most, 6))

    def followed_by(self, others: Sequence[Self]) -> Self:
        stores = (self, *others)
        sizes = [store.sizes for store in stores if store.sizes is not None]
        lists = [own for store in stores for own in store.lists]
        return type(self)(lists, np.concatenate(sizes) if len(sizes) == len(stores) else None)

    def signatures(self, weights: list[float]) -> Iterable[object]:
        digests = (digest_of(own.astype("<f4").tobytes()) for own in self.lists)
        return zip(digests, weights, strict=True)


class Boxes(Targets):
    """Each image has any number of objects, each with a box and a class."""

    task = "detection"
    is_spatial = True
    store: BoxLists

    @classmethod
    def from_raw(cls, store: LabelStore) -> Targets:
        if store.is_streamed:
            raise ValueError(
                "`prepare` takes boxes from `data.load`, or as an array. Batch a tf.data set of "
                f"your own, and pass it straight to `fit`. {_FORM}"
            )
        return cls(BoxLists([own[own[:, 4] >= 0] for own in as_rows(store.values)]))

    def __str__(self) -> str:
        return f"boxes of {class_count(self.names)}, shown as counts of boxes"

    def statistics(self) -> list[str]:
        counts = np.bincount(self.store.rows[:, 4].astype(int), minlength=len(self.names))
        return [f"{count:,}" for count in counts]

    def usual_size(self, others: Sequence[Targets] = ()) -> tuple[int, int] | None:
        if (sizes := self.followed_by(others).store.sizes) is None:
            return None
        height, width = np.median(sizes, axis=0).round().astype(int).tolist()
        return height, width

    def strata(self) -> np.ndarray:
        return Tags(self.classes_present(), self.names).strata()

    def classes_present(self) -> sparse.csr_array:
        labels = self.store.rows[:, 4].astype(int)
        shape = (len(self.store.lists), max(len(self.names), labels.max(initial=0) + 1))
        counts = sparse.csr_array((np.ones(len(labels)), (self.store.owners, labels)), shape)
        return counts.sign()

    def as_bytes(self) -> Iterator[bytes]:
        yield self.store.owners.astype("<i8").tobytes()
        yield self.store.rows.astype("<f4").tobytes()

    def encoder(self, config: ModelConfig, one_hot: bool = False) -> Function:
        self.check_task(config.task)
        if not self.names and isinstance(self.store, BoxLists):
            _check_classes(self.store.rows, config.num_classes)
        if (outputs := class_labels.outputs_by_name(self.names, config)) is None:
            return super().encoder(config)
        table = np.append(-1, outputs)  # Padding stays as it is.

        def encode(rows: Tensor) -> Tensor:
            classes = tf.gather(table, tf.cast(rows[..., 4:5], tf.int32) + 1)
            return tf.concat([rows[..., :4], tf.cast(classes, rows.dtype), rows[..., 5:]], -1)

        return encode

    @classmethod
    def check_fit_data(cls, model: keras.Model, x: Any, y: Any) -> tuple[Any, Any]:
        def check(labels: np.ndarray) -> np.ndarray:
            _check_classes(as_rows(labels), model.num_classes)
            return labels

        if y is not None:
            return x, check(as_array(y)).astype("float32")
        if hasattr(x, "prepared_from"):  # Perhaps for another model.
            x.prepared_from.targets.encoder(model.config)
            return x, y
        return batched.watched(x, read_labels=check), y

    @classmethod
    def safe_steps(cls, steps: tuple[Any, ...], names: Sequence[str]) -> tuple[Any, ...]:
        """Shifts are added, since they move each object against the grid of patches."""
        return (PadCrop(_SHIFT), *Masks.safe_steps(steps, names)) if steps else ()

    def check_augmenter(self, augmenter: Augmenter, config: ModelConfig) -> None:
        augmenter.check_moves_boxes()

    def moved(
        self,
        label: Tensor,
        image: Tensor,
        window: decoding.Window,
        config: ModelConfig,
        augmenter: Augmenter,
        seed: Tensor,
    ) -> Tensor:
        corners = label[:, :4]
        if window.box is not None:
            sides = tf.cast(tf.tile(tf.shape(image)[:2], [2]), tf.float32)
            top, left, height, width = tf.unstack(
                tf.cast(window.box(tf.shape(image)), tf.float32) / sides, 4
            )
            corners = (corners - [left, top, left, top]) / [width, height, width, height]
        inside = augmenter.on_boxes(tf.clip_by_value(corners, 0, 1), config.image_size, seed)
        is_cut = boxes.area(inside) < boxes.LEAST_VISIBLE * boxes.area(corners)
        rows = tf.concat([inside, label[:, 4:5], tf.where(is_cut, 1.0, label[:, 5])[:, None]], 1)
        return tf.where(((boxes.area(inside) > 0) & (label[:, 4] >= 0))[:, None], rows, -1.0)


def as_rows(labels: np.ndarray) -> np.ndarray:
    """Returns a user's array in the rows of `images.boxes`, or refuses another convention."""
    if labels.ndim != 3 or labels.shape[2] not in (5, 6) or labels.dtype.kind not in "iuf":
        raise ValueError(f"{_FORM} Received {labels.dtype} of shape {labels.shape}.")
    rows = np.pad(labels.astype("float64"), ((0, 0), (0, 0), (0, 6 - labels.shape[2])))
    real = rows[~(rows[..., 4] < 0)]
    is_inside = ((real[:, :4] >= -0.01) & (real[:, :4] <= 1.01)).all(axis=1)
    is_sound = is_inside & (real[:, 2:4] > real[:, :2]).all(axis=1) & (real[:, 4] % 1 == 0)
    if not is_sound.all():
        raise ValueError(f"{_FORM} Received the row {real[~is_sound][0, :5].round(4).tolist()}.")
    return rows


def _check_classes(rows: np.ndarray, classes: int) -> None:
    if (highest := rows[..., 4].max(initial=0)) >= classes:
        raise ValueError(f"A box is of class {highest:g}, but the model's are 0 to {classes - 1}.")
