"""What the names of files, folders and splits mean, and which files there are."""

import os
import re
import unicodedata
from collections.abc import Callable, Iterator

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
_SPLIT = re.compile(
    r"(?:seg_)?(?:(?P<train>train(?:ing)?)|(?P<validation>val(?:id(?:ation|ate)?)?|dev)"
    r"|(?P<test>test(?:ing)?))(?:[ _-]?(?:set|data|images|labels))?",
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


def is_hidden(name: str) -> bool:
    """Whether a file or a folder is ignored without a word."""
    return name.startswith(".") or name.lower() in _LITTER


def entries(folder: str | os.PathLike[str]) -> list[os.DirEntry[str]]:
    """Returns a folder's visible entries, in the same order on every system."""
    with os.scandir(folder) as found:
        visible = (entry for entry in found if not is_hidden(entry.name))
        return sorted(visible, key=lambda entry: (normal(entry.name), entry.name))


def files(
    folder: str | os.PathLike[str],
    on_error: Callable[[OSError], None] | None = None,
    above: frozenset[str] = frozenset(),
) -> Iterator[str]:
    """Yields the visible files at any depth. A broken link counts, so that it is reported.

    A folder that cannot be listed is an error, unless `on_error` takes it.
    """
    real = os.path.realpath(folder)
    if real in above:  # A link has led back up.
        return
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
            yield from files(entry.path, on_error, above | {real})
        elif entry.is_file():
            yield entry.path
