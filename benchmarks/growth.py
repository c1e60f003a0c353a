"""The time and memory of `keras-vit predict` and `train` as the images grow tenfold, twice.

python benchmarks/growth.py FOLDER
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from common import describe_machine

COUNTS = (500, 5_000, 50_000)
# So small a model leaves in view what the commands themselves spend on each image.
SAVE = """
import sys, numpy, keras_vit
model = keras_vit.ViT(
    image_size=32, patch_size=8, hidden_dim=32, num_layers=1, num_heads=2, num_classes=10
)
model.get_layer("head").kernel.assign(numpy.eye(32, 10))
model.save(sys.argv[1])
"""


def cost(*arguments: object) -> tuple[float, float]:
    """Returns a command's processor seconds and its peak megabytes."""
    command = [sys.executable, "-m", "keras_vit", *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed.")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    """Prints a row for each command and count."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="CIFAR-10's train folder: 50,000 in classes")
    paths = sorted(parser.parse_args().folder.resolve().glob("*/*.jpg"))
    describe_machine("keras")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["KERAS_VIT_CACHE"] = f"{scratch}/cache"
        subprocess.run([sys.executable, "-c", SAVE, model := f"{scratch}/a.keras"], check=True)
        for count in COUNTS:
            photos = Path(scratch, f"photos_{count}")
            for path in paths[:: len(paths) // count]:
                (photos / path.parent.name).mkdir(parents=True, exist_ok=True)
                (photos / path.parent.name / path.name).symlink_to(path)
            run = ("--preset", model, "--epochs", 1, "--batch-size", 128)
            for command in (
                ("predict", model, photos, "--json"),
                ("train", photos, *run, "--output", f"{scratch}/run_{count}"),
            ):
                seconds, megabytes = cost(*command)
                print(f"{command[0]:8}{count:8,}{seconds:8.1f} s{megabytes:8.0f} MB", flush=True)


if __name__ == "__main__":
    main()
