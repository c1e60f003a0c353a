"""What a finished run leaves in its folder: its metrics and its pictures."""

from typing import Any

import numpy as np

from keras_vit import plotting
from keras_vit.config import headless
from keras_vit.data import Dataset, Split, even_spread, prepare
from keras_vit.html import as_png
from keras_vit.inference import outputs_for_batches
from keras_vit.models import ImageModel, measure, measuring
from keras_vit.plotting import Figure
from keras_vit.tasks import TASKS, task_of
from keras_vit.training import report_page
from keras_vit.training.callbacks import Progress
from keras_vit.training.distillation import comparison
from keras_vit.training.distillation.teacher_logits import TeacherLogits
from keras_vit.training.options import Options
from keras_vit.training.recipe import Recipe
from keras_vit.training.run_folder import CURVES, HISTORY, METRICS, PAGE, PREDICTIONS, RunFolder

_BOOKKEEPING = ("learning_rate", "image_size", "seconds", "updates")


def write_results(
    folder: RunFolder,
    model: ImageModel,
    dataset: Dataset,
    recipe: Recipe,
    progress: Progress,
    options: Options,
) -> None:
    """Tests the best epoch's model, and marks the run as complete."""
    assert progress.best_epoch is not None
    best = progress.history[progress.best_epoch - 1]
    metrics = {
        "epochs": progress.epoch,
        "best_epoch": progress.best_epoch,
        "learning_rate": recipe.learning_rate,
        "seconds": round(progress.seconds, 1),
        **{f"validation_{key[4:]}": value for key, value in best.items() if key.startswith("val_")},
    }
    report = None
    name = "test" if dataset.test is not None else "validation"
    split = getattr(dataset, name)
    model = options.placement.place(model)
    model.compile()  # This also frees the run's optimiser, twice the model's memory.
    if options.procedure.task:
        if split is not None:
            report, split_metrics = _measure(model, split, recipe, options)
            for key, value in split_metrics.items():
                metrics.setdefault(f"{name}_{key}", value)
        if dataset.test is not None:
            metrics["test_examples"] = len(dataset.test)
        picture = predictions(model, split or dataset.train)
    else:
        picture = options.procedure.plot(model, recipe, _some_images(model, split or dataset.train))
    png = b"" if picture is None else as_png(picture)
    if png:
        folder.write(PREDICTIONS, lambda path: path.write_bytes(png))
    if options.distillation:
        # The test loss is against the labels, and the validation loss against the teacher.
        metrics.pop("test_loss", None)
        teacher_logits = TeacherLogits(options.distillation.teacher, folder, options)
        metrics |= comparison.compare(model, teacher_logits, dataset)
    history = progress.by_key()
    folder.write(CURVES, curves(history).savefig)
    # The page gets a figure for each metric, so that it fits a phone's screen.
    curve_figures = (curves(history, [name]) for name in _metric_names(history))
    page = report_page.page(model, dataset, recipe, options, metrics, report, curve_figures, png)
    folder.write(PAGE, lambda path: path.write_text(page, "utf-8", "backslashreplace"))
    folder.write_json(HISTORY, history)
    folder.write_json(METRICS, metrics)  # Last, because it marks the run as complete.


def _measure(
    model: ImageModel, split: Split, recipe: Recipe, options: Options
) -> tuple[Any, dict[str, Any]]:
    """Returns the task's report and every metric, from one pass of the model over a split."""
    logs: dict[str, Any] = {}  # `measuring` fills it as the batches pass.
    batches = prepare(split, model, recipe.batch_size // recipe.accumulation)
    outputs = measuring(model, outputs_for_batches(model, batches, options.verbose == 1), logs)
    report = measure(model, model.config, split, outputs)
    monitored = {name: getattr(report, name, None) for name in task_of(model.config).monitors}
    return report, logs | {name: value for name, value in monitored.items() if value is not None}


def headlines(metrics: dict[str, Any], monitor: str | None = None) -> list[tuple[str, Any]]:
    """Returns the main metrics of a run or of its folds, each with its title."""
    titles = {name: title for task in TASKS.values() for name, title in task.headlines.items()}
    if monitor and monitor not in titles:
        titles[monitor] = monitor.replace("_", " ")
    return [
        (f"{split.capitalize()} {title}", metrics[f"{split}_{name}"])
        for split in ("validation", "test")
        for name, title in titles.items()
        if f"{split}_{name}" in metrics
    ]


def predictions(model: ImageModel, split: Any) -> Figure:
    """Has the model's task draw evenly spaced images of a split."""
    outputs = outputs_for_batches(model, prepare(_evenly_spaced(split), model, 6), verbose=False)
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
