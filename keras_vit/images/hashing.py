"""A perceptual hash, which changes little when an image is re-saved, resized or re-exposed."""

import numpy as np
from PIL import Image

from keras_vit.images.pixels import LUMA

_FREQUENCIES = 7  # Along each side. The lowest survive resizing, and a shift of a few percent.
SHAPE_BYTES = _FREQUENCIES**2 - 1
HASH_BYTES = SHAPE_BYTES + 2
LEAST_SIDE = 64  # A JPEG may be decoded this small for its hash.

_SIDE = 24  # Of the thumbnail.
_MARGIN = 1 / 8  # Is cut from each side, since frames and crops differ most there.
_BLANK = 0.25  # Grey levels. An image with no stronger wave has no shape.
_WAVES = np.cos(np.outer(np.arange(_FREQUENCIES), np.arange(_SIDE) + 0.5) * np.pi / _SIDE) / _SIDE
# A photo's amplitudes fall with their frequency, so these give each a like say.
_WEIGHTS = np.hypot(*np.indices((_FREQUENCIES, _FREQUENCIES))).ravel()[1:]


def perceptual_hash(pixels: np.ndarray) -> bytes:
    """Returns int8 values: the lowest DCT coefficients of the brightness, then the tint.

    The coefficients are scaled to fill their range, and are all zero for a blank image. The tint
    is the percentage of red and of blue. Neither depends on the exposure.
    """
    picture = Image.fromarray(_as_grey_or_rgb(pixels))
    width, height = picture.size
    box = (width * _MARGIN, height * _MARGIN, width * (1 - _MARGIN), height * (1 - _MARGIN))
    thumbnail = np.asarray(picture.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR, box, 4), float)
    if thumbnail.ndim == 2:
        grey, colour = thumbnail, np.ones(3)
    else:
        grey, colour = thumbnail @ LUMA, np.ones(_SIDE**2) @ thumbnail.reshape(-1, 3) + _SIDE**2
    shape = (_WAVES @ grey @ _WAVES.T).ravel()[1:] * _WEIGHTS
    peak = np.abs(shape).max()
    shape *= 127 / peak if peak > _BLANK else 0
    return (
        np.concatenate([shape, colour[::2] * (100 / colour.sum())]).round().astype("i1").tobytes()
    )


def _as_grey_or_rgb(pixels: np.ndarray) -> np.ndarray:
    """Returns uint8 pixels of any depth and any number of bands, without alpha."""
    if pixels.ndim == 3 and pixels.shape[-1] in (3, 4):
        pixels = pixels[..., :3]
    elif pixels.ndim == 3:
        pixels = pixels[..., 0] if pixels.shape[-1] < 3 else pixels.mean(axis=-1, dtype="float32")
    if pixels.dtype == np.uint8:
        return pixels
    values = np.nan_to_num(pixels.astype("float32"), copy=False, posinf=0, neginf=0)
    values -= min(values.min(), 0)
    values *= 255 / max(values.max(), 1e-12)
    return values.round().astype("uint8")
