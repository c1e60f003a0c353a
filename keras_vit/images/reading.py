"""From a path, bytes, a Pillow image or an array to pixels. Every file is read through here."""

import contextlib
import io
import os
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, TypeAlias

import numpy as np
from PIL import Image, UnidentifiedImageError

from keras_vit.config import warn
from keras_vit.images import bands, jpeg, pictures
from keras_vit.images.pixels import as_array, to_uint8, with_channels
from keras_vit.images.ranges import Rescale, by_own_range, check_range
from keras_vit.images.signatures import NotAnImageError, format_of

ImageLike: TypeAlias = str | os.PathLike[str] | bytes | Image.Image | np.ndarray


def read_image(source: ImageLike) -> np.ndarray:
    """Reads an image as upright uint8 RGB, `(height, width, 3)`.

    EXIF orientation and the colour profile are applied, transparency is laid over white and
    more than 8 bits become 8, by the image's own bit depth. The format is told by the content,
    not by the name.

    Args:
        source: A path, a file's bytes, a Pillow image or an array of pixels from 0 to 255.

    Example:
        >>> read_image(Image.new("L", (4, 2))).shape
        (2, 4, 3)
    """
    pixels = as_pixels(source, 3)
    check_range(pixels, None)
    return to_uint8(pixels)


def as_pixels(
    source: ImageLike,
    channels: int | None = None,
    check: bool = True,
    least: int | None = None,
    rescale: Rescale = by_own_range,
) -> np.ndarray:
    """Returns `(height, width, channels)`. Floats and bands keep their precision.

    Args:
        source: As for `read_image`.
        channels: By default a picture has three, and arrays and bands keep theirs.
        check: Whether to look for damage that the decoder would pass over.
        least: The shortest side that is needed, so that a large JPEG can be decoded smaller.
        rescale: Brings anything but uint8 to 0-255. `rescale_for` returns a model's.
    """
    if isinstance(source, str | os.PathLike | bytes):
        with _opened(source) as file:
            return _to_channels(decode(file, channels, check, least, rescale), channels)
    if isinstance(source, Image.Image) and not pictures.holds_numbers(source):
        return _to_channels(pictures.as_rgb(source, channels == 4, rescale), channels)
    pixels = as_array(source)
    if pixels.ndim not in (2, 3) or pixels.dtype.kind not in "uif" or not pixels.size:
        raise ValueError(
            "An image must be a path, a Pillow image or an array of numbers of shape "
            f"(height, width, channels). Received {pixels.dtype} of shape {pixels.shape}."
        )
    if not _is_finite(pixels):
        raise ValueError("The image has pixels that are NaN or infinite.")
    return _to_channels(_from_array(np.atleast_3d(pixels), rescale), channels)


def each_image(
    images: Any, channels: int | None = None, rescale: Rescale = by_own_range
) -> Iterator[np.ndarray]:
    """Yields the pixels of one image, or of each image of a list, a generator or a batch."""
    return (as_pixels(image, channels, rescale=rescale) for image in each_source(images))


def each_source(images: Any) -> Iterable[ImageLike]:
    """Returns one image or several as an iterable, without reading any."""
    if hasattr(images, "shape"):
        images = as_array(images)
        # Three axes are always one image: a grey batch looks just like channels-first RGB.
        if images.ndim != 4 and images.dtype.kind not in "OUS":
            images = [images]
    elif isinstance(images, str | bytes | os.PathLike) or not isinstance(images, Iterable):
        images = [images]
    return images


def decode(
    file: BinaryIO,
    channels: int | None = None,
    check: bool = True,
    least: int | None = None,
    rescale: Rescale = by_own_range,
) -> np.ndarray:
    """Returns an open file's pixels. Each decoder has its own exceptions for damage."""
    format = format_of(file)
    if format is None:
        is_empty = not file.read(1)
        raise NotAnImageError("it is empty" if is_empty else "it is not an image in a known format")
    if format in ("NPY", "TIFF"):
        pixels = bands.read_npy(file) if format == "NPY" else bands.read_tiff(file, channels)
        if pixels is not None:
            if not _is_finite(pixels):
                raise ValueError("it has pixels that are NaN or infinite")
            if format == "NPY":
                return _from_array(pixels, rescale)
            return pixels if pixels.dtype == np.uint8 else rescale(pixels)
    if check and format == "PNG":
        with pictures.opened(file, format) as image:
            image.verify()  # Decoding skips the checksums.
    with pictures.opened(file, format) as image:
        if least and format == "JPEG":
            file.seek(0)
            if small := jpeg.reduced(image, file.read(), least):
                return pictures.as_rgb(small, channels == 4, rescale)
        if check and format == "JPEG":
            file.seek(0)
            if jpeg.check(file.read()) is jpeg.State.SPARE_BYTES:
                warn(f"{getattr(file, 'name', 'An image')} has {jpeg.SPARE_BYTES}.")
        picture: Image.Image = image
        if format in ("PNG", "TIFF"):
            picture = pictures.with_deep_colour(image, file, format, rescale)
        return pictures.as_rgb(picture, channels == 4, rescale)


def _from_array(pixels: np.ndarray, rescale: Rescale) -> np.ndarray:
    """Integers of a grey or a colour picture become uint8, as they would from a PNG file."""
    if pixels.dtype == np.uint8:
        return pixels
    is_picture = pixels.dtype.kind != "f" and pixels.shape[-1] in (1, 3)
    return to_uint8(rescale(pixels)) if is_picture else rescale(pixels)


def why_unreadable(error: Exception) -> str:
    """Returns a decoder's exception as a reason that a user can read."""
    if isinstance(error, UnidentifiedImageError):
        return "its header is damaged, or is of a kind that Pillow does not read"
    if isinstance(error, MemoryError):
        return "there is not enough memory to decode it"
    return " ".join((getattr(error, "strerror", None) or str(error)).split()).rstrip(".")


@contextlib.contextmanager
def _opened(source: str | os.PathLike[str] | bytes) -> Iterator[BinaryIO]:
    """Opens a source, and adds its name to any error."""
    name = "the image's bytes" if isinstance(source, bytes) else os.path.expanduser(source)
    try:
        with io.BytesIO(source) if isinstance(source, bytes) else open(name, "rb") as file:
            yield file if file.seekable() else io.BytesIO(file.read())
    except FileNotFoundError:
        raise FileNotFoundError(f"There is no image at {name}.") from None
    except Exception as error:
        kind = ImportError if isinstance(error, ImportError) else ValueError
        raise kind(f"Cannot read {name}: {why_unreadable(error)}.") from error


def _to_channels(pixels: np.ndarray, channels: int | None) -> np.ndarray:
    return pixels if channels is None else with_channels(pixels, channels)


def _is_finite(pixels: np.ndarray) -> bool:
    return pixels.dtype.kind != "f" or bool(np.isfinite(pixels).all())
