"""A split: images with their targets, and what is known of them before any is decoded."""

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_vit.backend import Tensor, TFDataset, graph_function, tf
from keras_vit.config import ModelConfig, counted
from keras_vit.data.decoding import Window
from keras_vit.data.sources.base import ImageSource, Record, captured
from keras_vit.data.targets import Tags, Targets

# A decoded record: its "image", and its "label" and its sample "weight" if it has them.
Example = dict[str, Tensor]


@dataclasses.dataclass(eq=False, repr=False)
class Split:
    """Images with their labels, which `data.prepare` turns into batches.

    Example:
        >>> train = keras_vit.data.load("sample").train
        >>> len(train), len(train.subset(train.labels == 0))
        (1000, 100)
    """

    images: ImageSource
    targets: Targets = dataclasses.field(default_factory=Targets)
    weights: np.ndarray | None = None  # Sample weights. A stream has its own in its records.
    groups: np.ndarray | None = None  # A number for each image's patient, video or such.

    def __len__(self) -> int:
        return len(self.images)

    def __repr__(self) -> str:
        return f"<Split of {counted(len(self), 'image')}: {self.targets}>"

    @property
    def class_names(self) -> list[str]:
        """The name of each label. Empty where the images have no labels."""
        return self.targets.names

    @property
    def labels(self) -> np.ndarray | None:
        """Each image's label as an array, or `None` without labels.

        Multi-label ones are `(images, classes)`, of zeros and ones, and those for regression are
        `(images, targets)`. Masks stay in their files, so for those it is `None`.
        """
        return self.targets.store.dense()

    @property
    def paths(self) -> list[str] | None:
        """Each image's file, in the same order, or `None` where the images are not files."""
        return self.images.paths

    @property
    def multi_label(self) -> bool:
        """Whether an image may have any number of the classes."""
        return isinstance(self.targets, Tags)

    @property
    def task(self) -> str | None:
        """What the labels are for, as a model's `task=` spells it, or `None` without labels."""
        return self.targets.task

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
        return self.targets.class_weights()

    def subset(self, which: Sequence[int] | np.ndarray) -> "Split":
        """Returns the images at these indices, or where this mask is true, in stored order.

        No index may be given twice. A split from a DataFrame has the frame's order.
        """
        which = np.asarray(which)
        try:
            asked = np.arange(len(self))[which if which.size else []]
        except IndexError as error:
            raise IndexError(
                f"These are not indices or a mask of a split of {counted(len(self), 'image')}: "
                f"{error}. For a DataFrame's rows, load it with `validation_fraction=0`, or use "
                "`folds`."
            ) from None
        indices = np.unique(asked)
        if repeats := asked.size - len(indices):
            raise ValueError(
                f"{repeats:,} of the indices are repeats, but a subset has each image once. Pass "
                "`np.unique(indices)`. To give rare classes more weight, use `class_weights()` or "
                "`balance_classes=True`."
            )
        return self.at(indices)

    def at(self, indices: np.ndarray) -> "Split":
        """As `subset`, but files and arrays may be taken in any order, and more than once."""
        weights = None if self.weights is None else self.weights[indices]
        groups = None if self.groups is None else self.groups[indices]
        return Split(self.images.at(indices), self.targets.at(indices), weights, groups)

    def relabelled(self, rows: np.ndarray) -> "Split":
        """Returns the same images, each with its row of numbers for a label and with no weight."""
        return Split(self.images.indexed(), Targets(rows))

    def without_labels(self) -> "Split":
        """Returns the images with a label that means nothing, since MixUp needs one to blend."""
        return self.relabelled(np.zeros((len(self), 1), "float32"))

    def for_model(self, config: ModelConfig) -> "Split":
        """Returns the split with its pixels as this model reads them."""
        return dataclasses.replace(self, images=self.images.for_model(config))

    def read(self, record: Record, window: Window) -> Example:
        """Decodes one of `images.records()`, inside a `tf.data` function."""
        image = self.images.read(record, window)
        example = {"image": image}
        if (label := self.targets.read(record, image)) is not None:
            example["label"] = label
        if self.weights is not None:
            example["weight"] = tf.gather(captured(self.weights.astype("float32")), record["index"])
        elif "weight" in record:
            example["weight"] = tf.cast(tf.reshape(record["weight"], []), tf.float32)
        return example

    def examples(self) -> TFDataset:
        """Returns the examples at their own sizes, in stored order."""
        return self.images.records().map(graph_function(lambda record: self.read(record, Window())))

    # Stored runs have recorded these two digests, so their formulas must not change.

    def fingerprint(self) -> str:
        """Describes the images' names and the labels, wherever the split is stored."""
        digest = hashlib.sha256(self.images.identity())
        for chunk in self.targets.as_bytes():
            digest.update(chunk)
        return f"{len(self)} images, digest {digest.hexdigest()[:12]}"

    def content_digest(self) -> str:
        """Describes the pixels, and any labels that are files."""
        digest = hashlib.sha256(self.images.content())
        digest.update(self.targets.store.content())
        return f"digest {digest.hexdigest()[:12]}"


def with_range_of(images: Any, config: ModelConfig) -> ModelConfig:
    """Returns a model's config with a split's `pixel_range`, if it has none of its own."""
    if config.pixel_range or not isinstance(images, Split) or not images.images.pixel_range:
        return config
    return config.replace(pixel_range=images.images.pixel_range)
