"""Data sets of images with masks: matches the two by name, and checks every mask."""

import hashlib
import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from keras_vit.config import listed, warn
from keras_vit.data import names
from keras_vit.data.dataset import SPLITS, Dataset
from keras_vit.data.readers import layout_checks, legend, mask_classes
from keras_vit.data.readers.legend import Legend
from keras_vit.data.readers.scanning import scan
from keras_vit.data.splits import Split
from keras_vit.data.targets import Masks
from keras_vit.data.targets.mask_stores import MaskFile, MaskFiles
from keras_vit.images import is_named_as_image, label_maps, may_be_image, reading

_SPLIT = r"(?P<split>train(?:ing)?|val(?:id(?:ation)?)?|dev|test(?:ing)?)?(?:set|data)?"
_KIND = (
    rf"(?:(?P<photos>{layout_checks.PICTURES})|(?P<masks>{layout_checks.MARKINGS}))?(?:dir|png)?"
)
_FOLDERS = re.compile(_SPLIT + _KIND), re.compile(_KIND + _SPLIT)
_AFFIX = rf"(?:{layout_checks.MARKINGS}|{layout_checks.PICTURES}|sat|lab|l|m)"
_AFFIXES = re.compile(rf"^{_AFFIX}[ _.-]*(?=\d)|^{_AFFIX}[ _.-]+|[ _.-]+{_AFFIX}$")
_NAMED_AS_MASK = re.compile(rf".*[ _.-]{layout_checks.MARKINGS}")
_LAYOUT = "Put the images in a folder called images, and masks of the same names in masks."

Pair = tuple[str, str]  # An image's path, and its mask's.


class Example(NamedTuple):
    """What is known of an image."""

    mask: str
    split: str
    group: str | None = None


class _Place(NamedTuple):
    """What a file's path says of it."""

    kind: str | None  # "photos" or "masks", if a folder says so.
    split: str
    folders: tuple[str, ...]  # Those that say neither.
    stem: str


def _place(parts: Sequence[str]) -> _Place:
    kind, split, others = None, "train", []
    for folder in parts[:-1]:
        squeezed = layout_checks.squeezed(folder)
        match = next(filter(None, (form.fullmatch(squeezed) for form in _FOLDERS)), None)
        if match is None or not any(match.groups()):
            others.append(names.loose(folder))
            continue
        split = names.split_named(match["split"] or "") or split
        kind = "masks" if match["masks"] else kind or ("photos" if match["photos"] else None)
    stem = names.loose(os.path.splitext(parts[-1])[0])
    if kind != "masks" and _NAMED_AS_MASK.fullmatch(stem):
        kind = "masks"
    return _Place(kind, split, tuple(others), stem)


def is_mask(parts: Sequence[str]) -> bool:
    """Whether a file's name, or a folder on its path, says that it is a mask."""
    return _place(parts).kind == "masks"


def has_masks(root: Path) -> bool:
    """Whether any image in a folder is named or placed as a mask."""
    return any(place.kind == "masks" for place in _places(root).values())


def _places(root: Path) -> dict[str, _Place]:
    images = filter(may_be_image, names.files(root))
    return {path: _place(Path(path).relative_to(root).parts) for path in images}


def from_folder(root: Path, named: Legend | None, skip_corrupt: bool) -> Dataset:
    """Opens a folder in which each image has a mask of its name."""
    places = _places(root)
    masks = {path: place for path, place in places.items() if place.kind == "masks"}
    photos = {path: place for path, place in places.items() if path not in masks}
    if not masks or not photos:
        raise ValueError(f"{root} has no {'images' if masks else 'masks'}. {_LAYOUT}")
    if any(place.kind for place in photos.values()):
        _leave_out(
            photos, [p for p, x in photos.items() if not x.kind], "lie in no folder of images"
        )
    if not any(place.split == "test" for place in masks.values()):
        _leave_out(
            photos,
            [p for p, x in photos.items() if x.split == "test"],
            "are a test split without masks",
        )

    matched = _match(photos, masks)
    if spare := sorted(masks.keys() - set(matched.values())):
        warn(f"{len(spare):,} masks have no image and are left out, such as {spare[0]}.")
    lacking = {path: "it has no mask" for path in photos if path not in matched}
    examples = {path: Example(mask, photos[path].split) for path, mask in matched.items()}
    first = Path(min(masks, key=lambda path: masks[path].split != "train"))
    above = [folder for folder in first.parents if folder.is_relative_to(root)]
    named = named or legend.beside(*reversed(above))
    return load(root, examples, lacking, named, skip_corrupt)


def _leave_out(photos: dict[str, _Place], paths: list[str], why: str) -> None:
    for path in paths:
        del photos[path]
    if paths:
        warn(f"{len(paths):,} images {why} and are left out, such as {paths[0]}.")


def _match(photos: Mapping[str, _Place], masks: Mapping[str, _Place]) -> dict[str, str]:
    """Returns each image's mask: of its very name or else, as with 1_mask.png, of nearly that."""
    matched: dict[str, str] = {}
    for spelling in (str, _without_affixes):
        groups, taken = (
            defaultdict[object, tuple[list[str], ...]](lambda: ([], [])),
            {*matched.values()},
        )
        for side, places in enumerate((photos, masks)):
            for path, place in places.items():
                if path not in matched and path not in taken:
                    groups[place.split, place.folders, spelling(place.stem)][side].append(path)
        for images, found in groups.values():
            if images and found and len(images + found) > 2:
                raise ValueError(
                    "These files share a name, so it is unclear which mask is whose:"
                    + listed(images + found)
                )
            matched.update(zip(images, found, strict=False))
    return {path: matched[path] for path in photos if path in matched}


def _without_affixes(stem: str) -> str:
    """Some tools name the mask of 1.jpg 1.jpg.png."""
    return _AFFIXES.sub("", os.path.splitext(stem)[0] if is_named_as_image(stem) else stem)


def load(
    root: Path,
    examples: Mapping[str, Example],
    faults: dict[str, str],
    named: Legend | None,
    skip_corrupt: bool,
) -> Dataset:
    """Checks the images and their masks. `faults` are the images that are known to be unfit."""
    if faults and not (skip_corrupt and examples):
        raise ValueError(
            f"{len(faults):,} of the images in {root} cannot be used. Mend that, or leave them out "
            "with `skip_corrupt=True` (--skip-corrupt):"
            + listed(f"{path}: {why}" for path, why in list(faults.items())[:50])
        )
    scanned = scan(list(examples), root)
    scanned.unreadable |= faults | dict.fromkeys(scanned.others, "it is not an image")
    scanned.others = []
    scanned.report(root, skip_corrupt)
    pairs = [(path, examples[path].mask) for path in scanned.images]
    masks, class_names, unfit = read_masks(pairs, named, skip_corrupt)

    def split(name: str) -> Split | None:
        own = {path: mask for (path, _), mask in masks.items() if examples[path].split == name}
        groups = [examples[path].group for path in own]
        numbers = np.unique(list(map(str, groups)), return_inverse=True)[1] if any(groups) else None
        targets = Masks(MaskFiles(list(own.values())), class_names)
        return Split(scanned.files(list(own)), targets, groups=numbers) if own else None

    train, validation, test = map(split, SPLITS)
    return Dataset(
        root.name, class_names, train, validation, test, skipped=scanned.unreadable | unfit
    )


class _Examined(NamedTuple):
    digest: int
    size: tuple[int, ...]
    turn: int
    marks: mask_classes.Marks


def _examine(pair: Pair) -> _Examined | str:
    """Returns what a mask holds, or why it is of no use."""
    photo, path = pair
    try:
        content = Path(path).read_bytes()
        mask = label_maps.read(content)
        turn = label_maps.turn_for(mask, photo)
    except Exception as error:  # Each decoder has its own exceptions for damage.
        return reading.why_unreadable(error)
    found = mask_classes.marks_of(mask)
    if len(found.pixels) > 4096:
        return f"it has {len(found.pixels):,} different values, as a photo would"
    size = mask.values.shape[::-1] if turn > 4 else mask.values.shape
    return _Examined(int.from_bytes(hashlib.sha256(content).digest()[:8]), size, turn, found)


def read_masks(
    pairs: Sequence[Pair], named: Legend | None, skip_corrupt: bool
) -> tuple[dict[Pair, MaskFile], list[str], dict[str, str]]:
    """Returns the masks, their class names, and why each image that is left out is."""
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        results = dict(zip(pairs, pool.map(_examine, pairs), strict=True))
    sound = {pair: found for pair, found in results.items() if isinstance(found, _Examined)}
    unfit = {pair: why for pair, why in results.items() if isinstance(why, str)}
    lines = listed(f"{mask}: {why}" for (_, mask), why in list(unfit.items())[:50])
    if not sound or (unfit and not skip_corrupt):
        raise ValueError(
            f"{len(unfit):,} masks cannot be used. Replace them, or leave their images out with "
            f"`skip_corrupt=True` (--skip-corrupt):{lines}"
        )
    if unfit:
        warn(f"{len(unfit):,} masks cannot be used, and their images are left out:{lines}")

    class_names, tables = mask_classes.decide(
        {path: x.marks for (_, path), x in sound.items()}, named
    )
    masks = {}
    for (photo, path), found in sound.items():
        pixels = Counter[int]()
        for value, count in found.marks.pixels.items():
            pixels[tables[path][value]] += count
        masks[photo, path] = MaskFile(
            path, found.digest, found.size, found.turn, tables[path], pixels
        )
    return masks, class_names, {photo: f"{mask}: {why}" for (photo, mask), why in unfit.items()}
