"""Images whose colours give their masks, and images whose brightness gives their numbers."""

import numpy as np
from PIL import Image

from tests.helpers import COLOURS

NAMES = list(COLOURS)
PAINTS = np.array(list(COLOURS.values()), "uint8")


def scenes(count, size=(16, 24), cell=4, seed=0, classes=3):
    """Returns images of coloured squares, and each pixel's colour as its class."""
    rows, columns = (-(-side // cell) for side in size)
    coarse = np.random.default_rng(seed).integers(0, classes, (count, rows, columns), "uint8")
    masks = coarse.repeat(cell, 1).repeat(cell, 2)[:, : size[0], : size[1]]
    return PAINTS[masks], masks


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return path


def scene_folder(root, count=4, stored=lambda mask: mask, names=NAMES, **options):
    """Writes images/ and masks/, each mask as `stored` makes it, and returns the masks."""
    images, masks = scenes(count, **options)
    for index, (image, mask) in enumerate(zip(images, masks, strict=True)):
        save(root / f"images/{index:02}.png", image)
        save(root / f"masks/{index:02}.png", stored(mask))
    if names:
        (root / "classes.txt").write_text("\n".join(names))
    return masks


def shades(count, seed=0):
    """Returns flat images, a price near 300,000 from their red, and a fraction from their blue."""
    colours = np.random.default_rng(seed).integers(0, 256, (count, 3), "uint8")
    images = np.broadcast_to(colours[:, None, None], (count, 16, 16, 3)).copy()
    return images, np.stack([280_000 + 150.0 * colours[:, 0], colours[:, 2] / 25_500], axis=1)


def shade_table(root, count=24, seed=0):
    images, targets = shades(count, seed)
    lines = ["file,price,share"]
    for index, (image, (price, share)) in enumerate(zip(images, targets, strict=True)):
        save(root / f"{index:02}.png", image)
        lines.append(f"{index:02}.png,{price},{share}")
    (root / "labels.csv").write_text("\n".join(lines))
    return root / "labels.csv", targets
