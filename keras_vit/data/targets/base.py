"""What the package asks of a split's labels, whatever their kind."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, ClassVar, Self

import keras
import numpy as np
from scipy import sparse

from keras_vit.backend import Function, Tensor
from keras_vit.config import CLASSIFIERS, ModelConfig, counted, has_sides
from keras_vit.data.augmentation.augmenter import Augmenter
from keras_vit.data.augmentation.steps import Flip
from keras_vit.data.decoding import Window
from keras_vit.data.sources.base import Record
from keras_vit.data.targets.stores import ArrayLabels, LabelStore


class Targets:
    """A split's labels. A subclass for each task says what they mean, and is in `TARGETS`.

    This class itself is for images without labels, and for rows of numbers that reach the loss
    as they are, such as a teacher's probabilities.

    Attributes:
        store: Holds the labels. The constructor also takes an array in its place.
        names: The name of each class or target. Empty where the data gives none.
    """

    task: ClassVar[str | None] = None
    is_spatial: ClassVar[bool] = False  # Whether a label has places in its image, and moves too.
    digest_dtype: ClassVar[str] = "<i8"

    def __init__(self, store: Any = None, names: Sequence[str] = ()) -> None:
        self.store = store if isinstance(store, LabelStore) else ArrayLabels(store)
        self.names = list(names)

    @classmethod
    def from_raw(cls, store: LabelStore) -> "Targets":
        """Returns the labels of a user's arrays or tf.data set, for a model of this task."""
        return cls(store)

    @property
    def suit_a_classifier(self) -> bool:
        """Whether they are classes, or of no task at all."""
        return self.task is None or self.task in CLASSIFIERS

    def __str__(self) -> str:
        return "no labels"

    def statistics(self) -> list[str]:
        """Returns a cell for each name in a data set's summary, or none if that would be slow."""
        return []

    def usual_size(self, others: Sequence["Targets"] = ()) -> tuple[int, int] | None:
        """Returns the median size of the images, with those of `others`, if the labels tell it."""
        return None

    # Dividing and joining

    def at(self, indices: np.ndarray) -> Self:
        """Returns the labels of the images at these indices."""
        return type(self)(self.store.at(indices), self.names)

    def followed_by(self, others: Sequence["Targets"]) -> Self:
        """Returns these labels, and then those of other splits of the same data set."""
        return type(self)(self.store.followed_by([other.store for other in others]), self.names)

    def strata(self) -> np.ndarray | None:
        """Returns a number for each image, whose shares a holdout keeps. `None` is one stratum."""
        return None

    def classes_present(self) -> sparse.csr_array | None:
        """Returns `(images, classes)`, with a 1 where an image has the class, if it has classes."""
        return None

    def class_weights(self) -> dict[int, float]:
        """See `Split.class_weights`."""
        if self.task:
            raise ValueError(f"Class weights count images in classes, but this is {self.task}.")
        raise ValueError("Class weights need labels, and these images have none.")

    # Digests, which stored runs have recorded

    def as_bytes(self) -> Iterator[bytes]:
        """Yields the labels' values, a few rows at a time."""
        if (values := self.store.values) is not None:
            for start in range(0, values.shape[0], 1024):
                rows = values[start : start + 1024]
                rows = rows.toarray() if sparse.issparse(rows) else rows
                yield rows.astype(self.digest_dtype).tobytes()

    def keys(self) -> list[Hashable] | None:
        """Returns each image's class, or the tuple of its classes, if it has classes."""
        return None

    # From the store to a model

    def read(self, record: Record, image: Tensor) -> Tensor | None:
        """Returns the label of a record whose pixels are `image`, inside a `tf.data` function."""
        return self.store.read(record)

    def check_task(self, task: str | None) -> None:
        """Refuses a model of a task that these labels are not for."""
        if self.task not in (None, task):
            raise ValueError(
                f'The labels are for {self.task}, but the model\'s task is "{task}". Build it '
                f'with `task="{self.task}"` and the data\'s `class_names=`.'
            )

    def encoder(self, config: ModelConfig, one_hot: bool = False) -> Function:
        """Returns a TensorFlow function from a batch of these labels to the model's.

        It refuses a model that they cannot be matched to. With `one_hot`, class indices become
        rows, as MixUp and some of Keras's losses need.
        """
        return lambda labels: labels

    @classmethod
    def check_fit_data(cls, model: keras.Model, x: Any, y: Any) -> tuple[Any, Any]:
        """Checks the labels that `fit` or `evaluate` got. The `x` it returns may check itself."""
        return x, y

    # Augmentation

    @classmethod
    def safe_steps(cls, steps: tuple[Any, ...], names: Sequence[str]) -> tuple[Any, ...]:
        """Returns those of some default steps of augmentation that do not change a label."""
        if has_sides(names):
            return tuple(step for step in steps if not isinstance(step, Flip))
        return steps

    def check_augmenter(self, augmenter: Augmenter, config: ModelConfig) -> None:
        """Refuses steps of augmentation that the labels cannot follow.

        `moved` sees one image at a time, so a spatial label cannot follow a step on the batch.
        """
        if self.is_spatial and (augmenter.mixes or augmenter.layers):
            raise ValueError(
                f"MixUp, CutMix and Keras layers cannot move the labels of {self.task}."
            )

    def moved(
        self,
        label: Tensor,
        image: Tensor,
        window: Window,
        config: ModelConfig,
        augmenter: Augmenter,
        seed: Tensor,
    ) -> Tensor:
        """Crops, resizes and augments a spatial label as its whole `image` is about to be."""
        raise NotImplementedError


def has_foreign_head(config: ModelConfig) -> bool:
    """Whether the outputs are those of a user's own head, whose loss is its owner's affair.

    A bare `ModelConfig` stands for some other Keras model.
    """
    return type(config) is ModelConfig or not config.num_classes


def class_count(names: Sequence[str]) -> str:
    """Returns "1 class" or "12 classes"."""
    return counted(len(names), "class")
