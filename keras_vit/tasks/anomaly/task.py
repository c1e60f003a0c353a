"""A bank of normal patches, against which any other image's are measured."""

from typing import Any, ClassVar

import keras
import numpy as np

from keras_vit.config import ModelConfig, warn
from keras_vit.data import Anomalies, Dataset, Split
from keras_vit.layers import PatchBank
from keras_vit.tasks.anomaly.report import BINS, AnomalyReport, Shown
from keras_vit.tasks.anomaly.scores import anomaly_map, image_scores
from keras_vit.tasks.base import Batches, Objectives, Task, check_dense

_KEPT = 4  # Images of each sort that a report shows.
_MOST_PIXELS = 2**18  # Of an image that are scored. A larger one is sampled evenly.


class Anomaly(Task):
    """The outputs are `(images, rows, columns, 1)`: each patch's distance from the normal ones."""

    name = "anomaly"
    is_dense = True
    method = "anomaly_map"
    output_name = "distances"
    unused_fields = ("balance_classes", "label_smoothing", "monitor")
    monitors: ClassVar = {}
    headlines: ClassVar = {
        "auroc": "AUROC",
        "pixel_auroc": "pixel AUROC",
        "false_alarm_rate": "false alarm rate",
    }

    def head(self, config: ModelConfig, dtype: Any) -> list[keras.Layer]:
        if config.num_classes != 1:
            raise ValueError("A model of anomalies has no classes. Leave `class_names` out.")
        check_dense(config, "An anomaly map")
        prefix = getattr(config, "num_prefix_tokens", 0)
        return [PatchBank(prefix, name="head", dtype="float32")]

    def objectives(self, model: keras.Model, given: Objectives) -> Objectives:
        return given

    def report(
        self, config: ModelConfig, split: Split, batches: Batches, activation: str | None
    ) -> AnomalyReport:
        """The report still lacks the model's threshold."""
        labels, scores, counts = list[int](), list[float](), np.zeros((2, BINS), "int64")
        shown: dict[int, Shown] = {}
        examples = (example for batch in batches for example in zip(*batch, strict=True))
        for index, (image, label, distances) in enumerate(examples):
            labels.append(int(label))
            scores.append(image_scores(distances[None])[0])
            mask = None
            if isinstance(split.targets, Anomalies) and split.paths:
                mask = split.targets.mask(index, split.paths[index])
            if mask is not None or not label:
                counts += _pixel_counts(distances, image.shape[:2], mask)
            step = 1 if mask is None else -(-max(mask.shape) // 512)
            shown[index] = (image.copy(), distances, None if mask is None else mask[::step, ::step])
            ranked = sorted(shown, key=lambda other: -scores[other])
            normal, defective = ([x for x in ranked if (labels[x] > 0) == y] for y in (False, True))
            kept = [*defective[:_KEPT], *defective[-_KEPT:], *normal[:_KEPT]]
            shown = {other: shown[other] for other in kept}
        names = split.class_names or ["normal", "anomalous"]
        results = (np.array(labels), np.array(scores), np.inf, counts, shown)
        return AnomalyReport(names, *results, split.paths)

    def warn_if_near_chance(
        self, dataset: Dataset, metrics: dict[str, Any], history: dict[str, Any]
    ) -> None:
        if (auroc := metrics.get("test_auroc", 1)) < 0.6:
            warn(
                f"The AUROC is {auroc:.3f}, and guessing scores 0.5. Look at the heat maps in "
                "report.html. If the defects are tiny, try a larger `image_size` in a new folder."
            )


def _pixel_counts(distances: np.ndarray, size: tuple[int, ...], mask: np.ndarray | None) -> Any:
    if mask is None:
        mask = np.zeros(size, bool)
    step = int(np.ceil(np.sqrt(mask.size / _MOST_PIXELS)))
    mask = mask[step // 2 :: step, step // 2 :: step]
    bins = np.minimum(anomaly_map(distances, mask.shape) * (BINS / 2), BINS - 1).astype(int)
    return step**2 * np.bincount((bins + BINS * mask).ravel(), minlength=2 * BINS).reshape(2, -1)
