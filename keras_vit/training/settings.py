"""A run's `settings.json`: recorded when it begins, and compared when it resumes."""

import dataclasses
from typing import Any

import keras

from keras_vit import migrations
from keras_vit.checkpoints import USUAL_RATES, fine_tuning_rates
from keras_vit.config import ModelConfig, create, fields_of
from keras_vit.data import SPLITS, pipeline
from keras_vit.models import ImageModel, saved_precision, state_of, weights
from keras_vit.training import image_size, manifest, provenance
from keras_vit.training.options import Options
from keras_vit.training.plan import MODEL_FIELDS, RunPlan, splits_for_recipe
from keras_vit.training.recipe import Recipe, checkpoint_rate_fields, deciding_fields
from keras_vit.training.run_folder import RunFolder


def claim_run_folder(
    folder: RunFolder, plan: RunPlan, model: ImageModel, options: Options
) -> RunPlan:
    """Records the plan, or refuses a folder that holds another run.

    Returns the plan with the checkpoint's default learning rates, and without unreadable images.
    """
    recipe, dataset, distillation = plan.recipe, plan.dataset, plan.distillation
    stored = folder.settings() if folder.has_work() else {}
    if not model.config.pixel_range:  # The image that decided it may be unreadable by now.
        model.config = model.config.replace(pixel_range=stored.get("model", {}).get("pixel_range"))
    pipeline.adopt_range(model, dataset.train)
    if stored:
        options.placement.resume_in(stored.get("precision"))
    default_fields = checkpoint_rate_fields(recipe)
    # Take all of a family's rates or none: DINOv2's `head_rate` suits only its low learning rate.
    rates = fine_tuning_rates(model.config) if "learning_rate" in default_fields else USUAL_RATES
    rates = rates | migrations.default_rates(stored, USUAL_RATES)
    recipe = recipe.replace(**{name: rates[name] for name in default_fields})
    if "curriculum" in recipe.checkpoint_decides:
        # Validation is at its worst after the small images, and would stop the run there.
        may_stop = any(isinstance(x, keras.callbacks.EarlyStopping) for x in options.callbacks)
        small_first = (
            () if recipe.linear_probe or may_stop else image_size.small_first(model.config)
        )
        recipe = recipe.replace(curriculum=stored.get("recipe", {}).get("curriculum", small_first))

    original = manifest.stored_dataset(folder, dataset)
    dataset = original or dataset
    digests: dict[str, Any] = {"data": dict.fromkeys(SPLITS), "pictures": dict.fromkeys(SPLITS)}
    for name, split in dataset.splits.items():
        digests["data"][name] = split.fingerprint()
        digests["pictures"][name] = split.content_digest()
    if original and dataset.skipped:  # The digests differ, but the manifest matched each image.
        digests |= {key: stored[key] for key in digests if key in stored}
    settings = {
        "recipe": _recipe_record(recipe),
        "seed": plan.seed,
        **digests,
        **(distillation.record(folder) if distillation else {}),
        "model": {
            "class": type(model).__name__,
            "dtype": saved_precision(model),
            "starting_weights": state_of(model).origin,
            "frozen": weights.frozen(model),
            **_model_record(model.config),
        },
    }

    def migrate(saved: dict[str, Any]) -> dict[str, Any]:
        saved = migrations.run_settings(saved, digests["pictures"], model.config.float_range)
        return _with_new_defaults(saved, model.config)

    precision = options.placement.devices.precision
    notes = {"plan": plan.record(), "default_rates": default_fields, "precision": precision}
    folder.claim(settings, migrate, notes=notes)
    if original is None:
        manifest.record(folder, dataset)
    splits = splits_for_recipe(dataset, recipe)
    pool = splits.train
    assert pool is not None
    if distillation:
        distillation.begin(folder, dataset, plan.earlier, plan.is_format_1, options.say)
        pool = distillation.pool(pool)
    state_of(model).provenance = provenance.record(folder, plan.earlier, splits, pool)
    return dataclasses.replace(plan, recipe=recipe, dataset=dataset)


def _with_new_defaults(saved: dict[str, Any], config: Any) -> dict[str, Any]:
    """Rebuilds a saved run's records, so that settings added since then get their defaults."""
    model = saved["model"]
    fields = {key: value for key, value in model.items() if key in fields_of(config)}
    described = {}
    if isinstance(model.get("stem"), str):  # A Keras stem is stored only as a description.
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
    del record["family"]  # It only chooses the learning rates, which the recipe records.
    if isinstance(stem := getattr(config, "stem", None), keras.Model):
        record["stem"] = f"A Keras model of {stem.count_params()} weights"
    return record
