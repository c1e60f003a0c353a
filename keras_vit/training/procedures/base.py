"""What a run asks of its procedure."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_vit.config import ModelConfig
from keras_vit.data import Dataset, Split
from keras_vit.plotting import Figure
from keras_vit.tasks import Objectives, Task
from keras_vit.training.recipe import Recipe


class Procedure:
    """A way to train a model. A task says what a model predicts, and this says how it learns."""

    task: Task | None = None  # `None` if the procedure uses no labels.

    @property
    def monitors(self) -> Mapping[str, int]:
        """The metrics, beside the loss, that may pick the best epoch. See `Task.monitors`."""
        return self.task.monitors if self.task else {}

    def adjust_recipe(self, recipe: Recipe, name: str | None, stated: set[str]) -> Recipe:
        """Returns the recipe as this procedure needs it, or refuses it.

        `name` is set for a named recipe. `stated` holds the fields that the user overrode.
        """
        return recipe

    # The model

    def head_settings(self, dataset: Dataset) -> dict[str, Any]:
        """Returns the arguments that give a new model its head, or refuses the data."""
        raise NotImplementedError

    def image_size(self, config: ModelConfig, dataset: Dataset, recipe: Recipe) -> tuple[int, int]:
        """Returns the size for a preset on this data, where the user has chosen none."""
        return config.image_size

    def adopt(self, config: ModelConfig, dataset: Dataset) -> ModelConfig:
        """Returns the config of a user's own model as it trains on the data, or refuses it."""
        return config

    def start_from(self, start: Any) -> None:
        """Loads weights beyond the model's own, such as an MAE decoder, from `train`'s `model`."""

    # Fitting

    def training_model(self, model: keras.Model, recipe: Recipe) -> keras.Model:
        """Returns the model to call `fit` on: this one, or a pre-training model around it."""
        return model

    def objectives(self, config: ModelConfig, recipe: Recipe, split: Split) -> Objectives:
        """Returns what to compile the training model with."""
        return self.task.run_objectives(config, recipe, split) if self.task else Objectives()

    def extra_files(self, training_model: keras.Model) -> dict[str, Callable[[Path], object]]:
        """Returns a writer for each file that is saved beside the best model, by its name."""
        return {}

    def restore(self, folder: Path) -> None:
        """Reads those files back, as the model gets the weights of the kept epoch."""

    def plot(self, model: keras.Model, recipe: Recipe, images: np.ndarray) -> Figure | None:
        """Draws what a procedure without a `task` has to show, for `predictions.png`."""
        return None
