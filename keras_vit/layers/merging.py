"""Token merging (arXiv 2210.09461): a block that passes on fewer tokens than it received."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_vit.backend import Tensor, gather
from keras_vit.config import register
from keras_vit.layers.block import TransformerBlock
from keras_vit.layers.common import bias_for, first_rows


@register
class MergingBlock(TransformerBlock):
    """Merges the most similar pairs of tokens between attention and the MLP.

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
            with keras.name_scope("merging"):  # By this name, an export keeps it in floats.
                z, sizes = _merge(z, sizes, keys, count, self.settings.num_prefix_tokens)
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
        sizes = keras.KerasTensor((batch, count), self.compute_dtype)
        return keras.KerasTensor((batch, count, width), self.compute_dtype), sizes


def _merge(
    z: Tensor, sizes: Tensor, keys: Tensor, count: int, prefix: int
) -> tuple[Tensor, Tensor]:
    """Returns fewer tokens, and their sizes. A merged token is the size-weighted mean of its group.

    Bipartite matching: patches alternate between sets A and B. The `count` tokens of A that are
    most similar to one of B merge into it. The result has the prefix, the rest of A, and then B.
    """
    first_a, first_b = prefix + prefix % 2, prefix + 1 - prefix % 2  # A is even, and B is odd.
    order, partners = _match(keys, first_a, first_b)
    sources = first_a + 2 * order[:, :count]  # (batch, count) indices into `z`
    sizes = sizes[..., None]
    b, b_sizes = z[:, first_b::2], sizes[:, first_b::2]

    # A one-hot product replaces a scatter, which the export runtimes lack or run slowly.
    targets = ops.cast(gather(partners, order[:, :count]), "float32")
    one_hot = ops.cast(ops.equal(targets, np.arange(b.shape[1], dtype="float32")), z.dtype)
    added = ops.transpose(one_hot * gather(sizes, sources), (0, 2, 1))  # (batch, B, count)
    totals = b_sizes + ops.sum(added, axis=-1, keepdims=True)
    b = b_sizes / totals * b + ops.matmul(added / totals, gather(z, sources))

    kept, kept_sizes = [], []
    if prefix:
        kept.append(z[:, :prefix])
        kept_sizes.append(sizes[:, :prefix])
    if num_unmerged := order.shape[1] - count:
        ascending = -ops.top_k(-ops.cast(order[:, count:], "float32"), num_unmerged)[0]  # A sort.
        unmerged = first_a + 2 * ops.cast(ascending, "int32")
        kept.append(gather(z, unmerged))
        kept_sizes.append(gather(sizes, unmerged))
    z = ops.concatenate([*kept, b], axis=1)
    return z, ops.concatenate([*kept_sizes, totals], axis=1)[..., 0]


def _match(keys: Tensor, first_a: int, first_b: int) -> tuple[Tensor, Tensor]:
    """Ranks A by its cosine similarity to B, and returns the nearest of B for each of A.

    `top_k` stands in for `argmax` and `argsort`, which neither ONNX Runtime nor LiteRT runs as
    Keras exports them.
    """
    keys = ops.mean(ops.cast(ops.stop_gradient(keys), "float32"), axis=2)
    keys = keys * ops.rsqrt(ops.sum(keys * keys, axis=-1, keepdims=True) + 1e-12)
    a, b = keys[:, first_a::2], keys[:, first_b::2]
    similarity, partners = ops.top_k(ops.matmul(a, ops.transpose(b, (0, 2, 1))), 1)
    return ops.cast(ops.top_k(similarity[..., 0], a.shape[1])[1], "int32"), partners
