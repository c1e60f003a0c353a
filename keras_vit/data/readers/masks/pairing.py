"""Finds the photo that each mask belongs to, by their names."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from keras_vit.data import names
from keras_vit.data.readers.masks.places import MARKINGS, PICTURES, Place

_AFFIX = rf"(?:{MARKINGS}|{PICTURES}|sat|lab|l|m)"
_AFFIXES = re.compile(rf"^{_AFFIX}[ _.-]*(?=\d)|^{_AFFIX}[ _.-]+|[ _.-]+{_AFFIX}$")
_ZEROS = re.compile(r"(?<!\d)0+(?=\d)")
_SEPARATOR = re.compile(r"[ _.-]+")

Places = Mapping[str, Place]  # By the files' paths.


class Match(NamedTuple):
    """A mask's photo."""

    photos: list[str]  # More than one, if they share a name.
    words: tuple[str, ...]  # What the mask's path says and the photo's does not, such as a class.


def match(photos: Places, masks: Places) -> dict[str, Match]:
    """Returns the photo of each mask that has one.

    The two agree in their split and in the folders that both sides have. The mask has the photo's
    name, perhaps with more after it, unless the photo has those folders to itself.
    """
    shared = _folders(photos) & _folders(masks)
    has_splits = all(any(place.split for place in side.values()) for side in (photos, masks))

    def scope(place: Place) -> tuple[str | None, ...]:
        split = (place.split or "train") if has_splits else None
        return (split, *(folder for folder in place.folders if folder in shared))

    by_name, by_scope = defaultdict(list), defaultdict(list)
    common = _common_words(photos)
    for path, place in photos.items():
        by_scope[scope(place)].append(path)
        for spelling in enumerate(_spellings(place.stem, common[place.split])):
            by_name[scope(place), spelling].append(path)

    common, stems, matches = _common_words(masks), {(scope(x), x.stem) for x in masks.values()}, {}
    for path, place in masks.items():
        own = scope(place)
        keys = (
            (own, spelling)
            for start in _beginnings(place.stem)
            # Beside the mask "1", "1_2" is that of a photo which is missing.
            if not ((own, start) in stems and place.stem[len(start) + 1 :].isdecimal())
            for spelling in enumerate(_spellings(start, common[place.split]))
        )
        if found := next((by_name[key] for key in keys if key[1][1] and key in by_name), None):
            known = names.words(photos[found[0]].stem)
            words = [x for x in names.words(place.stem) if x not in known and not x.isdecimal()]
            folders = [folder for folder in place.folders if folder not in shared]
            matches[path] = Match(found, (*folders, *words))
        elif own[1:] and len(by_scope[own]) == 1:
            is_taken = (own, photos[by_scope[own][0]].stem) in stems
            matches |= {} if is_taken else {path: Match(by_scope[own], ())}
    return matches


def _folders(places: Places) -> set[str]:
    return {folder for place in places.values() for folder in place.folders}


def _beginnings(stem: str) -> list[str]:
    """Returns "1_mask_2", "1_mask" and "1" for the first of those."""
    ends = [separator.start() for separator in _SEPARATOR.finditer(stem)]
    return [stem, *(stem[:end] for end in reversed(ends))]


def _spellings(stem: str, common: set[str]) -> tuple[str, str, str]:
    """Returns a name as it is, without "img_" and the like, and without what all names have."""
    own = (word for word in _SEPARATOR.split(stem) if word not in common)
    own = (word for word in own if not names.split_named(word))
    return stem, _ZEROS.sub("", _AFFIXES.sub("", stem)), " ".join(own)


def _common_words(places: Places) -> Mapping[str | None, set[str]]:
    """Returns the words in all the names of each split, as "manual1" is in "21_manual1"."""
    stems = defaultdict(set)
    for place in places.values():
        stems[place.split].add(place.stem)
    common = defaultdict[str | None, set[str]](set)
    for split, own in stems.items():
        own = own if len(own) > 1 else set.union(*stems.values())
        if len(own) > 1:
            words = set.intersection(*(set(_SEPARATOR.split(stem)) for stem in own))
            common[split] = {word for word in words if not word.isdecimal()}
    return common


def ending(stem: str) -> str:
    """Returns the letters that follow a name's last number, as "_lesion" does in "1_lesion"."""
    return re.split(r"\d", stem)[-1]
