"""What the rest of the package asks of a task."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_vit.backend import Tensor
from keras_vit.checkpoints import fine_tuning_rates
from keras_vit.config import TASKS, ModelConfig, ViTConfig, task_of
from keras_vit.data import TARGETS, Dataset, Split, augmenter
from keras_vit.html import Document
from keras_vit.optimization import AnnealedAdamW
from keras_vit.plotting import Figure

Outputs = Iterable[tuple[np.ndarray, np.ndarray, np.ndarray]]  # Images, labels, a model's outputs.


class Task:
    """Something that a model can learn. It owns its labels, head, loss, report and picture.

    A subclass replaces what differs, and is entered in `TASKS` under its `name`.
    """

    name: str
    has_labels = True  # Without, it is no model's own task, and a recipe names it as its `loss`.
    has_masks = False  # Whether it labels each pixel, so that its head needs every token.
    method = "classify"  # The model's method that gives its answers.
    output_name = "logits"  # What an export calls its output.
    usual_outputs = 1000  # Of a head that is given neither a number nor names.
    # The metrics that a run prints, each with its title.
    headlines: tuple[tuple[str, str], ...] = (("accuracy", "accuracy"),)
    # A report's figures, with 1 where more is better and -1 where less is. The first is what picks
    # the best epoch by default. Without any, the loss does.
    measures: Mapping[str, int] = {}

    @property
    def classifies(self) -> bool:
        """Whether its answers are classes of the whole image."""
        return self.method == "classify"

    # The labels

    def settings_for(self, dataset: Dataset) -> dict[str, Any]:
        """Returns the arguments that give a new model a head for the data, or refuses the data."""
        return {"task": self.name, "class_names": tuple(dataset.class_names)}

    def size_for(self, config: ModelConfig, dataset: Dataset) -> tuple[int, int]:
        """Returns the size for a preset on this data, where the user has chosen none."""
        return config.image_size

    def adopt(self, config: ModelConfig, dataset: Dataset) -> ModelConfig:
        """Returns the config of a user's own model as it trains on the data, or refuses it."""
        return config

    def augment_for(
        self, class_names: Sequence[str], steps: tuple[Any, ...] = augmenter.DEFAULT
    ) -> tuple[Any, ...]:
        """Returns those of some default steps of augmentation that leave the labels true."""
        return TARGETS.get(self.name, TARGETS["classification"]).safe_steps(steps, class_names)

    def adapt(self, model: keras.Model, split: Split) -> None:
        """Lets a new head take what it needs from the training split, before any training."""

    def begin_fit(self, model: keras.Model, x: Any, y: Any) -> Any:
        """Likewise, from the data of a plain `fit`. Returns `x`, as whole as it was."""
        return x

    def check_class_weights(self) -> None:
        """Refuses `fit(class_weight=...)`, if Keras would misread this task's labels for it."""

    # The head

    def check_config(self, config: ModelConfig) -> None:
        """Refuses settings that this task cannot work with."""

    def head(self, config: ModelConfig, dtype: Any) -> list[keras.Layer]:
        """Returns the layers that follow the pooling. The last starts at zero, in float32."""
        layers = []
        if isinstance(config, ViTConfig) and config.cosine_head:
            # At the length of a LayerNorm's output, the usual learning rates suit the head.
            layers.append(keras.layers.UnitNormalization(name="direction", dtype="float32"))
            length = config.hidden_dim**0.5
            layers.append(keras.layers.Rescaling(length, name="length", dtype="float32"))
        if hidden := getattr(config, "pre_logits_dim", None):
            options = {"kernel_initializer": "lecun_normal", "name": "pre_logits", "dtype": dtype}
            layers.append(keras.layers.Dense(hidden, "tanh", **options))
        if config.num_classes:
            bias = keras.initializers.Constant(config.head_bias)
            options = {"kernel_initializer": "zeros", "name": "head", "dtype": "float32"}
            layers.append(keras.layers.Dense(config.num_classes, bias_initializer=bias, **options))
        return layers

    def head_inputs(self, pixels: Tensor, maps: Sequence[Tensor], grid: Any) -> dict[str, Any]:
        """Returns what the head reads beside the pooled features, as its keyword arguments.

        It may choose from the normalised pixels, each block's output and the tokens' grid.
        """
        return {}

    def output_names(self, given: Sequence[str] | None, count: int) -> list[str]:
        """Returns the names of that many outputs. Where none are `given`, they are numbered."""
        return list(given or map(str, range(count)))

    def comparable(self, model: keras.Model, outputs: np.ndarray) -> np.ndarray:
        """Returns a model's outputs on a scale at which a distance of 1 is a large one."""
        return outputs

    def activation(self, config: ModelConfig) -> str | None:
        """Returns "softmax" or "sigmoid" if that turns the outputs into probabilities."""
        return None

    def most_views(self, config: ModelConfig) -> int:
        """Returns how many of `inference.views`' views of an image have the same answer."""
        return 1

    # Training

    def optimizer(self, config: ModelConfig) -> keras.Optimizer:
        """Returns the optimiser of a bare `compile()`."""
        return AnnealedAdamW(**fine_tuning_rates(config))

    def objectives(self, config: ModelConfig, loss: Any, metrics: Any, weighted: Any) -> tuple:
        """Returns `compile`'s loss, metrics and weighted metrics, given the user's or `None`."""
        raise NotImplementedError

    def attach(self, model: keras.Model, loss: Any) -> None:
        """Gives the loss what it needs of the model that is being compiled with it."""

    def recipe_defaults(self, name: str, dataset: Dataset) -> dict[str, Any]:
        """Returns the fields in which a named recipe differs for this task, unless they are set."""
        return {}

    def recipe_changes(self, recipe: Any, dataset: Dataset) -> dict[str, Any]:
        """Returns the fields of a recipe that this task needs otherwise, or refuses the recipe."""
        return {}

    def with_start(self, start: Any) -> "Task":
        """Returns the task of a run that was given this model or name, which may hold more."""
        return self

    def training_model(self, model: keras.Model, recipe: Any) -> keras.Model:
        """Returns what a run fits in order to train the model."""
        return model

    def run_objectives(self, config: ModelConfig, recipe: Any, split: Split) -> dict[str, Any]:
        """Returns the loss and the metrics of a run, as arguments of `compile`."""
        return {}

    def companions(self, training_model: keras.Model) -> dict[str, Callable[[Path], object]]:
        """Returns the files that a run keeps beside its best model, each with what writes it."""
        return {}

    def restore(self, folder: Path) -> None:
        """Reads those files back, as the model gets the weights of its best epoch."""

    # The results

    def check_measurable(self, model: keras.Model, config: ModelConfig, split: Split) -> None:
        """Refuses to evaluate a model on a split that it cannot be matched to."""

    def report(self, model: keras.Model, config: ModelConfig, split: Split, found: Outputs) -> Any:
        """Returns what `evaluation.evaluate` does. It has `examples`, `save` and the `measures`."""
        raise NotImplementedError

    def summary(self, report: Any, images: str) -> tuple[dict[str, Any], str]:
        """Returns a report's main figures as JSON values, and as text about those `images`."""
        raise NotImplementedError

    def answers(self, report: Any) -> Iterable[dict[str, Any]]:
        """Yields each image's truth and the model's answer, as the cells of a table's row."""
        raise NotImplementedError

    def describe(self, report: Any, page: Document) -> None:
        """Adds a report's tables and pictures to a run's page."""

    def picture(self, config: ModelConfig, found: Outputs) -> Figure:
        """Draws a few images with the model's answers, for a run's `predictions.png`."""
        raise NotImplementedError

    def sketch(self, model: keras.Model, recipe: Any, images: np.ndarray) -> Figure | None:
        """Likewise for a task without labels, if it has anything to show."""
        return None

    def warn_if_near_chance(
        self, dataset: Dataset, metrics: dict[str, Any], history: dict[str, Any]
    ) -> None:
        """Warns if a finished run has learned next to nothing."""


@dataclasses.dataclass
class ModelOutputs:
    """The `Outputs` of a model, with the function that gave them, which may average views."""

    batches: Outputs
    run: Any

    def __iter__(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        return iter(self.batches)


def choose_task(config: ModelConfig | None, data: Dataset | Split) -> Task:
    """Returns the model's own task or, if that is plain classification, the data's."""
    usual = TASKS["classification"]
    if config is not None and task_of(config) is not usual:
        return task_of(config)
    return TASKS[data.task] if data.task else usual
