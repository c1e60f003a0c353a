"""A shared disk as a host other than the writer sees it: it remembers that a file was absent."""

import errno
import io
import os
import time


def cache_absence(patch, folder, seconds, applies=lambda: True):
    """Makes a name in `folder` stay missing for that long after a look-up has failed."""
    missing_until = {}

    def cached(function):
        def call(path, *arguments, **options):
            name = os.fspath(path) if isinstance(path, str | os.PathLike) else ""
            if not name.startswith(str(folder)) or not applies():
                return function(path, *arguments, **options)
            now = time.monotonic()
            if any(
                now < end and f"{name}/".startswith(f"{x}/") for x, end in missing_until.items()
            ):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name)
            try:
                return function(path, *arguments, **options)
            except FileNotFoundError:
                missing_until[name] = now + seconds
                raise

        return call

    patch.setattr(os, "stat", cached(os.stat))
    patch.setattr(io, "open", cached(io.open))
