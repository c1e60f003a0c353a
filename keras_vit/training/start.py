"""Builds or checks the model that a run starts from."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

from keras_vit.checkpoints import PRESETS
from keras_vit.config import ViTConfig, WrappedConfig, check_size, fields_of, warn
from keras_vit.data import Dataset
from keras_vit.models import ImageModel, ViT, guards, weights
from keras_vit.tasks import Task, choose_task
from keras_vit.training.recipe import Recipe, self_supervision

Start = ImageModel | str | os.PathLike[str] | None


def run_task(start: Start, dataset: Dataset, recipe: Recipe) -> Task:
    """Returns what a run learns: the recipe decides, or else the user's model, or else the data."""
    config = start.config if isinstance(start, ImageModel) else None
    return self_supervision(recipe) or choose_task(config, dataset)


def starting_model(start: Start, dataset: Dataset, recipe: Recipe) -> ImageModel:
    """Returns the model that the recipe asks for, or the user's own once it is checked."""
    if dataset.train is None:
        raise ValueError(f"{dataset.name} has no training split.")
    task = run_task(start, dataset, recipe)
    if isinstance(start, ImageModel):
        model = start
        model.config = task.adopt(model.config, dataset)
        _warn_if_built_otherwise(model, recipe)
    elif start is None or isinstance(start, str | os.PathLike):
        preset = recipe.preset if start is None else start
        head = task.settings_for(dataset)
        model = _build(preset, recipe, head, lambda config: task.size_for(config, dataset))
    else:
        raise TypeError(f"`model` must be a ViT, a BiT, a preset or None. Received {start!r}.")
    guards.check_trainable(model)
    task.adapt(model, dataset.train)
    if recipe.rematerialize and not isinstance(model, ViT):
        raise ValueError("Only a ViT can be rematerialised. Lower `device_batch_size` instead.")
    model.config.replace(**training_changes(recipe))
    weights.snapshot(model, with_weights=False)  # Fails now if the model could not be saved later.
    for size in recipe.curriculum:
        check_size(model.config, *size)
    return model


def training_changes(recipe: Recipe) -> dict[str, Any]:
    """Returns the settings that a model has only while it trains.

    With a curriculum it interpolates its positions to each size as it goes, so one set of
    weights and one optimiser last the whole run.
    """
    wanted = {"variable_size": recipe.curriculum, "rematerialize": recipe.rematerialize}
    return {name: True for name in wanted if wanted[name]}


def _settings(recipe: Recipe, config: Any) -> dict[str, Any]:
    """Returns the recipe's model arguments for a model whose config is otherwise this."""
    settings = dict(recipe.architecture)
    if recipe.image_size and not isinstance(config, WrappedConfig):  # That has one size.
        settings["image_size"] = recipe.image_size
    if config is not None and not isinstance(config, ViTConfig):
        # The paper trains its ResNets by the same recipes, less what only a ViT has.
        only_vit = {field.name for field in dataclasses.fields(ViTConfig)} - fields_of(
            config
        ).keys()
        only_vit -= {"lora_rank", "frozen_blocks", "merge_tokens"}  # To drop these would mislead.
        return {key: value for key, value in settings.items() if key not in only_vit}
    if settings.get("pre_logits_dim") == "hidden_dim":
        settings["pre_logits_dim"] = settings.get("hidden_dim", (config or ViTConfig).hidden_dim)
    return settings


def adapted_copy(model: ImageModel, class_names: list[str], recipe: Recipe) -> ImageModel:
    """Returns a copy of a model with the recipe's settings and a new head."""
    settings = {"task": None} | _settings(recipe, model.config)
    return model.reconfigure(class_names=class_names, **settings)


def _build(
    preset: Any, recipe: Recipe, head: dict[str, Any], size_for: Callable[[Any], tuple[int, int]]
) -> ImageModel:
    def resizing(config: Any) -> dict[str, Any]:
        size = config.image_size if recipe.image_size else size_for(config)
        return {} if size == config.image_size else {"image_size": size}

    if preset is None:
        return ViT(**_settings(recipe, None) | head)
    if preset in PRESETS:
        config = PRESETS[preset].config()
        settings = resizing(config) | _settings(recipe, config)
        return ImageModel.from_preset(preset, recipe.load_weights, **settings | head)
    load_weights = recipe.load_weights or "load_weights" in recipe.checkpoint_decides
    saved = ImageModel.from_preset(preset, load_weights)
    is_for_pre_training = saved.config.head_bias or getattr(saved.config, "pre_logits_dim", None)
    fits = all(getattr(saved.config, key, None) == value for key, value in head.items())
    if fits and not is_for_pre_training:  # A head that fits the data is kept.
        head = {}
    settings = (resizing(saved.config) if head else {}) | _settings(recipe, saved.config) | head
    return ImageModel.from_preset(preset, load_weights, **settings) if settings else saved


def _warn_if_built_otherwise(model: ImageModel, recipe: Recipe) -> None:
    config = model.config
    settings = _settings(recipe, config)
    if differing := {k: v for k, v in settings.items() if getattr(config, k, None) != v}:
        warn(
            f"The model is trained as it is, though the recipe would build it with {differing}. "
            "To apply those, pass `train` a preset's name in place of the model."
        )
