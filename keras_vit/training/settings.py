"""A run's settings: resolved once, recorded in its folder, and compared when it resumes."""

import dataclasses
import statistics
from typing import Any

import keras
import numpy as np

from keras_vit.checkpoints import USUAL_RATES, fine_tuning_rates
from keras_vit.config import ModelConfig, checks, create, fields_of
from keras_vit.data import (
    SPLITS,
    Dataset,
    FileSplit,
    Readable,
    copy_numbers,
    drawn_by,
    fingerprint,
    first_images,
    hold_out,
    is_sample,
    pictures_digest,
)
from keras_vit.models import ImageModel, saved_precision, weights
from keras_vit.tasks import Imitation, Task
from keras_vit.training import roster
from keras_vit.training.catalog import get_recipe
from keras_vit.training.course import Course
from keras_vit.training.options import Options
from keras_vit.training.recipe import Recipe, deciding_fields, for_preset, open_rates
from keras_vit.training.start import Start, is_random, run_task
from keras_vit.training.store import RunFolder

# The sample is there for a quick trial, and its 28-pixel images gain little from more.
_QUICK = {"image_size": 64, "epochs": 2}
# These have become the model's own settings.
_IN_THE_MODEL = ("preset", "load_weights", "architecture", "image_size", "by_preset")


def resolve(
    start: Start,
    dataset: Dataset,
    recipe: str | Recipe,
    overrides: dict[str, Any],
    course: Course | None,
) -> tuple[Recipe, Task]:
    """Returns the recipe for this model and this data, and what it is to learn."""
    if recipe == "finetune" and start is None and "preset" not in overrides and is_sample(dataset):
        recipe = get_recipe(recipe, **_QUICK)
    name, recipe = recipe, get_recipe(recipe, **overrides)
    preset = start.config.source if isinstance(start, ImageModel) else start or recipe.preset
    recipe = for_preset(recipe, preset and str(preset), is_random(start, recipe))
    task = run_task(start, dataset, recipe)
    if course is not None:
        task = task if dataset.num_classes > 1 else Imitation(course.teacher.config)
        freezes = recipe.architecture.get("lora_rank") or recipe.architecture.get("frozen_blocks")
        if freezes and is_random(start, recipe):
            raise ValueError(
                "LoRA and frozen blocks would keep this student's weights random. Choose a student "
                "that has trained ones, such as `vit_ti16` (--preset)."
            )
        is_usual_student = preset == "vit_compact" and not isinstance(start, ImageModel)
        if is_usual_student and not recipe.image_size and _side_of(dataset) > 48:
            recipe = recipe.replace(image_size=64)
    usual = task.recipe_defaults(name, dataset) if isinstance(name, str) else {}
    given = {*overrides, *(["epochs"] if "steps" in overrides else [])}
    recipe = recipe.replace(**{key: value for key, value in usual.items() if key not in given})
    changes = task.recipe_changes(recipe)
    if isinstance(overrides.get("augment"), list | tuple) and "augment" in usual:
        changes.pop("augment", None)  # Even if it is spelled as the default for classes is.
    if recipe.monitor is not None:
        checks.choice("monitor", recipe.monitor, dict.fromkeys(("loss", *task.measures)))
    return recipe.replace(**changes), task


def taught(recipe: str | Recipe, overrides: dict[str, Any], has_teacher: bool) -> str | Recipe:
    """Returns the recipe as a teacher changes it, or refuses one that lacks its teacher."""
    recipe = "distill" if has_teacher and recipe == "finetune" else recipe
    given = get_recipe(recipe, **overrides)
    if not has_teacher and (given.temperature or given.fixed_targets):
        raise ValueError(
            "This recipe distils, so it needs a `teacher` (--teacher): a tuned model, its run or "
            "its export, or a SigLIP or a CLIP that classifies by the classes' names."
        )
    if has_teacher and not given.temperature:
        usual = get_recipe("distill").temperature
        recipe = get_recipe(recipe, temperature=usual, label_smoothing=0.0)
        get_recipe(recipe, **overrides)
    return recipe


def _side_of(dataset: Dataset) -> float:
    """Returns the usual shorter side of the first few training images."""
    if not isinstance(split := dataset.train, Readable):
        return 0
    return statistics.median(min(image.shape[:2]) for image in first_images(split, 9))


def settle(
    folder: RunFolder, model: ImageModel, dataset: Dataset, recipe: Recipe, options: Options
) -> tuple[Recipe, Dataset]:
    """Claims the folder. Returns the recipe with its default rates, and the run's own data."""
    plan, course = options.plan, options.course
    earlier = folder.settings() if folder.has_work() else {}
    dataset = _in_the_runs_order(_as_the_run_drew_it(dataset, earlier), model, earlier)
    if earlier:
        plan.resume_in(earlier.get("precision"))
    left_open = open_rates(recipe)
    # A family's rates are a set: DINOv2's head rate suits only its own low learning rate.
    rates = fine_tuning_rates(model.config) if "learning_rate" in left_open else USUAL_RATES
    rates = rates | _earlier_rates(earlier)
    recipe = recipe.replace(**{name: rates[name] for name in left_open})

    own = roster.as_begun(folder, dataset)
    dataset = own or dataset
    splits = {name: getattr(dataset, name) for name in SPLITS}
    of_data = {
        "data": {name: fingerprint(split) for name, split in splits.items()},
        "pictures": {name: pictures_digest(split) for name, split in splits.items()},
    }
    if own and dataset.skipped:  # The roster has vouched for it, image by image.
        of_data |= {key: earlier[key] for key in of_data if key in earlier}
    settings = {
        "recipe": _recipe_record(recipe),
        "seed": options.seed,
        **of_data,
        **(course.record(folder) if course else {}),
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
        roster.remember(folder, dataset)
    if course:
        course.begin(folder, dataset, options.say)
    return recipe, dataset


def _as_the_run_drew_it(dataset: Dataset, saved: dict[str, Any]) -> Dataset:
    """Release 0.1.0 held images out with no regard to their copies. Its runs keep that split."""
    whole = dataset.full_train
    if not saved or "pictures" in saved or whole is None or whole not in drawn_by:
        return dataset
    if copy_numbers(whole) is None:
        return dataset
    train, validation = hold_out(whole, *drawn_by[whole])
    return dataclasses.replace(dataset, train=train, validation=validation)


def _in_the_runs_order(dataset: Dataset, model: ImageModel, saved: dict[str, Any]) -> Dataset:
    """Release 0.1.0 sorted numbered folders as text, and a run that began so must end so."""
    begun, given = saved.get("model", {}).get("class_names"), dataset.class_names
    is_released = "pictures" not in saved and begun == sorted(given) and begun != given
    if not is_released or model.class_names != given:
        return dataset
    model.config = model.config.replace(class_names=begun)
    new_label = np.array([begun.index(name) for name in given])
    changes: dict[str, Any] = {}
    for name in (*SPLITS, "full_train"):
        if isinstance(split := getattr(dataset, name), FileSplit):
            changes[name] = FileSplit(split.paths, split.found, new_label[split.labels], begun)
    return dataclasses.replace(dataset, class_names=begun, **changes)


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


def _earlier_rates(saved: dict[str, Any]) -> dict[str, Any]:
    """Returns the default rates that a saved run began under, and so resumes with."""
    recipe = saved.get("recipe", {})
    # Where a record does not say which were defaults, every checkpoint had the usual ones.
    usual = [name for name, rate in USUAL_RATES.items() if recipe.get(name) == rate]
    return {name: recipe[name] for name in saved.get("default_rates", usual)}
