"""A detector's first model: its head is trained on features that the encoder computes once."""

import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_vit.backend import replicas
from keras_vit.config import feature_stride
from keras_vit.data import Flip, Split, prepare, tiles
from keras_vit.images import boxes
from keras_vit.layers import joined
from keras_vit.models import ImageModel, measure, state_of
from keras_vit.optimization import AdamW, BoxLoss, WarmupDecay
from keras_vit.training.callbacks import Logs
from keras_vit.training.probe import Probe
from keras_vit.training.run_folder import RunFolder

_MOST_BYTES = 1.5e9  # Of the features that are kept. A larger data set gives a sample.
_MOST_UPDATES, _MOST_PASSES = 1000, 20
_LEARNING_RATE, _WEIGHT_DECAY = 3e-3, 0.05

Example = tuple[np.ndarray, ...]  # An image, its pooled features, its patches' and its boxes.


class BoxProbe(Probe):
    """As `Probe`, but an optimiser takes the solver's place."""

    def _suits_model(self) -> bool:
        return not self.recipe.linear_probe  # That trains the head on every image, in every epoch.

    def _scale(self) -> float:
        return 1

    def _fit_head(self, train: Split, validation: Split | None, part: RunFolder) -> Logs:
        placed = self.options.placement.place(self.model)
        examples = self._examples(placed, tiles.for_training(train, self.model.config))
        with replicas.on_host():
            first = self.model.reconfigure()
            loss = self._train(first, examples)
        head = first.get_layer("head").get_weights()
        self._save(head, part)
        placed = (
            placed.reconfigure()
        )  # Until the record is written, the run's model stays as it is.
        placed.get_layer("head").set_weights(head)
        if validation is None:
            return {"loss": loss}
        report = measure(placed, placed.config, self._sample(validation), ())
        return {"loss": loss} | {f"val_{x}": getattr(report, x) for x in ("map", "map50")}

    def _examples(self, model: ImageModel, split: Split) -> list[Example]:
        """Encodes each image and, if the recipe flips and there is room, its mirror."""
        inputs, config = state_of(model).head_inputs, model.config
        maps = joined(
            inputs["maps"], getattr(config, "grid", None), model.layers[-1].num_prefix_tokens
        )
        encoder = keras.Model(model.input, [inputs["features"], keras.ops.cast(maps, "float16")])
        pixels = math.prod(config.image_size)
        image_bytes = pixels * (config.channels + 2 * maps.shape[-1] / feature_stride(config) ** 2)
        room = max(int(min(_MOST_BYTES / image_bytes, _MOST_UPDATES * self.recipe.batch_size)), 1)
        split = split.subset(np.random.RandomState(0).permutation(len(split))[:room])
        may_flip = any(isinstance(x, Flip) and x.horizontal for x in self.recipe.augment)
        self.options.say(f"Training the head on the features of {len(split):,} images.")

        size, examples = self.recipe.batch_size, list[Example]()
        mirrors = room - len(split) if may_flip else 0
        batches = prepare(split, model, size)
        bar = keras.utils.Progbar(len(batches), verbose=int(self.options.verbose == 1))
        for index, (images, labels, *_) in enumerate(batches.as_numpy_iterator()):
            views = [(images, labels)]
            if index * size < mirrors:
                corners = boxes.upright(labels[..., :4].reshape(-1, 4), 2).reshape(
                    len(labels), -1, 4
                )
                views.append((images[:, :, ::-1].copy(), np.dstack([corners, labels[..., 4:]])))
            for shown, targets in views:
                encoded = replicas.forward(encoder, shown.astype("float32"), size)
                examples += zip(shown, *encoded, targets, strict=True)
            bar.add(1)
        return examples

    def _train(self, model: ImageModel, examples: list[Example]) -> float:
        """Trains a model's head, and returns its mean loss."""
        inputs = [keras.Input(x.shape, dtype=x.dtype.name) for x in examples[0][:3]]
        images, features, maps = (keras.ops.cast(x, "float32") for x in inputs)
        pixels = model.get_layer("normalization")(images)
        head = keras.Model(inputs, model.get_layer("head")(features, pixels=pixels, maps=[maps]))
        size = self.recipe.batch_size
        updates = min(_MOST_UPDATES, math.ceil(_MOST_PASSES * len(examples) / size))
        random = np.random.RandomState(self.options.seed)
        passes = math.ceil(updates * size / len(examples))
        order = np.concatenate([random.permutation(len(examples)) for _ in range(passes)])

        def batches() -> Iterator[tuple[Any, ...]]:
            for indices in order[: updates * size].reshape(updates, size):
                *parts, labels = map(np.stack, zip(*(examples[i] for i in indices), strict=True))
                yield tuple(parts), labels

        schedule = WarmupDecay(_LEARNING_RATE, updates, updates // 10, "cosine", 0.0)
        head.compile(AdamW(schedule, weight_decay=_WEIGHT_DECAY, clip_norm=1.0), BoxLoss())
        verbose = int(self.options.verbose == 1)
        history = head.fit(batches(), steps_per_epoch=updates, shuffle=False, verbose=verbose)
        return float(history.history["loss"][-1])

    def _errors(self, model: ImageModel, split: Split) -> np.ndarray:
        placed = self.options.placement.place(model)
        report: Any = measure(placed, placed.config, split, ())
        return np.array([own.error() for own in report.matches])
