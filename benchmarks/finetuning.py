"""What LoRA with token merging costs in accuracy, on CIFAR-10 at 224 pixels. It resumes.

python benchmarks/finetuning.py DATA RUNS [full | cheap]...
"""

import argparse
import dataclasses
from pathlib import Path

from cifar import first_of_each_class
from common import add_recipe_option

from keras_vit import data, training

WAYS = {"full": {}, "cheap": {"lora_rank": 8, "merge_tokens": 13}}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", help="a folder with train/CLASS and test/CLASS")
parser.add_argument("runs", type=Path)
parser.add_argument("ways", nargs="*", default=list(WAYS))
parser.add_argument("--preset", default="vit_b16")
add_recipe_option(parser)
arguments = parser.parse_args()

cifar = data.load(arguments.data)
train, test = first_of_each_class(cifar.train, 50), first_of_each_class(cifar.test, 50)
subset = dataclasses.replace(cifar, train=train, validation=None, test=test)
for way in arguments.ways:
    options = {"architecture": WAYS[way], "epochs": 1, "batch_size": 8} | arguments.recipe
    run = training.train(arguments.preset, subset, "finetune", arguments.runs / way, **options)
    print(way, run.metrics, flush=True)
