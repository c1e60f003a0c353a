"""Distillation (arXiv 2106.05237): a run whose targets are a teacher's predictions."""

import time

import numpy as np

from keras_vit.backend import TFDataset, graph_function, replicas, tf
from keras_vit.config import duration
from keras_vit.data import Split, pipeline
from keras_vit.inference import probabilities
from keras_vit.models import ImageModel
from keras_vit.optimization import Accuracy, Divergence, ExactMatch, Unweighted
from keras_vit.tasks import Objectives, task_of
from keras_vit.training.distillation.teacher import images_per_second
from keras_vit.training.distillation.teacher_logits import BATCH, STORED_LOGITS, TeacherLogits
from keras_vit.training.loop import Loop
from keras_vit.training.options import Options
from keras_vit.training.recipe import Recipe, deciding_fields
from keras_vit.training.run_folder import RunFolder

_LONG_SECONDS = 600  # If the teacher will take longer, the run prints an estimate.


class DistillationLoop(Loop):
    """Computes the teacher's logits for an epoch's batches, then trains the student on them.

    The batches depend only on the seed, so both models see the same crops and mixup, each at its
    own image size.
    """

    def __init__(
        self,
        model: ImageModel,
        train: Split,
        validation: Split | None,
        recipe: Recipe,
        folder: RunFolder,
        options: Options,
    ) -> None:
        assert options.distillation is not None and recipe.temperature is not None
        self.targets = TeacherLogits(options.distillation.teacher, folder, options)
        self.activation = task_of(model.config).activation(model.config)
        self.temperature = recipe.temperature
        pool = options.distillation.pool(train)
        super().__init__(model, pool.without_labels(), validation, recipe, folder, options)
        rows = len(pool) if recipe.fixed_targets else self.updates_per_epoch * recipe.batch_size
        STORED_LOGITS.check(rows * model.num_classes, f"An epoch of {rows:,} images")
        self._say_if_long(len(pool))

        self.monitor = recipe.monitor or "loss"  # With few labels it is far steadier than accuracy.
        self.required_metrics = [*list(options.procedure.monitors)[:1], self.monitor]
        start_time = time.monotonic()
        if recipe.fixed_targets:
            self.train = self._with_soft_targets(pool, "training")
        self.progress.seconds = time.monotonic() - start_time

    def _objectives(self) -> Objectives:
        assert self.activation is not None
        agreement = (Accuracy if self.activation == "softmax" else ExactMatch)("agreement")
        loss = Divergence(self.activation, self.temperature)
        return Objectives(loss, weighted_metrics=[Unweighted(agreement)])

    def _validation_batches(self, split: Split) -> TFDataset:
        split = self._with_soft_targets(split, "validation")
        return pipeline.prepare(split, self.training_model, self.device_batch)

    def _with_soft_targets(self, split: Split, name: str) -> Split:
        return split.relabelled(self._soften(self.targets.for_split(split, name)))

    def _soften(self, logits: np.ndarray) -> np.ndarray:
        return probabilities(logits / self.temperature, self.activation).astype("float32")

    def _batches(self) -> TFDataset:
        if self.recipe.fixed_targets:
            return super()._batches()
        steps, epoch = self._steps(), self.progress.epoch
        view = self.targets.view(self.model.config)
        data = (len(self.train), self.train.content_digest())
        key = (deciding_fields(self.recipe), view.to_dict(), data, self.options.seed, epoch)
        teacher_batches = self._augmented_batches(view, range(steps.stop))
        logits = self.targets.for_batches(teacher_batches, self.device_batch, key, "augmented")
        soft_targets = tf.data.Dataset.from_tensor_slices(self._soften(logits[steps.start :]))
        replace_labels = graph_function(lambda batch, targets: (batch[0], targets, *batch[2:]))
        batches = tf.data.Dataset.zip(super()._batches(), soft_targets).map(replace_labels)
        batches.pixels_checked = True
        return batches

    def _say_if_long(self, images: int) -> None:
        teacher, recipe = self.targets.teacher, self.recipe
        count = images if recipe.fixed_targets else self.updates * recipe.batch_size
        if count < 100 * BATCH:  # Timing the teacher would be a large part of the run.
            return
        speed = images_per_second(teacher.model, BATCH * replicas.count(), repeats=1)
        if count / speed < _LONG_SECONDS:
            return
        message = (
            f"The teacher needs about {duration(count / speed)} for its {count:,} predictions."
        )
        if count > images:
            message += (
                ' With the recipe "distill_once" it runs once for each image, in '
                f"{duration(images / speed)}."
            )
        self.options.say(message)


def loop_for(options: Options) -> type[Loop]:
    """Returns the kind of loop that a run needs."""
    return Loop if options.distillation is None else DistillationLoop
