"""A progress bar that appears only on long work, and only where someone is watching."""

import contextlib
import sys
import time
from collections.abc import Iterable, Iterator, Sized
from typing import TypeVar

import keras

Item = TypeVar("Item")
_PATIENCE = 3  # Seconds.


def with_progress(images: Iterable[Item]) -> Iterator[Item]:
    """Yields the images, and counts them in a terminal or a notebook."""
    in_notebook = "ipykernel" in sys.modules
    if not isinstance(images, Sized) or not (in_notebook or sys.stderr.isatty()):
        yield from images
        return
    bar, start = keras.utils.Progbar(len(images), unit_name="image"), time.monotonic()
    for count, image in enumerate(images, 1):
        yield image
        if time.monotonic() - start > _PATIENCE:
            with contextlib.redirect_stdout(sys.stdout if in_notebook else sys.stderr):
                bar.update(count)
