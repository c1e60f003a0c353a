"""A progress bar that appears only on long work, and only where someone is watching."""

import contextlib
import sys
import time
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any, TypeVar

import keras
import numpy as np

Item = TypeVar("Item")
_PATIENCE = 3  # Seconds.


def with_progress(images: Iterable[Item]) -> Iterable[Item]:
    """Returns the images, which in a terminal or a notebook are counted as they are taken."""
    if not isinstance(images, Sized) or not (_in_notebook() or sys.stderr.isatty()):
        return images
    return _Counted(images) if isinstance(images, list | tuple | np.ndarray) else _counting(images)


class _Counted(Sequence[Any]):
    """A list that can still be looked into, as deciding its pixel range needs."""

    def __init__(self, images: Any) -> None:
        self.images = images

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: Any) -> Any:
        return self.images[index]

    def __iter__(self) -> Iterator[Any]:
        return _counting(self.images)


def _counting(images: Any) -> Iterator[Any]:
    bar, start = keras.utils.Progbar(len(images), unit_name="image"), time.monotonic()
    for count, image in enumerate(images, 1):
        yield image
        if time.monotonic() - start > _PATIENCE:
            with contextlib.redirect_stdout(sys.stdout if _in_notebook() else sys.stderr):
                bar.update(count)


def _in_notebook() -> bool:
    return "ipykernel" in sys.modules
