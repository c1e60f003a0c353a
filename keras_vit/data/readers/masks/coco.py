"""Masks as the polygons and the run lengths of COCO's annotations."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as coco_masks

from keras_vit.config import note
from keras_vit.data.dataset import Dataset
from keras_vit.data.readers import coco_index
from keras_vit.data.readers.ledger import Ledger
from keras_vit.data.readers.masks import examples, legend
from keras_vit.data.readers.masks.legend import Legend
from keras_vit.images import label_maps, limits


@dataclasses.dataclass(frozen=True, eq=False)
class _Shapes:
    """An image's objects, each a class with its "segmentation"."""

    name: str
    photo: str
    size: tuple[int, int] | None
    shapes: list[tuple[int, Any]] = dataclasses.field(repr=False)

    def content(self) -> bytes:
        return json.dumps([self.size, self.shapes]).encode()

    def draw(self) -> np.ndarray:
        """Smaller objects lie on larger ones, so that none is hidden."""
        height, width = self.size or label_maps.upright_size(self.photo)
        if height * width > limits.PIXELS.value:
            raise limits.PIXELS.error(self.name)
        encoded = [(label, _encoded(shape, height, width)) for label, shape in self.shapes]
        classes = np.zeros((height, width), "uint8", order="F")
        for label, runs in sorted(encoded, key=lambda item: -int(coco_masks.area(item[1]))):
            classes[coco_masks.decode(runs) > 0] = label
        return np.ascontiguousarray(classes)


def _encoded(shape: Any, height: int, width: int) -> Any:
    """Returns compressed run lengths. pycocotools checks little, and may crash on bad input."""
    if not shape:
        raise ValueError("an object has no outline, only a box")
    if isinstance(shape, list):
        polygons = [np.asarray(x, float).ravel() for x in (shape if np.ndim(shape[0]) else [shape])]
        if any(len(x) % 2 or not (np.abs(x) <= 4 * max(height, width)).all() for x in polygons):
            raise ValueError("a polygon is not pairs of coordinates near its image")
        # Fewer than three points enclose nothing, and two would be taken for a box.
        drawn = [x.tolist() for x in polygons if len(x) >= 6] or [[0.0] * 6]
        return coco_masks.merge(coco_masks.frPyObjects(drawn, height, width))
    counts = shape["counts"]
    if list(shape["size"]) == [height, width]:
        if isinstance(counts, list) and min(counts) >= 0 and sum(counts) == height * width:
            return coco_masks.frPyObjects(shape, height, width)
        again = coco_masks.encode(coco_masks.decode(shape)) if isinstance(counts, str) else None
        if again and again["counts"].decode() == counts:
            return shape
    raise ValueError(f"an object's run lengths do not fill its image's {width}x{height} pixels")


def load(paths: list[str], ledger: Ledger, named: Legend | None, skip_corrupt: bool) -> Dataset:
    """Opens the images that these files list. One without an annotation is all background."""
    index = coco_index.read(paths, ledger)
    annotations = (x for entry in index.images.values() for x in entry.annotations)
    if index.images and not any(annotation.get("segmentation") for annotation in annotations):
        raise ValueError(f"{paths[0]} has only boxes, and no polygons or run lengths for masks.")
    classes, labels = legend.for_objects(index.categories, named, paths[0])
    found = {}
    for path, entry in index.images.items():
        shapes = [(labels[x["name"]], x.get("segmentation")) for x in entry.annotations]
        name = f"the mask of {ledger.name(path)} in {ledger.name(entry.source)}"
        found[path] = examples.Example([_Shapes(name, path, entry.size, shapes)], entry.split)
    note("The masks are drawn from COCO's annotations, with smaller objects on top.")
    dataset = examples.load(ledger.root or Path(), found, index.missing, classes, skip_corrupt)
    ledger.leave_out("unfit images", dataset.skipped)
    ledger.use("images", found)
    ledger.leave_out("images that the annotations do not list", ledger.images)
    return dataset
