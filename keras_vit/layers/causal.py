"""The block of CLIP's text tower."""

import numpy as np
from keras import ops

from keras_vit.backend import Tensor
from keras_vit.layers.block import TransformerBlock


class CausalBlock(TransformerBlock):
    """Each token attends only to itself and to those before it."""

    def call(self, tokens: Tensor) -> Tensor:  # type: ignore[override]
        count = tokens.shape[1]
        later = np.triu(np.full((1, 1, count, count), -1e9, "float32"), 1)
        z, _ = self._attend(tokens, False, None, bias=ops.convert_to_tensor(later))
        return self._transform(z, False)
