"""The short runs that chose the recipe "cifar_compact". They never read the test split.

python benchmarks/compact.py DATA RUNS [--epochs N] [TRIAL...]
"""

import argparse
import dataclasses
from pathlib import Path
from typing import Any

import keras
import numpy as np
from common import add_recipe_option

from keras_vit import ViT, data, training

# Each changes one thing: in the model, and in the recipe.
TRIALS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "kept": ({}, {}),
    "no_convolutions": ({"stem": None, "patch_size": 4, "num_layers": 2}, {}),
    "adamw": ({}, {"optimizer": "adamw", "learning_rate": 1.5e-3}),
    "attention_pooling": ({"pooling": "attention"}, {}),
    "locality": ({"mlp": "locality"}, {}),
    "mimetic": ({"positions": "sincos"}, {}),
}


def mimic(model: ViT) -> None:
    """Starts attention as trained models' looks: QKᵀ near I, and VO near −I (arXiv 2305.09828)."""
    random, width = np.random.default_rng(0), model.config.hidden_dim

    def factors(noise: float, diagonal: float, rank: int) -> tuple[np.ndarray, np.ndarray]:
        product = random.normal(0, noise / width**0.5, (width, width)) + diagonal * np.eye(width)
        left, sizes, right = np.linalg.svd(product)
        return left[:, :rank] * sizes[:rank] ** 0.5, right[:rank].T * sizes[:rank] ** 0.5

    heads = model.config.num_heads
    for index in range(model.config.num_layers):
        attention = model.get_layer(f"block_{index}").attention
        queries, keys = zip(*(factors(0.7, 0.7, width // heads) for _ in range(heads)), strict=True)
        attention.query.kernel.assign(np.hstack(queries))
        attention.key.kernel.assign(np.hstack(keys))
        values, combine = factors(0.4, -0.4, width)
        attention.value.kernel.assign(values)
        attention.combine.kernel.assign(combine.T)


def main() -> None:
    """Runs the chosen trials, or all of them."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a folder with train/CLASS and test/CLASS")
    parser.add_argument("runs", type=Path)
    parser.add_argument("trials", nargs="*", default=list(TRIALS), help=", ".join(TRIALS))
    parser.add_argument("--epochs", type=int, default=2)
    add_recipe_option(parser)
    arguments = parser.parse_args()
    cifar = dataclasses.replace(data.load(arguments.data), test=None)
    for name in arguments.trials:
        architecture, changes = TRIALS[name]
        keras.utils.set_random_seed(0)
        model = ViT.from_preset("vit_compact", False, class_names=cifar.class_names, **architecture)
        if name == "mimetic":
            mimic(model)
        changes = {"epochs": arguments.epochs, "augment": ["pad_crop", "flip"], **changes}
        recipe = training.get_recipe("cifar_compact", **changes | arguments.recipe)
        metrics = training.train(model, cifar, recipe, arguments.runs / name).metrics
        accuracy, seconds = metrics["validation_accuracy"], metrics["seconds"]
        print(f"{name}: {accuracy:.3f}, {model.count_params():,} weights, {seconds:.0f} s")


if __name__ == "__main__":
    main()
