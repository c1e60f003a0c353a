"""Learning from the images alone, by hiding some of their patches."""

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_vit import plotting
from keras_vit.checkpoints import WITH_DECODER
from keras_vit.config import warn
from keras_vit.data import Dataset
from keras_vit.plotting import Figure
from keras_vit.pretraining import (
    DECODER_FILE,
    MaskedAutoencoder,
    MaskedPatchModel,
    StoredDecoder,
    reconstruct_pixels,
)
from keras_vit.training.procedures.base import Procedure
from keras_vit.training.recipe import Recipe

_PLOTTED_IMAGES = 6


class Pretraining(Procedure):
    """Labels are ignored. The training model wraps the ViT, and has its own head and loss."""

    def adjust_recipe(self, recipe: Recipe, name: str | None, stated: set[str]) -> Recipe:
        if recipe.curriculum:
            raise ValueError("Masking patches needs one image size. Set `curriculum=[]`.")
        return recipe

    def head_settings(self, dataset: Dataset) -> dict[str, Any]:
        return {"num_classes": 0, "pre_logits_dim": None}


class MaskedPatches(Pretraining):
    """The paper's masked patch prediction."""

    def training_model(self, model: keras.Model, recipe: Recipe) -> keras.Model:
        return MaskedPatchModel(model, recipe.mask_target, recipe.mask_rate)


class Autoencoding(Pretraining):
    """MAE pre-training. The run's model is the ViT, and the decoder is saved beside it."""

    decoder: StoredDecoder | None = None
    autoencoder: MaskedAutoencoder | None = None  # The user's, which gets the trained decoder.

    def start_from(self, start: Any) -> None:
        if isinstance(start, MaskedAutoencoder):
            self.decoder, self.autoencoder = StoredDecoder.copy_of(start.decoder), start
        elif isinstance(start, str | os.PathLike):
            self.decoder = StoredDecoder.of(start)
        elif start is not None and start.config.family in WITH_DECODER:
            warn(
                "A ViT holds no decoder, so a new one is trained. To go on with the checkpoint's, "
                "pass its name, or `MaskedAutoencoder.from_preset(...)`."
            )

    def training_model(self, model: keras.Model, recipe: Recipe) -> MaskedAutoencoder:
        settings = {**(self.decoder.settings if self.decoder else {}), **recipe.decoder}
        training_model = MaskedAutoencoder(model, recipe.mask_rate, settings)
        if self.decoder:
            self.decoder.fill(training_model.decoder)
        return training_model

    def extra_files(self, training_model: keras.Model) -> dict[str, Callable[[Path], object]]:
        return {DECODER_FILE: StoredDecoder.copy_of(training_model.decoder).save}

    def restore(self, folder: Path) -> None:
        self.decoder = StoredDecoder.of(folder)
        if self.decoder and self.autoencoder is not None:
            self.decoder.fill(self.autoencoder.decoder)

    def plot(self, model: keras.Model, recipe: Recipe, images: np.ndarray) -> Figure:
        """Draws a row of originals, one of what the encoder sees, and one of reconstructions."""
        training_model = self.training_model(model, recipe)
        step = math.ceil(len(images) / _PLOTTED_IMAGES)
        result = reconstruct_pixels(training_model, images[::step])
        count = len(result.original)
        figure, axes = plotting.panels(3 * count, count, 1.8, 2.0)
        titles = [title for title in ("original", "masked", "reconstruction") for _ in range(count)]
        for ax, pixels, title in zip(axes, np.concatenate(result), titles, strict=True):
            plotting.show(ax, pixels, title, fontsize=9)
        if training_model.decoder.settings.normalize_pixels:
            caveat = "Each restored patch has the original's brightness and contrast."
            figure.supxlabel(caveat, fontsize=9, wrap=True)
        return figure


# By the recipe's `loss`.
PRETRAINING: dict[str, type[Procedure]] = {"masked": MaskedPatches, "autoencoder": Autoencoding}


def unwrap_autoencoder(start: Any, recipe: Any, overrides: dict[str, Any]) -> tuple[Any, Any, dict]:
    """Replaces an autoencoder by its ViT, and moves its other settings into the overrides."""
    if not isinstance(start, MaskedAutoencoder):
        return start, recipe, overrides
    fields = {"mask_rate": start.mask_rate, "decoder": start.decoder.settings.to_dict()}
    if recipe == "finetune":  # The default of `train`.
        recipe = "mae"
    return start.vit, recipe, fields | overrides
