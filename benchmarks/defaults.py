"""The default recipe against the linear probe, for each preset whose weights have been run.

python benchmarks/defaults.py DATA RUNS [--presets P...] [--jobs cifar sample]

Each run resumes if it is interrupted.
"""

import argparse
import dataclasses
from pathlib import Path

from cifar import first_of_each_class
from common import add_recipe_option

from keras_vit import ViT, data, training

PRESETS = ["vit_b16", "vit_b16_in21k", "dinov2_s14", "siglip_b16", "mae_b16"]
# Sizes by patch size, as near to 96 and to 64 pixels as whole patches come.
SIZES = {"cifar": {16: 96, 14: 98}, "sample": {16: 64, 14: 70}}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", help="CIFAR-10, as a folder with train/CLASS and test/CLASS")
parser.add_argument("runs", type=Path)
parser.add_argument("--presets", nargs="+", default=PRESETS)
parser.add_argument("--jobs", nargs="+", choices=SIZES, default=list(SIZES))
add_recipe_option(parser)
arguments = parser.parse_args()

cifar = data.load(arguments.data, validation_fraction=0)
train, test = first_of_each_class(cifar.train, 60), first_of_each_class(cifar.test, 50)
datasets = {"cifar": dataclasses.replace(cifar, train=train, test=test), "sample": data.load()}

print(f"{'preset':16}{'data':8}{'default':>9}{'probe':>9}")
for preset in arguments.presets:
    patch_size = ViT.from_preset(preset, load_weights=False).config.patch_size
    for job in arguments.jobs:
        row = f"{preset:16}{job:8}"
        for recipe, length in (("finetune", {"epochs": 2}), ("linear_probe", {})):
            output, size = (
                arguments.runs / f"{Path(preset).name}_{job}_{recipe}",
                SIZES[job][patch_size],
            )
            options = {"image_size": size, "verbose": 0, **length, **arguments.recipe}
            run = training.train(preset, datasets[job], recipe, output, **options)
            row += f"{run.metrics['test_accuracy']:9.3f}"
        print(row, flush=True)
