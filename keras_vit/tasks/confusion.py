"""A classifier's results on a split, as figures and as pictures."""

import dataclasses
import os
from collections import Counter
from typing import Any

import numpy as np

from keras_vit import figures
from keras_vit.config import checks
from keras_vit.figures import Axes, Figure
from keras_vit.tasks.task import write_report

_MOST_IN_A_MATRIX, _COMMONEST = 50, 30


@dataclasses.dataclass(frozen=True, eq=False)
class Report:
    """What `evaluate` found. Classes are numbered as the model's outputs are.

    Attributes:
        class_names: The name of each class.
        labels: Each image's true class.
        top_classes: Each image's five likeliest classes, the likeliest first.
        confidence: The probability of each image's likeliest class.
        mistakes: The pixels of up to 48 wrong answers by their index, the most confident first.
        files: Each image's path, if the images are files.

    Example:
        >>> report = Report(["cat", "dog"], np.array([0, 1]), np.array([[0, 1], [0, 1]]),
        ...                 np.array([0.9, 0.6]), mistakes={})
        >>> report.accuracy, report.confusion_matrix.tolist()
        (0.5, [[1, 0], [1, 0]])
    """

    class_names: list[str]
    labels: np.ndarray
    top_classes: np.ndarray
    confidence: np.ndarray
    mistakes: dict[int, np.ndarray]
    files: list[str] | None = None

    def __repr__(self) -> str:
        return f"<Report: accuracy {self.accuracy:.4f} on {self.examples:,} images>"

    @property
    def examples(self) -> int:
        """The number of images."""
        return len(self.labels)

    @property
    def predictions(self) -> np.ndarray:
        """Each image's likeliest class."""
        return self.top_classes[:, 0]

    @property
    def accuracy(self) -> float:
        """The share of images whose likeliest class is the true one."""
        return float(np.mean(self.labels == self.predictions))

    @property
    def top5_accuracy(self) -> float:
        """The share of images whose true class is among the five likeliest."""
        return float((self.top_classes == self.labels[:, None]).any(axis=1).mean())

    @property
    def confusion_matrix(self) -> np.ndarray:
        """Counts of images, with the true class as the row and the predicted one as the column."""
        matrix = np.zeros((len(self.class_names),) * 2, int)
        np.add.at(matrix, (self.labels, self.predictions), 1)
        return matrix

    @property
    def per_class(self) -> list[dict[str, Any]]:
        """The `name`, `examples`, `accuracy` and `precision` of each class that has images.

        A class that was never predicted has a precision of `None`.
        """
        right = self.labels[self.labels == self.predictions]
        examples, predicted, hits = (
            np.bincount(classes, minlength=len(self.class_names)).tolist()
            for classes in (self.labels, self.predictions, right)
        )
        return [
            {
                "name": name,
                "examples": examples[i],
                "accuracy": hits[i] / examples[i],
                "precision": hits[i] / predicted[i] if predicted[i] else None,
            }
            for i, name in enumerate(self.class_names)
            if examples[i]
        ]

    def plot_confusion(self, ax: Axes = None) -> Figure:
        """Draws the confusion matrix of the classes that occur, shaded by the share of each row.

        Past 50 classes it could not be read, so the commonest confusions are drawn as bars.
        """
        shown, both = np.unique([self.labels, self.predictions], return_inverse=True)
        if len(shown) > _MOST_IN_A_MATRIX:
            return self._plot_commonest(ax)
        counts = np.zeros((len(shown),) * 2, int)
        np.add.at(counts, tuple(both.reshape(2, -1)), 1)
        shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
        side = min(11, 2.6 + 0.32 * len(shown))
        ax = figures.axes_or_new(ax, side, side)
        ax.imshow(shares, "Blues", vmin=0, vmax=1)
        ax.set(xlabel="predicted class", ylabel="true class")
        names = [figures.short(self.class_names[i]) for i in shown]
        text = {"fontsize": 8, "parse_math": False}
        ax.set_xticks(range(len(shown)), names, rotation=90, **text)
        ax.set_yticks(range(len(shown)), names, **text)
        for row, column in zip(*np.nonzero(counts), strict=True):
            colour = "white" if shares[row, column] > 0.5 else "black"
            place = {"ha": "center", "va": "center", "color": colour, "fontsize": 7}
            ax.text(column, row, counts[row, column], **place)
        return ax.figure

    def _plot_commonest(self, ax: Axes) -> Figure:
        pairs = zip(self.labels.tolist(), self.predictions.tolist(), strict=True)
        commonest = Counter(pair for pair in pairs if pair[0] != pair[1]).most_common(_COMMONEST)
        names = [
            " → ".join(figures.short(self.class_names[i]) for i in pair) for pair, _ in commonest
        ]
        ax = figures.axes_or_new(ax, 8, 1.4 + 0.22 * len(names))
        ax.barh(range(len(names)), [count for _, count in commonest])
        ax.set_yticks(range(len(names)), names, fontsize=8, parse_math=False)
        ax.set_title("The commonest confusions: true → predicted" if names else "No mistakes")
        ax.set_xlabel("images")
        ax.locator_params(axis="x", integer=True)
        ax.margins(y=0.01)
        ax.invert_yaxis()
        return ax.figure

    def plot_mistakes(self, count: int = 18) -> Figure:
        """Draws the wrong answers that the model was surest of. Wrong labels show up here."""
        shown = list(self.mistakes.items())[: checks.integer("count", count)]
        figure, axes = figures.panels(max(len(shown), 1), 6, 1.8, 2.6 if self.files else 2.4)
        if not shown:
            axes[0].set_axis_off()
            axes[0].set_title("No mistakes")
        for ax, (i, image) in zip(axes, shown, strict=False):
            said, truth = (
                figures.short(self.class_names[c], 18)
                for c in (self.predictions[i], self.labels[i])
            )
            lines = [f"{said} {self.confidence[i]:.0%}", f"truly {truth}"]
            if self.files:  # Names differ at their ends, and may be any bytes.
                lines.append(
                    os.path.basename(self.files[i])[-22:].encode(errors="replace").decode()
                )
            figures.show(ax, image, "\n".join(lines), fontsize=9)
        return figure

    def save(self, output: str | os.PathLike[str]) -> None:
        """Writes `evaluation.json`, `confusion.png` and `mistakes.png` into a folder."""
        plots = {"confusion.png": self.plot_confusion, "mistakes.png": self.plot_mistakes}
        write_report(self, ("accuracy", "top5_accuracy", "examples", "per_class"), output, plots)
