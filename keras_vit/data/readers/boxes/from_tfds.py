"""The boxes of a TFDS data set."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_vit.backend import TFDataset, untuned
from keras_vit.config import listed
from keras_vit.data.readers.boxes.annotations import Annotation, Photo, fitted
from keras_vit.data.targets.boxes import Boxes, BoxLists
from keras_vit.images import label_maps

_IGNORED = ("is_crowd", "is_difficult", "is_group_of", "invalid")


class Objects(NamedTuple):
    """The feature that lists an image's objects, and those in it of their boxes and classes."""

    key: str
    box: str
    label: str | None
    class_names: list[str]


def find(tfds: Any, name: str, features: Any, columns: Sequence[str]) -> Objects:
    """Returns the list of objects that the user has named, or else "objects", or the only one."""
    found = {}
    for key in features:
        inner = features[key].feature if isinstance(features[key], tfds.features.Sequence) else None
        if isinstance(inner, tfds.features.FeaturesDict):
            box = [x for x in inner if isinstance(inner[x], tfds.features.BBoxFeature)]
            labels = [x for x in inner if isinstance(inner[x], tfds.features.ClassLabel)]
            label = next((x for x in ("label", "type", "category") if x in labels), None)
            if box:
                class_names = list(inner[label].names) if label else [key.removesuffix("s")]
                found[key] = Objects(key, box[0], label, class_names)
    chosen = list(columns) or (["objects"] if "objects" in found else list(found))
    if len(chosen) != 1 or chosen[0] not in found:
        raise ValueError(
            f"The features of {name} that list boxes are {list(found)}. Name one with "
            "`label_column=` (--label-column)."
            if found
            else f"No feature of {name} lists boxes. It has {list(features)}."
        )
    return found[chosen[0]]


def read(objects: Objects, records: TFDataset, name: str) -> Boxes:
    """Reads a split through. Each record has the encoded "image", and its objects as "label"."""
    annotations, photos = {}, {}
    for index, record in enumerate(untuned(records).as_numpy_iterator()):
        own, key = record["label"], f"image {index}"
        corners = own[objects.box][:, [1, 0, 3, 2]].astype("float64")  # TFDS has y first.
        labels = own[objects.label] if objects.label else np.zeros(len(corners), int)
        is_ignored = np.any([np.zeros(len(labels)), *(own[x] > 0 for x in _IGNORED if x in own)], 0)
        classes = [objects.class_names[label] for label in labels]
        photos[key] = photo = Photo(*label_maps.stored_size(record["image"]))
        # Builders list the corners in either order, and clip them to the image.
        corners = np.sort(corners.reshape(-1, 2, 2), axis=1).reshape(-1, 4)
        annotations[key] = Annotation(name, corners, classes, is_ignored, photo.stored, True)
    lists, faults = fitted(annotations, photos, objects.class_names)
    if faults:
        lines = listed(f"{image}: {fault}" for image, fault in faults.items())
        raise ValueError(f"{name} has boxes that do not fit their images:{lines}")
    sizes = np.array([photo.shown for photo in photos.values()])
    return Boxes(BoxLists(list(lists.values()), sizes), objects.class_names)
