"""Splits that can only be read from front to back: TFDS's, and a user's own tf.data set."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_vit.backend import Tensor, TFDataset, fold, graph_function, tf, untuned
from keras_vit.data import decoding
from keras_vit.data.splits import ReadableSplit, is_multi_hot
from keras_vit.images import Range, as_pixels, extremes_of, label_maps, pictures, ranges

SHUFFLE_BYTES = 2**30  # The most that a shuffle holds in memory.
_PROBE = 512  # Records that are read to tell whether a stream is sorted, and its pixel range.


class StreamSplit(ReadableSplit):
    """Records `{"image": ..., "label": ...}`, with images either encoded or decoded.

    `shuffled_files`, where the source has it, reads its files in an order set by a seed.
    `mask_table` gives the class of each value of a mask that is still encoded.
    """

    mask_table: dict[int, int] | None = None

    def __init__(
        self,
        records: TFDataset,
        count: int,
        class_names: list[str],
        shuffled_files: Callable[[Tensor], TFDataset] | None = None,
    ) -> None:
        self.records, self.count, self.class_names = records, count, class_names
        self.shuffled_files = shuffled_files

    def __len__(self) -> int:
        return self.count

    @functools.cached_property
    def labels(self) -> np.ndarray | None:  # type: ignore[override]
        """Each image's label, unless that is a mask. The first use reads through the split."""
        return None if self.stated_task == "segmentation" else _labels(self.records)

    @functools.cached_property
    def has_several_labels(self) -> bool:  # type: ignore[override]
        spec = self.records.element_spec.get("label")
        is_vector = spec is not None and spec.shape.rank == 1
        return is_vector and is_multi_hot(_labels(self.records.take(_PROBE)))

    @functools.cached_property
    def first_images(self) -> list[Any]:
        return [record["image"] for record in self.records.take(16).as_numpy_iterator()]

    @functools.cached_property
    def _is_sorted(self) -> bool:
        """Whether labels come in runs and never return, as they do from class folders."""
        labels = None if self.stated_task else _labels(self.records.take(_PROBE))
        if labels is None or labels.ndim != 1:
            return False
        runs = 1 + np.count_nonzero(np.diff(labels))
        return bool(runs == len(np.unique(labels)) and runs < len(labels))

    def at(self, indices: np.ndarray) -> ReadableSplit:
        mask = np.zeros(len(self), bool)
        mask[indices] = True
        subset = StreamSplit(_where(self.records, mask), len(indices), self.class_names)
        if self.__dict__.get("labels") is not None:
            subset.labels = self.__dict__["labels"][indices]
        subset.mask_table = self.mask_table
        return subset.for_task(self.stated_task)

    def relabelled(self, rows: np.ndarray) -> ReadableSplit:
        pairs = tf.data.Dataset.zip(self.records, tf.data.Dataset.from_tensor_slices(rows))
        paired = graph_function(lambda record, row: {"image": record["image"], "label": row})
        split = StreamSplit(pairs.map(paired), self.count, [])
        split.has_several_labels, split._is_sorted = False, self._is_sorted
        return split

    def digests(self) -> list[int]:
        records = untuned(self.records).as_numpy_iterator()
        return [hash(_as_bytes(record["image"])) for record in records]

    def repeats_itself(self) -> bool:
        """Whether a second reading begins as the first did."""
        again = (record["image"] for record in self.records.take(16).as_numpy_iterator())
        return self.content() == b"".join(map(_as_bytes, again))

    def content(self) -> Any:
        """Only the first few, since to read a stream through may take an hour."""
        return b"".join(map(_as_bytes, self.first_images))

    def one_pass(self, seed: Tensor | None) -> TFDataset:
        if seed is None:
            return self.records
        with tf.init_scope():
            sizes = [len(x) if isinstance(x, bytes) else x.nbytes for x in self.first_images]
            capacity = max(2, min(len(self), int(SHUFFLE_BYTES / (np.mean(sizes) + 256))))
            passes = math.ceil(len(self) / capacity)
            needs_passes = passes > 1 and self._is_sorted

        def shuffle(records: TFDataset, number: Any) -> TFDataset:
            return _shuffle(records, capacity, fold(seed, number))

        if not needs_passes:
            return shuffle(self.shuffled_files(seed) if self.shuffled_files else self.records, 0)
        # A buffer would see one class at a time. So the records are dealt at random into
        # groups that fit it, and the source is read once for each group.
        groups = tf.argsort(tf.random.stateless_uniform([len(self)], seed)) % passes
        return tf.data.Dataset.range(passes, output_type=tf.int32).flat_map(
            graph_function(lambda group: shuffle(_where(self.records, groups == group), group))
        )

    def read(self, record: Tensor, window: decoding.Window) -> tuple[Tensor, Tensor | None]:
        image = record["image"]
        if image.dtype == tf.string:
            label = record.get("label")
            label = self._mask_on(image, label) if self.stated_task == "segmentation" else label
            return decoding.decode_bytes(image, window, self.rescale), label
        if image.shape.rank is None:
            image = tf.reshape(image, [tf.shape(image)[0], tf.shape(image)[1], -1])
        image = image[..., None] if image.shape.rank == 2 else image
        return decoding.rescaled(decoding.crop(image, window), self.rescale), record.get("label")

    def extremes(self, of_floats: bool) -> Range | None:
        """Only of the first images, since to read a stream through may take an hour."""
        if not of_floats:
            return self._deep_extremes
        floats = (x for x in self.first_images if not isinstance(x, bytes) and x.dtype.kind == "f")
        return ranges.overall(map(ranges.extremes, floats))

    @functools.cached_property
    def _deep_extremes(self) -> Range | None:
        if not any(map(extremes_of, self.first_images)):
            return None
        records = untuned(self.records.take(_PROBE)).as_numpy_iterator()
        return ranges.overall(filter(None, (extremes_of(record["image"]) for record in records)))

    def _mask_on(self, photo: Tensor, mask: Tensor) -> Tensor:
        """Decoding turns a photo upright, so its mask must turn too."""

        def read(photo: bytes, stored: Any) -> np.ndarray:
            found = label_maps.read(stored) if is_encoded else label_maps.LabelMap(stored)
            plane = found._replace(values=np.atleast_3d(found.values)[..., 0])
            values = pictures.upright(found.values, label_maps.turn_for(plane, photo))
            return label_maps.classes_of(values, self.mask_table or {}) if is_encoded else values

        is_encoded = mask.dtype == tf.string
        dtype, shape = (tf.uint8, (None, None)) if is_encoded else (mask.dtype, mask.shape[2:])
        upright = tf.numpy_function(read, [photo, mask], dtype, stateful=False)
        return tf.ensure_shape(upright, shape if is_encoded else (None, None, *shape))

    def weight(self, record: Tensor) -> Tensor | None:
        return tf.cast(tf.reshape(record["weight"], []), tf.float32) if "weight" in record else None


def _as_bytes(image: Any) -> bytes:
    return image if isinstance(image, bytes) else image.tobytes()


def _shuffle(records: TFDataset, capacity: int, seed: Tensor) -> TFDataset:
    """`Dataset.shuffle` mixes in the global seed, and fails on a tensor when that seed is 0."""
    parts = tf.nest.flatten(records.element_spec)
    shuffled = tf.raw_ops.ShuffleDataset(
        input_dataset=tf.data.experimental.to_variant(records),
        buffer_size=capacity,
        seed=seed[0],
        seed2=seed[1],
        output_types=[part.dtype for part in parts],
        output_shapes=[part.shape for part in parts],
        reshuffle_each_iteration=False,
    )
    return tf.data.experimental.from_variant(shuffled, records.element_spec)


def _where(records: TFDataset, mask: Any) -> TFDataset:
    flagged = tf.data.Dataset.zip(records, tf.data.Dataset.from_tensor_slices(mask))
    kept = flagged.filter(graph_function(lambda _, keep: keep))
    return kept.map(graph_function(lambda record, _: record))


def _labels(records: TFDataset) -> np.ndarray | None:
    if "label" not in records.element_spec:
        return None
    batches = records.map(graph_function(lambda record: record["label"])).batch(4096)
    return np.concatenate(list(untuned(batches).as_numpy_iterator()) or [np.zeros(0, int)])


def from_tf_data(dataset: TFDataset) -> StreamSplit:
    """Wraps single examples: `(image, label)`, a dict with those keys, or images alone."""

    def as_record(*parts: Any) -> dict[str, Tensor]:
        if not isinstance(parts[0], dict):
            return dict(zip(("image", "label", "weight"), parts, strict=False))
        return {key: parts[0][key] for key in ("image", "label") if key in parts[0]}

    spec = dataset.element_spec
    parts = spec if isinstance(spec, tuple) else (spec,)
    image = as_record(*parts).get("image")
    if len(parts) > 3 or not isinstance(image, tf.TensorSpec):
        raise ValueError(
            "Each element must be `(image, label)`, a dict with those keys, or an image. With "
            f"`tfds.load`, pass `as_supervised=True`. Received {spec}."
        )
    if image.shape.rank not in ((None, 0) if image.dtype == tf.string else (None, 2, 3)):
        raise ValueError(
            f"Each element must hold one image, but its shape is {image.shape}. If the data set "
            "is batched, call `.unbatch()`: `prepare` does the batching."
        )
    count = int(dataset.cardinality())
    if count == tf.data.INFINITE_CARDINALITY:
        raise ValueError("The data set has no end. Remove `.repeat()`: `fit` repeats it itself.")
    if count == tf.data.UNKNOWN_CARDINALITY:
        count = int(dataset.reduce(0, graph_function(lambda total, _: total + 1)))
    records = dataset.map(graph_function(as_record))
    return StreamSplit(records, count, []).for_task("segmentation" if _has_masks(records) else None)


def _has_masks(records: TFDataset) -> bool:
    """Whether the first label has a value for each pixel of its image."""
    spec = records.element_spec.get("label")
    if not isinstance(spec, tf.TensorSpec) or spec.shape.rank not in (2, 3):
        return False
    for record in records.take(1).as_numpy_iterator():
        size = as_pixels(record["image"]).shape[:2]
        return sorted(size) == sorted(record["label"].shape[:2])
    return False
