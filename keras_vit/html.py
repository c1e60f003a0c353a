"""Builds an HTML page with no scripts and no remote resources. All text is escaped."""

import base64
import html
import io
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from PIL import Image

from keras_vit.images import to_uint8

_MAX_ROWS = 200
_THUMBNAIL = 256  # Pixels of the longer side.
_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
body { font-family: system-ui, sans-serif; max-width: 78rem; margin: 2rem auto; padding: 0 1rem;
  line-height: 1.4; color: #1a1a1a; background: white; overflow-wrap: anywhere }
h2 { margin-top: 2.2rem; border-bottom: 1px solid #ddd }
img { max-width: 100%; height: auto }
figure { display: inline-block; vertical-align: top; margin: 0.6rem 0.6rem 0.6rem 0;
  max-width: 100% }
figcaption { color: #555; font-size: 0.85rem; width: 0; min-width: 100% }
figcaption div:first-child { color: #1a1a1a }
pre { background: #f4f4f4; padding: 0.7rem; white-space: pre-wrap }
.table { overflow-x: auto; margin-bottom: 1rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; overflow-wrap: normal }
th, td { padding: 0.2rem 0.9rem 0.2rem 0; text-align: left; border-bottom: 1px solid #eee }
.number { text-align: right; white-space: nowrap }
.gallery { display: grid; grid-template-columns: repeat(auto-fill, minmax(9rem, 1fr)); gap: 0.9rem;
  margin-bottom: 1rem }
.gallery figure { margin: 0 }
.gallery img { width: 100%; aspect-ratio: 1; object-fit: contain; background: #f4f4f4 }
</style>"""


class Document:
    """A page, to which each method adds a part. `str` gives its HTML."""

    def __init__(self, title: str) -> None:
        self.lines = [_HEAD, _element("title", title), _element("h1", title)]

    def __str__(self) -> str:
        return "\n".join(self.lines) + "\n"

    def heading(self, text: str) -> None:
        """Starts a section."""
        self.lines.append(_element("h2", text))

    def text(self, text: str) -> None:
        """Adds a paragraph."""
        self.lines.append(_element("p", text))

    def code(self, text: str) -> None:
        """Adds text whose lines and spaces are kept."""
        self.lines.append(_element("pre", text))

    def table(self, header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
        """Adds the first rows of a table. A column without text is aligned as numbers are."""
        shown = rows[:_MAX_ROWS]
        has_text = [any(isinstance(row[i], str) for row in shown) for i in range(len(header))]
        classes = ["" if is_text else ' class="number"' for is_text in has_text]
        self.lines.append('<div class="table"><table>')
        for index, row in enumerate([header, *shown]):
            tag = "td" if index else "th"
            cells = [_element(tag, cell_text(x), a) for x, a in zip(row, classes, strict=True)]
            self.lines.append(f"<tr>{''.join(cells)}</tr>")
        self.lines.append("</table></div>")
        if len(rows) > len(shown):
            self.text(f"These are the first {len(shown)} of {len(rows):,} rows.")

    def figure(self, figure: Any, description: str, caption: str = "") -> None:
        """Adds a matplotlib figure, a PNG's bytes, or the name of a file beside the page."""
        if not isinstance(figure, bytes | str):
            figure = as_png(figure)
        source = figure if isinstance(figure, str) else _data_url(figure, "png")
        below = _element("figcaption", caption) if caption else ""
        self.lines.append(f"<figure>{_image(source, description)}{below}</figure>")

    def gallery(self, items: Iterable[tuple[np.ndarray, Sequence[str]]]) -> None:
        """Adds a grid of images, each above its lines of text."""
        self.lines.append('<div class="gallery">')
        for pixels, lines in items:
            rgb_or_grey = pixels[..., :3] if pixels.shape[-1] >= 3 else pixels[..., 0]
            picture = Image.fromarray(to_uint8(rgb_or_grey))
            picture.thumbnail((_THUMBNAIL, _THUMBNAIL))
            buffer = io.BytesIO()
            picture.save(buffer, "JPEG", quality=90)
            image = _image(_data_url(buffer.getvalue(), "jpeg"), lines[-1])
            caption = "".join(_element("div", line) for line in lines)
            self.lines.append(f"<figure>{image}<figcaption>{caption}</figcaption></figure>")
        self.lines.append("</div>")


def _element(tag: str, text: str, attributes: str = "") -> str:
    return f"<{tag}{attributes}>{html.escape(text)}</{tag}>"


def as_png(figure: Any) -> bytes:
    """Draws a matplotlib figure."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return buffer.getvalue()


def _data_url(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _image(source: str, description: str) -> str:
    return f'<img src="{html.escape(source)}" alt="{html.escape(description)}">'


def cell_text(value: Any) -> str:
    """Writes a value as a table shows it."""
    if isinstance(value, float):
        return f"{value:.3g}" if 0 < abs(value) < 0.001 else f"{value:,.3f}"
    if isinstance(value, int):
        return f"{value:,}"
    return "–" if value is None else str(value)
