"""The report of a detector."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from keras_vit import plotting
from keras_vit.config import as_table
from keras_vit.plotting import Figure
from keras_vit.tasks.detection import metrics
from keras_vit.tasks.detection.decoding import THRESHOLD
from keras_vit.tasks.detection.metrics import Matches
from keras_vit.tasks.report import BaseReport, Plot, Row, Section, Table, WorstImages, table_of

_KEPT = 6  # Images with the worst misses, and as many with the worst false alarms.
_MOST_CURVES = 12
_RESAMPLES, _FEWEST_TO_RESAMPLE = 200, 10
_CAPTION = "The objects are white, and the {} red."


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class DetectionReport(BaseReport):
    """What `evaluate` found of a detector. Its metrics are COCO's.

    `precision` and `recall` are of the boxes that score at least 0.5, at an IoU of 0.5.

    Attributes:
        class_names: The name of each class.
        matches: For each image, what became of its predictions and of its objects.
        misses: The images with the most missed objects, by their indices.
        false_alarms: Likewise those with the most confident false alarms.
        files: Each image's file, if the images are files.

    Example:
        >>> truth, predicted = np.array([[[0, 0, 1, 1, 0, 0]], [[0, 0, 1, 0.72, 0, 0.9]]])
        >>> report = DetectionReport(["cat"], [metrics.match(truth, predicted)])
        >>> report.map50, report.map
        (1.0, 0.5)
    """

    METRICS = ("map", "map50", "map75", "precision", "recall")
    DETAILS = ("map_interval", "per_class")
    TITLES = {  # noqa: RUF012
        "precision": f"Precision at a score of {THRESHOLD}",
        "recall": f"Recall at a score of {THRESHOLD}",
    }

    class_names: list[str]
    matches: list[Matches]
    misses: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)
    false_alarms: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)
    files: list[str] | None = None

    @classmethod
    def of(cls, class_names: list[str], examples: Iterable[Any], files: list[str] | None) -> Self:
        """Takes each image with its true and its predicted boxes."""
        matches, misses, false_alarms = [], WorstImages(_KEPT), WorstImages(_KEPT)
        for image, truth, predicted in examples:
            matches.append(own := metrics.match(truth, predicted))
            missed = np.sum(THRESHOLD - own.found_with[own.found_with < THRESHOLD])
            misses.add(image[None], np.array([missed]), missed > 0)
            confidence = _false_alarms(own)[:, 5].max(initial=0)
            false_alarms.add(image[None], np.array([confidence]), confidence > 0)
        if not any(len(own.objects) for own in matches):
            raise ValueError("These images have no objects, so there is no precision to average.")
        return cls(class_names, matches, misses.by_index(), false_alarms.by_index(), files)

    @classmethod
    def pooled(cls, reports: Sequence[Any]) -> Self:
        return cls(reports[0].class_names, [own for report in reports for own in report.matches])

    @property
    def examples(self) -> int:
        """The number of images."""
        return len(self.matches)

    @functools.cached_property
    def _ranking(self) -> metrics.Ranking:
        return metrics.Ranking(self.matches, len(self.class_names))

    @functools.cached_property
    def _precisions(self) -> np.ndarray:
        return self._ranking.precisions(np.ones(self.examples))

    @functools.cached_property
    def _counts(self) -> np.ndarray:
        """Each class's objects, and its hits and its false alarms at the default score."""
        objects = np.concatenate([own.objects for own in self.matches])
        hits = objects[np.concatenate([own.found_with for own in self.matches]) >= THRESHOLD]
        parts = (objects, hits, np.concatenate(list(map(_false_alarms, self.matches))))
        classes = len(self.class_names)
        return np.stack([np.bincount(x[:, 4].astype(int), minlength=classes) for x in parts])

    @property
    def map(self) -> float:
        """The mean average precision, over the classes with objects and IoUs from 0.5 to 0.95."""
        return float(np.nanmean(self._precisions))

    @property
    def map50(self) -> float:
        """The same at an IoU of 0.5."""
        return float(np.nanmean(self._precisions[:, 0]))

    @property
    def map75(self) -> float:
        """The same at an IoU of 0.75."""
        return float(np.nanmean(self._precisions[:, 5]))

    @functools.cached_property
    def map_interval(self) -> tuple[float, float] | None:
        """The 95% interval of a bootstrap over images, or `None` for fewer than ten."""
        if (count := self.examples) < _FEWEST_TO_RESAMPLE:
            return None
        draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), _RESAMPLES)
        tables = (self._ranking.precisions(draw) for draw in draws)
        maps = [np.nanmean(table) for table in tables if not np.isnan(table).all()]
        low, high = np.percentile(maps, [2.5, 97.5])
        return float(low), float(high)

    @property
    def precision(self) -> float | None:
        """The share of the predicted boxes that find an object."""
        _, hits, false_alarms = self._counts.sum(axis=1).tolist()
        return hits / (hits + false_alarms) if hits + false_alarms else None

    @property
    def recall(self) -> float:
        """The share of the objects that are found."""
        objects, hits, _ = self._counts.sum(axis=1).tolist()
        return hits / objects

    @property
    def per_class(self) -> list[dict[str, Any]]:
        """Each class's `name`, `objects`, `ap`, `ap50`, `precision` and `recall`.

        A metric that would divide by zero is `None`.
        """
        return [
            {
                "name": name,
                "objects": objects,
                "ap": float(table.mean()) if objects else None,
                "ap50": float(table[0].mean()) if objects else None,
                "precision": hits / (hits + false_alarms) if hits + false_alarms else None,
                "recall": hits / objects if objects else None,
            }
            for name, table, (objects, hits, false_alarms) in zip(
                self.class_names, self._precisions, self._counts.T.tolist(), strict=True
            )
        ]

    def plot_precision_recall(self) -> Figure:
        """Draws the curves of the commonest classes, at an IoU of 0.5."""
        figure = plotting.new_figure(6, 3.8)
        ax, objects = figure.add_subplot(), self._counts[0]
        shown = [x for x in sorted(np.argsort(-objects)[:_MOST_CURVES]) if objects[x]]
        for label in shown:
            curve = self._precisions[label, 0]
            name = f" {plotting.short(self.class_names[label])}: {curve.mean():.3f}"
            ax.plot(metrics.RECALLS, curve, color=plotting.colour(label), label=name)
        ax.set(xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0, 1.02))
        ax.grid(alpha=0.3)
        legend = figure.legend(loc="outside right upper", title="AP50", fontsize=9, frameon=False)
        for text in legend.get_texts():
            text.set(**plotting.as_text(text.get_text()))
        return figure

    def plot_misses(self) -> Figure:
        """Draws the images with the most missed objects. Those are red, and the others white."""
        return self._plot(self.misses, lambda own: own.objects[own.found_with < THRESHOLD], False)

    def plot_false_alarms(self) -> Figure:
        """Draws the most confident false alarms in red, and their images' objects in white."""
        return self._plot(self.false_alarms, _false_alarms, has_scores=True)

    def _plot(
        self, images: dict[int, np.ndarray], wrong: Callable[[Matches], Any], has_scores: bool
    ) -> Figure:
        if not images:
            raise ValueError("This report has no such image.")
        figure, axes = plotting.image_panels(list(images.values()), columns=2, side=4.6)
        for ax, (index, image) in zip(axes, images.items(), strict=True):
            own = self.matches[index]
            plotting.show(ax, image, plotting.short(self._image_name(index), 44), fontsize=9)
            plotting.draw_boxes(ax, own.objects, colour_of_all="white")
            plotting.draw_boxes(ax, wrong(own), self.class_names, has_scores, "red")
        return figure

    def breakdown(self) -> Table:
        rows = sorted(self.per_class, key=lambda row: 2 if row["ap"] is None else row["ap"])
        return table_of(rows, "class")

    def highlights(self) -> list[str]:
        rows = sorted((x["ap"], x["ap50"], x["name"]) for x in self.per_class if x["objects"])
        cells = [(name, f"{ap:.3f}", f"{ap50:.3f}") for ap, ap50, name in rows[:10]]
        return as_table(("class", "AP", "AP50"), cells).split("\n")

    def sections(self) -> Iterator[Section]:
        curves = Plot(self.plot_precision_recall(), "Precision against recall, for each class")
        yield Section("Precision and recall", [curves])
        if self.misses:
            plot = Plot(self.plot_misses(), "Missed objects", _CAPTION.format("missed ones"))
            yield Section("The worst misses", [plot])
        if self.false_alarms:
            caption = _CAPTION.format("false alarms") + " Some may be objects that nobody labelled."
            plot = Plot(self.plot_false_alarms(), "False alarms", caption)
            yield Section("The worst false alarms", [plot])

    def plot_files(self) -> dict[str, Callable[[], Figure]]:
        files = {"precision_recall.png": self.plot_precision_recall}
        files |= {"misses.png": self.plot_misses} if self.misses else {}
        return files | ({"false_alarms.png": self.plot_false_alarms} if self.false_alarms else {})

    def rows(self) -> Iterator[Row]:
        for own in self.matches:
            missed = int(np.sum(own.found_with < THRESHOLD))
            alarms = len(_false_alarms(own))
            yield {"objects": len(own.objects), "missed": missed, "false_alarms": alarms}


def _false_alarms(matches: Matches) -> np.ndarray:
    is_false = matches.outcomes[:, 0] == metrics.FALSE_ALARM
    return matches.predicted[is_false & (matches.predicted[:, 5] >= THRESHOLD)]
