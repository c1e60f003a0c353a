"""Classifies a labelled split."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_vit.config import checks
from keras_vit.config.base import config_of
from keras_vit.data import pipeline
from keras_vit.data.labels import head_indices
from keras_vit.data.lazy import TFDataset
from keras_vit.data.splits import FileSplit
from keras_vit.evaluation.report import MultiLabelReport, Report
from keras_vit.models import guards, inference
from keras_vit.models.base import ImageModel
from keras_vit.training import streaming

_KEPT_MISTAKES = 48


def evaluate(
    model: keras.Model,
    split: Any,
    batch_size: int = 32,
    *,
    class_names: Sequence[str] | None = None,
    verbose: bool = False,
) -> Report | MultiLabelReport:
    """Classifies every image of a split once. The model need not be compiled.

    Classes are matched by name, and one that the model lacks is an error. A model without
    names must have as many outputs as the split has classes, in the same order.

    Where the data or the model has several labels for each image, each class is judged alone,
    and the result is a `MultiLabelReport`.

    Args:
        model: A `ViT`, a `BiT` or any Keras classifier that takes pixels from 0 to 255 and
            returns logits or probabilities.
        split: Anything that `data.prepare` takes, with labels.
        batch_size: Images computed at once.
        class_names: The name of each output, for a model that does not carry them.
        verbose: Whether to show a progress bar.

    Example:
        >>> model = keras.Sequential(
        ...     [keras.Input((28, 28, 1)), keras.layers.Flatten(), keras.layers.Dense(10)])
        >>> evaluate(model, keras_vit.data.load("sample").test).examples
        500
    """
    split, config = pipeline.as_split(split), config_of(model)
    if isinstance(model, ImageModel):
        guards.check_head(model)
    elif not config.num_classes:
        raise ValueError(f"A classifier returns (batch, classes), not {model.output_shape}.")
    if class_names is not None:
        config = config.replace(class_names=class_names)
    head_indices(split, config, strict=True)
    classes = max(config.num_classes, 2)
    if not config.class_names and len(split.class_names) not in (0, classes):
        raise ValueError(
            f"The model has {classes} unnamed classes and the data has {len(split.class_names)}, "
            "so they cannot be matched. Pass the model's `class_names=`."
        )

    batches = pipeline.prepare(split, config, checks.integer("batch_size", batch_size))
    names = config.class_names if config.num_classes > 1 or config.multi_label else None
    if split.multi_label or config.multi_label:
        outputs = list(names or split.class_names or map(str, range(config.num_classes)))
        return _multi_label(model, batches, outputs, verbose)

    parts, mistakes, seen = [], [], 0
    for images, labels, scores in streaming.outputs(model, batches, verbose):
        labels = labels.astype(int) if labels.ndim == 1 else labels.argmax(-1)
        chances = _probabilities(model, scores)
        top = np.argsort(-(scores if scores.shape[-1] > 1 else chances), kind="stable")[
            :, :5
        ].copy()
        confidence = chances.max(axis=1)
        parts.append((labels, top, confidence))
        wrong = np.flatnonzero(top[:, 0] != labels)
        mistakes += [(-confidence[i], seen + int(i), images[i].copy()) for i in wrong]
        mistakes = sorted(mistakes, key=lambda mistake: mistake[:2])[:_KEPT_MISTAKES]
        seen += len(labels)

    labels, top, confidence = map(np.concatenate, zip(*parts, strict=True))
    return Report(
        list(names or split.class_names or map(str, range(classes))),
        labels,
        top,
        confidence,
        {index: image for _, index, image in mistakes},
        split.paths if isinstance(split, FileSplit) else None,
    )


def _multi_label(
    model: keras.Model, batches: TFDataset, names: list[str], verbose: bool
) -> MultiLabelReport:
    truths, chances = [], []
    for _, labels, scores in streaming.outputs(model, batches, verbose):
        truth = labels[:, None] == np.arange(len(names)) if labels.ndim == 1 else labels > 0.5
        if truth.shape != scores.shape:
            raise ValueError(
                f"The model has {scores.shape[1]} outputs, but the labels have {truth.shape[1]} "
                "columns."
            )
        truths.append(truth)
        chances.append(scores if _is_squashed(model) else inference.probabilities(scores, True))
    return MultiLabelReport(names, np.concatenate(truths), np.concatenate(chances))


def _probabilities(model: keras.Model, scores: np.ndarray) -> np.ndarray:
    """Returns each class's chance, whether or not the model has already squashed its logits."""
    scores = scores if _is_squashed(model) else inference.probabilities(scores)
    return scores if scores.shape[-1] > 1 else np.concatenate([1 - scores, scores], axis=-1)


def _is_squashed(model: keras.Model) -> bool:
    last = model
    while isinstance(last, keras.Model) and last.layers:
        last = last.layers[-1]
    squashing = (keras.activations.softmax, keras.activations.sigmoid)
    return getattr(last, "activation", None) in squashing or type(last) is keras.layers.Softmax
