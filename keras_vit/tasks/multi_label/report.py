"""The report of a model that gives an image any number of the classes."""

import dataclasses
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_vit.tasks import report_metrics
from keras_vit.tasks.report_files import probability_cells, with_images, write_report


@dataclasses.dataclass(frozen=True, eq=False)
class MultiLabelReport:
    """What `evaluate` found, where an image may have any number of the classes.

    A class is predicted where its probability is above one half.

    Attributes:
        class_names: The name of each class.
        labels: `(images, classes)`, true where an image has the class.
        probabilities: `(images, classes)`, each from 0 to 1.
        mistakes: The pixels of up to 48 wrong answers by their index, the most confident first.
        files: Each image's path, if the images are files.

    Example:
        >>> report = MultiLabelReport(["cat", "dog"], np.array([[True, True], [False, True]]),
        ...                           np.array([[0.9, 0.8], [0.1, 0.4]]))
        >>> report.accuracy, report.mean_average_precision, report.per_class[1]["recall"]
        (0.5, 1.0, 0.5)
    """

    class_names: list[str]
    labels: np.ndarray
    probabilities: np.ndarray
    mistakes: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)
    files: list[str] | None = None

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
    def accuracy_interval(self) -> tuple[float, float]:
        """Wilson's 95% interval around the accuracy."""
        return report_metrics.interval(round(self.accuracy * self.examples), self.examples)

    @property
    def macro_f1(self) -> float:
        """The mean F1 of the classes that have images or were predicted."""
        return report_metrics.mean_of(self.per_class, "f1") or 0.0

    @property
    def auc(self) -> float | None:
        """The mean area under the ROC curve, of the classes that some images have and some lack."""
        pairs = zip(self.labels.T.astype(bool), self.probabilities.T, strict=True)
        return report_metrics.mean_of(
            [{"auc": report_metrics.area_under_roc(*x)} for x in pairs], "auc"
        )

    @property
    def log_loss(self) -> float:
        """The binary cross-entropy, averaged over images and classes."""
        probs = self.probabilities
        return report_metrics.log_loss(np.where(self.labels, probs, 1 - probs))

    @property
    def per_class(self) -> list[dict[str, Any]]:
        """Each class's `name`, `examples`, `precision`, `recall`, `f1` and `average_precision`.

        A figure that would divide by zero is `None`.
        """
        rows, columns = [], (self.labels.T.astype(bool), self.predictions.T, self.probabilities.T)
        for name, truth, is_predicted, probs in zip(self.class_names, *columns, strict=True):
            examples, predicted, hits = (
                int(x.sum()) for x in (truth, is_predicted, truth & is_predicted)
            )
            rows.append(
                {
                    "name": name,
                    "examples": examples,
                    "precision": hits / predicted if predicted else None,
                    "recall": hits / examples if examples else None,
                    "f1": 2 * hits / (examples + predicted) if examples + predicted else None,
                    "average_precision": _average_precision(truth, probs) if examples else None,
                }
            )
        return rows

    def save(self, output: str | os.PathLike[str]) -> None:
        """Writes `evaluation.json` and `predictions.csv` into a folder."""
        names = ("accuracy", "mean_average_precision", "examples", "macro_f1", "auc", "log_loss")
        rows = with_images(prediction_rows(self), self.files)
        write_report(self, (*names, "accuracy_interval", "per_class"), output, {}, rows)


def prediction_rows(report: MultiLabelReport) -> Iterator[dict[str, Any]]:
    names = np.array(report.class_names)
    for index, (truth, probs) in enumerate(zip(report.labels, report.probabilities, strict=True)):
        predicted = probs > 0.5
        yield {
            "label": "|".join(names[truth.astype(bool)]),
            "prediction": "|".join(names[predicted]),
            "probability": "|".join(f"{chance:.6f}" for chance in probs[predicted]),
        } | probability_cells(report.class_names, report.probabilities, index)


def _average_precision(truth: np.ndarray, probs: np.ndarray) -> float:
    """The mean precision at each positive's own score. Ties count together, in any order."""
    everything, positives = np.sort(-probs), np.sort(-probs[truth])
    hits, predicted = (np.searchsorted(x, positives, "right") for x in (positives, everything))
    return float(np.mean(hits / predicted))
