"""Classification: each image has one of the classes."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np

from keras_vit import plotting
from keras_vit.config import TASKS, ModelConfig, warn
from keras_vit.data import Classes, Dataset, Split, class_labels, is_multi_hot
from keras_vit.html import Document
from keras_vit.inference import MOST_VIEWS, gives_probabilities, probabilities
from keras_vit.models import PredictionMethods, guards
from keras_vit.optimization import Unweighted, losses
from keras_vit.optimization import metrics as logit_metrics
from keras_vit.plotting import Figure
from keras_vit.tasks.base import Outputs, Task
from keras_vit.tasks.classification import report as classification_report
from keras_vit.tasks.classification.report import Report
from keras_vit.tasks.report_files import title_of
from keras_vit.tasks.report_metrics import WorstImages

KEPT_MISTAKES = 48


class Classification(Task):
    """Labels are class indices or one-hot rows, and the outputs are a softmax's logits."""

    name = "classification"
    judges_each_class = False
    measures: Mapping[str, int] = {
        **dict.fromkeys(("accuracy", "balanced_accuracy", "macro_f1", "auc"), 1),
        **dict.fromkeys(("log_loss", "calibration_error"), -1),
    }

    # The labels

    def settings_for(self, dataset: Dataset) -> dict[str, Any]:
        dataset.targets.check_task(self.name)
        if len(dataset.class_names) < 2:
            raise ValueError(
                f"{dataset.name} has {'one class' if dataset.class_names else 'no labels'}, and a "
                "classifier needs two classes or more: put each class's images in a folder of its "
                'name. Unlabelled images train with a `teacher`, or with the recipe "mae" or '
                '"pretrain_masked".'
            )
        return super().settings_for(dataset)

    def adopt(self, config: ModelConfig, dataset: Dataset) -> ModelConfig:
        settings = self.settings_for(dataset)
        if not config.class_names and config.num_classes != dataset.num_classes:
            raise ValueError(
                f"The model's head has {config.num_classes} classes, but {dataset.name} has "
                f"{dataset.num_classes}. Build it with `class_names=dataset.class_names`."
            )
        assert isinstance(dataset.targets, Classes)
        dataset.targets.head_indices(config)
        names = config.class_names or settings["class_names"]
        return config.replace(task=self.name, class_names=names)

    # The head, and training

    def activation(self, config: ModelConfig) -> str:
        return "sigmoid" if self.judges_each_class or config.num_classes == 1 else "softmax"

    def most_views(self, config: ModelConfig) -> int:
        return MOST_VIEWS

    def objectives(self, config: ModelConfig, loss: Any, metrics: Any, weighted: Any) -> tuple:
        if not config.num_classes:
            return loss, metrics, weighted
        loss = losses.for_logits(loss, config.num_classes, self.judges_each_class)
        if metrics is None and weighted is None and losses.activation_of(loss):
            weighted = ["accuracy"]
        head = (config.num_classes, self.judges_each_class)
        return (
            loss,
            logit_metrics.for_logits(metrics, *head),
            logit_metrics.for_logits(weighted, *head),
        )

    def run_objectives(self, config: ModelConfig, recipe: Any, split: Split) -> dict[str, Any]:
        by_output = None
        if recipe.balance_classes:
            assert isinstance(split.targets, Classes)
            outputs, by_label = split.targets.head_indices(config), split.class_weights()
            by_output = {int(c if outputs is None else outputs[c]): w for c, w in by_label.items()}
        right = logit_metrics.accuracy(config.num_classes, self.judges_each_class)
        return {"loss": recipe.make_loss(by_output), "weighted_metrics": [Unweighted(right)]}

    # The results

    def check_measurable(self, model: keras.Model, config: ModelConfig, split: Split) -> None:
        split.targets.check_task(self.name)
        if isinstance(model, PredictionMethods):
            guards.check_head(model)
        elif not config.num_classes:
            raise ValueError(f"A classifier returns (batch, classes), not {model.output_shape}.")
        split.targets.encoder(config)
        classes = max(config.num_classes, 2)
        if not config.class_names and len(split.class_names) not in (0, classes):
            raise ValueError(
                f"The model has {classes} unnamed classes and the data has "
                f"{len(split.class_names)}, so they cannot be matched. Pass the model's "
                "`class_names=`."
            )
        class_labels.check_numbered_order(split.class_names, config)

    def report(self, model: keras.Model, config: ModelConfig, split: Split, found: Outputs) -> Any:
        classes, parts, mistakes = max(config.num_classes, 2), [], WorstImages(KEPT_MISTAKES)
        for images, labels, scores in found:
            labels, probs = _as_indices(labels, classes), self._probabilities(model, config, scores)
            if scores.shape[-1] == 1:
                scores = probs = np.concatenate([1 - probs, probs], axis=-1)
            top, confidence = np.argsort(-scores, kind="stable")[:, :5].copy(), probs.max(axis=1)
            # Float32 would round the surest answers of two classes into ties.
            parts.append((labels, top, confidence, probs.astype("f8" if classes < 100 else "f4")))
            mistakes.add(images, confidence, where=top[:, 0] != labels)

        names = config.class_names if config.num_classes > 1 else None
        labels, top, confidence, probs = map(np.concatenate, zip(*parts, strict=True))
        return Report(
            self.output_names(names or split.class_names, classes),
            labels,
            top,
            confidence,
            mistakes.by_index(),
            split.paths,
            probs,
        )

    def _probabilities(
        self, model: keras.Model, config: ModelConfig, scores: np.ndarray
    ) -> np.ndarray:
        """Returns probabilities, whether or not the model has already squashed its logits."""
        if gives_probabilities(model):
            return scores
        return probabilities(
            scores, "sigmoid" if scores.shape[-1] == 1 else self.activation(config)
        )

    def summary(self, report: Any, images: str) -> tuple[dict[str, Any], str]:
        low, high = report.accuracy_interval
        lines = [
            f"Accuracy: {report.accuracy:.4f} on {images}",
            f"Its 95% interval: {low:.4f} to {high:.4f}",
        ]
        if len(report.class_names) > 5:
            lines.append(f"Top-5 accuracy: {report.top5_accuracy:.4f}")
        found = {name: getattr(report, name) for name in self.measures}
        lines += [
            f"{title_of(k)}: {v:.4f}" for k, v in found.items() if k != "accuracy" and v is not None
        ]
        return found | {"examples": report.examples, "accuracy_interval": [low, high]}, "\n".join(
            lines
        )

    def answers(self, report: Any) -> Iterator[dict[str, Any]]:
        return classification_report.answers(report)

    def describe(self, report: Any, page: Document) -> None:
        classification_report.describe(report, page)

    def picture(self, config: ModelConfig, found: Outputs) -> Figure:
        """Draws each image under the model's answer, and a wrong answer in red."""
        images, labels, logits = map(np.concatenate, zip(*found, strict=True))
        names = [plotting.short(name) for name in config.class_names or ()]
        figure, axes = plotting.panels(len(images), 6, 1.8, 2.4)
        rows = zip(images, labels, probabilities(logits, self.activation(config)), strict=True)
        for ax, (image, label, probs) in zip(axes, rows, strict=True):
            answer, correction = self._captions(names, label, probs)
            if correction is None:
                plotting.show(ax, image, answer, fontsize=9)
            else:
                title = f"{answer}\ntruly {correction}"
                plotting.show(ax, image, title, fontsize=9, color="firebrick")
        return figure

    def _captions(self, names: list[str], label: Any, probs: Any) -> tuple[str, str | None]:
        """Returns the model's answer and, if that is wrong, the right one."""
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
                f"giving the commonest answer scores {chance:.3f}. In a new folder, try the recipe "
                '"linear_probe". If that learns, fine-tune with more epochs, or with a tenth of '
                f"the `learning_rate` of {metrics['learning_rate']:g}. If it does not, check that "
                "the labels belong to their images and that the pixels run from 0 to 255."
            )


TASKS[Classification.name] = Classification()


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
