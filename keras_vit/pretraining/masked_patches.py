"""Masked patch prediction, the paper's self-supervised task (section 4.6, appendix B.1.2)."""

import functools
from typing import Any

import keras
from keras import ops

from keras_vit.backend import Tensor, gather
from keras_vit.config import checks, register
from keras_vit.layers import dense, normal
from keras_vit.models import Encoder, FitMethods, ViT, guards
from keras_vit.optimization import AdamW
from keras_vit.pretraining.base import AroundViT, check_maskable, mean_loss

MASK_TARGETS = ("mean_color", "downsampled", "pixels")
COLORS = 512  # Three bits for each of red, green and blue.


@register
class MaskedPatchModel(AroundViT, FitMethods, keras.Model):
    """Pre-trains a `ViT`, in place, to predict corrupted patches. Labels are ignored.

    Of the selected patches, 80% become a learned mask embedding, 10% become an unselected
    patch of the same image and 10% stay. Each predicts its target from its own output.

    The loss is built in, and a bare `compile()` gives Adam at 2e-4.

    Args:
        vit: The model to train. Its head, if it has one, is left alone.
        mask_target: "mean_color" (one of 512 colours), "downsampled" (a colour for each cell of
            the patch reduced to 4×4) or "pixels" (all its values, by squared error).
        mask_rate: The share of patches that is selected.

    Example:
        >>> vit = ViT(image_size=16, patch_size=4, hidden_dim=24, num_layers=1, num_classes=0)
        >>> task = MaskedPatchModel(vit)
        >>> task.compile()
        >>> history = task.fit(np.zeros((4, 16, 16, 3), "uint8"), verbose=0)
        >>> classifier = task.vit.reconfigure(num_classes=10)
    """

    def __init__(
        self, vit: ViT, mask_target: str = "mean_color", mask_rate: float = 0.5, **kwargs: Any
    ) -> None:
        _check_encoder(vit, checks.choice("mask_target", mask_target, MASK_TARGETS))
        defaults = {"name": "masked_patches", "dtype": vit.dtype_policy, "autocast": False}
        super().__init__(**defaults | kwargs)
        config = vit.config
        self.mask_target, self.mask_rate = mask_target, checks.rate("mask_rate", mask_rate)
        self.num_patches = config.grid[0] * config.grid[1]
        self.num_selected = round(mask_rate * self.num_patches)
        if not 0 < self.num_selected < self.num_patches:
            raise ValueError(
                f"`mask_rate={mask_rate}` selects {self.num_selected} of {self.num_patches} "
                "patches. It must select some and leave some."
            )

        self._attach(vit)
        self.mask_embedding = self.add_weight(
            name="mask_embedding", shape=(config.hidden_dim,), initializer=normal(0.02)
        )
        patch_dim = config.patch_size**2 * config.channels
        widths = {"mean_color": COLORS, "downsampled": 16 * COLORS, "pixels": patch_dim}
        self.decoder = dense(self, "head", widths[mask_target], kernel_initializer="zeros")
        self.decoder.build((None, config.hidden_dim))
        self.seeds = keras.random.SeedGenerator()
        self.built = True

    _loss_advice = "MaskedPatchModel has its own loss. Choose it with `mask_target=`."

    def _default_optimizer(self) -> keras.Optimizer:
        return AdamW(2e-4)

    def call(self, images: Tensor, training: bool | None = None) -> dict[str, Tensor]:
        """Returns the `selected` patches' indices and their `predictions`."""
        config = self.vit.config
        guards.check_batch(config, images)
        selected = []

        def corrupt(embeddings: Tensor) -> Tensor:
            corrupted, indices = self._corrupt(embeddings)
            selected.append(indices)
            return corrupted

        tokens = Encoder.of(self.vit)(images, corrupt=corrupt, training=training).tokens
        predictions = self.decoder(gather(tokens, selected[0] + config.num_prefix_tokens))
        return {"predictions": ops.cast(predictions, "float32"), "selected": selected[0]}

    def _corrupt(self, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the corrupted embeddings, and the `(batch, selected)` patches' indices."""
        count = self.num_selected
        shape = (ops.shape(embeddings)[0], self.num_patches)
        draw = functools.partial(keras.random.uniform, shape, dtype="float32", seed=self.seeds)
        order = ops.argsort(draw(), axis=1)
        is_selected = ops.argsort(order, axis=1) < count
        # A selected patch is never a donor: its copy would leak its target.
        donor_ranks = keras.random.randint(shape, count, self.num_patches, seed=self.seeds)
        donors = gather(embeddings, ops.take_along_axis(order, donor_ranks, axis=1))

        # Below 0.8 a patch is masked, below 0.9 it is replaced, and otherwise it stays.
        choice = ops.where(is_selected, draw(), 1.0)[..., None]
        mask = ops.cast(self.mask_embedding, embeddings.dtype)
        corrupted = ops.where(choice < 0.8, mask, ops.where(choice < 0.9, donors, embeddings))
        return corrupted, order[:, :count]

    def _targets(self, images: Tensor) -> Tensor:
        """Returns every patch's target: colours as `64·red + 8·green + blue`, or pixels."""
        config = self.vit.config
        (rows, columns), size = config.grid, config.patch_size
        cells = {"mean_color": 1, "downsampled": 4, "pixels": size}[self.mask_target]
        side = size // cells
        shape = (-1, rows, cells, side, columns, cells, side, config.channels)
        sums = ops.sum(ops.reshape(ops.cast(images, "float32"), shape), axis=(3, 6))
        sums = ops.transpose(sums, (0, 1, 3, 2, 4, 5))
        sums = ops.reshape(sums, (-1, self.num_patches, cells * cells, config.channels))
        if self.mask_target == "pixels":
            return ops.reshape(sums / 127.5 - 1, (-1, self.num_patches, size**2 * config.channels))
        levels = ops.clip(ops.cast(sums, "int32") // (32 * side * side), 0, 7)  # 3-bit means
        red, green, blue = (levels[..., i % config.channels] for i in range(3))
        return 64 * red + 8 * green + blue

    def compute_loss(
        self,
        x: Tensor = None,
        y: Tensor = None,
        y_pred: Any = None,
        sample_weight: Tensor = None,
        training: bool = True,
    ) -> Tensor:
        targets = gather(self._targets(x), y_pred["selected"])
        predictions = y_pred["predictions"]
        if self.mask_target == "pixels":
            losses = ops.square(predictions - targets)
        else:
            log_probs = ops.log_softmax(ops.reshape(predictions, (-1, COLORS)))
            losses = -ops.take_along_axis(log_probs, ops.reshape(targets, (-1, 1)), axis=1)
        per_image = ops.mean(ops.reshape(losses, (ops.shape(x)[0], -1)), axis=1)
        return mean_loss(per_image, sample_weight)

    def get_config(self) -> dict[str, Any]:
        return self._config_with(mask_target=self.mask_target, mask_rate=self.mask_rate)


def _check_encoder(vit: ViT, mask_target: str) -> None:
    check_maskable(vit, "Masked patch prediction")
    config = vit.config
    if mask_target != "pixels" and config.channels not in (1, 3):
        raise ValueError(
            f'Colours need 1 or 3 channels, not {config.channels}. Use `mask_target="pixels"`.'
        )
    if mask_target == "downsampled" and config.patch_size % 4:
        raise ValueError(
            f"A patch of {config.patch_size} cannot be reduced to 4x4. Use "
            '`mask_target="mean_color"`.'
        )
