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
        if kind in ("mask", "masks", "gt") or (pairs[1:] and appearance.look_like_masks(pairs)):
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

    found, doubtful = set(), {}  # The latter with the name of their folder of masks.
    for path, parts in images.items():
        above = [parts[: depth + 1] for depth in range(len(parts) - 1)]
        if certain.intersection(above):
            found.add(path)
        elif own := [top for top in above if top in named]:
            doubtful[path] = own[-1][-1]
    every = places.places_of(images) if doubtful else {}
    photos = {path: place for path, place in every.items() if path not in doubtful}
    matches = pairing.match(photos, {path: every[path] for path in doubtful})
    by_name = defaultdict(list)
    for path, name in doubtful.items():
        by_name[name].append(path)
    for paths in by_name.values():
        pairs = [(matches[path].photos[-1], path) for path in paths if path in matches]
        if 2 * len(pairs) > len(paths) and appearance.look_like_masks(pairs):
            found.update(paths)
    return found
