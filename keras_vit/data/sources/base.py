"""What the pipeline asks of a split's images, wherever they are stored."""

import abc
import copy
import hashlib
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
from tqdm import tqdm

from keras_vit.backend import Tensor, TFDataset, graph_function, tf
from keras_vit.config import ModelConfig
from keras_vit.data.decoding import Window
from keras_vit.images import Range, Rescale, as_pixels, fixed_rescale, hashing, ranges

# One example before it is decoded. Files and arrays give `{"index": ...}`, and a stream gives
# `{"image": ..., "label": ...}`.
Record = dict[str, Tensor]
# What identifies an image: a digest that its exact copies share, and its perceptual hash.
HASH = np.dtype([("digest", "<u8"), ("perceptual", "i1", hashing.HASH_BYTES)])


class ImageSource(abc.ABC):
    """The images of a split, without their labels."""

    paths: list[str] | None = None
    shared_range: Range | None = None  # The `pixel_range` of the whole data set.
    rescale: Rescale | None = None  # Set by `for_model`, where the stored values need it.
    is_quick_to_hash = True
    _hashes: np.ndarray | None = None

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def at(self, indices: np.ndarray) -> "ImageSource":
        """Returns the images at these indices. A stream needs them sorted, and each once."""

    def records(self, seed: Tensor | None = None) -> TFDataset:
        """Returns one pass over the records, shuffled if there is a seed."""
        if seed is None:
            indices = tf.data.Dataset.range(len(self))
        else:
            indices = tf.data.Dataset.from_tensor_slices(permutation(len(self), seed))
        return tf.data.Dataset.zip({"index": indices})

    def indexed(self) -> "ImageSource":
        """Returns the same images, in records that have an "index" and no sample weight."""
        return self

    @abc.abstractmethod
    def read(self, record: Record, window: Window) -> Tensor:
        """Decodes a record's pixels, `(height, width, channels)`."""

    def decoded(self) -> TFDataset:
        """Returns the images at their own sizes, in stored order."""
        return self.records().map(graph_function(lambda record: self.read(record, Window())))

    @abc.abstractmethod
    def undecoded(self) -> Iterable[Any]:
        """Returns the images as `classify` takes them: paths, bytes or arrays."""

    # Pixel ranges

    def extremes(self, of_floats: bool) -> Range | None:
        """Returns the lowest and highest values of its deep images or its floats, if it has any."""
        return None

    @property
    def pixel_range(self) -> Range | None:
        """The values of black and white in its deep images, if it has any."""
        return self.shared_range or ranges.range_for(filter(None, [self.extremes(False)]))

    def for_model(self, config: ModelConfig) -> Self:
        """Returns the images as this model reads them, or refuses values that it would misread."""
        deep, floats = self.extremes(of_floats=False), self.extremes(of_floats=True)
        if floats:
            ranges.check_floats(floats, config.float_range)
        if deep and config.pixel_range:
            ranges.check_depth(deep, config.pixel_range)
        images = copy.copy(self)
        if deep or (floats and config.float_range not in (None, (0, 255))):
            pixel_range = (config.pixel_range or self.pixel_range) if deep else None
            images.rescale = fixed_rescale(pixel_range, config.float_range)
        return images

    # Digests. Stored runs have recorded `identity` and `content`, so their bytes must not change.

    def hashes(self) -> np.ndarray:
        """Returns each image's `HASH`. The first call may read them all."""
        if self._hashes is None:
            images = self.undecoded()
            # `disable=None` shows the bar only in a terminal.
            bar = tqdm(images, "Hashing images", len(self), delay=1, leave=False, disable=None)
            self._hashes = np.frombuffer(b"".join(map(_hash, bar)), HASH)
        return self._hashes

    def with_hashes_of(self, whole: "ImageSource", indices: np.ndarray) -> Self:
        """Returns these images, which are `whole.at(indices)`, with any hashes that it has."""
        self._hashes = None if whole._hashes is None else whole._hashes[indices]
        return self

    def identity(self) -> bytes:
        """Returns bytes that say cheaply which images these are, such as their files' names."""
        return b""

    @abc.abstractmethod
    def content(self) -> Any:
        """Returns bytes that change when the pixels do."""


def digest_of(content: bytes) -> int:
    """Returns 64 bits that identify a file's content or an array's."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def _hash(image: bytes | np.ndarray) -> bytes:
    if isinstance(image, bytes):
        content, pixels = image, as_pixels(image, check=False, least=hashing.LEAST_SIDE)
    else:
        content, pixels = image.tobytes(), image
    return digest_of(content).to_bytes(8, "little") + hashing.perceptual_hash(pixels)


def permutation(count: int, seed: Tensor) -> Tensor:
    """Returns the indices below `count`, in an order that the seed alone decides."""
    draws = tf.random.stateless_uniform([count], seed, dtype=tf.float64)
    return tf.argsort(draws, stable=True)


def captured(values: Any) -> Tensor:
    """Returns a tensor that stays out of the graph, which tf.data copies many times over."""
    with tf.init_scope(), tf.device("CPU"):
        return tf.constant(values)
