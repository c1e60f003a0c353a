"""Checks a plain Keras model that has one of ours inside, such as `Sequential([flip, vit])`.

Keras tells a layer nothing of the model around it, whose `compile` knows nothing of logits.
But that model's `fit` is among the callers when Keras first tries ours on a batch. An error then
comes before JAX has taken the weights away for training, so nothing is lost.
"""

import inspect
import types
import weakref
from typing import Any

import keras
import numpy as np

from keras_vit.backend import is_tf_dataset, outside_the_graph, without_drawing
from keras_vit.images import as_array, check_range
from keras_vit.models import guards
from keras_vit.models.keras_stems import keeps_range
from keras_vit.optimization import losses, metrics
from keras_vit.tasks import task_of

_LOOPS = ("fit", "evaluate", "train_on_batch", "test_on_batch")
_PASS_THROUGH = (keras.layers.Identity, keras.layers.Dropout)
_checked: weakref.WeakSet[keras.Metric] = weakref.WeakSet()  # Each `compile` makes new metrics.


def check(model: keras.Model) -> None:
    """Raises if the model that is being trained misuses this one, which is inside it."""
    loop = _innermost_loop()
    if loop is None:
        return
    outer = loop.f_locals["self"]
    if outer is model or not outer.compiled or outer.metrics[0] in _checked:
        return
    steps = _steps(outer, model)
    has_one_output = len(getattr(outer, "outputs", None) or [model]) == 1
    if model.num_classes and steps[-1:] == [model] and has_one_output:
        if task_of(model.config).activation(model.config):
            _check_objectives(outer, model)
        elif loop.f_code.co_name in ("fit", "train_on_batch"):
            _check_target_scale(model, loop.f_locals.get("y"))
    if model.num_classes and model in steps and task_of(model.config).gives_masks:
        _check_iou_dtype(outer)
    if model in steps:
        preprocessing = [step for step in steps[: steps.index(model)] if not keeps_range(step)]
        _check_pixels(outer, model, preprocessing, _some_images(loop.f_locals.get("x")))
    with outside_the_graph():
        _check_labels(outer, loop.f_locals)
    _checked.add(outer.metrics[0])


def _some_images(x: Any) -> Any:
    """Returns an array as it is, and the first images of a source that can be read twice."""
    with outside_the_graph(), without_drawing():
        if isinstance(x, keras.utils.PyDataset):
            batch = x[0]
        elif is_tf_dataset(x) and not hasattr(x, "pixels_checked"):
            batch = next(iter(x), None)
        else:
            return x
        images = batch[0] if isinstance(batch, tuple | list) else batch
        return as_array(images) if hasattr(images, "shape") else None


def _check_pixels(outer: keras.Model, model: Any, preprocessing: list[Any], images: Any) -> None:
    """`preprocessing` are the steps before the model that may change the range of the pixels."""
    if not preprocessing and isinstance(images, np.ndarray):
        guards.check_pixels(images, model.config)
    if model.config.float_range == (0, 255) or max(model.config.std) < 0.01:
        return  # It was built for the pixels that it gets.
    advice = (
        f"{outer.name} scales its pixels before {model.name}, which takes pixels from 0 to 255 "
        "and normalises them itself. Remove the `{}` layer."
    )
    if preprocessing and isinstance(preprocessing[-1], keras.layers.Normalization):
        raise ValueError(advice.format("Normalization"))
    if preprocessing and all(isinstance(step, keras.layers.Rescaling) for step in preprocessing):
        pixels = images[:256] if isinstance(images, np.ndarray) else np.array([[0.0], [255.0]])
        # A scale of 1/257 converts from 16 bits, and one above 1 from 0-1: both may be right.
        first_scale = preprocessing[0].scale
        may_be_right = np.allclose(first_scale, 1 / 257, rtol=1e-3, atol=0)
        may_be_right |= bool(np.min(first_scale) > 1)
        for step in preprocessing:
            pixels = pixels * np.array(step.scale, "float32") + np.array(step.offset, "float32")
        try:
            check_range(pixels, model.config)
        except ValueError:
            if isinstance(images, np.ndarray) or not may_be_right:
                raise ValueError(advice.format("Rescaling")) from None


def _check_labels(outer: Any, arguments: dict[str, Any]) -> None:
    """Refuses labels that do not suit the loss.

    Keras's sparse cross-entropy gives an index outside the head no loss, or a NaN.
    """
    loss, shape = losses.only(outer.loss), getattr(outer, "output_shape", ())
    if not isinstance(shape, tuple) or len(shape) != 2:
        return
    spec: Any = getattr(arguments.get("x"), "element_spec", None)
    is_prepared = hasattr(arguments.get("x"), "prepared_from") and isinstance(spec, tuple)
    if is_prepared and shape[1] > 1 and losses.needs_one_hot(loss) and spec[1].shape.rank == 1:
        raise ValueError(
            f"The loss of {outer.name} needs one-hot labels, and these are class indices. Compile "
            "the model before `data.prepare`, which then gives the labels that its loss needs."
        )
    if not losses.is_of_indices(loss):
        return
    for labels in (arguments.get("y"), arguments.get("val_y")):
        if labels is not None and len(np.shape(labels)) and np.shape(labels)[1:] in ((), (1,)):
            labels = as_array(labels)
            is_outside = (labels < 0) | (labels >= shape[1])
            outside = labels[is_outside & (labels != losses.ignored_class(loss))]
            if outside.size:
                raise ValueError(
                    f"The label {outside[0]} is outside the range of {outer.name}, which has "
                    f"{shape[1]} outputs, so labels run from 0 to {shape[1] - 1}."
                )


def _check_target_scale(model: Any, labels: Any) -> None:
    """A new regression head adapts its target scale in its own `fit`, which is not called here."""
    if model.config.task != "regression":
        return
    with outside_the_graph():
        is_unset = model.get_layer("target_scale").is_unset & guards.untrained_outputs(model)
        is_standard = labels is not None and 0.3 < np.abs(as_array(labels)).max() < 10
    if is_unset.any() and not is_standard:
        raise ValueError(
            f"{model.name} has yet to learn the scale of its targets, and inside another model it "
            'cannot see them. First call its `get_layer("target_scale").adapt(labels)`.'
        )


def _innermost_loop() -> types.FrameType | None:
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name in _LOOPS and isinstance(frame.f_locals.get("self"), keras.Model):
            return frame
        frame = frame.f_back
    return None


def _steps(outer: Any, model: keras.Model) -> list[Any]:
    """Lists what a Sequential or functional model applies, in order. A subclass hides that."""
    if outer is model:
        return [model]
    parts = (
        outer.layers if isinstance(outer, keras.Sequential) else getattr(outer, "operations", [])
    )
    if not parts:
        return [] if isinstance(outer, _PASS_THROUGH) else [outer]
    return [step for part in parts for step in _steps(part, model)]


def _check_objectives(outer: keras.Model, model: keras.Model) -> None:
    try:
        losses.check_reads_logits(outer.loss)
    except ValueError as error:
        raise ValueError(f"{outer.name} ends in {model.name}. {error}") from None
    has_masks = task_of(model.config).gives_masks
    for saved in _saved_metrics(outer):
        # Keras's "accuracy" suits neither a single logit nor multi-label outputs.
        if metrics.misreads_logits(saved, 1 if model.config.multi_label else model.num_classes):
            name = saved if isinstance(saved, str) else saved["class_name"]
            option = "sparse_y_pred=False" if has_masks else "threshold=0` or `from_logits=True"
            raise ValueError(
                f"{outer.name} ends in {model.name}, which returns logits, but the metric {name} "
                f"would misread them. Pass a metric object with `{option}`, or end the model "
                "with a softmax or a sigmoid layer and drop `from_logits=True` from the loss."
            )


def _check_iou_dtype(outer: keras.Model) -> None:
    if any(map(metrics.counts_in_integers, _saved_metrics(outer))):
        raise ValueError(
            "Keras's IoU counts pixels in 32-bit integers, which a large data set overflows. "
            'Build the metric with `dtype="float32"`.'
        )


def _saved_metrics(outer: keras.Model) -> list[Any]:
    """Lists the metrics in their saved form, since a traced step may not make their variables."""
    try:
        with outside_the_graph():
            compiled = outer.get_compile_config()
    except (TypeError, NotImplementedError):  # A loss or a metric of the user's own.
        return []
    return _flattened([compiled["metrics"], compiled["weighted_metrics"]])


def _flattened(saved: Any) -> list[Any]:
    """Lists the metrics in the saved form of a list, a tuple or a dict of them."""
    if isinstance(saved, dict) and saved.get("class_name") == "__tuple__":
        saved = saved["config"]["value"]
    if isinstance(saved, dict) and "class_name" not in saved:
        saved = list(saved.values())
    if isinstance(saved, list | tuple):
        return [metric for item in saved for metric in _flattened(item)]
    return [] if saved is None else [saved]
