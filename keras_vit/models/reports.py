"""Runs a model over a labelled split, and has its task make the report."""

import collections
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_vit.backend import untuned
from keras_vit.config import ModelConfig
from keras_vit.data import Split
from keras_vit.images import as_array
from keras_vit.inference import Segmenter, gives_probabilities
from keras_vit.models.prediction_methods import PredictionMethods, source_size
from keras_vit.tasks import BaseReport, Batches, choose_task


def measure(
    model: Any, config: ModelConfig, split: Split, batches: Batches, run: Any = None
) -> BaseReport:
    """Returns the report of a model on a split.

    Args:
        model: One of ours, an ensemble, an export or any Keras model.
        config: Its settings.
        split: The data. It is empty but for its names where that came in batches.
        batches: The split's batches at the model's size, with the model's outputs.
        run: What gave those outputs, if not the model itself: it may use test-time augmentation.
    """
    task = choose_task(config, split.task)
    is_ours = isinstance(model, PredictionMethods)
    if not is_ours:  # The data says what its task is.
        outputs = model.output_shape[-1] if task.gives_masks else config.num_classes
        config = config.replace(task=task.name, num_classes=outputs)
    if task.gives_masks and split.task and len(split):
        # Masks are compared with what `segment` returns, at their own size.
        size = source_size(model) if is_ours else config.image_size
        segmenter = Segmenter(run or model, config, size, 4, tiles=None if is_ours else False)
        batches = _at_own_size(segmenter, split, config)
    activation = None if gives_probabilities(model) else task.activation(config)
    return task.report(config, split, batches, activation)


def _at_own_size(segmenter: Segmenter, split: Split, config: ModelConfig) -> Batches:
    """Yields batches of one image, with its true and its predicted mask."""
    encode = split.targets.encoder(config)
    targets = collections.deque[np.ndarray]()  # A queue, since the segmenter reads a batch ahead.

    def images() -> Iterator[np.ndarray]:
        for example in untuned(split.for_model(config).examples().prefetch(2)).as_numpy_iterator():
            targets.append(as_array(encode(example["label"][None])))
            yield example["image"]

    for image, predicted in segmenter.each(images()):
        yield image[None], targets.popleft(), predicted[None]
