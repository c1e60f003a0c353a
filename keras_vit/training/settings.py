"""A run's `settings.json`: recorded when it begins, and compared when it resumes."""

import dataclasses
from typing import Any

import keras

from keras_vit import migrations
from keras_vit.checkpoints import USUAL_RATES, fine_tuning_rates
from keras_vit.config import ModelConfig, create, fields_of
from keras_vit.data import (
    SPLITS,
    pipeline,
)
from keras_vit.models import ImageModel, saved_precision, state_of, weights
from keras_vit.training import manifest
from keras_vit.training.options import Options
from keras_vit.training.plan import MODEL_FIELDS, RunPlan
from keras_vit.training.recipe import (
    Recipe,
    deciding_fields,
    open_rates,
)
from keras_vit.training.run_folder import RunFolder


def claim_run_folder(
    folder: RunFolder, plan: RunPlan, model: ImageModel, options: Options
) -> RunPlan:
    """Records the plan, or refuses a folder that holds another run.

    Returns the plan with the model's default rates, and without images that have gone bad.
    """
    recipe, dataset, distillation = plan.recipe, plan.dataset, plan.distillation
    earlier = folder.settings() if folder.has_work() else {}
    if not model.config.pixel_range:  # The file that decided it may have gone bad since.
        model.config = model.config.replace(pixel_range=earlier.get("model", {}).get("pixel_range"))
    pipeline.adopt_range(model, dataset.train)
    if earlier:
        options.placement.resume_in(earlier.get("precision"))
    left_open = open_rates(recipe)
    # A family's rates are a set: DINOv2's head rate suits only its own low learning rate.
    rates = fine_tuning_rates(model.config) if "learning_rate" in left_open else USUAL_RATES
    rates = rates | migrations.default_rates(earlier, USUAL_RATES)
    recipe = recipe.replace(**{name: rates[name] for name in left_open})

    own = manifest.as_begun(folder, dataset)
    dataset = own or dataset
    of_data: dict[str, Any] = {"data": dict.fromkeys(SPLITS), "pictures": dict.fromkeys(SPLITS)}
    for name, split in dataset.splits.items():
        of_data["data"][name] = split.fingerprint()
        of_data["pictures"][name] = split.content_digest()
    if own and dataset.skipped:  # The manifest has vouched for it, image by image.
        of_data |= {key: earlier[key] for key in of_data if key in earlier}
    settings = {
        "recipe": _recipe_record(recipe),
        "seed": plan.seed,
        **of_data,
        **(distillation.record(folder) if distillation else {}),
        "model": {
            "class": type(model).__name__,
            "dtype": saved_precision(model),
            "starting_weights": state_of(model).origin,
            "frozen": weights.frozen(model),
            **_model_record(model.config),
        },
    }

    def as_today(saved: dict[str, Any]) -> dict[str, Any]:
        saved = migrations.run_settings(saved, of_data["pictures"], model.config.float_range)
        return _with_new_defaults(saved, model.config)

    precision = options.placement.devices.precision
    notes = {"plan": plan.record(), "default_rates": left_open, "precision": precision}
    folder.claim(settings, as_today, notes=notes)
    if own is None:
        manifest.remember(folder, dataset)
    if distillation:
        distillation.begin(folder, dataset, options.say)
    return dataclasses.replace(plan, recipe=recipe, dataset=dataset)


def _with_new_defaults(saved: dict[str, Any], config: Any) -> dict[str, Any]:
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
    in_the_model = (*MODEL_FIELDS, "by_preset")  # These have become the model's own settings.
    return {key: value for key, value in record.items() if key not in in_the_model}


def _model_record(config: ModelConfig) -> dict[str, Any]:
    record = config.to_dict()
    del record["family"]  # It has become the recipe's rates.
    if isinstance(stem := getattr(config, "stem", None), keras.Model):
        record["stem"] = f"A Keras model of {stem.count_params()} weights"
    return record
