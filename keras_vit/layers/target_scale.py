"""The last layer of a regression model, which gives its outputs the labels' units."""

from typing import Any

import keras
import numpy as np

from keras_vit.backend import Shape, Tensor, replicas
from keras_vit.config import register


@register
class TargetScale(keras.layers.Layer):
    """Multiplies by each target's standard deviation, and adds its mean.

    Both are weights, so that they are saved and exported. `adapt` sets them.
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
    def is_unset(self) -> np.ndarray:
        """Whether each target has yet to be given a scale."""
        return (replicas.to_host(self.mean) == 0) & (replicas.to_host(self.std) == 1)

    @staticmethod
    def check_precision(targets: np.ndarray) -> None:
        """Refuses `(images, targets)` whose differences a float32 output could not express."""
        for column in np.asarray(targets, "float64").T:
            largest, std = np.abs(column).max(initial=0), column.std()
            if largest > 1e18:  # Its square must be a float32 too.
                raise ValueError(f"A target reaches {largest:g}, too much for float32. Rescale it.")
            step = float(np.spacing(np.float32(largest)))
            loses_values = len(np.unique(column.astype("float32"))) < len(np.unique(column))
            is_constant = std < 1e-12 * largest or std == 0
            if not is_constant and step > (0.001 if loses_values else 0.02) * std:
                raise ValueError(
                    f"A target is near {column.mean():.10g} and varies by about {std:.3g}, but "
                    f"there float32 has only steps of {step:.3g}. Subtract a constant such as "
                    f"{column.min():.10g} from its labels, and add it to the estimates."
                )

    def adapt(self, targets: Any, where: Any = True) -> None:
        """Fits the scale to `(images,)` or `(images, targets)`. `where` masks the targets."""
        targets = np.asarray(targets, "float64").reshape(len(targets), -1)
        self.check_precision(targets[:, np.broadcast_to(where, targets.shape[1:])])
        mean, std = targets.mean(axis=0), targets.std(axis=0)
        is_constant = np.ptp(targets.astype("float32"), axis=0) == 0
        std = np.where(is_constant, 1, std)
        for weight, value in ((self.mean, mean), (self.std, std)):
            weight.assign(np.where(where, value, replicas.to_host(weight)).astype("float32"))
