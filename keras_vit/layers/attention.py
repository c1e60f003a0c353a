"""Multi-head self-attention on plain `Dense` layers."""

from typing import Any

import keras
from keras import ops

from keras_vit.backend import Shape, Tensor, attention_kernel, linear
from keras_vit.layers.common import as_matrix, dense
from keras_vit.layers.lora import LowRank
from keras_vit.layers.positions import RelativePositions


class Attention(keras.layers.Layer):
    """`softmax(QKᵀ/√d)·V` for each head, projected back to the tokens' width."""

    def __init__(
        self,
        num_heads: int,
        qkv_bias: bool,
        dropout: float,
        relative: bool,
        lora_rank: int | None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.num_heads, self.qkv_bias, self.is_relative = num_heads, qkv_bias, relative
        self.lora_rank = lora_rank
        self.dropout = keras.layers.Dropout(dropout, name="dropout", dtype=self.dtype_policy)

    def build(self, input_shape: Shape) -> None:
        _, num_tokens, width = input_shape
        if width % self.num_heads:
            raise ValueError(f"`num_heads={self.num_heads}` must divide the tokens' width {width}.")
        self.head_dim = width // self.num_heads
        self.query = dense(self, "query", width, use_bias=self.qkv_bias)
        self.key = dense(self, "key", width, use_bias=self.qkv_bias)
        self.value = dense(self, "value", width, use_bias=self.qkv_bias)
        self.combine = dense(self, "combine", width)
        for layer in (self.query, self.key, self.value, self.combine):
            layer.build((None, width))
        if self.lora_rank:
            self.query_lora = LowRank(self.lora_rank, name="query_lora", dtype=self.dtype_policy)
            self.value_lora = LowRank(self.lora_rank, name="value_lora", dtype=self.dtype_policy)
            self.query_lora.build((None, width))
            self.value_lora.build((None, width))
        if self.is_relative:
            self.relative = RelativePositions(num_tokens, name="relative", dtype=self.dtype_policy)
            self.relative.build((None, None, self.num_heads, self.head_dim))

    def call(
        self,
        tokens: Tensor,
        rows: int | None = None,
        sizes: Tensor = None,
        training: bool | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Returns the output for the first `rows` tokens, or for all of them, and the keys.

        A merged token draws the attention of all the `sizes` patches that it stands for.
        """
        queries = self._heads(self.query, first_rows(tokens, rows))
        keys = self._heads(self.key, tokens)
        bias = None if sizes is None else ops.log(sizes)[:, None, None]
        kernel = attention_kernel(tokens, training)
        if kernel is None or self.is_relative or (training and self.dropout.rate):
            weights = self.dropout(self._weights(queries, keys, bias), training=training)
            output = self.mix(weights, tokens)
        else:
            values = self._heads(self.value, tokens)
            output = self._combined(kernel(queries, keys, values, bias))
        return output, keys

    def attention_weights(self, tokens: Tensor) -> Tensor:
        """Returns `(batch, heads, queries, keys)`: what each token attends to."""
        return self._weights(self._heads(self.query, tokens), self._heads(self.key, tokens))

    def mix(self, weights: Tensor, tokens: Tensor) -> Tensor:
        """Returns the output under these attention weights."""
        values = ops.transpose(self._heads(self.value, tokens), (0, 2, 1, 3))
        return self._combined(ops.transpose(ops.matmul(weights, values), (0, 2, 1, 3)))

    def _combined(self, heads: Tensor) -> Tensor:
        width = self.num_heads * self.head_dim
        matrix = linear(self.combine, ops.reshape(heads, (-1, width)))
        return ops.reshape(matrix, (-1, ops.shape(heads)[1], width))

    def _heads(self, projection: keras.Layer, tokens: Tensor) -> Tensor:
        shape = (-1, ops.shape(tokens)[1], self.num_heads, self.head_dim)
        matrix = as_matrix(tokens)
        projected = linear(projection, matrix)
        if self.lora_rank and projection is not self.key:
            projected = projected + getattr(self, f"{projection.name}_lora")(matrix)
        return ops.reshape(projected, shape)

    def _weights(self, queries: Tensor, keys: Tensor, bias: Tensor = None) -> Tensor:
        queries = queries * self.head_dim**-0.5  # Before the product, lest float16 overflow.
        logits = ops.matmul(ops.transpose(queries, (0, 2, 1, 3)), ops.transpose(keys, (0, 2, 3, 1)))
        if self.is_relative:
            logits = logits + self.relative(queries)
        logits = ops.cast(logits, self.variable_dtype)
        if bias is not None:
            logits = logits + ops.cast(bias, self.variable_dtype)
        # With one key the answer is 1, and Keras's softmax warns of a likely mistake.
        weights = ops.exp(logits - logits) if logits.shape[-1] == 1 else ops.softmax(logits)
        return ops.cast(weights, self.compute_dtype)


def first_rows(tokens: Tensor, rows: int | None) -> Tensor:
    """Returns the first `rows` tokens, or all of them without a copy."""
    if rows is None:
        return tokens
    # Of a sequence whose length it does not know, TensorFlow would not know the slice's either.
    return ops.reshape(tokens[:, :rows], (-1, rows, *tokens.shape[2:]))
