"""Finds the masks in a data set of photos, so that none is taken for a photo."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping

from keras_vit.data.readers.ledger import Parts
from keras_vit.data.readers.masks import appearance, pairing, places

_ENDING = re.compile(r"[ _.-]([^\W\d_]+)(?:[ _.-]?\d+)?$")


def masks(images: Mapping[str, Parts]) -> dict[str, Parts]:
    """Returns those of the images that are masks. A class may be called "mask", though."""
    found = _beside_photos(images) | _in_folders(images)
    return {path: parts for path, parts in images.items() if path in found} if found else {}


def _beside_photos(images: Mapping[str, Parts]) -> set[str]:
    """Finds 1_mask.png beside 1.jpg by its name, and 1.png or 1_lesion.png by its pixels."""
    by_stem = defaultdict(list)
    for path in images:
        by_stem[path.rpartition(".")[0]].append(path)
    kinds = defaultdict[str, list[tuple[str, str]]](list)
    for stem, paths in by_stem.items():
        ending = _ENDING.search(stem, stem.rfind(os.sep))
        if ending and (photos := by_stem.get(stem[: ending.start()])):
            kinds[ending[1].lower()] += [(photos[0], path) for path in paths]
        elif stem and len(paths) == 2:
            for photo, path in (paths, paths[::-1]):
                kinds[path[len(stem) :].lower()].append((photo, path))
    found = set[str]()
    for kind, pairs in kinds.items():
        if re.fullmatch(places.MARKINGS, kind) or (pairs[1:] and appearance.look_like_masks(pairs)):
            found.update(path for _, path in pairs)
    return found


def _in_folders(images: Mapping[str, Parts]) -> set[str]:
    """Finds a folder of masks by lying beside one of images, or else by its pixels."""
    folders = {parts[:-1] for parts in images.values()}
    tops = {x[: depth + 1] for x in folders for depth in range(len(x))}
    named = {top for top in tops if places.folder_named(top[-1]).kind == "masks"}
    if not named:
        return set()
    beside = {x[:-1] for x in tops if re.fullmatch("(?i)(?:jpeg)?(?:images?|imgs?)", x[-1])}
    certain = {x for x in named if x[:-1] in beside and places.folder_named(x[-1]).is_plain}

    def under(wanted: set[Parts]) -> set[str]:
        own = {x for x in folders if any(x[: depth + 1] in wanted for depth in range(len(x)))}
        return {path for path, parts in images.items() if parts[:-1] in own}

    found, every = under(certain), places.places_of(images)
    for name in sorted({top[-1] for top in named - certain}):
        own = under({top for top in named if top[-1] == name}) - found
        photos = {path: place for path, place in every.items() if path not in own}
        matches = pairing.match(photos, {path: every[path] for path in every if path in own})
        pairs = [(match.photos[-1], path) for path, match in matches.items()]
        if 2 * len(pairs) > len(own) and appearance.look_like_masks(pairs):
            found |= own
    return found
