"""Opens, builds or checks the model that a run starts from."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

from keras_vit import export
from keras_vit.backend import replicas
from keras_vit.checkpoints import PRESETS, PresetName, check_unambiguous, shared_classes
from keras_vit.config import ViTConfig, WrappedConfig, check_size, fields_of, note, some, warn
from keras_vit.data import Dataset
from keras_vit.models import Ensemble, ImageModel, ViT, guards, is_run_of_folds, state_of, weights
from keras_vit.tasks import choose_task, task_of
from keras_vit.training.procedures.base import Procedure
from keras_vit.training.procedures.pretraining import PRETRAINING
from keras_vit.training.procedures.supervised import NormalPatches, Supervised
from keras_vit.training.recipe import Recipe, is_self_supervised

Start = ImageModel | str | os.PathLike[str] | None
_NO_CROP: dict[str, Any] = {"crop_fraction": None}  # A crop belongs to the checkpoint's head.


def open_model(name: str | os.PathLike[str]) -> Any:
    """Opens a preset, a checkpoint, a run, a run of folds or an export, for prediction."""
    check_unambiguous(name)
    if is_run_of_folds(name):
        return Ensemble.from_folds(name)
    return export.load(name) if export.is_export(name) else ImageModel.from_preset(name)


def is_random(start: Start, recipe: Recipe) -> bool:
    """Whether a run's model begins with weights that have never been trained."""
    if isinstance(start, ImageModel):
        # The norms' offsets start at zero, and any training moves them.
        offsets = (weight for weight in start.weights if weight.name == "beta")
        return not start.config.source and not any(replicas.to_host(x).any() for x in offsets)
    preset = recipe.preset if start is None else start
    if preset in PRESETS and PRESETS[str(preset)].address is None:
        return True
    keeps_checkpoint = preset not in PRESETS and "load_weights" in recipe.checkpoint_decides
    return preset is None or not (recipe.load_weights or keeps_checkpoint)


def disambiguate_preset(start: Any, output: str | os.PathLike[str] | None) -> Any:
    """`train vit_b16 --output vit_b16` means the preset, even once that folder holds the run."""
    if not isinstance(start, str) or start not in PRESETS or output is None:
        return start
    is_output = os.path.realpath(os.path.expanduser(output)) == os.path.realpath(start)
    return PresetName(start) if is_output else start


def choose_procedure(start: Start, dataset: Dataset, recipe: Recipe) -> Procedure:
    """The recipe decides what a run learns, or else the user's model, or else the data."""
    if is_self_supervised(recipe):
        return PRETRAINING[recipe.loss]()
    task = choose_task(start.config if isinstance(start, ImageModel) else None, dataset.task)
    return NormalPatches(task) if task.name == "anomaly" else Supervised(task)


def starting_model(
    start: Start,
    dataset: Dataset,
    recipe: Recipe,
    procedure: Procedure,
    say: Callable[[str], None] = note,
) -> ImageModel:
    """Returns the model that the recipe asks for, or the user's own once it is checked."""
    if dataset.train is None:
        raise ValueError(f"{dataset.name} has no training split.")
    if isinstance(start, ImageModel):
        model = start
        model.config = procedure.adopt(model.config, dataset)
        _warn_if_built_otherwise(model, recipe)
    elif start is None or isinstance(start, str | os.PathLike):
        preset = recipe.preset if start is None else start
        model = _build(preset, recipe, procedure, dataset, say)
    else:
        raise TypeError(f"`model` must be a ViT, a BiT, a preset or None. Received {start!r}.")
    guards.check_trainable(model)
    if procedure.task:
        procedure.task.adapt(model, dataset.train)
    if recipe.rematerialize and not isinstance(model, ViT):
        raise ValueError("Only a ViT can be rematerialised. Lower `device_batch_size` instead.")
    model.config.replace(**training_changes(recipe))  # Only to validate them.
    weights.snapshot(model, with_weights=False)  # Fails now if the model could not be saved later.
    for size in recipe.curriculum:
        check_size(model.config, *size)
    return model


def training_changes(recipe: Recipe) -> dict[str, Any]:
    """Returns the settings that a model has only while it trains.

    With a curriculum the model interpolates its position embeddings to each image size, so one set
    of weights and one optimiser last the whole run.
    """
    wanted = {"variable_size": recipe.curriculum, "rematerialize": recipe.rematerialize}
    return {name: True for name in wanted if wanted[name]}


def _model_settings(recipe: Recipe, config: Any) -> dict[str, Any]:
    """Returns the recipe's model arguments that apply to a model with this config."""
    settings = dict(recipe.architecture)
    if recipe.image_size and not isinstance(config, WrappedConfig):  # Its size is fixed.
        settings["image_size"] = recipe.image_size
    if config is not None and not isinstance(config, ViTConfig):
        # The paper trains its ResNets by the same recipes, less what only a ViT has.
        only_vit = {field.name for field in dataclasses.fields(ViTConfig)}
        only_vit -= fields_of(config).keys()
        only_vit -= {"lora_rank", "frozen_blocks", "merge_tokens"}  # Left in, to raise an error.
        return {key: value for key, value in settings.items() if key not in only_vit}
    if settings.get("pre_logits_dim") == "hidden_dim":
        settings["pre_logits_dim"] = settings.get("hidden_dim", (config or ViTConfig).hidden_dim)
    return settings


def adapted_copy(model: ImageModel, class_names: list[str], recipe: Recipe) -> ImageModel:
    """Returns a copy of a model with the recipe's settings and a new head."""
    settings = {"task": None} | _model_settings(recipe, model.config)
    return model.reconfigure(class_names=class_names, **settings)


def _build(
    preset: Any, recipe: Recipe, procedure: Procedure, dataset: Dataset, say: Callable[[str], None]
) -> ImageModel:
    head = procedure.head_settings(dataset)

    def size_override(config: Any) -> dict[str, Any]:
        if recipe.image_size or "image_size" in recipe.architecture:
            return {}
        size = procedure.image_size(config, dataset, recipe)
        return {} if size == config.image_size else {"image_size": size}

    if preset is None:
        return ViT(**_model_settings(recipe, None) | head)
    if preset in PRESETS:
        config = PRESETS[preset].config()
        settings = _NO_CROP | size_override(config) | _model_settings(recipe, config)
        return ImageModel.from_preset(preset, recipe.load_weights, **settings | head)
    load_weights = recipe.load_weights or "load_weights" in recipe.checkpoint_decides
    # Open it without its crop, since an unsupported resizing rule would otherwise be an error.
    saved = ImageModel.from_preset(preset, load_weights, **_NO_CROP)
    has_pretraining_head = saved.config.head_bias or getattr(saved.config, "pre_logits_dim", None)
    head_fits = all(getattr(saved.config, name, None) == value for name, value in head.items())
    if head_fits and not has_pretraining_head:  # Keep the head, and with it the crop.
        settings = _model_settings(recipe, saved.config)
        return ImageModel.from_preset(preset, load_weights, **settings)

    settings = _NO_CROP | size_override(saved.config) | _model_settings(recipe, saved.config) | head
    model = ImageModel.from_preset(preset, load_weights, **settings)
    if not load_weights or not saved.num_classes or has_pretraining_head:
        return model
    is_same_task_type = task_of(saved.config).method == task_of(model.config).method
    kept = shared_classes(saved.config, model.class_names) if is_same_task_type else []
    if not kept or "pooling" in settings or "pre_logits_dim" in settings:
        say("The model's head is for other labels than these, so a new one starts from zero.")
        return model
    origin = state_of(model).origin  # Identifies the starting weights when the run resumes.
    model = ImageModel.from_preset(preset, keep_classes=True, **settings)
    state_of(model).origin = origin
    say(_describe_kept_classes(saved.class_names or [], model.class_names or [], kept))
    return model


def _describe_kept_classes(old: list[str], new: list[str], kept: list[str]) -> str:
    known = set(kept)
    lines = [f"The head keeps what it knows of {some(kept, 10)}."]
    if added := [name for name in new if name not in known]:
        lines.append(f"It learns {some(added, 10)} from the start.")
    if dropped := [name for name in old if name not in known]:
        lines.append(f"It forgets {some(dropped, 10)}, which the data lacks.")
    return " ".join(lines)


def check_built_as_asked(model: ImageModel, recipe: Recipe, overrides: dict[str, Any]) -> None:
    """Refuses overrides that a model object lacks, since `train` does not rebuild it."""
    requested = {*overrides, *overrides.get("architecture", ())}
    # Without adapters in the model, a LoRA recipe would silently train every parameter.
    if not getattr(model.config, "lora_rank", None):
        requested.add("lora_rank")
    if differing := {k: v for k, v in _differences(model, recipe).items() if k in requested}:
        raise ValueError(
            f"A model is trained as it is, and this one was not built with {differing}. Apply "
            "that with `model.reconfigure(...)`, or pass `train` a preset's name or a path."
        )


def _warn_if_built_otherwise(model: ImageModel, recipe: Recipe) -> None:
    if differing := _differences(model, recipe):
        warn(
            f"The model is trained as it is, though the recipe would build it with {differing}. "
            "To apply those, pass `train` a preset's name in place of the model."
        )


def _differences(model: ImageModel, recipe: Recipe) -> dict[str, Any]:
    """Returns those of the recipe's model settings that the model lacks."""
    settings = _model_settings(recipe, model.config)
    return {
        name: value
        for name, value in settings.items()
        if getattr(model.config, name, None) not in (value, _as_tuple(value))
    }


def _as_tuple(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value
