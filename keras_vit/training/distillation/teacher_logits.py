"""A teacher's answers for a run's images. They are kept on disk, since they are slow to get."""

import dataclasses
import functools
import hashlib
import json
import time
from typing import Any

import keras
import numpy as np

from keras_vit import outputs
from keras_vit.backend import TFDataset, replicas
from keras_vit.config import Limit, ModelConfig
from keras_vit.data import Augmenter, Split, pipeline
from keras_vit.training.distillation.teacher import Teacher
from keras_vit.training.options import Options
from keras_vit.training.run_folder import RunFolder

TARGETS = Limit("KERAS_VIT_MAX_TEACHER_TARGETS", 2**28, "targets, which are images times classes")
PART = "targets"  # Of the run's folder.
BATCH = 32  # For each device.


@dataclasses.dataclass(frozen=True)
class TeacherLogits:
    """Gets logits from a teacher, or from where an interrupted run left them."""

    teacher: Teacher
    folder: RunFolder
    options: Options

    def of_whole_images(self, split: Split, what: str) -> np.ndarray:
        """Returns a row for each image, which the teacher resizes in its own way."""
        view, size = self.view(self.teacher.config), BATCH * replicas.count()
        batches = pipeline.batches(split.without_labels(), view, size, Augmenter([]))
        return self._answers(batches, size, (len(split), split.content_digest()), what)

    def of_batches(self, batches: TFDataset, size: int, key: Any, what: str) -> np.ndarray:
        """Returns `(batches, images, classes)` for this host's shares of whole batches.

        `key` must change with anything that changes those batches.
        """
        index, hosts = replicas.hosts()
        share = size // replicas.share()[1]
        rows = self._answers(batches, share * hosts, (key, hosts), what, are_shares=True)
        return rows.reshape(len(batches), hosts, share, -1)[:, index]

    def view(self, framing: ModelConfig) -> ModelConfig:
        """Returns settings that show the teacher as much of an image as these settings show."""
        own = self.teacher.config
        return ModelConfig(
            image_size=own.image_size,
            channels=own.channels,
            interpolation=own.interpolation,
            crop_fraction=framing.crop_fraction,
            stretch_before_crop=framing.stretch_before_crop,
            pixel_range=own.pixel_range,
            float_range=self.teacher.float_range,
            num_classes=0,
        )

    def _answers(
        self, batches: TFDataset, size: int, key: Any, what: str, are_shares: bool = False
    ) -> np.ndarray:
        """Each `what` has one file, which later answers for other batches replace."""
        name, total = f"{outputs.OWN}/{PART}/{what}.npz", len(batches)
        key = hashlib.sha256(json.dumps([key, size, self.teacher.identity]).encode()).hexdigest()
        parts = []
        if self.folder.has(name):
            with np.load(self.folder.file(name)) as saved:
                parts = [saved["rows"]] if saved["key"] == key else []
        done = -(-len(parts[0]) // size) if parts else 0
        if done == total:
            return parts[0]

        self.options.say(
            f"The teacher {'goes on with' if done else 'answers for'} the {what} images."
        )
        bar = keras.utils.Progbar(total, verbose=int(self.options.verbose == 1))
        saved_at = time.monotonic()
        for count, (images, *_) in enumerate(batches.skip(done).as_numpy_iterator(), done + 1):
            images = np.concatenate(replicas.gather(images)) if are_shares else images
            parts.append(self.teacher(images, size))
            bar.update(count)
            is_due = time.monotonic() - saved_at >= 60 * self.options.checkpoint_minutes
            if replicas.gather(np.int32(is_due)).any() or count == total:
                parts = [np.concatenate(parts)]
                self.folder.write(name, functools.partial(np.savez, rows=parts[0], key=key))
                saved_at = time.monotonic()
        return parts[0]
