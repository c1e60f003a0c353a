"""Equations 2 and 3: one Transformer block."""

import functools
from typing import Any

import keras

from keras_vit.backend import Function, Shape, Tensor, normalized
from keras_vit.config import MLPS, check_rematerialization, checks, register
from keras_vit.layers.attention import Attention, first_rows
from keras_vit.layers.common import Grid
from keras_vit.layers.mlp import ACTIVATIONS, MLP, LocalityMLP


class Branch(keras.layers.Layer):
    """What a residual branch passes before it is added: dropout, LayerScale, stochastic depth."""

    def __init__(self, dropout: float, scale: float | None, skip: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.first_scale = scale
        self.dropout = keras.layers.Dropout(dropout, name="dropout", dtype=self.dtype_policy)
        self.skip = keras.layers.Dropout(
            skip, noise_shape=(None, 1, 1), name="skip", dtype=self.dtype_policy
        )

    def build(self, input_shape: Shape) -> None:
        if self.first_scale is not None:
            self.scale = self.add_weight(
                name="scale",
                shape=input_shape[-1:],
                initializer=keras.initializers.Constant(self.first_scale),
            )

    def call(self, x: Tensor, training: bool | None = None) -> Tensor:
        if self.first_scale is not None:
            x = keras.ops.multiply(x, self.scale)
        for layer in (self.dropout, self.skip):
            if training and layer.rate:
                x = layer(x, training=True)
        return x


@register
class TransformerBlock(keras.layers.Layer):
    """A pre-norm Transformer block. Keeps the shape `(batch, tokens, width)`.

    Args:
        num_heads: Attention heads. Their number must divide the width.
        mlp_dim: The width of the MLP's hidden layer.
        mlp: "dense", or "locality" for a depthwise convolution between the two layers.
        activation: The dense MLP's: "gelu" (exact), "gelu_tanh", "relu" or "silu".
        norm_epsilon: LayerNorm's epsilon.
        qkv_bias: Whether queries, keys and values have a bias.
        layer_scale: The first value of a learned scale on each branch, if any.
        relative_positions: Whether attention learns a term for each offset between tokens.
        class_token: Whether the first token is a class token, which the locality MLP skips.
        dropout: The rate after each dense layer but those of queries, keys and values.
        attention_dropout: The rate on attention weights.
        stochastic_depth: The chance that an image skips a branch in training.
        lora_rank: The rank of LoRA adapters on queries and values, if any.
        rematerialize: Whether the backward pass computes each branch again, to save memory.

    Call arguments:
        tokens: The input.
        grid: For the locality MLP on a grid that is not square: `(rows, columns)`, or any
            tensor of shape `(batch, rows, columns, ...)`.
        class_token_only: Compute only the first token's row, `(batch, 1, width)`. That is
            all that a classifier reads from its last block.

    Example:
        >>> TransformerBlock(num_heads=3, mlp_dim=768)(keras.Input((197, 192))).shape
        (None, 197, 192)
    """

    def __init__(
        self,
        num_heads: int,
        mlp_dim: int,
        *,
        mlp: str = "dense",
        activation: str = "gelu",
        norm_epsilon: float = 1e-6,
        qkv_bias: bool = True,
        layer_scale: float | None = None,
        relative_positions: bool = False,
        class_token: bool = True,
        dropout: float = 0.0,
        attention_dropout: float = 0.0,
        stochastic_depth: float = 0.0,
        lora_rank: int | None = None,
        rematerialize: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._arguments: dict[str, Any] = {
            "num_heads": checks.integer("num_heads", num_heads),
            "mlp_dim": checks.integer("mlp_dim", mlp_dim),
            "mlp": checks.choice("mlp", mlp, MLPS),
            "activation": checks.choice("activation", activation, ACTIVATIONS),
            "norm_epsilon": checks.positive("norm_epsilon", norm_epsilon),
            "qkv_bias": checks.flag("qkv_bias", qkv_bias),
            "layer_scale": layer_scale,
            "relative_positions": checks.flag("relative_positions", relative_positions),
            "class_token": checks.flag("class_token", class_token),
            "dropout": checks.rate("dropout", dropout),
            "attention_dropout": checks.rate("attention_dropout", attention_dropout),
            "stochastic_depth": checks.rate("stochastic_depth", stochastic_depth),
            "lora_rank": None if lora_rank is None else checks.integer("lora_rank", lora_rank),
            "rematerialize": checks.flag("rematerialize", rematerialize),
        }
        check_rematerialization(rematerialize, dropout, attention_dropout)

        def part(kind: type[keras.Layer], name: str, *args: Any, **options: Any) -> keras.Layer:
            return kind(*args, **options, name=name, dtype=self.dtype_policy)

        norm, branch = keras.layers.LayerNormalization, (dropout, layer_scale, stochastic_depth)
        self.attention_norm = part(norm, "attention_norm", epsilon=norm_epsilon)
        heads = (num_heads, qkv_bias, attention_dropout, relative_positions, lora_rank)
        self.attention = part(Attention, "attention", *heads)
        self.attention_branch = part(Branch, "attention_branch", *branch)
        self.mlp_norm = part(norm, "mlp_norm", epsilon=norm_epsilon)
        if mlp == "locality":
            self.mlp = part(LocalityMLP, "mlp", mlp_dim, class_token, dropout)
        else:
            self.mlp = part(MLP, "mlp", mlp_dim, activation, dropout)
        self.mlp_branch = part(Branch, "mlp_branch", *branch)

    def build(self, input_shape: Shape) -> None:
        if len(input_shape) != 3:
            raise ValueError(
                f"TransformerBlock takes (batch, tokens, width). Received {tuple(input_shape)}."
            )
        for part in (self.attention_norm, self.attention, self.attention_branch):
            part.build(input_shape)
        for part in (self.mlp_norm, self.mlp, self.mlp_branch):
            part.build(input_shape)

    def call(
        self,
        tokens: Tensor,
        grid: Grid = None,
        class_token_only: bool = False,
        training: bool | None = None,
    ) -> Tensor:
        z, _ = self._attend(tokens, 1 if class_token_only else None, training)
        return self._transform(z, grid, training)

    def _attend(
        self, z: Tensor, rows: int | None, training: bool | None, sizes: Tensor = None
    ) -> tuple[Tensor, Tensor]:
        """z′ = MSA(LN(z)) + z, and the keys by which tokens can be merged."""
        msa = functools.partial(self.attention, rows=rows, sizes=sizes)
        attended, keys = self._run(self.attention_norm, msa, z, training)
        return self.attention_branch(attended, training=training) + first_rows(z, rows), keys

    def _transform(self, z: Tensor, grid: Grid, training: bool | None) -> Tensor:
        """z = MLP(LN(z′)) + z′"""
        transformed = self._run(self.mlp_norm, functools.partial(self.mlp, grid=grid), z, training)
        return self.mlp_branch(transformed, training=training) + z

    def _run(self, norm: keras.Layer, part: Function, z: Tensor, training: bool | None) -> Tensor:
        def branch(x: Tensor) -> Tensor:
            return part(normalized(norm, x, training), training=training)

        again = training and self._arguments["rematerialize"]
        return (keras.remat(branch) if again else branch)(z)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def compute_output_spec(
        self, tokens: Tensor, class_token_only: bool = False, **_: Any
    ) -> keras.KerasTensor:
        batch, count, width = tokens.shape
        shape = (batch, 1 if class_token_only else count, width)
        return keras.KerasTensor(shape, self.compute_dtype)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **self._arguments}
