"""The folder that `predict --output` fills with masks and overlays."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from keras_vit import outputs, plotting
from keras_vit.cli.image_folder import ImageFolder, figure_for
from keras_vit.images import label_maps


class MaskFolder(ImageFolder):
    """For NAME.jpg it gets NAME.png, a palette PNG of class indices, and NAME_overlay.png.

    The images in a folder keep their subfolders. `classes.txt` names the indices.
    """

    def __init__(self, path: str, class_names: Sequence[str], sources: Sequence[str]) -> None:
        super().__init__(path, sources)
        self.class_names = class_names
        self.has_class_file = False

    def add(self, image: str, pixels: np.ndarray, mask: np.ndarray) -> dict[str, str]:
        """Writes an image's two files, and returns their paths."""
        files = self.files_for(image, mask=".png", overlay="_overlay.png")
        if not self.has_class_file:
            lines = (" ".join(name.split()) + "\n" for name in self.class_names)
            outputs.write_text(self.path / "classes.txt", "".join(lines))
            self.has_class_file = True
        picture = Image.fromarray(mask)
        picture.putpalette(plotting.palette(self.class_names).tobytes())
        outputs.write(files["mask"], picture.save)

        figure, step = figure_for(pixels, margin=2)
        plotting.show_mask(figure.axes[0], pixels[::step, ::step], mask, self.class_names, None)
        plotting.add_legend(figure, self.class_names, label_maps.count_values(mask))
        outputs.write(files["overlay"], figure.savefig)
        return {kind: str(file) for kind, file in files.items()}
