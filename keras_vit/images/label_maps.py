"""Reads masks. Their values are labels, so no profile, conversion or filter may touch them."""

import io
import os
from typing import BinaryIO, NamedTuple, Protocol

import numpy as np
from PIL import Image
from scipy import ndimage

from keras_vit.images import bands, pictures, reading
from keras_vit.images.signatures import NotAnImageError, format_of

IGNORED = 255  # The label of a pixel that has no class.
GREY = 0x010101  # A colour is held as 0xRRGGBB, so a grey is its level times this.

Source = str | bytes  # A path, or a file's content.


class LabelMap(NamedTuple):
    """A mask as it is stored."""

    values: np.ndarray  # `(height, width)`: numbers, or colours if `is_coloured`.
    is_coloured: bool = False
    palette: np.ndarray | None = None  # The colour of each number, if the file has them.
    orientation: int = 1
    is_one_bit: bool = False  # Then 1 is white.


class Drawing(Protocol):
    """A mask that has no file of its own, such as polygons."""

    @property
    def name(self) -> str:
        """What a message calls it."""

    def content(self) -> bytes:
        """Returns all that decides its pixels."""

    def draw(self) -> np.ndarray:
        """Returns each pixel's class."""


def _opened(source: Source) -> BinaryIO:
    return io.BytesIO(source) if isinstance(source, bytes) else open(os.fspath(source), "rb")


def read(source: Source | Drawing) -> LabelMap:
    """Reads a mask. Each decoder has its own exceptions for damage."""
    if not isinstance(source, str | bytes):
        return LabelMap(source.draw())
    with _opened(source) as file:
        format = format_of(file)
        if format is None:
            raise NotAnImageError("it is not an image in a known format")
        if format == "NPY":
            return from_array(bands.read_npy(file))
        with pictures.opened(file, format) as image:
            image.load()  # First, because loading a TIFF applies its orientation.
            mask = _black_and_white(image) if format == "JPEG" else _of_picture(image)
            return mask._replace(orientation=pictures.orientation(image))


def _of_picture(image: Image.Image) -> LabelMap:
    if image.mode in ("P", "PA"):
        colours = np.zeros((256, 3), "uint8")
        listed = np.reshape(image.getpalette() or [], (-1, 3))
        colours[: len(listed)] = listed
        return LabelMap(np.asarray(image.getchannel(0)), palette=_packed(colours))
    if image.mode == "CMYK":
        raise ValueError("it is in CMYK, which no mask is")
    values = np.asarray(image)
    if image.mode in ("LA", "RGBA"):
        values, alpha = values[..., :-1], values[..., -1]
        if alpha.min() == 0:  # Transparent pixels are background, whatever their colour.
            is_silhouette = not values[alpha > 0].any()  # All black, so alpha is the mask.
            values = alpha if is_silhouette else values * (alpha > 0)[..., None]
    return from_array(values)._replace(is_one_bit=image.mode == "1")


def _black_and_white(image: Image.Image) -> LabelMap:
    """JPEG blurs every edge, from which only a black and white mask can be recovered."""
    levels = np.atleast_3d(np.asarray(image)).astype("int16")
    grey = levels.mean(axis=-1)
    is_between = np.abs(grey - 127.5) < 104
    has_colour = np.count_nonzero(np.ptp(levels, axis=-1) > 64) > 8
    has_grey = is_between.mean() > 0.3 or ndimage.minimum_filter(is_between, 5).any()  # No edge.
    is_dark = grey.max() < 128 and grey.any()  # Class indices, perhaps.
    if has_colour or has_grey or is_dark:
        raise ValueError(
            "it is a JPEG and is not black and white, so its values are no longer exact. Save "
            "masks as PNG"
        )
    return LabelMap(np.where(grey > 127.5, 255, 0).astype("uint8"))


def from_array(values: np.ndarray) -> LabelMap:
    """Reads `(height, width)` numbers, or the same with one channel or with three."""
    values = values[..., 0] if values.shape[2:] == (1,) else values
    if values.dtype.kind == "f" and (values != np.round(values)).any():
        raise ValueError("its values are not whole numbers, so it may have been smoothed")
    if values.ndim == 2:
        return LabelMap(values.astype("uint8" if values.itemsize == 1 else "int64"))
    if values.shape[2:] != (3,):
        raise ValueError(f"its shape is {values.shape}, and a mask has one channel or three")
    return LabelMap(_packed(values), is_coloured=True)


def _packed(colours: np.ndarray) -> np.ndarray:
    red, green, blue = np.moveaxis(colours.astype("int32"), -1, 0)
    return red << 16 | green << 8 | blue


def count_values(values: np.ndarray) -> dict[int, int]:
    """Returns the number of pixels that have each value."""
    flat = values.ravel()
    # Run-length encode first, because a mask has far fewer runs than pixels to sort.
    starts = np.concatenate([[0], np.flatnonzero(flat[1:] != flat[:-1]) + 1])
    unique, inverse = np.unique(flat[starts], return_inverse=True)
    counts = np.bincount(inverse, np.diff(starts, append=len(flat))).astype(int)
    return dict(zip(unique.tolist(), counts.tolist(), strict=True))


def classes_of(values: np.ndarray, table: dict[int, int]) -> np.ndarray:
    """Returns each pixel's class, by a table of the values."""
    if unknown := count_values(values).keys() - table.keys():
        raise ValueError(f"it has the value {min(unknown)}, which is no class")
    keys = sorted(table)
    return np.array([table[key] for key in keys], "uint8")[np.searchsorted(keys, values)]


def turns_for(mask: LabelMap, photo: Source) -> list[int]:
    """Returns the EXIF orientations that give a mask the size of its upright photo.

    That is the mask's own if it has one. Otherwise it is the photo's, or 1, or both in that order.
    """
    stored, orientation = stored_size(photo)
    shown = _oriented_size(stored, orientation)
    candidates = [mask.orientation] if mask.orientation != 1 else dict.fromkeys([orientation, 1])
    if turns := [x for x in candidates if _oriented_size(mask.values.shape, x) == shown]:
        return turns
    height, width = _oriented_size(mask.values.shape, mask.orientation)
    raise ValueError(
        f"its size is {width}x{height}, but that of its image is {shown[1]}x{shown[0]}"
    )


def is_turned(photo: Source) -> bool:
    """Whether a photo is shown otherwise than it is stored."""
    return stored_size(photo)[1] != 1


def upright_size(photo: Source) -> tuple[int, ...]:
    """Returns a photo's height and width, as it is shown."""
    return _oriented_size(*stored_size(photo))


def _oriented_size(size: tuple[int, ...], orientation: int) -> tuple[int, ...]:
    return size[::-1] if orientation > 4 else size


def stored_size(photo: Source) -> tuple[tuple[int, ...], int]:
    """Returns a photo's height and width as it is stored, and its EXIF orientation."""
    with _opened(photo) as file:
        format = format_of(file)
        if format in (None, "NPY", "TIFF"):  # These are upright once they are decoded.
            return reading.decode(file).shape[:2], 1
        with pictures.opened(file, format) as image:
            return (image.height, image.width), pictures.orientation(image)
