"""The folder that `predict --output` fills with masks and overlays."""

import itertools
import math
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from keras_vit import outputs, plotting
from keras_vit.data import names
from keras_vit.images import label_maps

_MAX_OVERLAY_SIDE = 1600  # Pixels. A larger photo is subsampled.


class MaskFolder:
    """For NAME.jpg it gets NAME.png, a palette PNG of class indices, and NAME_overlay.png.

    The images in a folder keep their subfolders. `classes.txt` names the indices.
    """

    def __init__(self, path: str, class_names: Sequence[str], sources: Sequence[str]) -> None:
        self.path, self.class_names = Path(path).expanduser(), class_names
        self.folders = [x for x in map(os.path.expanduser, sources) if os.path.isdir(x)]
        self.taken: set[str] = set()
        self.has_class_file = False

    def add(self, image: str, pixels: np.ndarray, mask: np.ndarray) -> dict[str, str]:
        """Writes an image's two files, and returns their paths."""
        files = self._files_for(image)
        outputs.check(files.values())
        if not self.has_class_file:
            lines = (" ".join(name.split()) + "\n" for name in self.class_names)
            outputs.write_text(self.path / "classes.txt", "".join(lines))
            self.has_class_file = True
        picture = Image.fromarray(mask)
        picture.putpalette(plotting.palette(self.class_names).tobytes())
        outputs.write(files["mask"], picture.save)

        height, width = 8 * np.divide(mask.shape, max(mask.shape))
        figure = plotting.new_figure(width + 2, max(height, 2))
        step = math.ceil(max(mask.shape) / _MAX_OVERLAY_SIDE)
        plotting.show_mask(
            figure.add_subplot(), pixels[::step, ::step], mask, self.class_names, None
        )
        plotting.add_legend(figure, self.class_names, label_maps.count_values(mask))
        outputs.write(files["overlay"], figure.savefig)
        return {kind: str(file) for kind, file in files.items()}

    def _files_for(self, image: str) -> dict[str, Path]:
        """Two images of one name, such as 1.jpg and 1.png, must not share a mask."""
        inside = (Path(image).relative_to(x) for x in self.folders if Path(image).is_relative_to(x))
        stem = str(next(inside, Path(Path(image).name)).with_suffix(""))
        for name in itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(2))):
            files = {"mask": f"{name}.png", "overlay": f"{name}_overlay.png"}
            keys = {names.loose(file) for file in files.values()}  # A disk may ignore case.
            if self.taken.isdisjoint(keys):
                self.taken |= keys
                break
        return {kind: self.path / file for kind, file in files.items()}
