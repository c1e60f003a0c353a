"""The model that a student learns from: opening it, and computing its logits."""

import math
import os
import time
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from scipy import special

from keras_vit.backend import Placement
from keras_vit.checkpoints import WITH_TEXT
from keras_vit.config import ModelConfig, config_of, some
from keras_vit.data import class_labels
from keras_vit.inference import forward, gives_probabilities
from keras_vit.models import ImageModel, PredictionMethods, guards, zero_shot
from keras_vit.training.build import open_model

_SIGNATURE_CLASSES = 32  # The most classes whose outputs go into a signature.


class Teacher:
    """Any classifier, as a function from images to logits for the student's classes.

    It runs outside the training step, so it is no part of the student's graph or saved file.
    """

    def __init__(self, source: Any, class_names: Sequence[str], multi_label: bool) -> None:
        """A SigLIP or a CLIP without a head classifies by the data's `class_names`."""
        self.model = source
        if isinstance(source, str | os.PathLike):
            self.model = open_model(source)
            is_headless = not self.model.config.num_classes
            if is_headless and self.model.config.family in WITH_TEXT and len(class_names) > 1:
                self.model = zero_shot(source, class_names, multi_label=multi_label)
        elif not isinstance(source, keras.Model | PredictionMethods):
            raise TypeError(f"`teacher` must be a model, or the name of one. Received {source!r}.")
        self.config = config_of(self.model)
        if not self.config.is_classifier:
            raise ValueError(
                f'A teacher must classify, and this one\'s task is "{self.config.task}".'
            )
        if not self.config.num_classes:
            raise ValueError(
                "The teacher has no head, so it has no predictions to teach. Fine-tune it first, "
                "or give a SigLIP or a CLIP its classes: `keras_vit.zero_shot(preset, "
                "class_names)`, or --classes."
            )
        guards.check_trained(self.model)
        guards.check_takes_pixels(self.model)
        self._columns: np.ndarray | None = None
        self._student = ModelConfig()
        self._signature: list[float] = []

    def match_student(self, student: ImageModel) -> None:
        """Checks the student, and maps the teacher's outputs to its classes by their names."""
        if student is self.model:
            raise ValueError("A model cannot teach itself. Pass `teacher=model.reconfigure()`.")
        if not student.config.is_classifier:
            raise ValueError(
                f'A student must classify, and this one\'s task is "{student.config.task}".'
            )
        is_ours = isinstance(self.model, PredictionMethods)  # Other models declare no task.
        if student.config.multi_label and is_ours and not self.config.multi_label:
            raise ValueError(
                "The student gives an image several labels, but the teacher picks one class. Use "
                "a teacher with `multi_label=True`."
            )
        self._columns, self._student = _columns(self.config, student.config), student.config

    def move(self, placement: Placement) -> None:
        """Takes on the run's devices and its precision. A user's own model stays as it is."""
        is_quantized = any("int" in weight.dtype for weight in getattr(self.model, "weights", ()))
        if isinstance(self.model, ImageModel) and not is_quantized:
            self.model = placement.place(self.model)

    def __call__(self, images: np.ndarray, batch_size: int) -> np.ndarray:
        """Returns the logits of a batch at the teacher's own size."""
        logits = forward(self.model, images.astype("float32"), batch_size)
        is_single = logits.shape[-1] == 1
        if gives_probabilities(self.model):
            probs = np.clip(logits.astype("float64"), 1e-12, 1 - 1e-12)
            is_sigmoid = is_single or self._student.multi_label
            logits = special.logit(probs) if is_sigmoid else np.log(probs)
        if is_single and self._student.num_classes == 2:  # One output decides between two classes.
            logits = np.hstack([np.zeros_like(logits), logits])
        if self._columns is not None:
            logits = logits[:, self._columns]
        return logits.astype("float32")

    def compute_signature(self, stored: Any) -> list[float]:
        """Returns a few outputs for fixed images, which identify a teacher of any kind.

        Another machine rounds differently, so a `stored` signature that is close is kept.
        """
        step = math.ceil(self.config.num_classes / _SIGNATURE_CLASSES)
        outputs = forward(self.model, _synthetic_images(self.config, 3), 3)[:, ::step].ravel()
        is_same = np.shape(stored) == outputs.shape and np.allclose(
            outputs, stored, rtol=0, atol=0.02 * np.ptp(outputs)
        )
        self._signature = stored if is_same else outputs.tolist()
        return self._signature

    @property
    def float_range(self) -> tuple[float, float] | None:
        """The pixel range of float images: the teacher's own, or else the student's."""
        return self.config.float_range or self._student.float_range

    @property
    def identity(self) -> Any:
        """All that its logits depend on beside the images, as JSON values for a cache key."""
        own, student = self.config, self._student
        classes = (own.class_names, own.num_classes, student.class_names, student.num_classes)
        return self._signature, *classes, student.multi_label


def _columns(teacher: ModelConfig, student: ModelConfig) -> np.ndarray | None:
    """Returns the teacher's output for each of the student's, or `None` if they are in order."""
    names = list(student.class_names or ())
    if teacher.num_classes == 1 and student.num_classes == 2 and not teacher.multi_label:
        return _columns_of_one_output(teacher.class_names, names)
    try:
        columns = class_labels.outputs_by_name(names, teacher) if teacher.class_names else None
    except ValueError:
        unknown = [name for name in names if name not in (teacher.class_names or ())]
        raise ValueError(
            f"The student is to learn classes that the teacher does not know: {some(unknown)}. "
            f"The teacher's are {some(list(teacher.class_names or ()))}. To learn those from "
            "images without labels, pass their folder as the data."
        ) from None
    if columns is None and teacher.num_classes != student.num_classes:
        raise ValueError(
            f"The teacher has {teacher.num_classes} outputs and the student has "
            f"{student.num_classes}. To match them, both need `class_names`."
        )
    if not teacher.class_names and all(map(str.isdecimal, names)) and names != sorted(names):
        raise ValueError(
            f"The teacher's classes have no names, and {some(names)} have two usual orders. If it "
            "learned them in the order of text, with 10 before 2, build the student with "
            "`class_names=sorted(dataset.class_names)`. If it learned them by value, pad the "
            "data's names with zeros, as in 02 and 10."
        )
    return columns


def _columns_of_one_output(own: Sequence[str] | None, names: list[str]) -> np.ndarray | None:
    """A single logit is for the class that it is named after, or else for the second."""
    if not own or not names or own[0] == names[1]:
        return None
    if own[0] != names[0]:
        raise ValueError(
            f"The teacher's one output is for {own[0]!r}, which is neither of {some(names)}. Name "
            "it after its class, with `reconfigure(rename_classes=...)`."
        )
    return np.array([1, 0])


def _synthetic_images(config: ModelConfig, count: int) -> np.ndarray:
    """Returns the same blotchy pictures each time, and each with a colour of its own."""
    random = np.random.RandomState(0)
    colours = random.uniform(0, 128, (count, 1, 1, config.channels))
    blotches = random.uniform(0, 127, (count, 8, 8, config.channels)) + colours
    rows, columns = (np.arange(side) * 8 // side for side in config.image_size)
    return blotches[:, rows][:, :, columns].astype("float32")


def images_per_second(model: Any, batch_size: int, repeats: int) -> float:
    """Returns the best of a few timings of a model alone, after one call to warm it up."""
    images = _synthetic_images(config_of(model), batch_size)
    seconds = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        forward(model, images, batch_size)
        seconds.append(time.perf_counter() - start)
    return batch_size / min(seconds[1:])
