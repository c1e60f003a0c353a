"""Classifies a labelled split."""

from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np

from keras_vit import inference
from keras_vit.config import check_range, checks, config_of
from keras_vit.data import ArraySplit, FileSplit, batched, head_indices, is_multi_hot, pipeline
from keras_vit.evaluation.report import MultiLabelReport, Report
from keras_vit.models import ImageModel, guards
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
        split: Anything that `data.prepare` takes, with labels; or batches, as `fit` takes them.
        batch_size: Images computed at once, unless they come in batches.
        class_names: The name of each output, for a model that does not carry them.
        verbose: Whether to show a progress bar.

    Example:
        >>> model = keras.Sequential(
        ...     [keras.Input((28, 28, 1)), keras.layers.Flatten(), keras.layers.Dense(10)])
        >>> evaluate(model, keras_vit.data.load("sample").test).examples
        500
    """
    source, config, is_batched = split, config_of(model), batched.is_batched(split)
    if is_batched:  # Keras's `image_dataset_from_directory` names its classes.
        split = ArraySplit(np.empty(0), None, list(getattr(source, "class_names", None) or []))
    else:
        split = pipeline.as_split(source)
    if isinstance(model, ImageModel):
        guards.check_head(model)
    elif not config.num_classes:
        raise ValueError(f"A classifier returns (batch, classes), not {model.output_shape}.")
    if class_names is not None:
        config = config.replace(class_names=class_names)
    indices = head_indices(split, config, strict=True)
    classes = max(config.num_classes, 2)
    if not config.class_names and len(split.class_names) not in (0, classes):
        raise ValueError(
            f"The model has {classes} unnamed classes and the data has {len(split.class_names)}, "
            "so they cannot be matched. Pass the model's `class_names=`."
        )

    if is_batched:
        batches = batched.each_batch(source, config, indices)
    else:
        batches = pipeline.prepare(split, config, checks.integer("batch_size", batch_size))
    names = config.class_names if config.num_classes > 1 or config.multi_label else None
    if split.multi_label or config.multi_label:
        outputs = list(names or split.class_names or map(str, range(config.num_classes)))
        return _multi_label(model, batches, outputs, verbose)

    parts, mistakes, seen = [], [], 0
    for images, labels, scores in streaming.outputs(model, batches, verbose):
        labels = _as_indices(labels, classes)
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

    if not parts:
        raise ValueError("The split is empty: it has no images.")
    labels, top, confidence = map(np.concatenate, zip(*parts, strict=True))
    return Report(
        list(names or split.class_names or map(str, range(classes))),
        labels,
        top,
        confidence,
        {index: image for _, index, image in mistakes},
        split.paths if isinstance(split, FileSplit) else None,
    )


def _as_indices(labels: np.ndarray, classes: int) -> np.ndarray:
    if labels.ndim == 1:
        check_range(labels, classes)
        return labels.astype(int)
    if labels.shape[1:] != (classes,):
        raise ValueError(
            f"The labels are one-hot over {labels.shape[-1]} classes, but the model has {classes}."
        )
    if is_multi_hot(labels):
        raise ValueError(
            "The data has several labels for each image, but the model picks one class. Build "
            "it with `multi_label=True`."
        )
    return labels.argmax(axis=1)


def _multi_label(
    model: keras.Model, batches: Iterable[Any], names: list[str], verbose: bool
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
