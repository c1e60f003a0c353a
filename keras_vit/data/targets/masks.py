"""Labels that are masks, for segmentation."""

import collections
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_vit.backend import Function, Tensor, graph_function, tf, untuned
from keras_vit.config import ModelConfig
from keras_vit.data import batched, decoding
from keras_vit.data.augmentation.augmenter import Augmenter
from keras_vit.data.augmentation.steps import Flip
from keras_vit.data.sources.base import Record
from keras_vit.data.targets import mask_values
from keras_vit.data.targets.base import Targets, class_count, has_foreign_head
from keras_vit.data.targets.mask_stores import MaskFiles, StreamMasks
from keras_vit.data.targets.stores import LabelStore
from keras_vit.images import as_array, label_maps

_PROBE = 64  # The masks of a stream that are read to describe it.


class Survey(NamedTuple):
    """The usual height and width of some masks, and the pixels that have each value."""

    size: tuple[int, int]
    pixels: collections.Counter[int]


class Masks(Targets):
    """Each pixel has one class, or `IGNORED`. A label is `(height, width)` class indices."""

    task = "segmentation"
    is_spatial = True

    @classmethod
    def from_raw(cls, store: LabelStore) -> Targets:
        """Labels of their images' own size are masks for any model, and never come here."""
        raise mask_values.shape_error(store.shape)

    def __str__(self) -> str:
        return f"masks of {class_count(self.names)}, shown as shares of the pixels"

    def statistics(self) -> list[str]:
        if not isinstance(self.store, MaskFiles):
            return []
        pixels = self.survey().pixels
        return [f"{pixels[index] / pixels.total():.1%}" for index in range(len(self.names))]

    def usual_size(self, others: Sequence[Targets] = ()) -> tuple[int, int]:
        return self.survey(*(masks for masks in others if isinstance(masks, Masks))).size

    def survey(self, *others: "Masks") -> Survey:
        """Describes these masks, with any others. Of a stream it reads only the first few."""
        sizes, pixels = [], collections.Counter[int]()
        for masks in (self, *others):
            for size, counts in masks._sizes_and_counts():
                sizes.append(size)
                pixels.update(counts)
        height, width = np.median(sizes, axis=0).round().astype(int).tolist()
        return Survey((height, width), pixels)

    def _sizes_and_counts(self) -> Iterator[tuple[tuple[int, ...], dict[int, int]]]:
        if isinstance(self.store, MaskFiles):
            return ((file.size, file.pixels) for file in self.store.files)
        masks = self.store.values
        if isinstance(self.store, StreamMasks):
            first = self.store.stream.take(_PROBE).map(graph_function(self.store.read))
            masks = untuned(first).as_numpy_iterator()
        return ((mask.shape[:2], label_maps.count_values(mask)) for mask in masks)

    def read(self, record: Record, image: Tensor) -> Tensor:
        mask = super().read(record, image)
        sizes = tf.shape(image)[:2], tf.shape(mask)[:2]
        message = [
            "An image of",
            sizes[0],
            "has a mask of",
            sizes[1],
            ". They must be of one size.",
        ]
        is_alike = tf.reduce_all(sizes[0] == sizes[1])
        with tf.control_dependencies([tf.raw_ops.Assert(condition=is_alike, data=message)]):
            return tf.identity(mask)

    def table(self, config: ModelConfig) -> np.ndarray:
        """Returns the model's class for each of the values from 0 to 255 in these masks."""
        if self.names:
            return mask_values.table_by_name(self.names, config)
        masks = self.store.values
        if masks is None and not self.store.is_streamed:  # They will come in batches.
            return mask_values.table_by_value([1], config.num_classes)
        values = self.survey().pixels
        if masks is not None:
            mask_values.check_shape(masks)
            mask_values.check_values(masks, values, config.num_classes)
        return mask_values.table_by_value(values, config.num_classes)

    def encoder(self, config: ModelConfig, one_hot: bool = False) -> Function:
        if has_foreign_head(config) and config.task != self.task:
            return super().encoder(config)
        self.check_task(config.task)
        return functools.partial(mask_values.looked_up, self.table(config), config.num_classes)

    @classmethod
    def check_fit_data(cls, model: keras.Model, x: Any, y: Any) -> tuple[Any, Any]:
        if y is not None:
            return x, mask_values.as_indices(as_array(y), model.num_classes, np.shape(x)[1:3])
        if hasattr(x, "prepared_from"):  # Perhaps for another model.
            x.prepared_from.targets.encoder(model.config)
            return x, y
        x, masks = batched.first_labels(x, y, 32)
        mask_values.check_ready(masks, model.num_classes)
        check = functools.partial(mask_values.checked_batch, model.num_classes)
        return batched.watched(x, read_labels=check), y

    @classmethod
    def safe_steps(cls, steps: tuple[Any, ...], names: Sequence[str]) -> tuple[Any, ...]:
        """A classifier's other steps would change the scale that tiles are cut at, or blend."""
        return super().safe_steps(tuple(step for step in steps if isinstance(step, Flip)), names)

    def check_augmenter(self, augmenter: Augmenter, config: ModelConfig) -> None:
        augmenter.check_moves_masks(can_ignore=config.task == self.task)

    def moved(
        self,
        label: Tensor,
        image: Tensor,
        window: decoding.Window,
        config: ModelConfig,
        augmenter: Augmenter,
        seed: Tensor,
    ) -> Tensor:
        """Resizing takes the nearest pixel, so that no two class indices are blended."""
        planes = tf.cast(label if label.shape.rank == 3 else label[..., None], tf.float32)
        if (box := window.box) is not None:
            planes = decoding.crop(planes, decoding.Window(lambda _: box(tf.shape(image))))
        shape = (*config.image_size, planes.shape[-1])
        planes = tf.ensure_shape(tf.image.resize(planes, config.image_size, "nearest"), shape)
        planes = tf.cast(tf.ensure_shape(augmenter.on_mask(planes, seed), shape), label.dtype)
        return planes if label.shape.rank == 3 else planes[..., 0]
