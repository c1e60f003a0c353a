"""Pascal VOC's XML files, one for each image, as LabelImg, CVAT and Roboflow write them too."""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from keras_vit.data import names
from keras_vit.data.readers import split_lists
from keras_vit.data.readers.boxes import pairing
from keras_vit.data.readers.boxes.annotations import Annotation, Labels
from keras_vit.data.readers.ledger import Ledger
from keras_vit.data.readers.tables import listings, sheets
from keras_vit.data.readers.tables.image_lookup import Files


def files_in(ledger: Ledger) -> list[str]:
    """Returns the XML files, if any of them is of this format."""
    paths = [path for path in ledger.files if path.lower().endswith(".xml")]
    return paths if any(map(_is_annotation, paths)) else []


def _is_annotation(path: str) -> bool:
    start = listings.start_of(Path(path)).lower()
    return "<annotation>" in start or "<annotation " in start


def read(paths: list[str], ledger: Ledger) -> Labels:
    """Reads each file. It is of the image of its own name, or else of the one that it names."""
    images, files = pairing.images_of(paths, ledger), Files(ledger)
    annotations, missing, taken = {}, {}, set(images.values())
    for path in paths:
        if path not in images and not _is_annotation(path):
            continue
        try:
            root = ElementTree.fromstring(sheets.text_of(Path(path)).strip())
            annotation = _annotation(root, ledger.name(path))
        except (ElementTree.ParseError, ValueError) as error:
            missing[images.get(path, path)] = f"{ledger.name(path)} cannot be read: {error}"
            continue
        named = [images[path]] if path in images else files.find(_text(root, "filename"), ())
        if len(named) == 1 and (path in images or named[0] not in taken):
            annotations[named[0]] = annotation
            taken.add(named[0])
        else:
            missing[path] = "its image is missing"
        ledger.use("annotations", [path])

    # VOC has other lists for its masks and its people, and beside these, three for each class.
    main = [x for x, parts in ledger.files.items() if "main" in map(str.lower, parts[-2:-1])]
    splits = split_lists.of_paths_or_lists(ledger, annotations, main or None)
    classes = {name for annotation in annotations.values() for name in annotation.classes}
    return Labels(annotations, splits, names.in_order(classes), missing)


def _annotation(root: ElementTree.Element, source: str) -> Annotation:
    for element in root.iter():
        element.tag = element.tag.lower()
    objects = root.findall("object")  # Not the parts inside those, such as a person's hands.
    corners = [
        [_number(item, f"bndbox/{name}") for name in ("xmin", "ymin", "xmax", "ymax")]
        for item in objects
    ]
    classes = [_text(item, "name") for item in objects]
    if "" in classes:
        raise ValueError("an object has no <name>")
    sides = [f"size/{name}" for name in ("height", "width")]
    size = tuple(round(_number(root, side)) if _text(root, side) else 0 for side in sides)
    is_difficult = [_text(item, "difficult").lower() in ("1", "true") for item in objects]
    values = np.array(corners, float).reshape(-1, 4)
    return Annotation(source, values, classes, is_difficult, size if min(size) > 0 else None)


def _text(element: ElementTree.Element, path: str) -> str:
    return (element.findtext(path) or "").strip()


def _number(element: ElementTree.Element, path: str) -> float:
    try:
        return float(np.asarray_chkfinite(_text(element, path).replace(",", "."), float))
    except ValueError:
        raise ValueError(f"{path} is {_text(element, path)!r}, which is no number") from None
