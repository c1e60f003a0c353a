"""Leaves the images that a model has trained on out of the data that it is scored on."""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from keras_vit.backend import graph_function, tf
from keras_vit.config import ModelConfig, counted, warn
from keras_vit.data import ImageArray, Provenance, Split, hashes_of, pipeline
from keras_vit.images import as_array
from keras_vit.training import provenance_of

_BUFFER_BYTES = 2**27  # Batches are looked up together, since each look-up searches anew.


class Untrained:
    """Filters one model's data, and counts the images that it has `left_out`."""

    def __init__(self, model: Any) -> None:
        self.model, self.left_out = model, 0

    def knows_any(self, split: Split) -> bool:
        """Whether the model has trained on any image of a split."""
        provenance = provenance_of([self.model], [split])
        return bool(provenance and provenance.trained_on(split.images.hashes()).any())

    def split(self, split: Split) -> Split:
        """Returns the images of a split that the model has not trained on."""
        if not (provenance := provenance_of([self.model], [split])):
            return split
        is_trained = provenance.trained_on(split.images.hashes())
        self.left_out += int(is_trained.sum())
        if is_trained.all():
            raise self._nothing_left()
        return split.subset(~is_trained) if is_trained.any() else split

    @contextlib.contextmanager
    def opened(self, source: Any, config: ModelConfig) -> Iterator[Split]:
        """As `split`, for anything that `prepare` takes. A shuffled stream gets a fixed order."""
        split = pipeline.as_split(source, config)
        if not isinstance(source, tf.data.Dataset) or not provenance_of([self.model], []):
            yield self.split(split)
            return
        with tempfile.TemporaryDirectory() as folder:
            cached = source.cache(os.path.join(folder, "examples"))
            cached.reduce(0, graph_function(lambda total, _: total))  # One pass fills the cache.
            yield self.split(pipeline.as_split(cached, config))

    def batches(self, batches: Iterable[Any]) -> Iterator[Any]:
        """Yields batches of `(images, labels, weights)` without the trained images."""
        if not (provenance := provenance_of([self.model], [])):
            yield from batches
            return
        count = 0
        for buffer in _buffers(batches):
            count += sum(len(batch[0]) for batch in buffer)
            yield from self._filtered(buffer, provenance)
        if count and count == self.left_out:
            raise self._nothing_left()

    def _filtered(self, buffer: list[Any], provenance: Provenance) -> Iterator[Any]:
        is_trained = provenance.trained_on(hashes_of(ImageArray(batch[0]) for batch in buffer))
        self.left_out += int(is_trained.sum())
        ends = np.cumsum([len(batch[0]) for batch in buffer])
        for batch, is_kept in zip(buffer, np.split(~is_trained, ends[:-1]), strict=True):
            if is_kept.any():
                yield tuple(None if part is None else part[is_kept] for part in batch)

    def tell(self) -> None:
        """Says how many images were left out, if any were."""
        if self.left_out:
            warn(
                f"{counted(self.left_out, 'image', 'are')} left out, since the model trained on "
                "them."
            )

    def _nothing_left(self) -> ValueError:
        return ValueError(
            f"The model trained on all these {self.left_out:,} images, or on duplicates of them, "
            "so a score would say nothing of new ones. Pass a validation or a test split. A run of "
            "folds has each image's held-out prediction in its out_of_fold.csv."
        )


def _buffers(batches: Iterable[Any]) -> Iterator[list[Any]]:
    buffer, size = [], 0
    for batch in batches:
        # Copies, since a generator may fill the same arrays again.
        buffer.append([None if part is None else np.array(as_array(part)) for part in batch])
        if (size := size + batch[0].nbytes) >= _BUFFER_BYTES:
            yield buffer
            buffer, size = [], 0
    if buffer:
        yield buffer
