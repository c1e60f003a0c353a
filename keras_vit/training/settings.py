"""A run's settings: resolved once, recorded in its folder, and compared when it resumes."""

from typing import Any

import keras

from keras_vit.checkpoints import USUAL_RATES, fine_tuning_rates
from keras_vit.config import ModelConfig, checks, create, fields_of, versions
from keras_vit.data import (
    SPLITS,
    TARGETS,
    Dataset,
    is_sample,
    pipeline,
)
from keras_vit.models import ImageModel, saved_precision, weights
from keras_vit.training import manifest, migrations
from keras_vit.training.build import Start, check_built_as_asked, choose_procedure, is_random
from keras_vit.training.distillation.inputs import DistillationInputs
from keras_vit.training.named_recipes import get_recipe
from keras_vit.training.options import Options
from keras_vit.training.procedures.base import Procedure
from keras_vit.training.recipe import (
    Recipe,
    deciding_fields,
    for_preset,
    is_self_supervised,
    open_rates,
)
from keras_vit.training.run_folder import RunFolder

# The sample is there for a quick trial, and its 28-pixel images gain little from more.
_QUICK = {"image_size": 64, "epochs": 2}
# These have become the model's own settings.
_IN_THE_MODEL = ("preset", "load_weights", "architecture", "image_size", "by_preset")


def resolve(
    start: Start,
    dataset: Dataset,
    recipe: str | Recipe,
    overrides: dict[str, Any],
    distillation: DistillationInputs | None,
) -> tuple[Recipe, Procedure]:
    """Returns the recipe for this model and this data, and the procedure that it asks for."""
    if recipe == "finetune" and start is None and "preset" not in overrides and is_sample(dataset):
        recipe = get_recipe(recipe, **_QUICK)
    name, recipe = recipe, get_recipe(recipe, **overrides)
    if isinstance(start, ImageModel):
        check_built_as_asked(start, recipe, overrides)
    preset = start.config.source if isinstance(start, ImageModel) else start or recipe.preset
    recipe = for_preset(recipe, preset and str(preset), is_random(start, recipe))
    procedure = choose_procedure(start, dataset, recipe)
    class_names = dataset.class_names
    if distillation is not None:
        recipe, procedure = distillation.for_student(start, dataset, recipe, procedure)
        class_names = class_names or list(distillation.teacher.config.class_names or ())
    stated = {*overrides, "epochs"} if "steps" in overrides else set(overrides)
    recipe = procedure.adjust_recipe(recipe, name if isinstance(name, str) else None, stated)
    if recipe.adapt_augment and not is_self_supervised(recipe):
        kind = TARGETS[procedure.task.name if procedure.task else "classification"]
        steps = kind.safe_steps(recipe.augment, class_names)
        recipe = recipe.replace(augment=steps, adapt_augment=True)
    if recipe.monitor is not None:
        checks.choice("monitor", recipe.monitor, dict.fromkeys(("loss", *procedure.monitors)))
    return recipe, procedure


def claim_run_folder(
    folder: RunFolder, model: ImageModel, dataset: Dataset, recipe: Recipe, options: Options
) -> tuple[Recipe, Dataset]:
    """Claims the folder. Returns the recipe with its default rates, and the run's own data."""
    plan, distillation = options.plan, options.distillation
    earlier = folder.settings() if folder.has_work() else {}
    dataset = migrations.with_earlier_split(dataset, earlier)
    dataset = migrations.with_earlier_class_order(dataset, model, earlier)
    if not model.config.pixel_range:  # The file that decided it may have gone bad since.
        model.config = model.config.replace(pixel_range=earlier.get("model", {}).get("pixel_range"))
    pipeline.adopt_range(model, dataset.train)
    if earlier:
        plan.resume_in(earlier.get("precision"))
    left_open = open_rates(recipe)
    # A family's rates are a set: DINOv2's head rate suits only its own low learning rate.
    rates = fine_tuning_rates(model.config) if "learning_rate" in left_open else USUAL_RATES
    rates = rates | migrations.earlier_rates(earlier)
    recipe = recipe.replace(**{name: rates[name] for name in left_open})

    own = manifest.as_begun(folder, dataset)
    dataset = own or dataset
    splits = {name: getattr(dataset, name) for name in SPLITS}
    of_data = {
        "data": {
            name: None if split is None else split.fingerprint() for name, split in splits.items()
        },
        "pictures": {
            name: None if split is None else split.content_digest()
            for name, split in splits.items()
        },
    }
    if own and dataset.skipped:  # The roster has vouched for it, image by image.
        of_data |= {key: earlier[key] for key in of_data if key in earlier}
    settings = {
        "recipe": _recipe_record(recipe),
        "seed": options.seed,
        **of_data,
        **(distillation.record(folder) if distillation else {}),
        "model": {
            "class": type(model).__name__,
            "dtype": saved_precision(model),
            "starting_weights": weights.origins.get(model),
            "frozen": weights.frozen(model),
            **_model_record(model.config),
        },
    }

    def as_today(saved: dict[str, Any]) -> dict[str, Any]:
        # Release 0.1.0 did not record the pictures, so they are taken on trust.
        return {"pictures": of_data["pictures"]} | _as_today(saved, model.config)

    folder.claim(
        settings, as_today, notes={"default_rates": left_open, "precision": plan.devices.precision}
    )
    if own is None:
        manifest.remember(folder, dataset)
    if distillation:
        distillation.begin(folder, dataset, options.say)
    return recipe, dataset


def _as_today(saved: dict[str, Any], config: Any) -> dict[str, Any]:
    """Builds a saved run's records again, so that each setting that they lack gets its default."""
    model = saved["model"]
    fields = {key: value for key, value in model.items() if key in fields_of(config)}
    fields.setdefault("pixel_range", versions.FULL_16_BITS)
    fields.setdefault("float_range", config.float_range)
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
