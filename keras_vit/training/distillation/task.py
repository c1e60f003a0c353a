"""Learning a teacher's classes from images that have no labels."""

from typing import Any

import keras
import numpy as np

from keras_vit import plotting
from keras_vit.config import ModelConfig, task_of
from keras_vit.data import Dataset
from keras_vit.inference import forward, top_k_classes
from keras_vit.plotting import Figure
from keras_vit.tasks import Task


class UnlabelledDistillation(Task):
    """A run's task where only the teacher says what the classes are. The student's is its task."""

    name = "distillation"
    has_labels = False

    def __init__(self, teacher: ModelConfig) -> None:
        self.teacher = teacher

    def settings_for(self, dataset: Dataset) -> dict[str, Any]:
        names, count = self.teacher.class_names, self.teacher.num_classes
        head = {"class_names": names} if names else {"num_classes": count}
        return {"task": task_of(self.teacher).name, **head}

    def adopt(self, config: ModelConfig, dataset: Dataset) -> ModelConfig:
        takes_names = not config.class_names and config.num_classes == self.teacher.num_classes
        return config.replace(class_names=self.teacher.class_names) if takes_names else config

    def sketch(self, model: keras.Model, recipe: Any, images: np.ndarray) -> Figure:
        """Draws each image under the student's answer."""
        figure, axes = plotting.panels(len(images), 6, 1.8, 2.2)
        for ax, image, logits in zip(axes, images, forward(model, images, 6), strict=True):
            [(name, chance)] = top_k_classes(logits, model.config, 1)
            plotting.show(ax, image, f"{plotting.short(name)} {chance:.0%}", fontsize=9)
        return figure
