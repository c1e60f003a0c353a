"""Text files that name the images of each split, as train.txt and val.txt do."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from keras_vit.config import counted, note, some
from keras_vit.data import names
from keras_vit.data.readers.ledger import Ledger
from keras_vit.data.readers.tables import sheets, split_columns
from keras_vit.data.readers.tables.image_lookup import Files
from keras_vit.images import is_named_as_image

_BOTH = "trainval"  # The training and the validation images together.
_OF_SPLITS = re.compile(r"(?i).*split.*\.(txt|json|ya?ml|mat|pkl|npy)")
_WAY_OUT = (
    'Mend that, pass a DataFrame with a column of splits, or go without by `split_column=""` '
    "(--split-column)."
)


def ignore(ledger: Ledger) -> None:
    """Enters all that may be lists, since the user wants none used."""
    found = [x for x in ledger.files if _split_of(x) or _OF_SPLITS.fullmatch(os.path.basename(x))]
    ledger.leave_out("split lists", found)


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
    unknown: dict[str, list[str]] = {}  # Each list's lines that name none of the images.
    for path, split in sorted(found.items(), key=lambda item: item[1] == _BOTH):
        own, unknown[path] = _read(path, split, files)
        ledger.use("split lists", [path] if own else [])
        for image in own:
            old, source = listed.setdefault(image, (split, path))
            stated = images[image]
            if old != split and (split != _BOTH or old == "test"):
                raise _conflict(ledger, image, path, ledger.name(source))
            if stated not in (None, "train", split) and (split != _BOTH or stated == "test"):
                raise _conflict(ledger, image, path, f"the {stated} folder")

    splits = {image: split or "train" for image, split in images.items()}
    if set(splits.values()) == {"train"} and (unlisted := len(images) - len(listed)):
        _check_nothing_is_missed(ledger, unknown, unlisted)
    splits |= {k: splits[k] if split == _BOTH else split for k, (split, _) in listed.items()}
    if listed:
        sources = sorted(map(ledger.name, {path for _, path in listed.values()}))
        note(f"The splits are those of {some(sources)}.")
    if {split for split, _ in listed.values()} & {"train", _BOTH}:
        kept = {k: split for k, split in splits.items() if k in listed or split != "train"}
        ledger.leave_out("images in no split list", [x for x in splits if x not in kept])
        return kept
    return splits


def of_paths_or_lists(
    ledger: Ledger, images: Collection[str], lists: Collection[str] | None = None
) -> dict[str, str]:
    """As `apply`, for images whose annotations state no splits."""
    stated = split_columns.of_paths(dict.fromkeys(images, ()))
    return apply(ledger, {path: stated.get(path) for path in images}, lists)


def _check_nothing_is_missed(ledger: Ledger, unknown: dict[str, list[str]], unlisted: int) -> None:
    """Refuses lines and files that were not understood, and may be about images with no split."""
    everything = Files(ledger if any(unknown.values()) else ledger.only(()))
    for path, lines in unknown.items():
        if lost := [line for line in lines if not _find(line, None, everything)]:
            raise ValueError(
                f"{path} has lines that name no image, {some(lost, 2)}, and "
                f"{counted(unlisted, 'image', 'are')} in no split list. {_WAY_OUT}"
            )
    if not unknown:
        others = ledger.unexplained(ledger.files)
        others = [path for path in others if _OF_SPLITS.fullmatch(os.path.basename(path))]
        ledger.refuse(others, "splits in a form that cannot be read", _WAY_OUT)


def _conflict(ledger: Ledger, image: str, path: str, other: str) -> ValueError:
    return ValueError(
        f"In {ledger.root}, {ledger.name(image)} is both in {ledger.name(path)} and in {other}. "
        + _WAY_OUT
    )


def _split_of(path: str) -> str | None:
    if not path.lower().endswith(".txt"):
        return None
    stem = Path(path).stem
    return _BOTH if "".join(names.words(stem)) == _BOTH else names.split_in(stem)


def _chosen(ledger: Ledger, paths: Collection[str]) -> dict[str, str]:
    """Returns the split of each list. "val.txt" comes before "cat_val.txt" and "val_aug.txt"."""
    found = {path: split for path in ledger.unexplained(paths) if (split := _split_of(path))}
    stems = {Path(path).stem for path in ledger.images} if found else ()  # Those have boxes.
    exact = {k: x for k, x in found.items() if x == _BOTH or names.split_named(Path(k).stem)}
    taken = set(exact.values())
    return exact | {k: x for k, x in found.items() if x not in taken and Path(k).stem not in stems}


def _read(path: str, split: str, files: Files) -> tuple[list[str], list[str]]:
    """Returns the images that a list names, and its other lines besides comments and a header."""
    found, unknown = [], []
    lines = filter(None, map(str.strip, sheets.text_of(Path(path)).splitlines()))
    for number, line in enumerate(lines):
        fits = _find(line, split, files)
        if fits[1:]:
            raise ValueError(f"{line!r} in {path} fits {some(fits, 2)}. {_WAY_OUT}")
        found += fits
        if not fits and number and not line.startswith("#"):
            unknown.append(line)
    return found, unknown


def _find(line: str, split: str | None, files: Files) -> list[str]:
    for name in _names_in(line):
        if found := files.find(name, (split,)) or files.moved(name, ()):
            return found
    return []


def _names_in(line: str) -> Iterator[str]:
    """Yields what may be the image's name. A mask or a label may follow it, or a label precede."""
    yield line.strip('"')
    ends = [separator.start() for separator in re.finditer(r"[,;\s]+", line)]
    starts = [line[:end].strip('"') for end in reversed(ends[:8])]
    files = [
        x
        for x in (*reversed(starts), line[ends[0] + 1 :] if ends else line)
        if is_named_as_image(x)
    ]
    yield from files
    yield from (os.path.splitext(name)[0] for name in files)  # The images may have been converted.
    yield from starts
