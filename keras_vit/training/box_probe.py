"""A detector's first model: its head alone is trained, and reuses what the encoder computes."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_vit.backend import replicas, tf
from keras_vit.data import Augmenter, Split, pipeline, tiles
from keras_vit.layers import joined
from keras_vit.models import ImageModel, measure, state_of
from keras_vit.optimization import AdamW, BoxLoss, WarmupDecay
from keras_vit.training.callbacks import Logs
from keras_vit.training.probe import Probe
from keras_vit.training.run_folder import RunFolder

_MOST_VIEWS, _MOST_PASSES = 1000, 12  # Augmented images that are encoded: in all, and of each.
_REPEATS = 4  # Times that the head trains on each of those.
_BYTES = 4e8  # Of the features that are in memory together.
_LEARNING_RATE, _WEIGHT_DECAY = 3e-3, 0.5


class BoxProbe(Probe):
    """As `Probe`, but an optimiser takes the solver's place."""

    def _suits_model(self) -> bool:
        return not self.recipe.linear_probe  # That trains the head on every image, in every epoch.

    def _scale(self) -> float:
        return 1

    def _fit_head(self, train: Split, validation: Split | None, part: RunFolder) -> Logs:
        train, size = tiles.for_training(train, self.model.config), self.recipe.batch_size
        steps = math.ceil(min(_MOST_VIEWS, _MOST_PASSES * len(train)) / size)
        self.options.say(f"Training the head on the features of {steps * size:,} augmented images.")
        keras.utils.set_random_seed(self.options.seed)
        placed = self.options.placement.place(self.model)
        with replicas.on_host():
            first = self.model.reconfigure()
            head = _head_alone(first, steps * _REPEATS)
        bar = keras.utils.Progbar(steps * size, verbose=int(self.options.verbose == 1))
        for *inputs, labels in self._encoded(placed, train, steps):
            with replicas.on_host(), replicas.tracing_quietly():
                losses = head.fit(inputs, labels, size, _REPEATS, verbose=0).history["loss"]
            bar.add(len(labels), [("loss", losses[0])])
        weights = first.get_layer("head").get_weights()
        self._save(weights, part)

        if validation is None:
            return {"loss": losses[0]}
        placed = placed.reconfigure()  # The run's own model waits for the record to be written.
        placed.get_layer("head").set_weights(weights)
        report = measure(placed, placed.config, self._sample(validation), ())
        return {"loss": losses[0]} | {f"val_{x}": getattr(report, x) for x in ("map", "map50")}

    def _encoded(self, model: ImageModel, split: Split, steps: int) -> Iterator[list[np.ndarray]]:
        """Yields as many images as fit, their pooled features, their patches' and their boxes."""
        encoder, size, seed = _encoder(model), self.recipe.batch_size, self.options.seed
        seeds = tf.data.Dataset.from_tensors(tf.constant([seed, 2**31], tf.int64))  # No epoch's.
        # Every host reads all of each batch, and so trains the same head.
        augmenter = Augmenter(self.recipe.augment, seed)
        batches = pipeline.batches(
            split, model.config, size, augmenter, seeds, range(steps), is_divided=False
        )

        def encode(images: np.ndarray, labels: np.ndarray, *_: Any) -> tuple[np.ndarray, ...]:
            features, maps = replicas.forward(encoder, images.astype("float32"), size)
            return images, features, maps.astype("float16"), labels

        encoded = itertools.starmap(encode, batches.as_numpy_iterator())
        for first in encoded:
            more = int(_BYTES / sum(part.nbytes for part in first))
            parts = zip(first, *itertools.islice(encoded, more), strict=True)
            yield list(map(np.concatenate, parts))

    def _errors(self, model: ImageModel, split: Split) -> np.ndarray:
        placed = self.options.placement.place(model)
        report: Any = measure(placed, placed.config, split, ())
        return np.array([own.error() for own in report.matches])


def _encoder(model: ImageModel) -> keras.Model:
    """Returns the model of what its head reads, beside the pixels."""
    inputs, prefix = state_of(model).head_inputs, model.get_layer("head").num_prefix_tokens
    maps = joined(inputs["maps"], getattr(model.config, "grid", None), prefix)
    return keras.Model(model.input, [inputs["features"], maps])


def _head_alone(model: ImageModel, updates: int) -> keras.Model:
    """Returns the compiled head, which takes the images and what `_encoder` makes of them."""
    inputs = [keras.Input(x.shape[1:]) for x in (model.input, *_encoder(model).outputs)]
    images, features, maps = inputs
    pixels = model.get_layer("normalization")(images)
    head = keras.Model(inputs, model.get_layer("head")(features, pixels=pixels, maps=[maps]))
    schedule = WarmupDecay(_LEARNING_RATE, updates, updates // 10, "cosine", 0.0)
    head.compile(AdamW(schedule, weight_decay=_WEIGHT_DECAY, clip_norm=1.0), BoxLoss())
    return head
