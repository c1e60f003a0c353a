"""Splits: what is known of them before any image is decoded."""

import abc
import copy
import functools
import hashlib
import itertools
import os
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse

from keras_vit.backend import Tensor, TFDataset, graph_function, tf
from keras_vit.config import ModelConfig
from keras_vit.data import decoding, names
from keras_vit.images import Range, Rescale, as_pixels, fixed_rescale, ranges


class FileForm(NamedTuple):
    """How a file decodes. `is_plain` marks a JPEG that TensorFlow reads just as Pillow does."""

    is_plain: bool = False
    bands: int = 3
    has_alpha: bool = False
    is_float: bool = False
    is_deep: bool = False
    has_spare_bytes: bool = False


class FileInfo(NamedTuple):
    """What a scan found of a file. The stamp is its size and its times.

    Only a deep image and one of floats have `extremes`: their lowest and highest values.
    """

    form: FileForm
    stamp: str
    digest: int
    extremes: Range | None = None


class Split(abc.ABC):
    """Images with their labels, which `data.prepare` turns into batches.

    Attributes:
        class_names: The name of each label. Empty where the images have no labels.
        labels: Each image's label as an array, or `None` without labels. With several labels
            for each image it is `(images, classes)`, of zeros and ones, and for regression it is
            `(images, targets)`. Masks stay in their files, so for those it is `None`.
        paths: Each image's file, in the same order, or `None` where the images are not files.

    Example:
        >>> train = keras_vit.data.load("sample").train
        >>> len(train), len(train.subset(train.labels == 0))
        (1000, 100)
    """

    class_names: list[str]
    labels: np.ndarray | None
    paths: list[str] | None = None

    @abc.abstractmethod
    def __len__(self) -> int: ...

    def __repr__(self) -> str:
        if stated_task(self):
            return f"<Split of {len(self):,} images for {self.task}>"
        return f"<Split of {len(self):,} images in {len(self.class_names):,} classes>"

    @property
    @abc.abstractmethod
    def multi_label(self) -> bool:
        """Whether an image may have any number of the classes."""

    @property
    def task(self) -> str | None:
        """What the labels are for, as a model's `task=` spells it, or `None` without labels."""
        if (stated := stated_task(self)) or not self.class_names:
            return stated
        return "multi_label" if self.multi_label else "classification"

    def class_weights(self) -> dict[int, float]:
        """Returns a weight for each label that balances the classes, for `fit(class_weight=)`.

        With several labels for each image, it is the class's ratio of negatives to positives.
        A class that cannot be balanced, for want of images, gets 1.

        Example:
            >>> train = keras_vit.data.load("sample").train
            >>> tops, trousers = (np.flatnonzero(train.labels == label) for label in (0, 1))
            >>> weights = train.subset([*tops[:25], *trousers]).class_weights()
            >>> weights[0], weights[1]
            (2.5, 0.625)
        """
        if stated_task(self):
            raise ValueError(f"Class weights count images in classes, but this is {self.task}.")
        if (labels := compact_labels(self)) is None:
            raise ValueError("Class weights need labels, and these images have none.")
        if labels.ndim == 1:
            counts = np.bincount(labels.astype(int), minlength=len(self.class_names))
        else:
            counts = labels.sum(axis=0, dtype="float64")
        even = len(self) / max(int(np.count_nonzero(counts)), 1)
        wanted = len(self) - counts if self.multi_label else np.full(len(counts), even)
        pairs = zip(wanted.tolist(), counts.tolist(), strict=True)
        return {label: a / b if a and b else 1.0 for label, (a, b) in enumerate(pairs)}

    @abc.abstractmethod
    def subset(self, which: Sequence[int] | np.ndarray) -> "Split":
        """Returns the images at these indices, or where this mask is true, in stored order.

        No index may be given twice. A split from a DataFrame has the frame's order.
        """


class ReadableSplit(Split):
    """What the pipeline asks of a split. Every split is one, but this side is not public."""

    has_several_labels = False
    stated_task: str | None = None  # Set where the labels are numbers or masks.
    groups: np.ndarray | None = None  # A number for each image's patient, video or such.
    shared_range: Range | None = None  # The `pixel_range` of the whole data set that it is from.
    rescale: Rescale | None = None  # Set by `for_model`, where the stored numbers need it.

    @property
    def multi_label(self) -> bool:
        return self.has_several_labels

    def subset(self, which: Sequence[int] | np.ndarray) -> "ReadableSplit":
        which = np.asarray(which)
        try:
            asked = np.arange(len(self))[which if which.size else []]
        except IndexError as error:
            raise IndexError(
                f"These are not indices or a mask of a split of {len(self):,} images: {error}. "
                "For a DataFrame's rows, load it with `validation_fraction=0`, or use `folds`."
            ) from None
        if repeats := asked.size - len(indices := np.unique(asked)):
            raise ValueError(
                f"{repeats:,} of the indices are repeats, but a subset has each image once. Pass "
                "`np.unique(indices)`. To give rare classes more weight, use `class_weights()` or "
                "`balance_classes=True`."
            )
        subset = self.at(indices)
        subset.has_several_labels = self.multi_label  # Even if each of these has just one label.
        subset.shared_range = self.shared_range
        return subset

    def for_task(self, task: str | None) -> Self:
        """Marks the labels as being for regression or segmentation, and returns the split."""
        if task:
            self.stated_task, self.has_several_labels = task, False
        return self

    @abc.abstractmethod
    def at(self, indices: np.ndarray) -> "ReadableSplit":
        """Returns the images at these indices. A stream needs them sorted, and each once."""

    @abc.abstractmethod
    def relabelled(self, rows: np.ndarray) -> "ReadableSplit":
        """Returns the same images, each with its row of numbers for a label and with no weight."""

    @abc.abstractmethod
    def digests(self) -> list[int]:
        """Returns a number for each image, which its exact copies share within this process."""

    @abc.abstractmethod
    def one_pass(self, seed: Tensor | None) -> TFDataset:
        """Returns one pass over undecoded records, shuffled if there is a seed."""

    @abc.abstractmethod
    def read(self, record: Tensor, window: decoding.Window) -> tuple[Tensor, Tensor | None]:
        """Returns a record's pixels, `(height, width, channels)`, and its label."""

    def weight(self, record: Tensor) -> Tensor | None:
        """Returns a record's sample weight, if the split has them."""
        return None

    def extremes(self, of_floats: bool) -> Range | None:
        """Returns the lowest and highest values of its deep images or its floats, if it has any."""
        return None

    @property
    def pixel_range(self) -> Range | None:
        """The values of black and white in its deep images, if it has any."""
        return self.shared_range or ranges.range_for(filter(None, [self.extremes(False)]))

    def for_model(self, config: ModelConfig) -> "ReadableSplit":
        """Returns the split as this model reads it, or refuses values that it would misread."""
        deep, floats = self.extremes(of_floats=False), self.extremes(of_floats=True)
        if floats:
            ranges.check_floats(floats, config.float_range)
        if deep and config.pixel_range:
            ranges.check_depth(deep, config.pixel_range)
        split = copy.copy(self)
        if deep or (floats and config.float_range not in (None, (0, 255))):
            pixel_range = (config.pixel_range or self.pixel_range) if deep else None
            split.rescale = fixed_rescale(pixel_range, config.float_range)
        return split

    def identity(self) -> bytes:
        """Returns what `fingerprint` reads beside the labels. Released runs have recorded it."""
        return b""

    @abc.abstractmethod
    def content(self) -> Any:
        """Returns bytes that change when the pictures do."""


def with_range_of(images: Any, config: ModelConfig) -> ModelConfig:
    """Returns a model's config with a split's `pixel_range`, if it has none of its own."""
    if config.pixel_range or not isinstance(images, ReadableSplit) or not images.pixel_range:
        return config
    return config.replace(pixel_range=images.pixel_range)


def stated_task(data: Any) -> str | None:
    """Returns the task of a split or a data set whose labels are no classes, and else `None`."""
    if isinstance(data, ReadableSplit):
        return data.stated_task
    splits = (data.train, data.validation, data.test)
    return next((split.stated_task for split in splits if split is not None), None)


class _Indexed(ReadableSplit):
    """A split with random access, which is shuffled by permuting its indices."""

    stored_labels: Any
    weights: np.ndarray | None = None

    @property
    def labels(self) -> np.ndarray | None:
        """The labels as an array. With thousands of classes that is large, so it is made late."""
        if sparse.issparse(self.stored_labels):
            self.stored_labels = self.stored_labels.toarray()
        return self.stored_labels

    @labels.setter
    def labels(self, labels: np.ndarray | None) -> None:
        self.stored_labels = labels

    def one_pass(self, seed: Tensor | None) -> TFDataset:
        if seed is None:
            return tf.data.Dataset.range(len(self))
        draws = tf.random.stateless_uniform([len(self)], seed, dtype=tf.float64)
        return tf.data.Dataset.from_tensor_slices(tf.argsort(draws, stable=True))

    def _label(self, index: Tensor) -> Tensor | None:
        labels = self.stored_labels
        if not sparse.issparse(labels):
            return None if labels is None else tf.gather(_captured(labels), index)
        starts, classes = _captured(labels.indptr), _captured(labels.indices)
        present = classes[starts[index] : starts[index + 1]]
        return tf.scatter_nd(present[:, None], tf.ones_like(present, tf.float32), labels.shape[1:])

    def weight(self, record: Tensor) -> Tensor | None:
        if self.weights is None:
            return None
        return tf.gather(_captured(self.weights.astype("float32")), record)


def _captured(values: Any) -> Tensor:
    """Returns a tensor that stays out of the graph, which tf.data copies many times over."""
    with tf.init_scope(), tf.device("CPU"):
        return tf.constant(values)


def _rows(values: Any, indices: np.ndarray) -> Any:
    return None if values is None else values[indices]


def is_multi_hot(labels: np.ndarray | None) -> bool:
    """Tells several labels for each image from one-hot labels, and from soft ones."""
    if labels is None or labels.ndim != 2 or labels.shape[1] < 2:
        return False
    return bool(np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) != 1).any())


class FileSplit(_Indexed):
    """Image files, each with what the scan found of it. Several labels may be a sparse matrix."""

    paths: list[str]

    def __init__(
        self,
        paths: Sequence[str],
        found: Sequence[FileInfo],
        labels: Any,
        class_names: list[str],
        groups: np.ndarray | None = None,
    ) -> None:
        self.paths, self.found, self.forms = list(paths), list(found), [x.form for x in found]
        self.stored_labels, self.class_names, self.groups = labels, class_names, groups
        self.has_several_labels = labels is not None and labels.ndim == 2
        bands = {form.bands for form in set(self.forms)} - {1}
        self.channels = bands.pop() if len(bands) == 1 else 3 if bands else 1

    def __len__(self) -> int:
        return len(self.paths)

    @classmethod
    def joined(cls, splits: Sequence["FileSplit"]) -> "FileSplit":
        """Returns the splits of one data set, one after another."""
        parts = [split.stored_labels for split in splits]
        labels = None
        if splits[0].multi_label:
            labels = sparse.vstack([sparse.csr_array(part) for part in parts], "csr")
        elif parts[0] is not None:
            labels = np.concatenate(parts)
        paths = [path for split in splits for path in split.paths]
        found = [found for split in splits for found in split.found]
        return cls(paths, found, labels, splits[0].class_names).for_task(splits[0].stated_task)

    def at(self, indices: np.ndarray) -> "FileSplit":
        paths, found = [self.paths[i] for i in indices], [self.found[i] for i in indices]
        labels, groups = (_rows(x, indices) for x in (self.stored_labels, self.groups))
        split = FileSplit(paths, found, labels, self.class_names, groups)
        split.weights = _rows(self.weights, indices)
        return split.for_task(self.stated_task)

    def relabelled(self, rows: np.ndarray) -> ReadableSplit:
        split = FileSplit(self.paths, self.found, rows, [])
        split.has_several_labels = False
        return split

    def digests(self) -> list[int]:
        return [found.digest for found in self.found]

    def extremes(self, of_floats: bool) -> Range | None:
        chosen = (x.extremes for x in self.found if x.form.is_deep != of_floats)
        return ranges.overall(filter(None, chosen))

    def for_model(self, config: ModelConfig) -> ReadableSplit:
        for form, path in dict(zip(self.forms, self.paths, strict=True)).items():
            if form.bands != config.channels:  # One that does not fit fails now, and by its name.
                as_pixels(path, config.channels, check=False)
        split = super().for_model(config)
        assert isinstance(split, FileSplit)
        split.channels = 3 if any(form.is_plain for form in self.forms) else config.channels
        return split

    def read(self, record: Tensor, window: decoding.Window) -> tuple[Tensor, Tensor | None]:
        paths = _captured([os.fsencode(path) for path in self.paths])
        sizes = _captured(np.array([int(x.stamp.partition(" ")[0]) for x in self.found]))
        is_plain = _captured(np.array([form.is_plain for form in self.forms]))
        path, forms = tf.gather(paths, record), set(self.forms)
        is_float = any(form.is_float for form in forms)

        def fast() -> Tensor:
            image = decoding.decode_jpeg(decoding.read_jpeg(path, tf.gather(sizes, record)), window)
            return tf.cast(image, tf.float32) if is_float else image

        def general() -> Tensor:
            return decoding.decode_in_python(
                path, window, self.rescale, True, self.channels, is_float
            )

        if len(ways := {form.is_plain for form in forms}) == 1:
            return fast() if ways.pop() else general(), self._label(record)
        return tf.cond(tf.gather(is_plain, record), fast, general), self._label(record)

    def identity(self) -> bytes:
        return os.fsencode(names.normal("/".join(map(os.path.basename, self.paths))))

    def content(self) -> Any:
        return np.array([found.digest for found in self.found], "<u8").tobytes()


class ArraySplit(_Indexed):
    """Images of one size in memory, `(images, height, width, channels)`."""

    def __init__(
        self,
        images: np.ndarray,
        labels: np.ndarray | None,
        class_names: list[str],
        weights: np.ndarray | None = None,
    ) -> None:
        self.images, self.labels, self.class_names = images, labels, class_names
        self.weights = weights
        self.has_several_labels = is_multi_hot(labels)

    def __len__(self) -> int:
        return len(self.images)

    def at(self, indices: np.ndarray) -> ReadableSplit:
        labels, weights = (_rows(x, indices) for x in (self.labels, self.weights))
        return ArraySplit(self.images[indices], labels, self.class_names, weights).for_task(
            self.stated_task
        )

    def relabelled(self, rows: np.ndarray) -> ReadableSplit:
        split = ArraySplit(self.images, rows, [])
        split.has_several_labels = False
        return split

    def digests(self) -> list[int]:
        return [hash(image.tobytes()) for image in self.images]

    def read(self, record: Tensor, window: decoding.Window) -> tuple[Tensor, Tensor | None]:
        image = decoding.crop(tf.gather(_captured(self.images), record), window)
        return decoding.rescaled(image, self.rescale), self._label(record)

    def extremes(self, of_floats: bool) -> Range | None:
        return self._extremes if (self.images.dtype.kind == "f") == of_floats else None

    @functools.cached_property
    def _extremes(self) -> Range | None:
        if self.images.dtype.kind == "f":
            return ranges.extremes(self.images) if self.images.size else None
        is_deep = ranges.is_deep(self.images)
        return ranges.overall(map(ranges.extremes, self.images)) if is_deep else None

    def identity(self) -> bytes:
        return self.images[:: len(self) // 16 + 1].tobytes()

    def content(self) -> Any:
        return np.ascontiguousarray(self.images).data


def without_labels(split: Split) -> ReadableSplit:
    """Returns the images with a label that means nothing, since MixUp needs one to blend."""
    assert isinstance(split, ReadableSplit)
    return split.relabelled(np.zeros((len(split), 1), "float32"))


def first_images(split: ReadableSplit, count: int) -> list[Tensor]:
    """Decodes a split's first images at their own sizes."""
    read = graph_function(lambda record: split.read(record, decoding.Window())[0])
    return list(split.one_pass(None).take(count).map(read))


def compact_labels(split: Split) -> Any:
    """Returns a split's labels as they are stored, which for several labels may be sparse."""
    return split.stored_labels if isinstance(split, _Indexed) else split.labels


def each_label(labels: Any) -> Iterator[Hashable]:
    """Yields each image's class, or the tuple of its classes, from class labels in any form."""
    if labels.ndim == 1:
        return iter(labels.tolist())
    rows = sparse.csr_array(labels)
    return (tuple(rows.indices[a:b].tolist()) for a, b in itertools.pairwise(rows.indptr))


def fingerprint(split: Split | None) -> str | None:
    """Describes a split's names and labels wherever it is stored, so that a run can know it."""
    if split is None:
        return None
    assert isinstance(split, ReadableSplit)
    digest, labels = hashlib.sha256(split.identity()), compact_labels(split)
    form = "<f8" if split.stated_task == "regression" else "<i8"
    for start in range(0, 0 if labels is None else len(split), 1024):
        rows = labels[start : start + 1024]
        digest.update((rows.toarray() if sparse.issparse(rows) else rows).astype(form).tobytes())
    return f"{len(split)} images, digest {digest.hexdigest()[:12]}"


def pictures_digest(split: Split | None) -> str | None:
    """Likewise describes the pictures themselves."""
    if split is None:
        return None
    assert isinstance(split, ReadableSplit)
    return f"digest {hashlib.sha256(split.content()).hexdigest()[:12]}"
