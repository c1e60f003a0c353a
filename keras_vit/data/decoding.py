"""Decoding inside tf.data. A JPEG that will be cropped is decoded only where it is kept."""

import dataclasses
import os
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from keras_vit.backend import Tensor, tf
from keras_vit.images import LUMA, Rescale, as_pixels, check_channels, jpeg, ranges, to_uint8


class Reduction(NamedTuple):
    """Shrinks a whole uint8 photo to all that a model can use of it, which may then be kept."""

    version: object  # All that decides the result.
    side: int  # About that of the result.
    apply: Callable[[Tensor], Tensor]


@dataclasses.dataclass(frozen=True)
class Window:
    """What is wanted of an image.

    Attributes:
        box: Maps its shape to the `(top, left, height, width)` to keep, if that is not all.
        least: The shortest side that is needed, so that a large JPEG can be decoded smaller.
        reduction: What may be done to a large photo before the box is cut out.
    """

    box: Callable[[Tensor], Tensor] | None = None
    least: int | None = None
    reduction: Reduction | None = None


# The default method is up to 13 grey levels away from Pillow, which `classify` uses.
_JPEG = {"channels": 3, "dct_method": "INTEGER_ACCURATE"}


def crop(image: Tensor, window: Window) -> Tensor:
    """Cuts the window out of decoded pixels."""
    if window.box is None:
        return image
    top, left, height, width = tf.unstack(window.box(tf.shape(image)), 4)
    return image[top : top + height, left : left + width]


def rescaled(image: Tensor, rescale: Rescale | None) -> Tensor:
    """Brings the numbers of an image that is an array already to 0-255, as `classify` does."""
    if rescale is None:
        return image
    is_picture = image.dtype.is_integer and image.shape[-1] in (1, 3)

    def read(stored: np.ndarray) -> np.ndarray:
        pixels = as_pixels(stored, rescale=rescale)
        return pixels if is_picture else pixels.astype("float32")

    pixels = tf.numpy_function(read, [image], tf.uint8 if is_picture else tf.float32, False)
    return tf.ensure_shape(pixels, (None, None, image.shape[-1]))


def read_jpeg(path: Tensor, size: Tensor) -> Tensor:
    """Reads a JPEG that was sound at that size. The decoder's own errors would not name it."""
    content = tf.io.read_file(path)
    length = tf.strings.length(content)
    has_end = tf.strings.substr(content, tf.maximum(length - 2, 0), 2) == b"\xff\xd9"
    is_whole = tf.io.is_jpeg(content) & (has_end | (tf.cast(length, size.dtype) == size))
    message = ["Cannot read", path, "It has been damaged since `data.load` checked it."]
    with tf.control_dependencies([tf.raw_ops.Assert(condition=is_whole, data=message)]):
        return tf.identity(content)


def decode_jpeg(content: Tensor, window: Window) -> Tensor:
    """Decodes a JPEG's bytes to RGB."""
    shape = tf.io.extract_jpeg_shape(content)

    def at_full_scale() -> Tensor:
        if window.box is None:
            return tf.io.decode_jpeg(content, **_JPEG)
        return tf.io.decode_and_crop_jpeg(content, window.box(shape), **_JPEG)

    if window.least is None:
        return at_full_scale()
    can_shrink = (_pixels(shape) >= jpeg.LARGE) & (tf.reduce_min(shape[:2]) >= 2 * window.least)
    return tf.cond(can_shrink, lambda: decode_in_python(content, window), at_full_scale)


def decode_in_python(
    source: Tensor,
    window: Window,
    rescale: Rescale | None = None,
    is_path: bool = False,
    channels: int = 3,
    is_float: bool = False,
) -> Tensor:
    """Decodes a path or a file's bytes as `classify` does."""

    def read(source: bytes) -> np.ndarray:
        # A file was checked when it was found, and a stream is past the time for that.
        image = os.fsdecode(source) if is_path else source
        pixels = as_pixels(image, channels, False, window.least, rescale or ranges.by_own_range)
        return pixels.astype("float32") if is_float else to_uint8(pixels)

    image = tf.numpy_function(read, [source], tf.float32 if is_float else tf.uint8, stateful=False)
    return crop(tf.ensure_shape(image, (None, None, channels)), window)


def decode_bytes(content: Tensor, window: Window, rescale: Rescale | None) -> Tensor:
    """Decodes any format to RGB, with TensorFlow where that gives what `classify` would see."""

    def has(at: int, *options: bytes) -> Tensor:
        start = tf.minimum(at, tf.strings.length(content))
        return tf.reduce_any(tf.strings.substr(content, start, len(options[0])) == options)

    def in_python() -> Tensor:
        return decode_in_python(content, window, rescale)

    def as_jpeg() -> Tensor:
        # Tables straight after a bare JFIF header leave no room for EXIF or for a profile.
        is_plain = tf.cond(
            has(2, b"\xff\xe0\0\x10JFIF") & has(20, b"\xff\xdb"),
            lambda: _pixels(tf.io.extract_jpeg_shape(content, tf.int64)) < jpeg.TENSORFLOW_PIXELS,
            lambda: tf.numpy_function(jpeg.has_plain_header, [content], tf.bool, stateful=False),
        )
        return tf.cond(tf.reshape(is_plain, []), lambda: decode_jpeg(content, window), in_python)

    def as_other() -> Tensor:
        # A PNG of 8-bit grey or RGB, with nothing between its header and its pixels.
        is_plain = has(0, b"\x89PNG") & has(24, b"\x08\x00", b"\x08\x02") & has(37, b"IDAT")
        return tf.cond(is_plain, lambda: crop(tf.io.decode_png(content, 3), window), in_python)

    return tf.cond(tf.io.is_jpeg(content), as_jpeg, as_other)


def _pixels(shape: Tensor) -> Tensor:
    return shape[0] * shape[1]


def with_channels(image: Tensor, channels: int) -> Tensor:
    """The tf.data twin of `images.pixels.with_channels`, on float pixels."""
    have = image.shape[-1]
    if have is None:  # `decode_image` and `numpy_function` leave the count unknown.
        counts = sorted({1, channels, *((3, 4) if channels in (1, 3) else ())})
        index = tf.argmax(tf.equal(counts, tf.shape(image)[-1]), output_type=tf.int32)
        shapes = [(None, None, count) for count in counts]
        return tf.switch_case(
            index, [lambda s=s: with_channels(tf.ensure_shape(image, s), channels) for s in shapes]
        )
    check_channels(have, channels)
    if have in (channels, 1):
        return image if have == channels else tf.repeat(image, channels, axis=-1)
    if have == 4:
        image = 255 + (image[..., :3] - 255) * image[..., 3:] / 255
    return tf.reduce_sum(image * LUMA, axis=-1, keepdims=True) if channels == 1 else image
