"""Learns what is normal: the bank of a model of anomalies, and a classifier's statistics."""

import dataclasses
import time
from collections.abc import Iterator

import keras
import numpy as np

from keras_vit.backend import replicas
from keras_vit.config import headless
from keras_vit.data import Split, holdout, prepare
from keras_vit.inference import outputs_for_batches
from keras_vit.layers import BANK_SIZE
from keras_vit.models import (
    AnomalyStatistics,
    ImageModel,
    anomaly_statistics,
    feature_model,
    head_of,
    outputs_of,
    state_of,
)
from keras_vit.tasks import image_scores
from keras_vit.training import features
from keras_vit.training.callbacks import Progress
from keras_vit.training.options import Options
from keras_vit.training.recipe import Recipe
from keras_vit.training.run_folder import MODEL, RunFolder

_BATCH = 8
_MOST_SCORED = 300  # Normal images whose patches are kept, to be scored against the finished bank.
_MOST_EMBEDDED, _FOR_EACH_CLASS = 2000, 20  # A classifier's images: the larger of the two counts.


class Bank:
    """Keeps those patches that were farthest from all the earlier ones, as a coreset does.

    Each image is compared with the bank once, so the time is linear and the memory is fixed.
    """

    def __init__(self, width: int) -> None:
        self.patches = np.zeros((BANK_SIZE, width), "float32")
        self.novelty = np.full(BANK_SIZE, -1.0)  # An empty row loses to any patch.
        self.units = np.full(BANK_SIZE, -1)

    def add(self, patches: np.ndarray, unit: int) -> None:
        """Considers one image's `(patches, width)`. `unit` is shared by its near-duplicates."""
        to_earlier = np.tril(patches @ patches.T, -1).max(axis=1)
        novelty = 1 - np.maximum((patches @ self.patches.T).max(axis=1), to_earlier)
        best = np.argsort(-novelty, kind="stable")[:BANK_SIZE]
        worst = np.argsort(self.novelty, kind="stable")[: len(best)]
        wins = novelty[best] > self.novelty[worst]
        best, worst = best[wins], worst[wins]
        self.patches[worst] = patches[best]
        self.novelty[worst] = novelty[best]
        self.units[worst] = unit

    def held_out_score(self, patches: np.ndarray, unit: int) -> float | None:
        """Returns an image's score without the patches of its own unit, if there are others."""
        if not (others := ~np.isin(self.units, (-1, unit))).any():
            return None
        distances = np.maximum(1 - (patches @ self.patches.T)[:, others].max(axis=1), 0)
        return image_scores(distances[None])[0]

    def as_kernel(self) -> np.ndarray:
        """Returns `(width, BANK_SIZE)`, with repeats in place of any empty rows."""
        return self.patches[np.resize(np.flatnonzero(self.units >= 0), BANK_SIZE)].T


def fit_bank(model: ImageModel, split: Split, folder: RunFolder, options: Options) -> Progress:
    """Fills a model's bank from normal images, and saves that as the run's model."""
    if split.labels is not None and split.labels.any():
        raise ValueError("A model of anomalies learns from normal images, and these have others.")
    started, units = time.monotonic(), holdout.units_of(split)
    units = np.arange(len(split)) if units is None else units
    order = np.random.RandomState(options.seed).permutation(len(split))
    bank, kept = Bank(model.get_layer("head").kernel.shape[0]), list[tuple[np.ndarray, int]]()
    for patches, unit in zip(_patches(model, split.at(order), options), units[order], strict=True):
        bank.add(patches, unit)
        if len(kept) < _MOST_SCORED:
            kept.append((patches.astype("float16"), unit))
    scores = [bank.held_out_score(patches.astype("float32"), unit) for patches, unit in kept]
    if len(held_out := [score for score in scores if score is not None]) < 2:
        raise ValueError(
            "The threshold needs normal images that are neither copies of one nor of one group. "
            "Add photos of other parts."
        )
    with replicas.on_host():
        result = model.reconfigure()
        result.get_layer("head").kernel.assign(bank.as_kernel())
        anomaly_statistics.attach(result, AnomalyStatistics(np.array(held_out, "float32")))
        folder.write(MODEL, result.save)
    seconds = time.monotonic() - started
    return Progress(epoch=1, history=[{"seconds": seconds}], best_epoch=1, seconds=seconds)


def _patches(model: ImageModel, split: Split, options: Options) -> Iterator[np.ndarray]:
    """Yields each image's `(patches, width)`, resized as `anomaly_score` will resize others."""
    placed = options.placement.place(model)
    grid = getattr(placed.config, "grid", None)
    patches = placed.get_layer("head").patches(state_of(placed).head_inputs["maps"], grid)
    for batch in outputs_of(keras.Model(placed.input, patches), placed.config, split, _BATCH):
        yield from batch.reshape(len(batch), -1, batch.shape[-1])


def fit_gaussians(
    model: ImageModel, train: Split, validation: Split | None, recipe: Recipe, options: Options
) -> bool:
    """Gives a trained classifier its statistics, and returns whether it lacked them."""
    is_classifier = options.procedure.task and model.config.is_classifier
    if not is_classifier or len(train) < 2 or anomaly_statistics.of(model):
        return False
    placed = options.placement.place(model)

    def embedded(split: Split) -> tuple[np.ndarray, Split]:
        most = max(_MOST_EMBEDDED, _FOR_EACH_CLASS * model.num_classes)
        if len(split) > most:
            split = split.subset(np.random.RandomState(0).permutation(len(split))[:most])
        if recipe.linear_probe and len(head_of(model)) == 1:  # The probe's pass has kept them.
            return features.cached(placed, split, False).features, split
        size = recipe.batch_size // recipe.accumulation
        batches = prepare(split.without_labels(), headless(placed.config), size)
        outputs = outputs_for_batches(feature_model(placed), batches, options.verbose == 1)
        return np.concatenate([pooled for _, _, pooled in outputs]), split

    pooled, sample = embedded(train)
    labels = sample.targets.strata() if sample.targets.suit_a_classifier else None
    if labels is None or len(np.unique(labels)) == len(labels):  # No class would have a spread.
        labels = np.zeros(len(sample), int)
    statistics = AnomalyStatistics.of_classes(pooled, labels)
    if validation is not None:
        scores = statistics.scores(embedded(validation)[0])
        statistics = dataclasses.replace(statistics, normal_scores=scores)
    anomaly_statistics.attach(model, statistics)
    return True


def save_gaussians(model: ImageModel, folder: RunFolder) -> None:
    """Adds a model's statistics to the folder's copy of it."""
    file = folder.file(MODEL)
    with replicas.on_host():
        saved = ImageModel.from_preset(file)
        anomaly_statistics.attach(saved, anomaly_statistics.of(model))
        folder.write(MODEL, saved.save)
