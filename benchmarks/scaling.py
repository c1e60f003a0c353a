"""The small scaling study of docs/results.md. It resumes if it is interrupted.

python benchmarks/scaling.py DATA RUNS
"""

import argparse
import dataclasses

import keras
from cifar import first_of_each_class
from common import add_recipe_option

from keras_vit import BiT, ViT, data, evaluation

WIDTHS = {"small": 32, "large": 64}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", help="CIFAR-10, as a folder with train/CLASS and test/CLASS")
parser.add_argument("runs")
parser.add_argument("--sizes", nargs="+", choices=WIDTHS, default=list(WIDTHS))
parser.add_argument("--fractions", nargs="+", type=float, default=[0.01, 0.04, 0.16])
add_recipe_option(parser)
arguments = parser.parse_args()

keras.utils.set_random_seed(0)
models = {}
for size in arguments.sizes:
    width = WIDTHS[size]
    transformer = {"image_size": 32, "hidden_dim": width, "num_layers": 3, "num_heads": 2}
    resnet = {"depths": [1], "width": width // 4, "groups": 2}
    models[f"ViT, {size}"] = ViT(patch_size=8, **transformer)
    models[f"hybrid, {size}"] = ViT(stem=resnet, patch_size=2, **transformer)
    models[f"BiT, {size}"] = BiT(image_size=32, **resnet | {"depths": [1, 1]})

cifar = data.load(arguments.data)
cifar = dataclasses.replace(cifar, validation=None, test=first_of_each_class(cifar.test, 200))
options = {"fractions": arguments.fractions, "recipe": "cifar", "epochs": 5, "batch_size": 64}
for row in evaluation.scaling_study(models, cifar, arguments.runs, **options | arguments.recipe):
    print(row)
