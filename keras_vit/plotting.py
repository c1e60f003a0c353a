"""What all plots share. matplotlib is imported on first use, and pyplot never."""

import colorsys
import functools
import io
import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from keras_vit import fonts
from keras_vit.images import to_uint8

Figure: TypeAlias = Any
Axes: TypeAlias = Any

_DISTINCT = (
    "2f8fff ff8c1a ffee33 8a3ffc 19e6d2 22b53a ff66c4 8c5a2b "
    "1a2bb8 f5222d b6f23d 006b5e c9b3ff 8f0f45 ffc9a3 7a8594"
)
_BACKGROUNDS = ("background", "bg", "none", "void", "unlabeled", "unlabelled", "other")
_MOST_NAMED = 40  # Boxes in one picture.
_LARGEST_OVERLAY = 1600  # Pixels of a side.


@functools.cache
def _figure_class() -> type:
    import matplotlib.figure

    class NotebookFigure(matplotlib.figure.Figure):
        """Shows itself in a notebook, which otherwise takes pyplot to set up."""

        def _repr_png_(self) -> bytes:
            self.savefig(buffer := io.BytesIO(), format="png")
            return buffer.getvalue()

    return NotebookFigure


def new_figure(width: float, height: float) -> Figure:
    """Returns a figure of this size in inches."""
    return _figure_class()(figsize=(width, height), dpi=110, layout="constrained")


def axes_or_new(ax: Axes, width: float, height: float) -> Axes:
    """Returns the user's axes, or those of a new figure."""
    return new_figure(width, height).add_subplot() if ax is None else ax


def panels(count: int, columns: int, width: float, height: float) -> tuple[Figure, list[Axes]]:
    """Returns a figure and its panels, each of this size in inches."""
    columns = min(count, columns)
    rows = math.ceil(count / columns)
    figure = new_figure(width * columns, height * rows)
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def image_panels(
    images: Sequence[np.ndarray], columns: int, side: float
) -> tuple[Figure, list[Axes]]:
    """Returns a panel for each image, of this width in inches and of their usual shape."""
    aspect = np.median([image.shape[0] / image.shape[1] for image in images])
    return panels(len(images), columns, side, 0.3 + side * float(np.clip(aspect, 0.3, 1.5)))


def show(ax: Axes, pixels: np.ndarray, title: str | None = None, **text: Any) -> None:
    """Draws pixels from 0 to 255: the first three channels as colour, or else the first as grey."""
    visible = pixels[..., :3] if pixels.shape[-1] >= 3 else pixels[..., 0]
    ax.imshow(to_uint8(visible), "gray", vmin=0, vmax=255)
    ax.set_axis_off()
    if title:
        ax.set_title(title, **{"fontsize": 10, **as_text(title), **text})


def as_text(*texts: str) -> dict[str, Any]:
    """Returns the options that draw users' names: as no formula, and in fonts that have them."""
    return {"parse_math": False, "fontfamily": fonts.families_for("".join(texts))}


def short(name: str, limit: int = 22) -> str:
    """Shortens a name to fit above a picture."""
    name = name.encode(errors="replace").decode()  # A file's name may be any bytes.
    return name if len(name) <= limit else name[: limit - 1] + "…"


def unit_range(values: np.ndarray, axis: Any = None) -> np.ndarray:
    """Scales to 0-1. Values that are all equal become 0."""
    low, high = values.min(axis, keepdims=True), values.max(axis, keepdims=True)
    return (values - low) / np.where(high > low, high - low, 1)


def mosaic(tiles: np.ndarray, fill: float) -> np.ndarray:
    """Lays `(rows, columns, height, width, ...)` out as one picture, with gaps of one pixel."""
    margins = [(0, 0), (0, 0), (0, 1), (0, 1), *[(0, 0)] * (tiles.ndim - 4)]
    padded = np.pad(tiles.astype("float32"), margins, constant_values=fill).swapaxes(1, 2)
    rows, height, columns, width, *rest = padded.shape
    return padded.reshape(rows * height, columns * width, *rest)[:-1, :-1]


def label_mosaic(ax: Axes, tiles: np.ndarray, rows: str, columns: str, start: int) -> None:
    """Numbers a mosaic's rows and columns of tiles."""
    for axis, name, count, size in (
        (ax.yaxis, rows, tiles.shape[0], tiles.shape[2]),
        (ax.xaxis, columns, tiles.shape[1], tiles.shape[3]),
    ):
        shown = np.arange(0, count, math.ceil(count / 16))
        axis.set_ticks(shown * (size + 1) + (size - 1) / 2, shown + start)
        axis.set_label_text(name)
    ax.tick_params(length=0, labelsize=8)
    ax.set_frame_on(False)


def background(class_names: Sequence[str]) -> int | None:
    """Returns the class that overlays leave unpainted, if any.

    It is the one that is named so. Failing that it is class 0, if there is only one other class or
    if it has a number for a name. A class such as "sky" is no background for being the first.
    """
    names = [name.strip("_ ").lower() for name in class_names]
    if named := [names.index(name) for name in _BACKGROUNDS if name in names]:
        return named[0]
    return 0 if len(names) == 2 or names[:1] == ["0"] else None


def colour(index: int) -> str:
    """Returns a class's colour, as "#rrggbb"."""
    if index < len(distinct := _DISTINCT.split()):
        return f"#{distinct[index]}"
    # By the golden ratio, hues stay far apart.
    shade = colorsys.hsv_to_rgb(index * 0.618034 % 1, 0.5 + index % 2 / 2, 1 - index % 3 / 5)
    return "#" + bytes(round(255 * part) for part in shade).hex()


def palette(class_names: Sequence[str]) -> np.ndarray:
    """Returns the `(256, 3)` colours of a mask's values. Background is black, no class white."""
    colours = [tuple(bytes.fromhex(colour(index)[1:])) for index in range(255)]
    if (label := background(class_names)) is not None:
        colours[label] = (0, 0, 0)
    return np.array([*colours, (255, 255, 255)], "uint8")


def show_mask(
    ax: Axes, pixels: np.ndarray, mask: np.ndarray, class_names: Sequence[str], title: str | None
) -> None:
    """Draws a mask in its classes' colours over a photo, which is stretched to the mask's shape."""
    show(ax, pixels, title, fontsize=9)
    step = math.ceil(max(mask.shape) / _LARGEST_OVERLAY)
    frame = (-0.5, mask.shape[1] - 0.5, mask.shape[0] - 0.5, -0.5)
    ax.images[-1].set_extent(frame)
    colours = _overlay_colours(class_names, 140)[mask[::step, ::step]]
    ax.imshow(colours, extent=frame, interpolation="nearest")


def draw_boxes(
    ax: Axes,
    rows: np.ndarray,
    class_names: Sequence[str] = (),
    has_scores: bool = False,
    colour_of_all: str | None = None,
) -> None:
    """Draws the rows of `images.boxes` over the image that is shown. The first few are named."""
    from matplotlib.collections import PolyCollection
    from matplotlib.colors import to_rgb

    colours = [colour_of_all or colour(int(label)) for label in rows[:, 4]]
    outlines = rows[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 4, 2) * [1, -1] + [0, 1]
    style = {"transform": ax.transAxes, "facecolors": "none", "linewidths": 1.3}
    ax.add_collection(PolyCollection(list(outlines), edgecolors=colours, **style), autolim=False)
    for row, shade in zip(rows[: _MOST_NAMED if class_names else 0], colours, strict=False):
        text = short(class_names[int(row[4])]) + (f" {row[5]:.2f}" if has_scores else "")
        is_light = np.dot(to_rgb(shade), (0.3, 0.6, 0.1)) > 0.55
        options = as_text(text) | {"fontsize": 7, "color": "black" if is_light else "white"}
        options |= {"ha": "left" if row[0] < 0.8 else "right", "transform": ax.transAxes}
        options |= {"va": "bottom" if row[1] > 0.04 else "top", "in_layout": False}
        tag = {"facecolor": shade, "linewidth": 0, "pad": 0.6, "alpha": 0.85}
        ax.text(row[0] if row[0] < 0.8 else row[2], 1 - row[1], text, bbox=tag, **options)


def draw_heat(ax: Axes, scores: np.ndarray, threshold: float, mask: Any = None) -> None:
    """Tints the image that is shown where its anomaly scores near the threshold or pass it.

    The scale is the same for every image, so that a normal one stays nearly clear.
    """
    from matplotlib import colormaps

    heat = np.clip(scores / max(threshold, 1e-6) - 0.5, 0, 1)
    colours = colormaps["autumn_r"](heat)
    colours[..., 3] = np.minimum(1.3 * heat, 0.6)
    frame = ax.images[0].get_extent()
    ax.imshow(colours, extent=frame)
    if mask is not None and mask.any() and not mask.all():
        ax.contour(mask, [0.5], colors="white", linewidths=0.8, extent=frame, origin="upper")


def _overlay_colours(class_names: Sequence[str], opacity: int) -> np.ndarray:
    """Returns the `palette` as RGBA, with a transparent background."""
    alpha = np.where(np.arange(256) == background(class_names), 0, opacity)
    return np.column_stack([palette(class_names), alpha]).astype("uint8")


def add_legend(figure: Figure, class_names: Sequence[str], present: Iterable[int]) -> None:
    """Names the colours of the classes that are present, to the right of a figure."""
    from matplotlib.patches import Patch

    names = {**dict(enumerate(class_names)), 255: "no class"}
    shown, colours = sorted(present), _overlay_colours(class_names, 255) / 255
    per_column = max(int(4.5 * figure.get_figheight()), 1)  # An inch holds 4.5 entries.
    legend = figure.legend(
        [Patch(facecolor=colours[label], edgecolor="grey") for label in shown],
        [f" {short(names[label])}" for label in shown],  # A leading _ would hide the entry.
        loc="outside right upper",
        ncols=math.ceil(len(shown) / per_column) or 1,
        fontsize=9,
        frameon=False,
    )
    for text in legend.get_texts():
        text.set(**as_text(text.get_text()))
