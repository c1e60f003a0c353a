"""Builds or checks the model that a run starts from."""

import dataclasses
import os
from typing import Any

from keras_vit.checkpoints import PRESETS
from keras_vit.config import ViTConfig, WrappedConfig, check_size, fields_of, warn
from keras_vit.data import Dataset, head_indices
from keras_vit.models import ImageModel, ViT, guards, weights
from keras_vit.training.recipe import Recipe

Start = ImageModel | str | os.PathLike[str] | None


def starting_model(start: Start, dataset: Dataset, recipe: Recipe) -> ImageModel:
    """Returns the model that the recipe asks for, or the user's own once it is checked."""
    is_masked = recipe.loss == "masked"
    if dataset.train is None:
        raise ValueError(f"{dataset.name} has no training split.")
    if not is_masked and len(dataset.class_names) < 2:
        raise ValueError(
            f"{dataset.name} has {'one class' if dataset.class_names else 'no labels'}, and a "
            "classifier needs two classes or more: put each class's images in a folder of its "
            'name. Unlabelled images train with the recipe "pretrain_masked".'
        )
    if is_masked and recipe.curriculum:
        raise ValueError("Masked patch prediction needs one image size. Set `curriculum=[]`.")

    if isinstance(start, ImageModel):
        model = _checked(start, dataset, recipe)
    elif start is None or isinstance(start, str | os.PathLike):
        head: dict[str, Any] = {"num_classes": 0}
        if not is_masked:
            head = {"class_names": tuple(dataset.class_names), "multi_label": dataset.multi_label}
        model = _build(recipe.preset if start is None else start, recipe, head)
    else:
        raise TypeError(f"`model` must be a ViT, a BiT, a preset or None. Received {start!r}.")
    guards.check_trainable(model)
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
        width = settings.get("hidden_dim", (config or ViTConfig).hidden_dim)
        settings["pre_logits_dim"] = None if recipe.loss == "masked" else width
    return settings


def adapted_copy(model: ImageModel, class_names: list[str], recipe: Recipe) -> ImageModel:
    """Returns a copy of a model with the recipe's settings and a new head."""
    return model.reconfigure(class_names=class_names, **_settings(recipe, model.config))


def _build(preset: Any, recipe: Recipe, head: dict[str, Any]) -> ImageModel:
    if preset is None:
        return ViT(**_settings(recipe, None) | head)
    if preset in PRESETS:
        settings = _settings(recipe, PRESETS[preset].config())
        return ImageModel.from_preset(preset, recipe.load_weights, **settings | head)
    load_weights = recipe.load_weights or "load_weights" in recipe.checkpoint_decides
    saved = ImageModel.from_preset(preset, load_weights)
    is_for_pre_training = saved.config.head_bias or getattr(saved.config, "pre_logits_dim", None)
    fits = all(getattr(saved.config, key) == value for key, value in head.items())
    if fits and not is_for_pre_training:  # A head that fits the data is kept.
        head = {}
    settings = _settings(recipe, saved.config) | head
    return ImageModel.from_preset(preset, load_weights, **settings) if settings else saved


def _checked(model: ImageModel, dataset: Dataset, recipe: Recipe) -> ImageModel:
    config = model.config
    if recipe.loss != "masked":
        if not config.class_names and config.num_classes != dataset.num_classes:
            raise ValueError(
                f"The model's head has {config.num_classes} classes, but {dataset.name} has "
                f"{dataset.num_classes}. Build it with `class_names=dataset.class_names`."
            )
        assert dataset.train is not None
        config = config.replace(multi_label=config.multi_label or dataset.multi_label)
        head_indices(dataset.train, config, strict=True)
        model.config = config.replace(class_names=config.class_names or dataset.class_names)

    settings = _settings(recipe, config)
    if differing := {k: v for k, v in settings.items() if getattr(config, k, None) != v}:
        warn(
            f"The model is trained as it is, though the recipe would build it with {differing}. "
            "To apply those, pass `train` a preset's name in place of the model."
        )
    return model
