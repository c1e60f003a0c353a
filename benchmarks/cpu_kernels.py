"""What each of the CPU kernels in `keras_vit/backend` gives: the speed with it over that without.

    KERAS_BACKEND=jax python benchmarks/cpu_kernels.py

The two models take turns, so that a busy moment slows both. A kernel that gives less than 1.05
in every row does not earn its place.
"""

import argparse
import contextlib
import functools
import itertools
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import keras
import numpy as np
from common import describe_machine, ratio, take_turns

from keras_vit import ViT
from keras_vit.optimization import AdamW

# Each model's settings, with its batch size. They have few blocks, since all blocks cost the same.
MODELS: dict[str, tuple[dict[str, Any], int]] = {
    "B/16": ({"image_size": 224, "patch_size": 16, "hidden_dim": 768, "num_heads": 12}, 8),
    "CIFAR": ({"image_size": 32, "patch_size": 4, "hidden_dim": 192, "num_heads": 3}, 128),
}
TINY = {"tiny": ({"image_size": 16, "patch_size": 8, "hidden_dim": 128, "num_heads": 2}, 2)}


def plainly(function: Callable[..., Any], *arguments: Any, training: Any = None) -> Any:
    return function(*arguments)


def replacements() -> dict[str, tuple[str, Any]]:
    """Returns the name in `keras_vit.backend` of each kernel, and what stands in for it."""
    from keras_vit.backend import kernels

    own_update = {"AdamW": ("updates.adamw", lambda *_, **__: None)}
    return {
        "jax": {
            "products": ("jax_cpu.product", lambda x, kernel: x @ kernel.astype(x.dtype)),
            "attention": ("jax_cpu.attention", None),
            "recomputing": ("kernels.cheaply", plainly),
        },
        "tensorflow": {
            "recomputing": ("kernels.cheaply", plainly),
            **own_update,
        },
        "torch": {
            "packing": ("torch_cpu.can_pack", lambda *_: False),
            "attention": ("torch_cpu.attention", kernels._torch_attention),
            "LayerNorm": ("kernels._torch_normalized", lambda layer, x: layer(x)),
            **own_update,
        },
    }[keras.config.backend()]


def rate_of(
    settings: dict[str, Any], batch: int, job: str, within: Callable[[], Any], seconds: float
) -> Callable[[], float]:
    """Returns a function that measures images a second, of a model that runs `within` a context."""
    model = ViT(**settings, mlp_dim=4 * settings["hidden_dim"], num_classes=10)
    model.compile(AdamW(1e-4))
    size = settings["image_size"]
    images = np.random.default_rng(0).integers(0, 256, (batch, size, size, 3), "uint8")
    step = functools.partial(model.predict_on_batch, images)
    if job == "training":
        step = functools.partial(model.train_on_batch, images, np.arange(batch) % 10)

    def rate() -> float:
        with within():
            start, steps = time.perf_counter(), 0
            while not steps or time.perf_counter() - start < seconds:
                step()
                steps += 1
            return steps * batch / (time.perf_counter() - start)

    rate()  # It compiles.
    return rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--quick", action="store_true", help="a tiny model, to see that it runs")
    arguments = parser.parse_args()
    describe_machine("keras", keras.config.backend())
    models, dtypes = MODELS, ["float32", "mixed_bfloat16"]
    blocks, seconds, rounds = 4, 0.5, arguments.rounds
    if arguments.quick:
        models, dtypes, blocks, seconds, rounds = TINY, ["mixed_bfloat16"], 1, 0, 1

    for name, dtype, job in itertools.product(models, dtypes, ("inference", "training")):
        settings, batch = models[name]
        settings = settings | {"num_layers": blocks, "dtype": dtype}
        rates = {"all": rate_of(settings, batch, job, contextlib.nullcontext, seconds)}
        for kernel, (target, stand_in) in replacements().items():
            without = functools.partial(mock.patch, f"keras_vit.backend.{target}", stand_in)
            rates[kernel] = rate_of(settings, batch, job, without, seconds)
        measured = take_turns(rates, rounds)
        gains = (f"{k} {ratio(measured['all'], measured[k])}" for k in replacements())
        print(f"{name}, {dtype}, {job}: {'; '.join(gains)}", flush=True)


if __name__ == "__main__":
    main()
