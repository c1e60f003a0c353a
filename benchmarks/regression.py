"""The default recipe for regression, against ridge regression on `embed`.

    python benchmarks/regression.py road CAMVID_FOLDER
    python benchmarks/regression.py tilt PHOTO_FOLDER

"road" is the share of a CamVid frame that is road, measured on its validation drive. "tilt" is an
angle of up to 30 degrees that each photo is turned by, measured on a fifth of the photos.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from common import add_recipe_option
from PIL import Image, ImageOps
from sklearn.linear_model import RidgeCV

from keras_vit import ViT, data, evaluation, training


def road(folder: Path, _: Path) -> pd.DataFrame:
    label = (folder / "classes.txt").read_text().split().index("road")
    rows = []
    for theirs, split in (("train", "train"), ("validation", "test")):
        for image in sorted((folder / theirs / "images").iterdir()):
            mask = np.asarray(Image.open(folder / theirs / "masks" / f"{image.stem}.png"))
            rows.append((image, (mask == label).mean(), split))
    return pd.DataFrame(rows, columns=["file", "target", "split"])


def tilt(folder: Path, scratch: Path) -> pd.DataFrame:
    rng, rows = np.random.default_rng(0), []
    for index, path in enumerate(data.load(folder, validation_fraction=0).train.paths):
        square = ImageOps.fit(Image.fromarray(data.read_image(path)), (320, 320))
        turned = square.rotate(angle := rng.uniform(-30, 30), Image.Resampling.BICUBIC)
        turned.crop((48, 48, 272, 272)).save(scratch / f"{index}.png")  # No empty corner shows.
        rows.append((scratch / f"{index}.png", angle, "train" if index % 5 else "test"))
    return pd.DataFrame(rows, columns=["file", "target", "split"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problem", choices=["road", "tilt"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--preset", default="dinov2_s14")
    parser.add_argument("--image-size", type=int, default=224)
    add_recipe_option(parser)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        frame = globals()[arguments.problem](arguments.folder.absolute(), Path(scratch))
        dataset = data.load(frame, task="regression")
        known, test = dataset.full_train, dataset.test  # Ridge gets the validation images too.
        size = {"image_size": arguments.image_size}

        found = {}
        for name, rule in (("ridge", {}), ("ridge, uncropped", {"crop_fraction": None})):
            encoder = ViT.from_preset(arguments.preset, **size, **rule)
            ridge = RidgeCV(np.logspace(-2, 5, 15)).fit(encoder.embed(known.paths), known.labels)
            said = ridge.predict(encoder.embed(test.paths)).reshape(test.labels.shape)
            found[name] = evaluation.RegressionReport(["target"], test.labels, said)
        start = time.monotonic()
        run = training.train(arguments.preset, dataset, **size, **arguments.recipe, verbose=2)
        found["recipe"] = evaluation.evaluate(run.model, test)
    for name, report in found.items():
        print(f"{name}: MAE {report.mae:.4g}, R² {report.r2:.3f}")
    print(f"the mean: MAE {found['recipe'].per_target[0]['baseline_mae']:.4g}")
    print(f"The recipe took {(time.monotonic() - start) / 60:.1f} minutes.")


if __name__ == "__main__":
    main()
