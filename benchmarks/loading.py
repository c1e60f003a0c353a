"""Measures what loading `vit_b16` from the cache adds to peak memory, on Linux.

python benchmarks/loading.py [--preset P] [--backends B...]
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

from common import BACKENDS, describe_machine


def memory(field: str) -> int:
    """Returns a figure of this process's memory, in bytes."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


def measure(preset: str) -> None:
    """Prints the peak, mapped pages of the file included, above the memory held before."""
    from keras_vit import ViT
    from keras_vit.checkpoints.hub import Repository
    from keras_vit.checkpoints.presets import PRESETS

    size = Repository(PRESETS[preset].address).find("model.safetensors").stat().st_size
    before, start = memory("VmRSS"), time.perf_counter()
    ViT.from_preset(preset)
    seconds, added = time.perf_counter() - start, memory("VmHWM") - before
    backend = os.environ["KERAS_BACKEND"]
    print(f"{backend:12}{seconds:5.1f} s{added / 1e6:7.0f} MB{added / size:6.2f} times the file")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", default="vit_b16")
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--measure", action="store_true", help="in this process, on its backend")
    arguments = parser.parse_args()
    if arguments.measure:
        measure(arguments.preset)
    else:
        describe_machine("keras", *arguments.backends)
        command = [sys.executable, __file__, "--measure", "--preset", arguments.preset]
        for name in arguments.backends:
            environment = os.environ | {"KERAS_BACKEND": name}
            subprocess.run(command, env=environment, check=True)
