"""The last layer of a regression model, which gives its outputs the labels' units."""

from typing import Any

import keras
import numpy as np

from keras_vit.backend import Shape, Tensor, replicas
from keras_vit.config import register


@register
class TargetScale(keras.layers.Layer):
    """Multiplies by each target's standard deviation, and adds its mean.

    Both are weights, so that they go wherever the others do. They are set, and never trained.
    """

    def build(self, input_shape: Shape) -> None:
        options: dict[str, Any] = {"shape": input_shape[-1:], "trainable": False}
        self.mean = self.add_weight(name="mean", initializer="zeros", **options)
        self.std = self.add_weight(name="std", initializer="ones", **options)

    def call(self, standardised: Tensor) -> Tensor:
        return standardised * self.std + self.mean

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    @property
    def is_adapted(self) -> bool:
        """Whether it has been given a scale."""
        return bool(replicas.to_host(self.mean).any() or (replicas.to_host(self.std) != 1).any())

    def adapt(self, targets: Any) -> None:
        """Takes the scale of these labels, `(images,)` or `(images, targets)`."""
        targets = np.asarray(targets, "float64").reshape(len(targets), -1)
        mean, std = targets.mean(axis=0), targets.std(axis=0)
        is_constant = np.ptp(targets.astype("float32"), axis=0) == 0
        self.mean.assign(mean.astype("float32"))
        self.std.assign(np.where(is_constant, 1, std).astype("float32"))
