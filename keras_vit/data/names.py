"""What the names of files, folders and splits mean, and which files there are."""

import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from keras_vit import outputs
from keras_vit.config import Limit

DEPTH = Limit("KERAS_VIT_MAX_FOLDER_DEPTH", 100, "levels of folders")
FOR_WORKBOOKS = "Save its sheet as CSV, or pass `pandas.read_excel(...)` to `data.load`."
FOR_ARRAYS = "Load them with NumPy, and pass `(images, labels)` to `data.prepare`."

# What macOS, Windows and Synology's file servers leave among photos.
_LITTER = {
    "__macosx",
    "icon\r",
    "thumbs.db",
    "desktop.ini",
    "$recycle.bin",
    "system volume information",
    "@eadir",
}
# The files of a run, a report or a page, by the names that mark such a folder. A copy of one has no
# digests, but its pictures must not become a class. And a model would be slow to digest.
_RESULTS = [
    (
        {"settings.json", "model.keras"},
        r"(settings|metrics|history|sweep|skipped)\.json|model\.keras|(checkpoint|decoder)\.npz"
        r"|(curves|predictions)\.png|report\.html",
    ),
    ({"scaling.json"}, r"scaling\.(json|png)"),
    ({"evaluation.json", "mistakes.png"}, r"evaluation\.json|(confusion|mistakes)\.png"),
    (
        {"index.html", "patches_1.png"},
        r"index\.html|((patches|rollout|class_map|attention|passage)_\d+|filters"
        r"|position_similarity|attention_distance)\.png",
    ),
]
_SPLIT = re.compile(
    r"(?:seg_)?(?:(?P<train>train(?:ing)?)|(?P<validation>val(?:id(?:ation|ate)?)?|dev"
    r"|eval(?:uation)?)|(?P<test>test(?:ing)?))(?:[ _-]?(?:set|split|data|images|labels))?",
    re.IGNORECASE,
)
_INVISIBLE = re.compile("[\ufeff\u200b\u200e\u200f\x1a]")
_AUTOCORRECTED = str.maketrans("‘’“”–—", "''\"\"--")


def normal(name: str) -> str:
    """macOS stores "é" as two characters, where others store one."""
    return unicodedata.normalize("NFC", name)


def visible(text: str) -> str:
    """Drops the differences that cannot be seen, which copying and pasting bring in."""
    return normal(_INVISIBLE.sub("", text).replace("\xa0", " "))


def loose(name: str) -> str:
    """Drops case, and the typography that an editor puts in as one types."""
    return unicodedata.normalize("NFKC", name).translate(_AUTOCORRECTED).casefold()


def split_named(name: str) -> str | None:
    """Returns "train", "validation" or "test" for any usual name of that split."""
    match = _SPLIT.fullmatch(name)
    return match.lastgroup if match else None


def words(name: str) -> list[str]:
    """Returns a name's words and numbers in lower case: "GroundTruth_2" has three."""
    spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", name)
    return re.findall(r"[^\W\d_]+|\d+", loose(spaced))


def split_in(name: str) -> str | None:
    """Returns the one split that a longer name mentions, as "instances_val2017" does."""
    splits = set(map(split_named, words(name))) - {None}
    return splits.pop() if len(splits) == 1 else None


def split_among(folders: Iterable[str]) -> str | None:
    """Returns the split that the innermost of these folders is named after, if any is."""
    return next(filter(None, map(split_named, reversed(list(folders)))), None)


def is_hidden(name: str) -> bool:
    """Whether a file or a folder is ignored without a word."""
    return name.startswith(".") or name.lower() in _LITTER


def entries(folder: str | os.PathLike[str]) -> list[os.DirEntry[str]]:
    """Returns a folder's entries that may be data, in the same order on every system.

    Those are not hidden, not written by this package, and no link back up to a folder above.
    """
    with os.scandir(folder) as listing:
        found = list(listing)
    present = {entry.name for entry in found}
    results = [pattern for signs, pattern in _RESULTS if signs <= present]
    kept = [
        entry
        for entry in found
        if not is_hidden(entry.name)
        and not any(re.fullmatch(pattern, entry.name) for pattern in results)
        and not (outputs.OWN in present and outputs.is_ours(entry))
        and not (entry.is_symlink() and os.path.isdir(entry) and _leads_up(entry))
    ]
    return sorted(kept, key=lambda entry: (normal(entry.name), entry.name))


def _leads_up(link: os.DirEntry[str]) -> bool:
    target = Path(link).resolve()
    return any(above.resolve().is_relative_to(target) for above in Path(link).absolute().parents)


def files(
    folder: str | os.PathLike[str],
    on_error: Callable[[OSError], None] | None = None,
    depth: int = 0,
) -> Iterator[str]:
    """Yields the visible files at any depth. A broken link counts, so that it is reported.

    A folder that cannot be listed is an error, unless `on_error` takes it.
    """
    if depth > DEPTH.value:
        raise DEPTH.error(str(Path(folder).parents[depth - 1]))
    try:
        found = entries(folder)
    except OSError as error:
        if on_error is None:
            raise
        on_error(error)
        return
    for entry in found:
        if entry.is_symlink() and not os.path.exists(entry):
            yield entry.path
        elif entry.is_dir():
            yield from files(entry.path, on_error, depth + 1)
        elif entry.is_file():
            yield entry.path


def folders(folder: str | os.PathLike[str]) -> list[str]:
    """Returns the names of the folders in a folder, without those that hold no file."""
    inner = (entry for entry in entries(folder) if os.path.isdir(entry))
    return [entry.name for entry in inner if any(files(entry.path))]


def in_order(class_names: Iterable[str]) -> list[str]:
    """Sorts classes. Whole numbers go by value, so that class 10 is output 10, not output 2."""
    ordered = sorted(class_names)
    if all(re.fullmatch(r"-?\d{1,18}", name) for name in ordered):
        ordered.sort(key=int)
    return ordered
