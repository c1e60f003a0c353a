"""A data set and its splits: what is known of them before any image is decoded."""

import abc
import copy
import dataclasses
import hashlib
import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from keras_vit.backend import Tensor, TFDataset, tf
from keras_vit.data import decoding, names
from keras_vit.images import as_pixels


class Form(NamedTuple):
    """How a file decodes. `is_plain` marks a JPEG that TensorFlow reads just as Pillow does."""

    is_plain: bool = False
    bands: int = 3
    has_alpha: bool = False
    is_float: bool = False
    looks_scaled: bool = False


class Split(abc.ABC):
    """Images with their labels, which `data.prepare` turns into batches.

    Attributes:
        class_names: The name of each label. Empty where the images have no labels.
        labels: Each image's label as an array, or `None` without labels. With several labels
            for each image it is `(images, classes)`, of zeros and ones.

    Example:
        >>> train = keras_vit.data.load("sample").train
        >>> len(train), len(train.subset(train.labels == 0))
        (1000, 100)
    """

    class_names: list[str]
    labels: np.ndarray | None

    @abc.abstractmethod
    def __len__(self) -> int: ...

    def __repr__(self) -> str:
        return f"<Split of {len(self):,} images in {len(self.class_names):,} classes>"

    @property
    @abc.abstractmethod
    def multi_label(self) -> bool:
        """Whether an image may have any number of the classes."""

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
        if self.labels is None:
            raise ValueError("Class weights need labels, and these images have none.")
        if self.labels.ndim == 1:
            counts = np.bincount(self.labels.astype(int), minlength=len(self.class_names))
        else:
            counts = self.labels.sum(axis=0, dtype="float64")
        even = len(self) / max(int(np.count_nonzero(counts)), 1)
        wanted = len(self) - counts if self.multi_label else np.full(len(counts), even)
        pairs = zip(wanted.tolist(), counts.tolist(), strict=True)
        return {label: a / b if a and b else 1.0 for label, (a, b) in enumerate(pairs)}

    @abc.abstractmethod
    def subset(self, which: Sequence[int] | np.ndarray) -> "Split":
        """Returns the images at these indices, or where this mask is true, in stored order."""


class Readable(Split):
    """What the pipeline asks of a split. Every split is one, but this side is not public."""

    has_several_labels = False

    @property
    def multi_label(self) -> bool:
        return self.has_several_labels

    def subset(self, which: Sequence[int] | np.ndarray) -> "Readable":
        which = np.asarray(which)
        subset = self._at(np.unique(np.arange(len(self))[which if which.size else []]))
        subset.has_several_labels = self.multi_label  # Even if each of these has just one label.
        return subset

    @abc.abstractmethod
    def _at(self, indices: np.ndarray) -> "Readable": ...

    @abc.abstractmethod
    def one_pass(self, seed: Tensor | None) -> TFDataset:
        """Returns one pass over undecoded records, shuffled if there is a seed."""

    @abc.abstractmethod
    def read(self, record: Tensor, window: decoding.Window) -> tuple[Tensor, Tensor | None]:
        """Returns a record's pixels, `(height, width, channels)`, and its label."""

    def weight(self, record: Tensor) -> Tensor | None:
        """Returns a record's sample weight, if the split has them."""
        return None

    def for_channels(self, channels: int) -> "Readable":
        """Returns the split as a model with this many channels reads it."""
        return self

    def identity(self) -> bytes:
        """Returns bytes that change when the images do, beyond their number and labels."""
        return b""


class _Indexed(Readable):
    """A split with random access, which is shuffled by permuting its indices."""

    def one_pass(self, seed: Tensor | None) -> TFDataset:
        if seed is None:
            return tf.data.Dataset.range(len(self))
        draws = tf.random.stateless_uniform([len(self)], seed, dtype=tf.float64)
        return tf.data.Dataset.from_tensor_slices(tf.argsort(draws, stable=True))

    def _label(self, index: Tensor) -> Tensor | None:
        return None if self.labels is None else tf.gather(self.labels, index)

    def _labels_at(self, indices: np.ndarray) -> np.ndarray | None:
        return None if self.labels is None else self.labels[indices]


def is_multi_hot(labels: np.ndarray | None) -> bool:
    """Tells several labels for each image from one-hot labels, and from soft ones."""
    if labels is None or labels.ndim != 2 or labels.shape[1] < 2:
        return False
    return bool(np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) != 1).any())


class FileSplit(_Indexed):
    """Image files, each with the form that the scan found it to have."""

    def __init__(
        self,
        paths: Sequence[str],
        forms: Sequence[Form],
        labels: np.ndarray | None,
        class_names: list[str],
    ) -> None:
        self.paths, self.forms = list(paths), list(forms)
        self.labels, self.class_names = labels, class_names
        self.has_several_labels = labels is not None and labels.ndim == 2
        bands = {form.bands for form in set(forms)} - {1}
        self.channels = bands.pop() if len(bands) == 1 else 3 if bands else 1

    def __len__(self) -> int:
        return len(self.paths)

    def _at(self, indices: np.ndarray) -> Readable:
        paths, forms = [self.paths[i] for i in indices], [self.forms[i] for i in indices]
        return FileSplit(paths, forms, self._labels_at(indices), self.class_names)

    def for_channels(self, channels: int) -> Readable:
        for form, path in dict(zip(self.forms, self.paths, strict=True)).items():
            if form.bands != channels:  # One that does not fit fails now, and by its name.
                as_pixels(path, channels, check=False)
        split = copy.copy(self)
        split.channels = 3 if any(form.is_plain for form in self.forms) else channels
        return split

    def read(self, record: Tensor, window: decoding.Window) -> tuple[Tensor, Tensor | None]:
        with tf.init_scope():  # Captured as tensors, they stay out of the graph.
            paths = tf.constant([os.fsencode(path) for path in self.paths], tf.string)
            is_plain = tf.constant(np.array([form.is_plain for form in self.forms]))
        path, forms = tf.gather(paths, record), set(self.forms)
        is_float = any(form.is_float for form in forms)

        def fast() -> Tensor:
            image = decoding.decode_jpeg(tf.io.read_file(path), window)
            return tf.cast(image, tf.float32) if is_float else image

        def general() -> Tensor:
            return decoding.decode_in_python(path, window, True, self.channels, is_float)

        if len(ways := {form.is_plain for form in forms}) == 1:
            return fast() if ways.pop() else general(), self._label(record)
        return tf.cond(tf.gather(is_plain, record), fast, general), self._label(record)

    def identity(self) -> bytes:
        return os.fsencode(names.normal("/".join(map(os.path.basename, self.paths))))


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

    def _at(self, indices: np.ndarray) -> Readable:
        weights = None if self.weights is None else self.weights[indices]
        return ArraySplit(self.images[indices], self._labels_at(indices), self.class_names, weights)

    def weight(self, record: Tensor) -> Tensor | None:
        return None if self.weights is None else tf.gather(self.weights.astype("float32"), record)

    def read(self, record: Tensor, window: decoding.Window) -> tuple[Tensor, Tensor | None]:
        with tf.init_scope(), tf.device("CPU"):
            images = tf.constant(self.images)
        return decoding.crop(tf.gather(images, record), window), self._label(record)

    def identity(self) -> bytes:
        return self.images[:: len(self) // 16 + 1].tobytes()


def fingerprint(split: Split | None) -> str | None:
    """Describes a split's content wherever it is stored, so that a run can recognise it."""
    if split is None:
        return None
    assert isinstance(split, Readable)
    digest = hashlib.sha256(split.identity())
    if split.labels is not None:
        digest.update(split.labels.astype("<i8").tobytes())
    return f"{len(split)} images, digest {digest.hexdigest()[:12]}"


def hold_out(split: Split, fraction: float, seed: int) -> tuple[Split, Split | None]:
    """Returns the rest and a seeded share of each class. No class loses its last image."""
    if not fraction:
        return split, None
    labels = _strata(split)
    # RandomState's stream is frozen, so the same images are drawn under every NumPy.
    order = np.random.RandomState(seed).permutation(len(split))
    order = order[np.argsort(labels[order], kind="stable")]
    held = np.zeros(len(split), bool)
    for members in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        held[members[: min(max(round(fraction * len(members)), 1), len(members) - 1)]] = True
    if split.multi_label and split.labels is not None:
        for label in np.flatnonzero(split.labels.any(axis=0) & ~split.labels[~held].any(axis=0)):
            held[split.labels[:, label].argmax()] = False
    return (split.subset(~held), split.subset(held)) if held.any() else (split, None)


def _strata(split: Split) -> np.ndarray:
    """Returns the class that each image is drawn from: of several labels, the rarest."""
    labels = split.labels
    if labels is None or labels.ndim == 1:
        return np.zeros(len(split), int) if labels is None else labels
    if not split.multi_label:
        return labels.argmax(axis=1)
    present = labels.astype(bool)
    rarest_first = np.argsort(present.sum(axis=0), kind="stable")
    return np.where(present.any(axis=1), present[:, rarest_first].argmax(axis=1), -1)


@dataclasses.dataclass(frozen=True)
class Dataset:
    """What `data.load` returns. A split that the source lacks is `None`.

    Attributes:
        name: The source's name.
        class_names: The name of each label, the same in every split.
        train: The images to train on.
        validation: The source's own, or else images held out of `train`.
        test: The images to report results on.
        full_train: Where `validation` was held out, `train` before that happened.
        skipped: Why each file that `skip_corrupt` left out cannot be read, by its path.

    Example:
        >>> keras_vit.data.load("sample").class_names[:3]
        ['T-shirt/top', 'Trouser', 'Pullover']
    """

    name: str
    class_names: list[str]
    train: Split | None
    validation: Split | None = None
    test: Split | None = None
    full_train: Split | None = dataclasses.field(default=None, repr=False)
    skipped: dict[str, str] = dataclasses.field(default_factory=dict, repr=False)

    @property
    def num_classes(self) -> int:
        """The number of classes."""
        return len(self.class_names)

    @property
    def multi_label(self) -> bool:
        """Whether an image may have any number of the classes."""
        splits = (self.train, self.validation, self.test)
        return any(split is not None and split.multi_label for split in splits)
