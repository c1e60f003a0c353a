"""The CIFAR-10 runs of docs/results.md that have few labels. Each resumes if interrupted.

python benchmarks/few_labels.py DATA RUNS [EXPERIMENT...]
"""

import argparse
import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
from common import add_recipe_option

from keras_vit import data, training

TEACHER_SIZE = 126
# These take the same time.
PRE_TRAINING = {"mae": ("cifar_mae", 8), "masked": ("cifar_masked", 4)}
FINE_TUNING = {"optimizer": "muon", "epochs": 30}


def of_each_class(split: data.Split, start: int, stop: int) -> data.Split:
    """Returns those images of each class."""
    places = [np.flatnonzero(split.labels == label) for label in range(len(split.class_names))]
    return split.subset(np.concatenate([own[start:stop] for own in places]))


def with_labels(cifar: data.Dataset, count: int) -> data.Dataset:
    """Keeps that many labels in all. A tenth of them are for validation."""
    train = of_each_class(cifar.train, 0, count * 9 // 100)
    validation = of_each_class(cifar.validation, 0, count // 100)
    return dataclasses.replace(cifar, train=train, validation=validation, full_train=None)


def experiments(
    cifar: data.Dataset, runs: Path, teacher: str, labels: int
) -> dict[str, tuple[Any, ...]]:
    """Returns the model, the data, the recipe and the options of each, in an order that works."""
    few, more = with_labels(cifar, labels), with_labels(cifar, 5 * labels)
    # A large model is tested on the 2,000 images on which a run compares it with its student.
    spread = np.linspace(0, len(cifar.test) - 1, min(2000, len(cifar.test))).astype(int)
    for_large = dataclasses.replace(few, test=cifar.test.subset(spread))
    unlabelled = dataclasses.replace(cifar, validation=more.validation, test=None)
    start = labels * 9 // 100
    others = of_each_class(cifar.train, start, start + 2000)
    taught = {"teacher": runs / "teacher", "unlabelled": others}
    found = {
        "probe": (teacher, for_large, "linear_probe", {"image_size": TEACHER_SIZE}),
        "teacher": (teacher, for_large, "finetune", {"image_size": TEACHER_SIZE, "epochs": 3}),
        "student": (None, few, "distill_once", taught),
        "labels_alone": (None, few, "cifar_compact", {"steps": 1000}),
        "no_pre_training": (None, more, "cifar", FINE_TUNING),
    }
    for name, (recipe, epochs) in PRE_TRAINING.items():
        found[name] = (None, unlabelled, recipe, {"epochs": epochs})
        found[f"after_{name}"] = (runs / name, more, "cifar", FINE_TUNING)
    return found


def main() -> None:
    """Runs the chosen experiments, or all of them."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a folder with train/CLASS and test/CLASS")
    parser.add_argument("runs", type=Path)
    parser.add_argument("experiments", nargs="*")
    parser.add_argument("--teacher", default="dinov2_s14")
    parser.add_argument(
        "--labels", type=int, default=1000, help="pre-trained models get 5 times as many"
    )
    add_recipe_option(parser)
    arguments = parser.parse_args()
    known = experiments(
        data.load(arguments.data), arguments.runs, arguments.teacher, arguments.labels
    )
    for name in arguments.experiments or known:
        model, dataset, recipe, options = known[name]
        run = training.train(
            model, dataset, recipe, arguments.runs / name, **options | arguments.recipe
        )
        print(name, run.metrics, flush=True)


if __name__ == "__main__":
    main()
