"""The linear probe: features are computed once, and only the head is trained on them."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_vit.backend import replicas
from keras_vit.data import ImageArray, Split, prepare
from keras_vit.inference import outputs_for_batches
from keras_vit.models import ImageModel, Wrapped, head_of, without_head
from keras_vit.tasks import task_of
from keras_vit.training.callbacks import Progress
from keras_vit.training.loop import Loop
from keras_vit.training.options import Options
from keras_vit.training.recipe import Recipe
from keras_vit.training.run_folder import MODEL, RunFolder


def train(
    model: ImageModel,
    split: Split,
    validation: Split | None,
    recipe: Recipe,
    folder: RunFolder,
    options: Options,
) -> Progress:
    """Trains a head by the recipe, and leaves the model with that head in the folder."""
    if task_of(model.config).is_dense:  # Each patch's features would be too many to keep.
        return _train_with_frozen_encoder(model, split, validation, recipe, folder, options)
    options.say(f"Computing the features of {len(split) + len(validation or ()):,} images.")
    placed = options.placement.place(model)
    parts = [part for part in (split, validation) if part is not None]
    embedded = [_embed(placed, part, options) for part in parts]
    # On standardised features, one learning rate suits every model.
    train_features = embedded[0].features
    mean, std = train_features.mean(axis=0), train_features.std(axis=0) + 1e-6

    # To reuse `Loop`, treat a feature vector as a 1x1 image with a channel for each feature.
    target_type = type(split.targets)
    splits = []
    for features, labels, weights in embedded:
        images = ImageArray(((features - mean) / std)[:, None, None])
        splits.append(Split(images, target_type(labels, model.class_names or []), weights))
    config = model.config
    classes = {name: getattr(config, name) for name in ("num_classes", "class_names", "task")}
    identity = keras.Sequential([keras.Input((1, 1, len(mean))), keras.layers.Identity()])
    inputs: dict[str, Any] = {"image_size": 1, "channels": len(mean), "float_range": (0, 255)}
    head = Wrapped(stem=identity, dtype="float32", **inputs, **classes)
    for layer in head_of(head)[1:]:  # What follows the dense layer, such as the targets' scale.
        layer.set_weights(model.get_layer(layer.name).get_weights())
    float32_options = dataclasses.replace(options, placement=options.placement.in_float32())
    held_out = splits[1] if validation else None
    with folder.part("probe") as inner:
        progress = Loop(head, splits[0], held_out, recipe, inner, float32_options).run()
        saved = inner.file(MODEL)
        with replicas.on_host():
            kernel, bias = ImageModel.from_preset(saved).get_weights()[:2]
            result = model.reconfigure()
    kernel = kernel / std[:, None]  # Fold the standardisation into the head.
    result.get_layer("head").set_weights([kernel, bias - mean @ kernel])
    folder.write(MODEL, result.save)
    folder.discard("probe")
    return progress


def _train_with_frozen_encoder(
    model: ImageModel,
    split: Split,
    validation: Split | None,
    recipe: Recipe,
    folder: RunFolder,
    options: Options,
) -> Progress:
    frozen = model.reconfigure()
    for layer in frozen.layers:
        layer.trainable = layer in head_of(frozen)
    with folder.part("probe") as inner:
        progress = Loop(frozen, split, validation, recipe, inner, options).run()
        saved = inner.file(MODEL)
        with replicas.on_host():
            result = model.reconfigure()
            result.set_weights(ImageModel.from_preset(saved).get_weights())
    folder.write(MODEL, result.save)
    folder.discard("probe")
    return progress


class _Embedded(NamedTuple):
    features: np.ndarray
    labels: np.ndarray  # In the order of the model's outputs.
    weights: np.ndarray | None


def _embed(model: ImageModel, split: Split, options: Options) -> _Embedded:
    batches, weights = prepare(split, model), []

    def unweighted() -> Iterator[tuple[Any, Any]]:
        for images, labels, *batch_weights in batches:
            weights.extend(batch_weights)
            yield images, labels

    has_weights = len(batches.element_spec) == 3
    outputs = outputs_for_batches(
        without_head(model), unweighted() if has_weights else batches, options.verbose == 1
    )
    label_batches, feature_batches = zip(*[batch[1:] for batch in outputs], strict=True)
    labels, features = np.concatenate(label_batches), np.concatenate(feature_batches)
    return _Embedded(features, labels, np.concatenate(weights) if has_weights else None)
