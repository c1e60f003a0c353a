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
    in_all_photos, in_all_masks = _common_words(photos), _common_words(masks)
    for path, place in photos.items():
        by_scope[scope(place)].append(path)
        for spelling in _spellings(place.stem, in_all_photos[place.split]):
            by_name[scope(place), spelling].append(path)
    stems = {(scope(place), place.stem) for place in masks.values()}

    def named_photos(mask: Place) -> list[str]:
        own = scope(mask)
        for start in _beginnings(mask.stem):
            if (own, start) in stems and mask.stem[len(start) + 1 :].isdecimal():
                continue  # Beside the mask "1", "1_2" is that of a photo which is missing.
            for spelling in _spellings(start, in_all_masks[mask.split]):
                if (own, spelling) in by_name:
                    return by_name[own, spelling]
        return []

    matches = {}
    for path, place in masks.items():
        own = scope(place)
        if found := named_photos(place):
            folders = [folder for folder in place.folders if folder not in shared]
            words = _extra_words(place.stem, photos[found[0]].stem)
            matches[path] = Match(found, (*folders, *words))
        elif own[1:] and len(alone := by_scope[own]) == 1:
            has_its_own = (own, photos[alone[0]].stem) in stems
            if not has_its_own:
                matches[path] = Match(alone, ())
    return matches


def _extra_words(mask: str, photo: str) -> list[str]:
    """A number counts a photo's objects, unless it is that of a class or of a copy."""
    known = names.words(photo)
    words = [word for word in names.words(mask) if word not in known and not word.isdecimal()]
    numbered = re.findall(r"(?:class|category)[ _-]?\d+|\(\d+\)$", mask.removeprefix(photo))
    return [*numbered, *words] if mask.startswith(photo) else words


def _folders(places: Places) -> set[str]:
    return {folder for place in places.values() for folder in place.folders}


def _beginnings(stem: str) -> list[str]:
    """Returns "1_mask_2", "1_mask" and "1" for the first of those."""
    ends = [separator.start() for separator in _SEPARATOR.finditer(stem)]
    return [stem, *(stem[:end] for end in reversed(ends))]


def _spellings(stem: str, common: set[str]) -> list[tuple[int, str]]:
    """Numbers a name as it is, without "img_" and the like, and without what all names have."""
    words = [x for x in _SEPARATOR.split(stem) if x not in common and not names.split_named(x)]
    spellings = stem, _ZEROS.sub("", _AFFIXES.sub("", stem)), " ".join(words)
    return [(number, spelling) for number, spelling in enumerate(spellings) if spelling]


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
