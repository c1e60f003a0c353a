"""What the commands write of boxes: pictures, and COCO's results."""

import json
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keras_vit import outputs, plotting
from keras_vit.backend import untuned
from keras_vit.cli.image_folder import ImageFolder, figure_for
from keras_vit.config import some
from keras_vit.data import Boxes, Split, class_labels, coco_index, even_spread
from keras_vit.images import boxes
from keras_vit.plotting import Figure

_RESULTS = "detections.json"


def labelled(split: Split) -> Figure:
    """Draws a few images with their boxes."""
    assert isinstance(split.targets, Boxes)
    filled = np.unique(split.targets.store.owners)
    shown = split.subset(filled[even_spread(len(filled), 6)] if len(filled) else [0])
    examples = list(untuned(shown.examples()).as_numpy_iterator())
    figure, axes = plotting.image_panels([x["image"] for x in examples], columns=2, side=4.6)
    for index, (ax, example) in enumerate(zip(axes, examples, strict=True)):
        step, rows = -(-max(example["image"].shape) // 1000), example["label"]
        title = shown.paths and plotting.short(Path(shown.paths[index]).name, 44)
        plotting.show(ax, example["image"][::step, ::step], title or None, fontsize=9)
        plotting.draw_boxes(ax, rows[rows[:, 4] >= 0], split.class_names)
    return figure


class BoxFolder(ImageFolder):
    """For NAME.jpg it gets NAME_boxes.jpg.

    detections.json has every box, however low its score, since average precision needs those.
    """

    def __init__(self, arguments: Namespace, class_names: Sequence[str], threshold: float) -> None:
        super().__init__(arguments.output, arguments.images)
        outputs.check([self.path / _RESULTS])
        self.class_names, self.threshold, self.coco = class_names, threshold, arguments.coco
        self.results: list[str] = []
        self.has_images = False
        self.category_ids: list[Any] = list(range(len(class_names)))
        if self.coco:
            images, categories = coco_index.ids_in(self.coco)
            self.image_ids = {Path(name.replace("\\", "/")).parts: x for name, x in images.items()}
            self.by_name: dict[str, list[Any]] = {}
            for parts, number in self.image_ids.items():
                self.by_name.setdefault(parts[-1], []).append(number)
            places = class_labels.places_by_name(class_names, list(categories))
            if unknown := [
                x for x, place in zip(class_names, places, strict=True) if place is None
            ]:
                raise ValueError(f"{self.coco} lacks the model's classes {some(unknown)}.")
            self.category_ids = [list(categories.values())[place or 0] for place in places]

    def add(self, image: str, pixels: np.ndarray, found: np.ndarray) -> dict[str, str]:
        """Draws an image's boxes, and returns the picture's path."""
        identity = {"image_id": self._image_id(Path(image)), "file_name": image}
        for row in found:
            corner, end = (row[:4] * boxes.scale_of(pixels.shape)).reshape(2, 2)
            label, bbox = int(row[4]), [*corner.tolist(), *(end - corner).tolist()]
            kind = {"category_id": self.category_ids[label], "label": self.class_names[label]}
            self.results.append(json.dumps(identity | kind | {"bbox": bbox, "score": row[5]}))
        file = self.files_for(image, picture="_boxes.jpg")["picture"]
        figure, step = figure_for(pixels)
        plotting.show(figure.axes[0], pixels[::step, ::step])
        confident = found[found[:, 5] >= self.threshold]
        plotting.draw_boxes(figure.axes[0], confident, self.class_names, has_scores=True)
        outputs.write(file, lambda path: figure.savefig(path, pil_kwargs={"quality": 92}))
        self.has_images = True
        return {"picture": str(file)}

    def _image_id(self, image: Path) -> Any:
        if not self.coco:  # COCO's own files are named after their ids.
            return int(image.stem) if image.stem.isdecimal() else image.stem
        parts = image.absolute().parts
        endings = (parts[start:] for start in range(len(parts)))
        listed = [self.image_ids[ending] for ending in endings if ending in self.image_ids][:1]
        if len(listed := listed or self.by_name.get(image.name, [])) != 1:
            raise ValueError(f"{self.coco} does not list {image}, or not just once.")
        return listed[0]

    def close(self) -> None:
        """Writes the results."""
        if self.has_images:
            outputs.write_text(self.path / _RESULTS, "[\n" + ",\n".join(self.results) + "\n]\n")
