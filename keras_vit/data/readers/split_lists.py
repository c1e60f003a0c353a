"""Text files that name the images of each split, as train.txt and val.txt do."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path

from keras_vit.config import note, some
from keras_vit.data import names
from keras_vit.data.readers.ledger import Ledger
from keras_vit.data.readers.tables import sheets
from keras_vit.data.readers.tables.image_lookup import Files

_BOTH = "trainval"  # The training and the validation images together.
_WAY_OUT = "Mend or remove the lists, or pass a table with a column for the splits."


def apply(
    ledger: Ledger, images: Mapping[str, str | None], lists: Collection[str] | None = None
) -> dict[str, str]:
    """Returns each image's split. Where there is a training list, those in no list are left out.

    Args:
        ledger: It gets an entry for each list, and for the images that are left out.
        images: The split that each image's folder states, if it does.
        lists: Those of the ledger's files that may be the lists. By default, all.
    """
    found = _chosen(ledger, ledger.files if lists is None else lists)
    files = Files(ledger.only(images if found else ()))
    listed: dict[str, tuple[str, str]] = {}  # Each image's split, and the list that has it.
    for path, split in sorted(found.items(), key=lambda item: item[1] == _BOTH):
        own = _images_in(path, split, files)
        ledger.use("split lists", [path] if own else [])
        for image in own:
            old, source = listed.setdefault(image, (split, path))
            stated = images[image]
            if old != split and (split != _BOTH or old == "test"):
                raise _conflict(ledger, image, path, ledger.name(source))
            if stated not in (None, "train", split) and (split != _BOTH or stated == "test"):
                raise _conflict(ledger, image, path, f"the {stated} folder")

    if not listed and not any(images.values()):
        held = [x for x, split in found.items() if split == "validation" and os.path.getsize(x)]
        ledger.refuse(held, "split lists that name none of its images", _WAY_OUT)

    splits = {image: split or "train" for image, split in images.items()}
    splits |= {k: splits[k] if split == _BOTH else split for k, (split, _) in listed.items()}
    if listed:
        sources = sorted(map(ledger.name, {path for _, path in listed.values()}))
        note(f"The splits are those of {some(sources)}.")
    if {split for split, _ in listed.values()} & {"train", _BOTH}:
        unlisted = [x for x in images if x not in listed and splits[x] == "train"]
        ledger.leave_out("images in no split list", unlisted)
        for image in unlisted:
            del splits[image]
    return splits


def _conflict(ledger: Ledger, image: str, path: str, other: str) -> ValueError:
    return ValueError(
        f"In {ledger.root}, {ledger.name(image)} is both in {ledger.name(path)} and in {other}. "
        + _WAY_OUT
    )


def _chosen(ledger: Ledger, paths: Collection[str]) -> dict[str, str]:
    """Returns the split of each list. "val.txt" comes before "cat_val.txt" and "val_aug.txt"."""
    texts = {x: Path(x).stem for x in ledger.unexplained(paths) if x.lower().endswith(".txt")}
    stems = {os.path.splitext(os.path.basename(path))[0] for path in ledger.images} if texts else ()
    exact, longer = {}, defaultdict(list)
    for path, stem in texts.items():
        if "".join(names.words(stem)) == _BOTH:
            exact[path] = _BOTH
        elif split := names.split_named(stem):
            exact[path] = split
        elif (split := names.split_in(stem)) and stem not in stems:
            longer[split].append(path)
    return exact or {path: split for split, own in longer.items() for path in own}


def _images_in(path: str, split: str, files: Files) -> list[str]:
    """Returns those of the images that a list names. A line may go on with a mask or a label."""
    found = []
    for line in filter(None, map(str.strip, sheets.text_of(Path(path)).splitlines())):
        starts = (line, re.split(r"[,;\t]", line)[0], line.split()[0])
        for name in dict.fromkeys(start.strip('"') for start in starts):
            if fits := files.find(name, (split,)) or files.moved(name, ()):
                break
        if fits[1:]:
            raise ValueError(f"{name!r} in {path} fits {some(fits, 2)}. {_WAY_OUT}")
        found += fits
    return found
