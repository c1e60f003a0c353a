"""Learning from the data's labels."""

from typing import Any

import numpy as np

from keras_vit.config import CLASSIFIERS, ModelConfig
from keras_vit.data import Boxes, Dataset
from keras_vit.tasks import Task
from keras_vit.training import image_size
from keras_vit.training.procedures.base import Procedure
from keras_vit.training.recipe import Recipe


class Supervised(Procedure):
    """The model gets its task's head for the data, and learns by its task's loss."""

    task: Task

    def __init__(self, task: Task) -> None:
        self.task = task

    def adjust_recipe(self, recipe: Recipe, name: str | None, stated: set[str]) -> Recipe:
        for prefix, defaults in self.task.recipe_defaults.items():
            if name is not None and name.startswith(prefix):
                recipe = recipe.replace(**{k: v for k, v in defaults.items() if k not in stated})
        for field in self.task.unused_fields:
            if getattr(recipe, field):
                raise ValueError(f"`{field}` does not apply to {self.task.name}. Leave it out.")
        return recipe.replace(**self.task.recipe_overrides)

    def head_settings(self, dataset: Dataset) -> dict[str, Any]:
        dataset.targets.check_task(self.task.name)
        if self.task.name in CLASSIFIERS and (lack := _lack_of_classes(dataset)):
            raise ValueError(
                f"{dataset.name} has {lack}, and a classifier needs two classes or more: put each "
                "class's images in a folder of its name. For good parts alone, pass "
                '`task="anomaly"` (--task), and for boxes `task="detection"`. Unlabelled images '
                'train with a `teacher`, or with the recipe "mae" or "pretrain_masked".'
            )
        if dataset.task is None:
            raise ValueError(f"{dataset.name} has no labels for {self.task.name}.")
        return {"task": self.task.name, "class_names": tuple(dataset.class_names)}

    def image_size(self, config: ModelConfig, dataset: Dataset, recipe: Recipe) -> tuple[int, int]:
        if isinstance(dataset.targets, Boxes):
            return image_size.for_boxes(config, dataset)
        if self.task.is_dense:
            return image_size.for_masks(config, dataset)
        if recipe.probe_first or recipe.linear_probe:  # Other recipes mean the preset's own size.
            return image_size.for_whole_images(config, dataset)
        return config.image_size

    def adopt(self, config: ModelConfig, dataset: Dataset) -> ModelConfig:
        dataset.targets.check_task(config.task)
        names = self.head_settings(dataset).get("class_names", ())
        fits = len(names) == config.num_classes
        if config.is_classifier and not config.class_names and not fits:
            raise ValueError(
                f"The model's head has {config.num_classes} classes, but {dataset.name} has "
                f"{dataset.num_classes}. Build it with `class_names=dataset.class_names`."
            )
        config = config.replace(task=self.task.name)
        dataset.targets.encoder(config)  # It refuses labels that the head does not have.
        return config.replace(class_names=config.class_names or (names if fits else None))


class NormalPatches(Supervised):
    """The model keeps a bank of the normal images' patches, and takes no gradient steps."""

    def head_settings(self, dataset: Dataset) -> dict[str, Any]:
        dataset.targets.check_task(self.task.name)
        return {"task": self.task.name, "num_classes": 1}

    def image_size(self, config: ModelConfig, dataset: Dataset, recipe: Recipe) -> tuple[int, int]:
        return image_size.for_anomalies(config, dataset)


def _lack_of_classes(dataset: Dataset) -> str | None:
    """Says why the data cannot train a classifier, if it cannot."""
    if len(dataset.class_names) < 2:
        return "one class" if dataset.class_names else "no labels"
    train = dataset.division.given.get("train")
    if not train or not train.paths or dataset.multi_label:  # A stream's labels would take a pass.
        return None
    labels = train.labels
    if labels is not None and len(np.unique(labels)) == 1:
        return f"training images only of the class {dataset.class_names[labels[0]]!r}"
    return None
