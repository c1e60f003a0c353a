"""The CIFAR-10 experiments of docs/results.md. Each resumes if it is interrupted.

python benchmarks/cifar.py DATA RUNS [EXPERIMENT...]
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
from common import add_recipe_option
from matplotlib.figure import Figure

from keras_vit import data, training

EXPERIMENTS: dict[str, tuple[str, dict[str, Any]]] = {
    "plain": ("cifar", {}),
    "locality": ("cifar_locality", {"curriculum": []}),
    "curriculum": ("cifar_locality", {}),
}


def first_of_each_class(split: data.Split, count: int) -> data.Split:
    """Returns the first `count` images of each class."""
    classes = range(len(split.class_names))
    return split.subset(
        np.concatenate([np.flatnonzero(split.labels == c)[:count] for c in classes])
    )


def draw(runs: Path) -> None:
    """Draws the validation curves of the experiments, as far as they have run."""
    figure = Figure((9, 3.4), dpi=110, layout="constrained")
    labels = ("plain", "locality", "locality with curriculum")
    for ax, key in zip(figure.subplots(1, 2), ("accuracy", "loss"), strict=True):
        for name, label in zip(EXPERIMENTS, labels, strict=True):
            if (file := runs / name / "history.json").exists():
                values = json.loads(file.read_text())[f"val_{key}"]
                ax.plot(range(1, len(values) + 1), values, label=label)
        ax.set(xlabel="epoch", ylabel=f"validation {key}")
        ax.grid(alpha=0.3)
    ax.legend()
    figure.savefig(runs / "cifar.png")


def main() -> None:
    """Runs the chosen experiments, or all of them."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a folder with train/CLASS and test/CLASS")
    parser.add_argument("runs", type=Path)
    parser.add_argument(
        "experiments", nargs="*", default=list(EXPERIMENTS), help=", ".join(EXPERIMENTS)
    )
    add_recipe_option(parser)
    arguments = parser.parse_args()
    cifar = data.load(arguments.data)
    for name in arguments.experiments:
        recipe, changes = EXPERIMENTS[name]
        options = {"monitor": "accuracy", "calibrate": False} | changes | arguments.recipe
        run = training.train(None, cifar, recipe, arguments.runs / name, **options)
        print(name, run.metrics, flush=True)
    draw(arguments.runs)


if __name__ == "__main__":
    main()
