"""Several labels: an image may have any number of the classes."""

from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np

from keras_vit import plotting
from keras_vit.config import TASKS, ModelConfig, as_table
from keras_vit.data import Dataset, Split, class_labels
from keras_vit.html import Document
from keras_vit.tasks.base import Outputs
from keras_vit.tasks.classification.task import KEPT_MISTAKES, Classification
from keras_vit.tasks.multi_label.report import MultiLabelReport, prediction_rows
from keras_vit.tasks.report_files import name_of
from keras_vit.tasks.report_metrics import WorstImages


class MultiLabel(Classification):
    """Labels are rows of zeros and ones, and each output is a sigmoid's logit."""

    name = "multi_label"
    judges_each_class = True
    measures: Mapping[str, int] = {
        **dict.fromkeys(("accuracy", "mean_average_precision", "macro_f1", "auc"), 1),
        "log_loss": -1,
    }

    def check_class_weights(self) -> None:
        raise ValueError(
            "Keras's `class_weight` reads one label for each image. For several, compile with "
            '`loss=keras_vit.training.CrossEntropy("sigmoid", class_weights=...)`.'
        )

    def recipe_changes(self, recipe: Any, dataset: Dataset) -> dict[str, Any]:
        return super().recipe_changes(recipe, dataset) | {"loss": "sigmoid"}

    def report(self, model: keras.Model, config: ModelConfig, split: Split, found: Outputs) -> Any:
        names = self.output_names(config.class_names or split.class_names, config.num_classes)
        truths, probs, mistakes = [], [], WorstImages(KEPT_MISTAKES)
        for images, labels, scores in found:
            if labels.ndim > 1:
                class_labels.check_shares(labels)
            truth = labels[:, None] == np.arange(len(names)) if labels.ndim == 1 else labels > 0.5
            if truth.shape != scores.shape:
                raise ValueError(
                    f"The model has {scores.shape[1]} outputs, but the labels have "
                    f"{truth.shape[1]} columns."
                )
            truths.append(truth)
            probs.append(self._probabilities(model, config, scores))
            furthest = np.abs(probs[-1] - truth).max(axis=1)
            mistakes.add(images, furthest, where=((probs[-1] > 0.5) != truth).any(axis=1))
        found_all = np.concatenate(truths), np.concatenate(probs)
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
        return prediction_rows(report)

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

    def _captions(self, names: list[str], label: Any, probs: Any) -> tuple[str, str | None]:
        truth = label > 0.5 if label.ndim else np.arange(len(names)) == label
        answer, right = (
            plotting.short(", ".join(np.array(names)[present]) or "none")
            for present in (probs > 0.5, truth)
        )
        return answer, None if np.array_equal(probs > 0.5, truth) else right


TASKS[MultiLabel.name] = MultiLabel()
