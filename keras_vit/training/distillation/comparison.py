"""Sets a student beside its teacher: accuracy, agreement, size and speed."""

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

_MOST_IMAGES = 2000  # A teacher is slow, and these give an accuracy to within two points.


def compare(student: ImageModel, targets: TeacherLogits, dataset: Dataset) -> dict[str, Any]:
    """Returns the figures for `metrics.json`. Those of answers need held-out images."""
    found: dict[str, Any] = {}
    if (split := dataset.test or dataset.validation) is not None:
        found = _of_answers(student, targets, split.subset(even_spread(len(split), _MOST_IMAGES)))
    for role, model in (("teacher", targets.teacher.model), ("student", student)):
        found[f"{role}_weights"] = _weights(model)
        speed = images_per_second(model, BATCH * replicas.count(), repeats=3)
        found[f"{role}_images_per_second"] = round(speed, 1)
    return found


def _of_answers(student: ImageModel, targets: TeacherLogits, split: Split) -> dict[str, Any]:
    has_labels, config = targets.options.procedure.task is not None, student.config
    size, shown = BATCH * replicas.count(), split if has_labels else split.without_labels()
    batches = outputs_for_batches(
        student, pipeline.batches(shown, config, size, Augmenter([])), False
    )
    labels, own = map(np.concatenate, zip(*(batch[1:] for batch in batches), strict=True))
    teacher_outputs = targets.of_whole_images(split, "held-out")

    def decided(scores: np.ndarray, threshold: float = 0) -> np.ndarray:
        """Returns a row for each image: its one class, or a yes or a no for each."""
        if scores.ndim == 1:
            return scores[:, None]
        picks_one = task_of(config).activation(config) == "softmax"
        return scores.argmax(axis=1, keepdims=True) if picks_one else scores > threshold

    def share_alike(first: np.ndarray, second: np.ndarray) -> float:
        return float((first == second).all(axis=1).mean())

    found = {
        "compared_on": len(split),
        "agreement": share_alike(decided(own), decided(teacher_outputs)),
    }
    for role, logits in (("teacher", teacher_outputs), ("student", own)) if has_labels else ():
        found[f"{role}_accuracy"] = share_alike(decided(logits), decided(labels, 0.5))
    return found


def _weights(model: Any) -> int | None:
    """An export does not say."""
    if isinstance(model, Ensemble):
        return sum(_weights(member) or 0 for member in model.models) or None
    return model.count_params() if isinstance(model, keras.Model) else None


def table(metrics: dict[str, Any]) -> tuple[list[str], list[list[Any]]]:
    """Returns the header and the rows that show those figures."""
    rows = [
        [title, *(metrics[f"{role}_{name}"] for role in ("teacher", "student"))]
        for name, title in (("accuracy", "Accuracy"), ("weights", "Weights"))
        if f"student_{name}" in metrics
    ]
    speeds = [metrics[f"{role}_images_per_second"] for role in ("teacher", "student")]
    rows.append(["Images a second", *(round(x) if x >= 10 else str(x) for x in speeds)])
    return ["", "teacher", "student"], rows


def sentence(metrics: dict[str, Any]) -> str:
    """Words what the table does not show."""
    ratio = metrics["student_images_per_second"] / max(metrics["teacher_images_per_second"], 0.1)
    text = f"The student runs {ratio:.1f} times as fast as the teacher."
    if "agreement" in metrics:
        text += (
            f" They were compared on {metrics['compared_on']:,} images, and give the "
            f"same answer for {metrics['agreement']:.1%}."
        )
    return text
