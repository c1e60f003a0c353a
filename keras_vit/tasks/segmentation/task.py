"""Semantic segmentation: each pixel has one of the classes, or none."""

import collections
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_vit.backend import Tensor, untuned
from keras_vit.config import (
    POSITIONS,
    TASKS,
    ModelConfig,
    ViTConfig,
    as_table,
    check_unmerged,
    output_names,
    resnet_of,
    warn,
)
from keras_vit.data import Dataset, Masks, Split, mask_values
from keras_vit.html import Document
from keras_vit.images import IGNORED, as_array
from keras_vit.inference import Segmenter
from keras_vit.layers import MaskHead
from keras_vit.models import PredictionMethods, guards, source_size
from keras_vit.optimization import MaskLoss, MeanOverlap, PixelAccuracy, Unweighted, segmentation
from keras_vit.plotting import Figure
from keras_vit.tasks.base import ModelOutputs, Outputs, Task
from keras_vit.tasks.segmentation import report as segmentation_report
from keras_vit.tasks.segmentation.report import ConfusionCounter, SegmentationReport, side_by_side

_MOST_ELONGATED = 2  # Of the model's size, where the data decides it.
_FINE_TUNING: dict[str, Any] = {"batch_size": 4}
_FROZEN = {"epochs": 8, "batch_size": 4, "learning_rate": 3e-3, "warmup": 0.1}


class Segmentation(Task):
    """Labels are `(images, height, width)` class indices, and outputs add an axis of logits."""

    name = "segmentation"
    has_masks = True
    method = "segment"
    usual_outputs = 0
    headlines = (("mean_iou", "mean IoU"), ("pixel_accuracy", "pixel accuracy"))
    measures: Mapping[str, int] = {"mean_iou": 1, "pixel_accuracy": 1}

    # The labels

    def settings_for(self, dataset: Dataset) -> dict[str, Any]:
        dataset.targets.check_task(self.name)
        return super().settings_for(dataset)

    def size_for(self, config: ModelConfig, dataset: Dataset) -> tuple[int, int]:
        """The preset's size on the shorter side, and the images' own shape."""
        assert dataset.train is not None
        step = 32
        if isinstance(config, ViTConfig):
            step = _stride(config)
            if POSITIONS[config.positions].why_one_size:
                return config.image_size
        others = [_masks(dataset.validation)] if dataset.validation else []  # So that folds agree.
        usual = np.array(_masks(dataset.train).survey(*others).size)
        shape = np.minimum(usual / usual.min(), _MOST_ELONGATED)
        height, width = np.maximum(np.round(shape * min(config.image_size) / step), 1) * step
        return int(height), int(width)

    def adopt(self, config: ModelConfig, dataset: Dataset) -> ModelConfig:
        dataset.targets.check_task(config.task)
        dataset.targets.encoder(config)
        fits = len(dataset.class_names) == config.num_classes
        return config.replace(
            class_names=config.class_names or (dataset.class_names if fits else None)
        )

    def adapt(self, model: keras.Model, split: Split) -> None:
        """Tiles are cut at the scale that the model last learned from."""
        if split.task == self.name:
            size = np.array(_masks(split).survey().size, "float32")
            model.get_layer("head").source_size.assign(size)

    def begin_fit(self, model: keras.Model, x: Any, y: Any) -> Any:
        if hasattr(x, "prepared_from"):
            self.adapt(model, x.prepared_from)
        return x

    def check_class_weights(self) -> None:
        raise ValueError(
            "Keras's `class_weight` reads one label for each image. The default loss already "
            "favours small classes, and a run's `balance_classes=True` does so further."
        )

    # The head, and training

    def check_config(self, config: ModelConfig) -> None:
        if not 2 <= config.num_classes <= IGNORED:
            raise ValueError(
                f"Segmentation needs `class_names` or `num_classes`, for 2 to {IGNORED} classes. "
                "The background counts as one."
            )
        if config.crop_fraction is not None:
            raise ValueError("A mask covers the whole image, so `crop_fraction` must be `None`.")
        if isinstance(config, ViTConfig):
            check_unmerged(config, "Segmentation")

    def head(self, config: ModelConfig, dtype: Any) -> list[keras.Layer]:
        prefix = getattr(config, "num_prefix_tokens", 0)
        return [MaskHead(config.num_classes, _stride(config), prefix, name="head", dtype="float32")]

    def head_inputs(self, pixels: Tensor, maps: Sequence[Tensor], grid: Any) -> dict[str, Any]:
        """It reads the end of each quarter of the blocks. The early ones know the edges."""
        quarters = sorted({math.ceil(len(maps) * quarter / 4) - 1 for quarter in (1, 2, 3, 4)})
        return {"pixels": pixels, "maps": [maps[index] for index in quarters], "grid": grid}

    def activation(self, config: ModelConfig) -> str:
        return "softmax"

    def most_views(self, config: ModelConfig) -> int:
        return 2

    def objectives(self, config: ModelConfig, loss: Any, metrics: Any, weighted: Any) -> tuple:
        if metrics is None and weighted is None:
            weighted = _metrics(config)
        measured = (segmentation.for_logits(x, config.num_classes) for x in (metrics, weighted))
        return segmentation.loss_for_logits(loss), *measured

    def recipe_defaults(self, name: str, dataset: Dataset) -> dict[str, Any]:
        if name == "linear_probe":
            return _FROZEN
        return _FINE_TUNING if name.startswith("finetune") else {}

    def run_objectives(self, config: ModelConfig, recipe: Any, split: Split) -> dict[str, Any]:
        weights = _balancing(split, config) if recipe.balance_classes else ()
        return {
            "loss": MaskLoss(recipe.label_smoothing, weights),
            "weighted_metrics": list(map(Unweighted, _metrics(config))),
        }

    # The results

    def check_measurable(self, model: keras.Model, config: ModelConfig, split: Split) -> None:
        if hasattr(model, "config"):
            split.targets.check_task(config.task)
            guards.check_head(model)
        elif len(model.output_shape) != 4 or model.output_shape[-1] < 2:
            raise ValueError(
                "A model of masks returns (batch, height, width, classes), with two classes or "
                f"more, and not {model.output_shape}."
            )

    def report(self, model: keras.Model, config: ModelConfig, split: Split, found: Outputs) -> Any:
        """Compares what `segment` returns with each mask at its own size, if that can be had."""
        size = source_size(model) if isinstance(model, PredictionMethods) else None
        if size is None:
            config = config.replace(task=self.name, num_classes=model.output_shape[-1])
        fits = len(split.class_names) == config.num_classes
        names = config.class_names or (split.class_names if fits else None)
        tally = ConfusionCounter(self.output_names(names, config.num_classes))
        if len(split):  # Otherwise the data came in batches.
            run = found.run if isinstance(found, ModelOutputs) else model
            segmenter = Segmenter(
                run, config, size or config.image_size, 4, None if size else False
            )
            for image, truth, predicted in _at_own_size(segmenter, split, config):
                tally.add(image, truth, predicted)
        else:
            for images, masks, logits in found:
                truths = mask_values.as_indices(masks, config.num_classes, logits.shape[1:3])
                for image, truth, predicted in zip(
                    images, truths, logits.argmax(axis=-1), strict=True
                ):
                    tally.add(image, truth, predicted)
        return tally.report(split.paths)

    def summary(self, report: SegmentationReport, images: str) -> tuple[dict[str, Any], str]:
        rows = [
            (row["name"], f"{row['pixels']:,}", row["iou"] is not None and f"{row['iou']:.4f}")
            for row in report.per_class
        ]
        text = (
            f"Mean IoU: {report.mean_iou:.4f} on {images}\n"
            f"Pixel accuracy: {report.pixel_accuracy:.4f}\n"
        ) + as_table(("class", "pixels", "IoU"), rows)
        main = ("mean_iou", "pixel_accuracy", "examples", "per_class")
        return {name: getattr(report, name) for name in main}, text

    def answers(self, report: SegmentationReport) -> Iterator[dict[str, Any]]:
        return segmentation_report.answers(report)

    def describe(self, report: SegmentationReport, page: Document) -> None:
        segmentation_report.describe(report, page)

    def picture(self, config: ModelConfig, found: Outputs) -> Figure:
        shown = [
            (image, truth, predicted, "true")
            for images, masks, logits in found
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


TASKS[Segmentation.name] = Segmentation()


def _masks(split: Split) -> Masks:
    assert isinstance(split.targets, Masks)
    return split.targets


def _metrics(config: ModelConfig) -> list[keras.Metric]:
    return [MeanOverlap(config.num_classes), PixelAccuracy(config.num_classes)]


def _stride(config: Any) -> int:
    """Returns the pixels from one feature to the next in the maps that the head reads."""
    if isinstance(config, ViTConfig):
        return round(config.image_size[0] / config.grid[0])
    return resnet_of(config).stride


def _balancing(split: Split, config: ModelConfig) -> list[float]:
    """Weighs a class by the root of its rarity. In full, specks would outweigh everything."""
    table, counts = _masks(split).table(config), np.zeros(IGNORED + 1)
    for value, count in _masks(split).survey().pixels.items():
        counts[table[value]] += count
    counts = counts[: config.num_classes]
    return np.sqrt(counts.max() / np.where(counts > 0, counts, counts.max())).tolist()


def _at_own_size(segmenter: Segmenter, split: Any, config: ModelConfig) -> Iterator[tuple]:
    """Yields each image at the model's size, with its true mask and the model's at their own."""
    read, truths = split.targets.encoder(config), collections.deque[np.ndarray]()

    def images() -> Iterator[np.ndarray]:
        examples = untuned(split.for_model(config).examples().prefetch(2))
        for example in examples.as_numpy_iterator():
            truths.append(as_array(read(example["label"][None]))[0])
            yield example["image"]

    for image, predicted in segmenter.each(images()):
        yield image, truths.popleft(), predicted
