"""What the benchmarks share: options, taking turns, and reporting ratios with the hardware."""

import argparse
import importlib.metadata
import json
import os
import platform
import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

BACKENDS = ("jax", "tensorflow", "torch")


def add_recipe_option(parser: argparse.ArgumentParser) -> None:
    """Adds `--recipe`, whose fields go to each run."""
    parser.add_argument("--recipe", type=json.loads, default={}, help="fields to change, as JSON")


def for_transformers(preset: str) -> str:
    """Returns transformers' name for the same weights. Both libraries read a folder of its own."""
    names = {"vit_b16": "", "vit_b16_in21k": "-in21k"}
    return f"google/vit-base-patch16-224{names[preset]}" if preset in names else preset


def _about_cpu(*keys: str) -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.partition(": ")[2] for line in lines if line.startswith(keys)), "")


def cpu_features() -> list[str]:
    """Returns those of the processor's features that decide what is fast."""
    wanted = (
        "avx2",
        "avx512f",
        "avx_vnni",
        "avx512_vnni",
        "avx512_bf16",
        "amx_bf16",
        "bf16",
        "i8mm",
    )
    return [flag for flag in wanted if flag in _about_cpu("flags", "Features").split()]


def describe_machine(*packages: str) -> None:
    """Prints the processor and the packages' versions."""
    name = _about_cpu("model name") or platform.processor()
    print(f"{name}, {os.cpu_count()} cores, {' '.join(cpu_features())}")
    print(", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages))


def take_turns(rates: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Measures each in every round, so that a slow spell of the machine hits all alike."""
    measured: dict[str, list[float]] = {name: [] for name in rates}
    for _ in range(rounds):
        for name, rate in rates.items():
            measured[name].append(rate())
    return measured


def ratio(rates: Sequence[float], peer: Sequence[float]) -> str:
    """Returns the median of the rounds' ratios, and the quartiles around it."""
    ratios = [a / b for a, b in zip(rates, peer, strict=True)]
    low, median, high = np.percentile(ratios, [25, 50, 75])
    return f"{median:.2f} ({low:.2f}-{high:.2f})"


def report(
    measured: Mapping[str, Sequence[float]], peer: str, notes: Mapping[str, str] | None = None
) -> None:
    """Prints images a second, and the ratio to the peer."""
    print(f"{'':32}{'images/s':>10}{'range':>20}{'ratio (quartiles)':>20} to {peer}")
    for name, rates in measured.items():
        spread = f"{min(rates):.2f}-{max(rates):.2f}"
        row = f"{name:32}{statistics.median(rates):10.2f}{spread:>20}"
        row += f"{ratio(rates, measured[peer]):>20}"
        print(row, *([f"  {notes[name]}"] if notes else []), flush=True)
