"""A dense, anchor-free detector on the encoder's patches."""

from typing import Any, ClassVar

import keras
import numpy as np

from keras_vit import plotting
from keras_vit.config import ModelConfig, feature_stride, output_names, warn
from keras_vit.data import Dataset, Split, as_box_rows, tiles
from keras_vit.layers import BoxHead
from keras_vit.optimization import BoxLoss, losses
from keras_vit.optimization import metrics as logit_metrics
from keras_vit.plotting import Figure
from keras_vit.tasks.base import Batches, Objectives, Task, check_dense, split_behind
from keras_vit.tasks.detection.decoding import THRESHOLD, decode
from keras_vit.tasks.detection.report import DetectionReport


class Detection(Task):
    """Labels are `(images, boxes, 5)`, and outputs `(images, rows, columns, 4 + classes)`.

    Both begin with a box's corners, as fractions of the image's sides. Then a label has its class,
    and each cell of the outputs a sigmoid's logit for each class.
    """

    name = "detection"
    is_dense = True
    method = "detect"
    output_name = "boxes"
    other_outputs = 4
    class_weight_advice = (
        "Keras's `class_weight` reads one label for each image, and an image has many boxes."
    )
    recipe_defaults: ClassVar = {
        "finetune": {"epochs": 6, "batch_size": 4, "head_rate": 5.0},
        "linear_probe": {"epochs": 15, "batch_size": 4, "learning_rate": 3e-3, "warmup": 0.1},
    }
    unused_fields = ("balance_classes", "label_smoothing")
    headlines: ClassVar = {"map": "mAP50-95", "map50": "mAP50"}
    monitors: ClassVar = {"map": 1, "map50": 1}

    def head(self, config: ModelConfig, dtype: Any) -> list[keras.Layer]:
        if not config.num_classes:
            raise ValueError("Detection needs `class_names`, or `num_classes` of 1 or more.")
        check_dense(config, "Detection")
        stride, prefix = feature_stride(config), getattr(config, "num_prefix_tokens", 0)
        return [BoxHead(config.num_classes, stride, prefix, name="head", dtype="float32")]

    def adapt(self, model: keras.Model, x: Any, y: Any = None) -> Any:
        """Records the scale that the model last learned from, at which `detect` cuts tiles."""
        if (split := split_behind(x)) is not None and (usual := split.targets.usual_size()):
            head, tile = model.get_layer("head"), tiles.tile_size(split, model.config)
            head.source_size.assign(np.array(tile or usual, "float32"))
            head.uses_tiles.assign(float(tile is not None))
        return x

    def objectives(self, model: keras.Model, given: Objectives) -> Objectives:
        metrics = keras.tree.flatten([given.metrics or [], given.weighted_metrics or []])
        loss = losses.only(given.loss)
        if any(isinstance(x, str) or logit_metrics.is_of_classes(x) for x in metrics):
            raise ValueError(
                "Keras's metrics cannot read boxes. Leave them out, and get the mAP from "
                "`keras_vit.evaluation.evaluate(model, split)`."
            )
        if isinstance(loss, str) or type(loss).__module__.startswith("keras."):
            raise ValueError("Keras's losses cannot match boxes to cells. Leave `loss` out.")
        return given._replace(loss=loss or BoxLoss())

    def report(
        self, config: ModelConfig, split: Split, batches: Batches, activation: str | None
    ) -> DetectionReport:
        """The outputs are the model's, or else boxes that have been decoded."""
        fits = len(split.class_names) == config.num_classes
        names = split.class_names if fits and not config.class_names else output_names(config)
        examples = (
            (image, truth, decode(predicted) if predicted.ndim == 3 else predicted)
            for images, labels, outputs in batches
            for image, truth, predicted in zip(images, as_box_rows(labels), outputs, strict=True)
        )
        return DetectionReport.of(names, examples, split.paths)

    def plot(self, config: ModelConfig, batches: Batches) -> Figure:
        shown = [example for batch in batches for example in zip(*batch, strict=True)]
        figure, axes = plotting.image_panels([image for image, _, _ in shown], 2, side=4.6)
        for ax, (image, truth, predicted) in zip(axes, shown, strict=True):
            plotting.show(ax, image)
            plotting.draw_boxes(ax, truth[truth[:, 4] >= 0], colour_of_all="white")
            confident = predicted[predicted[:, 5] >= THRESHOLD]
            plotting.draw_boxes(ax, confident, output_names(config), has_scores=True)
        figure.suptitle("The predictions in colour, and the labels in white", fontsize=10)
        return figure

    def warn_if_near_chance(
        self, dataset: Dataset, metrics: dict[str, Any], history: dict[str, Any]
    ) -> None:
        if (map50 := metrics.get("test_map50", metrics.get("validation_map50", 1))) < 0.1:
            warn(
                f"The run ends at an mAP50 of {map50:.3f}. Look at predictions.png, to see that "
                "the white boxes lie on their objects. If they do, try more epochs in a new folder."
            )
