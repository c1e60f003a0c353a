"""What every task's report has, and its renderers: text, JSON, CSV and HTML."""

import dataclasses
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from keras_vit import outputs
from keras_vit.config import as_table, counted
from keras_vit.html import Document
from keras_vit.plotting import Figure

Row = dict[str, Any]
_MOST_PRINTED = 100  # Rows of a table in text.
_SPELLED = {"auc": "AUC", "f1": "F1", "iou": "IoU", "mae": "MAE", "rmse": "RMSE", "r2": "R²"}
_SPELLED |= {"top5": "top-5", "examples": "images", "auroc": "AUROC"}
_SPELLED |= {"ap": "AP", "ap50": "AP50", "map": "mAP50-95", "map50": "mAP50", "map75": "mAP75"}


class Table(NamedTuple):
    """Rows of cells under a header."""

    header: Sequence[str]
    rows: Sequence[Sequence[Any]]


class Plot(NamedTuple):
    """A figure, with a description for those who cannot see it."""

    figure: Figure
    description: str
    caption: str = ""


class Gallery(NamedTuple):
    """Images, each above its lines of text."""

    items: Sequence[tuple[np.ndarray, Sequence[str]]]


class Section(NamedTuple):
    """A part of a report's page. A string among its contents is a paragraph."""

    heading: str
    contents: Sequence[str | Table | Plot | Gallery]


class BaseReport:
    """A model's results on a split. A subclass computes them, and this class writes them out."""

    METRICS: ClassVar[tuple[str, ...]]  # Attributes that are one number each, the main one first.
    DETAILS: ClassVar[tuple[str, ...]] = ()  # Further attributes for the JSON.
    TITLES: ClassVar[Mapping[str, str]] = {}  # Of the metrics whose names say too little.
    files: list[str] | None
    left_out: int = 0  # Images that were not scored, since the model trained on them.

    @property
    def examples(self) -> int:
        """The number of images."""
        raise NotImplementedError

    def printed_metrics(self) -> Sequence[str]:
        """Returns those of the `METRICS` that are worth a line of text."""
        return self.METRICS

    def breakdown(self) -> Table | None:
        """Returns the metrics of each class or target, the worst first."""
        return None

    def highlights(self) -> list[str]:
        """Returns what the main metric may hide, in a few lines for the end of a run."""
        return []

    def sections(self) -> Iterator[Section]:
        """Yields what a page shows after the breakdown."""
        return iter(())

    def plot_files(self) -> dict[str, Callable[[], Figure]]:
        """Returns the pictures that `save` writes, by their files' names."""
        return {}

    def rows(self) -> Iterator[Row]:
        """Yields each image's label and prediction, as the cells of a table's row."""
        raise NotImplementedError

    @classmethod
    def pooled(cls, reports: Sequence[Any]) -> Self:
        """Returns one report for the images of several, to take metrics from.

        This suits a dataclass whose arrays have a row for each image.
        """
        arrays = {}
        for field in dataclasses.fields(reports[0]):
            values = [getattr(report, field.name) for report in reports]
            if isinstance(values[0], np.ndarray):
                arrays[field.name] = np.concatenate(values)
        return dataclasses.replace(reports[0], files=None, **arrays)

    def _image_name(self, index: int) -> str:
        """Names an image in a caption, by its folder and its file."""
        return "/".join(Path(self.files[index]).parts[-2:]) if self.files else f"image {index}"

    # The renderers

    def __repr__(self) -> str:
        main = next(name for name in self.METRICS if getattr(self, name) is not None)
        result = f"{spelled(main)} {_number(getattr(self, main))}"
        return f"<{type(self).__name__}: {result} on {counted(self.examples, 'image')}>"

    def as_json(self) -> dict[str, Any]:
        """Returns the metrics and the details as JSON values."""
        names = (*self.METRICS, "examples", "left_out", *self.DETAILS)
        return {name: getattr(self, name) for name in names}

    def as_text(self, images: str) -> str:
        """Returns the metrics and the breakdown. `images` says what they were measured on."""
        lines = []
        for name in self.printed_metrics():
            if (value := getattr(self, name)) is not None:
                lines.append(f"{self.TITLES.get(name, title_of(name))}: {_number(value)}")
        lines[0] += f" on {images}"
        if interval := getattr(self, f"{self.METRICS[0]}_interval", None):
            lines.insert(1, "Its 95% interval: {} to {}".format(*map(_number, interval)))
        if table := self.breakdown():
            printed = [list(map(_cell, row)) for row in table.rows[:_MOST_PRINTED]]
            lines.append(as_table(table.header, printed))
            if more := len(table.rows) - len(printed):
                lines.append(f"and {more:,} more, which --json and --output include.")
        return "\n".join(lines)

    def add_to(self, page: Document) -> None:
        """Adds the breakdown and the sections to a page."""
        table = self.breakdown()
        first = [Section(f"Each {table.header[0]}", [table])] if table else []
        for section in itertools.chain(first, self.sections()):
            page.heading(section.heading)
            for content in section.contents:
                if isinstance(content, Table):
                    page.table(*content)
                elif isinstance(content, Plot):
                    page.figure(*content)
                elif isinstance(content, Gallery):
                    page.gallery(content.items)
                else:
                    page.text(content)

    def save(self, output: str | os.PathLike[str]) -> None:
        """Writes `evaluation.json`, `predictions.csv` and the report's plots into a folder."""
        folder, plots = Path(output), self.plot_files()
        outputs.check(folder / name for name in ("evaluation.json", "predictions.csv", *plots))
        for name, plot in plots.items():
            outputs.write(folder / name, plot().savefig)
        images = self.files or range(self.examples)
        rows = ({"image": image} | row for image, row in zip(images, self.rows(), strict=True))
        write_rows(folder / "predictions.csv", rows)
        outputs.write_json(folder / "evaluation.json", self.as_json())


def table_of(rows: Iterable[Row], subject: str) -> Table:
    """Returns dicts of a "name" and metrics as a table. `subject` is what the names are of."""
    rows = list(rows)
    header = [subject if key == "name" else spelled(key) for key in rows[0]]
    return Table(header, [list(row.values()) for row in rows])


def write_rows(path: Path, rows: Iterable[Row]) -> None:
    """Writes a CSV file whose headings are the first row's keys."""
    first = next(remaining := iter(rows))
    with outputs.table(path, list(first)) as add:
        for row in itertools.chain([first], remaining):
            add(row.values())


def spelled(metric: str) -> str:
    """Spells a metric's name for a reader."""
    return " ".join(_SPELLED.get(word, word) for word in metric.split("_"))


def title_of(metric: str) -> str:
    """Likewise, to begin a line."""
    title = spelled(metric)
    return title if title.startswith("mAP") else title[0].upper() + title[1:]


def _number(value: float) -> str:
    """Writes a metric, which may be a share or be in a label's own units."""
    return f"{value:.4g}" if 0 < abs(value) < 0.01 else f"{value:,.4f}"


def _cell(value: Any) -> str | None:
    if isinstance(value, float):
        return _number(value)
    return f"{value:,}" if isinstance(value, int) else value


class WorstImages:
    """Keeps the pixels of the images with the highest scores, as batches pass."""

    def __init__(self, count: int) -> None:
        self.count, self.seen = count, 0
        self.kept: list[tuple[float, int, np.ndarray]] = []

    def add(self, images: np.ndarray, scores: np.ndarray, where: Any = True) -> None:
        """Considers those of the next images for which `where` holds."""
        chosen = np.flatnonzero(np.broadcast_to(where, len(images))).tolist()
        self.kept += [(-scores[i], self.seen + i, images[i].copy()) for i in chosen]
        self.kept = sorted(self.kept, key=lambda item: item[:2])[: self.count]
        self.seen += len(images)

    def by_index(self) -> dict[int, np.ndarray]:
        """Returns them by their places among all the images, the worst first."""
        return {index: image for _, index, image in self.kept}
