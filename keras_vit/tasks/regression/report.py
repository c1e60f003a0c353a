"""The report of a regression model."""

import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from keras_vit import plotting
from keras_vit.html import cell_text
from keras_vit.plotting import Figure
from keras_vit.tasks import metrics
from keras_vit.tasks.report import BaseReport, Gallery, Plot, Row, Section, Table

_MOST_PLOTTED = 12  # Targets.


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class RegressionReport(BaseReport):
    """What `evaluate` found of a regression model. Every error is in the labels' units.

    Attributes:
        class_names: The name of each target.
        labels: `(images, targets)`, the true numbers.
        predictions: The model's, in the same shape.
        worst: The images with the largest errors, by their indices, the worst first.
        files: Each image's file, if the images are files.

    Example:
        >>> report = RegressionReport(["age"], np.array([[20], [40]]), np.array([[25], [35]]))
        >>> report.mae, report.r2, report.per_target[0]["baseline_mae"]
        (5.0, 0.75, 10.0)
    """

    METRICS = ("mae", "rmse", "r2")
    DETAILS = ("mae_interval", "per_target")

    class_names: list[str]
    labels: np.ndarray
    predictions: np.ndarray
    worst: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)
    files: list[str] | None = None

    @property
    def examples(self) -> int:
        """The number of images."""
        return len(self.labels)

    @property
    def per_target(self) -> list[dict[str, Any]]:
        """Each target's `name`, `mae`, `rmse` and `r2`, and those of a baseline.

        The baseline always guesses the mean of these labels, so its R² is 0. Its metrics are
        `baseline_mae`, `baseline_rmse` and `baseline_r2`. Where all labels are equal, R² is `None`.
        """
        rows = []
        for name, truth, predicted in zip(
            self.class_names, self.labels.T, self.predictions.T, strict=True
        ):
            row: dict[str, Any] = {"name": name}
            for start, errors in (("", predicted - truth), ("baseline_", truth.mean() - truth)):
                squared = np.square(errors).mean()
                row[f"{start}mae"] = float(np.abs(errors).mean())
                row[f"{start}rmse"] = float(np.sqrt(squared))
                row[f"{start}r2"] = float(1 - squared / truth.var()) if np.ptp(truth) else None
            rows.append(row)
        return rows

    @property
    def mae(self) -> float:
        """The mean absolute error, averaged over the targets."""
        return float(np.mean([row["mae"] for row in self.per_target]))

    @property
    def mae_interval(self) -> tuple[float, float] | None:
        """The bootstrap's 95% interval around `mae`, or `None` for fewer than ten images."""
        return metrics.bootstrap_interval(np.abs(self.predictions - self.labels).mean(axis=1))

    @property
    def rmse(self) -> float:
        """The root of the mean squared error, averaged over the targets."""
        return float(np.mean([row["rmse"] for row in self.per_target]))

    @property
    def r2(self) -> float | None:
        """The share of the labels' variance that is explained, averaged over the targets."""
        values = [row["r2"] for row in self.per_target if row["r2"] is not None]
        return float(np.mean(values)) if values else None

    def plot_predictions(self) -> Figure:
        """Draws predicted against true, with a panel for each of the first twelve targets."""
        rows = self.per_target[:_MOST_PLOTTED]
        figure, axes = plotting.panels(len(rows), 3, 4.2, 4.2)
        for ax, row, truth, predicted in zip(
            axes, rows, self.labels.T, self.predictions.T, strict=False
        ):
            ends = [min(truth.min(), predicted.min()), max(truth.max(), predicted.max())]
            ax.plot(ends, ends, color="grey", linewidth=1)
            ax.scatter(
                truth, predicted, 12, alpha=np.clip(300 / len(truth), 0.1, 0.7), linewidths=0
            )
            explained = "" if row["r2"] is None else f", R² {row['r2']:.3f}"
            title = f"{plotting.short(row['name'])}: MAE {_number(row['mae'])}{explained}"
            ax.set_title(title, fontsize=10, **plotting.as_text(title))
            ax.set(xlabel="true", ylabel="predicted")
            ax.locator_params(nbins=5)
            ax.grid(alpha=0.3)
        return figure

    def plot_worst(self) -> Figure:
        """Draws the images with the largest errors."""
        if not self.worst:
            raise ValueError("This report has no images.")
        lines = min(len(self.class_names), 3)
        figure, axes = plotting.panels(len(self.worst), 6, 2.0, 2.3 + 0.3 * lines)
        for ax, (index, image) in zip(axes, self.worst.items(), strict=True):
            name = plotting.short(os.path.basename(self.files[index])) if self.files else index
            text = caption(self.class_names, self.labels[index], self.predictions[index])
            plotting.show(ax, image, f"{name}\n{text}", fontsize=8)
        return figure

    def breakdown(self) -> Table:
        keys = ("name", "mae", "baseline_mae", "rmse", "baseline_rmse", "r2")
        header = ("target", "MAE", "MAE of the mean", "RMSE", "RMSE of the mean", "R²")
        return Table(header, [[row[key] for key in keys] for row in self.per_target])

    def highlights(self) -> list[str]:
        baseline = metrics.mean_of(self.per_target, "baseline_mae")
        return [f"Always guessing the mean scores {cell_text(baseline)}"]

    def sections(self) -> Iterator[Section]:
        yield Section("The predictions", [Plot(self.plot_predictions(), "Predicted against true")])
        shown = []
        for i, image in self.worst.items():
            lines = caption(self.class_names, self.labels[i], self.predictions[i], 60).splitlines()
            shown.append((image, [*lines, self._image_name(i)]))
        yield Section("The largest errors", [Gallery(shown)])

    def plot_files(self) -> dict[str, Callable[[], Figure]]:
        worst = {"worst.png": self.plot_worst} if self.worst else {}
        return {"scatter.png": self.plot_predictions, **worst}

    def rows(self) -> Iterator[Row]:
        has_several = len(self.class_names) > 1
        endings = [f"_{name}" if has_several else "" for name in self.class_names]
        for labels, estimates in zip(self.labels, self.predictions, strict=True):
            row = {}
            for ending, label, estimate in zip(endings, labels, estimates, strict=True):
                row[f"label{ending}"] = np.float32(label)
                row[f"prediction{ending}"] = np.float32(estimate)
            yield row


def caption(
    names: Sequence[str], labels: np.ndarray, estimates: np.ndarray, limit: int = 14
) -> str:
    """Words the prediction and the truth, for the first three targets."""
    rows = zip(names[:3], labels, estimates, strict=False)
    return "\n".join(
        f"{plotting.short(name, limit)} {_number(predicted)}\ntruly {_number(truth)}"
        for name, truth, predicted in rows
    )


def _number(value: float) -> str:
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e12 else f"{value:.3g}"
