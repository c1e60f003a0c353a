"""Compares a student with its teacher: accuracy, agreement, size and speed."""

from typing import Any

import keras
import numpy as np

from keras_vit.backend import replicas
from keras_vit.data import Augmenter, Dataset, Split, even_spread, pipeline
from keras_vit.inference import outputs_for_batches
from keras_vit.models import Ensemble, ImageModel
from keras_vit.tasks import task_of
from keras_vit.training.distillation.teacher import images_per_second
from keras_vit.training.distillation.teacher_logits import BATCH, TeacherLogits

_MAX_IMAGES = 2000  # A teacher is slow, and these give an accuracy to within two points.


def compare(student: ImageModel, targets: TeacherLogits, dataset: Dataset) -> dict[str, Any]:
    """Returns the entries for `metrics.json`. Accuracy and agreement need held-out images."""
    metrics: dict[str, Any] = {}
    split = dataset.test or dataset.validation
    if split is not None:
        subset = split.subset(even_spread(len(split), _MAX_IMAGES))
        metrics = _compare_predictions(student, targets, subset)
    for role, model in (("teacher", targets.teacher.model), ("student", student)):
        metrics[f"{role}_weights"] = _count_parameters(model)
        speed = images_per_second(model, BATCH * replicas.count(), repeats=3)
        metrics[f"{role}_images_per_second"] = round(speed, 1)
    return metrics


def _compare_predictions(
    student: ImageModel, targets: TeacherLogits, split: Split
) -> dict[str, Any]:
    config = student.config
    has_labels = targets.options.procedure.task is not None
    inputs = split if has_labels else split.without_labels()
    batches = pipeline.batches(inputs, config, BATCH * replicas.count(), Augmenter([]))
    outputs = outputs_for_batches(student, batches, verbose=False)
    label_batches, logit_batches = zip(*[batch[1:] for batch in outputs], strict=True)
    labels, student_logits = np.concatenate(label_batches), np.concatenate(logit_batches)
    teacher_logits = targets.for_split(split, "held-out")

    def decisions(scores: np.ndarray, threshold: float = 0) -> np.ndarray:
        """Returns a row for each image: its one class, or a yes or a no for each."""
        if scores.ndim == 1:
            return scores[:, None]
        is_softmax = task_of(config).activation(config) == "softmax"
        return scores.argmax(axis=1, keepdims=True) if is_softmax else scores > threshold

    def match_rate(first: np.ndarray, second: np.ndarray) -> float:
        return float((first == second).all(axis=1).mean())

    metrics = {
        "compared_on": len(split),
        "agreement": match_rate(decisions(student_logits), decisions(teacher_logits)),
    }
    if has_labels:
        for role, logits in (("teacher", teacher_logits), ("student", student_logits)):
            metrics[f"{role}_accuracy"] = match_rate(decisions(logits), decisions(labels, 0.5))
    return metrics


def _count_parameters(model: Any) -> int | None:
    """Returns `None` for an export, which does not record the count."""
    if isinstance(model, Ensemble):
        return sum(_count_parameters(member) or 0 for member in model.models) or None
    return model.count_params() if isinstance(model, keras.Model) else None


def table(metrics: dict[str, Any]) -> tuple[list[str], list[list[Any]]]:
    """Returns the header and the rows that show the metrics of `compare`."""
    rows = [
        [title, *(metrics[f"{role}_{name}"] for role in ("teacher", "student"))]
        for name, title in (("accuracy", "Accuracy"), ("weights", "Weights"))
        if f"student_{name}" in metrics
    ]
    speeds = [metrics[f"{role}_images_per_second"] for role in ("teacher", "student")]
    rows.append(["Images a second", *(round(x) if x >= 10 else str(x) for x in speeds)])
    return ["", "teacher", "student"], rows


def summary(metrics: dict[str, Any]) -> str:
    """Describes the speed-up and the agreement, which the table does not show."""
    ratio = metrics["student_images_per_second"] / max(metrics["teacher_images_per_second"], 0.1)
    text = f"The student runs {ratio:.1f} times as fast as the teacher."
    if "agreement" in metrics:
        text += (
            f" They were compared on {metrics['compared_on']:,} images, and give the "
            f"same prediction for {metrics['agreement']:.1%}."
        )
    return text
