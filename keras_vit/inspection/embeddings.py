"""Measures of the patch projection, the positions and the tokens."""

import dataclasses
from typing import Any

import numpy as np

from keras_vit.config import POSITIONS, checks
from keras_vit.inspection.tracing import NotApplicableError, one_image, stacked, trace, vit_config
from keras_vit.models import ViT


def principal_axes(samples: np.ndarray, count: int) -> np.ndarray:
    """Returns up to `count` principal axes of the rows. Each has its largest entry positive."""
    from sklearn.decomposition import PCA

    with np.errstate(invalid="ignore"):  # Equal rows have no variance to explain.
        return PCA(min(count, *samples.shape), svd_solver="full").fit(samples).components_


def filter_components(model: ViT, count: int = 28) -> np.ndarray:
    """Returns `(count, patch, patch, channels)`: principal components of the embedding filters.

    The samples are the projection's `hidden_dim` filters, centred. A small model may have
    fewer than `count` components.

    Example:
        >>> model = keras_vit.ViT(image_size=32, patch_size=8, hidden_dim=24, num_layers=2)
        >>> filter_components(model, count=6).shape
        (6, 8, 8, 3)
    """
    config = vit_config(model)
    if config.stem is not None:
        raise NotApplicableError(
            "A hybrid's embedding filters read its stem's features, not pixels, so they are not "
            "pictures."
        )
    filters = stacked([model.get_layer("embedding").projection.kernel]).T
    axes = principal_axes(filters, checks.integer("count", count))
    return axes.reshape(len(axes), config.patch_size, config.patch_size, -1)


def position_similarity(model: ViT) -> np.ndarray:
    """Returns `(rows, columns, rows, columns)`: the cosine between any two patches' positions.

    Where each block has its own positions, these are the first block's.

    Example:
        >>> model = keras_vit.ViT(image_size=32, patch_size=8, hidden_dim=24, num_layers=2)
        >>> position_similarity(model).shape
        (4, 4, 4, 4)
    """
    config = vit_config(model)
    if POSITIONS[config.positions].embed is None:
        raise NotApplicableError(
            f"With `positions={config.positions!r}` a patch has no position embedding to compare."
        )
    if config.position_placement == "once":
        layer = model.get_layer("embedding").positions
    else:
        layer = model.get_layer("positions_0")
    table = stacked([layer.embeddings(*config.grid)])[layer.num_prefix_tokens :]
    table /= np.maximum(np.linalg.norm(table, axis=1, keepdims=True), 1e-12)
    return (table @ table.T).reshape(*config.grid, *config.grid)


@dataclasses.dataclass(frozen=True)
class Passage:
    """One image's way through a ViT. Tokens start with the class token, if there is one.

    Attributes:
        image: `(height, width, channels)`, as the model receives it.
        patches: `(rows, columns, height, width, channels)`: the pixels under each token.
        embeddings: `(tokens, width)`, before the first block.
        blocks: `(layers, tokens, width)`, after each block.

    Example:
        >>> model = keras_vit.ViT(image_size=32, patch_size=8, hidden_dim=24, num_layers=2)
        >>> photo = np.zeros((60, 80, 3), "uint8")
        >>> passage(model, photo).patches.shape
        (4, 4, 8, 8, 3)
    """

    image: np.ndarray
    patches: np.ndarray
    embeddings: np.ndarray
    blocks: np.ndarray


def passage(model: ViT, image: Any) -> Passage:
    """Returns one image's patches, its embeddings and each block's output.

    Example:
        >>> model = keras_vit.ViT(image_size=32, patch_size=8, hidden_dim=24, num_layers=2)
        >>> photo = np.zeros((60, 80, 3), "uint8")
        >>> passage(model, photo).blocks.shape
        (2, 17, 24)
    """
    _, pixels = one_image(model, image)
    traced, (rows, columns) = trace(model, pixels), model.config.grid
    # A Keras stem's grid need not divide the image, and then the last pixels are left over.
    height, width = pixels.shape[0] // rows, pixels.shape[1] // columns
    cells = pixels[: rows * height, : columns * width].reshape(rows, height, columns, width, -1)
    embeddings = stacked([traced.embeddings])[0]
    return Passage(pixels, cells.swapaxes(1, 2), embeddings, stacked(traced.blocks))
