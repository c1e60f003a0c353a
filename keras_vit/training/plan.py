"""A run's plan: what it trains, on which split and by which recipe.

`settings.py` adds the learning rates and the pixel range, which depend on the built model, and
stores the plan in the run's folder. The same call later takes the stored value of all that was left
to a default, so the run ends as it would have under its own release.
"""

import dataclasses
import json
from typing import Any

import numpy as np

from keras_vit import data, migrations
from keras_vit.checkpoints import PRESETS, PresetName
from keras_vit.config import checks
from keras_vit.data import (
    SPLITS,
    TARGETS,
    Classes,
    Dataset,
    ImageFiles,
    Provenance,
    Split,
    is_sample,
)
from keras_vit.models import ImageModel
from keras_vit.training.build import (
    Start,
    check_built_as_asked,
    choose_procedure,
    disambiguate_preset,
    is_random,
)
from keras_vit.training.distillation.inputs import (
    DistillationInputs,
    distillation_inputs,
    distillation_recipe,
)
from keras_vit.training.named_recipes import get_recipe
from keras_vit.training.procedures.base import Procedure
from keras_vit.training.procedures.pretraining import unwrap_autoencoder
from keras_vit.training.provenance import provenance_of
from keras_vit.training.recipe import MEMORY_FIELDS, Recipe, for_preset, is_self_supervised
from keras_vit.training.run_folder import RunFolder
from keras_vit.training.stored_split import leading_settings, own_settings, split_for_run

# The sample is there for a quick trial, and its 28-pixel images gain little from more.
_SAMPLE_OVERRIDES = {"image_size": 112, "epochs": 3}
# The fields of a recipe that say how the model is built.
MODEL_FIELDS = ("preset", "load_weights", "architecture", "image_size")
# The preprocessing settings that a preset or the data decides, where the recipe does not.
_INPUT = ("image_size", "mean", "std", "interpolation", "crop_fraction", "stretch_before_crop")


@dataclasses.dataclass(frozen=True)
class RunPlan:
    """All that decides a run's result.

    Attributes:
        start: The user's model, or the name to build one from, or `None` for the recipe's.
        request: What the user asked for, as JSON values. All else was left to defaults.
        earlier: What the starting model and the teacher have trained on.
        is_format_1: Whether it, or its first fold, began under a release that stored no plan.
    """

    start: Start
    dataset: Dataset
    recipe: Recipe
    seed: int
    procedure: Procedure
    distillation: DistillationInputs | None
    request: dict[str, Any]
    earlier: Provenance
    is_format_1: bool = False

    def record(self) -> dict[str, Any]:
        """Returns the part of the plan that `settings.json` stores without comparing it."""
        names = () if isinstance(self.start, ImageModel) else MODEL_FIELDS  # It is not rebuilt.
        fields = self.recipe.to_dict()
        model = {name: fields[name] for name in names if name != "preset" or self.start is None}
        return {"request": self.request, "model": model}


def plan_run(
    model: Any,
    dataset: Any,
    recipe: str | Recipe,
    overrides: dict[str, Any],
    seed: int,
    teacher: Any = None,
    unlabelled: Any = None,
    folder: RunFolder | None = None,
) -> RunPlan:
    """Resolves the arguments of `train`. If the folder holds a run, uses its stored defaults."""
    # Validate the options first, because scanning the data can take minutes.
    checks.integer("seed", seed, 0)
    recipe = distillation_recipe(recipe, overrides, teacher is not None)
    output = folder.path if folder else None
    given = disambiguate_preset(model, output)
    start, recipe, overrides = unwrap_autoencoder(given, recipe, overrides)
    request = {
        "model": None if start is None else "given",
        "recipe": recipe if isinstance(recipe, str) else None,
        "overrides": sorted(overrides.keys() - set(MEMORY_FIELDS)),
        "architecture": sorted(overrides.get("architecture") or ()),
    }

    if not isinstance(dataset, Dataset):
        has_own_task = isinstance(start, ImageModel) and not start.config.is_classifier
        dataset = data.load(dataset, task=start.config.task if has_own_task else None)
    distillation = distillation_inputs(dataset, teacher, unlabelled)
    recipe, procedure = resolve_recipe(start, dataset, recipe, overrides, distillation)
    checkpoint = start or disambiguate_preset(recipe.preset, output)
    learns_from = [
        None if is_random(start, recipe) else checkpoint,
        distillation and distillation.teacher.model,
    ]
    earlier = provenance_of(learns_from, dataset.division.given.values())
    dataset = split_for_run(dataset, earlier, folder)
    plan = RunPlan(start, dataset, recipe, seed, procedure, distillation, request, earlier)
    if folder is not None:
        plan = _with_stored_plan(plan, folder, overrides)

    if plan.recipe.preset in PRESETS:  # Do not mistake a folder of that name for the preset.
        name = disambiguate_preset(plan.recipe.preset, output)
        recipe = plan.recipe.replace(preset=name if "preset" in overrides else PresetName(name))
        plan = dataclasses.replace(plan, recipe=recipe)
    # `given` differs from `start` for an autoencoder, whose decoder is always taken over.
    is_from_scratch = given is start and is_random(start, plan.recipe)
    if not is_from_scratch:
        procedure.start_from(given or plan.recipe.preset)
    return plan


def resolve_recipe(
    start: Start,
    dataset: Dataset,
    recipe: str | Recipe,
    overrides: dict[str, Any],
    distillation: DistillationInputs | None,
) -> tuple[Recipe, Procedure]:
    """Returns the recipe for this model and this data, and the procedure that it asks for."""
    if recipe == "finetune" and start is None and "preset" not in overrides and is_sample(dataset):
        recipe = get_recipe(recipe, **_SAMPLE_OVERRIDES)
    name = recipe if isinstance(recipe, str) else None
    recipe = get_recipe(recipe, **overrides)
    if isinstance(start, ImageModel):
        check_built_as_asked(start, recipe, overrides)
        preset: Any = start.config.source
    else:
        preset = start or recipe.preset
    recipe = for_preset(recipe, preset and str(preset), is_random(start, recipe))

    procedure = choose_procedure(start, dataset, recipe)
    class_names = dataset.class_names
    if distillation is not None:
        recipe, procedure = distillation.for_student(start, dataset, recipe, procedure)
        class_names = class_names or list(distillation.teacher.config.class_names or ())
    user_fields = {*overrides, "epochs"} if "steps" in overrides else set(overrides)
    recipe = procedure.adjust_recipe(recipe, name, user_fields)

    if recipe.adapt_augment and not is_self_supervised(recipe):
        target_type = TARGETS[procedure.task.name if procedure.task else "classification"]
        steps = target_type.safe_steps(recipe.augment, class_names)
        recipe = recipe.replace(augment=steps, adapt_augment=True)
    if recipe.monitor is not None:
        checks.choice("monitor", recipe.monitor, dict.fromkeys(("loss", *procedure.monitors)))
    return recipe, procedure


def splits_for_recipe(dataset: Dataset, recipe: Recipe) -> Dataset:
    """After a sweep the paper trains on the held-out images too, which leaves no validation."""
    if not isinstance(recipe.learning_rate, tuple) or dataset.full_train is None:
        return dataset
    return dataclasses.replace(dataset, train=dataset.full_train, validation=None, full_train=None)


def _with_stored_plan(plan: RunPlan, folder: RunFolder, overrides: dict[str, Any]) -> RunPlan:
    """Returns the plan with the defaults that the folder's run began with."""
    dataset = plan.dataset
    names = migrations.class_order(own_settings(folder), dataset.class_names)
    if names != dataset.class_names:
        dataset = _with_class_order(plan.start, dataset, names)

    saved = leading_settings(folder)
    recipe = plan.recipe
    has_floats = bool(dataset.train and dataset.train.images.extremes(True))
    if saved.get("plan", {}).get("request") == plan.request and plan.request["recipe"]:
        recipe = _stored_recipe(plan, saved, overrides)
    elif rules := migrations.input_rules(saved, has_floats):
        recipe = _format_1_recipe(plan, saved, rules)
    is_format_1 = migrations.has_no_plan(saved)
    return dataclasses.replace(plan, dataset=dataset, recipe=recipe, is_format_1=is_format_1)


def _stored_recipe(plan: RunPlan, saved: dict[str, Any], overrides: dict[str, Any]) -> Recipe:
    """Returns the recipe with the stored value of each field that was left to its default.

    The user's own fields keep their new values, so that `RunFolder.claim` refuses a change.
    """
    stored = saved["recipe"] | saved["plan"]["model"]
    user_fields = set(overrides)
    if user_fields & {"epochs", "steps"}:  # Setting one clears the other.
        user_fields |= {"epochs", "steps"}
    current = json.loads(json.dumps(plan.recipe.to_dict()))
    fields = {k: v for k, v in stored.items() if k not in user_fields and v != current.get(k, v)}
    recipe = plan.recipe.replace(**fields)
    if isinstance(plan.start, ImageModel):  # A model object is not rebuilt.
        return recipe
    # A preset's preprocessing is a default. That of the user's checkpoint is theirs to change.
    is_preset = (plan.start or recipe.preset) in PRESETS
    inputs = {name: saved["model"][name] for name in (_INPUT if is_preset else ["image_size"])}
    requested = {name: plan.recipe.architecture[name] for name in plan.request["architecture"]}
    return dataclasses.replace(recipe, architecture=inputs | stored["architecture"] | requested)


def _format_1_recipe(plan: RunPlan, saved: dict[str, Any], rules: dict[str, Any]) -> Recipe:
    """Restores the defaults of a run that stored no plan. A model is changed in place."""
    former = migrations.former_defaults(plan.recipe.to_dict(), saved)
    stated = plan.request["overrides"]
    recipe = plan.recipe.replace(**{k: v for k, v in former.items() if k not in stated})
    if isinstance(plan.start, ImageModel):
        plan.start.config = plan.start.config.replace(**rules)
    else:
        rules = rules | {name: saved["model"][name] for name in ("image_size", "mean", "std")}
        recipe = recipe.replace(architecture=rules | dict(recipe.architecture))
    return recipe.replace(augment=saved["recipe"]["augment"]) if recipe.adapt_augment else recipe


def _with_class_order(start: Start, dataset: Dataset, names: list[str]) -> Dataset:
    """Renumbers the classes, and those of a model object that was built for this data."""
    if isinstance(start, ImageModel) and start.class_names:
        if start.class_names != dataset.class_names:
            return dataset
        start.config = start.config.replace(class_names=names)
    new_label = np.array([names.index(name) for name in dataset.class_names])
    changes: dict[str, Any] = {}
    for name in (*SPLITS, "full_train"):
        split = getattr(dataset, name)
        if split and isinstance(split.images, ImageFiles):
            changes[name] = Split(split.images, Classes(new_label[split.labels], names))
    return dataclasses.replace(dataset, class_names=names, **changes)
