"""The scaling study: accuracy against training compute and against the amount of data."""

import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import keras

from keras_vit import data, plotting, training
from keras_vit.checkpoints import PRESETS
from keras_vit.config import ViTConfig, checks
from keras_vit.data import hold_out
from keras_vit.evaluation.compute import multiply_adds
from keras_vit.models import ImageModel
from keras_vit.plotting import Figure
from keras_vit.training import RunFolder, is_self_supervised

Row = dict[str, Any]
_COLOURS = {"ViT": "tab:blue", "hybrid": "tab:orange", "BiT": "tab:gray"}


def scaling_study(
    models: Sequence[Any] | Mapping[str, Any],
    dataset: data.Dataset | str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    fractions: Sequence[float] = (1.0,),
    recipe: str | training.Recipe = "pretrain_imagenet",
    seed: int = 0,
    verbose: int | str = "auto",
    **overrides: Any,
) -> list[Row]:
    """Trains each model on each fraction of the data. Called again, it resumes.

    It writes `scaling.png`, `scaling.json` and a run folder for each result.

    Args:
        models: A list, or a dict by name. A preset is built as the recipe says. A `ViT` or a
            `BiT`, or a checkpoint's path, is copied as it is and given a new head.
        dataset: The result of `data.load`, or anything that it takes.
        output: The study's folder.
        fractions: Shares of each class of the training split. Each contains the smaller ones.
        recipe: As for `training.train`.
        seed: As for `training.train`. It also draws the fractions.
        verbose: As for `training.train`.
        **overrides: Fields of the recipe to change.

    Returns:
        For each result, its `model`, `family`, `parameters`, `multiply_adds`, `fraction`,
        `images`, `accuracy` and `training_flops`. The last is the paper's: 6 × multiply-adds ×
        images seen. Accuracy is on the test split, or on the validation split without one.

    Example:
        >>> scaling_study(["vit_s32", "vit_r26_s32", "bit_r50x1"], "imagenette", "runs/scaling",
        ...               fractions=[0.1, 1], epochs=30, warmup=0.1)  # doctest: +SKIP
    """
    recipe = training.get_recipe(recipe, **overrides)
    fractions = sorted({checks.positive("fractions", fraction, 1) for fraction in fractions})
    named = _named(models)
    if is_self_supervised(recipe) or not fractions:
        raise ValueError("A scaling study needs a supervised recipe, and at least one fraction.")
    starts = {name: _start(model) for name, model in named.items()}
    dataset = dataset if isinstance(dataset, data.Dataset) else data.load(dataset)
    if dataset.train is None or not (dataset.test or dataset.validation):
        raise ValueError(f"{dataset.name} needs a training split, and a test or validation split.")
    # The recipe's architecture describes its own model, and applies here to presets alone.
    as_it_is = dataclasses.replace(recipe, architecture={}, image_size=None)

    rows = []
    with RunFolder(output) as folder:
        folder.check_free("scaling.json", "scaling.png")
        folder.remove("scaling.png")  # It would no longer show what the other file says.
        for fraction in fractions:
            share = hold_out(dataset.train, fraction, seed)[1] if fraction < 1 else dataset.train
            part = dataclasses.replace(dataset, train=share, full_train=None)
            for name, start in starts.items():
                path, own = folder.path / f"{_as_file_name(name)}_{fraction:g}", recipe
                if isinstance(start, ImageModel):
                    keras.utils.set_random_seed(seed)
                    start, own = _copy(start, dataset.class_names, recipe), as_it_is
                run = training.train(start, part, own, path, seed=seed, verbose=verbose)
                rows.append({"model": name, "fraction": fraction, **_result(run, part, own)})
                folder.write_json("scaling.json", rows)
        folder.write("scaling.png", plot_scaling(rows).savefig)
    return rows


def _named(models: Any) -> dict[str, Any]:
    if isinstance(models, str) or not models:
        raise ValueError(f"`models` must be a list or a dict of models. Received {models!r}.")
    if not isinstance(models, Mapping):
        names = [
            m.name if isinstance(m, keras.Model) else str(m).removesuffix(".keras") for m in models
        ]
        short = [os.path.basename(name) for name in names]
        pairs = list(zip(short if len(set(short)) == len(short) else names, models, strict=True))
    else:
        pairs = list(models.items())
    if len({_as_file_name(name) for name, _ in pairs}) < len(pairs):
        raise ValueError("Two of the models have the same name. Pass a dict of models by name.")
    return dict(pairs)


def _as_file_name(name: str) -> str:
    return re.sub(r"[^\w+.-]+", "_", name).strip("._").lower()


def _start(model: Any) -> Any:
    """Returns a preset's name or a model, having checked that its compute can be counted."""
    if isinstance(model, str) and model in PRESETS:
        return model
    model = model if isinstance(model, keras.Model) else ImageModel.from_preset(model)
    multiply_adds(model)
    return model


def _copy(model: ImageModel, class_names: list[str], recipe: training.Recipe) -> ImageModel:
    # A sigmoid loss needs its head's bias, whatever the architecture.
    bias = recipe.architecture.get("head_bias", 0.0)
    return model.reconfigure(
        class_names=class_names, task=None, head_bias=bias, image_size=recipe.image_size
    )


def _result(run: training.Run, dataset: data.Dataset, recipe: training.Recipe) -> Row:
    config = run.model.config
    family = ("hybrid" if config.stem else "ViT") if isinstance(config, ViTConfig) else "BiT"
    flops, before = 0, 0
    for updates, height in zip(run.history["updates"], run.history["image_size"], strict=True):
        size = next((size for size in recipe.curriculum if size[0] == height), config.image_size)
        cost = multiply_adds(config.replace(image_size=size))
        seen = (updates - before) * recipe.batch_size
        seen = min(seen, len(dataset.train or ())) if recipe.epochs else seen
        flops, before = flops + 6 * cost * seen, updates
    return {
        "family": family,
        "parameters": run.model.count_params(),
        "multiply_adds": multiply_adds(config),
        "images": len(dataset.train or ()),
        "training_flops": flops,
        "accuracy": run.metrics.get("test_accuracy", run.metrics.get("validation_accuracy")),
    }


def plot_scaling(rows: Sequence[Row]) -> Figure:
    """Draws the results of `scaling_study` against compute and against data, a line a model.

    Example:
        >>> row = {"model": "B/16", "family": "ViT", "images": 1000, "training_flops": 1e15,
        ...        "accuracy": 0.5}
        >>> [ax.get_xlabel() for ax in plot_scaling([row]).axes]
        ['training compute (FLOPs)', 'training images']
    """
    figure, axes = plotting.panels(2, 2, 5, 3.9)
    labels = {"training_flops": "training compute (FLOPs)", "images": "training images"}
    families = {row["model"]: row["family"] for row in rows}
    for ax, (key, label) in zip(axes, labels.items(), strict=True):
        for name, family in families.items():
            rank = [other for other in families if families[other] == family].index(name)
            points = sorted((row[key], row["accuracy"]) for row in rows if row["model"] == name)
            style = {"marker": "os^Dv"[rank % 5], "linestyle": ("--", "-", ":", "-.")[rank % 4]}
            ax.plot(*zip(*points, strict=True), color=_COLOURS[family], markersize=5, **style)
        ax.set(xscale="log", xlabel=label, ylabel="accuracy")
        ax.grid(alpha=0.3)
    sizes = sorted({row["images"] for row in rows})
    axes[1].set_xticks(sizes, [f"{size:,}" for size in sizes])
    axes[1].set_xticks([], minor=True)
    for text in figure.legend(
        axes[0].lines, list(families), loc="outside right center"
    ).get_texts():
        text.set_parse_math(False)
    return figure
