"""A folder in which `predict --output` writes files for each image."""

import itertools
import math
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from keras_vit import outputs, plotting
from keras_vit.data import names
from keras_vit.plotting import Figure

_MAX_DRAWN_SIDE = 1600  # Pixels. A larger photo is subsampled.


class ImageFolder:
    """Files are named after their image. The images in a folder keep their subfolders."""

    def __init__(self, path: str, sources: Sequence[str]) -> None:
        self.path = Path(path).expanduser()
        self.folders = [x for x in map(os.path.expanduser, sources) if os.path.isdir(x)]
        self.taken: set[str] = set()

    def files_for(self, image: str, **endings: str) -> dict[str, Path]:
        """Returns a free path for each ending. Two images such as 1.jpg and 1.png share none."""
        inside = (Path(image).relative_to(x) for x in self.folders if Path(image).is_relative_to(x))
        stem = str(next(inside, Path(Path(image).name)).with_suffix(""))
        for name in itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(2))):
            keys = {names.loose(name + x) for x in endings.values()}  # A disk may ignore case.
            if self.taken.isdisjoint(keys):
                self.taken |= keys
                break
        files = {kind: self.path / (name + ending) for kind, ending in endings.items()}
        outputs.check(files.values())
        return files


def figure_for(pixels: np.ndarray, margin: float = 0) -> tuple[Figure, int]:
    """Returns a figure of an image's shape plus a margin in inches, and the step to sample by."""
    size = pixels.shape[:2]
    height, width = 8 * np.divide(size, max(size))
    figure = plotting.new_figure(max(width + margin, 2), max(height, 2))
    figure.add_subplot()
    return figure, math.ceil(max(size) / _MAX_DRAWN_SIDE)
