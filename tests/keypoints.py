"""A task that the package has never heard of: a type of targets, a report and a task."""

import dataclasses

import keras
import numpy as np

from keras_vit import data, plotting
from keras_vit.tasks import BaseReport, Objectives, Task
from keras_vit.tasks.report import Table


class Points(data.Numbers):
    """An x and a y, as shares of the image's width and height."""

    task = "keypoints"


@dataclasses.dataclass(repr=False)
class KeypointReport(BaseReport):
    METRICS = ("distance",)

    offsets: np.ndarray
    files: list

    @property
    def examples(self):
        return len(self.offsets)

    @property
    def distance(self):
        return float(np.linalg.norm(self.offsets, axis=1).mean())

    def breakdown(self):
        errors = np.abs(self.offsets).mean(axis=0).tolist()
        return Table(("axis", "error"), list(zip("xy", errors, strict=True)))

    def rows(self):
        return ({"dx": dx, "dy": dy} for dx, dy in self.offsets.tolist())


class Keypoints(Task):
    name = "keypoints"
    monitors = {"distance": -1}  # noqa: RUF012
    headlines = {"distance": "distance"}  # noqa: RUF012

    def head(self, config, dtype):
        inside = keras.layers.Rescaling(1, 0.5, name="from_the_centre", dtype="float32")
        return [*super().head(config, dtype), inside]

    def objectives(self, model, given):
        return Objectives(given.loss or "mse", given.metrics or ["mae"], given.weighted_metrics)

    def report(self, config, split, batches, activation):
        offsets = np.concatenate([outputs - labels for _, labels, outputs in batches])
        return KeypointReport(offsets, split.paths)

    def plot(self, config, batches):
        images, _, points = next(iter(batches))
        figure, [ax] = plotting.panels(1, 1, 2, 2)
        plotting.show(ax, images[0], "")
        ax.plot(*points[0] * len(images[0]), "+")
        return figure
