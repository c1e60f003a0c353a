"""Runs a model over a labelled split, and has its task make the report."""

import collections
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_vit.backend import untuned
from keras_vit.config import ModelConfig
from keras_vit.data import Split
from keras_vit.images import as_array
from keras_vit.inference import Detector, Segmenter, forward, gives_probabilities
from keras_vit.models.prediction_methods import (
    PredictionMethods,
    detector_of,
    outputs_of,
    source_size,
)
from keras_vit.tasks import BaseReport, Batches, choose_task, task_of

_BATCH = 8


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
    if split.targets.is_spatial and len(split):
        batches = at_own_size(model, config, split, run)
    if task.name == "anomaly":
        if split.paths and split.labels is not None:  # As `anomaly_score` reads them.
            batches = _of_files(model, config, split)
        report: Any = task.report(config, split, batches, None)
        return dataclasses.replace(report, threshold=model.anomaly_threshold())
    activation = None if gives_probabilities(model) else task.activation(config)
    return task.report(config, split, batches, activation)


def _of_files(model: Any, config: ModelConfig, split: Split) -> Batches:
    labels = iter(split.targets.store.values)
    for images in outputs_of(lambda pixels: pixels, config, split, _BATCH):
        own = np.fromiter(labels, int, len(images))
        yield images, own, forward(model, images, _BATCH, alone=True)


def at_own_size(model: Any, config: ModelConfig, split: Split, run: Any = None) -> Batches:
    """Yields batches of one image, with its label and what `segment` or `detect` makes of it."""
    runner: Segmenter | Detector
    if not task_of(config).gives_masks:
        runner = detector_of(model, 4)
    elif isinstance(model, PredictionMethods):
        runner = Segmenter(run or model, config, source_size(model), 4)
    else:
        runner = Segmenter(run or model, config, config.image_size, 4, tiles=False)
    encode = split.targets.encoder(config)
    targets = collections.deque[np.ndarray]()  # A queue, since the runner reads a batch ahead.

    def images() -> Iterator[np.ndarray]:
        for example in untuned(split.for_model(config).examples().prefetch(2)).as_numpy_iterator():
            targets.append(as_array(encode(example["label"][None])))
            yield example["image"]

    for image, *_, predicted in runner.each(images()):
        yield image[None], targets.popleft(), predicted[None]
