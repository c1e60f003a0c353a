"""What a model's last dense layer reads of each image of a split, with the image's label."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_vit.backend import replicas, tf
from keras_vit.data import Split, prepare
from keras_vit.inference import outputs_for_batches
from keras_vit.layers import TargetScale
from keras_vit.models import ImageModel, embedding_cache, head_of, measuring, without_head
from keras_vit.training.callbacks import Logs
from keras_vit.training.linear_head import Examples, Head

_CHUNK = 1024


def cached(model: ImageModel, split: Split, verbose: bool) -> Examples:
    """As `computed`, but files go through the cache that `audit` and `search` use."""
    reads_pooled_features = head_of(model)[0].name == "head"
    if not (split.paths and reads_pooled_features) or replicas.is_spread(model):
        return computed(model, split, verbose)
    split.for_model(model.config)  # It refuses pixels that the model would misread.
    labels = split.targets.encoder(model.config)(tf.constant(split.labels)).numpy()
    features, faults = embedding_cache.embed(model, list(split.paths), verbose)
    if faults:  # The pipeline's own error has the run go on without those files.
        return computed(model, split, verbose)
    return _examples(model, features, labels, split.weights)


def computed(model: ImageModel, split: Split, verbose: bool = False) -> Examples:
    """Runs the encoder over a split. Numbers are standardised, as the dense layer learns them."""
    batches, weights = prepare(split, model), []

    def unweighted() -> Iterator[tuple[Any, Any]]:
        for images, labels, *batch_weights in batches:
            weights.extend(batch_weights)
            yield images, labels

    has_weights = len(batches.element_spec) == 3
    outputs = outputs_for_batches(
        without_head(model), unweighted() if has_weights else batches, verbose
    )
    labels, features = map(np.concatenate, zip(*[batch[1:] for batch in outputs], strict=True))
    return _examples(model, features, labels, np.concatenate(weights) if weights else None)


def logs_of(model: ImageModel, head: Head, examples: Examples) -> Logs:
    """Returns what the compiled model's `evaluate` would with this head, without its encoder."""
    mean, std = _target_scale(model)
    chunks = (examples.at(slice(i, i + _CHUNK)) for i in range(0, len(examples.labels), _CHUNK))
    batches = ((x.features, x.labels * std + mean, head(x.features) * std + mean) for x in chunks)
    logs: Logs = {}
    for _ in measuring(model, batches, logs):
        pass
    return logs


def _examples(model: ImageModel, features: np.ndarray, labels: Any, weights: Any) -> Examples:
    if isinstance(model.layers[-1], TargetScale):
        mean, std = _target_scale(model)
        labels = (labels - mean) / std
    weights = np.ones(len(labels)) if weights is None else weights
    return Examples(features, labels, weights.astype("float32"))


def _target_scale(model: ImageModel) -> tuple[Any, Any]:
    """Returns the mean and the deviation that turn the dense layer's outputs into the model's."""
    if isinstance(last := model.layers[-1], TargetScale):
        return replicas.to_host(last.mean), replicas.to_host(last.std)
    return 0, 1
