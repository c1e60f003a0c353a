"""A run on one page: what made it, how it learned, and what it gets wrong."""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from typing import Any

from keras_vit.data import Dataset
from keras_vit.html import Document
from keras_vit.models import ImageModel
from keras_vit.plotting import Figure
from keras_vit.tasks import title_of
from keras_vit.training.distillation import comparison
from keras_vit.training.options import Options
from keras_vit.training.recipe import Recipe

_SPLITS = ("validation", "test")


def format_call(
    model: Any,
    dataset: Any,
    recipe: Any,
    output: Any,
    optional: Mapping[str, Any],
    seed: int,
    overrides: Mapping[str, Any],
) -> str:
    """Formats a call of `train` as source code. An object appears as its argument's name."""

    def format_value(name: str, value: Any) -> str:
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        return repr(value) if value is None or isinstance(value, str) else name

    given = {"model": model, "dataset": dataset, "recipe": recipe, "output": output}
    arguments = [format_value(name, value) for name, value in given.items()]
    arguments += [
        f"{name}={format_value(name, x)}" for name, x in optional.items() if x is not None
    ]
    arguments += [f"{name}={value!r}" for name, value in {"seed": seed, **overrides}.items()]
    return f"keras_vit.training.train({', '.join(arguments)})"


def effective_recipe(recipe: Recipe, start: Any, model: ImageModel) -> Recipe:
    """Returns the recipe with the model that `train` was given in place of its own."""
    if start is None:
        return recipe
    if isinstance(start, str | os.PathLike):
        return recipe.replace(preset=os.fspath(start))
    # A model object is trained as it is, whatever the recipe would have built.
    return dataclasses.replace(
        recipe, preset=model.config.source, load_weights=True, image_size=None, architecture={}
    )


def page(
    model: ImageModel,
    dataset: Dataset,
    recipe: Recipe,
    options: Options,
    metrics: dict[str, Any],
    report: Any,
    curves: Iterable[Figure],
    predictions: bytes,
) -> str:
    """Returns the HTML. The report is of the test split, or else of the validation split."""
    document = Document(f"{model.config.source or 'A ' + type(model).__name__} on {dataset.name}")
    document.text(
        f"The model has {model.count_params():,} weights, and sees images at "
        f"{'×'.join(map(str, model.image_size))}. It is that of epoch {metrics['best_epoch']} of "
        f"{metrics['epochs']}. Training took {metrics['seconds'] / 60:.1f} minutes."
    )
    document.code(options.command)

    document.heading("Results")
    splits = [split for split in _SPLITS if f"{split}_loss" in metrics or getattr(dataset, split)]
    key_parts = (key.partition("_") for key in metrics)
    names = dict.fromkeys(name for split, _, name in key_parts if split in _SPLITS)
    rows = [[title_of(name), *(metrics.get(f"{x}_{name}") for x in splits)] for name in names]
    if rows:
        document.table(["", *splits], rows)
    if options.distillation:
        document.table(*comparison.table(metrics))
        document.text(comparison.summary(metrics))
    if report is not None:
        images = f"{report.examples:,} {'test' if dataset.test else 'validation'} images"
        document.text(f"The sections after the curves are about the {images}.")
        if interval := getattr(report, "accuracy_interval", None):
            document.text(
                "The 95% interval of their accuracy is {:.3f} to {:.3f}.".format(*interval)
            )
    for curve in curves:
        document.figure(curve, "A measure of each epoch")
    if report is not None:
        report.add_to(document)
    elif predictions:
        document.heading(
            "Predictions for training images" if options.procedure.task else "Examples"
        )
        document.figure(predictions, "Images with the model's predictions")

    document.heading("The data")
    document.code(str(dataset))
    document.heading("The recipe")
    document.code(str(recipe))
    return str(document)
