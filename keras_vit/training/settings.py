"""A run's settings: resolved once, recorded in its folder, and compared when it resumes."""

from typing import Any

import keras

from keras_vit.checkpoints import USUAL_RATES, fine_tuning_rates
from keras_vit.config import ModelConfig, create, fields_of
from keras_vit.data import Dataset, fingerprint, is_sample
from keras_vit.models import ImageModel, weights
from keras_vit.tasks import Task
from keras_vit.training.catalog import get_recipe
from keras_vit.training.recipe import Recipe, deciding_fields, for_preset, open_rates
from keras_vit.training.start import Start, run_task
from keras_vit.training.store import RunFolder

# The sample is there for a quick trial, and its 28-pixel images gain little from more.
_QUICK = {"image_size": 64, "epochs": 2}
# These have become the model's own settings.
_IN_THE_MODEL = ("preset", "load_weights", "architecture", "image_size", "by_preset")


def resolve(
    start: Start, dataset: Dataset, recipe: str | Recipe, overrides: dict[str, Any]
) -> tuple[Recipe, Task]:
    """Returns the recipe for this model and this data, and what it is to learn."""
    if recipe == "finetune" and start is None and "preset" not in overrides and is_sample(dataset):
        recipe = get_recipe(recipe, **_QUICK)
    recipe = get_recipe(recipe, **overrides)
    if isinstance(start, ImageModel):
        recipe = for_preset(recipe, start.config.source)
    else:
        recipe = for_preset(recipe, recipe.preset if start is None else str(start))
    task = run_task(start, dataset, recipe)
    return recipe.replace(**task.recipe_changes(recipe)), task


def settle(
    folder: RunFolder, model: ImageModel, dataset: Dataset, recipe: Recipe, seed: int
) -> Recipe:
    """Claims the folder, and returns the recipe with the rates that were left to the checkpoint."""
    left_open = open_rates(recipe)
    # A family's rates are a set: DINOv2's head rate suits only its own low learning rate.
    rates = fine_tuning_rates(model.config) if "learning_rate" in left_open else USUAL_RATES
    rates = rates | _earlier_rates(folder)
    recipe = recipe.replace(**{name: rates[name] for name in left_open})

    splits = {"train": dataset.train, "validation": dataset.validation, "test": dataset.test}
    settings = {
        "recipe": _recipe_record(recipe),
        "seed": seed,
        "data": {name: fingerprint(split) for name, split in splits.items()},
        "model": {
            "class": type(model).__name__,
            "dtype": model.dtype_policy.name,
            "starting_weights": weights.origins.get(model),
            "frozen": weights.frozen(model),
            **_model_record(model.config),
        },
    }
    folder.claim(
        settings, lambda saved: _as_today(saved, model.config), notes={"default_rates": left_open}
    )
    return recipe


def _as_today(saved: dict[str, Any], config: Any) -> dict[str, Any]:
    """Builds a saved run's records again, so that each setting that they lack gets its default."""
    model = saved["model"]
    fields = {key: value for key, value in model.items() if key in fields_of(config)}
    described = {}
    if isinstance(model.get("stem"), str):  # A Keras model, of which there is only a description.
        fields["stem"], described = config.stem, {"stem": model["stem"]}
    return saved | {
        "recipe": _recipe_record(create(Recipe, saved["recipe"])),
        "model": model | _model_record(create(type(config), fields)) | described,
    }


def _recipe_record(recipe: Recipe) -> dict[str, Any]:
    record = deciding_fields(recipe)
    return {key: value for key, value in record.items() if key not in _IN_THE_MODEL}


def _model_record(config: ModelConfig) -> dict[str, Any]:
    record = config.to_dict()
    del record["family"]  # It has become the recipe's rates.
    if isinstance(stem := getattr(config, "stem", None), keras.Model):
        record["stem"] = f"A Keras model of {stem.count_params()} weights"
    return record


def _earlier_rates(folder: RunFolder) -> dict[str, Any]:
    """Returns the default rates that the folder's run began under, and so resumes with."""
    if not folder.has_work():
        return {}
    saved = folder.settings()
    recipe = saved.get("recipe", {})
    # Where a record does not say which were defaults, every checkpoint had the usual ones.
    usual = [name for name, rate in USUAL_RATES.items() if recipe.get(name) == rate]
    return {name: recipe[name] for name in saved.get("default_rates", usual)}
