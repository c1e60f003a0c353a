"""Why the default is what it is: presets by their probes, and recipes by whole runs.

python benchmarks/defaults.py TABLE [--cifar DIR] [--sample] [--tiles CSV] [--photos DIR]

Each data set is cut into two halves, with every group on one side. A seed trains on one half, and
tests on the other. `presets` gives each probe's accuracy, and the images that a second embeds.
`runs` trains by the default recipe, or as `--recipe` changes it, beside the probe and zero-shot.
`first` times a default run up to its first model, against opening the preset and `embed`.
"""

import argparse
import contextlib
import dataclasses
import os
import tempfile
import time
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pandas as pd
from cifar import first_of_each_class
from common import add_recipe_option
from sklearn import linear_model, metrics, pipeline, preprocessing

import keras_vit
from keras_vit import ViT, data, evaluation, training
from keras_vit.training import linear_head

PRESETS = ["vit_ti16", "dinov2_s14", "dinov2_reg_s14", "vit_b16", "dinov2_b14"]
# The first of ImageNet's classes in each stretch that is of one kind.
KINDS = {0: "fish or reptile", 7: "bird", 25: "fish or reptile", 69: "invertebrate", 80: "bird"}
KINDS |= {101: "other mammal", 107: "invertebrate", 127: "bird", 147: "other mammal", 151: "dog"}
KINDS |= {269: "other mammal", 300: "invertebrate", 330: "other mammal", 389: "fish or reptile"}
KINDS |= {
    398: "object or scene",
    922: "food or plant",
    970: "object or scene",
    984: "food or plant",
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("table", choices=["presets", "runs", "first"])
parser.add_argument("--cifar", help="CIFAR-10, as a folder with train/CLASS and test/CLASS")
parser.add_argument("--sample", action="store_true", help="the package's own sample")
parser.add_argument("--tiles", help="a table with the columns file, label and tile")
parser.add_argument("--photos", type=Path, help="ImageNet's photos, called INDEX_*.jpg")
parser.add_argument("--presets", nargs="+")
parser.add_argument("--seeds", nargs="+", type=int, choices=[0, 1], default=[0, 1])
add_recipe_option(parser)
arguments = parser.parse_args()


def datasets() -> dict[str, data.Dataset]:
    splits = {}
    if arguments.cifar:
        cifar = data.load(arguments.cifar, validation_fraction=0)
        splits["cifar"] = first_of_each_class(cifar.test, 60)
    if arguments.sample:
        splits["sample"] = first_of_each_class(data.load().train, 60)
    if arguments.tiles:
        splits["tiles"] = data.load(arguments.tiles, group_column="tile").full_train
    if arguments.photos:
        files = sorted(arguments.photos.absolute().iterdir())
        firsts = [max(i for i in KINDS if i <= int(file.name.split("_")[0])) for file in files]
        table = pd.DataFrame({"file": files, "label": [KINDS[first] for first in firsts]})
        splits["photos"] = data.load(table).full_train
    return {name: data.Dataset(name, split.class_names, split) for name, split in splits.items()}


def halves(dataset: data.Dataset) -> list[data.Dataset]:
    """Each has a training split, a tenth of that held out for validation, and a test split."""
    results = []
    for fold in (dataset.folds(2)[seed] for seed in arguments.seeds):
        train, validation = data.hold_out(fold.train, 0.1, seed=0)
        splits = {"train": train, "validation": validation, "test": fold.validation}
        results.append(dataclasses.replace(dataset, **splits))
    return results


def describe(title: str, half: data.Dataset, probabilities: np.ndarray) -> str:
    labels, predicted = half.test.labels, probabilities.argmax(axis=1)
    text = f"{title} {np.mean(labels == predicted):.3f}"
    if "Free" in half.class_names:
        good = half.class_names.index("Free")
        auroc = metrics.roc_auc_score(labels == good, probabilities[:, good])
        text += f" (balanced {metrics.balanced_accuracy_score(labels, predicted):.3f}, "
        text += f"AUROC {auroc:.3f})"
    return text


def compare_presets(preset: str, dataset: data.Dataset) -> None:
    model = ViT.from_preset(preset, num_classes=0, crop_fraction=None, dtype="auto")
    split, count = dataset.train, dataset.num_classes
    model.embed(split.subset(range(min(16, len(split)))))
    start = time.perf_counter()
    features = model.embed(split)
    rate, accuracies = len(split) / (time.perf_counter() - start), []
    examples = linear_head.Examples(features, split.labels, np.ones(len(split), "float32"))
    for seed in arguments.seeds:
        is_test = data.holdout.quick_folds(split, 2, 0) == seed
        head = linear_head.fit(
            examples.at(~is_test),
            linear_head.Objective("softmax", np.ones(count, "float32")),
            data.holdout.quick_folds(split.subset(~is_test), linear_head.FOLDS, seed),
            np.zeros((features.shape[1], count), "float32"),
        )
        accuracies.append(np.mean(head(features[is_test]).argmax(1) == split.labels[is_test]))
    print(f"{preset} {dataset.name}: {rate:.1f} a second, {np.mean(accuracies):.3f}", flush=True)


def compare_runs(preset: str, half: data.Dataset, seed: int) -> None:
    def scored(title: str, model: ViT) -> str:
        report = evaluation.evaluate(model.reconfigure(dtype="auto"), half.test, verbose=False)
        return describe(title, half, report.probabilities)

    untested, options = dataclasses.replace(half, test=None), {"seed": seed, "verbose": 0}
    probe = training.train(preset, untested, "linear_probe", **options).model
    results = [scored("probe", probe)]
    if probe.config.family in ("siglip", "clip"):
        results.append(scored("zero-shot", keras_vit.zero_shot(preset, half.class_names)))
    if "Free" in half.class_names:
        regression = linear_model.LogisticRegression(class_weight="balanced", max_iter=1000)
        peer = pipeline.make_pipeline(preprocessing.StandardScaler(), regression)
        embed = probe.reconfigure(dtype="auto").embed
        peer.fit(embed(half.train), half.train.labels)
        results.append(describe("scikit-learn", half, peer.predict_proba(embed(half.test))))
    run = training.train(preset, untested, **options, **arguments.recipe)
    results.append(
        scored("first model kept" if run.metrics["best_epoch"] == 0 else "run", run.model)
    )
    seconds = run.metrics["seconds"]
    print(f"{preset} {half.name} {seed}: {', '.join(results)} in {seconds:.0f} s", flush=True)


def time_first_model(preset: str, half: data.Dataset, seed: int) -> None:
    def stop(_: object) -> None:
        raise KeyboardInterrupt

    callbacks = [keras.callbacks.LambdaCallback(on_train_begin=stop)]
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, KERAS_VIT_CACHE=cache):
        start = time.perf_counter()
        with contextlib.suppress(KeyboardInterrupt):
            training.train(preset, half, seed=seed, callbacks=callbacks, verbose=0)
        first = time.perf_counter() - start
    start = time.perf_counter()
    model = ViT.from_preset(preset, num_classes=0, crop_fraction=None, dtype="auto")
    model.embed([*half.train.images.undecoded(), *half.validation.images.undecoded()])
    embed = time.perf_counter() - start
    print(
        f"{preset} {half.name} {seed}: {first:.1f} s, {first / embed:.2f} times embed", flush=True
    )


for dataset in datasets().values():
    if arguments.table == "presets":
        for preset in arguments.presets or PRESETS:
            compare_presets(preset, dataset)
        continue
    for preset in arguments.presets or [training.get_recipe().preset]:
        for seed, half in zip(arguments.seeds, halves(dataset), strict=True):
            measure = compare_runs if arguments.table == "runs" else time_first_model
            measure(preset, half, seed)
