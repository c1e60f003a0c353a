"""A run on one page: what made it, how it learned, and what it gets wrong."""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from typing import Any

from keras_vit.config import counted, duration
from keras_vit.data import Dataset
from keras_vit.html import Document, cell_text
from keras_vit.models import ImageModel
from keras_vit.plotting import Figure
from keras_vit.tasks import BaseReport, title_of
from keras_vit.training.distillation import comparison
from keras_vit.training.options import Options
from keras_vit.training.procedures.supervised import NormalPatches
from keras_vit.training.recipe import Recipe
from keras_vit.training.summary import selection_note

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
    reports: Mapping[str, BaseReport],
    curves: Iterable[Figure],
    predictions: bytes,
) -> str:
    """Returns the HTML. Its details are of the test split, or else of the validation split."""
    document = Document(f"{model.config.source or 'A ' + type(model).__name__} on {dataset.name}")
    origin = f"It is that of epoch {metrics['best_epoch']} of {metrics['epochs']}."
    if recipe.linear_probe or not metrics["best_epoch"]:
        origin = "Only its head was fitted."
    is_trained = not isinstance(options.procedure, NormalPatches)
    if not is_trained:
        origin = "It keeps a bank of normal patches, and took no gradient steps."
    document.text(
        f"The model has {model.count_params():,} weights, and sees images at "
        f"{'×'.join(map(str, model.image_size))}. {origin} "
        f"Training took {duration(metrics['seconds'])}."
    )
    document.code(options.command)

    document.heading("Results")
    splits = [split for split in _SPLITS if split in reports or f"{split}_loss" in metrics]
    if splits:
        document.table(["", *splits], _result_rows(metrics, reports, splits))
    if chosen_by := metrics["epoch_chosen_by"]:
        document.text(f"The validation images {selection_note(chosen_by)}.")
    if temperature := metrics["temperature"]:
        document.text(
            f"The logits are divided by a temperature of {temperature:.3g}, which was fitted "
            "on the validation images. No image here is scored with a temperature that it fitted."
        )
    if options.distillation:
        document.table(*comparison.table(metrics))
        document.text(comparison.summary(metrics))
    if report := reports.get("test", reports.get("validation")):
        images = counted(report.examples, "test image" if dataset.test else "validation image")
        document.text(f"The tables and pictures of images are about the {images}.")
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
    if is_trained:
        document.heading("The recipe")
        document.code(str(recipe))
    return str(document)


def _result_rows(
    metrics: dict[str, Any], reports: Mapping[str, BaseReport], splits: list[str]
) -> list[list[Any]]:
    """Returns a row for each metric, and for its interval if it has one."""
    names: list[str] = []
    titles: dict[str, str] = {}
    for report in reports.values():
        names += report.METRICS
        titles |= report.TITLES
    names += [key.partition("_")[2] for key in metrics if key.partition("_")[0] in splits]
    rows = []
    for name in dict.fromkeys(names):
        values = [metrics.get(f"{split}_{name}") for split in splits]
        is_repeated = name == "loss" and "log_loss" in names  # It is the same cross-entropy.
        if is_repeated or all(value is None for value in values):
            continue
        rows.append([titles.get(name, title_of(name)), *values])
        intervals = [getattr(reports.get(split), f"{name}_interval", None) for split in splits]
        if any(intervals):
            cells = (x and " to ".join(map(cell_text, x)) for x in intervals)
            rows.append(["Its 95% interval", *cells])
    return rows
