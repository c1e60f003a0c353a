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

from keras_vit.backend import outside_the_graph
from keras_vit.config import task_of, warn
from keras_vit.images import warn_if_scaled
from keras_vit.optimization import measures, objectives

_LOOPS = ("fit", "evaluate", "train_on_batch", "test_on_batch")
_PASS_THROUGH = (keras.layers.Identity, keras.layers.Dropout)
_checked: weakref.WeakSet[keras.Metric] = weakref.WeakSet()  # Each `compile` makes new metrics.


def check(model: keras.Model) -> None:
    """Raises or warns if the model that is being trained misuses this one, which is inside it."""
    loop = _innermost_loop()
    outer: Any = loop and loop.f_locals["self"]
    if loop is None or outer is model or not outer.compiled or outer.metrics[0] in _checked:
        return
    steps = _steps(outer, model)
    has_one_output = len(getattr(outer, "outputs", None) or [model]) == 1
    if (
        model.num_classes
        and task_of(model.config).activation(model.config)
        and steps[-1:] == [model]
        and has_one_output
    ):
        _check_objectives(outer, model)
    before = steps[: steps.index(model)] if model in steps else []
    scales = [step.scale for step in before if isinstance(step, keras.layers.Rescaling)]
    if len(scales) == 1 and isinstance(scales[0], float) and scales[0] < 0.01:
        warn(
            f"{outer.name} rescales its pixels before {model.name}, which takes pixels from 0 to "
            "255 and normalises them itself. Remove the `Rescaling` layer."
        )
    images = loop.f_locals.get("x")
    if model in steps and isinstance(images, np.ndarray) and all(map(_keeps_range, before)):
        warn_if_scaled(images[:16])
    _checked.add(outer.metrics[0])


def _keeps_range(step: Any) -> bool:
    return type(step).__name__.startswith(("InputLayer", "Random", "Resizing", "CenterCrop"))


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
        objectives.check_reads_logits(outer.loss)
    except ValueError as error:
        raise ValueError(f"{outer.name} ends in {model.name}. {error}") from None
    try:  # In their saved form, since a traced step may not make a metric's variables.
        with outside_the_graph():
            compiled = outer.get_compile_config()
    except (TypeError, NotImplementedError):  # A loss or a metric of the user's own.
        return
    for saved in _each([compiled["metrics"], compiled["weighted_metrics"]]):
        if measures.misreads_logits(saved, model.num_classes):
            name = saved if isinstance(saved, str) else saved["class_name"]
            warn(
                f"{outer.name} ends in {model.name}, which returns logits, but the metric {name} "
                "expects probabilities. Add a softmax or a sigmoid layer at the end, and drop "
                "`from_logits=True` from the loss."
            )


def _each(saved: Any) -> list[Any]:
    """Lists the metrics in the saved form of a list, a tuple or a dict of them."""
    if isinstance(saved, dict) and saved.get("class_name") == "__tuple__":
        saved = saved["config"]["value"]
    if isinstance(saved, dict) and "class_name" not in saved:
        saved = list(saved.values())
    if isinstance(saved, list | tuple):
        return [metric for item in saved for metric in _each(item)]
    return [] if saved is None else [saved]
