"""How well anomalies are told from normal images, with no options.

python benchmarks/anomalies.py tiles CSV | classes CIFAR [--others FOLDER]

`tiles` learns from about 64 photos of good tiles, and tests on photos of all the other tiles.
`classes` trains a classifier on six classes, and tells the other four from them by its
`anomaly_score`, and by its top probability.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd
from cifar import first_of_each_class
from common import add_recipe_option
from sklearn import metrics

from keras_vit import data, training

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("job", choices=["tiles", "classes"])
parser.add_argument("data", type=Path, help="a table of file, label and tile, or CIFAR-10's folder")
parser.add_argument("--others", help="a folder of unrelated images")
parser.add_argument("--presets", nargs="+", default=[training.get_recipe().preset])
parser.add_argument("--seeds", nargs="+", type=int, default=[0])
parser.add_argument("--normal", type=int, default=64, help="the photos to learn from")
add_recipe_option(parser)
arguments = parser.parse_args()


def auroc(normal: np.ndarray, strange: np.ndarray) -> float:
    labels = np.repeat([0, 1], [len(normal), len(strange)])
    return metrics.roc_auc_score(labels, np.concatenate([normal, strange]))


def tiles(preset: str, seed: int) -> None:
    table = pd.read_csv(arguments.data)
    counts = table[table.label == "Free"].groupby("tile").size().sample(frac=1, random_state=seed)
    is_learned = table.tile.isin(counts.index[counts.cumsum() <= arguments.normal])
    table["split"] = np.where(is_learned, "train", "test")
    # The run is not told which photos are of one tile.
    dataset = data.load(table.drop(columns="tile"), images=arguments.data.parent, task="anomaly")
    start = time.perf_counter()
    run = training.train(preset, dataset, verbose=0, **arguments.recipe)
    names = ("auroc", "pixel_auroc", "recall", "false_alarm_rate")
    scores = (f"{name} {run.metrics.get(f'test_{name}', np.nan):.3f}" for name in names)
    times = f"{run.metrics['seconds']:.0f} s, tested in {time.perf_counter() - start:.0f} s"
    print(f"{preset}, {is_learned.sum()} photos in {times}: {', '.join(scores)}", flush=True)


def classes(preset: str, seed: int) -> None:
    cifar = data.load(arguments.data, validation_fraction=0)
    known = np.random.default_rng(seed).permutation(10)[:6] if seed else np.arange(6)
    train, test = first_of_each_class(cifar.train, 100), first_of_each_class(cifar.test, 40)
    train = train.subset(np.isin(train.labels, known))
    table = pd.DataFrame({"file": train.paths, "label": np.take(cifar.class_names, train.labels)})
    dataset = data.load(table, split_column="")
    model = training.train(preset, dataset, verbose=0, seed=seed, **arguments.recipe).model
    model, is_known = model.reconfigure(dtype="auto"), np.isin(test.labels, known)
    scores = model.anomaly_score(test)
    doubts = np.array([-pairs[0][1] for pairs in model.classify(test, top_k=1)])
    by_score, by_softmax = (auroc(x[is_known], x[~is_known]) for x in (scores, doubts))
    false_alarms = np.mean(scores[is_known] > model.anomaly_threshold())
    line = f"{preset}: false alarms {false_alarms:.3f}, AUROC {by_score:.3f}"
    if arguments.others:
        others = data.load(arguments.others, validation_fraction=0).train
        others = model.anomaly_score(others.subset(data.even_spread(len(others), 100)))
        line += f" (unrelated images {auroc(scores[is_known], others):.3f})"
    print(f"{line}, by the top probability {by_softmax:.3f}", flush=True)


for preset in arguments.presets:
    for seed in arguments.seeds:
        (tiles if arguments.job == "tiles" else classes)(preset, seed)
