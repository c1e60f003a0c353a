"""Measures a model on a labelled split. Its task makes the report."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_vit.config import CLASSIFIERS, ModelConfig, checks, config_of
from keras_vit.data import TARGETS, Classes, ImageArray, Split, batched, class_labels, pipeline
from keras_vit.evaluation.untrained import Untrained
from keras_vit.inference import check_equal_weights, outputs_for_batches, with_views
from keras_vit.models import PredictionMethods, guards, measure
from keras_vit.tasks import (
    AnomalyReport,
    DetectionReport,
    MultiLabelReport,
    RegressionReport,
    Report,
    SegmentationReport,
    choose_task,
)


def evaluate(
    model: keras.Model,
    split: Any,
    batch_size: int = 32,
    *,
    class_names: Sequence[str] | None = None,
    verbose: bool = False,
    views: int = 1,
) -> (
    Report
    | MultiLabelReport
    | RegressionReport
    | SegmentationReport
    | DetectionReport
    | AnomalyReport
):
    """Measures a model on a split. The model need not be compiled.

    Images that a run has trained the model on are left out, and so are their duplicates. The
    report's `left_out` counts them.

    Classes are matched by name, and one that the model lacks is an error. A model without
    names must have as many outputs as the split has classes, in the same order. Each image counts
    once, so unequal sample weights are an error.

    Where the data or the model has several labels for each image, each class is judged alone,
    and the result is a `MultiLabelReport`. Numbers give a `RegressionReport`, masks a
    `SegmentationReport`, boxes a `DetectionReport`, and anomalies an `AnomalyReport`.

    Args:
        model: A `ViT`, a `BiT`, an `Ensemble`, a loaded export, or any Keras classifier that takes
            pixels from 0 to 255 and returns logits or probabilities.
        split: Anything that `data.prepare` takes, with labels; or batches, as `fit` takes them.
        batch_size: Images computed at once, unless they come in batches.
        class_names: The name of each output, for a model that does not carry them.
        verbose: Whether to show a progress bar.
        views: As for `classify`.

    Example:
        >>> model = keras.Sequential(
        ...     [keras.Input((28, 28, 1)), keras.layers.Flatten(), keras.layers.Dense(10)])
        >>> evaluate(model, keras_vit.data.load("sample").test).examples
        500
    """
    config, untrained = config_of(model), Untrained(model)
    if class_names is not None:
        config = config.replace(class_names=class_names)
    source = getattr(split, "prepared_from", None)
    if source is not None and untrained.knows_any(source):  # A split is matched more surely.
        split = source
    if batched.is_batched(split):
        names = batched.class_names(split)
        kind = Classes if names else TARGETS[config.task]
        empty = Split(ImageArray(np.empty(0)), kind(None, names))  # The batches' names alone.
        _check_measurable(model, config, empty)
        batches = untrained.batches(
            batched.each_batch(split, config, empty.targets.encoder(config))
        )
        report = _report(model, config, empty, batches, batch_size, verbose, views)
    else:
        guards.check_takes_pixels(model)
        with untrained.opened(split, config) as split:
            _check_measurable(model, config, split)
            prepared = pipeline.prepare(split, config, checks.integer("batch_size", batch_size))
            is_weighted = len(keras.tree.flatten(prepared.element_spec)) == 3
            if is_weighted and split.targets.is_spatial:
                # The report reads whole images from the split, and not these batches.
                check_equal_weights(np.concatenate([weights for *_, weights in prepared]))
            report = _report(model, config, split, prepared, batch_size, verbose, views)
    untrained.tell()
    object.__setattr__(report, "left_out", untrained.left_out)  # Reports are frozen.
    return report


def _report(
    model: Any,
    config: ModelConfig,
    split: Split,
    batches: Any,
    batch_size: int,
    verbose: bool,
    views: int,
) -> Any:
    if views != 1 and not isinstance(model, PredictionMethods):  # The data says what its task is.
        task = choose_task(config, split.task)
        if task.name not in CLASSIFIERS:
            raise ValueError("`views` needs one of this package's models, or else a classifier.")
        config = config.replace(task=task.name)
    run = with_views(model, config, views, batch_size, alone=False)
    return measure(model, config, split, outputs_for_batches(run, batches, verbose), run)


def _check_measurable(model: Any, config: ModelConfig, split: Split) -> None:
    """Refuses a model whose outputs cannot be matched to the split's labels."""
    is_ours, task = isinstance(model, PredictionMethods), choose_task(config, split.task)
    split.targets.check_task(config.task if is_ours else task.name)
    if is_ours:
        guards.check_head(model)
    elif task.is_dense and not task.gives_masks:
        raise ValueError(f"For {task.name}, only this package's models can be measured.")
    elif task.gives_masks and (len(model.output_shape) != 4 or model.output_shape[-1] < 2):
        raise ValueError(
            "A model of masks returns (batch, height, width, classes), with two classes or "
            f"more, and not {model.output_shape}."
        )
    elif task.name in CLASSIFIERS and not config.num_classes:
        raise ValueError(f"A classifier returns (batch, classes), not {model.output_shape}.")
    if task.name in CLASSIFIERS:
        split.targets.encoder(config)
        classes = max(config.num_classes, 2)
        if not config.class_names and len(split.class_names) not in (0, classes):
            raise ValueError(
                f"The model has {classes} unnamed classes and the data has "
                f"{len(split.class_names)}, so they cannot be matched. Pass the model's "
                "`class_names=`."
            )
        class_labels.check_numbered_order(split.class_names, config)
    if not is_ours:
        guards.check_trained(model)
