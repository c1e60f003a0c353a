"""Images in files."""

import os
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from keras_vit.backend import Tensor, tf
from keras_vit.config import ModelConfig
from keras_vit.data import decoding, names
from keras_vit.data.sources.base import HASH, ImageSource, Record, captured
from keras_vit.data.sources.photo_cache import PhotoCache, least_kept_bytes
from keras_vit.images import Range, as_pixels, hashing, ranges


class FileForm(NamedTuple):
    """How a file decodes. `is_plain` marks a JPEG that TensorFlow reads just as Pillow does."""

    is_plain: bool = False
    bands: int = 3
    has_alpha: bool = False
    is_float: bool = False
    is_deep: bool = False
    has_spare_bytes: bool = False


class FileInfo(NamedTuple):
    """What a scan found of a file. The stamp is its size and its times.

    Only a deep image and one of floats have `extremes`: their lowest and highest values.
    """

    form: FileForm
    stamp: str
    digest: int
    perceptual: str  # The perceptual hash, in hexadecimal.
    extremes: Range | None = None


class ImageFiles(ImageSource):
    """Image files, each with what the scan found of it."""

    paths: list[str]

    def __init__(self, paths: Sequence[str], infos: Sequence[FileInfo]) -> None:
        self.paths, self.infos = list(paths), list(infos)
        self.forms = [info.form for info in infos]
        self.cache = PhotoCache()
        bands = {form.bands for form in set(self.forms)} - {1}
        if len(bands) == 1:
            self.channels = bands.pop()
        else:
            self.channels = 3 if bands else 1

    def __len__(self) -> int:
        return len(self.paths)

    def at(self, indices: np.ndarray) -> "ImageFiles":
        files = ImageFiles([self.paths[i] for i in indices], [self.infos[i] for i in indices])
        files.shared_range, files.cache = self.shared_range, self.cache
        return files

    def read(self, record: Record, window: decoding.Window) -> Tensor:
        paths = captured([os.fsencode(path) for path in self.paths])
        sizes = np.array([int(info.stamp.partition(" ")[0]) for info in self.infos])
        index, forms, reduction = record["index"], set(self.forms), window.reduction
        path, size = tf.gather(paths, index), tf.gather(captured(sizes), index)
        is_plain = tf.gather(captured(np.array([form.is_plain for form in self.forms])), index)
        is_float = any(form.is_float for form in forms)

        def decode(window: decoding.Window) -> Tensor:
            def in_tensorflow() -> Tensor:
                image = decoding.decode_jpeg(decoding.read_jpeg(path, size), window)
                return tf.cast(image, tf.float32) if is_float else image

            def in_python() -> Tensor:
                return decoding.decode_in_python(
                    path, window, self.rescale, True, self.channels, is_float
                )

            if not any(form.is_plain for form in forms):
                return in_python()
            if all(form.is_plain for form in forms):
                return in_tensorflow()
            return tf.cond(is_plain, in_tensorflow, in_python)

        if reduction is None or is_float or self.rescale:
            return decode(window)
        least_bytes = least_kept_bytes(reduction.side, len(self), window.box is not None)
        if sizes.max() < least_bytes:
            return decode(window)

        def from_cache() -> Tensor:
            whole = decoding.Window(least=window.least)
            version = (reduction.version, self.channels)
            image = self.cache.kept(path, version, lambda: reduction.apply(decode(whole)))
            return decoding.crop(tf.ensure_shape(image, (None, None, self.channels)), window)

        return tf.cond(size >= least_bytes, from_cache, lambda: decode(window))

    def undecoded(self) -> list[str]:
        return self.paths

    def extremes(self, of_floats: bool) -> Range | None:
        chosen = (info.extremes for info in self.infos if info.form.is_deep != of_floats)
        return ranges.overall(filter(None, chosen))

    def for_model(self, config: ModelConfig) -> Self:
        for form, path in dict(zip(self.forms, self.paths, strict=True)).items():
            if form.bands != config.channels:  # One that does not fit fails now, and by its name.
                as_pixels(path, config.channels, check=False)
        files = super().for_model(config)
        files.channels = 3 if any(form.is_plain for form in self.forms) else config.channels
        return files

    def digests(self) -> list[int]:
        """Returns the digest of each file's content."""
        return [info.digest for info in self.infos]

    def hashes(self) -> np.ndarray:
        hashes = np.empty(len(self), HASH)
        hashes["digest"] = np.array(self.digests(), "<u8")
        perceptual = bytes.fromhex("".join(info.perceptual for info in self.infos))
        hashes["perceptual"] = np.frombuffer(perceptual, "i1").reshape(-1, hashing.HASH_BYTES)
        return hashes

    def identity(self) -> bytes:
        return os.fsencode(names.normal("/".join(map(os.path.basename, self.paths))))

    def content(self) -> bytes:
        return np.array(self.digests(), "<u8").tobytes()
