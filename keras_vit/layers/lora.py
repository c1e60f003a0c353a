"""LoRA (arXiv 2106.09685), as weights of its own.

Keras's `enable_lora` computes the gradient of the whole kernel, and its saved factors come back
as zeros that cannot learn.
"""

from typing import Any

import keras
from keras import ops

from keras_vit.backend import Tensor
from keras_vit.config import give_role


class LowRank(keras.layers.Layer):
    """`x·down·up`, which is added to a square projection and starts at zero."""

    def __init__(self, rank: int, width: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        # Drawn even while a checkpoint is loaded, since it may have no adapters.
        self.down = self.add_weight(name="down", shape=(width, rank), initializer="lecun_normal")
        self.up = self.add_weight(name="up", shape=(rank, width), initializer="zeros")
        for weight in self.weights:
            give_role(weight, "adapter")
        self.built = True

    def call(self, matrix: Tensor) -> Tensor:
        return ops.matmul(ops.matmul(matrix, self.down), self.up)
