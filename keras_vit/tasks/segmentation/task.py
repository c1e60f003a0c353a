"""Semantic segmentation: each pixel has one of the classes, or none."""

from typing import Any, ClassVar

import keras
import numpy as np

from keras_vit.config import ModelConfig, feature_stride, output_names, warn
from keras_vit.data import Dataset, Masks, Split, mask_values
from keras_vit.images import IGNORED
from keras_vit.layers import MaskHead
from keras_vit.optimization import MaskLoss, MeanOverlap, PixelAccuracy, Unweighted, segmentation
from keras_vit.plotting import Figure
from keras_vit.tasks.base import Batches, Objectives, Task, check_dense, split_behind
from keras_vit.tasks.segmentation.report import ConfusionCounter, SegmentationReport, side_by_side


class Segmentation(Task):
    """Labels are `(images, height, width)` class indices, and outputs add an axis of logits."""

    name = "segmentation"
    is_dense = True
    method = "segment"
    output_name = "logits"
    max_views = 2
    class_weight_advice = (
        "Keras's `class_weight` reads one label for each image. The default loss already "
        "favours small classes, and a run's `balance_classes=True` does so further."
    )
    recipe_defaults: ClassVar = {
        "finetune": {"batch_size": 4},
        "linear_probe": {"epochs": 8, "batch_size": 4, "learning_rate": 3e-3, "warmup": 0.1},
    }
    headlines: ClassVar = {"mean_iou": "mean IoU", "pixel_accuracy": "pixel accuracy"}
    monitors: ClassVar = {"mean_iou": 1, "pixel_accuracy": 1}

    def head(self, config: ModelConfig, dtype: Any) -> list[keras.Layer]:
        if not 2 <= config.num_classes <= IGNORED:
            raise ValueError(
                f"Segmentation needs `class_names` or `num_classes`, for 2 to {IGNORED} classes. "
                "The background counts as one."
            )
        check_dense(config, "Segmentation")
        stride, prefix = feature_stride(config), getattr(config, "num_prefix_tokens", 0)
        return [MaskHead(config.num_classes, stride, prefix, name="head", dtype="float32")]

    def activation(self, config: ModelConfig) -> str:
        return "softmax"

    def adapt(self, model: keras.Model, x: Any, y: Any = None) -> Any:
        """Tiles are cut at the scale that the model last learned from."""
        if (split := split_behind(x)) is not None and (size := split.targets.usual_size()):
            model.get_layer("head").source_size.assign(np.array(size, "float32"))
        return x

    def objectives(self, model: keras.Model, given: Objectives) -> Objectives:
        metrics, weighted = given.metrics, given.weighted_metrics
        if metrics is None and weighted is None:
            weighted = _metrics(model.config)
        return Objectives(
            segmentation.loss_for_logits(given.loss),
            segmentation.for_logits(metrics, model.config.num_classes),
            segmentation.for_logits(weighted, model.config.num_classes),
        )

    def run_objectives(self, config: ModelConfig, recipe: Any, split: Split) -> Objectives:
        weights = _balancing(split, config) if recipe.balance_classes else ()
        metrics = list(map(Unweighted, _metrics(config)))
        return Objectives(MaskLoss(recipe.label_smoothing, weights), weighted_metrics=metrics)

    def report(
        self, config: ModelConfig, split: Split, batches: Batches, activation: str | None
    ) -> SegmentationReport:
        """The outputs are logits, or else masks that have been decoded at their own size."""
        fits = len(split.class_names) == config.num_classes
        names = split.class_names if fits and not config.class_names else output_names(config)
        counter = ConfusionCounter(names)
        for images, masks, outputs in batches:
            if outputs.ndim == 4:
                masks = mask_values.as_indices(masks, config.num_classes, outputs.shape[1:3])
                outputs = outputs.argmax(axis=-1)
            for image, truth, predicted in zip(images, masks, outputs, strict=True):
                counter.add(image, truth, predicted)
        return counter.report(split.paths)

    def plot(self, config: ModelConfig, batches: Batches) -> Figure:
        shown = [
            (image, truth, predicted, "true")
            for images, masks, logits in batches
            for image, truth, predicted in zip(images, masks, logits.argmax(axis=-1), strict=True)
        ]
        return side_by_side(shown[:: -(-len(shown) // 6)], output_names(config))

    def warn_if_near_chance(
        self, dataset: Dataset, metrics: dict[str, Any], history: dict[str, Any]
    ) -> None:
        accuracy = metrics.get("validation_pixel_accuracy", history["pixel_accuracy"][-1])
        split = dataset.validation or dataset.train
        assert split is not None
        pixels = _masks(split).survey().pixels
        counts = [count for value, count in pixels.items() if value != IGNORED or len(pixels) == 2]
        guessing = max(counts, default=0) / max(sum(counts), 1)
        if guessing < 1 and accuracy < guessing + 0.1 * (1 - guessing):
            warn(
                f"The run ends at a pixel accuracy of {accuracy:.3f}, and always giving the "
                f"commonest class scores {guessing:.3f}. Look at predictions.png, to see that the "
                "masks lie on their images. If they do, try more epochs in a new folder."
            )


def _masks(split: Split) -> Masks:
    assert isinstance(split.targets, Masks)
    return split.targets


def _metrics(config: ModelConfig) -> list[keras.Metric]:
    return [MeanOverlap(config.num_classes), PixelAccuracy(config.num_classes)]


def _balancing(split: Split, config: ModelConfig) -> list[float]:
    """Weighs a class by the root of its rarity. In full, specks would outweigh everything."""
    table, counts = _masks(split).table(config), np.zeros(IGNORED + 1)
    for value, count in _masks(split).survey().pixels.items():
        counts[table[value]] += count
    counts = counts[: config.num_classes]
    return np.sqrt(counts.max() / np.where(counts > 0, counts, counts.max())).tolist()
