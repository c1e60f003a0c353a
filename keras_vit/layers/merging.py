"""Token merging (arXiv 2210.09461): a block that passes on fewer tokens than it received."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_vit.backend import Tensor
from keras_vit.config import register
from keras_vit.layers.block import TransformerBlock
from keras_vit.layers.common import bias_for, first_rows, gather


@register
class MergingBlock(TransformerBlock):
    """Merges the most alike pairs of tokens between attention and the MLP.

    It takes and returns tokens with their `sizes`, `(batch, tokens)`: how many patches each
    stands for. Its weights are those of a `TransformerBlock`.
    """

    def __init__(self, num_heads: int, mlp_dim: int, merge_tokens: int, **kwargs: Any) -> None:
        super().__init__(num_heads, mlp_dim, **kwargs)
        self.merge_tokens = merge_tokens

    def call(
        self,
        tokens: Tensor,
        sizes: Tensor = None,
        class_token_only: bool = False,
        training: bool | None = None,
    ) -> tuple[Tensor, Tensor]:
        rows = 1 if class_token_only else None
        z, keys = self._attend(tokens, training, rows, bias=bias_for(sizes))
        sizes = ops.ones_like(z[..., 0]) if sizes is None else first_rows(sizes, rows)
        if count := self._count(z.shape[1]):
            z, sizes = _merge(z, sizes, *_match(keys, count, self.settings.num_prefix_tokens))
        return self._transform(z, training), sizes

    def _count(self, tokens: int) -> int:
        """Returns the tokens that are merged away: at most half of the patch tokens."""
        return min(self.merge_tokens, (tokens - self.settings.num_prefix_tokens) // 2)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "merge_tokens": self.merge_tokens}

    def compute_output_spec(
        self, tokens: Tensor, class_token_only: bool = False, **_: Any
    ) -> tuple[keras.KerasTensor, keras.KerasTensor]:
        batch, count, width = tokens.shape
        count = 1 if class_token_only else count - self._count(count)
        shapes = (batch, count, width), (batch, count)
        first, second = (keras.KerasTensor(shape, self.compute_dtype) for shape in shapes)
        return first, second


def _match(keys: Tensor, count: int, prefix: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the tokens that stay, the tokens that move, and where in the result each moves to.

    Tokens are dealt alternately into A and B. The `count` tokens of A that are most like one
    of B join it. The rest of A come first in the result, and then B.

    `top_k` and comparisons stand in for `argmax`, `argsort` and scatter, which neither ONNX
    Runtime nor LiteRT runs as Keras exports them.
    """
    tokens = keys.shape[1]
    keys = ops.mean(ops.cast(ops.stop_gradient(keys), "float32"), axis=2)
    keys = keys * ops.rsqrt(ops.sum(keys * keys, axis=-1, keepdims=True) + 1e-12)
    first_a, first_b = prefix + prefix % 2, prefix + 1 - prefix % 2  # The prefix never merges.
    a, b = keys[:, first_a::2], keys[:, first_b::2]
    likeness, partners = ops.top_k(ops.matmul(a, ops.transpose(b, (0, 2, 1))), 1)
    chosen = ops.cast(ops.top_k(likeness[..., 0], count)[1], "int32")
    moves = first_a + 2 * chosen

    # Sorted by this rank, the prefix and A come first, then B, and last the tokens that move.
    index = np.arange(tokens, dtype="float32")
    in_b = index % 2 * (index >= prefix)
    rank = ops.add(2 * tokens * ops.sum(_one_hot(moves, tokens), -1), index + tokens * in_b)
    stays = ops.top_k(-rank, tokens - count)[1]
    first_of_b = tokens - count - b.shape[1]
    return stays, moves, first_of_b + gather(partners, chosen)[..., 0]


def _merge(
    z: Tensor, sizes: Tensor, stays: Tensor, moves: Tensor, to: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns each group's mean, weighted by its tokens' sizes, and each group's size."""
    own, moved = (gather(sizes[..., None], tokens) for tokens in (stays, moves))
    added = ops.cast(_one_hot(to, stays.shape[1]), z.dtype) * moved[:, None, :, 0]
    total = own + ops.sum(added, axis=-1, keepdims=True)
    z = own / total * gather(z, stays) + ops.matmul(added / total, gather(z, moves))
    return z, total[..., 0]


def _one_hot(indices: Tensor, size: int) -> Tensor:
    """`(batch, size, indices)`"""
    places = np.arange(size, dtype="float32")[:, None]
    return ops.cast(ops.equal(ops.cast(indices, "float32")[:, None], places), "float32")
