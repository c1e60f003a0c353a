"""What the rest of the package asks of a task."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, NamedTuple

import keras
import numpy as np

from keras_vit.config import ModelConfig, ViTConfig, check_unmerged
from keras_vit.data import Dataset, Split
from keras_vit.plotting import Figure
from keras_vit.tasks.report import BaseReport

Batches = Iterable[tuple[np.ndarray, np.ndarray, np.ndarray]]  # Images, labels, a model's outputs.


class Objectives(NamedTuple):
    """Arguments of `compile`."""

    loss: Any = None
    metrics: Any = None
    weighted_metrics: Any = None


class Task:
    """Something that a model can learn: its head, its loss and metrics, and its report.

    A subclass is entered in `TASKS` under its `name`, and the type of its labels in
    `data.TARGETS`.
    """

    name: ClassVar[str]
    method: ClassVar[str] = "estimate"  # The model's method that gives decoded predictions.
    output_name: ClassVar[str] = "estimates"  # What an export calls its output.
    is_dense: ClassVar[bool] = False  # Whether its head reads every token, and not just one.
    other_outputs: ClassVar[int] = 0  # On the outputs' last axis, beside the classes.
    max_views: ClassVar[int] = 1  # Of test-time augmentation's views, those that keep the label.
    class_weight_advice: ClassVar[str | None] = None  # Why `fit(class_weight=)` is refused.

    # The report's metrics that a run records, with 1 where more is better and -1 where less is.
    # A sweep compares the first.
    monitors: ClassVar[Mapping[str, int]] = {"loss": -1}
    headlines: ClassVar[Mapping[str, str]] = {}  # The metrics that a run prints, with their titles.

    # Fields of a recipe. The defaults are for named recipes whose names begin with the key.
    recipe_defaults: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    recipe_overrides: ClassVar[Mapping[str, Any]] = {}
    unused_fields: ClassVar[tuple[str, ...]] = ()  # A recipe that sets one is refused.

    @property
    def gives_masks(self) -> bool:
        """Whether its outputs are `(height, width, classes)`, which tiles are stitched from."""
        return self.method == "segment"

    def head(self, config: ModelConfig, dtype: Any) -> list[keras.Layer]:
        """Returns the layers that follow the pooling, or refuses a config that does not suit it.

        The last dense layer starts at zero, and computes in float32.
        """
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

    def activation(self, config: ModelConfig) -> str | None:
        """Returns "softmax" or "sigmoid" if that turns the outputs into probabilities."""
        return None

    def adapt(self, model: keras.Model, x: Any, y: Any = None) -> Any:
        """Lets a new head take what it needs from the training data, before any training.

        `x` is a `Split`, or else `x` and `y` are those of `fit`. Returns `x`, as whole as it was.
        """
        return x

    def objectives(self, model: keras.Model, given: Objectives) -> Objectives:
        """Returns what to compile the model with. What the user left out is `None`."""
        raise NotImplementedError

    def run_objectives(self, config: ModelConfig, recipe: Any, split: Split) -> Objectives:
        """Returns what a run by this `Recipe` passes to `compile`."""
        return Objectives()

    def report(
        self, config: ModelConfig, split: Split, batches: Batches, activation: str | None
    ) -> BaseReport:
        """Returns what `evaluation.evaluate` does. The outputs still lack `activation`."""
        raise NotImplementedError

    def plot(self, config: ModelConfig, batches: Batches) -> Figure:
        """Draws a few images with the model's predictions, for a run's `predictions.png`."""
        raise NotImplementedError

    def warn_if_near_chance(
        self, dataset: Dataset, metrics: dict[str, Any], history: dict[str, Any]
    ) -> None:
        """Warns if a finished run has learned next to nothing."""


def check_dense(config: ModelConfig, subject: str) -> None:
    """Refuses a model that does not keep a token for each part of the whole image."""
    if config.crop_fraction is not None:
        raise ValueError(f"{subject} covers the whole image, so `crop_fraction` must be `None`.")
    if isinstance(config, ViTConfig):
        check_unmerged(config, subject)


def split_behind(x: Any) -> Split | None:
    """Returns `x` if it is a split, or the split that `data.prepare` made its batches from."""
    return x if isinstance(x, Split) else getattr(x, "prepared_from", None)
