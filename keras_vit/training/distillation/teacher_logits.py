"""A teacher's logits for a run's images. They are slow to compute, so they are cached on disk."""

import dataclasses
import functools
import hashlib
import json
import math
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

STORED_LOGITS = Limit(
    "KERAS_VIT_MAX_TEACHER_TARGETS", 2**28, "targets, which are images times classes"
)
PART = "targets"  # The cache's name in the run's hidden folder.
BATCH = 32  # For each device.


@dataclasses.dataclass(frozen=True)
class TeacherLogits:
    """Gets logits from a teacher, or from where an interrupted run left them."""

    teacher: Teacher
    folder: RunFolder
    options: Options

    def for_split(self, split: Split, name: str) -> np.ndarray:
        """Returns a row for each image, which the teacher resizes in its own way."""
        view = self.view(self.teacher.config)
        size = BATCH * replicas.count()
        batches = pipeline.batches(split.without_labels(), view, size, Augmenter([]))
        return self._cached_logits(batches, size, (len(split), split.content_digest()), name)

    def for_batches(self, batches: TFDataset, size: int, key: Any, name: str) -> np.ndarray:
        """Returns `(batches, images, classes)` for this host's shard of each batch.

        `key` must change with anything that changes those batches.
        """
        index, hosts = replicas.hosts()
        shard_size = size // replicas.share()[1]
        rows = self._cached_logits(batches, shard_size * hosts, (key, hosts), name, is_sharded=True)
        return rows.reshape(len(batches), hosts, shard_size, -1)[:, index]

    def view(self, framing: ModelConfig) -> ModelConfig:
        """Returns the teacher's input settings, with the crop of `framing`."""
        teacher = self.teacher.config
        return ModelConfig(
            image_size=teacher.image_size,
            channels=teacher.channels,
            interpolation=teacher.interpolation,
            crop_fraction=framing.crop_fraction,
            stretch_before_crop=framing.stretch_before_crop,
            pixel_range=teacher.pixel_range,
            float_range=self.teacher.float_range,
            num_classes=0,
        )

    def _cached_logits(
        self, batches: TFDataset, size: int, key: Any, name: str, is_sharded: bool = False
    ) -> np.ndarray:
        """Computes or resumes the logits. Each `name` has one file, which a new `key` replaces."""
        file = f"{outputs.OWN}/{PART}/{name}.npz"
        total = len(batches)
        key = hashlib.sha256(json.dumps([key, size, self.teacher.identity]).encode()).hexdigest()
        parts = []
        if self.folder.has(file):
            with np.load(self.folder.file(file)) as saved:
                parts = [saved["rows"]] if saved["key"] == key else []
        done = math.ceil(len(parts[0]) / size) if parts else 0
        if done == total:
            return parts[0]

        self.options.say(f"The teacher {'goes on with' if done else 'labels'} the {name} images.")
        bar = keras.utils.Progbar(total, verbose=int(self.options.verbose == 1))
        saved_at = time.monotonic()
        for count, (images, *_) in enumerate(batches.skip(done).as_numpy_iterator(), done + 1):
            images = np.concatenate(replicas.gather(images)) if is_sharded else images
            parts.append(self.teacher(images, size))
            bar.update(count)
            is_due = time.monotonic() - saved_at >= 60 * self.options.checkpoint_minutes
            if replicas.gather(np.int32(is_due)).any() or count == total:
                parts = [np.concatenate(parts)]
                self.folder.write(file, functools.partial(np.savez, rows=parts[0], key=key))
                saved_at = time.monotonic()
        return parts[0]
