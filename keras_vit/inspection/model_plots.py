"""The three plots of the paper's Figure 7. Each returns its figure."""

from typing import Any

import numpy as np

from keras_vit import plotting
from keras_vit.inspection import attention, embeddings
from keras_vit.models import ViT
from keras_vit.plotting import Axes, Figure


def plot_filter_components(model: ViT, count: int = 28, ax: Axes = None) -> Figure:
    """Draws `filter_components` in rows of seven, with zero as middle grey.

    Example:
        >>> model = keras_vit.ViT(image_size=32, patch_size=8, hidden_dim=24, num_layers=2)
        >>> plot_filter_components(model, count=7).axes[0].get_title()
        'Embedding filters: first 7 principal components'
    """
    components = embeddings.filter_components(model, count)
    tiles = 127.5 + 127.5 * components / np.abs(components).max(axis=(1, 2, 3), keepdims=True)
    tiles = np.concatenate([tiles, np.full((-len(tiles) % 7, *tiles.shape[1:]), 255)])
    ax = plotting.axes_or_new(ax, 5, 3.3)
    picture = plotting.mosaic(tiles.reshape(-1, 7, *tiles.shape[1:]), fill=255)
    plotting.show(ax, picture, f"Embedding filters: first {len(components)} principal components")
    return ax.figure


def plot_position_similarity(model: ViT, ax: Axes = None) -> Figure:
    """Draws a tile for each patch: the similarity of its position to every patch's.

    Example:
        >>> model = keras_vit.ViT(image_size=32, patch_size=8, hidden_dim=24, num_layers=2)
        >>> plot_position_similarity(model).axes[0].get_xlabel()
        'patch column'
    """
    tiles, ax = embeddings.position_similarity(model), plotting.axes_or_new(ax, 6, 5.2)
    image = ax.imshow(plotting.mosaic(tiles, np.nan), vmin=-1, vmax=1, interpolation="nearest")
    plotting.label_mosaic(ax, tiles, "patch row", "patch column", start=1)
    ax.figure.colorbar(image, ax=ax, label="cosine similarity", ticks=[-1, 0, 1], shrink=0.8)
    ax.set_title("Position embedding similarity", fontsize=10)
    return ax.figure


def plot_attention_distance(model: ViT, images: Any, ax: Axes = None) -> Figure:
    """Draws `attention_distance`: a dot for each head of each block.

    Example:
        >>> model = keras_vit.ViT(image_size=32, patch_size=8, hidden_dim=24, num_layers=2)
        >>> photo = np.zeros((60, 80, 3), "uint8")
        >>> plot_attention_distance(model, photo).axes[0].get_xlabel()
        'block'
    """
    distances, ax = attention.attention_distance(model, images), plotting.axes_or_new(ax, 5, 3.8)
    ax.plot(distances, "o", markersize=4, alpha=0.8)
    ax.plot(distances.mean(axis=1), color="black", linewidth=1, label="mean of the heads")
    ax.set(xlabel="block", ylabel="mean attention distance (pixels)", ylim=(0, None))
    ax.set_title("Attention distance of each head", fontsize=10)
    ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    ax.grid(alpha=0.3)
    ax.legend(loc="lower right")
    return ax.figure
