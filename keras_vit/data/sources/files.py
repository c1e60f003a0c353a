"""Images in files."""

import os
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from keras_vit.backend import Tensor, tf
from keras_vit.config import ModelConfig
from keras_vit.data import decoding, names
from keras_vit.data.sources.base import ImageSource, Record, captured
from keras_vit.images import Range, as_pixels, ranges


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
    extremes: Range | None = None


class ImageFiles(ImageSource):
    """Image files, each with what the scan found of it."""

    paths: list[str]

    def __init__(self, paths: Sequence[str], infos: Sequence[FileInfo]) -> None:
        self.paths, self.infos = list(paths), list(infos)
        self.forms = [info.form for info in infos]
        bands = {form.bands for form in set(self.forms)} - {1}
        if len(bands) == 1:
            self.channels = bands.pop()
        else:
            self.channels = 3 if bands else 1

    def __len__(self) -> int:
        return len(self.paths)

    def at(self, indices: np.ndarray) -> "ImageFiles":
        files = ImageFiles([self.paths[i] for i in indices], [self.infos[i] for i in indices])
        files.shared_range = self.shared_range
        return files

    def read(self, record: Record, window: decoding.Window) -> Tensor:
        paths = captured([os.fsencode(path) for path in self.paths])
        sizes = captured(np.array([int(info.stamp.partition(" ")[0]) for info in self.infos]))
        is_plain = captured(np.array([form.is_plain for form in self.forms]))
        index, forms = record["index"], set(self.forms)
        path = tf.gather(paths, index)
        is_float = any(form.is_float for form in forms)

        def in_tensorflow() -> Tensor:
            image = decoding.decode_jpeg(decoding.read_jpeg(path, tf.gather(sizes, index)), window)
            return tf.cast(image, tf.float32) if is_float else image

        def in_python() -> Tensor:
            return decoding.decode_in_python(
                path, window, self.rescale, True, self.channels, is_float
            )

        if not any(form.is_plain for form in forms):
            return in_python()
        if all(form.is_plain for form in forms):
            return in_tensorflow()
        return tf.cond(tf.gather(is_plain, index), in_tensorflow, in_python)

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
        return [info.digest for info in self.infos]

    def identity(self) -> bytes:
        return os.fsencode(names.normal("/".join(map(os.path.basename, self.paths))))

    def content(self) -> bytes:
        return np.array(self.digests(), "<u8").tobytes()
