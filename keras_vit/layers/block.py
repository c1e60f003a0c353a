"""Equations 2 and 3: a whole Transformer block, and then its attention."""

import contextlib
import contextvars
import functools
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_vit.backend import Function, Shape, Tensor, attention_kernel, linear, normalized
from keras_vit.config import BlockConfig, checks, register
from keras_vit.layers.common import Grid, as_matrix, as_tokens, built_dense, dropout_of, first_rows
from keras_vit.layers.locality import LocalityMLP
from keras_vit.layers.lora import LowRank
from keras_vit.layers.mlps import MLP, GatedMLP, SwiGLU
from keras_vit.layers.positions import ATTENTION_POSITIONS

MLP_LAYERS: dict[str, Any] = {
    "dense": MLP,
    "gated": GatedMLP,
    "swiglu": SwiGLU,
    "locality": LocalityMLP,
}


@register
class TransformerBlock(keras.layers.Layer):
    """A pre-norm Transformer block. Keeps the shape `(batch, tokens, width)`.

    Args:
        num_heads: Attention heads. Their number must divide the width.
        mlp_dim: The width of the MLP's hidden layer.
        mlp: "dense", "gated", "swiglu" or "locality", as in `ViTConfig`.
        activation: "gelu" (exact), "gelu_tanh", "quick_gelu", "relu" or "silu".
        norm_epsilon: LayerNorm's epsilon.
        qkv_bias: Whether queries, keys and values have a bias.
        key_bias: With `False`, the keys have none in any case.
        layer_scale: The first value of a learned scale on each branch, if any.
        relative_positions: Whether attention learns a term for each offset between tokens.
        positions: The same by name, as in `ViTConfig`. Only a kind that acts in attention counts.
        class_token: Whether the first token is a class token, which the locality MLP skips.
        num_prefix_tokens: The tokens before the patches, if they are not just that one.
        dropout: The rate after each dense layer but those of queries, keys and values.
        attention_dropout: The rate on attention weights.
        stochastic_depth: The chance that an image skips a branch in training.
        lora_rank: The rank of LoRA adapters on queries and values, if any.
        rematerialize: Whether the backward pass computes each branch again, to save memory.

    Call arguments:
        tokens: The input.
        grid: For the locality MLP or rotary positions, on a grid that is not square:
            `(rows, columns)`, or any tensor of shape `(batch, rows, columns, ...)`.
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
        key_bias: bool = True,
        layer_scale: float | None = None,
        relative_positions: bool = False,
        positions: str = "none",
        class_token: bool = True,
        num_prefix_tokens: int | None = None,
        dropout: float = 0.0,
        attention_dropout: float = 0.0,
        stochastic_depth: float = 0.0,
        lora_rank: int | None = None,
        rematerialize: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if num_prefix_tokens is None:
            num_prefix_tokens = int(checks.flag("class_token", class_token))
        if checks.flag("relative_positions", relative_positions):
            positions = "relative"
        self.settings = settings = BlockConfig(
            num_heads=num_heads,
            mlp_dim=mlp_dim,
            mlp=mlp,
            activation=activation,
            norm_epsilon=norm_epsilon,
            qkv_bias=qkv_bias,
            key_bias=key_bias,
            layer_scale=layer_scale,
            positions=positions,
            num_prefix_tokens=num_prefix_tokens,
            dropout=dropout,
            attention_dropout=attention_dropout,
            stochastic_depth=stochastic_depth,
            lora_rank=lora_rank,
            rematerialize=rematerialize,
        )
        norm = functools.partial(keras.layers.LayerNormalization, epsilon=norm_epsilon)
        policy = self.dtype_policy
        self.attention_norm = norm(name="attention_norm", dtype=policy)
        # Without `autocast`, the backend's kernels get the weights as they are stored.
        self.attention: Any = Attention(settings, name="attention", dtype=policy, autocast=False)
        self.attention_branch = Branch(settings, name="attention_branch", dtype=policy)
        self.mlp_norm = norm(name="mlp_norm", dtype=policy)
        self.mlp = MLP_LAYERS[mlp](settings, name="mlp", dtype=policy, autocast=False)
        self.mlp_branch = Branch(settings, name="mlp_branch", dtype=policy)

    def call(
        self,
        tokens: Tensor,
        grid: Grid = None,
        class_token_only: bool = False,
        training: bool | None = None,
    ) -> Tensor:
        z, _ = self._attend(tokens, training, grid=grid, rows=1 if class_token_only else None)
        return self._transform(z, training, grid=grid)

    def _attend(
        self, z: Tensor, training: bool | None, rows: int | None, **context: Any
    ) -> tuple[Tensor, Tensor]:
        """Equation 2, z′ = MSA(LN(z)) + z. It also returns the keys, by which tokens merge."""
        msa = functools.partial(self.attention, rows=rows, **context)
        residual, keys = self._after_norm(msa, self.attention_norm, z, training)
        return self.attention_branch(residual, training=training) + first_rows(z, rows), keys

    def _transform(self, z: Tensor, training: bool | None, grid: Grid = None) -> Tensor:
        """Equation 3, z = MLP(LN(z′)) + z′."""
        mlp = functools.partial(self.mlp, grid=grid)
        residual = self._after_norm(mlp, self.mlp_norm, z, training)
        return self.mlp_branch(residual, training=training) + z

    def _after_norm(self, part: Function, norm: keras.Layer, z: Tensor, training: Any) -> Tensor:
        def branch(x: Tensor) -> Tensor:
            return part(normalized(norm, x, training), training=training)

        if training and self.settings.rematerialize:
            return keras.remat(branch)(z)
        return branch(z)

    def build(self, input_shape: Shape) -> None:
        if len(input_shape) != 3:
            raise ValueError(
                f"TransformerBlock takes (batch, tokens, width). Received {tuple(input_shape)}."
            )
        for part in (self.attention_norm, self.attention, self.attention_branch):
            part.build(input_shape)
        for part in (self.mlp_norm, self.mlp, self.mlp_branch):
            part.build(input_shape)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def compute_output_spec(
        self, tokens: Tensor, class_token_only: bool = False, **_: Any
    ) -> keras.KerasTensor:
        batch, count, width = tokens.shape
        shape = (batch, 1 if class_token_only else count, width)
        return keras.KerasTensor(shape, self.compute_dtype)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **self.settings.to_dict()}


class Attention(keras.layers.Layer):
    """`softmax(QKᵀ/√d)·V` for each head, projected back to the tokens' width."""

    def __init__(self, settings: BlockConfig, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.settings = settings
        self.dropout = dropout_of(self, settings.attention_dropout)

    def build(self, input_shape: Shape) -> None:
        settings = self.settings
        _, num_tokens, width = input_shape
        if width % settings.num_heads:
            raise ValueError(
                f"`num_heads={settings.num_heads}` must divide the tokens' width {width}."
            )
        self.head_dim = width // settings.num_heads
        square = (width, width)
        self.query = built_dense(self, "query", square, "outputs", use_bias=settings.qkv_bias)
        has_key_bias = settings.qkv_bias and settings.key_bias
        self.key = built_dense(self, "key", square, "outputs", use_bias=has_key_bias)
        self.value = built_dense(self, "value", square, "outputs", use_bias=settings.qkv_bias)
        self.combine = built_dense(self, "combine", square, "inputs")
        if rank := settings.lora_rank:
            self.query_lora = LowRank(rank, width, name="query_lora", dtype=self.dtype_policy)
            self.value_lora = LowRank(rank, width, name="value_lora", dtype=self.dtype_policy)
        if layer_class := ATTENTION_POSITIONS.get(settings.positions):
            layer = layer_class(settings, name=settings.positions, dtype=self.dtype_policy)
            layer.build((None, num_tokens, settings.num_heads, self.head_dim))
            setattr(self, settings.positions, layer)  # Saved files key its weights by this name.

    def call(
        self,
        tokens: Tensor,
        rows: int | None = None,
        grid: Grid = None,
        bias: Tensor = None,
        query_tokens: Tensor = None,
        training: bool | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Returns the output, and the keys. `bias` is added to the logits.

        The queries come from all the tokens, from their first `rows`, or from `query_tokens`.
        """
        query_tokens = first_rows(tokens, rows) if query_tokens is None else query_tokens
        queries = self._heads("query", query_tokens)  # (batch, tokens, heads, d)
        keys, values = self._heads("key", tokens), self._heads("value", tokens)
        kernel = attention_kernel(tokens, training)
        if self.settings.positions in ATTENTION_POSITIONS:
            queries, keys, bias = getattr(self, self.settings.positions)(queries, keys, grid=grid)
            if bias is not None:  # A fused kernel computes no gradient for a learned bias.
                kernel = None

        # A fused kernel never materialises the weights, which a watcher and dropout need.
        if kernel and not _watcher.get() and not (training and self.dropout.rate):
            heads = kernel(queries, keys, values, bias)
        else:
            weights = self.dropout(self._weights(queries, keys, bias), training=training)
            heads = ops.matmul(weights, ops.transpose(values, (0, 2, 1, 3)))
            heads = ops.transpose(heads, (0, 2, 1, 3))
        width = self.settings.num_heads * self.head_dim
        joined = ops.reshape(heads, (-1, ops.shape(heads)[1], width))
        return as_tokens(linear(self.combine, as_matrix(joined)), like=joined), keys

    def _heads(self, name: str, tokens: Tensor) -> Tensor:
        matrix = as_matrix(tokens)
        projected = linear(getattr(self, name), matrix)
        if adapter := getattr(self, f"{name}_lora", None):
            projected = projected + adapter(matrix)
        shape = (-1, ops.shape(tokens)[1], self.settings.num_heads, self.head_dim)
        return ops.reshape(projected, shape)

    def _weights(self, queries: Tensor, keys: Tensor, bias: Tensor) -> Tensor:
        """Returns `(batch, heads, queries, keys)`: what each token attends to."""
        queries = queries * self.head_dim**-0.5  # Before the product, or float16 may overflow.
        logits = ops.matmul(ops.transpose(queries, (0, 2, 1, 3)), ops.transpose(keys, (0, 2, 3, 1)))
        logits = ops.cast(logits, self.variable_dtype)
        if bias is not None:
            logits = logits + ops.cast(bias, self.variable_dtype)
        # A softmax over one key is 1, but Keras's would warn of a likely mistake.
        weights = ops.exp(logits - logits) if logits.shape[-1] == 1 else ops.softmax(logits)
        weights = ops.cast(weights, self.compute_dtype)
        watcher = _watcher.get()
        return watcher(weights) if watcher else weights


class Branch(keras.layers.Layer):
    """Applies LayerScale, dropout and stochastic depth to a residual branch's output."""

    def __init__(self, settings: BlockConfig, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.first_scale = settings.layer_scale
        self.dropout = dropout_of(self, settings.dropout)
        self.skip = keras.layers.Dropout(
            settings.stochastic_depth,
            noise_shape=(None, 1, 1),
            name="skip",
            dtype=self.dtype_policy,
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


class CausalBlock(TransformerBlock):
    """The block of CLIP's text tower: a token attends only to itself and to those before it."""

    def call(self, tokens: Tensor) -> Tensor:  # type: ignore[override]
        count = tokens.shape[1]
        mask = np.triu(np.full((1, 1, count, count), -1e9, "float32"), 1)
        z, _ = self._attend(tokens, training=False, rows=None, bias=ops.convert_to_tensor(mask))
        return self._transform(z, training=False)


_watcher = contextvars.ContextVar[Function | None]("watcher", default=None)


@contextlib.contextmanager
def watching_attention(watcher: Function) -> Iterator[None]:
    """Inside, each block hands its attention weights to `watcher`, and uses what it returns."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)
