"""What `audit` finds of swapped labels and resized copies that are planted in CIFAR-10.

    python benchmarks/auditing.py CIFAR_FOLDER SCRATCH_FOLDER [--seeds 10]
    python benchmarks/auditing.py --memory SCRATCH_FOLDER

The first takes 600 test images, and plants 30 labels and 10 copies anew for each seed. The second
audits 50,000 random images with a small model that has 768 features, and gives its peak memory.
"""

import argparse
import resource
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from keras_vit import ViT, data, evaluation


def planted(cifar: Path, scratch: Path, seed: int, preset: str | None) -> None:
    rng, classes = np.random.default_rng(seed), sorted(x.name for x in (cifar / "test").iterdir())
    files = [x for name in classes for x in sorted((cifar / "test" / name).iterdir())[:60]]
    labels, chosen = np.arange(600) // 60, rng.permutation(600)
    swapped, copied = chosen[:30], chosen[30:40]
    labels[swapped] = (labels[swapped] + rng.integers(1, 10, 30)) % 10
    rows = [(file, classes[label]) for file, label in zip(files, labels, strict=True)]
    for index in copied:
        side, copy = rng.choice([24, 28, 48, 64]), scratch / f"{seed}_{index}.jpg"
        Image.open(files[index]).resize((side, side)).save(copy)
        rows.append((copy, rows[index][1]))
    dataset = data.load(pd.DataFrame(rows, columns=["file", "label"]), validation_fraction=0)
    found = evaluation.audit(dataset, preset)
    hits = {x["image"] for x in found.suspects[:30]} & {str(files[index]) for index in swapped}
    pairs = [{str(files[index]), str(scratch / f"{seed}_{index}.jpg")} for index in copied]
    caught = sum(set(group) in pairs for group in found.duplicates)
    others = len(found.duplicates) - caught
    print(f"seed {seed}: {len(hits)} of 30 labels, {caught} of 10 copies, {others} other groups")


def memory(scratch: Path, count: int) -> None:
    rng = np.random.default_rng(0)
    for index in range(count):
        (folder := scratch / f"photos/{index % 10}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (16, 16, 3), "uint8")).save(folder / f"{index}.png")
    model = ViT(image_size=16, hidden_dim=768, num_layers=1, mlp_dim=8, num_classes=0)
    print(evaluation.audit(scratch / "photos", model, scratch / "audit"))
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folders", type=lambda name: Path(name).absolute(), nargs="+")
parser.add_argument("--seeds", type=int, default=10)
parser.add_argument("--memory", action="store_true")
parser.add_argument("--count", type=int, default=50_000, help="images for --memory")
parser.add_argument("--preset", help="another model than the audit's own")
arguments = parser.parse_args()
arguments.folders[-1].mkdir(parents=True, exist_ok=True)
if arguments.memory:
    memory(*arguments.folders, arguments.count)
else:
    for seed in range(arguments.seeds):
        planted(*arguments.folders, seed, arguments.preset)
