"""Fits the boxes that any format states to their images, and makes a data set of them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from keras_vit.config import counted, note, some, warn
from keras_vit.data import names
from keras_vit.data.dataset import SPLITS, Dataset
from keras_vit.data.readers.ledger import Ledger
from keras_vit.data.readers.scanning import scan
from keras_vit.data.splits import Split
from keras_vit.data.targets.boxes import Boxes, BoxLists
from keras_vit.images import boxes, label_maps

EXCESS = 0.05  # A box that leaves its image by this share of a side, or by two pixels, is clipped.
_SAME_SHAPE = 0.02  # The most that rounding changes an aspect ratio by.

Size = tuple[int, ...]


class Annotation(NamedTuple):
    """An image's objects, as a file states them.

    Attributes:
        source: Names that file, for a message.
        corners: `(objects, 4)`: x1, y1, x2 and y2.
        size: The height and the width that the file gives the image, if it does.
        in_fractions: Whether the corners are shares of the image's sides, and not pixels.
    """

    source: str
    corners: np.ndarray
    classes: Sequence[str]
    is_ignored: Sequence[bool]
    size: Size | None = None
    in_fractions: bool = False


class Photo(NamedTuple):
    """An image's height and width as it is stored, and its EXIF orientation."""

    stored: Size
    orientation: int

    @property
    def shown(self) -> Size:
        """The height and width once it is upright."""
        return self.stored[::-1] if self.orientation > 4 else self.stored


class Labels(NamedTuple):
    """What a format's reader has found. All the dicts are by the images' paths.

    Attributes:
        splits: Of the images that are to be used.
        missing: Why each annotation that has no image cannot be used.
    """

    annotations: Mapping[str, Annotation]
    splits: Mapping[str, str]
    class_names: Sequence[str]
    missing: Mapping[str, str]


def dataset_of(labels: Labels, ledger: Ledger, skip_corrupt: bool) -> Dataset:
    """Checks that each image decodes, and that its boxes lie in it."""
    place = ledger.place(labels.splits)
    _check_classes(labels.class_names, str(place))
    scanned = scan(sorted(labels.splits), place)
    scanned.unreadable |= dict.fromkeys(scanned.others, "it is not an image in a known format")
    photos = {path: Photo(*label_maps.stored_size(path)) for path in scanned.images}
    lists, faults = fitted({x: labels.annotations[x] for x in photos}, photos, labels.class_names)
    scanned.images = {path: info for path, info in scanned.images.items() if path in lists}
    if len(faults) > max(len(photos) / 4, 1):  # It is the convention, which no skipping mends.
        path, fault = next(iter(faults.items()))
        raise ValueError(
            f"The boxes of {len(faults):,} of the {len(photos):,} images in {place} do not fit. In "
            f"{ledger.name(path)}, {fault}. Are corners mixed up with widths, or pixels with "
            "fractions, or were the images cropped after they were labelled?"
        )
    scanned.unreadable |= faults | dict(labels.missing)
    scanned.report(place, skip_corrupt)
    if not any(map(len, lists.values())):
        raise ValueError(f"{place} has no image with a box.")
    ledger.leave_out("unfit images", scanned.unreadable)
    ledger.use("images", lists)
    ledger.leave_out("images without annotations", ledger.images)

    def split(name: str) -> Split | None:
        paths = [path for path in lists if labels.splits[path] == name]
        store = BoxLists([lists[x] for x in paths], np.array([photos[x].shown for x in paths]))
        return Split(scanned.files(paths), Boxes(store, labels.class_names)) if paths else None

    train, validation, test = map(split, SPLITS)
    if train and (validation or test):
        seen = {name: 0 for path in train.paths or () for name in labels.annotations[path].classes}
        every = {name: 0 for path in lists for name in labels.annotations[path].classes}
        if unseen := [name for name in every if name not in seen]:
            warn(f"{place} has no training boxes of the classes {some(unseen)}.")
    class_names = list(labels.class_names)
    return Dataset(place.name, class_names, train, validation, test, None, scanned.unreadable)


def _check_classes(class_names: Sequence[str], source: str) -> None:
    spellings = Counter(map(names.loose, class_names))
    if twins := [name for name in class_names if spellings[names.loose(name)] > 1]:
        raise ValueError(f"{source} has classes that differ at most in case: {some(twins)}.")


def fitted(
    annotations: Mapping[str, Annotation], photos: Mapping[str, Photo], class_names: Sequence[str]
) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """Returns each image's boxes on its upright pixels, or else what is wrong with them."""
    every = np.concatenate([np.empty((0, 4)), *(x.corners for x in annotations.values())])
    are_fractions = bool(len(every)) and np.abs(every).max() <= 1 + EXCESS
    if are_fractions and not all(x.in_fractions for x in annotations.values()):
        note("No coordinate is above 1, so they are fractions of the image's sides.")
    turned = {path: photo for path, photo in photos.items() if photo.orientation != 1}
    verdicts = {path: _ignores_exif(annotations[path], photo) for path, photo in turned.items()}
    # A half turn leaves no trace in the size. The tool did there as it did with the other photos.
    ignores_exif = set(verdicts.values()) - {None} == {True}
    if turned:
        how = "as they are stored" if ignores_exif else "upright"
        note(
            f"{counted(len(turned), 'photo', 'are')} turned by EXIF. The boxes lie on the pixels "
            f"{how}."
        )

    index = {name: label for label, name in enumerate(class_names)}
    lists, faults, clipped, dropped = {}, {}, 0, 0
    for path, annotation in annotations.items():
        photo, verdict = photos[path], verdicts.get(path, False)
        is_stored = ignores_exif if verdict is None else verdict
        try:
            size = photo.stored if is_stored else photo.shown
            corners = _as_fractions(annotation, size, are_fractions)
        except ValueError as error:
            faults[path] = f"{error} ({annotation.source})"
            continue
        inside = boxes.upright(corners.clip(0, 1), photo.orientation if is_stored else 1)
        labels = [index[name] for name in annotation.classes]
        rows = np.column_stack([inside, labels, annotation.is_ignored])
        lists[path] = rows[boxes.area(rows) > 0]
        clipped += int((np.abs(corners - 0.5) > 0.5 + 1e-5).any(axis=1).sum())
        dropped += len(rows) - len(lists[path])
    counts = {
        "Boxes without an area, which are dropped": dropped,
        "Boxes that are clipped to their images": clipped,
        "Crowds and difficult objects, which are neither learned nor scored": sum(
            int(rows[:, 5].sum()) for rows in lists.values()
        ),
        "Images without objects, which are kept": sum(not len(x) for x in lists.values()),
    }
    for what, count in counts.items():
        if count:
            note(f"{what}: {count:,}.")
    return lists, faults


def _ignores_exif(annotation: Annotation, photo: Photo) -> bool | None:
    """Whether the boxes lie on the pixels as they are stored, or `None` if nothing tells."""
    sizes = (photo.stored, photo.shown)
    fits = [bool(_is_inside(annotation, size).all()) for size in sizes]
    if fits[0] == fits[1] and annotation.size:
        fits = [_have_one_shape(annotation.size, size) for size in sizes]
    return None if fits[0] == fits[1] else fits[0]


def _have_one_shape(first: Size, second: Size) -> bool:
    return abs(first[0] * second[1] / (first[1] * second[0]) - 1) <= _SAME_SHAPE


def _is_inside(annotation: Annotation, size: Size) -> np.ndarray:
    scale = boxes.scale_of(size)
    pixels = annotation.corners * (scale if annotation.in_fractions else 1)
    return (np.abs(pixels - scale / 2) <= scale / 2 + np.maximum(EXCESS * scale, 2)).all(axis=1)


def _as_fractions(annotation: Annotation, size: Size, are_fractions: bool) -> np.ndarray:
    annotation = annotation._replace(in_fractions=annotation.in_fractions or are_fractions)
    corners, stated = annotation.corners, annotation.size
    if stated and len(corners) and not annotation.in_fractions and sorted(stated) != sorted(size):
        if not _have_one_shape(stated, size):
            raise ValueError(f"its size is {size[1]}x{size[0]}, and not {stated[1]}x{stated[0]}")
        size = stated  # The image has been resized since.
    if (is_reversed := (corners[:, 2:] < corners[:, :2]).any(axis=1)).any():
        raise ValueError(f"the box {_spelled(corners[is_reversed][0])} ends before it begins")
    if not (is_inside := _is_inside(annotation, size)).all():
        limits = "0 to 1" if annotation.in_fractions else f"its {size[1]}x{size[0]} pixels"
        raise ValueError(f"the box {_spelled(corners[~is_inside][0])} lies outside {limits}")
    return corners if annotation.in_fractions else corners / boxes.scale_of(size)


def _spelled(corners: np.ndarray) -> str:
    return "from ({:g}, {:g}) to ({:g}, {:g})".format(*corners)
