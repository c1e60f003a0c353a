"""`training.train`: a recipe from start to report, in a folder that it can resume from."""

import contextlib
import dataclasses
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_vit import data
from keras_vit.backend import Plan, replicas
from keras_vit.checkpoints import USUAL_RATES, fine_tuning_rates
from keras_vit.config import checks, warn
from keras_vit.data import SAMPLE, fingerprint, is_sample
from keras_vit.images import pictures
from keras_vit.models import ImageModel, weights
from keras_vit.training import probe, sweep
from keras_vit.training.catalog import get_recipe
from keras_vit.training.loop import Loop, Options
from keras_vit.training.recipe import Recipe
from keras_vit.training.start import Start, starting_model
from keras_vit.training.store import CHECKPOINT, HISTORY, METRICS, MODEL, SKIPPED, RunFolder

# The sample is there for a quick trial, and its 28-pixel images gain little from more.
_QUICK = {"image_size": 64, "epochs": 2}


@dataclasses.dataclass(frozen=True)
class Run:
    """What `train` returns.

    Attributes:
        model: The model, with the weights of its best epoch.
        metrics: The content of `metrics.json`.
        history: Each logged value for each epoch.
        output: The run's folder, if it has one.

    Example:
        >>> run = train("vit_b16", "sample", output="runs/demo")  # doctest: +SKIP
        >>> run.metrics["test_accuracy"]  # doctest: +SKIP
    """

    model: ImageModel
    metrics: dict[str, Any]
    history: dict[str, list[Any]] = dataclasses.field(repr=False)
    output: Path | None


def train(
    model: Start = None,
    dataset: data.Dataset | str | os.PathLike[str] = SAMPLE,
    recipe: str | Recipe = "finetune",
    output: str | os.PathLike[str] | None = None,
    *,
    seed: int = 0,
    callbacks: Sequence[keras.callbacks.Callback] | None = None,
    checkpoint_minutes: float = 10,
    steps_per_execution: int | None = None,
    jit_compile: bool | str = "auto",
    verbose: int | str = "auto",
    **overrides: Any,
) -> Run:
    """Trains by a recipe, keeps the best epoch and tests it. Called again, it resumes.

    The run uses all the devices, as `setup_devices` would choose them. It leaves Keras's global
    settings as they were, and keeps any distribution or precision that is already set.

    Args:
        model: A `ViT` or a `BiT`, which is trained in place; anything that `from_preset`
            takes, which gets the recipe's architecture and a head for the data; or `None`
            for the recipe's own model.
        dataset: The result of `data.load`, or anything that it takes.
        recipe: A name from `list_recipes()`, or a `Recipe`.
        output: The folder for the model, the metrics, the settings, the history and the
            pictures. With `None`, nothing is kept on disk.
        seed: Decides new weights, the data's order, augmentation and dropout.
        callbacks: Keras callbacks.
        checkpoint_minutes: The longest time between checkpoints. Each epoch ends with one too.
        steps_per_execution: As in `compile`. Defaults to 16 on a TPU, and to 1 elsewhere.
        jit_compile: As in `compile`. On PyTorch, `True` turns on `torch.compile`.
        verbose: 0 is silent, 1 shows a progress bar and 2 a line for each epoch. "auto" is 1
            in a terminal or a notebook, and 2 elsewhere.
        **overrides: Fields of the recipe to change, such as `epochs=3`.

    Example:
        >>> run = train(None, "sample", "cifar", steps=2, batch_size=8, verbose=0)
        >>> sorted(run.history)[:3]
        ['accuracy', 'image_size', 'learning_rate']
    """
    plan = Plan.for_run(model)  # First, since JAX must join a cluster before it computes.
    if output is None and plan.devices.hosts > 1:
        raise ValueError("A run on several hosts needs `output`: a folder that they all share.")
    if steps_per_execution is None:
        steps_per_execution = 16 if plan.devices.platform == "tpu" else 1
    steps_per_execution = checks.integer("steps_per_execution", steps_per_execution)
    options = Options(
        checks.integer("seed", seed, 0),
        list(callbacks or ()),
        checks.number("checkpoint_minutes", checkpoint_minutes, 0),
        0 if replicas.hosts()[0] else _verbosity(verbose),
        plan,
        {"steps_per_execution": steps_per_execution, "jit_compile": jit_compile},
    )
    is_default = recipe == "finetune" and model is None and "preset" not in overrides
    recipe = get_recipe(recipe, **overrides)
    folder = None if output is None else RunFolder(output)
    dataset = dataset if isinstance(dataset, data.Dataset) else data.load(dataset)
    if is_default and is_sample(dataset):
        recipe = get_recipe().replace(**_QUICK).replace(**overrides)
    if isinstance(model, ImageModel):
        recipe = recipe._for_preset(model.config.source)
    else:
        recipe = recipe._for_preset(recipe.preset if model is None else str(model))

    keras.utils.set_random_seed(seed)
    model = starting_model(model, dataset, recipe)
    plan.adopt(model)
    if model.config.multi_label and recipe.loss == "softmax":
        recipe = recipe.replace(loss="sigmoid")
    with contextlib.ExitStack() as stack:
        place = folder or RunFolder(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(place)
        open_rates = recipe._open_rates()
        rates = fine_tuning_rates(model.config) | _earlier_rates(place)
        recipe = recipe.replace(**{name: rates[name] for name in open_rates})
        place.claim(_settings(model, dataset, recipe, seed), notes={"default_rates": open_rates})
        if dataset.skipped:
            place.write_json(SKIPPED, dataset.skipped)
        if place.has(METRICS):
            options.say(f"The run in {place.path} is already complete.")
            _load_best(model, place)
        else:
            options.say(str(plan))
            with plan.scope():
                _carry_out(model, dataset, recipe, place, options)
        model.compile()  # The run's own optimiser has decayed to a rate of zero.
        place.change(lambda: (place.path / CHECKPOINT).unlink(missing_ok=True))
        metrics, history = place.read_json(METRICS), place.read_json(HISTORY)
        _warn_near_chance(dataset, metrics, history)
        return Run(model, metrics, history, folder.path if folder else None)


def _earlier_rates(folder: RunFolder) -> dict[str, Any]:
    """Returns the default rates that the folder's run began under, and so resumes with."""
    if not folder.has_work():
        return {}
    saved = folder.settings()
    recipe = saved.get("recipe", {})
    # Where a record does not say which were defaults, every checkpoint had the usual ones.
    usual = [name for name, rate in USUAL_RATES.items() if recipe.get(name) == rate]
    return {name: recipe[name] for name in saved.get("default_rates", usual)}


def _warn_near_chance(
    dataset: data.Dataset, metrics: dict[str, Any], history: dict[str, list[Any]]
) -> None:
    measured = [
        (metrics.get("test_accuracy"), dataset.test),
        (metrics.get("validation_accuracy"), dataset.validation),
        (history.get("accuracy", [None])[-1], dataset.train),
    ]
    accuracy, split = next((pair for pair in measured if pair[0] is not None), (None, None))
    if split is None or split.labels is None or replicas.hosts()[0]:
        return
    chance = np.unique(split.labels, axis=0, return_counts=True)[1].max() / len(split)
    # The margin is 7.5 points for two classes, 12 for ten and 2 for a thousand.
    if accuracy < chance + min(0.15 * (1 - chance), chance + 0.02):
        warn(
            f"The run ends at an accuracy of {accuracy:.3f}, which is near chance: always giving "
            f"the commonest answer scores {chance:.3f}. In a new folder, try the recipe "
            '"linear_probe". If that learns, fine-tune with more epochs, or with a tenth of '
            f"the `learning_rate` of {metrics['learning_rate']:g}. If it does not, check that the "
            "labels belong to their images and that the pixels run from 0 to 255."
        )


def _verbosity(verbose: int | str) -> int:
    if verbose == "auto":
        return 1 if sys.stdout.isatty() or "ipykernel" in sys.modules else 2
    if verbose not in (0, 1, 2):
        raise ValueError(f'`verbose` must be 0, 1, 2 or "auto". Received {verbose!r}.')
    return int(verbose)


def _settings(
    model: ImageModel, dataset: data.Dataset, recipe: Recipe, seed: int
) -> dict[str, Any]:
    """Everything that decides the result, and so must be the same when a run is resumed."""
    splits = {"train": dataset.train, "validation": dataset.validation, "test": dataset.test}
    config = model.config.to_dict()
    del config["family"]  # It has become the recipe's rates.
    if isinstance(config.get("stem"), dict) and "class_name" in config["stem"]:
        config["stem"] = f"A Keras model of {model.config.stem.count_params()} weights"  # type: ignore[attr-defined]
    fields = recipe._deciding()
    for key in ("preset", "load_weights", "architecture", "image_size", "by_preset"):
        del fields[key]  # These have become the model's own settings.
    return {
        "recipe": fields,
        "seed": seed,
        "data": {name: fingerprint(split) for name, split in splits.items()},
        "model": {
            "class": type(model).__name__,
            "dtype": model.dtype_policy.name,
            "starting_weights": model._origin,
            "frozen": weights.frozen(model),
            **config,
        },
    }


def _carry_out(
    model: ImageModel, dataset: data.Dataset, recipe: Recipe, folder: RunFolder, options: Options
) -> None:
    split, validation = dataset.train, dataset.validation
    assert split is not None
    if isinstance(recipe.learning_rate, tuple):
        if dataset.full_train is not None:  # The paper's final runs use all the training data.
            split, validation = dataset.full_train, None
        recipe = recipe.replace(
            learning_rate=sweep.best_rate(model, split, recipe, folder, options)
        )

    batch_size = recipe.batch_size // recipe.accumulation
    options.say(
        f"Training {model.config.source or 'a new ' + type(model).__name__} "
        f"({model.count_params():,} weights) on {len(split):,} images of {dataset.name} at "
        f"{'x'.join(map(str, model.image_size))}."
    )
    if recipe.linear_probe:
        progress = probe.train(model, split, validation, recipe, folder, options)
    else:
        progress = Loop(model, split, validation, recipe, folder, options).run()
    _load_best(model, folder)

    assert progress.best_epoch is not None
    best = progress.history[progress.best_epoch - 1]
    metrics = {
        "epochs": progress.epoch,
        "best_epoch": progress.best_epoch,
        "learning_rate": recipe.learning_rate,
        "seconds": round(progress.seconds, 1),
        **{f"validation_{key[4:]}": value for key, value in best.items() if key.startswith("val_")},
    }
    if recipe.loss != "masked":
        model = options.plan.place(model)
        model.compile()  # This also frees the run's optimiser, twice the model's memory.
        if dataset.test is not None:
            batches = data.prepare(dataset.test, model, batch_size)
            tested = model.evaluate(batches, verbose=options.verbose == 1, return_dict=True)
            metrics |= {f"test_{key}": value for key, value in tested.items()}
            metrics["test_examples"] = len(dataset.test)
        shown = pictures.predictions(model, dataset.test or validation or split)
        folder.write("predictions.png", shown.savefig)
    folder.write("curves.png", pictures.curves(progress.by_key()).savefig)
    folder.write_json(HISTORY, progress.by_key())
    folder.write_json(METRICS, metrics)  # Last, because it marks the run as complete.


def _load_best(model: ImageModel, folder: RunFolder) -> None:
    if not folder.has(MODEL):
        raise FileNotFoundError(f"The run in {folder.path} has lost its {MODEL}. Use a new folder.")
    with replicas.on_host():
        best = ImageModel.from_preset(folder.path / MODEL).get_weights()
    model.set_weights(best)
