"""The Vision Transformer: an `Encoder` and a task's head, as a functional Keras model."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_vit.config import ViTConfig, check_unmerged, checks, create, register
from keras_vit.layers import FeatureGrid
from keras_vit.models.base import ImageModel, dense_inputs, policy_for
from keras_vit.models.encoder import Encoder
from keras_vit.models.keras_stems import with_stem_defaults
from keras_vit.models.parts import encoder_parts, place_and_freeze
from keras_vit.tasks import task_of


@register
class ViT(ImageModel):
    """A Vision Transformer, plain or hybrid.

    It takes channels-last pixels from 0 to 255 and returns float32 logits.

    Args:
        name: The model's name.
        dtype: Its precision, such as "mixed_bfloat16", or "auto" for the fastest on this
            backend and device. Defaults to Keras's global policy.
        **settings: The fields of `ViTConfig`. The defaults give B/16.

    Example:
        >>> model = ViT(image_size=32, patch_size=4, hidden_dim=48, num_layers=4,
        ...             num_heads=4, mlp_dim=192, num_classes=10)
        >>> model.output_shape
        (None, 10)
    """

    _config_class = ViTConfig
    config: ViTConfig

    def __init__(
        self, *, name: str = "vit", dtype: Any = None, trainable: bool = True, **settings: Any
    ) -> None:
        config = create(ViTConfig, with_stem_defaults(settings))
        policy = policy_for(config, dtype)
        parts = encoder_parts(config, policy)
        task = task_of(config)
        encoder = Encoder(config, {name: part.layer for name, part in parts.items()})

        images = keras.Input(config.input_shape, dtype="float32", name="images")
        encoded = encoder(images, every_token=task.is_dense)
        head = task.head(config, policy)
        spatial = {}
        if task.is_dense:
            spatial = dense_inputs(encoded.pixels, encoded.blocks, encoded.grid)
        super().__init__(config, images, encoded.features, head, name, dtype, trainable, **spatial)
        place_and_freeze(config, parts.values())

    def feature_extractor(
        self, blocks: Sequence[int] = (-1,), *, form: str = "grid", normalize: bool = False
    ) -> keras.Model:
        """Returns a plain Keras model of chosen blocks' outputs. It shares these weights.

        Args:
            blocks: Indices of blocks, from 0. Negative ones count from the last.
            form: "grid" gives `(batch, rows, columns, width)` of the patches alone;
                "tokens" gives `(batch, tokens, width)`, with any class token and registers first.
            normalize: Whether each output passes through the final LayerNorm.

        Returns:
            A model with one output for each block, in the order given. As in any Keras
            model, a single output is a tensor and several are a list.

        Example:
            >>> model = ViT(image_size=32, patch_size=8, hidden_dim=24, num_layers=3, num_heads=2)
            >>> model.feature_extractor(blocks=[0, -1]).output_shape
            [(None, 4, 4, 24), (None, 4, 4, 24)]
        """
        config = self.config
        if checks.choice("form", form, ("grid", "tokens")) == "grid":
            check_unmerged(config, "A feature grid")
        if normalize and config.final_norm == "none":
            raise ValueError("This model has no final LayerNorm. Use `normalize=False`.")
        depth = config.num_layers
        chosen = list(blocks) if isinstance(blocks, Sequence | np.ndarray) else [blocks]
        if not chosen or any(i not in range(-depth, depth) for i in chosen):
            raise ValueError(f"`blocks` must be from {-depth} to {depth - 1}. Received {blocks!r}.")

        images = keras.Input(config.input_shape, dtype="float32", name="images")
        encoded = Encoder.of(self)(images)
        features = [encoded.blocks[index] for index in chosen]
        if normalize:
            features = [self.get_layer("norm")(tokens) for tokens in features]
        if form == "grid":
            as_grid = FeatureGrid(
                config.num_prefix_tokens, name="feature_grid", dtype=self.dtype_policy
            )
            features = [as_grid(tokens, grid=encoded.grid) for tokens in features]
        outputs = features if len(features) > 1 else features[0]
        return keras.Model(images, outputs, name=f"{self.name}_features")
