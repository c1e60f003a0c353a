"""How a run that an earlier release began goes on as it began, where today's defaults differ."""

import dataclasses
from typing import Any

import numpy as np

from keras_vit.checkpoints import USUAL_RATES
from keras_vit.config import versions
from keras_vit.data import (
    SPLITS,
    Classes,
    Dataset,
    ImageFiles,
    Split,
    copy_numbers,
    hold_out,
)
from keras_vit.models import ImageModel
from keras_vit.training.recipe import Recipe
from keras_vit.training.run_folder import FOLDS, RunFolder

_RESIZING = ("interpolation", "crop_fraction", "stretch_before_crop")


def with_earlier_split(dataset: Dataset, saved: dict[str, Any]) -> Dataset:
    """Release 0.1.0 held images out with no regard to their copies. Its runs keep that split."""
    whole = dataset.full_train
    if not saved or "pictures" in saved or whole is None or whole.holdout is None:
        return dataset
    if copy_numbers(whole) is None:
        return dataset
    train, validation = hold_out(whole, *whole.holdout)
    return dataclasses.replace(dataset, train=train, validation=validation)


def with_earlier_class_order(dataset: Dataset, model: ImageModel, saved: dict[str, Any]) -> Dataset:
    """Release 0.1.0 sorted numbered folders as text, and a run that began so must end so."""
    begun, given = saved.get("model", {}).get("class_names"), dataset.class_names
    is_released = "pictures" not in saved and begun == sorted(given) and begun != given
    if not is_released or model.class_names != given:
        return dataset
    model.config = model.config.replace(class_names=begun)
    new_label = np.array([begun.index(name) for name in given])
    changes: dict[str, Any] = {}
    for name in (*SPLITS, "full_train"):
        if (split := getattr(dataset, name)) and isinstance(split.images, ImageFiles):
            changes[name] = Split(split.images, Classes(new_label[split.labels], begun))
    return dataclasses.replace(dataset, class_names=begun, **changes)


def with_earlier_defaults(
    folder: RunFolder, start: Any, recipe: Recipe, dataset: Dataset
) -> Recipe:
    """Returns the recipe with the preprocessing and augmentation that a format 1 run began with.

    That format kept a checkpoint's crop, read all 16 bits and any floats, and had other defaults
    for a checkpoint without a processor. A model object takes the run's rules in place.
    """
    if (folder.path.parent / FOLDS).is_file():  # All folds must agree, to be an ensemble.
        folder = RunFolder(folder.path.parent / "fold_1")
    saved = folder.settings() if folder.has_work() else {}
    if not isinstance(model := saved.get("model"), dict) or "pixel_range" in model:
        return recipe
    rules = {name: model[name] for name in _RESIZING if name in model}
    rules["pixel_range"] = versions.FULL_16_BITS
    if dataset.train is not None and dataset.train.images.extremes(of_floats=True):
        rules["float_range"] = (0, 255)
    if isinstance(start, ImageModel):
        start.config = start.config.replace(**rules)
    else:
        rules |= {name: model[name] for name in ("image_size", "mean", "std")}
        recipe = recipe.replace(architecture=rules | dict(recipe.architecture))
    return recipe.replace(augment=saved["recipe"]["augment"]) if recipe.adapt_augment else recipe


def earlier_rates(saved: dict[str, Any]) -> dict[str, Any]:
    """Returns the default rates that a saved run began under, and so resumes with."""
    recipe = saved.get("recipe", {})
    # Where a record does not say which were defaults, every checkpoint had the usual ones.
    usual = [name for name, rate in USUAL_RATES.items() if recipe.get(name) == rate]
    return {name: recipe[name] for name in saved.get("default_rates", usual)}
