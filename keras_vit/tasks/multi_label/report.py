"""The report of a model that gives an image any number of the classes."""

import dataclasses
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np

from keras_vit.tasks import metrics, thresholds
from keras_vit.tasks.classification.report import probability_cells, weakest_class
from keras_vit.tasks.report import BaseReport, Gallery, Row, Section, Table, table_of


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class MultiLabelReport(BaseReport):
    """What `evaluate` found, where an image may have any number of the classes.

    A class is predicted where its probability is above one half.

    Attributes:
        class_names: The name of each class.
        labels: `(images, classes)`, true where an image has the class.
        probabilities: `(images, classes)`, each from 0 to 1.
        mistakes: The pixels of up to 48 wrong predictions by their index, the most confident first.
        files: Each image's path, if the images are files.

    Example:
        >>> report = MultiLabelReport(["cat", "dog"], np.array([[True, True], [False, True]]),
        ...                           np.array([[0.9, 0.8], [0.1, 0.4]]))
        >>> report.accuracy, report.mean_average_precision, report.per_class[1]["recall"]
        (0.5, 1.0, 0.5)
    """

    METRICS = (
        "accuracy",
        "baseline_accuracy",
        "mean_average_precision",
        "macro_f1",
        "auc",
        "log_loss",
    )
    DETAILS = ("accuracy_interval", "per_class", "thresholds")
    TITLES: ClassVar = {
        "accuracy": "Exact-match accuracy",
        "baseline_accuracy": "Accuracy of always guessing",
    }

    class_names: list[str]
    labels: np.ndarray
    probabilities: np.ndarray
    mistakes: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)
    files: list[str] | None = None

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
    def baseline_accuracy(self) -> float:
        """The accuracy of always guessing the commonest set of labels of these images."""
        return float(np.unique(self.labels, axis=0, return_counts=True)[1].max() / self.examples)

    @property
    def mean_average_precision(self) -> float:
        """The mean of `average_precision` over the classes that have images, or else 0."""
        values = [row["average_precision"] for row in self.per_class if row["examples"]]
        return sum(values) / max(len(values), 1)

    @property
    def accuracy_interval(self) -> tuple[float, float]:
        """Wilson's 95% interval around the accuracy."""
        return metrics.interval(round(self.accuracy * self.examples), self.examples)

    @property
    def macro_f1(self) -> float:
        """The mean F1 of the classes that have images or were predicted."""
        return metrics.mean_of(self.per_class, "f1") or 0.0

    @property
    def auc(self) -> float | None:
        """The mean area under the ROC curve, of the classes that some images have and some lack."""
        pairs = zip(self.labels.T.astype(bool), self.probabilities.T, strict=True)
        return metrics.mean_of([{"auc": metrics.area_under_roc(*x)} for x in pairs], "auc")

    @property
    def log_loss(self) -> float:
        """The binary cross-entropy, averaged over images and classes."""
        probs = self.probabilities
        return metrics.log_loss(np.where(self.labels, probs, 1 - probs))

    @property
    def per_class(self) -> list[dict[str, Any]]:
        """Each class's `name`, `examples`, `precision`, `recall`, `f1` and `average_precision`.

        A metric that would divide by zero is `None`.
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
                    "average_precision": metrics.average_precision(truth, probs),
                }
            )
        return rows

    @property
    def thresholds(self) -> list[dict[str, Any]]:
        """As `Report.thresholds`."""
        columns = (self.class_names, self.labels.T.astype(bool), self.probabilities.T)
        return [row for x in zip(*columns, strict=True) for row in thresholds.for_recalls(*x)]

    def highlights(self) -> list[str]:
        return [
            f"Mean average precision: {self.mean_average_precision:.3f}",
            *([weakest_class(self.per_class)] if self.labels.any() else []),
            f"Always guessing the commonest set of labels scores {self.baseline_accuracy:.3f}",
        ]

    def breakdown(self) -> Table:
        return table_of(sorted(self.per_class, key=lambda row: row["f1"] or 0), "class")

    def sections(self) -> Iterator[Section]:
        yield from thresholds.section(self.thresholds)
        if not self.mistakes:
            yield Section("The commonest confusions", ["There are no mistakes."])
            return
        labels, predictions = self.labels, self.predictions
        missed = (labels & ~predictions).sum(axis=0).tolist()
        added = (predictions & ~labels).sum(axis=0).tolist()
        rows = [row for row in zip(self.class_names, missed, added, strict=True) if any(row[1:])]
        rows.sort(key=lambda row: row[1] + row[2], reverse=True)
        table = Table(("class", "missed", "wrongly added"), rows[:10])
        yield Section("The commonest confusions", [table])

        names, shown = np.array(self.class_names), []
        for i, image in list(self.mistakes.items())[:24]:
            predicted, true = (", ".join(names[x[i]]) or "none" for x in (predictions, labels))
            shown.append((image, [predicted, f"truly {true}", self._image_name(i)]))
        yield Section("The most confident mistakes", [Gallery(shown)])

    def rows(self) -> Iterator[Row]:
        names = np.array(self.class_names)
        for i, (truth, probs) in enumerate(zip(self.labels, self.probabilities, strict=True)):
            predicted = probs > 0.5
            yield {
                "label": "|".join(names[truth.astype(bool)]),
                "prediction": "|".join(names[predicted]),
                "probability": "|".join(f"{prob:.6f}" for prob in probs[predicted]),
            } | probability_cells(self.class_names, self.probabilities, i)
