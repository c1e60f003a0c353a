"""The folder for unpacked archives, the results of scans, and embeddings. It is safe to delete."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from platformdirs import user_cache_dir


def root() -> Path:
    """Returns the folder, which may not exist yet."""
    named = os.environ.get("KERAS_VIT_CACHE")
    return Path(named or user_cache_dir("keras_vit")).expanduser().absolute()


def entry(kind: str, *key: object) -> Path:
    """Returns the place in the cache that belongs to a key. Nothing is created."""
    return root() / kind / hashlib.sha256(ascii(key).encode()).hexdigest()[:24]


def stamp_of(path: str) -> str:
    """Returns a file's size and times. The change time catches a copy with the same date."""
    try:
        status = os.stat(path)
    except OSError:
        return "0 absent"
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


@contextlib.contextmanager
def writing(place: Path) -> Iterator[Path]:
    """Yields a path to write to. The file takes its place in the cache only once it is whole."""
    place.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=place.parent) as folder:
        yield (draft := Path(folder, "draft"))
        draft.replace(place)
