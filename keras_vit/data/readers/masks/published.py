"""The layouts of Pascal VOC, Cityscapes and ADE20K. Each reader returns `None` for any other."""

import contextlib
import os
import re
from collections import Counter
from pathlib import Path

from keras_vit.config import note
from keras_vit.data import names
from keras_vit.data.readers.ledger import Ledger, Parts
from keras_vit.data.readers.masks import appearance, class_tables, legend, places
from keras_vit.data.readers.masks.legend import Legend
from keras_vit.data.readers.masks.paired import Sides
from keras_vit.data.readers.masks.places import Place
from keras_vit.images import IGNORED, label_maps

_VOC_CLASSES = (
    *("background", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair"),
    *("cow", "diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa"),
    *("train", "tvmonitor"),
)
# The classes that the benchmark scores, by their label ids. Its other ids, up to 33, are void.
_CITYSCAPES_CLASSES = {
    **{7: "road", 8: "sidewalk", 11: "building", 12: "wall", 13: "fence", 17: "pole"},
    **{19: "traffic light", 20: "traffic sign", 21: "vegetation", 22: "terrain", 23: "sky"},
    **{24: "person", 25: "rider", 26: "car", 27: "truck", 28: "bus", 31: "train"},
    **{32: "motorcycle", 33: "bicycle"},
}
_CITYSCAPES_FILE = re.compile(r"(.+)_(leftImg8bit|gtFine_labelIds|gtFine_labelTrainIds)\.\w+", re.I)


def _under(files: dict[str, Parts], *folders: str) -> dict[str, Parts]:
    """Returns the files whose paths have all these folders, which are given in lower case."""
    wanted = set(folders)
    return {path: x for path, x in files.items() if wanted <= set(map(str.lower, x[:-1]))}


def voc(ledger: Ledger, named: Legend | None) -> Sides | None:
    """JPEGImages, SegmentationClass and ImageSets/Segmentation, as LabelMe and CVAT write too."""
    photos = _under(ledger.images, "jpegimages")
    masks = _under(ledger.images, "segmentationclasspng")  # Then LabelMe has arrays in the other.
    masks = masks or _under(ledger.images, "segmentationclass")
    if not photos or not masks:
        return None
    note("The layout is that of Pascal VOC.")
    others = {path for path in ledger.images if path not in photos and path not in masks}
    ledger.leave_out("masks of objects, and previews", sorted(others))
    if named is None and re.search(r"VOC20(0[7-9]|1[0-2])\W+SegmentationClass", next(iter(masks))):
        own = legend.beside(Path(next(iter(masks))).parents[1])
        named = own or legend.of_names("Pascal VOC", _VOC_CLASSES)
    found = places.places_of(photos | masks)
    return Sides(
        {x: found[x] for x in photos}, {x: found[x] for x in masks}, named, voc_lists(ledger)
    )


def voc_lists(ledger: Ledger) -> dict[str, Parts] | None:
    """Returns the lists for segmentation, if there are any. Those beside them are for boxes."""
    return _under(ledger.files, "imagesets", "segmentation") or None


def cityscapes(ledger: Ledger, named: Legend | None) -> Sides | None:
    """NAME_leftImg8bit.png with NAME_gtFine_labelIds.png, under train and val."""
    kinds: dict[str, dict[str, Place]] = {}
    for path, parts in ledger.images.items():
        if match := _CITYSCAPES_FILE.fullmatch(parts[-1]):
            place = Place(None, names.split_among(parts[:-1]), (), names.loose(match[1]))
            if "train_extra" not in parts:  # Those have only coarse masks.
                kinds.setdefault(match[2].lower(), {})[path] = place
    photos, by_ids = kinds.get("leftimg8bit"), kinds.get("gtfine_labelids")
    masks = by_ids or kinds.get("gtfine_labeltrainids")
    if not photos or not masks:
        return None
    note("The layout is that of Cityscapes.")
    scored = legend.of_names("Cityscapes", list(_CITYSCAPES_CLASSES.values()))
    if by_ids:
        values = {value: label for label, value in enumerate(_CITYSCAPES_CLASSES)}
        scored = scored._replace(values=values, is_numbered=True)
    # The published masks of the test split are there, but show only void.
    tests = [path for path, place in masks.items() if place.split == "test"]
    if not any(_values_in(path) & scored.values.keys() for path in appearance.sample(tests)):
        ledger.leave_out("test masks that show no class", tests)
        masks = {path: place for path, place in masks.items() if place.split != "test"}
    others = [path for path in ledger.images if path not in photos and path not in masks]
    ledger.leave_out("other kinds of masks and images", others)
    named = named or scored
    if by_ids and named.is_numbered:
        named = named._replace(values=dict.fromkeys(range(34), IGNORED) | named.values)
    return Sides(photos, masks, named)


def _values_in(path: str) -> set[int]:
    with contextlib.suppress(Exception):  # If the split is kept, its check will name the damage.
        return set(label_maps.count_values(label_maps.read(path).values))
    return set()


def ade20k(ledger: Ledger, named: Legend | None) -> Sides | None:
    """The scene parsing benchmark: images and annotations, and objectInfo150.txt."""
    tables = [x for x in ledger.files if os.path.basename(x).lower() == "objectinfo150.txt"]
    photos, masks = _under(ledger.images, "images"), _under(ledger.images, "annotations")
    if not tables or not photos or not masks:
        return None
    note("The layout is that of ADE20K.")
    ledger.leave_out("masks of objects", _under(ledger.images, "annotations_instance"))
    if named is None:
        entries = class_tables.entries_of(Path(tables[0]))
        firsts = [re.split("[,;]", entry.name)[0].strip() for entry in entries]  # Of synonyms.
        counts, classes = Counter(firsts), {"void": 0}
        for first, entry in zip(firsts, entries, strict=True):
            classes[first if counts[first] == 1 else entry.name] = entry.value or 0
        named = legend.given(classes)._replace(source="ADE20K", files=(Path(tables[0]),))
    found = places.places_of(photos | masks)
    return Sides({x: found[x] for x in photos}, {x: found[x] for x in masks}, named)
