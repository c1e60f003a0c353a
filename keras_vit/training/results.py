"""What a finished run leaves in its folder: its metrics and its pictures."""

from typing import Any

import numpy as np

from keras_vit import plotting
from keras_vit.config import headless
from keras_vit.data import Boxes, Dataset, Split, even_spread, prepare
from keras_vit.html import as_png
from keras_vit.inference import outputs_for_batches
from keras_vit.models import ImageModel, at_own_size, measure, measuring
from keras_vit.plotting import Figure
from keras_vit.tasks import BaseReport, Batches, task_of
from keras_vit.training import report_page, summary
from keras_vit.training.calibration import Calibration
from keras_vit.training.callbacks import Logs, Progress, restores_best_weights
from keras_vit.training.distillation import comparison
from keras_vit.training.distillation.teacher_logits import TeacherLogits
from keras_vit.training.options import Options
from keras_vit.training.procedures.supervised import NormalPatches
from keras_vit.training.recipe import Recipe
from keras_vit.training.run_folder import CURVES, HISTORY, METRICS, PAGE, PREDICTIONS, RunFolder

_BOOKKEEPING = ("learning_rate", "image_size", "seconds", "updates")


def write_results(
    folder: RunFolder,
    model: ImageModel,
    dataset: Dataset,
    recipe: Recipe,
    progress: Progress,
    calibration: Calibration | None,
    options: Options,
) -> None:
    """Measures the model on each held-out split, and marks the run as complete."""
    metrics = {
        "epochs": progress.epoch,
        "best_epoch": progress.best_epoch,
        "epoch_chosen_by": _epoch_chosen_by(dataset, recipe, progress, options),
        "temperature": calibration and calibration.temperature,
        "learning_rate": recipe.learning_rate,
        "seconds": round(progress.seconds, 1),
        **_validation_scores(progress.probe, "probe_validation_"),
        **_validation_scores(progress.kept, "validation_"),
    }
    reports: dict[str, BaseReport] = {}
    held_out = {name: split for name, split in dataset.splits.items() if name != "train"}
    split = dataset.test or dataset.validation
    model = options.placement.place(model)
    model.compile()  # This also frees the run's optimiser, twice the model's memory.
    if options.procedure.task:
        for name, images in held_out.items():
            reports[name], values = _measure(model, images, recipe, options)
            if calibration and name == "validation":
                values |= {key: x for key, x in calibration.metrics.items() if key in values}
            if options.distillation:  # A student's loss is against its teacher, not the labels.
                values.pop("loss", None)
            metrics |= {f"{name}_{key}": value for key, value in values.items()}
        if isinstance(options.procedure, NormalPatches):
            last: Any = reports.get("test") or reports.get("validation")
            picture = last and last.plot_heat_maps()
        else:
            picture = predictions(model, split or dataset.train)
    else:
        picture = options.procedure.plot(model, recipe, _some_images(model, split or dataset.train))
    png = b"" if picture is None else as_png(picture)
    if png:
        folder.write(PREDICTIONS, lambda path: path.write_bytes(png))
    if options.distillation:
        teacher_logits = TeacherLogits(options.distillation.teacher, folder, options)
        metrics |= comparison.compare(model, teacher_logits, dataset)
    if reports:
        metrics["summary"] = summary.of_reports(reports, metrics)
    history = progress.by_key()
    if "loss" in history:
        folder.write(CURVES, curves(history).savefig)
    # The page gets a figure for each metric, so that it fits a phone's screen.
    curve_figures = (curves(history, [name]) for name in _metric_names(history))
    page = report_page.page(model, dataset, recipe, options, metrics, reports, curve_figures, png)
    folder.write(PAGE, lambda path: path.write_text(page, "utf-8", "backslashreplace"))
    folder.write_json(HISTORY, history)
    folder.write_json(METRICS, metrics)  # Last, because it marks the run as complete.


def _validation_scores(logs: Logs, prefix: str) -> dict[str, Any]:
    return {prefix + key[4:]: value for key, value in logs.items() if key.startswith("val_")}


def _measure(
    model: ImageModel, split: Split, recipe: Recipe, options: Options
) -> tuple[BaseReport, dict[str, Any]]:
    """Returns the task's report and every metric, from one pass of the model over a split."""
    logs: dict[str, Any] = {}  # `measuring` fills it as the batches pass.
    batches = prepare(split, model, recipe.batch_size // recipe.accumulation)
    outputs = measuring(model, outputs_for_batches(model, batches, options.verbose == 1), logs)
    report = measure(model, model.config, split, outputs)
    names = (*report.printed_metrics(), *task_of(model.config).monitors, "examples")
    values = {name: getattr(report, name, None) for name in names}
    return report, logs | {name: value for name, value in values.items() if value is not None}


def _epoch_chosen_by(
    dataset: Dataset, recipe: Recipe, progress: Progress, options: Options
) -> str | None:
    """Says how the validation images decided the epoch. Any callback can see their scores."""
    if dataset.validation is None or (recipe.linear_probe and progress.epoch == 1):
        return None
    if progress.best_epoch == 0:
        return "probe"
    by_callback = progress.stopped or any(map(restores_best_weights, options.callbacks))
    return recipe.monitor or ("callback" if by_callback else None)


def predictions(model: ImageModel, split: Any) -> Figure:
    """Has the model's task draw evenly spaced images of a split."""
    outputs: Batches
    if isinstance(split.targets, Boxes):  # It may need tiles.
        outputs = at_own_size(model, model.config, split.subset(even_spread(len(split), 6)))
    else:
        outputs = outputs_for_batches(model, prepare(_evenly_spaced(split), model, 6), False)
    return task_of(model.config).plot(model.config, outputs)


def _some_images(model: ImageModel, split: Any) -> np.ndarray:
    batches = prepare(_evenly_spaced(split).without_labels(), headless(model.config), 18)
    return next(batches.as_numpy_iterator())[0]


def _evenly_spaced(split: Split) -> Split:
    return split.subset(even_spread(len(split), 18))


def _metric_names(history: dict[str, list[Any]]) -> list[str]:
    names = dict.fromkeys(x.removeprefix("val_") for x in history if x not in _BOOKKEEPING)
    return sorted(names, key=lambda name: name != "loss")


def curves(history: dict[str, list[Any]], names: list[str] | None = None) -> Figure:
    """Draws the loss and each metric of each epoch, or just those that are named."""
    names = names or _metric_names(history)
    width, height = (4.5, 3.4) if len(names) > 1 else (3.6, 2.8)
    figure, axes = plotting.panels(len(names), 2, width, height)
    epochs = np.arange(1, len(history["loss"]) + 1)
    for name, ax in zip(names, axes, strict=True):
        for key, label, colour in ((name, "training", "C0"), (f"val_{name}", "validation", "C1")):
            if key in history:
                ax.plot(epochs, history[key], "o-", markersize=3, color=colour, label=label)
        ax.set(xlabel="epoch", ylabel=name)
        ax.locator_params(axis="x", integer=True, min_n_ticks=1)
        ax.grid(alpha=0.3)
        ax.legend()
    return figure
