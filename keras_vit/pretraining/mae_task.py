"""Pre-training with a masked autoencoder, as a run's task."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_vit import plotting
from keras_vit.checkpoints import WITH_DECODER
from keras_vit.config import TASKS, ModelConfig, warn
from keras_vit.optimization import AdamW
from keras_vit.plotting import Figure
from keras_vit.pretraining.base import PretrainingTask
from keras_vit.pretraining.mae import MaskedAutoencoder
from keras_vit.pretraining.reconstruction import reconstructed
from keras_vit.pretraining.stored_decoders import FILE, StoredDecoder
from keras_vit.tasks import Task

_SHOWN = 6


class MAEPretraining(PretrainingTask):
    """A run's model is the ViT. Its decoder comes from the same start, and is kept beside it."""

    name = "autoencoder"
    own_loss = "MaskedAutoencoder has its own loss, on the pixels of the hidden patches."

    def __init__(
        self, decoder: StoredDecoder | None = None, given: MaskedAutoencoder | None = None
    ) -> None:
        self.decoder, self.given = decoder, given

    def optimizer(self, config: ModelConfig) -> keras.Optimizer:
        return AdamW(1e-4, weight_decay=0.05, beta_2=0.95)

    def with_start(self, start: Any) -> Task:
        if isinstance(start, MaskedAutoencoder):
            return MAEPretraining(StoredDecoder.copy_of(start.decoder), start)
        if isinstance(start, str | os.PathLike):
            return MAEPretraining(StoredDecoder.of(start))
        if start is not None and start.config.family in WITH_DECODER:
            warn(
                "A ViT holds no decoder, so a new one is trained. To go on with the checkpoint's, "
                "pass its name, or `MaskedAutoencoder.from_preset(...)`."
            )
        return MAEPretraining()

    def training_model(self, model: keras.Model, recipe: Any) -> MaskedAutoencoder:
        settings = {**(self.decoder.settings if self.decoder else {}), **recipe.decoder}
        training_model = MaskedAutoencoder(model, recipe.mask_rate, settings)
        if self.decoder:
            self.decoder.fill(training_model.decoder)
        return training_model

    def companions(self, training_model: keras.Model) -> dict[str, Callable[[Path], object]]:
        return {FILE: StoredDecoder.copy_of(training_model.decoder).save}

    def restore(self, folder: Path) -> None:
        self.decoder = StoredDecoder.of(folder)
        if self.decoder and self.given is not None:
            self.decoder.fill(self.given.decoder)

    def sketch(self, model: keras.Model, recipe: Any, images: np.ndarray) -> Figure:
        """Draws a row of originals, one of what the encoder sees, and one of reconstructions."""
        training_model = self.training_model(model, recipe)
        found = reconstructed(training_model, images[:: -(-len(images) // _SHOWN)])
        count = len(found.original)
        figure, axes = plotting.panels(3 * count, count, 1.8, 2.0)
        titles = [title for title in ("original", "masked", "reconstruction") for _ in range(count)]
        for ax, pixels, title in zip(axes, np.concatenate(found), titles, strict=True):
            plotting.show(ax, pixels, title, fontsize=9)
        if training_model.decoder.settings.normalize_pixels:
            caveat = "Each restored patch has the original's brightness and contrast."
            figure.supxlabel(caveat, fontsize=9, wrap=True)
        return figure


TASKS[MAEPretraining.name] = MAEPretraining()


def unwrapped(start: Any, recipe: Any, overrides: dict[str, Any]) -> tuple[Any, Any, dict]:
    """Returns the arguments of `train`, with an autoencoder as its ViT and a recipe's fields."""
    if not isinstance(start, MaskedAutoencoder):
        return start, recipe, overrides
    own = {"mask_rate": start.mask_rate, "decoder": start.decoder.settings.to_dict()}
    return start.vit, "mae" if recipe == "finetune" else recipe, own | overrides
