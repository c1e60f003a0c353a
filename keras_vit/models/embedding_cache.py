"""Embeds files once. What a model made of a file is kept until either of the two changes."""

import contextlib
import hashlib
import json
import os
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_vit.backend import replicas
from keras_vit.config import headless, warn
from keras_vit.data import cache, stamp_of
from keras_vit.inference import forward, prefetched, readable_batches, with_progress
from keras_vit.models.base import ImageModel, feature_model

_VERSION = 2  # Raise it when an embedding would come out differently.
_BATCH = 16
_TABLE = "CREATE TABLE IF NOT EXISTS images (path PRIMARY KEY, stamp, vector)"


class Embedded(NamedTuple):
    """Each image's features, or else why it cannot be read, by its index."""

    vectors: np.ndarray
    faults: dict[int, Exception]


def embed(model: ImageModel, images: Any, verbose: bool = True) -> Embedded:
    """Embeds a list of paths, with the cache, or any other images that have a length."""
    count, body = len(images), feature_model(model)
    found = Embedded(np.zeros((count, body.output_shape[-1]), "float32"), {})
    shown = with_progress if verbose else lambda images: images
    if not isinstance(images, list):
        for _ in _fill(found, model, range(count), shown(images)):
            pass
        return found

    keys = [os.fsencode(os.path.abspath(path)) for path in images]
    stamps = list(map(stamp_of, images))  # Before reading, in case one changes then.
    with contextlib.closing(_Store(model)) as store:
        new = []
        for index, (key, stamp) in enumerate(zip(keys, stamps, strict=True)):
            if row := store.get(key, stamp):
                found.vectors[index] = np.frombuffer(row[0], "float32")
            else:
                new.append(index)
        for batch in _fill(found, model, new, shown([images[index] for index in new])):
            store.put((keys[i], stamps[i], found.vectors[i].tobytes()) for i in batch)
    return found


def _fill(
    found: Embedded, model: ImageModel, indices: Iterable[int], images: Any
) -> Iterator[Sequence[int]]:
    """Embeds the images into those rows, and yields the rows of each batch that is done."""
    coming = (pixels for _, pixels in prefetched(images, model.config, _BATCH))
    numbered = zip(indices, coming, strict=True)
    for rows, pixels in readable_batches(numbered, _BATCH, found.faults.__setitem__):
        found.vectors[rows] = forward(feature_model(model), pixels, _BATCH, alone=True)
        yield rows


class _Store:
    """One model's SQLite file. It is only a cache, so after a fault the work goes on without it."""

    def __init__(self, model: ImageModel) -> None:
        self.path = cache.entry("embeddings", _VERSION, _identity(model)).with_suffix(".sqlite")
        self.database: sqlite3.Connection | None = None
        with self._giving_up():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.database = sqlite3.connect(self.path, timeout=30)
            self.database.execute(_TABLE)

    def get(self, key: bytes, stamp: str) -> tuple[bytes] | None:
        with self._giving_up():
            query = "SELECT vector FROM images WHERE path = ? AND stamp = ?"
            return self.database.execute(query, (key, stamp)).fetchone() if self.database else None
        return None

    def put(self, rows: Iterable[tuple[Any, ...]]) -> None:
        if self.database:
            with self._giving_up(), self.database:
                self.database.executemany("INSERT OR REPLACE INTO images VALUES (?, ?, ?)", rows)

    def close(self) -> None:
        if self.database:
            self.database.close()
        self.database = None

    @contextlib.contextmanager
    def _giving_up(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            self.close()
            warn(
                f"The embeddings cannot be kept in {self.path} ({error}). Delete that file, or set "
                "KERAS_VIT_CACHE to a folder that can be written to."
            )


def _identity(model: ImageModel) -> str:
    """A digest of the settings and of every weight, since one name may stand for many models."""
    # Without the head, so that a run and an audit of the same photos share their embeddings.
    settings = [headless(model.config).replace(task=None).to_dict(), model.dtype_policy.name]
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode())
    for weight in feature_model(model).weights:
        digest.update(replicas.to_host(weight).tobytes())
    return digest.hexdigest()
