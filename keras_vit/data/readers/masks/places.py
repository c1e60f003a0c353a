"""What an image's path says of it: whether it is a photo or a mask, its split and its name."""

import functools
import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from keras_vit.data import names
from keras_vit.data.readers.ledger import Parts

PICTURES = "(?:jpe?g|png|rgb|leftimg)?(?:images?|imgs?|photos?|pictures?|frames?)"
MARKINGS = (
    "(?:masks?|annotations?|annot|anns?|labels?|trimaps?|segs?|segmentations?(?:class|object)?"
    "|gt|groundtruths?)"
)
_KIND = re.compile(rf"(?P<photos>{PICTURES})|(?P<masks>{MARKINGS})")
_SPLIT = r"(?P<split>train(?:ing)?|val(?:id(?:ation)?)?|dev|eval|test(?:ing)?)?(?:set|split|data)?"
_PLAIN_KIND = rf"(?:{_KIND.pattern})?(?:dir|png)?"
_PLAIN_NAMES = re.compile(_SPLIT + _PLAIN_KIND), re.compile(_PLAIN_KIND + _SPLIT)
_SHORT = {"tr": "train", "va": "validation", "te": "test", "ts": "test"}
_NAMED_AS_MASK = re.compile(rf".*[ _.-]{MARKINGS}(?:[ _.-]?\d+)?|masks?[ _.-]*\d.*|.*[ _.-]mask_.+")


class Place(NamedTuple):
    """What a path says."""

    kind: str | None  # "photos" or "masks".
    split: str | None
    folders: tuple[str, ...]  # What their names say besides those two.
    stem: str


class Folder(NamedTuple):
    """What a folder's name says. A plain one, such as "train_masks", says nothing else."""

    kind: str | None
    split: str | None
    rest: str

    @property
    def is_plain(self) -> bool:
        """Whether the name is only a kind, a split or both."""
        return not self.rest


@functools.lru_cache(4096)
def folder_named(name: str) -> Folder:
    """Reads a folder's name. Of several words for photos and masks, the last one counts."""
    words = " ".join(names.words(name)).replace("ground truth", "groundtruth").split()
    for form in _PLAIN_NAMES:
        if (match := form.fullmatch("".join(words))) and any(match.groups()):
            kind = "masks" if match["masks"] else "photos" if match["photos"] else None
            return Folder(kind, names.split_named(match["split"] or ""), "")
    kinds = [match.lastgroup for match in map(_KIND.fullmatch, words) if match]
    short = [_SHORT[word] for word in words if word in _SHORT and kinds]  # As in "imagesTr".
    if short:
        words = [word for word in words if word not in _SHORT]
    rest = [word for word in words if not (_KIND.fullmatch(word) or names.split_named(word))]
    split = names.split_in(name) or next(iter(short), None)
    return Folder(kinds[-1] if kinds else None, split, " ".join(rest) or ("" if short else name))


def is_named_as_mask(stem: str) -> bool:
    """Whether a file is called as "1_mask" or "1_mask_2" is."""
    return bool(_NAMED_AS_MASK.fullmatch(stem))


def place_of(parts: Parts, only_plain_splits: bool = True) -> Place:
    """Reads a path. A plain folder counts for more than one with a longer name."""
    folders = list(map(folder_named, parts[:-1]))
    of_masks = [i for i, folder in enumerate(folders) if folder == ("masks", None, "")]
    for index in of_masks[1:]:  # In masks/label, the second is a class.
        folders[index] = Folder(None, None, names.loose(parts[index]))
    plain = [folder for folder in folders if folder.is_plain]
    kinds = [x.kind for x in plain if x.kind] or [x.kind for x in folders if x.kind][-1:]
    stem = names.loose(os.path.splitext(parts[-1])[0])
    kind = "masks" if "masks" in kinds or is_named_as_mask(stem) else next(iter(kinds), None)
    splits = [x.split for x in (plain if only_plain_splits else folders) if x.split]
    rest = tuple(folder.rest for folder in folders if folder.rest)
    return Place(kind, splits[-1] if splits else None, rest, stem)


def places_of(images: Mapping[str, Parts]) -> dict[str, Place]:
    """Reads a data set's paths.

    A name such as "val2017" is a split only where longer names tell more splits than plain ones
    do, so that "train_station" is none.
    """
    folders = set(map(folder_named, {name for parts in images.values() for name in parts[:-1]}))
    plain = {folder.split for folder in folders if folder.split and folder.is_plain}
    longer = {folder.split for folder in folders if folder.split}
    only_plain = len(plain) > 1 or len(longer) < 2
    return {path: place_of(parts, only_plain) for path, parts in images.items()}


def is_mask(parts: Parts) -> bool:
    """Whether a file's name, or a folder on its path, says that it is a mask."""
    return place_of(parts).kind == "masks"
