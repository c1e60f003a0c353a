"""Interpolation as a matrix, so that a grid is resized by two small products.

`keras.ops.image.resize` differs between backends and does not compile under TensorFlow's
XLA. A matrix is the same everywhere and can reproduce each checkpoint's own convention.
"""

from typing import Any

import numpy as np
from keras import ops

from keras_vit.backend import Tensor


def interpolation_matrix(old: int, new: Any, method: str) -> Tensor:
    """Returns the `(new, old)` weights that resize one axis. `new` may be a tensor."""
    targets = ops.expand_dims(ops.cast(ops.arange(new), "float32"), 1)
    sources = ops.arange(old, dtype="float32")
    new = ops.cast(new, "float32")

    if method == "bilinear_corners":  # scipy.ndimage.zoom(order=1)
        centres = targets * (old - 1) / ops.maximum(new - 1, 1.0)
        return ops.relu(1 - ops.abs(centres - sources))

    centres = (targets + 0.5) * old / new - 0.5
    if method == "bicubic_antialias":  # Pillow, and PyTorch with antialias=True
        weights = _cubic((centres - sources) / ops.maximum(old / new, 1.0), a=-0.5)
        return weights / ops.sum(weights, axis=1, keepdims=True)

    # PyTorch's plain bicubic reads up to two steps past each edge, and finds the edge there.
    taps = np.arange(-2, old + 2)
    clamp = np.eye(old, dtype="float32")[np.clip(taps, 0, old - 1)]
    return ops.matmul(_cubic(ops.subtract(centres, taps.astype("float32")), a=-0.75), clamp)


def _cubic(offset: Tensor, a: float) -> Tensor:
    """Keys's cubic convolution kernel."""
    x = ops.abs(offset)
    near = ((a + 2) * x - (a + 3)) * x * x + 1
    far = a * (((x - 5) * x + 8) * x - 4)
    return ops.where(x < 1, near, ops.where(x < 2, far, 0.0))
