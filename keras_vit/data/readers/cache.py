"""The folder for unpacked archives, the results of scans, and embeddings. It is safe to delete."""

import hashlib
import os
from pathlib import Path

from platformdirs import user_cache_dir


def entry(kind: str, *key: object) -> Path:
    """Returns the place in the cache that belongs to a key. Nothing is created."""
    root = Path(os.environ.get("KERAS_VIT_CACHE") or user_cache_dir("keras_vit")).expanduser()
    return root.absolute() / kind / hashlib.sha256(ascii(key).encode()).hexdigest()[:24]
