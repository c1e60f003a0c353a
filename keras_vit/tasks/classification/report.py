"""A classifier's results on a split, as metrics and as pictures."""

import dataclasses
import functools
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from keras_vit import plotting
from keras_vit.config import checks
from keras_vit.plotting import Axes, Figure
from keras_vit.tasks import metrics, thresholds
from keras_vit.tasks.report import BaseReport, Gallery, Plot, Row, Section, Table, table_of

_MOST_IN_A_MATRIX, _COMMONEST = 50, 30
_UNBALANCED = 1.5  # The ratio of the largest class to the smallest.
_MOST_COLUMNS = 16_000  # A spreadsheet holds few more.


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Report(BaseReport):
    """What `evaluate` found. Classes are numbered as the model's outputs are.

    Attributes:
        class_names: The name of each class.
        labels: Each image's true class.
        top_classes: Each image's five likeliest classes, the likeliest first.
        confidence: The probability of each image's likeliest class.
        mistakes: The pixels of up to 48 wrong predictions by their index, the most confident first.
        files: Each image's path, if the images are files.
        probabilities: `(images, classes)`. Without them there is no `auc` or `log_loss`.

    Example:
        >>> report = Report(["cat", "dog"], np.array([0, 1]), np.array([[0, 1], [0, 1]]),
        ...                 np.array([0.9, 0.6]), mistakes={})
        >>> report.accuracy, report.confusion_matrix.tolist()
        (0.5, [[1, 0], [1, 0]])
    """

    METRICS = (
        "accuracy",
        "top5_accuracy",
        "balanced_accuracy",
        "baseline_accuracy",
        "macro_f1",
        "auc",
        "log_loss",
        "calibration_error",
    )
    DETAILS = ("accuracy_interval", "per_class", "thresholds")
    TITLES: ClassVar = {"baseline_accuracy": "Accuracy of always guessing"}

    class_names: list[str]
    labels: np.ndarray
    top_classes: np.ndarray
    confidence: np.ndarray
    mistakes: dict[int, np.ndarray]
    files: list[str] | None = None
    probabilities: np.ndarray | None = None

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
    def accuracy_interval(self) -> tuple[float, float]:
        """Wilson's 95% interval around the accuracy. It takes the images to be independent."""
        return metrics.interval(int(np.sum(self.labels == self.predictions)), self.examples)

    @property
    def balanced_accuracy(self) -> float:
        """The mean of the recalls of the classes that have images."""
        return float(np.mean([row["recall"] for row in self._counted() if row["examples"]]))

    @property
    def baseline_accuracy(self) -> float:
        """The accuracy of always guessing the commonest class of these images."""
        return float(np.bincount(self.labels).max() / self.examples)

    @property
    def macro_f1(self) -> float:
        """The mean F1 of the classes that have images or were predicted."""
        return metrics.mean_of(self._counted(), "f1") or 0.0

    @property
    def auc(self) -> float | None:
        """The mean area under the ROC curve, of each class that has images against the rest."""
        return metrics.mean_of(self.per_class, "auc")

    @property
    def log_loss(self) -> float | None:
        """The mean of minus the logarithm of the true class's probability."""
        if self.probabilities is None:
            return None
        return metrics.log_loss(self.probabilities[np.arange(self.examples), self.labels])

    @property
    def calibration_error(self) -> float:
        """The mean gap between confidence and accuracy, over 15 equal bins of confidence."""
        return metrics.calibration_error(self.labels == self.predictions, self.confidence)

    @property
    def confusion_matrix(self) -> np.ndarray:
        """Counts of images, with the true class as the row and the predicted one as the column."""
        matrix = np.zeros((len(self.class_names),) * 2, int)
        np.add.at(matrix, (self.labels, self.predictions), 1)
        return matrix

    @property
    def per_class(self) -> list[dict[str, Any]]:
        """The `name`, `examples`, `recall`, `precision`, `f1` and `auc` of each class.

        A class without images is left out. A metric that would divide by zero is `None`.
        `accuracy` is another name for the recall.
        """
        return [
            row | {"auc": self._areas.get(label), "accuracy": row["recall"]}
            for label, row in enumerate(self._counted())
            if row["examples"]
        ]

    @property
    def thresholds(self) -> list[dict[str, Any]]:
        """The probability at or above which each class has a `recall` of 0.9, 0.95 and 0.99.

        A row has the class's `name`, the `recall`, the `threshold`, the `false_alarms` among the
        other images, their `false_alarm_rate`, and the `expected_recall` on new images.
        """
        if self.probabilities is None:
            return []
        columns = enumerate(zip(self.class_names, self.probabilities.T, strict=False))
        return [
            row
            for label, (name, probs) in columns
            for row in thresholds.for_recalls(name, self.labels == label, probs)
        ]

    @functools.cached_property
    def _areas(self) -> dict[int, float | None]:
        if self.probabilities is None:
            return {}
        return {
            label: metrics.area_under_roc(self.labels == label, self.probabilities[:, label])
            for label in np.unique(self.labels).tolist()
        }

    def _counted(self) -> list[dict[str, Any]]:
        right = self.labels[self.labels == self.predictions]
        counts = (
            np.bincount(classes, minlength=len(self.class_names)).tolist()
            for classes in (self.labels, self.predictions, right)
        )
        return [
            {
                "name": name,
                "examples": examples,
                "recall": hits / examples if examples else None,
                "precision": hits / predicted if predicted else None,
                "f1": 2 * hits / (examples + predicted) if examples + predicted else None,
            }
            for name, examples, predicted, hits in zip(self.class_names, *counts, strict=True)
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
        ax = plotting.axes_or_new(ax, side, side)
        ax.imshow(shares, "Blues", vmin=0, vmax=1)
        ax.set(xlabel="predicted class", ylabel="true class")
        names = [plotting.short(self.class_names[i]) for i in shown]
        text = {"fontsize": 8, **plotting.as_text(*names)}
        ax.set_xticks(range(len(shown)), names, rotation=90, **text)
        ax.set_yticks(range(len(shown)), names, **text)
        for row, column in zip(*np.nonzero(counts), strict=True):
            colour = "white" if shares[row, column] > 0.5 else "black"
            place = {"ha": "center", "va": "center", "color": colour, "fontsize": 7}
            ax.text(column, row, counts[row, column], **place)
        return ax.figure

    def _plot_commonest(self, ax: Axes) -> Figure:
        commonest = self._commonest_confusions()
        names = [
            f"{plotting.short(true)} → {plotting.short(predicted)}"
            for true, predicted, _ in commonest
        ]
        ax = plotting.axes_or_new(ax, 8, 1.4 + 0.22 * len(names))
        ax.barh(range(len(names)), [count for *_, count in commonest])
        ax.set_yticks(range(len(names)), names, fontsize=8, **plotting.as_text(*names))
        ax.set_title("The commonest confusions: true → predicted" if names else "No mistakes")
        ax.set_xlabel("images")
        ax.locator_params(axis="x", integer=True)
        ax.margins(y=0.01)
        ax.invert_yaxis()
        return ax.figure

    def plot_mistakes(self, count: int = 18) -> Figure:
        """Draws the wrong predictions that the model was surest of. Wrong labels show up here."""
        shown = list(self.mistakes.items())[: checks.integer("count", count)]
        figure, axes = plotting.panels(max(len(shown), 1), 6, 1.8, 2.6 if self.files else 2.4)
        if not shown:
            axes[0].set_axis_off()
            axes[0].set_title("No mistakes")
        for ax, (i, image) in zip(axes, shown, strict=False):
            predicted, truth = (
                plotting.short(self.class_names[c], 18)
                for c in (self.predictions[i], self.labels[i])
            )
            lines = [f"{predicted} {self.confidence[i]:.0%}", f"truly {truth}"]
            if self.files:  # Names differ at their ends, and may be any bytes.
                lines.append(
                    os.path.basename(self.files[i])[-22:].encode(errors="replace").decode()
                )
            plotting.show(ax, image, "\n".join(lines), fontsize=9)
        return figure

    def printed_metrics(self) -> list[str]:
        has_top5 = len(self.class_names) > 5
        return [name for name in self.METRICS if has_top5 or name != "top5_accuracy"]

    def breakdown(self) -> Table:
        rows = [{k: v for k, v in row.items() if k != "accuracy"} for row in self.per_class]
        return table_of(sorted(rows, key=lambda row: row["f1"]), "class")

    def highlights(self) -> list[str]:
        rows = [row for row in self._counted() if row["examples"]]
        rarest, commonest = (pick(rows, key=lambda row: row["examples"]) for pick in (min, max))
        if commonest["examples"] < _UNBALANCED * rarest["examples"]:
            return []
        return [
            f"Balanced accuracy: {self.balanced_accuracy:.3f}",
            weakest_class(rows),
            f"Always guessing {commonest['name']} scores {self.baseline_accuracy:.3f}",
        ]

    def sections(self) -> Iterator[Section]:
        yield from thresholds.section(self.thresholds)
        if not self.mistakes:
            yield Section("The commonest confusions", ["There are no mistakes."])
            return
        table = Table(("true class", "taken for", "images"), self._commonest_confusions()[:10])
        has_matrix = len(self.class_names) <= _MOST_IN_A_MATRIX
        matrix = [Plot(self.plot_confusion(), "The confusion matrix")] if has_matrix else []
        yield Section("The commonest confusions", [table, *matrix])

        names, shown = self.class_names, []
        for i, image in list(self.mistakes.items())[:24]:
            predicted = f"{names[self.predictions[i]]} {self.confidence[i]:.0%}"
            shown.append(
                (image, [predicted, f"truly {names[self.labels[i]]}", self._image_name(i)])
            )
        hint = "A wrong label often shows up here."
        yield Section("The most confident mistakes", [hint, Gallery(shown)])

    def plot_files(self) -> dict[str, Callable[[], Figure]]:
        return {"confusion.png": self.plot_confusion, "mistakes.png": self.plot_mistakes}

    def rows(self) -> Iterator[Row]:
        names = self.class_names
        for i, (label, predicted) in enumerate(zip(self.labels, self.predictions, strict=True)):
            row: Row = {"label": names[label], "prediction": names[predicted]}
            row["probability"] = float(self.confidence[i])
            yield row | probability_cells(names, self.probabilities, i)

    def _commonest_confusions(self) -> list[tuple[str, str, int]]:
        """Returns a true class, the class that it was taken for, and how often."""
        pairs = zip(self.labels.tolist(), self.predictions.tolist(), strict=True)
        counts = Counter(pair for pair in pairs if pair[0] != pair[1]).most_common(_COMMONEST)
        names = self.class_names
        return [(names[true], names[predicted], count) for (true, predicted), count in counts]


def weakest_class(rows: Sequence[Row]) -> str:
    """Describes the class with the lowest recall, of those that have images."""
    row = min((row for row in rows if row["examples"]), key=lambda row: row["recall"])
    found = f"{round(row['recall'] * row['examples']):,} of {row['examples']:,}"
    return f"Lowest recall: {row['recall']:.3f} for {row['name']} ({found})"


def probability_cells(names: Sequence[str], probabilities: np.ndarray | None, index: int) -> Row:
    """Returns a cell for each class, with all the digits that a log loss would need."""
    if probabilities is None or len(names) > _MOST_COLUMNS:
        return {}
    cells: Row = {}
    probs = probabilities[index].astype("float32")
    for label, name in enumerate(names):
        is_taken = name in cells or name in ("image", "fold", "label", "prediction", "probability")
        cells[f"{name} ({label})" if is_taken else name] = probs[label]
    return cells
