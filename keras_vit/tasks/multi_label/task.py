"""Multi-label classification: an image may have any number of the classes."""

from typing import Any, ClassVar

import numpy as np

from keras_vit import plotting
from keras_vit.config import ModelConfig, output_names
from keras_vit.data import Split, class_labels
from keras_vit.tasks.base import Batches
from keras_vit.tasks.classification.task import KEPT_MISTAKES, Classification, as_probabilities
from keras_vit.tasks.multi_label.report import MultiLabelReport
from keras_vit.tasks.report import WorstImages


class MultiLabel(Classification):
    """Labels are rows of zeros and ones, and each output is a sigmoid's logit."""

    name = "multi_label"
    class_weight_advice = (
        "Keras's `class_weight` reads one label for each image. For several, compile with "
        '`loss=keras_vit.training.CrossEntropy("sigmoid", class_weights=...)`.'
    )
    recipe_overrides: ClassVar = {"loss": "sigmoid"}
    monitors: ClassVar = {
        **dict.fromkeys(("accuracy", "mean_average_precision", "macro_f1", "auc"), 1),
        "log_loss": -1,
    }

    def report(
        self, config: ModelConfig, split: Split, batches: Batches, activation: str | None
    ) -> MultiLabelReport:
        names = config.class_names or split.class_names or output_names(config)
        truths, probs, mistakes = [], [], WorstImages(KEPT_MISTAKES)
        for images, labels, scores in batches:
            if labels.ndim > 1:
                class_labels.check_shares(labels)
            truth = labels[:, None] == np.arange(len(names)) if labels.ndim == 1 else labels > 0.5
            if truth.shape != scores.shape:
                raise ValueError(
                    f"The model has {scores.shape[1]} outputs, but the labels have "
                    f"{truth.shape[1]} columns."
                )
            truths.append(truth)
            probs.append(as_probabilities(scores, activation))
            furthest = np.abs(probs[-1] - truth).max(axis=1)
            mistakes.add(images, furthest, where=((probs[-1] > 0.5) != truth).any(axis=1))
        labels, probabilities = np.concatenate(truths), np.concatenate(probs)
        return MultiLabelReport(
            list(names), labels, probabilities, mistakes.by_index(), split.paths
        )

    def _captions(self, names: list[str], label: Any, probs: Any) -> tuple[str, str | None]:
        truth = label > 0.5 if label.ndim else np.arange(len(names)) == label
        predicted, true = (
            plotting.short(", ".join(np.array(names)[present]) or "none")
            for present in (probs > 0.5, truth)
        )
        return predicted, None if np.array_equal(probs > 0.5, truth) else true
