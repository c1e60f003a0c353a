"""Mean confidence against accuracy on test images, with and without a run's temperature.

python benchmarks/calibration.py DATA RUNS [--presets P...] [--jobs cifar sample]

Each run resumes if it is interrupted.
"""

import argparse
import dataclasses
from pathlib import Path

import numpy as np
from cifar import first_of_each_class
from common import add_recipe_option

from keras_vit import ViT, data, evaluation, training

SIZES = {16: 64, 14: 70}  # By patch size.

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", help="CIFAR-10, as a folder with train/CLASS and test/CLASS")
parser.add_argument("runs", type=Path)
parser.add_argument("--presets", nargs="+", default=["vit_ti16", "dinov2_s14", "mae_b16"])
parser.add_argument("--jobs", nargs="+", choices=["cifar", "sample"], default=["cifar", "sample"])
parser.add_argument("--seed", type=int, default=0)
add_recipe_option(parser)
arguments = parser.parse_args()

cifar = data.load(arguments.data, validation_fraction=0)
train, validation = data.hold_out(first_of_each_class(cifar.train, 100), 0.2, seed=0)
test = first_of_each_class(cifar.test, 100)
datasets = {
    "cifar": dataclasses.replace(cifar, train=train, validation=validation, test=test),
    "sample": data.load(),
}

print(f"{'preset':16}{'data':8}{'temperature':>12}{'accuracy':>12}{'before':>12}{'after':>12}")
for preset in arguments.presets:
    size = SIZES[ViT.from_preset(preset, load_weights=False).config.patch_size]
    for job in arguments.jobs:
        output = arguments.runs / f"{Path(preset).name}_{job}_{arguments.seed}"
        options = {"image_size": size, "epochs": 2, "verbose": 0, **arguments.recipe}
        run = training.train(preset, datasets[job], output=output, seed=arguments.seed, **options)
        report = evaluation.evaluate(run.model, datasets[job].test, verbose=False)
        temperature = run.metrics["temperature"]
        powers = report.probabilities**temperature  # In proportion to the uncalibrated ones.
        before = np.mean(powers.max(axis=1) / powers.sum(axis=1))
        figures = (temperature, report.accuracy, before, report.confidence.mean())
        print(f"{Path(preset).name:16}{job:8}" + "".join(f"{x:12.3f}" for x in figures), flush=True)
