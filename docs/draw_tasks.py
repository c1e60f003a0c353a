"""Draws tasks.png, boxes.png, heat_map.png and mae.png, with real weights."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from keras_vit import MaskedAutoencoder, ViT, data, inspection, plotting, training
from keras_vit.images import boxes

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("samples", type=Path, help="scikit-image's data folder")
parser.add_argument("run", help="a run for detection on BCCD")
parser.add_argument("cells", help="one of BCCD's validation images")
arguments = parser.parse_args()
output = Path(__file__).parent / "images"
cat, coffee = (arguments.samples / name for name in ("chelsea.png", "coffee.png"))

# Normal parts are cut from the left of a photo of gravel. On the right, a coin is laid.
gravel = Image.open(arguments.samples / "gravel.png")
with tempfile.TemporaryDirectory() as folder:
    for top in range(0, 512, 128):
        for left in (0, 128, 256):
            gravel.crop((left, top, left + 128, top + 128)).save(f"{folder}/{top}_{left}.png")
    inspector = training.train("dinov2_s14", data.load(folder, task="anomaly"), verbose=0).model
normal, strange = (gravel.crop((384, top, 512, top + 128)) for top in (128, 256))
coin = Image.open(arguments.samples / "coins.png").crop((304, 16, 366, 74)).resize((26, 26))
is_coin = np.hypot(*np.ogrid[-12.5:13, -12.5:13]) < 11.5
strange.paste(coin, (72, 40), Image.fromarray(is_coin))


def draw_heat_map(ax: plotting.Axes, image: Image.Image, title: str | None = None) -> None:
    [score], threshold = inspector.anomaly_score(image), inspector.anomaly_threshold()
    verdict = f"{score:.2f}: {'anomalous' if score > threshold else 'normal'}"
    plotting.show(ax, np.array(image)[..., None], title or verdict)
    plotting.draw_heat(ax, inspector.anomaly_map(image)[0], threshold)


def draw_boxes(ax: plotting.Axes, title: str | None = None) -> None:
    detector, pixels = ViT.from_preset(arguments.run), data.read_image(arguments.cells)
    [found] = detector.detect(pixels)
    corners = found["boxes"] / boxes.scale_of(pixels.shape)
    plotting.show(ax, pixels, title)
    rows = np.column_stack([corners, found["labels"], found["scores"]])
    plotting.draw_boxes(ax, rows, detector.class_names, has_scores=not title)


figure, axes = plotting.panels(3, 3, 2.4, 2.6)
draw_heat_map(axes[0], normal)
plotting.show(axes[1], np.array(strange)[..., None], "With a coin")
draw_heat_map(axes[2], strange)
figure.savefig(output / "heat_map.png")

figure, [ax] = plotting.panels(1, 1, 5, 3.8)
draw_boxes(ax)
figure.savefig(output / "boxes.png")

figure, classifier = plotting.new_figure(10, 2.9), ViT.from_preset("vit_b16")
axes = figure.subplots(1, 3, width_ratios=(1.5, 4 / 3, 1))
inspection.plot_attention_rollout(classifier, cat, ax=axes[0])
axes[0].set_title(f"Classify and inspect: {classifier.classify(cat)[0][0][0]}", fontsize=10)
draw_boxes(axes[1], "Detect objects")
draw_heat_map(axes[2], strange, "Find anomalies")
figure.savefig(output / "tasks.png")

figure, axes = plotting.panels(6, 6, 1.6, 1.9)
pictures = MaskedAutoencoder.from_preset("mae_b16").reconstruct([cat, coffee])
for index, ax in enumerate(axes):
    plotting.show(
        ax, pictures[index % 3][index // 3], ("Original", "Masked", "Restored")[index % 3]
    )
figure.savefig(output / "mae.png")
