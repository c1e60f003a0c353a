"""Pictures, which Pillow decodes, as a viewer would show them."""

import contextlib
import functools
import io
import re
import struct
import sys
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageCms
from PIL.ImageFile import ImageFile

from keras_vit.images import limits
from keras_vit.images.pixels import to_uint8
from keras_vit.images.ranges import Rescale

_SRGB_TOLERANCE = 2  # Vendors' sRGB profiles differ from one another by this many levels.


@contextlib.contextmanager
def opened(file: BinaryIO, format: str) -> Iterator[ImageFile]:
    """Reads a file's header, and refuses it if it has too many pixels."""
    file.seek(0)
    with limits.in_place_of_pillows():
        image = _open_heif(file) if format == "HEIF" else Image.open(file, formats=[format])
        limits.check_pixels(image.height, image.width)
        yield image


def _open_heif(file: BinaryIO) -> ImageFile:
    try:
        import pillow_heif
    except ImportError as error:
        raise ImportError(
            "HEIC images need keras_vit's `heic` extra, which is `pip install pillow-heif`"
        ) from error
    return pillow_heif.HeifImageFile(file)


def orientation(image: Image.Image) -> int:
    """Returns the EXIF orientation. Damaged metadata is no reason to lose the picture."""
    try:
        value = image.getexif().get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, TypeError, struct.error):
        return 1
    return int(value) if value in range(2, 9) else 1


def upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Turns and mirrors stored pixels as an EXIF orientation says."""
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return np.ascontiguousarray(pixels)


def holds_numbers(image: Image.Image) -> bool:
    """Whether an image has floats, or was made from an array of 32-bit integers."""
    return image.mode == "F" or (image.mode == "I" and image.format is None)


def as_rgb(image: Image.Image, keep_alpha: bool, rescale: Rescale) -> np.ndarray:
    """Returns upright uint8 sRGB. Transparency is laid over white, or is a fourth channel."""
    image.load()  # First, because loading a TIFF applies its orientation.
    colour, alpha = _colour_and_alpha(image, rescale)
    if transform := to_srgb(image.info.get("icc_profile"), colour.mode):
        colour = transform.apply(colour)
    elif colour.mode != "RGB":
        colour = colour.convert("RGB")
    if alpha is not None and keep_alpha:
        colour = Image.merge("RGBA", (*colour.split(), alpha))
    elif alpha is not None:
        colour = Image.composite(colour, Image.new("RGB", image.size, "white"), alpha)
    return upright(np.array(colour), orientation(image))


def with_deep_colour(
    image: ImageFile, file: BinaryIO, format: str, rescale: Rescale
) -> Image.Image:
    """Returns a 16-bit colour picture rescaled to 8 bits, and any other as it is.

    Pillow keeps only each value's high byte, of which a 12-bit scan has 16 levels. To decode the
    file again in the other byte order gives the low byte.
    """
    options: Any = image.tile[0].args if image.tile else ""  # The raw mode, alone or first.
    raw_mode = options if isinstance(options, str) else options[0]
    match = re.fullmatch(r"(RGB[AX]?;16)([BLN])", raw_mode)
    if match is None:
        return image
    is_big_endian = match[2] == "B" or (match[2] == "N" and sys.byteorder == "big")
    swapped = match[1] + ("L" if is_big_endian else "B")
    high = np.asarray(image)
    with opened(file, format) as again:
        options = swapped if isinstance(options, str) else (swapped, *options[1:])
        again.tile = [tile._replace(args=options) for tile in again.tile]
        low = np.asarray(again)
    colour = to_uint8(rescale(high[..., :3].astype("uint16") << 8 | low[..., :3]))
    picture = Image.fromarray(np.dstack([colour, high[..., 3:]]))
    picture.info = {key: image.info[key] for key in ("icc_profile", "exif") if key in image.info}
    return picture


def _colour_and_alpha(
    image: Image.Image, rescale: Rescale
) -> tuple[Image.Image, Image.Image | None]:
    """Separates "L", "RGB" or "CMYK" pixels from their opacity."""
    if image.mode.startswith("I"):  # Pillow's own conversion clips these to white.
        values = np.asarray(image)
        is_16_bits = image.format in ("PNG", "PPM")  # Pillow may widen them to 32.
        grey = Image.fromarray(to_uint8(rescale(values.astype("uint16") if is_16_bits else values)))
        transparent = image.info.get("transparency")
        if transparent is None:
            return grey, None
        return grey, Image.fromarray(values != transparent).convert("L")
    mode = "CMYK" if image.mode == "CMYK" else "RGB"
    if image.mode in ("1", "L", "LA", "F"):
        mode = "L"
    if image.has_transparency_data:
        rgba = image.convert("RGBA")
        return rgba.convert(mode), rgba.getchannel("A")
    colour = image if image.mode == mode else image.convert(mode)
    return colour, None


def to_srgb(profile: object, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Returns the conversion of "L", "RGB" or "CMYK" pixels, or `None` if there is none to make.

    As in a browser, a profile that is broken or is for another mode is ignored.
    """
    return _srgb_transform(profile, mode) if profile and isinstance(profile, bytes) else None


@functools.lru_cache(maxsize=32)  # A data set has few profiles, and each is slow to compile.
def _srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        srgb = ImageCms.createProfile("sRGB")
        transform = ImageCms.buildTransform(io.BytesIO(profile), srgb, mode, "RGB")
    except (ImageCms.PyCMSError, OSError):
        return None
    if mode == "CMYK":
        return transform
    # sRGB goes by many names, so it is known by what it does to a cube of colours.
    levels = np.arange(0, 256, 15, dtype="uint8")
    cube = np.stack(np.meshgrid(levels, levels, levels), axis=-1).reshape(1, -1, 3)
    probe = Image.fromarray(cube if mode == "RGB" else levels[None])
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > _SRGB_TOLERANCE else None
