"""The deletion test of the class map: what is left of an answer once its best patches are gone.

    python benchmarks/deletion.py PHOTO_FOLDER [--count 25]

A patch is deleted by giving it the photo's mean colour. Lower is better.
"""

import argparse

import numpy as np
from scipy import special

from keras_vit import ViT, data, inspection

SHARES = (0.1, 0.2, 0.4)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("photos")
parser.add_argument("--count", type=int, default=25)
parser.add_argument("--preset", default="vit_b16")
arguments = parser.parse_args()

model, rng = ViT.from_preset(arguments.preset), np.random.default_rng(0)
split = data.load(arguments.photos, validation_fraction=0).train
split = split.subset(np.linspace(0, len(split) - 1, arguments.count).astype(int))
found: dict[str, list[np.ndarray]] = {"random": [], "rollout": [], "class map": []}
for path, [image] in zip(
    split.paths, data.prepare(split, model, 1).as_numpy_iterator(), strict=True
):
    label = model.predict_on_batch(image[None]).argmax()
    maps = [inspection.attention_rollout(model, path)[0], inspection.class_map(model, path)[0]]
    for name, grid in zip(found, [rng.random(maps[0].shape), *maps], strict=True):
        ranks = np.argsort(np.argsort(-grid, axis=None)).reshape(grid.shape) / grid.size
        ranks = np.kron(ranks, np.ones((model.config.patch_size,) * 2))[..., None]
        damaged = [np.where(ranks < share, image.mean(axis=(0, 1)), image) for share in SHARES]
        logits = model.predict_on_batch(np.stack(damaged, dtype="float32"))
        found[name].append(special.softmax(logits, axis=-1)[:, label])
print(f"The mean probability of the first answer, with {SHARES} of the patches deleted:")
for name, chances in found.items():
    print(f"{name}: {np.mean(chances, axis=0).round(2)}")
