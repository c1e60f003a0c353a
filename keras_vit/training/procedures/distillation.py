"""Learning a teacher's classes from images that have no labels."""

from typing import Any

import keras
import numpy as np

from keras_vit import plotting
from keras_vit.config import ModelConfig
from keras_vit.data import Dataset
from keras_vit.inference import forward, top_k_classes
from keras_vit.plotting import Figure
from keras_vit.training.procedures.base import Procedure
from keras_vit.training.recipe import Recipe


class UnlabelledDistillation(Procedure):
    """Only the teacher says what the classes are, and the student takes the teacher's task."""

    def __init__(self, teacher: ModelConfig) -> None:
        self.teacher = teacher

    def head_settings(self, dataset: Dataset) -> dict[str, Any]:
        names, count = self.teacher.class_names, self.teacher.num_classes
        head = {"class_names": names} if names else {"num_classes": count}
        return {"task": self.teacher.task, **head}

    def adopt(self, config: ModelConfig, dataset: Dataset) -> ModelConfig:
        takes_names = not config.class_names and config.num_classes == self.teacher.num_classes
        return config.replace(class_names=self.teacher.class_names) if takes_names else config

    def plot(self, model: keras.Model, recipe: Recipe, images: np.ndarray) -> Figure:
        """Draws each image under the student's prediction."""
        figure, axes = plotting.panels(len(images), 6, 1.8, 2.2)
        for ax, image, logits in zip(axes, images, forward(model, images, 6), strict=True):
            [(name, prob)] = top_k_classes(logits, model.config, 1)
            plotting.show(ax, image, f"{plotting.short(name)} {prob:.0%}", fontsize=9)
        return figure
