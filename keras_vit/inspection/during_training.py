"""A Keras callback that draws one image's passage as training goes on."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import keras

from keras_vit import outputs
from keras_vit.config import checks
from keras_vit.images import as_pixels
from keras_vit.inspection.image_plots import plot_passage
from keras_vit.inspection.tracing import vit_config


class PassageCallback(keras.callbacks.Callback):
    """Writes `plot_passage` as `passage_007.png` and so on, in `fit` or in `training.train`.

    Args:
        image: The image to follow.
        output: The folder for the pictures.
        epochs: After how many epochs to draw; 0 is before training. Defaults to every one.

    Example:
        >>> photo = np.zeros((60, 80, 3), "uint8")
        >>> PassageCallback(photo, "runs/passage", epochs=[0, 5]).epochs
        {0, 5}
    """

    def __init__(
        self, image: Any, output: str | os.PathLike[str], epochs: Iterable[int] | None = None
    ) -> None:
        super().__init__()
        as_pixels(image)  # It fails now if it cannot be read. The model decides its range later.
        self.image, self.output = image, Path(output).expanduser()
        self.epochs = None if epochs is None else {checks.integer("epochs", n, 0) for n in epochs}

    def on_train_begin(self, logs: Any = None) -> None:
        vit_config(self._vit())  # Fails now, not after the first epoch.
        outputs.check(self.output.glob("passage_[0-9][0-9][0-9].png"))

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        # A run that resumes within its first epoch no longer has its first weights.
        if epoch == 0 and not int(keras.ops.convert_to_numpy(self.model.optimizer.iterations)):
            self._draw(0)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._draw(epoch + 1)

    def _vit(self) -> Any:
        return getattr(self.model, "vit", self.model)

    def _draw(self, epochs: int) -> None:
        if self.epochs is None or epochs in self.epochs:
            figure = plot_passage(self._vit(), self.image)
            figure.suptitle(f"After epoch {epochs}" if epochs else "Before training")
            outputs.write(self.output / f"passage_{epochs:03}.png", figure.savefig)
