"""Finds the image of an annotation file that is named after it."""

import re
from collections import defaultdict
from collections.abc import Iterable

from keras_vit.config import some
from keras_vit.data import names
from keras_vit.data.readers.ledger import Ledger, Parts
from keras_vit.data.readers.masks import among_photos

# Folders that only say whether they hold the images or their annotations.
_KIND = re.compile(r"(jpeg|png)?_?(images?|imgs?|photos?)|ann(otation|ot)?s?|labels?|xmls?|txts?")


def images_of(paths: Iterable[str], ledger: Ledger) -> dict[str, str]:
    """Returns the image of each of these files that has one."""
    masks = among_photos.masks(ledger.images)
    by_key = defaultdict(list)
    for image, parts in ledger.images.items():
        if image not in masks and not parts[0].lower().startswith("segmentation"):
            for key in _keys(parts):
                by_key[key].append(image)
    found: dict[str, str] = {}
    for path in paths:
        fits = next(filter(None, map(by_key.get, _keys(ledger.files[path]))), [])
        if fits[1:]:
            raise ValueError(f"{path} fits several images: {some(fits, 2)}. Rename or move one.")
        if fits:
            found[path] = fits[0]
    firsts: dict[str, str] = {}
    for path, image in found.items():
        if (first := firsts.setdefault(image, path)) != path:
            raise ValueError(f"{image} has two annotations: {first} and {path}. Remove one.")
    return found


def _keys(parts: Parts) -> list[tuple[str, ...]]:
    """Returns a file's name without its extension: with the folders that tell, and alone."""
    *folders, name = map(names.loose, parts)
    telling = [names.split_named(x) or x for x in folders if not _KIND.fullmatch(x)]
    stem = name.rpartition(".")[0]
    stem = re.sub(r"\.(jpe?g|png)$", "", stem)  # As in 1.jpg.xml.
    return [("in", *telling, stem), ("anywhere", stem)]
