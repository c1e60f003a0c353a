"""Draws the figures of inspection.md from the real `vit_b16`."""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image, ImageOps

from keras_vit import ViT, inspection

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("cat", help="chelsea.png, from scikit-image's data")
parser.add_argument("coffee", help="coffee.png, from the same")
parser.add_argument("photos", type=Path, help="a folder of photos, for the attention distance")
arguments = parser.parse_args()
model, output = ViT.from_preset("vit_b16"), Path(__file__).parent / "images"

figure = Figure(figsize=(11, 2.4), layout="constrained")
for photo, axes in zip(
    (arguments.cat, arguments.coffee),
    figure.subplots(1, 4, width_ratios=(1, 1.5, 1, 1.5)).reshape(2, 2),
    strict=True,
):
    inspection.plot_patches(model, photo, ax=axes[0])
    inspection.plot_attention_rollout(model, photo, ax=axes[1])
figure.savefig(output / "rollout.png")

pair = np.hstack(
    [ImageOps.fit(Image.open(x), (224, 224)) for x in (arguments.cat, arguments.coffee)]
)
wide = model.reconfigure(image_size=(160, 320))
figure = Figure(figsize=(11, 2), layout="constrained")
axes = figure.subplots(1, 3)
inspection.plot_patches(wide, pair, ax=axes[0])
inspection.plot_class_map(wide, pair, "Egyptian cat", ax=axes[1])
inspection.plot_class_map(wide, pair, "espresso", ax=axes[2])
figure.savefig(output / "class_map.png")

photos = sorted(arguments.photos.iterdir())
figure = Figure(figsize=(14, 4.6), layout="constrained")
axes = figure.subplots(1, 3, width_ratios=(0.9, 1.1, 0.9))
inspection.plot_filter_components(model, ax=axes[0])
inspection.plot_position_similarity(model, ax=axes[1])
inspection.plot_attention_distance(model, photos[:: len(photos) // 128][:128], ax=axes[2])
figure.savefig(output / "figure7.png")

inspection.plot_passage(model, arguments.cat).savefig(output / "passage.png")
