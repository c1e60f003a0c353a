"""Plots of what a model does with one image. Each returns its figure."""

from typing import Any

import numpy as np
from PIL import Image
from scipy import ndimage

from keras_vit import plotting
from keras_vit.backend import replicas
from keras_vit.config import ViTConfig
from keras_vit.images import seen_part
from keras_vit.inspection import attention, embeddings
from keras_vit.inspection.tracing import one_image
from keras_vit.models import ViT
from keras_vit.plotting import Axes, Figure, unit_range

_LARGEST = 2048  # The most pixels of a photo's side that are drawn.


def plot_patches(model: ViT, image: Any, ax: Axes = None) -> Figure:
    """Draws the image as the model receives it, with the grid of patches.

    Example:
        >>> model = keras_vit.ViT(image_size=32, patch_size=8, hidden_dim=24, num_layers=2)
        >>> photo = np.zeros((60, 80, 3), "uint8")
        >>> plot_patches(model, photo).axes[0].get_title()
        '4×4 patches'
    """
    (_, pixels), ax = one_image(model, image), plotting.axes_or_new(ax, 3.6, 3.8)
    _draw_grid(ax, pixels, *model.config.grid)
    return ax.figure


def _draw_grid(ax: Axes, pixels: np.ndarray, rows: int, columns: int) -> None:
    plotting.show(ax, pixels, f"{rows}×{columns} patches")
    for draw, side, count in ((ax.axhline, 0, rows), (ax.axvline, 1, columns)):
        for edge in np.linspace(0, pixels.shape[side], count + 1)[1:-1]:
            draw(edge - 0.5, color="white", linewidth=0.7)


def plot_attention_maps(model: ViT, image: Any, ax: Axes = None) -> Figure:
    """Draws where the class token looks in each block and head, each tile on its own scale.

    With other poolings, a tile is the mean over the tokens that they read.

    Example:
        >>> model = keras_vit.ViT(image_size=32, patch_size=8, hidden_dim=24, num_layers=2)
        >>> photo = np.zeros((60, 80, 3), "uint8")
        >>> plot_attention_maps(model, photo).axes[0].get_ylabel()
        'block'
    """
    maps = attention.attention_maps(model, one_image(model, image)[0])[0]
    tiles = unit_range(attention.read_by_head(maps, model.config), axis=(2, 3))
    ax = plotting.axes_or_new(ax, *(min(12, 1.8 + 0.5 * count) for count in tiles.shape[1::-1]))
    ax.imshow(plotting.mosaic(tiles, np.nan), "inferno", interpolation="nearest")
    plotting.label_mosaic(ax, tiles, "block", "head", start=0)
    ax.set_title("Attention", fontsize=10)
    return ax.figure


def _overlay(ax: Axes, photo: np.ndarray, config: ViTConfig, grid: np.ndarray, title: str) -> None:
    """Colours the photo where the map is high, over the part of it that the model saw."""
    step = -(-max(photo.shape[:2]) // _LARGEST)
    height, width = photo.shape[:2]
    plotting.show(ax, photo[::step, ::step], title)
    ax.images[-1].set_extent((0, width, height, 0))

    coarse = Image.fromarray(unit_range(grid).astype("float32"))
    fine = np.asarray(
        coarse.resize(tuple(16 * n for n in grid.shape[::-1]), Image.Resampling.BICUBIC)
    )
    fine = unit_range(ndimage.gaussian_filter(fine, 5))
    top, left, rows, columns = seen_part((height, width), config)
    frame = (left, left + columns, top + rows, top)
    shown = ax.imshow(fine, "turbo", vmin=0, vmax=1, alpha=0.3 + 0.4 * fine, extent=frame)
    ax.set(xlim=(0, width), ylim=(height, 0))
    scale = ax.figure.colorbar(shown, cax=ax.inset_axes((1.03, 0, 0.04, 1)))
    scale.set_ticks([0, 1], labels=["least", "most"], fontsize=8)


def plot_attention_rollout(model: ViT, image: Any, ax: Axes = None) -> Figure:
    """Draws the photo under `attention_rollout`, in colours from blue to red.

    Example:
        >>> model = keras_vit.ViT(image_size=32, patch_size=8, hidden_dim=24, num_layers=2)
        >>> photo = np.zeros((60, 80, 3), "uint8")
        >>> plot_attention_rollout(model, photo).axes[0].get_title()
        'Attention rollout'
    """
    (image, _), ax = one_image(model, image), plotting.axes_or_new(ax, 4.6, 3.8)
    grid = attention.attention_rollout(model, image)[0]
    # In SigLIP and DINOv2 a few patches draw 20 to 40 times the usual, which would hide the rest.
    low, high = np.percentile(grid, [25, 75])
    _overlay(
        ax, image, model.config, np.minimum(grid, high + 3 * (high - low)), "Attention rollout"
    )
    return ax.figure


def plot_class_map(
    model: ViT, image: Any, label: int | str | None = None, ax: Axes = None
) -> Figure:
    """Draws the photo under `class_map`, in colours from blue to red.

    Example:
        >>> model = keras_vit.ViT(image_size=32, patch_size=8, hidden_dim=24, num_layers=2,
        ...                       class_names=["cat", "dog"])
        >>> _ = model.get_layer("head").kernel.assign(np.eye(24, 2))  # In place of training.
        >>> photo = np.zeros((60, 80, 3), "uint8")
        >>> plot_class_map(model, photo, "dog").axes[0].get_title()
        'dog'
    """
    (image, pixels), names = one_image(model, image), model.config.class_names
    grid = attention.class_map(model, image, label)[0]
    if label is None:
        label = int(np.argmax(replicas.forward(model, pixels[None], 1, alone=True)))
    index, ax = attention.class_index(model.config, label), plotting.axes_or_new(ax, 4.6, 3.8)
    _overlay(
        ax,
        image,
        model.config,
        grid,
        plotting.short(names[index], 40) if names else f"class {index}",
    )
    return ax.figure


def plot_passage(model: ViT, image: Any) -> Figure:
    """Draws an image's patches, and its tokens before the first block and after each.

    A token's colour is its place along that stage's first three principal components, so
    patches of one colour are ones that the model holds to be alike.

    Example:
        >>> model = keras_vit.ViT(image_size=32, patch_size=8, hidden_dim=24, num_layers=2)
        >>> photo = np.zeros((60, 80, 3), "uint8")
        >>> [ax.get_title() for ax in plot_passage(model, photo).axes]
        ['4×4 patches', 'embeddings', 'block 0', 'block 1']
    """
    found, (rows, columns) = embeddings.passage(model, image), model.config.grid
    stages = {"embeddings": found.embeddings} | {
        f"block {i}": z for i, z in enumerate(found.blocks)
    }
    figure, (first, *rest) = plotting.panels(len(stages) + 1, 7, 1.6, 0.3 + 1.6 * rows / columns)
    _draw_grid(first, found.image, rows, columns)
    previous = np.zeros((rows * columns, 3))
    for ax, (title, tokens) in zip(rest, stages.items(), strict=True):
        patches = tokens[-rows * columns :]
        # A few tokens grow very long, and would take all three components for themselves.
        patches = patches / np.maximum(np.linalg.norm(patches, axis=1, keepdims=True), 1e-12)
        places = (patches - patches.mean(axis=0)) @ embeddings.principal_axes(patches, 3).T
        places = np.pad(places, ((0, 0), (0, 3 - places.shape[1])))
        previous = places * np.where((places * previous).sum(axis=0) < 0, -1, 1)  # Keeps colours.
        plotting.show(ax, 255 * unit_range(previous, axis=0).reshape(rows, columns, 3), title)
    return figure
