"""The paper's equations 1 to 4. Every use of a ViT's layers goes through `Encoder`."""

import dataclasses
from collections.abc import Mapping
from typing import Self

import keras
from keras import ops

from keras_vit.backend import Function, Tensor, gather
from keras_vit.config import POOLINGS, ViTConfig, needs_grid
from keras_vit.layers import Grid, MergingBlock, PatchGrid, first_tokens

Mode = dict[str, bool]  # The `training` argument of the layers, if they are to get one.


@dataclasses.dataclass(frozen=True)
class Encoded:
    """What an encoder computed. Tokens are `(batch, tokens, width)`, with the prefix first."""

    pixels: Tensor  # The images, normalised.
    grid: Grid  # The rows and columns of patches.
    embeddings: Tensor  # The tokens before the first block,
    blocks: list[Tensor]  # after each block,
    tokens: Tensor  # and as the pooling reads them.
    features: Tensor  # `(batch, width)`, which a head reads.


class Encoder:
    """Runs a ViT's layers. It is a plain object, so the graph that Keras saves stays flat."""

    def __init__(self, config: ViTConfig, layers: Mapping[str, keras.Layer]) -> None:
        self.config, self.layers = config, layers

    def __call__(
        self,
        images: Tensor,
        *,
        every_token: bool = True,
        corrupt: Function | None = None,
        keep: Tensor = None,
        training: bool | None = None,
    ) -> Encoded:
        """Encodes a batch of images, or a `keras.Input`.

        Args:
            images: Pixels from 0 to 255.
            every_token: With `False`, the last block computes only what the pooling reads.
            corrupt: Changes the patch embeddings, before they get their positions.
            keep: The `(batch, count)` indices of the only patches that the blocks are to see.
            training: For a call inside a layer. In a functional model, Keras passes it at run time.
        """
        mode = {} if training is None else {"training": training}
        pixels = self.layers["normalization"](images)
        patches, grid = self._patches(pixels, mode)
        z = embeddings = self._embed(patches, grid, corrupt, mode)  # 1. z₀ = [class; xE] + E_pos
        if keep is not None:
            z = self._keep_patches(z, keep)
        blocks, sizes = [], None
        for index in range(self.config.num_layers):
            z, sizes = self._block(index, z, sizes, grid, every_token, mode)  # 2 and 3
            blocks.append(z)
        tokens, features = self._read_out(z, sizes)  # 4. y = LN(z⁰)
        return Encoded(pixels, grid, embeddings, blocks, tokens, features)

    @classmethod
    def of(cls, vit: keras.Model) -> Self:
        """Returns the encoder of a model's own layers."""
        stem = vit.config.stem
        return cls(vit.config, {"stem" if x is stem else x.name: x for x in vit.layers})

    def _patches(self, pixels: Tensor, mode: Mode) -> tuple[Tensor, Grid]:
        """Returns the flattened patches of the images, or of their feature maps, and the grid."""
        config, maps = self.config, pixels
        if config.stem is not None:
            maps = self.layers["stem"](maps, **mode)
        grid = config.grid
        if config.variable_size:
            grid = PatchGrid(config.patch_size, name="grid", dtype=maps.dtype)(maps)
        return self.layers["patches"](maps), grid

    def _embed(self, patches: Tensor, grid: Grid, corrupt: Function | None, mode: Mode) -> Tensor:
        if corrupt is None:
            z = self.layers["embedding"](patches, grid=grid, **mode)
        else:
            z = first_tokens(self.layers["embedding"], patches, grid, corrupt, **mode)
        return self.layers["pre_norm"](z) if self.config.pre_norm else z

    def _keep_patches(self, z: Tensor, keep: Tensor) -> Tensor:
        if setting := needs_grid(self.config):
            raise ValueError(f"With {setting} the blocks need every patch.")
        prefix = self.config.num_prefix_tokens
        return ops.concatenate([z[:, :prefix], gather(z, keep + prefix)], axis=1)

    def _block(
        self, index: int, z: Tensor, sizes: Tensor, grid: Grid, every_token: bool, mode: Mode
    ) -> tuple[Tensor, Tensor]:
        """Returns a block's tokens and, if they merge, the patches that each stands for."""
        config, block = self.config, self.layers[f"block_{index}"]
        if config.position_placement != "once":
            table = index if config.position_placement == "each_block" else 0
            z = self.layers[f"positions_{table}"](z, grid=grid)
            if index == 0:
                z = self.layers["dropout"](z, **mode)
        options = mode | ({"grid": grid} if needs_grid(config) else {})
        is_last = index == config.num_layers - 1
        if is_last and not every_token and POOLINGS[config.pooling].reads_first_token:
            options["class_token_only"] = True
        if isinstance(block, MergingBlock):
            return block(z, sizes=sizes, **options)
        return block(z, **options), None

    def _read_out(self, z: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the last tokens, and the features that are pooled from them."""
        config, layers = self.config, self.layers
        tokens = layers["norm"](z) if config.final_norm == "before_pooling" else z
        y = layers["pooling"](tokens, sizes=sizes)
        if config.final_norm == "after_pooling":
            y = layers["norm"](y)
        if config.projection_dim:
            y = layers["projection"](y)
        return tokens, y
