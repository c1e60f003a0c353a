"""How well duplicates are kept on one side of a split, and how long finding them takes.

    python benchmarks/duplicates.py leak TILES_CSV
    python benchmarks/duplicates.py joined FOLDER [--count 2000]
    python benchmarks/duplicates.py time FOLDER [--count 200000]

`leak` reads a table of `file`, `label` and `tile`, and counts the validation photos whose tile is
in training too, over 20 seeds. `joined` takes evenly spaced images of a folder, counts those that
are joined to another, and then plants altered copies. Both also try plain 16×16 thumbnails. `time`
searches turned and cropped images of a folder, of which a tenth are altered copies.
"""

import argparse
import io
import os
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
from PIL import Image, ImageEnhance

from keras_vit import data
from keras_vit.data import duplicates, holdout

ALTERATIONS = {
    "re-saved": lambda image: image,
    "resized": lambda image: image.resize((image.width * 3 // 4, image.height * 3 // 4)),
    "brighter": lambda image: ImageEnhance.Brightness(image).enhance(1.4),
    "darker": lambda image: image.point(lambda level: 204 * (level / 255) ** 1.5),
}


def altered(image: Image.Image, name: str) -> np.ndarray:
    ALTERATIONS[name](image).save(file := io.BytesIO(), "JPEG", quality=60)
    return np.array(Image.open(file))


def hashes_of(images: list[np.ndarray]) -> np.ndarray:
    return data.hashes_of(data.ImageArray(image[None]) for image in images)


def by_thumbnails(paths: list[str]) -> np.ndarray:
    """Joins images whose grey thumbnails have a correlation above 0.98."""
    thumbnails = [np.ravel(Image.open(path).convert("L").resize((16, 16))) for path in paths]
    return duplicates.components(len(paths), *np.nonzero(np.corrcoef(thumbnails) > 0.98))


def leak(table: Path) -> None:
    frame = pd.read_csv(table)
    rows = frame[["file", "label"]]
    whole = data.load(rows, images=table.parent, validation_fraction=0).train
    tiles = frame["tile"].to_numpy()
    methods = {"nothing": None, "thumbnails": by_thumbnails(whole.paths)}
    for name, units in (methods | {"hashes": holdout.units_of(whole)}).items():
        draws = [holdout.draw(whole, units, 0.1, seed) for seed in range(20)]
        leaks = np.concatenate([np.isin(tiles[held], tiles[~held]) for held in draws])
        print(f"{name}: {leaks.mean():.1%} of {len(leaks) / 20:.0f} validation photos leak")


def joined(paths: list[str]) -> None:
    files = data.from_files(paths)
    units = duplicates.merge_similar(np.arange(len(paths)), files.hashes(), len(paths))[0]
    for name, numbers in (("thumbnails", by_thumbnails(paths)), ("hashes", units)):
        print(f"{name}: {(np.bincount(numbers)[numbers] > 1).sum()} of {len(paths):,} are joined")
    for members in duplicates.duplicate_sets(files.hashes())[:10]:
        print("duplicates:", *(paths[index] for index in members))
    for name in ALTERATIONS:
        copies = hashes_of([altered(Image.open(path).convert("RGB"), name) for path in paths])
        print(f"{name}: {duplicates.duplicates_of(copies, files.hashes()).mean():.1%} are found")


def timed(paths: list[str], count: int) -> None:
    rng, originals, copies = np.random.default_rng(0), [], []
    for index in range(count * 9 // 10):
        turn, place = divmod(index, len(paths))
        image = Image.open(paths[place]).convert("RGB").rotate(90 * turn)
        box = np.array([0, 0, *image.size]) + rng.integers(0, 3, 4) * [1, 1, -1, -1]
        originals.append(hashes_of([np.array(image := image.crop(tuple(box)))]))
        if index % 9 == 0:
            copies.append(hashes_of([altered(image, rng.choice(list(ALTERATIONS)))]))
    for share in (8, 4, 2, 1):
        parts = [np.concatenate(x[: len(x) // share]) for x in (originals, copies)]
        hashes, start = np.concatenate(parts), time.process_time()
        units = duplicates.merge_similar(np.arange(len(hashes)), hashes, len(hashes))[0]
        seconds, planted = time.process_time() - start, units[len(parts[0]) :]
        found = np.mean(planted == units[: len(parts[0]) : 9][: len(planted)])
        print(f"{len(hashes):,} images: {seconds:.1f} s, and {found:.1%} of the copies are joined")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("job", choices=["leak", "joined", "time"])
parser.add_argument("source", type=lambda name: Path(name).absolute())
parser.add_argument("--count", type=int)
arguments = parser.parse_args()
if arguments.job == "leak":
    leak(arguments.source)
else:
    found = list(data.image_sources(arguments.source))
    if arguments.job == "joined":
        joined([found[index] for index in data.even_spread(len(found), arguments.count or 2000)])
    else:
        with (
            tempfile.TemporaryDirectory() as empty,
            mock.patch.dict(os.environ, KERAS_VIT_CACHE=empty),
        ):
            timed(found, arguments.count or 200_000)
