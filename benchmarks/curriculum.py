"""The training time of the CIFAR-10 recipes, from their steps at each size, timed in turns.

python benchmarks/curriculum.py [--rounds N] [--batch-size N]
"""

import argparse
import functools
import statistics
import time

import numpy as np
from common import describe_machine, take_turns

from keras_vit import ViT, training


def seconds(model: ViT, size: int, batch_size: int) -> float:
    """Times one step, in processor time."""
    images = np.random.default_rng(0).integers(0, 256, (batch_size, size, size, 3), dtype="uint8")
    start = time.process_time()
    model.train_on_batch(images, np.arange(batch_size) % 10)
    return time.process_time() - start


def timer(name: str, size: int, batch_size: int) -> functools.partial[float]:
    """Returns a function that times a step of a recipe's model, once it is warm."""
    recipe = training.get_recipe(name)
    model = ViT(image_size=32, num_classes=10, variable_size=size < 32, **recipe.architecture)
    model.compile(recipe.make_optimizer(1000))
    seconds(model, size, batch_size)
    return functools.partial(seconds, model, size, batch_size)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rounds", type=int, default=9)
parser.add_argument("--batch-size", type=int, default=128)
arguments = parser.parse_args()

describe_machine("keras")
locality = training.get_recipe("cifar_locality")
sizes, share = [size for size, _ in locality.curriculum], locality.curriculum_fraction
timers = {str(size): timer("cifar_locality", size, arguments.batch_size) for size in (*sizes, 32)}
times = take_turns(timers | {"plain": timer("cifar", 32, arguments.batch_size)}, arguments.rounds)
ratios = {name: statistics.median(np.divide(v, times["plain"])) for name, v in times.items()}
growing = statistics.mean(ratios[str(size)] for size in sizes)
print(f"A plain step takes {1000 * statistics.median(times['plain']):.0f} ms. Relative to that:")
print(f"locality {ratios['32']:.2f}")
print(f"locality with curriculum {share * growing + (1 - share) * ratios['32']:.2f}")
