"""Mean IoU on large images: shrunk, in tiles, and by default.

    python benchmarks/tiles.py RUN CAMVID_FOLDER [--shrink N]

The images are CamVid's validation frames, enlarged or laid side by side.
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.metrics import jaccard_score

from keras_vit import ViT

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run", help="a model that was trained on CamVid")
parser.add_argument("camvid", type=Path)
parser.add_argument("--shrink", type=int, default=1, help="divides the enlarged frames' sides")
arguments = parser.parse_args()

images, masks = (
    [Image.open(path) for path in sorted((arguments.camvid / "validation" / kind).iterdir())]
    for kind in ("images", "masks")
)


def enlarged(frames: list[Image.Image], size: tuple[int, int], method: int) -> list[np.ndarray]:
    return [np.array(frame.resize(size, method)) for frame in frames]


def mosaic(frames: list[Image.Image]) -> list[np.ndarray]:
    return [np.vstack([np.hstack(frames[:96:6][start : start + 4]) for start in (0, 4, 8, 12)])]


medium, large = (
    (w // arguments.shrink, h // arguments.shrink) for w, h in ((960, 720), (2352, 1792))
)
cases = {
    f"{len(images[chosen])} frames at {size[0]}x{size[1]}": (
        enlarged(images[chosen], size, Image.Resampling.BICUBIC),
        enlarged(masks[chosen], size, Image.Resampling.NEAREST),
    )
    for chosen, size in ((slice(5, None, 34), medium), (slice(50, 51), large))
}
cases["16 frames side by side"] = mosaic(images), mosaic(masks)
model = ViT.from_preset(arguments.run)
for name, (photos, truths) in cases.items():
    truth = np.concatenate(truths, axis=None)
    for tiles in (False, True, None):
        said = np.concatenate(model.segment(photos, tiles=tiles), axis=None)
        score = jaccard_score(truth[truth != 255], said[truth != 255], average="macro")
        print(f"{name}, tiles={tiles}: {score:.3f}")
