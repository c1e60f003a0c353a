"""The report of a model of anomalies."""

import dataclasses
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from keras_vit import plotting
from keras_vit.config import as_table
from keras_vit.plotting import Figure
from keras_vit.tasks import metrics
from keras_vit.tasks.anomaly.scores import anomaly_map
from keras_vit.tasks.report import BaseReport, Plot, Row, Section, Table, table_of

BINS = 2**16  # Of the pixels' scores, which run from 0 to 2.
_RESAMPLES, _FEWEST_TO_RESAMPLE = 500, 5

Shown = tuple[np.ndarray, np.ndarray, np.ndarray | None]  # An image, its distances and its mask.


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class AnomalyReport(BaseReport):
    """What `evaluate` found of a model of anomalies. A metric that lacks its images is `None`.

    Attributes:
        class_names: The normal class, and then each kind of defect.
        labels: Each image's index into those.
        scores: Each image's `anomaly_score`.
        threshold: The model's `anomaly_threshold()`.
        pixel_counts: `(2, bins)`: histograms of the scores of the sound and the defective pixels.
        shown: A few images by their indices, each with its patches' distances and its mask.
        files: Each image's file, if the images are files.

    Example:
        >>> labels, scores = np.array([0, 0, 1, 1]), np.array([0.1, 0.3, 0.2, 0.6])
        >>> report = AnomalyReport(["good", "crack"], labels, scores, threshold=0.25)
        >>> report.auroc, report.recall, report.false_alarm_rate
        (0.75, 0.5, 0.5)
    """

    METRICS = ("auroc", "pixel_auroc", "recall", "false_alarm_rate", "threshold")
    DETAILS = ("auroc_interval", "per_class")
    TITLES = {"recall": "Recall at the threshold"}  # noqa: RUF012

    class_names: list[str]
    labels: np.ndarray
    scores: np.ndarray
    threshold: float = np.inf
    pixel_counts: np.ndarray | None = None
    shown: dict[int, Shown] = dataclasses.field(default_factory=dict)
    files: list[str] | None = None

    @property
    def examples(self) -> int:
        """The number of images."""
        return len(self.labels)

    @property
    def auroc(self) -> float | None:
        """The chance that a defective image scores above a normal one."""
        return metrics.area_under_roc(self.labels > 0, self.scores)

    @property
    def auroc_interval(self) -> tuple[float, float] | None:
        """The 95% interval of a bootstrap over the normal and the defective images."""
        normal, defective = np.sort(self.scores[self.labels == 0]), self.scores[self.labels > 0]
        if min(len(normal), len(defective)) < _FEWEST_TO_RESAMPLE:
            return None
        rng, draws = np.random.default_rng(0), []
        for _ in range(_RESAMPLES):
            lower, higher = (np.sort(rng.choice(x, len(x))) for x in (normal, defective))
            ranks = [np.searchsorted(lower, higher, side) for side in ("left", "right")]
            draws.append(np.mean(ranks) / len(lower))
        low, high = np.percentile(draws, [2.5, 97.5])
        return float(low), float(high)

    @property
    def pixel_auroc(self) -> float | None:
        """The same for pixels, of the normal images and of those with masks."""
        if self.pixel_counts is None or not self.pixel_counts.any(axis=1).all():
            return None
        sound, defective = self.pixel_counts / self.pixel_counts.sum(axis=1, keepdims=True)
        return float(defective @ (np.cumsum(sound) - sound / 2))

    @property
    def recall(self) -> float | None:
        """The share of the defective images that are past the threshold."""
        return self._past_threshold(self.labels > 0)

    @property
    def false_alarm_rate(self) -> float | None:
        """The share of the normal images that are."""
        return self._past_threshold(self.labels == 0)

    def _past_threshold(self, which: np.ndarray) -> float | None:
        return float(np.mean(self.scores[which] > self.threshold)) if which.any() else None

    @property
    def per_class(self) -> list[dict[str, Any]]:
        """Each class's `name`, `examples`, share that is `flagged`, and `auroc` against normal."""
        rows = []
        for label, name in enumerate(self.class_names):
            is_own, is_compared = self.labels == label, np.isin(self.labels, (0, label))
            if is_own.any():
                auroc = metrics.area_under_roc(is_own[is_compared], self.scores[is_compared])
                row = {"name": name, "examples": int(is_own.sum())}
                rows.append(row | {"flagged": self._past_threshold(is_own), "auroc": auroc})
        return rows

    def plot_scores(self) -> Figure:
        """Draws each image's score in its class's row, and the threshold."""
        present = np.unique(self.labels)
        figure = plotting.new_figure(6, 1.2 + 0.35 * len(present))
        ax = figure.add_subplot()
        jitter = np.random.default_rng(0).uniform(-0.25, 0.25, self.examples)
        colours = np.where(self.labels > 0, "C3", "C0")
        ax.scatter(self.scores, np.searchsorted(present, self.labels) + jitter, 8, colours)
        ax.axvline(self.threshold, color="black", linestyle="--", linewidth=1)
        names = [plotting.short(self.class_names[label]) for label in present]
        ax.set_yticks(range(len(present)), names, **plotting.as_text(*names))
        ax.set(xlabel="anomaly score (the threshold is dashed)", ylim=(len(present) - 0.5, -0.5))
        return figure

    def plot_heat_maps(self) -> Figure:
        """Draws the clearest and the faintest defects, and the strangest normal images."""
        if not self.shown:
            raise ValueError("This report has no images.")
        figure, axes = plotting.image_panels([x[0] for x in self.shown.values()], 4, side=2.4)
        for ax, (index, (image, distances, mask)) in zip(axes, self.shown.items(), strict=True):
            score, name = self.scores[index], plotting.short(self.class_names[self.labels[index]])
            is_right = (score > self.threshold) == (self.labels[index] > 0)
            colour = "black" if is_right else "firebrick"
            file = f"\n{plotting.short(os.path.basename(self.files[index]))}" if self.files else ""
            plotting.show(ax, image, f"{name}: {score:.3f}{file}", fontsize=9, color=colour)
            plotting.draw_heat(ax, anomaly_map(distances, image.shape), self.threshold, mask)
        return figure

    def breakdown(self) -> Table:
        return table_of(self.per_class, "class")

    def highlights(self) -> list[str]:
        rows = [(x["name"], x["examples"], f"{x['flagged']:.0%}") for x in self.per_class]
        return as_table(("class", "images", "flagged"), rows).split("\n") if rows[1:] else []

    def sections(self) -> Iterator[Section]:
        yield Section("The scores", [Plot(self.plot_scores(), "Each image's score, by its class")])
        caption = (
            "Orange is the threshold, and red is half as much again. A wrong verdict has a red "
            "title, and a mask a white outline."
        )
        yield Section("Heat maps", [Plot(self.plot_heat_maps(), "Heat maps", caption)])

    def plot_files(self) -> dict[str, Callable[[], Figure]]:
        return {"scores.png": self.plot_scores, "heat_maps.png": self.plot_heat_maps}

    def rows(self) -> Iterator[Row]:
        for label, score in zip(self.labels.tolist(), self.scores.tolist(), strict=True):
            verdict = {"anomaly_score": score, "is_anomalous": score > self.threshold}
            yield {"label": self.class_names[label], **verdict}
