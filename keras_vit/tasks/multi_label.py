"""Several labels: an image may have any number of the classes."""

import dataclasses
import os
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np

from keras_vit import figures
from keras_vit.config import TASKS, ModelConfig, as_table
from keras_vit.data import Dataset, Split
from keras_vit.documents import Document
from keras_vit.tasks import statistics
from keras_vit.tasks.classification import KEPT_MISTAKES, Classification
from keras_vit.tasks.statistics import Worst
from keras_vit.tasks.task import Outputs
from keras_vit.tasks.writing import chance_cells, name_of, with_images, write_report


class MultiLabel(Classification):
    """Labels are rows of zeros and ones, and each output is a sigmoid's logit."""

    name = "multi_label"
    judges_each_class = True
    measures: Mapping[str, int] = {
        **dict.fromkeys(("accuracy", "mean_average_precision", "macro_f1", "auc"), 1),
        "log_loss": -1,
    }

    def claims(self, data: Dataset | Split) -> bool:
        return data.multi_label

    def check_class_weights(self) -> None:
        raise ValueError(
            "Keras's `class_weight` reads one label for each image. For several, compile with "
            '`loss=keras_vit.training.CrossEntropy("sigmoid", class_weights=...)`.'
        )

    def recipe_changes(self, recipe: Any) -> dict[str, Any]:
        return super().recipe_changes(recipe) | {"loss": "sigmoid"}

    def report(self, model: keras.Model, config: ModelConfig, split: Split, found: Outputs) -> Any:
        names = config.class_names or split.class_names or list(map(str, range(config.num_classes)))
        truths, chances, mistakes = [], [], Worst(KEPT_MISTAKES)
        for images, labels, scores in found:
            truth = labels[:, None] == np.arange(len(names)) if labels.ndim == 1 else labels > 0.5
            if truth.shape != scores.shape:
                raise ValueError(
                    f"The model has {scores.shape[1]} outputs, but the labels have "
                    f"{truth.shape[1]} columns."
                )
            truths.append(truth)
            chances.append(self._chances(model, config, scores))
            furthest = np.abs(chances[-1] - truth).max(axis=1)
            mistakes.add(images, furthest, where=((chances[-1] > 0.5) != truth).any(axis=1))
        found_all = np.concatenate(truths), np.concatenate(chances)
        return MultiLabelReport(list(names), *found_all, mistakes.by_index(), split.paths)

    def summary(self, report: Any, images: str) -> tuple[dict[str, Any], str]:
        keys = ("precision", "recall", "f1", "average_precision")
        rows = [
            (row["name"], row["examples"], *(row[k] is not None and f"{row[k]:.4f}" for k in keys))
            for row in report.per_class
        ]
        text = (
            f"Exact-match accuracy: {report.accuracy:.4f} on {images}\n"
            f"Mean average precision: {report.mean_average_precision:.4f}\n"
        ) + as_table(("class", "images", "precision", "recall", "F1", "average precision"), rows)
        main = (*self.measures, "examples")
        return {name: getattr(report, name) for name in main}, text

    def answers(self, report: Any) -> Iterator[dict[str, Any]]:
        return _answers(report)

    def describe(self, report: Any, page: Document) -> None:
        page.heading("The classes")
        keys = ("name", "examples", "precision", "recall", "f1", "average_precision")
        rows = sorted(report.per_class, key=lambda row: row["f1"] or 0)
        header = ("class", "images", "precision", "recall", "F1", "average precision")
        page.table(header, [[row[key] for key in keys] for row in rows])
        page.heading("The commonest confusions")
        if not report.mistakes:
            page.text("There are no mistakes.")
            return
        missed = (report.labels & ~report.predictions).sum(axis=0).tolist()
        added = (report.predictions & ~report.labels).sum(axis=0).tolist()
        faults = sorted(
            zip(report.class_names, missed, added, strict=True), key=lambda x: -x[1] - x[2]
        )
        page.table(("class", "missed", "wrongly added"), [x for x in faults[:10] if any(x[1:])])
        page.heading("The most confident mistakes")
        names = np.array(report.class_names)
        page.gallery(
            (
                image,
                [
                    ", ".join(names[report.predictions[i]]) or "none",
                    f"truly {', '.join(names[report.labels[i]]) or 'none'}",
                    name_of(report.files, i),
                ],
            )
            for i, image in list(report.mistakes.items())[:24]
        )

    def _captions(self, names: list[str], label: Any, chances: Any) -> tuple[str, str | None]:
        truth = label > 0.5 if label.ndim else np.arange(len(names)) == label
        answer, right = (
            figures.short(", ".join(np.array(names)[present]) or "none")
            for present in (chances > 0.5, truth)
        )
        return answer, None if np.array_equal(chances > 0.5, truth) else right


TASKS[MultiLabel.name] = MultiLabel()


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
        return statistics.interval(round(self.accuracy * self.examples), self.examples)

    @property
    def macro_f1(self) -> float:
        """The mean F1 of the classes that have images or were predicted."""
        return statistics.mean_of(self.per_class, "f1") or 0.0

    @property
    def auc(self) -> float | None:
        """The mean area under the ROC curve, of the classes that some images have and some lack."""
        pairs = zip(self.labels.T.astype(bool), self.probabilities.T, strict=True)
        return statistics.mean_of([{"auc": statistics.area_under_roc(*x)} for x in pairs], "auc")

    @property
    def log_loss(self) -> float:
        """The binary cross-entropy, averaged over images and classes."""
        chances = self.probabilities
        return statistics.surprise(np.where(self.labels, chances, 1 - chances))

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
        """Writes `evaluation.json` and `predictions.csv` into a folder."""
        names = ("accuracy", "mean_average_precision", "examples", "macro_f1", "auc", "log_loss")
        rows = with_images(_answers(self), self.files)
        write_report(self, (*names, "accuracy_interval", "per_class"), output, {}, rows)


def _answers(report: MultiLabelReport) -> Iterator[dict[str, Any]]:
    names = np.array(report.class_names)
    for index, (truth, chances) in enumerate(zip(report.labels, report.probabilities, strict=True)):
        said = chances > 0.5
        yield {
            "label": "|".join(names[truth.astype(bool)]),
            "prediction": "|".join(names[said]),
            "probability": "|".join(f"{chance:.6f}" for chance in chances[said]),
        } | chance_cells(report.class_names, report.probabilities, index)


def _average_precision(truth: np.ndarray, chances: np.ndarray) -> float:
    """The mean precision at each positive's own score. Ties count together, in any order."""
    everything, positives = np.sort(-chances), np.sort(-chances[truth])
    hits, predicted = (np.searchsorted(x, positives, "right") for x in (positives, everything))
    return float(np.mean(hits / predicted))
