"""A classifier's results on a split, as figures and as pictures."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from keras_vit import figures
from keras_vit.config import checks
from keras_vit.figures import Axes, Figure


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
        """Draws the confusion matrix of the classes that occur, shaded by the share of each row."""
        shown, both = np.unique([self.labels, self.predictions], return_inverse=True)
        counts = np.zeros((len(shown),) * 2, int)
        np.add.at(counts, tuple(both.reshape(2, -1)), 1)
        shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
        side = min(11, 2.6 + 0.32 * len(shown))
        ax = figures.axes_or_new(ax, side, side)
        ax.imshow(shares, "Blues", vmin=0, vmax=1)
        ax.set(xlabel="predicted class", ylabel="true class")
        if len(shown) <= 50:
            names = [figures.short(self.class_names[i]) for i in shown]
            text = {"fontsize": 8, "parse_math": False}
            ax.set_xticks(range(len(shown)), names, rotation=90, **text)
            ax.set_yticks(range(len(shown)), names, **text)
            for row, column in zip(*np.nonzero(counts), strict=True):
                colour = "white" if shares[row, column] > 0.5 else "black"
                place = {"ha": "center", "va": "center", "color": colour, "fontsize": 7}
                ax.text(column, row, counts[row, column], **place)
        else:
            ax.set(xticks=[], yticks=[])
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
        folder = _write(self, ("accuracy", "top5_accuracy", "examples", "per_class"), output)
        self.plot_confusion().savefig(folder / "confusion.png")
        self.plot_mistakes().savefig(folder / "mistakes.png")


@dataclasses.dataclass(frozen=True, eq=False)
class MultiLabelReport:
    """What `evaluate` found, where an image may have any number of the classes.

    A class is predicted where its probability is above one half.

    Attributes:
        class_names: The name of each class.
        labels: `(images, classes)`, true where an image has the class.
        probabilities: `(images, classes)`, each from 0 to 1.

    Example:
        >>> report = MultiLabelReport(["cat", "dog"], np.array([[True, True], [False, True]]),
        ...                           np.array([[0.9, 0.8], [0.1, 0.4]]))
        >>> report.accuracy, report.mean_average_precision, report.per_class[1]["recall"]
        (0.5, 1.0, 0.5)
    """

    class_names: list[str]
    labels: np.ndarray
    probabilities: np.ndarray

    def __repr__(self) -> str:
        return f"<MultiLabelReport: accuracy {self.accuracy:.4f} on {self.examples:,} images>"

    @property
    def examples(self) -> int:
        """The number of images."""
        return len(self.labels)

    @property
    def predictions(self) -> np.ndarray:
        """`(images, classes)`, true where the class is predicted."""
        return self.probabilities > 0.5

    @property
    def accuracy(self) -> float:
        """The share of images for which exactly the true classes are predicted."""
        return float((self.labels == self.predictions).all(axis=1).mean())

    @property
    def mean_average_precision(self) -> float:
        """The mean of `average_precision` over the classes that have images, or else 0."""
        values = [row["average_precision"] for row in self.per_class if row["examples"]]
        return sum(values) / max(len(values), 1)

    @property
    def per_class(self) -> list[dict[str, Any]]:
        """Each class's `name`, `examples`, `precision`, `recall`, `f1` and `average_precision`.

        A figure that would divide by zero is `None`.
        """
        rows, columns = [], (self.labels.T.astype(bool), self.predictions.T, self.probabilities.T)
        for name, truth, said, chances in zip(self.class_names, *columns, strict=True):
            examples, predicted, hits = (int(x.sum()) for x in (truth, said, truth & said))
            rows.append(
                {
                    "name": name,
                    "examples": examples,
                    "precision": hits / predicted if predicted else None,
                    "recall": hits / examples if examples else None,
                    "f1": 2 * hits / (examples + predicted) if examples + predicted else None,
                    "average_precision": _average_precision(truth, chances) if examples else None,
                }
            )
        return rows

    def save(self, output: str | os.PathLike[str]) -> None:
        """Writes `evaluation.json` into a folder."""
        _write(self, ("accuracy", "mean_average_precision", "examples", "per_class"), output)


def _average_precision(truth: np.ndarray, chances: np.ndarray) -> float:
    """The mean precision at each positive's own score. Ties count together, in any order."""
    everything, positives = np.sort(-chances), np.sort(-chances[truth])
    hits, predicted = (np.searchsorted(x, positives, "right") for x in (positives, everything))
    return float(np.mean(hits / predicted))


def _write(report: object, names: tuple[str, ...], output: str | os.PathLike[str]) -> Path:
    folder = Path(output).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    text = json.dumps({name: getattr(report, name) for name in names}, indent=2)
    (folder / "evaluation.json").write_text(text + "\n")
    return folder
