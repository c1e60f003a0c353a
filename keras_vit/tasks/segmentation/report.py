"""The report of a segmentation model."""

import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from keras_vit import plotting
from keras_vit.config import as_table
from keras_vit.images import IGNORED
from keras_vit.plotting import Figure
from keras_vit.tasks import metrics
from keras_vit.tasks.report import BaseReport, Plot, Row, Section, Table, table_of

_KEPT = 6  # The worst images,
_KEPT_SIDE = 512  # and the most pixels of a side that their masks keep.
_PIXELS = 2**22  # That are counted at once.

Shown = tuple[np.ndarray, np.ndarray, np.ndarray]  # An image, its mask, and the model's.


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SegmentationReport(BaseReport):
    """What `evaluate` found of a segmentation model. Pixels without a class count nowhere.

    Attributes:
        class_names: The name of each class.
        confusion: `(classes, classes)`: the pixels of each true class, in rows, that got each
            predicted one, summed over all images.
        per_image: `(images, 2)`: each image's own mean IoU and pixel accuracy.
        worst: The images with the lowest mean IoU by their indices, each with its true and its
            predicted mask.
        files: Each image's file, if the images are files.
        overlaps: `(images, 2, classes)`: each class's intersection and union in each image.

    Example:
        >>> confusion = np.array([[6, 2], [0, 2]])
        >>> report = SegmentationReport(["sky", "road"], confusion, np.array([[0.625, 0.8]]))
        >>> report.mean_iou, report.pixel_accuracy, report.per_class[1]["iou"]
        (0.625, 0.8, 0.5)
    """

    METRICS = ("mean_iou", "pixel_accuracy")
    DETAILS = ("mean_iou_interval", "per_class")

    class_names: list[str]
    confusion: np.ndarray
    per_image: np.ndarray
    worst: dict[int, Shown] = dataclasses.field(default_factory=dict)
    files: list[str] | None = None
    overlaps: np.ndarray | None = None

    @property
    def examples(self) -> int:
        """The number of images."""
        return len(self.per_image)

    @property
    def mean_iou(self) -> float:
        """The mean of `iou` over the classes that are in the masks or in the predictions."""
        return _scores(self.confusion)[0]

    @property
    def mean_iou_interval(self) -> tuple[float, float] | None:
        """The 95% interval of a bootstrap over images, or `None` for fewer than ten."""
        if self.overlaps is None:
            return None
        rows = self.overlaps.reshape(self.examples, -1)
        return metrics.bootstrap_interval(rows, lambda mean: _mean_iou(*mean.reshape(2, -1)))

    @property
    def pixel_accuracy(self) -> float:
        """The share of the pixels that get their class."""
        return _scores(self.confusion)[1]

    @property
    def per_class(self) -> list[dict[str, Any]]:
        """Each class's `name`, true `pixels`, `iou`, `precision` and `recall`.

        A metric that would divide by zero is `None`.
        """
        counts = (self.confusion.sum(axis=1), self.confusion.sum(axis=0), self.confusion.diagonal())
        return [
            {
                "name": name,
                "pixels": true,
                "iou": both / (true + predicted - both) if true + predicted else None,
                "precision": both / predicted if predicted else None,
                "recall": both / true if true else None,
            }
            for name, true, predicted, both in zip(
                self.class_names, *(x.tolist() for x in counts), strict=True
            )
        ]

    def plot_worst(self) -> Figure:
        """Draws the images with the lowest mean IoU, with their true and their predicted masks."""
        if not self.worst:
            raise ValueError("This report has no images.")
        rows = []
        for index, shown in self.worst.items():
            name = plotting.short(os.path.basename(self.files[index])) if self.files else index
            rows.append((*shown, f"{name}: true"))
        return side_by_side(rows, self.class_names)

    def breakdown(self) -> Table:
        return table_of(sorted(self.per_class, key=lambda row: row["iou"] or 0), "class")

    def highlights(self) -> list[str]:
        rows = sorted((row["iou"], row["name"]) for row in self.per_class if row["iou"] is not None)
        return as_table(("class", "IoU"), [(name, f"{iou:.3f}") for iou, name in rows]).split("\n")

    @classmethod
    def pooled(cls, reports: Sequence[Any]) -> Self:
        confusion = np.sum([report.confusion for report in reports], axis=0)
        return dataclasses.replace(super().pooled(reports), confusion=confusion)

    def sections(self) -> Iterator[Section]:
        names, rows = self.class_names, []
        wrong = self.confusion - np.diag(self.confusion.diagonal())
        for place in np.argsort(-wrong, axis=None)[:10]:
            true, predicted = divmod(place, len(names))
            if pixels := int(wrong[true, predicted]):
                rows.append((names[true], names[predicted], pixels))
        table = Table(("true class", "taken for", "pixels"), rows)
        yield Section("The commonest confusions", [table])

        plots = []
        for i, shown in self.worst.items():
            name, figure = self._image_name(i), side_by_side([(*shown, "true")], names)
            plots.append(Plot(figure, name, f"{name}: mean IoU {self.per_image[i, 0]:.3f}"))
        yield Section("The worst images", plots)

    def plot_files(self) -> dict[str, Callable[[], Figure]]:
        return {"worst.png": self.plot_worst} if self.worst else {}

    def rows(self) -> Iterator[Row]:
        for mean_iou, accuracy in self.per_image.tolist():
            yield {"mean_iou": mean_iou, "pixel_accuracy": accuracy}


def _scores(confusion: np.ndarray) -> tuple[float, float]:
    """Returns the mean IoU and the pixel accuracy, which without any pixel are NaN."""
    if not confusion.any():
        return np.nan, np.nan
    return _mean_iou(*_overlap(confusion)), float(confusion.trace() / confusion.sum())


def _overlap(confusion: np.ndarray) -> np.ndarray:
    """Returns each class's intersection and union, as two rows."""
    both = confusion.diagonal()
    return np.stack([both, confusion.sum(axis=0) + confusion.sum(axis=1) - both])


def _mean_iou(both: np.ndarray, union: np.ndarray) -> float:
    return float(np.mean(both[union > 0] / union[union > 0])) if union.any() else np.nan


class ConfusionCounter:
    """Counts one image after another."""

    def __init__(self, class_names: list[str]) -> None:
        self.class_names = class_names
        self.confusion = np.zeros((len(class_names),) * 2, "int64")
        self.per_image: list[tuple[float, float]] = []
        self.overlaps: list[np.ndarray] = []
        self.worst: dict[int, Shown] = {}

    def add(self, image: np.ndarray, truth: np.ndarray, predicted: np.ndarray) -> None:
        """Counts the pixels of an image's true mask and of its predicted one."""
        classes, own = len(self.class_names), np.zeros_like(self.confusion)
        rows = max(_PIXELS // truth.shape[1], 1)
        for top in range(0, len(truth), rows):
            true, given = truth[top : top + rows], predicted[top : top + rows]
            pairs = (true.astype("int32") * classes + given)[true != IGNORED]
            own += np.bincount(pairs, minlength=classes**2).reshape(own.shape)
        self.confusion += own
        if own.any():
            step = -(-max(truth.shape) // _KEPT_SIDE)
            small = (mask[::step, ::step].astype("uint8") for mask in (truth, predicted))
            self.worst[len(self.per_image)] = (image.copy(), next(small), next(small))
        self.per_image.append(_scores(own))
        self.overlaps.append(_overlap(own))
        kept = sorted(self.worst, key=lambda index: self.per_image[index][0])[:_KEPT]
        self.worst = {index: self.worst[index] for index in kept}

    def report(self, files: list[str] | None) -> SegmentationReport:
        """Returns what has been counted."""
        if not self.confusion.any():
            raise ValueError(f"Every pixel of these masks is {IGNORED}, which is no class.")
        counted = (self.confusion, np.array(self.per_image), self.worst)
        return SegmentationReport(self.class_names, *counted, files, np.array(self.overlaps))


def side_by_side(rows: Sequence[tuple[Any, ...]], class_names: Sequence[str]) -> Figure:
    """Draws each image under its true mask, with its title, and beside that under the model's."""
    height, width = rows[0][1].shape
    side = 3.2 if rows[1:] else 5.0  # The legend takes its room from the panels.
    figure, axes = plotting.panels(
        2 * len(rows), 4, side, 0.3 + 0.88 * side * np.clip(height / width, 0.3, 1.5)
    )
    present: set[int] = set()
    for index, (image, truth, predicted, title) in enumerate(rows):
        plotting.show_mask(axes[2 * index], image, truth, class_names, title)
        plotting.show_mask(axes[2 * index + 1], image, predicted, class_names, "predicted")
        present.update(np.union1d(truth, predicted).tolist())
    plotting.add_legend(figure, class_names, present)
    return figure
