"""What all plots share. matplotlib is imported on first use, and pyplot never."""

import functools
import io
from typing import Any, TypeAlias

import numpy as np

from keras_vit.images import to_uint8

Figure: TypeAlias = Any
Axes: TypeAlias = Any


@functools.cache
def _figure_class() -> type:
    try:
        import matplotlib.figure
    except ImportError as error:
        raise ImportError("Plots need matplotlib: `pip install matplotlib`.") from error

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
    rows = -(-count // columns)
    figure = new_figure(width * columns, height * rows)
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def show(ax: Axes, pixels: np.ndarray, title: str | None = None, **text: Any) -> None:
    """Draws pixels from 0 to 255: the first three channels as colour, or else the first as grey."""
    visible = pixels[..., :3] if pixels.shape[-1] >= 3 else pixels[..., 0]
    ax.imshow(to_uint8(visible), "gray", vmin=0, vmax=255)
    ax.set_axis_off()
    if title:  # Names are plain text: a pair of dollar signs is no formula.
        ax.set_title(title, **{"fontsize": 10, "parse_math": False, **text})


def short(name: str, limit: int = 22) -> str:
    """Shortens a name to fit above a picture."""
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
        shown = np.arange(0, count, -(-count // 16))
        axis.set_ticks(shown * (size + 1) + (size - 1) / 2, shown + start)
        axis.set_label_text(name)
    ax.tick_params(length=0, labelsize=8)
    ax.set_frame_on(False)
