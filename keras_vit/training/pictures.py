"""The pictures in a run's folder."""

from typing import Any

import numpy as np

from keras_vit import data, figures, inference
from keras_vit.figures import Figure
from keras_vit.models import ImageModel


def curves(history: dict[str, list[Any]]) -> Figure:
    """Draws the loss and the accuracy of each epoch."""
    names = [name for name in ("loss", "accuracy") if name in history]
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


def predictions(model: ImageModel, split: data.Split) -> Figure:
    """Draws evenly spaced images of a split with the model's answers, the wrong ones in red."""
    chosen = split.subset(np.linspace(0, len(split) - 1, 18).astype(int))
    images, labels = next(data.prepare(chosen, model, 18).as_numpy_iterator())
    logits = model.predict(images, batch_size=6, verbose=0)
    chances = inference.probabilities(logits, model.config.multi_label)
    names = [figures.short(name) for name in model.class_names or ()]

    figure, axes = figures.panels(len(images), 6, 1.8, 2.4)
    for ax, image, label, row in zip(axes, images, labels, chances, strict=True):
        if model.config.multi_label:
            label = label if label.ndim else np.arange(len(names)) == label
            title, truth = (
                figures.short(", ".join(np.array(names)[present > 0.5]) or "none")
                for present in (row, label)
            )
            is_right = np.array_equal(row > 0.5, label > 0.5)
        else:
            title, truth = f"{names[row.argmax()]} {row.max():.0%}", names[label]
            is_right = row.argmax() == label
        if is_right:
            figures.show(ax, image, title, fontsize=9)
        else:
            figures.show(ax, image, f"{title}\ntruly {truth}", fontsize=9, color="firebrick")
    return figure
