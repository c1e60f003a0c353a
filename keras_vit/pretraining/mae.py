"""The masked autoencoder (arXiv 2111.06377)."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import keras
import numpy as np
from keras import ops

from keras_vit.backend import Tensor, replicas
from keras_vit.config import ViTConfig, checks, give_place, needs_grid, register, weight_channels
from keras_vit.data import image_sources
from keras_vit.inference import prefetched
from keras_vit.layers import DecoderConfig, Patches, PixelNormalization, Restorer
from keras_vit.models import Encoder, FitMethods, ViT, guards
from keras_vit.optimization import AdamW
from keras_vit.pretraining.base import AroundViT, check_maskable, mean_loss
from keras_vit.pretraining.stored_decoders import StoredDecoder

_EPSILON = 1e-6  # Added to a patch's variance.
_BATCH = 16
_GREY = 128  # Hidden patches are drawn in this.


class Reconstruction(NamedTuple):
    """Three versions of each image, as `(images, height, width, channels)` from 0 to 255.

    Example:
        >>> autoencoder.reconstruct("cat.jpg").restored.shape  # doctest: +SKIP
        (1, 224, 224, 3)
    """

    original: np.ndarray
    masked: np.ndarray
    restored: np.ndarray


@register
class MaskedAutoencoder(AroundViT, FitMethods, keras.Model):
    """Pre-trains a `ViT`, in place, to restore an image from a few of its patches.

    The ViT sees only the visible patches, and a light decoder predicts the pixels of the others.
    Labels are ignored. The loss is built in, and a bare `compile()` gives AdamW.

    Args:
        vit: The encoder. Its head, if it has one, is left alone.
        mask_rate: The share of patches that is hidden.
        decoder: Any of `hidden_dim`, `num_layers`, `num_heads` and `mlp_dim`, which otherwise
            follow the ViT's width: 512, 8, 16 and 2,048 for B/16. With `normalize_pixels`, the
            default, each patch's target has a mean of 0 and a variance of 1.

    Example:
        >>> vit = ViT(image_size=16, patch_size=4, hidden_dim=24, num_layers=1, num_classes=0)
        >>> autoencoder = MaskedAutoencoder(vit)
        >>> autoencoder.compile()
        >>> history = autoencoder.fit(np.zeros((4, 16, 16, 3), "uint8"), verbose=0)
        >>> classifier = autoencoder.vit.reconfigure(num_classes=10)
    """

    def __init__(
        self,
        vit: ViT,
        mask_rate: float = 0.75,
        decoder: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        check_maskable(vit, "A masked autoencoder")
        config = vit.config
        if setting := needs_grid(config):
            raise ValueError(
                f"A masked autoencoder drops patches, but with {setting} the blocks need them all. "
                'Use `MaskedPatchModel`, or the recipe "pretrain_masked".'
            )
        defaults = {"name": "masked_autoencoder", "dtype": vit.dtype_policy, "autocast": False}
        super().__init__(**defaults | kwargs)
        self.mask_rate = checks.rate("mask_rate", mask_rate)
        self.num_patches = config.grid[0] * config.grid[1]
        self.num_visible = int(self.num_patches * (1 - mask_rate))
        if not 0 < self.num_visible < self.num_patches:
            raise ValueError(
                f"`mask_rate={mask_rate}` leaves {self.num_visible} of {self.num_patches} patches "
                "visible. It must hide some and leave some."
            )

        self._attach(vit)
        settings = DecoderConfig.beside(config, **decoder or {})
        patch_dim = config.patch_size**2 * weight_channels(config)
        self.decoder = Restorer(
            settings, config, patch_dim, name="decoder", dtype=self.dtype_policy
        )
        self.decoder.build((None, None, config.hidden_dim))
        give_place(self.decoder.weights, config.num_layers + 1, "norm")  # No layer decay.
        give_place(self.decoder.head.weights, 0, "head")
        # The targets need float32, and the ViT's own layers may compute in half precision.
        self.exact_pixels = PixelNormalization(config.mean, config.std, dtype="float32")
        self.exact_patches = Patches(config.patch_size, dtype="float32")
        self.seeds = keras.random.SeedGenerator()
        self.built = True

    @classmethod
    def from_preset(
        cls,
        preset: str | os.PathLike[str],
        *,
        mask_rate: float = 0.75,
        decoder: Mapping[str, Any] | None = None,
        **overrides: Any,
    ) -> Self:
        """Loads an encoder together with its decoder.

        Args:
            preset: "mae_b16", any `ViTMAEForPreTraining` as transformers saves it, or the folder
                of a run of the recipe "mae".
            mask_rate: As for the constructor.
            decoder: Settings to change that leave its weights' shapes, such as `normalize_pixels`.
            **overrides: As for `ViT.from_preset`, such as `image_size`.

        Example:
            >>> autoencoder = keras_vit.MaskedAutoencoder.from_preset("mae_b16")  # doctest: +SKIP
            >>> autoencoder.reconstruct("cat.jpg").restored.shape  # doctest: +SKIP
            (1, 224, 224, 3)
        """
        if (stored := StoredDecoder.of(preset)) is None:
            raise ValueError(
                f"{preset} has no decoder. To give it a new one, write "
                "`MaskedAutoencoder(ViT.from_preset(...))`."
            )
        vit = ViT.from_preset(preset, **overrides)
        model = cls(vit, mask_rate, {**stored.settings, **(decoder or {})})
        if overrides.get("load_weights", True):
            stored.fill(model.decoder)
        return model

    _loss_advice = "MaskedAutoencoder has its own loss, on the pixels of the hidden patches."

    def _default_optimizer(self) -> keras.Optimizer:
        return AdamW(1e-4, weight_decay=0.05, beta_2=0.95)

    def call(
        self, images: Tensor, hidden: Tensor = None, training: bool | None = None
    ) -> dict[str, Tensor]:
        """Returns the `predictions` for every patch's values, and which patches were `hidden`.

        Args:
            images: Pixels from 0 to 255.
            hidden: `(batch, patches)` scores, row by row. The `num_visible` lowest of an image
                stay visible. By default they are random, and outside training always the same.
            training: As in Keras.
        """
        guards.check_batch(self.vit.config, images)
        if hidden is None:
            shape = (ops.shape(images)[0], self.num_patches)
            seed = self.seeds if training else 0
            hidden = keras.random.uniform(shape, dtype="float32", seed=seed)
        if tuple(hidden.shape[1:]) != (self.num_patches,):
            raise ValueError(
                f"`hidden` needs a score for each of an image's {self.num_patches} patches. "
                f"Received the shape {tuple(hidden.shape)}."
            )
        order = ops.argsort(ops.cast(hidden, "float32"), axis=1)
        visible = order[:, : self.num_visible]  # (batch, visible) indices of patches
        ranks = ops.argsort(order, axis=1)  # (batch, patches), the inverse of `order`
        tokens = Encoder.of(self.vit)(images, keep=visible, training=training).tokens
        predictions = self.decoder(tokens, ranks, training=training)
        return {
            "predictions": ops.cast(predictions, "float32"),
            "hidden": ops.cast(ranks >= self.num_visible, "float32"),
        }

    def compute_loss(
        self,
        x: Tensor = None,
        y: Tensor = None,
        y_pred: Any = None,
        sample_weight: Tensor = None,
        training: bool = True,
    ) -> Tensor:
        targets = self.exact_patches(self.exact_pixels(x))
        if self.decoder.settings.normalize_pixels:
            centred = targets - ops.mean(targets, -1, keepdims=True)
            count = targets.shape[-1]
            variance = ops.sum(ops.square(centred), -1, keepdims=True) / max(count - 1, 1)
            targets = centred / ops.sqrt(variance + _EPSILON)
        errors = ops.mean(ops.square(y_pred["predictions"] - targets), axis=-1)
        total = ops.sum(errors * y_pred["hidden"], axis=1)
        return mean_loss(total / (self.num_patches - self.num_visible), sample_weight)

    def reconstruct(self, images: Any) -> Reconstruction:
        """Hides patches of each image, and fills them in. The visible ones stay as they are.

        With `normalize_pixels` the model predicts only a patch's pattern, so its brightness and
        its contrast are taken from the original.

        Args:
            images: As for `classify`.

        Example:
            >>> vit = ViT(image_size=16, patch_size=4, hidden_dim=24, num_layers=1, num_classes=0)
            >>> original, masked, restored = MaskedAutoencoder(vit).reconstruct(np.zeros((9, 9, 3)))
            >>> restored.shape
            (1, 16, 16, 3)
        """
        futures = prefetched(image_sources(images), self.config, _BATCH)
        pixels = [future.result() for _, future in futures]
        shape = (-1, *self.config.image_size, self.config.channels)
        return reconstruct_pixels(self, np.array(pixels, "float32").reshape(shape))

    def get_config(self) -> dict[str, Any]:
        return self._config_with(mask_rate=self.mask_rate, decoder=self.decoder.settings.to_dict())


def reconstruct_pixels(autoencoder: keras.Model, images: np.ndarray) -> Reconstruction:
    """Hides and restores images that already have the model's size."""
    config = autoencoder.config
    original = images.astype("float32")
    masked, restored = original.copy(), original.copy()
    for start in range(0, len(original), _BATCH):
        batch = slice(start, start + _BATCH)
        outputs = replicas.forward(autoencoder, original[batch], _BATCH, alone=True)
        hidden = np.repeat(outputs["hidden"][..., None], config.patch_size**2, axis=-1)
        is_hidden = _unpatchify(hidden, config) > 0
        masked[batch] = np.where(is_hidden, _GREY, original[batch])
        predicted = _as_pixels(autoencoder, outputs["predictions"], original[batch])
        restored[batch] = np.where(is_hidden, predicted, original[batch])
    return Reconstruction(original, masked, restored)


def _as_pixels(autoencoder: keras.Model, predictions: np.ndarray, images: np.ndarray) -> np.ndarray:
    """Undoes each patch's normalisation, and then the model's."""
    config = autoencoder.config
    if autoencoder.decoder.settings.normalize_pixels:
        patches = replicas.to_host(autoencoder.exact_patches(autoencoder.exact_pixels(images)))
        std = np.sqrt(patches.var(axis=-1, ddof=1, keepdims=True) + _EPSILON)
        predictions = predictions * std + patches.mean(axis=-1, keepdims=True)
    pixels = 255 * (_unpatchify(predictions, config) * config.std + config.mean)
    is_repeated = pixels.shape[-1] != config.channels  # Grey, for weights that read RGB.
    return np.clip(pixels.mean(axis=-1, keepdims=True) if is_repeated else pixels, 0, 255)


def _unpatchify(patches: np.ndarray, config: ViTConfig) -> np.ndarray:
    """Lays `(batch, patches, values)` out as images."""
    (rows, columns), size = config.grid, config.patch_size
    cells = patches.reshape(len(patches), rows, columns, size, size, -1).swapaxes(2, 3)
    return cells.reshape(len(patches), rows * size, columns * size, -1)
