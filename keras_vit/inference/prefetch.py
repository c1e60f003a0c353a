"""Decodes and resizes a user's images ahead of the model, in bounded memory."""

import collections
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from keras_vit.config import ModelConfig
from keras_vit.images import as_pixels, each_source, least_side, rescale_for, resize

UNREADABLE = (ValueError, OSError, ImportError)  # The last is for a format that needs an extra.
_THREADS = 4  # Each holds one image at its full size.


def prefetched(
    images: Any, config: ModelConfig, count: int
) -> Iterator[tuple[Any, Future[np.ndarray]]]:
    """Yields each image with a future of its pixels, while the next `count` are being read."""
    rescale = rescale_for(config, images)

    def read(source: Any) -> np.ndarray:
        pixels = as_pixels(source, config.channels, least=least_side(config), rescale=rescale)
        return np.array(resize(pixels, config))  # A crop alone would keep the whole image alive.

    pending = collections.deque[tuple[Any, Future[np.ndarray]]]()
    pool = ThreadPoolExecutor(min(_THREADS, os.cpu_count() or 1))
    try:
        for source in each_source(images):
            if isinstance(source, str | bytes | os.PathLike):
                pending.append((source, pool.submit(read, source)))
            else:  # At once, since a generator may fill the same array with its next frame.
                done = Future[np.ndarray]()
                done.set_result(read(source))
                pending.append((None, done))
            while pending and (len(pending) > count or pending[0][0] is None):
                yield pending.popleft()
        yield from pending
    except BaseException:
        pool.shutdown(cancel_futures=True)
        raise
    pool.shutdown(wait=False)


def readable_batches(
    coming: Iterable[tuple[Any, Future[np.ndarray]]],
    batch_size: int,
    on_error: Callable[[Any, Exception], None],
) -> Iterator[tuple[list[Any], np.ndarray]]:
    """Yields the keys and the pixels of each batch. It reports a bad file, and goes on."""

    def readable() -> Iterator[tuple[Any, np.ndarray]]:
        for key, pixels in coming:
            try:
                yield key, pixels.result()
            except UNREADABLE as error:
                on_error(key, error)

    remaining = readable()
    while batch := list(itertools.islice(remaining, batch_size)):
        keys, images = zip(*batch, strict=True)
        yield list(keys), np.stack(images, dtype="float32")
