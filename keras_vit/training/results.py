"""What a finished run leaves in its folder: its metrics and its pictures."""

from typing import Any

import numpy as np

from keras_vit import figures
from keras_vit.config import TASKS, task_of
from keras_vit.data import Dataset, prepare
from keras_vit.figures import Figure
from keras_vit.inference import outputs_for_batches
from keras_vit.models import ImageModel
from keras_vit.training.callbacks import Progress
from keras_vit.training.options import Options
from keras_vit.training.recipe import Recipe
from keras_vit.training.store import CURVES, HISTORY, METRICS, PREDICTIONS, RunFolder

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
    if options.task.has_labels:
        model = options.plan.place(model)
        model.compile()  # This also frees the run's optimiser, twice the model's memory.
        if dataset.test is not None:
            batches = prepare(dataset.test, model, recipe.batch_size // recipe.accumulation)
            tested = model.evaluate(batches, verbose=options.verbose == 1, return_dict=True)
            metrics |= {f"test_{key}": value for key, value in tested.items()}
            metrics["test_examples"] = len(dataset.test)
        shown = predictions(model, dataset.test or dataset.validation or dataset.train)
        folder.write(PREDICTIONS, shown.savefig)
    folder.write(CURVES, curves(progress.by_key()).savefig)
    folder.write_json(HISTORY, progress.by_key())
    folder.write_json(METRICS, metrics)  # Last, because it marks the run as complete.


def headlines(metrics: dict[str, Any]) -> list[tuple[str, Any]]:
    """Returns the main metrics of a run or of its folds, each with its title."""
    titles = {name: title for task in TASKS.values() for name, title in task.headlines}
    return [
        (f"{split.capitalize()} {title}", metrics[f"{split}_{name}"])
        for split in ("validation", "test")
        for name, title in titles.items()
        if f"{split}_{name}" in metrics
    ]


def figure(value: float) -> str:
    """Writes a metric, which may be a share or be in a label's own units."""
    return f"{value:.3g}" if 0 < value < 0.001 else f"{value:,.3f}"


def predictions(model: ImageModel, split: Any) -> Figure:
    """Has the model's task draw evenly spaced images of a split."""
    chosen = split.subset(np.unique(np.linspace(0, len(split) - 1, 18).astype(int)))
    found = outputs_for_batches(model, prepare(chosen, model, 6), verbose=False)
    return task_of(model.config).picture(model.config, found)


def curves(history: dict[str, list[Any]]) -> Figure:
    """Draws the loss and each metric of each epoch."""
    names = [name for name in history if name not in _BOOKKEEPING and not name.startswith("val_")]
    names.sort(key=lambda name: name != "loss")
    figure, axes = figures.panels(len(names), 2, 4.5, 3.4)
    epochs = np.arange(1, len(history["loss"]) + 1)
    for name, ax in zip(names, axes, strict=True):
        for key, label in ((name, "training"), (f"val_{name}", "validation")):
            if key in history:
                ax.plot(epochs, history[key], marker="o", markersize=3, label=label)
        ax.set(xlabel="epoch", ylabel=name)
        ax.locator_params(axis="x", integer=True, min_n_ticks=1)
        ax.grid(alpha=0.3)
        ax.legend()
    return figure
