"""A progress bar that appears only on long work, and only where someone is watching."""

import sys
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any, TypeVar

import numpy as np
from tqdm import tqdm

Item = TypeVar("Item")
_PATIENCE = 3  # Seconds before the bar appears.


def with_progress(images: Iterable[Item]) -> Iterable[Item]:
    """Returns the images, which in a terminal or a notebook are counted as they are taken."""
    is_watched = "ipykernel" in sys.modules or sys.stderr.isatty()
    if not is_watched or not isinstance(images, Sized):
        return images
    return _Counted(images) if isinstance(images, list | tuple | np.ndarray) else _counting(images)


class _Counted(Sequence[Any]):
    """Can be indexed, unlike tqdm's wrapper, so that the pixel range can be sampled first."""

    def __init__(self, images: Any) -> None:
        self.images = images

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: Any) -> Any:
        return self.images[index]

    def __iter__(self) -> Iterator[Any]:
        return _counting(self.images)


def _counting(images: Any) -> Iterator[Any]:
    yield from tqdm(images, unit="image", delay=_PATIENCE)
