"""The boxes of COCO's annotations."""

import numpy as np

from keras_vit.data.readers import coco_index
from keras_vit.data.readers.boxes.annotations import Annotation, Labels
from keras_vit.data.readers.ledger import Ledger
from keras_vit.images import boxes


def read(paths: list[str], ledger: Ledger) -> Labels:
    """Reads the images that these files list. One without an annotation has no objects."""
    index, annotations = coco_index.read(paths, ledger), {}
    for path, entry in index.images.items():
        objects = entry.annotations
        try:
            values = np.array([x["bbox"] for x in objects], float).reshape(len(objects), 4)
        except (KeyError, TypeError, ValueError):
            raise ValueError(
                f'An annotation of {ledger.name(path)} in {entry.source} has no "bbox" of four '
                "numbers."
            ) from None
        annotations[path] = Annotation(
            ledger.name(entry.source),
            boxes.from_corner_and_size(values),
            [x["name"] for x in objects],
            [x.get("iscrowd") in (1, "1") for x in objects],
            entry.size,
        )
    splits = {path: entry.split for path, entry in index.images.items()}
    return Labels(annotations, splits, index.categories, index.missing)
