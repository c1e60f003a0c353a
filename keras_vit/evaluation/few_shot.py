"""Few-shot accuracy: ridge regression from frozen features, in closed form."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_vit.config import ModelConfig, checks, config_of, headless
from keras_vit.data import Split, pipeline, with_range_of
from keras_vit.evaluation.untrained import Untrained
from keras_vit.inference import outputs_for_batches
from keras_vit.models import guards, without_head


def few_shot(model: keras.Model, train: Any, test: Any, shots: int = 10, **options: Any) -> float:
    """Returns the accuracy of a linear classifier fitted to a few images of each class.

    It is the mean over the seeds of `few_shot_table`, whose options this takes too.

    Example:
        >>> model = keras.Sequential([keras.Input((28, 28, 1)), keras.layers.Flatten()])
        >>> sample = keras_vit.data.load("sample")
        >>> few_shot(model, sample.train, sample.test, shots=10) > 0.6
        True
    """
    shots = checks.integer("shots", shots)
    return float(few_shot_table(model, train, test, [shots], **options)[shots].mean())


def few_shot_table(
    model: keras.Model,
    train: Any,
    test: Any,
    shots: Sequence[int] = (1, 5, 10, 25),
    *,
    seeds: Sequence[int] = (0, 1, 2),
    l2: float = 1024.0,
    crop_fraction: float | None = None,
    batch_size: int = 32,
    verbose: bool = False,
) -> dict[int, np.ndarray]:
    """Returns each seed's accuracy for each number of shots. No image is embedded twice.

    Args:
        model: A `ViT`, a `BiT` or any Keras image model. Its features are what its last dense
            layer reads, or its outputs if it does not end in one.
        train: The labelled images to draw from: anything that `data.prepare` takes.
        test: The labelled images to measure on.
        shots: Numbers of images for each class.
        seeds: Each draws other images.
        l2: The ridge penalty.
        crop_fraction: A centre crop, as in `ModelConfig`. By default the whole image is used.
        batch_size: Images computed at once.
        verbose: Whether to show progress bars.

    Example:
        >>> model = keras.Sequential([keras.Input((28, 28, 1)), keras.layers.Flatten()])
        >>> sample = keras_vit.data.load("sample")
        >>> few_shot_table(model, sample.train, sample.test, shots=[1, 5])[5].shape
        (3,)
    """
    shots, l2 = checks.integers("shots", shots), checks.positive("l2", l2)
    if not shots or not isinstance(seeds, Sequence) or not seeds:
        raise ValueError(f"`shots` and `seeds` must be lists. Received {shots} and {seeds!r}.")
    guards.check_takes_pixels(model)
    untrained = Untrained(model)
    train, test = pipeline.as_split(train), untrained.split(pipeline.as_split(test))
    untrained.tell()
    labels, test_labels = _labels(train), _labels(test)
    if train.class_names and test.class_names:
        index = {name: label for label, name in enumerate(train.class_names)}
        if train.class_names != test.class_names:
            test_labels = np.array([index.get(name, -1) for name in test.class_names])[test_labels]
    classes, counts = np.unique(labels, return_counts=True)
    if (unknown := ~np.isin(test_labels, classes)).any():
        name = _name(test, _labels(test)[unknown.argmax()])
        raise ValueError(f"The test split has the class {name}, which the training split lacks.")
    if counts.min() < max(shots):
        name = _name(train, classes[counts.argmin()])
        raise ValueError(
            f"{max(shots)} shots need that many training images of each class, but the class "
            f"{name} has {counts.min()}."
        )

    draws = []  # For each seed, (classes, most shots) indices. Fewer shots are their first columns.
    for seed in seeds:
        rng = np.random.RandomState(seed)
        shuffled = [rng.permutation(np.flatnonzero(labels == label)) for label in classes]
        draws.append(np.array([indices[: max(shots)] for indices in shuffled]))
    needed = np.unique(draws)
    config = with_range_of(train, headless(config_of(model))).replace(crop_fraction=crop_fraction)
    splits = (train.subset(needed), test)
    features, test_features = _features(model, config, splits, batch_size, verbose)

    def accuracy(chosen: np.ndarray) -> float:
        targets = np.where(labels[chosen, None] == classes, 1.0, -1.0)
        scores = _ridge(features[np.searchsorted(needed, chosen)], targets, test_features, l2)
        return float(np.mean(classes[scores.argmax(axis=1)] == test_labels))

    return {k: np.array([accuracy(draw[:, :k].ravel()) for draw in draws]) for k in shots}


def _labels(split: Split) -> np.ndarray:
    if not split.targets.suit_a_classifier:
        raise ValueError(
            f"Few-shot evaluation needs classes, and these labels are for {split.task}."
        )
    if split.labels is None:
        raise ValueError("Few-shot evaluation needs labels, and these images have none.")
    if split.multi_label:
        raise ValueError(
            "Few-shot evaluation needs one label for each image, and these have several. Train "
            "the head instead, and measure it with `evaluation.evaluate`."
        )
    return split.labels if split.labels.ndim == 1 else split.labels.argmax(axis=-1)


def _name(split: Split, label: int) -> str:
    return repr(split.class_names[label]) if split.class_names else str(label)


def _features(
    model: keras.Model, config: ModelConfig, splits: Sequence[Split], batch_size: int, verbose: bool
) -> list[np.ndarray]:
    body, features = without_head(model), []
    for split in splits:
        batches = outputs_for_batches(body, pipeline.prepare(split, config, batch_size), verbose)
        # Global average pooling, in case the features are a map.
        pooled = (x.reshape(len(x), -1, x.shape[-1]).mean(axis=1) for *_, x in batches)
        features.append(np.concatenate(list(pooled)))
    return features


def _ridge(train: np.ndarray, targets: np.ndarray, test: np.ndarray, l2: float) -> np.ndarray:
    """Fits ridge regression on standardised features, and returns `(test images, classes)`."""
    from sklearn.linear_model import Ridge

    mean, std = train.mean(axis=0, dtype="float64"), train.std(axis=0, dtype="float64") + 1e-5
    ridge = Ridge(alpha=l2, copy_X=False).fit((train - mean) / std, targets)
    return ridge.predict((test - mean) / std).reshape(len(test), -1)
