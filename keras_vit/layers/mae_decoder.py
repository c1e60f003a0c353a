"""A masked autoencoder's decoder, which restores all patches from the tokens of a few."""

import dataclasses
from typing import Any, Self

import keras
from keras import ops

from keras_vit.backend import Shape, Tensor, gather
from keras_vit.config import ACTIVATIONS, Record, ViTConfig, check_field, checks, create
from keras_vit.layers.block import TransformerBlock
from keras_vit.layers.common import dense, normal, repeated
from keras_vit.layers.positions import PositionEmbedding


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecoderConfig(Record):
    """What `MaskedAutoencoder` documents as `decoder`."""

    hidden_dim: int
    num_layers: int
    num_heads: int
    mlp_dim: int
    position_grid: tuple[int, int]
    normalize_pixels: bool = True
    activation: str = "gelu"
    norm_epsilon: float = 1e-6

    def __post_init__(self) -> None:
        for name in ("hidden_dim", "num_layers", "num_heads", "mlp_dim"):
            check_field(self, name, checks.integer)
        check_field(self, "position_grid", checks.pair)
        check_field(self, "normalize_pixels", checks.flag)
        check_field(self, "activation", checks.choice, ACTIVATIONS)
        check_field(self, "norm_epsilon", checks.positive)
        if self.hidden_dim % self.num_heads or self.hidden_dim % 4:
            raise ValueError(
                f"The decoder's `hidden_dim` of {self.hidden_dim} must divide by 4, and by its "
                f"`num_heads` of {self.num_heads}."
            )

    @classmethod
    def beside(cls, encoder: ViTConfig, **given: Any) -> Self:
        """Fills in the sizes. For B/16 and larger they are 512 wide, 8 blocks and 16 heads."""
        default = min(512, max(32, encoder.hidden_dim * 2 // 3 // 32 * 32))
        width = checks.integer("hidden_dim", given.get("hidden_dim", default))
        sizes = {
            "hidden_dim": width,
            "num_layers": min(8, max(1, encoder.hidden_dim // 96)),
            "num_heads": width // 32 if width % 32 == 0 else 1,
            "mlp_dim": 4 * width,
            "position_grid": encoder.grid,
        }
        return create(cls, sizes | given)


class Restorer(keras.layers.Layer):
    """Puts a mask token in each masked patch's place, and predicts the pixels of every patch."""

    def __init__(
        self, settings: DecoderConfig, encoder: ViTConfig, values: int, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.settings, self.grid, self.prefix = settings, encoder.grid, encoder.num_prefix_tokens
        policy = self.dtype_policy
        self.embedding = dense(self, "embedding", settings.hidden_dim)
        self.positions = PositionEmbedding(
            "fixed", settings.position_grid, self.prefix, "bicubic", name="positions", dtype=policy
        )
        self.blocks = [
            TransformerBlock(
                settings.num_heads,
                settings.mlp_dim,
                activation=settings.activation,
                norm_epsilon=settings.norm_epsilon,
                num_prefix_tokens=self.prefix,
                rematerialize=encoder.rematerialize,
                name=f"block_{index}",
                dtype=policy,
            )
            for index in range(settings.num_layers)
        ]
        epsilon = settings.norm_epsilon
        self.norm = keras.layers.LayerNormalization(epsilon=epsilon, name="norm", dtype=policy)
        self.head = dense(self, "head", values)

    def build(self, input_shape: Shape) -> None:
        width = self.settings.hidden_dim
        self.mask_token = self.add_weight(
            name="mask_token", shape=(1, width), initializer=normal(0.02)
        )
        self.embedding.build(input_shape)
        shape = (None, self.prefix + self.grid[0] * self.grid[1], width)
        layers: list[keras.Layer] = [self.positions, *self.blocks, self.norm, self.head]
        for layer in layers:
            layer.build(shape)

    def call(self, tokens: Tensor, ranks: Tensor, training: bool | None = None) -> Tensor:
        """`ranks` is each patch's index among the visible tokens, or beyond them if masked."""
        z = self.embedding(tokens)
        visible = z.shape[1] - self.prefix
        choices = ops.concatenate([z[:, self.prefix :], repeated(self.mask_token, z)], axis=1)
        patches = gather(choices, ops.minimum(ranks, visible))
        z = self.positions(ops.concatenate([z[:, : self.prefix], patches], axis=1), grid=self.grid)
        for block in self.blocks:
            z = block(z, training=training)
        return self.head(self.norm(z[:, self.prefix :]))
