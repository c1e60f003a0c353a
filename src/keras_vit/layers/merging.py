"""Token merging (arXiv 2210.09461): a block that passes on fewer tokens than it received."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_vit.layers.attention import first_rows
from keras_vit.layers.block import TransformerBlock
from keras_vit.layers.common import Tensor, register


def merged_count(tokens: int, wanted: int, class_token: bool) -> int:
    """Returns the tokens that a block merges away: at most half of its patch tokens."""
    return min(wanted, (tokens - class_token) // 2)


@register
class MergingBlock(TransformerBlock):
    """Merges the most alike pairs of tokens between attention and the MLP.

    It takes and returns tokens with their `sizes`, `(batch, tokens)`: how many patches each
    stands for. Its weights are those of a `TransformerBlock`.
    """

    def __init__(self, num_heads: int, mlp_dim: int, merge_tokens: int, **kwargs: Any) -> None:
        super().__init__(num_heads, mlp_dim, **kwargs)
        self._arguments["merge_tokens"] = merge_tokens

    def call(
        self,
        tokens: Tensor,
        sizes: Tensor = None,
        class_token_only: bool = False,
        training: bool | None = None,
    ) -> tuple[Tensor, Tensor]:
        rows = 1 if class_token_only else None
        z, keys = self._attend(tokens, rows, training, sizes)
        sizes = ops.ones_like(z[..., 0]) if sizes is None else first_rows(sizes, rows)
        if count := self._count(z.shape[1]):
            shares = _groups(keys, count, self._arguments["class_token"], z.dtype) * sizes[:, None]
            sizes = ops.sum(shares, axis=-1)
            z = ops.matmul(shares / sizes[..., None], z)
        return self._transform(z, None, training), sizes

    def _count(self, tokens: int) -> int:
        return merged_count(tokens, self._arguments["merge_tokens"], self._arguments["class_token"])

    def compute_output_spec(
        self, tokens: Tensor, class_token_only: bool = False, **_: Any
    ) -> tuple[keras.KerasTensor, keras.KerasTensor]:
        batch, count, width = tokens.shape
        count = 1 if class_token_only else count - self._count(count)
        shapes = (batch, count, width), (batch, count)
        first, second = (keras.KerasTensor(shape, self.compute_dtype) for shape in shapes)
        return first, second


def _groups(keys: Tensor, count: int, class_token: bool, dtype: Any) -> Tensor:
    """Returns `(batch, tokens - count, tokens)`, with a 1 where a token goes.

    Tokens are dealt alternately into A and B. The `count` tokens of A that are most like one
    of B join it. The rest of A come first in the result, and then B.

    `top_k` and comparisons stand in for `argmax`, `argsort` and scatter, which neither ONNX
    Runtime nor LiteRT runs as Keras exports them.
    """
    tokens = keys.shape[1]
    keys = ops.mean(ops.cast(ops.stop_gradient(keys), "float32"), axis=2)
    keys = keys * ops.rsqrt(ops.sum(keys * keys, axis=-1, keepdims=True) + 1e-12)
    a, b = keys[:, 2 * class_token :: 2], keys[:, 1::2]  # The class token never merges.
    likeness, partner = ops.top_k(ops.matmul(a, ops.transpose(b, (0, 2, 1))), 1)
    _, chosen = ops.top_k(likeness[..., 0], count)

    def one_hot(indices: Tensor, size: int) -> Tensor:
        places = np.arange(size, dtype="float32")[:, None]
        return ops.cast(ops.equal(ops.cast(indices, "float32")[:, None], places), "float32")

    moves = ops.sum(one_hot(chosen, a.shape[1]), axis=-1)
    first_of_b = tokens - count - b.shape[1]
    stays_at = ops.cumsum(1 - moves, axis=1) - int(not class_token)
    a_to = moves * (first_of_b + ops.cast(partner[..., 0], "float32")) + (1 - moves) * stays_at
    # Where the class token and B go is known beforehand. They read a zero from the padding.
    source, fixed = np.full(tokens, a.shape[1], "int32"), np.zeros(tokens, "float32")
    source[2 * class_token :: 2], fixed[1::2] = range(a.shape[1]), range(first_of_b, tokens - count)
    places = ops.add(ops.take(ops.pad(a_to, ((0, 0), (0, 1))), source, axis=1), fixed)
    return ops.cast(one_hot(places, tokens - count), dtype)
