"""Prediction on a user's images: the methods that a model, an export and an ensemble share."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_vit.backend import replicas
from keras_vit.config import ModelConfig, checks
from keras_vit.data import image_sources, with_range_of
from keras_vit.images import boxes, resize
from keras_vit.inference import (
    Detector,
    Segmenter,
    outputs_for_images,
    outputs_for_pixels,
    top_k_classes,
    whole_images,
    with_progress,
    with_views,
)
from keras_vit.models import anomaly_statistics, guards
from keras_vit.tasks import FALSE_ALARMS, THRESHOLD, anomaly_map, image_scores, threshold_of


class PredictionMethods:
    """For anything that has a `config`, and is a Keras model or a function of a batch."""

    config: ModelConfig

    @property
    def class_names(self) -> list[str] | None:
        """The name of each output, if the model has them."""
        return None if self.config.class_names is None else list(self.config.class_names)

    @property
    def image_size(self) -> tuple[int, int]:
        """The height and width that images are resized to."""
        return self.config.image_size

    @property
    def num_classes(self) -> int:
        """The outputs of the head, or 0 without one."""
        return self.config.num_classes

    def classify(
        self, images: Any, top_k: int = 5, batch_size: int = 16, *, views: int = 1
    ) -> list[list[tuple[str, float]]]:
        """Returns a list for each image of its likeliest `(name, probability)` pairs.

        Args:
            images: A path, a Pillow image or an array of pixels from 0 to 255; a list, a
                generator or a 4-D batch of them; a split; or a folder, whose images are taken at
                any depth, sorted by their paths. Each is resized as the checkpoint expects.
            top_k: Pairs for each image. Classes without names are named by their index.
            batch_size: Images computed at once.
            views: The probabilities are the mean over this many views, up to 12: the image, its
                mirror, and then crops of its centre and its corners, each with its mirror.

        Example:
            >>> model.classify("cat.jpg", top_k=1)  # doctest: +SKIP
            [[('Egyptian cat', 0.94)]]
        """
        checks.integer("top_k", top_k)
        guards.check_head(self, "classify")
        run = with_views(self, self.config, views, batch_size, alone=True)
        batches = outputs_of(run, self.config, images, batch_size)
        return [top_k_classes(row, self.config, top_k) for rows in batches for row in rows]

    def estimate(self, images: Any, batch_size: int = 16) -> np.ndarray:
        """Returns a regression model's `(images, targets)`, in the units of its labels.

        Args:
            images: As for `classify`.
            batch_size: Images computed at once.

        Example:
            >>> model.estimate(["a.jpg", "b.jpg"])  # doctest: +SKIP
            array([[34.2], [61.8]], dtype=float32)
        """
        guards.check_head(self, "estimate")
        batches = list(outputs_of(self, self.config, images, batch_size))
        return np.concatenate(batches or [np.empty((0, self.num_classes), "float32")])

    def segment(
        self,
        images: Any,
        batch_size: int = 4,
        *,
        tiles: bool | None = None,
        views: int = 1,
        probabilities: bool = False,
    ) -> list[np.ndarray]:
        """Returns each image's mask: `(height, width)` class indices, at the image's own size.

        Args:
            images: As for `classify`.
            batch_size: Images or tiles computed at once.
            tiles: With `True`, an image is cut into overlapping tiles of the size of the training
                images, as suits a wider view at the same scale, such as a whole aerial scene.
                With `False` it is shrunk, as suits the same view in more pixels. By default an
                image that is much larger gets the mean of the two.
            views: With 2, the predictions for the image and for its mirror are averaged.
            probabilities: With `True`, each result is `(height, width, classes)` in float32.

        Example:
            >>> model.segment("street.jpg")[0].shape  # doctest: +SKIP
            (720, 960)
            >>> model.segment("street.jpg", probabilities=True)[0].shape  # doctest: +SKIP
            (720, 960, 11)
        """
        guards.check_head(self, "segment")
        run = with_views(self, self.config, views, batch_size, alone=True)
        segmenter = Segmenter(run, self.config, source_size(self), batch_size, tiles, probabilities)
        config = with_range_of(images, self.config)
        pixels = whole_images(with_progress(image_sources(images)), config)
        return [mask for _, mask in segmenter.each(pixels)]

    def detect(
        self,
        images: Any,
        threshold: float = THRESHOLD,
        batch_size: int = 4,
        *,
        tiles: bool | None = None,
    ) -> list[dict[str, np.ndarray]]:
        """Returns each image's "boxes", "labels" and "scores", best first.

        A box is x1, y1, x2 and y2 in that image's own pixels, and a label is an index into
        `class_names`.

        Args:
            images: As for `classify`.
            threshold: The least score, from 0 to 1.
            batch_size: Images or tiles computed at once.
            tiles: Whether an image that is larger than those that the model learned from is also
                searched in overlapping tiles of their size. By default it is if the model learned
                from tiles.

        Example:
            >>> model.detect("street.jpg")[0]["boxes"].round()  # doctest: +SKIP
            array([[412., 208., 655., 391.]], dtype=float32)
        """
        checks.number("threshold", threshold, 0, 1)
        guards.check_head(self, "detect")
        pixels = whole_images(
            with_progress(image_sources(images)), with_range_of(images, self.config)
        )
        results = []
        for _, size, found in detector_of(self, batch_size, tiles).each(pixels):
            found = found[found[:, 5] >= threshold]
            results.append(
                {
                    "boxes": (found[:, :4] * boxes.scale_of(size)).astype("float32"),
                    "labels": found[:, 4].astype("int64"),
                    "scores": found[:, 5].astype("float32"),
                }
            )
        return results

    def anomaly_score(self, images: Any, batch_size: int = 8) -> np.ndarray:
        """Returns `(images,)`: how unlike the training images each is. Higher is stranger.

        It is for a model of anomalies, and for any classifier that a run has trained.

        Args:
            images: As for `classify`.
            batch_size: Images computed at once.

        Example:
            >>> model.anomaly_score("part.jpg") > model.anomaly_threshold()  # doctest: +SKIP
            array([ True])
        """
        if self.config.task != "anomaly":
            statistics = anomaly_statistics.required(self)
            return statistics.scores(self.embed(images, batch_size))  # type: ignore[attr-defined]
        guards.check_head(self)
        batches = map(image_scores, outputs_of(self, self.config, images, batch_size))
        return np.concatenate([np.empty(0, "float32"), *batches])

    def anomaly_map(self, images: Any, batch_size: int = 8) -> list[np.ndarray]:
        """Returns each image's `(height, width)` scores at its own size, for a model of anomalies.

        Args:
            images: As for `classify`.
            batch_size: Images computed at once.

        Example:
            >>> model.anomaly_map("part.jpg")[0].shape  # doctest: +SKIP
            (480, 640)
        """
        guards.check_head(self, "anomaly_map")
        config, sizes = with_range_of(images, self.config), []

        def resized() -> Iterator[np.ndarray]:
            for pixels in whole_images(with_progress(image_sources(images)), config):
                sizes.append(pixels.shape)
                yield resize(pixels, config)

        distances = list(outputs_for_pixels(self, resized(), batch_size))
        return list(map(anomaly_map, distances, sizes))

    def anomaly_threshold(self, false_alarms: float = FALSE_ALARMS) -> float:
        """Returns the `anomaly_score` that this share of held-out normal images exceeds.

        Example:
            >>> model.anomaly_threshold(false_alarms=0.01)  # doctest: +SKIP
            0.214
        """
        if not checks.rate("false_alarms", false_alarms):
            raise ValueError("`false_alarms` must be above 0, since no threshold promises none.")
        scores = anomaly_statistics.required(self).normal_scores
        if len(scores) < 2:
            raise ValueError("A threshold needs held-out images. Train with a validation split.")
        return threshold_of(scores, false_alarms)


def outputs_of(run: Any, config: ModelConfig, images: Any, batch_size: int) -> Iterator[np.ndarray]:
    """Yields the outputs for each batch of whatever `classify` takes."""
    config = with_range_of(images, config)
    return outputs_for_images(run, config, with_progress(image_sources(images)), batch_size)


def source_size(model: Any) -> tuple[int, int]:
    """Returns the usual size of the images, or of the tiles, that a dense head was trained on."""
    if not isinstance(model, keras.Model):
        return model.source_size
    height, width = replicas.to_host(model.get_layer("head").source_size).astype(int).tolist()
    return (height, width) if height else model.image_size


def uses_tiles(model: Any) -> bool:
    """Whether a detector was trained on tiles."""
    if not isinstance(model, keras.Model):
        return model.uses_tiles
    return bool(replicas.to_host(model.get_layer("head").uses_tiles))


def detector_of(model: Any, batch_size: int, tiles: bool | None = None) -> Detector:
    """Returns what runs a model as `detect` does."""
    is_tiled = uses_tiles(model) if tiles is None else checks.flag("tiles", tiles)
    return Detector(model, model.config, batch_size, source_size(model) if is_tiled else None)
