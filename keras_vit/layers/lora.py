"""LoRA (arXiv 2106.09685), as weights of its own.

Keras's `enable_lora` computes the gradient of the whole kernel, and its saved factors come back
as zeros that cannot learn.
"""

from typing import Any

import keras
from keras import ops

from keras_vit.backend import Shape, Tensor
from keras_vit.layers.common import initializer


class LowRank(keras.layers.Layer):
    """`x·down·up`, which is added to a square projection and starts at zero."""

    def __init__(self, rank: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.rank = rank

    def build(self, input_shape: Shape) -> None:
        width = input_shape[-1]
        first = initializer("lecun_normal")
        self.down = self.add_weight(name="down", shape=(width, self.rank), initializer=first)
        self.up = self.add_weight(name="up", shape=(self.rank, width), initializer="zeros")

    def call(self, matrix: Tensor) -> Tensor:
        return ops.matmul(ops.matmul(matrix, self.down), self.up)
