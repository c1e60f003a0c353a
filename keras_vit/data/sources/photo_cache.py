"""Keeps photos in the size that a model needs, so that later passes need not decode them."""

import contextlib
import math
import os
import shutil
import tempfile
import threading
from collections.abc import Callable
from typing import IO, Any

import numpy as np

from keras_vit.backend import Tensor, tf
from keras_vit.config import Limit
from keras_vit.data.readers import cache

BYTES = Limit("KERAS_VIT_MAX_PHOTO_CACHE_BYTES", 8 * 10**9, "bytes")
_KEPT_FREE = 2 * 10**9  # Bytes of the disk.
_NOTHING = np.zeros((0, 0, 0), "uint8")
_FITS_IN_MEMORY = 2 * 10**9  # Bytes that the system's file cache can be expected to hold.


def least_kept_bytes(side: int, count: int, is_cropped: bool) -> int:
    """Returns the size from which each of `count` files is worth keeping with this `side`.

    Reading pixels from a disk beats decoding only if they take under twice the file's bytes.
    From memory it does for any JPEG near the model's size, unless only a crop would be decoded.
    """
    if is_cropped or count * 3 * side**2 > _FITS_IN_MEMORY:
        return 2 * side**2
    return side**2 // 8


class PhotoCache:
    """Pixels in a nameless file, which goes when this object or the process does.

    Nothing is evicted: every pass asks for every photo, so a full cache does best as it is.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._file: IO[bytes] | None = None
        self._places: dict[bytes, tuple[int, tuple[int, ...]]] = {}  # Each offset and shape.
        self._end = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def kept(self, path: Tensor, version: object, compute: Callable[[], Tensor]) -> Tensor:
        """Returns the uint8 pixels that `compute` gives for a file, inside a `tf.data` function.

        `version` holds all besides the file that decides them.
        """
        ending, most = repr(version).encode(), BYTES.value

        def look_up(path: bytes) -> tuple[bytes, np.ndarray]:
            key = b"\0".join((path, cache.stamp_of(os.fsdecode(path)).encode(), ending))
            return key, self._get(key)

        def keep(key: bytes, pixels: np.ndarray) -> np.ndarray:
            with self._lock, contextlib.suppress(OSError):  # It is only a cache.
                if key not in self._places and self._end + pixels.nbytes <= most:
                    self._put(key, pixels)
            return pixels

        key, pixels = tf.numpy_function(look_up, [path], [tf.string, tf.uint8], stateful=False)
        return tf.cond(
            tf.size(pixels) > 0,
            lambda: pixels,
            lambda: tf.numpy_function(keep, [key, compute()], tf.uint8, stateful=False),
        )

    def _get(self, key: bytes) -> np.ndarray:
        with self._lock:
            if key not in self._places or self._file is None:
                return _NOTHING
            offset, shape = self._places[key]
            self._file.seek(offset)
            return np.frombuffer(self._file.read(math.prod(shape)), "uint8").reshape(shape)

    def _put(self, key: bytes, pixels: np.ndarray) -> None:
        folder = cache.root()
        if self._file is None:
            folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        if shutil.disk_usage(folder).free > _KEPT_FREE:
            self._file.seek(self._end)
            if self._file.write(pixels.tobytes()) == pixels.nbytes:
                self._places[key] = (self._end, pixels.shape)
                self._end += pixels.nbytes
