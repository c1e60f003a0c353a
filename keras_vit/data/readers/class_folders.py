"""Which folder on an image's path is its split, which is its class, and when that is in doubt."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from keras_vit.config import some
from keras_vit.data import names
from keras_vit.data.readers.ledger import Parts
from keras_vit.data.readers.masks.places import PICTURES, folder_named

AS_THEY_ARE = 'pass `layout="folders"` (--data-layout).'
_PART = re.compile(rf".*{PICTURES}(?:part)?\d+|(?:.*part|batch|chunk|shard)\d+|images?|imgs?")
_SUBJECT = re.compile(r"(?:patient|subject|case|study|video|clip|seq|sequence|fold|scan)\d+")
_OTHER_SPLITS = re.compile(r"trainval|holdout|unlabell?ed")
_FOR_PICTURES = re.compile(r"(?i)docs?|assets?|figures?|figs?|media|static|readme.*")
_BY_TABLE = "If the labels are in a table, pass that file, with `label_column=` (--label-column)"


class Filed(NamedTuple):
    """Where an image is."""

    split: str | None
    label: str  # "" outside the class folders.
    below: Parts  # The folders inside its class's.


def read(root: Path, images: Mapping[str, Parts]) -> dict[str, Filed]:
    """Reads SPLIT/CLASS, CLASS/SPLIT or only CLASS, with any folders inside those."""
    folders = {parts[:-1] for parts in images.values()}
    filed = {}
    for split, own in _by_split(root, folders).items():
        start = 0  # Past the folders that only lie around the classes: train/train, train/images.
        while split and (name := _lone(own.values(), start)):
            if not _is_for_photos(name) and names.split_in(name) != split:
                break
            start += 1
        for folder, rest in own.items():
            label = names.normal(rest[start]) if rest[start:] else ""
            filed[folder] = Filed(split, label, rest[start + 1 :])
    return {path: filed[parts[:-1]] for path, parts in images.items()}


def _by_split(root: Path, folders: set[Parts]) -> dict[str | None, dict[Parts, Parts]]:
    """Returns, by their splits, what is left of the folders' paths to tell the classes."""
    start = 0  # Past the folders that only lie around the data.
    while (name := _lone(folders, start)) and not names.split_named(name):
        if not _is_for_photos(name) and not all(x[start + 1 :] for x in folders if x[start:]):
            break
        start += 1
    splits = _splits_among(root, folders, start)
    depth = start if splits else start + 1
    splits = splits or _splits_among(root, folders, depth, of_classes=True)
    found = defaultdict[str | None, dict[Parts, Parts]](dict)
    for folder in folders:
        name = "".join(folder[depth : depth + 1])
        rest = folder[start:depth] + folder[depth + 1 :] if name in splits else folder[start:]
        found[splits.get(name)][folder] = rest
    return found


def _lone(folders: Iterable[Parts], depth: int) -> str | None:
    """Returns the name of the folder at this depth, if there is just one."""
    found = {folder[depth] for folder in folders if folder[depth:]}
    return found.pop() if len(found) == 1 else None


def _is_for_photos(name: str) -> bool:
    return folder_named(name).kind == "photos" and folder_named(name).is_plain


def _splits_among(
    root: Path, folders: set[Parts], depth: int, of_classes: bool = False
) -> dict[str, str]:
    """Returns the split of each folder at this depth that is one."""
    every = sorted({folder[depth] for folder in folders if folder[depth:]})
    found = {name: split for name in every if (split := names.split_named(name))}
    longer = {x: folder_named(x) for x in every if folder_named(x).split}
    if len({x.rest for x in longer.values()}) == 1 < len({x.split for x in longer.values()}):
        found = {name: folder.split or "" for name, folder in longer.items()}  # As in val2017.
    for_training = [name for name, folder in longer.items() if folder.split == "train"]
    if found and "train" not in found.values() and len(for_training) == 1:  # As in train_aug.
        found[for_training[0]] = "train"
    if of_classes:
        return found if set(found.values()) - {"train"} else {}
    # A lone "train" among other folders is a class, as it is in a set of vehicles.
    is_nested = any(folder[depth + 1 :] and folder[depth] in found for folder in folders)
    is_nested = is_nested and "train" in found.values()
    if not (is_nested or len(found) == len(every) or len(set(found.values())) > 1):
        return {}
    for split, count in Counter(found.values()).items():
        if count > 1:
            twins = [name for name in found if found[name] == split]
            raise ValueError(f"{root} has two {split} folders: {' and '.join(twins[:2])}.")
    return found


def _squeezed(name: str) -> str:
    return "".join(names.words(name))


def pictures(images: Mapping[str, Parts]) -> list[str]:
    """Returns the images in a folder such as "docs", if they are far fewer than another's."""
    counts = Counter(parts[0] for parts in images.values() if parts[1:])
    few = {x for x, count in counts.items() if _FOR_PICTURES.fullmatch(x) and count <= 10}
    least = min((count for name, count in counts.items() if name not in few), default=0)
    return [k for k, parts in images.items() if parts[0] in few and 4 * counts[parts[0]] <= least]


def are_parts(folders: Iterable[str]) -> bool:
    """Whether all these folders are named as the pieces of a download are."""
    return all(_PART.fullmatch(_squeezed(name)) for name in folders)


def check(root: Path, filed: Mapping[str, Filed]) -> None:
    """Refuses folders that may well be something else than classes."""
    inner = defaultdict[str, set[str]](set)
    for place in set(filed.values()):
        inner[place.label].update(place.below[:1])
    labels = sorted(inner.keys() - {""})
    plain = list(map(_squeezed, labels))
    spellings = Counter(map(names.loose, labels))
    like_splits = [x for x in labels if any(map(_is_like_a_split, names.words(x)))]
    contents = Counter(frozenset(own) for own in inner.values() if len(own) > 1)
    shared = [own for own, count in contents.items() if count > 1 and 2 * count >= len(labels)]
    if twins := [label for label in labels if spellings[names.loose(label)] > 1]:
        doubt = f"{some(twins)} differ only in case. Name them alike"
    elif len(labels) < 2:
        return
    elif len(like_splits) > max(1, len(labels) / 2):
        doubt = "they are named like splits. Call splits train, validation and test"
    elif any(map(_PART.fullmatch, plain)) or all(map(_SUBJECT.fullmatch, plain)):
        doubt = f"they are named like parts of a download, or like subjects. {_BY_TABLE}"
    elif nested := [x for x in labels if len(inner[x].intersection(labels) - {x}) > 1]:
        doubt = f"{nested[0]!r} holds folders of the other classes, and may be a copy. Move it away"
    elif shared:
        doubt = (
            f"several of them hold the same folders, {some(sorted(shared[0]))}. If those are the "
            "classes or the splits, arrange them as train/CLASS and test/CLASS"
        )
    elif len(labels) > max(20, len(filed) / 2):
        doubt = f"that would be {len(labels):,} classes for {len(filed):,} images. {_BY_TABLE}"
    else:
        return
    raise ValueError(
        f"The folders {some(labels)} of {root} may not be its classes: {doubt}. If they are the "
        f"classes, {AS_THEY_ARE}"
    )


def _is_like_a_split(word: str) -> bool:
    return bool(names.split_named(word) or _OTHER_SPLITS.fullmatch(word))
