"""Averages the predictions of several models."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from keras_vit.config import covered_size, keeps_shape
from keras_vit.inference import averaged, forward
from keras_vit.models.base import ImageModel, is_run_of_folds
from keras_vit.models.prediction_methods import PredictionMethods, source_size, uses_tiles
from keras_vit.tasks import task_of

_SHARED = (
    *("task", "num_classes", "class_names"),
    *("image_size", "channels", "interpolation", "float_range"),
)


class Ensemble(PredictionMethods):
    """Averages the probabilities, or the numbers, of several models.

    It has their `classify`, `estimate`, `segment` or `detect`, and `evaluate` takes it.

    Args:
        models: Models or exports with the same task, classes, size, resizing rule and ranges.

    Example:
        >>> Ensemble.from_folds("runs/skin").classify("mole.jpg", top_k=1)  # doctest: +SKIP
        [[('naevus', 0.91)]]
    """

    models: list[Any]

    def __init__(self, models: Sequence[Any]) -> None:
        self.models = list(models)
        if not self.models or not all(
            isinstance(model, PredictionMethods) for model in self.models
        ):
            raise ValueError("`models` must be a list of ViTs, BiTs or loaded exports.")
        self.config = self.models[0].config
        for name in _SHARED:
            if len({getattr(model.config, name) for model in self.models}) > 1:
                raise ValueError(f"The models of an ensemble must not differ in `{name}`.")
        # An export knows its resizing only in whole pixels, so `crop_fraction` itself may differ.
        if len({(covered_size(m.config), keeps_shape(m.config)) for m in self.models}) > 1:
            raise ValueError("The models of an ensemble must not differ in how they crop an image.")
        # A model that learned from 8-bit images has no range, and suits any.
        if pixel_ranges := {model.config.pixel_range for model in self.models} - {None}:
            if len(pixel_ranges) > 1:
                raise ValueError("The models of an ensemble must not differ in `pixel_range`.")
            self.config = self.config.replace(pixel_range=pixel_ranges.pop())
        if task_of(self.config).method in ("segment", "detect"):
            self.source_size = source_size(self.models[0])
        if task_of(self.config).method == "detect":
            self.uses_tiles = uses_tiles(self.models[0])

    @classmethod
    def from_folds(cls, run: str | os.PathLike[str]) -> Self:
        """Opens the model of each fold of a run that `keras-vit train --folds` has finished.

        Example:
            >>> len(Ensemble.from_folds("runs/skin").models)  # doctest: +SKIP
            5
        """
        folder = Path(run).expanduser()
        if not is_run_of_folds(folder):
            raise ValueError(f"{run} is no run of folds, since it has no folds.json.")
        count = json.loads((folder / "folds.json").read_bytes()).get("folds")
        if not count:
            raise ValueError(f"The folds of {run} are not all trained. Its command resumes them.")
        return cls([ImageModel.from_preset(folder / f"fold_{n}") for n in range(1, count + 1)])

    def __call__(self, images: np.ndarray) -> np.ndarray:
        outputs = [forward(model, images, 2 * len(images), alone=True) for model in self.models]
        return averaged(outputs, task_of(self.config).activation(self.config))
