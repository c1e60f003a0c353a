"""Interpolation as a matrix, so that a grid is resized by two small products.

`keras.ops.image.resize` differs between backends and does not compile under TensorFlow's
XLA. A matrix is the same everywhere and can reproduce each checkpoint's own convention.
"""

from typing import Any

import numpy as np
from keras import ops

from keras_vit.backend import Tensor


def resized(maps: Tensor, rows: Any, columns: Any) -> Tensor:
    """Resizes `(batch, rows, columns, channels)` as Pillow's bilinear filter does."""
    _, old_rows, old_columns, channels = ops.shape(maps)
    down = ops.transpose(interpolation_matrix(old_rows, rows, "bilinear"))
    across = ops.transpose(interpolation_matrix(old_columns, columns, "bilinear"))
    # Each axis in turn is moved last, since only 2-D products pass every export converter.
    x = ops.matmul(ops.reshape(ops.transpose(maps, (0, 3, 2, 1)), (-1, old_rows)), down)
    x = ops.transpose(ops.reshape(x, (-1, old_columns, rows)), (0, 2, 1))
    x = ops.matmul(ops.reshape(x, (-1, old_columns)), across)
    return ops.transpose(ops.reshape(x, (-1, channels, rows, columns)), (0, 2, 3, 1))


def interpolation_matrix(old: Any, new: Any, method: str) -> Tensor:
    """Returns the `(new, old)` weights that resize one axis.

    `new` may be a tensor, and for "bilinear" so may `old`.
    """
    targets = ops.expand_dims(ops.cast(ops.arange(new), "float32"), 1)
    sources = ops.cast(ops.arange(old), "float32")
    new = ops.cast(new, "float32")

    if method == "bilinear":
        step = ops.cast(old, "float32") / new
        offsets = ((targets + 0.5) * step - 0.5 - sources) / ops.maximum(step, 1.0)
        weights = ops.relu(1 - ops.abs(offsets))
        return weights / ops.sum(weights, axis=1, keepdims=True)

    if method == "bilinear_corners":  # scipy.ndimage.zoom(order=1)
        centres = targets * (old - 1) / ops.maximum(new - 1, 1.0)
        return ops.relu(1 - ops.abs(centres - sources))

    centres = (targets + 0.5) * old / new - 0.5
    if method == "bicubic_antialias":  # Pillow, and PyTorch with antialias=True
        weights = _cubic((centres - sources) / ops.maximum(old / new, 1.0), a=-0.5)
        return weights / ops.sum(weights, axis=1, keepdims=True)

    # PyTorch's plain bicubic reads up to two steps past each edge, and clamps the index.
    taps = np.arange(-2, old + 2)
    clamp = np.eye(old, dtype="float32")[np.clip(taps, 0, old - 1)]
    return ops.matmul(_cubic(ops.subtract(centres, taps.astype("float32")), a=-0.75), clamp)


def _cubic(offset: Tensor, a: float) -> Tensor:
    """Keys's cubic convolution kernel."""
    x = ops.abs(offset)
    near = ((a + 2) * x - (a + 3)) * x * x + 1
    far = a * (((x - 5) * x + 8) * x - 4)
    return ops.where(x < 1, near, ops.where(x < 2, far, 0.0))
