"""Large JPEGs against arrays, in `classify` and in training, and the command's start-up.

python benchmarks/photos.py PHOTOS [--count N]

Small PHOTOS are enlarged and given a sensor's noise, so that they take as long to decode as a
camera's. They have less detail than a camera's, which flatters the agreement.
"""

import argparse
import functools
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from common import describe_machine, report, take_turns
from PIL import Image, ImageOps

from keras_vit import ViT, data


def enlarged(
    paths: list[Path], folder: Path, size: tuple[int, int], orientation: int
) -> list[Path]:
    """Writes each photo at a camera's size, and returns the new files."""
    noise = np.random.default_rng(0).integers(0, 12, (*size[::-1], 3), "uint8")
    exif = Image.Exif()
    exif[0x0112] = orientation
    folder.mkdir()
    for path in paths:
        pixels = np.asarray(Image.open(path).convert("RGB").resize(size, Image.BILINEAR))
        Image.fromarray(np.minimum(pixels, 243) + noise).save(
            folder / path.name, quality=92, exif=exif
        )
    return [folder / path.name for path in paths]


def decoded_whole(paths: list[Path]) -> np.ndarray:
    """Returns the photos at the model's size, by way of all their pixels."""
    upright = (ImageOps.exif_transpose(Image.open(path)) for path in paths)
    return np.stack([image.resize((224, 224), Image.BILINEAR) for image in upright])


def rate(job: Callable[[], object], count: int) -> float:
    """Runs a job of `count` images, and returns the images a second."""
    start = time.perf_counter()
    job()
    return count / (time.perf_counter() - start)


def classifying(model: ViT, paths: list[Path], rounds: int) -> None:
    """Prints the agreement on all the photos, and the rates on 32."""
    arrays = decoded_whole(paths)
    answers = [[top[0][0] for top in model.classify(images)] for images in (arrays, paths)]
    megabytes = np.mean([path.stat().st_size for path in paths]) / 1e6
    print(f"{len(paths)} files of {megabytes:.1f} MB: {np.mean(np.equal(*answers)):.3f} agree")
    sources = {"arrays": arrays[:32], "12-megapixel JPEGs": paths[:32]}
    jobs = {name: functools.partial(model.classify, images) for name, images in sources.items()}
    rates = {name: functools.partial(rate, job, len(paths[:32])) for name, job in jobs.items()}
    report(take_turns(rates, rounds), "arrays")


def training(model: ViT, paths: list[Path], rounds: int) -> None:
    """Prints the rates of a pass of one step, in which no decoding is hidden behind another."""
    model.compile()
    labels, rates = np.arange(len(paths)), {}
    for name, images in {"arrays": decoded_whole(paths), "24 megapixels, turned": paths}.items():
        batches = data.prepare((images, labels), model, len(paths), training=True)
        job = functools.partial(model.fit, batches, shuffle=False, verbose=0)
        rates[name] = functools.partial(rate, job, len(paths))
    job()
    report(take_turns(rates, rounds), "arrays")


def starting(rounds: int) -> None:
    """Prints starts a second."""
    commands = {
        "import keras_vit": [sys.executable, "-c", "import keras_vit"],
        "keras-vit --help": [Path(sys.executable).with_name("keras-vit"), "--help"],
    }
    run = functools.partial(subprocess.run, capture_output=True, check=True)
    rates = {k: functools.partial(rate, functools.partial(run, v), 1) for k, v in commands.items()}
    report(take_turns(rates, rounds), "import keras_vit")


def main() -> None:
    """Prints each comparison."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of JPEGs")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--preset", default="vit_b16")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    paths = sorted(arguments.photos.glob("*.jpg"))
    paths = paths[:: max(1, len(paths) // arguments.count)]
    describe_machine("keras", "pillow", "simplejpeg")
    model = ViT.from_preset(arguments.preset, dtype="auto")
    with tempfile.TemporaryDirectory() as scratch:
        classifying(model, enlarged(paths, Path(scratch, "12"), (4000, 3000), 1), arguments.rounds)
        training(model, enlarged(paths[:8], Path(scratch, "24"), (6000, 4000), 6), arguments.rounds)
    starting(arguments.rounds)


if __name__ == "__main__":
    main()
