"""Classification: each image has one of the classes."""

from collections import Counter
from typing import Any, ClassVar

import keras
import numpy as np

from keras_vit import plotting
from keras_vit.config import ModelConfig, warn
from keras_vit.data import Classes, Dataset, Split, class_labels, is_multi_hot
from keras_vit.optimization import Unweighted, losses, probabilities
from keras_vit.optimization import metrics as logit_metrics
from keras_vit.plotting import Figure
from keras_vit.tasks.base import Batches, Objectives, Task
from keras_vit.tasks.classification.report import Report
from keras_vit.tasks.report import BaseReport, WorstImages

KEPT_MISTAKES = 48


class Classification(Task):
    """Labels are class indices or one-hot rows, and the outputs are a softmax's logits."""

    name = "classification"
    method = "classify"
    output_name = "logits"
    max_views = 12
    headlines: ClassVar = {"accuracy": "accuracy"}
    monitors: ClassVar = {
        **dict.fromkeys(("accuracy", "balanced_accuracy", "macro_f1", "auc"), 1),
        **dict.fromkeys(("log_loss", "calibration_error"), -1),
    }

    def activation(self, config: ModelConfig) -> str:
        return "sigmoid" if config.multi_label or config.num_classes == 1 else "softmax"

    def objectives(self, model: keras.Model, given: Objectives) -> Objectives:
        if not model.config.num_classes:
            return given
        head = (model.config.num_classes, model.config.multi_label)
        loss, weighted = losses.for_logits(given.loss, *head), given.weighted_metrics
        if given.metrics is None and weighted is None and losses.activation_of(loss):
            weighted = ["accuracy"]
        metrics = logit_metrics.for_logits(given.metrics, *head)
        return Objectives(loss, metrics, logit_metrics.for_logits(weighted, *head))

    def run_objectives(self, config: ModelConfig, recipe: Any, split: Split) -> Objectives:
        by_output = None
        if recipe.balance_classes:
            assert isinstance(split.targets, Classes)
            by_output = split.targets.weights_by_output(config)
        right = logit_metrics.accuracy(config.num_classes, config.multi_label)
        return Objectives(recipe.make_loss(by_output), weighted_metrics=[Unweighted(right)])

    def report(
        self, config: ModelConfig, split: Split, batches: Batches, activation: str | None
    ) -> BaseReport:
        classes, parts, mistakes = max(config.num_classes, 2), [], WorstImages(KEPT_MISTAKES)
        for images, labels, scores in batches:
            labels, probs = _as_indices(labels, classes), as_probabilities(scores, activation)
            if scores.shape[-1] == 1:
                scores = probs = np.concatenate([1 - probs, probs], axis=-1)
            top, confidence = np.argsort(-scores, kind="stable")[:, :5].copy(), probs.max(axis=1)
            # Float32 would round the most confident predictions of two classes into ties.
            parts.append((labels, top, confidence, probs.astype("f8" if classes < 100 else "f4")))
            mistakes.add(images, confidence, where=top[:, 0] != labels)

        names = config.class_names if config.num_classes > 1 else None
        labels, top, confidence, probs = map(np.concatenate, zip(*parts, strict=True))
        return Report(
            list(names or split.class_names or map(str, range(classes))),
            labels,
            top,
            confidence,
            mistakes.by_index(),
            split.paths,
            probs,
        )

    def plot(self, config: ModelConfig, batches: Batches) -> Figure:
        """Draws each image under the prediction, and a wrong one in red."""
        images, labels, logits = map(np.concatenate, zip(*batches, strict=True))
        names = [plotting.short(name) for name in config.class_names or ()]
        figure, axes = plotting.panels(len(images), 6, 1.8, 2.4)
        rows = zip(images, labels, probabilities(logits, self.activation(config)), strict=True)
        for ax, (image, label, probs) in zip(axes, rows, strict=True):
            predicted, correction = self._captions(names, label, probs)
            if correction is None:
                plotting.show(ax, image, predicted, fontsize=9)
            else:
                title = f"{predicted}\ntruly {correction}"
                plotting.show(ax, image, title, fontsize=9, color="firebrick")
        return figure

    def _captions(self, names: list[str], label: Any, probs: Any) -> tuple[str, str | None]:
        """Returns the prediction and, if that is wrong, the right one."""
        best, label = probs.argmax(), label.argmax() if label.ndim else label
        return f"{names[best]} {probs[best]:.0%}", None if best == label else names[label]

    def warn_if_near_chance(
        self, dataset: Dataset, metrics: dict[str, Any], history: dict[str, Any]
    ) -> None:
        measured = [
            (metrics.get("test_accuracy"), dataset.test),
            (metrics.get("validation_accuracy"), dataset.validation),
            (history.get("accuracy", [None])[-1], dataset.train),
        ]
        accuracy, split = next((pair for pair in measured if pair[0] is not None), (None, None))
        if accuracy is None or split is None or (keys := split.targets.keys()) is None:
            return
        # With uneven classes, a model may rightly give up accuracy for the rare ones.
        balanced = metrics.get(
            "test_balanced_accuracy", metrics.get("validation_balanced_accuracy")
        )
        counts = Counter(keys)
        if balanced is not None and balanced > 1 / len(counts) + 0.15:
            return
        chance = max(counts.values()) / len(split)
        # The margin is 7.5 points for two classes, 12 for ten and 2 for a thousand.
        if accuracy < chance + min(0.15 * (1 - chance), chance + 0.02):
            warn(
                f"The run ends at an accuracy of {accuracy:.3f}, which is near chance: always "
                f"giving the commonest class scores {chance:.3f}. In a new folder, try the recipe "
                '"linear_probe". If that learns, fine-tune with more epochs, or with a tenth of '
                f"the `learning_rate` of {metrics['learning_rate']:g}. If it does not, check that "
                "the labels belong to their images and that the pixels run from 0 to 255."
            )


def as_probabilities(scores: np.ndarray, activation: str | None) -> np.ndarray:
    """Returns probabilities. Without an `activation`, the model has applied its own."""
    if activation is None:
        return scores
    return probabilities(scores, "sigmoid" if scores.shape[-1] == 1 else activation)


def _as_indices(labels: np.ndarray, classes: int) -> np.ndarray:
    if labels.ndim == 1:
        class_labels.check_range(labels, classes)
        return labels.astype(int)
    if labels.shape[1:] != (classes,):
        raise ValueError(
            f"The labels are one-hot over {labels.shape[-1]} classes, but the model has {classes}."
        )
    class_labels.check_shares(labels)
    if is_multi_hot(labels):
        raise ValueError(class_labels.SEVERAL_LABELS)
    return labels.argmax(axis=1)
