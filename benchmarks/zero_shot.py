"""Accuracy from the classes' names alone, and with a few labels on top.

python benchmarks/zero_shot.py PHOTOS CIFAR [--preset P]
"""

import argparse
import dataclasses
from pathlib import Path

import numpy as np
from cifar import first_of_each_class
from common import add_recipe_option

from keras_vit import ViT, data, evaluation, training, zero_shot
from keras_vit.checkpoints.presets import imagenet_classes

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("photos", type=Path, help="ImageNet photos, named INDEX_WNID.jpg")
parser.add_argument("cifar", help="CIFAR-10, as a folder with train/CLASS and test/CLASS")
parser.add_argument("--preset", default="siglip_b16")
parser.add_argument("--shots", nargs="+", type=int, default=[1, 10], help="labels in a class")
add_recipe_option(parser)
arguments = parser.parse_args()

cifar = data.load(arguments.cifar, validation_fraction=0)
test = first_of_each_class(cifar.test, 30)
words = zero_shot(arguments.preset, cifar.class_names)
print(
    f"CIFAR-10, no labels: {evaluation.evaluate(words, test, verbose=False).accuracy:.3f}",
    flush=True,
)
for count in arguments.shots:
    few = dataclasses.replace(cifar, train=first_of_each_class(cifar.train, count), test=test)
    blank = ViT.from_preset(arguments.preset, class_names=cifar.class_names)
    for head, model in (("the words' head", words.reconfigure()), ("a zero head", blank)):
        run = training.train(model, few, probe_first=False, verbose=0, **arguments.recipe)
        accuracy = run.metrics["test_accuracy"]
        print(f"CIFAR-10, {count} a class, from {head}: {accuracy:.3f}", flush=True)

# A class goes by its first name. The two cranes and the two maillots are told apart by more.
names = [name.split(",")[0] for name in imagenet_classes()]
names[134], names[264], names[639] = "crane bird", "Cardigan Welsh corgi", "tank suit"
paths = sorted(arguments.photos.glob("*.jpg"))
labels = np.array([int(path.name.split("_")[0]) for path in paths])
report = evaluation.evaluate(zero_shot(arguments.preset, names), (paths, labels), verbose=False)
print(f"ImageNet, {len(paths)} photos and 1,000 names: {report.accuracy:.3f}", flush=True)
