"""Reads multi-band TIFF and NumPy's .npy, whose values are measurements and not colours."""

import math
from typing import Any, BinaryIO

import numpy as np

from keras_vit.images import limits, pictures
from keras_vit.images.signatures import NotAnImageError

_GREY, _RGB = (0, 1), 2  # TIFF's photometric interpretations.
_ORIENTATION, _PROFILE = 274, 34675  # Its tags.


def read_npy(file: BinaryIO) -> np.ndarray:
    """Returns the array as it is. Its header is checked first, and nothing is unpickled."""
    npy = np.lib.format
    if npy.read_magic(file) == (1, 0):
        shape, _, dtype = npy.read_array_header_1_0(file)
    else:
        shape, _, dtype = npy.read_array_header_2_0(file)
    if len(shape) not in (2, 3) or dtype.kind not in "uif" or not math.prod(shape):
        raise NotAnImageError(
            f"it holds {dtype} of shape {shape}, not numbers of shape (height, width, channels)"
        )
    limits.check_pixels(*shape)
    file.seek(0)
    return np.atleast_3d(npy.read_array(file, allow_pickle=False))


def read_tiff(file: BinaryIO, channels: int | None) -> np.ndarray | None:
    """Returns a TIFF's bands, or `None` if it is a picture for Pillow to read."""
    import tifffile

    with tifffile.TiffFile(file, name="image") as tiff:
        if not tiff.series:
            raise ValueError("its header is damaged, or the file is cut short")
        series: Any = tiff.series[0]
        page = series.keyframe
        # Pages are bands only where the file says so. Otherwise they are pages or video frames.
        is_stack = series.axes in ("CYX", "QYX", "YXQ", "YXC")
        has_codec = page.compression in tifffile.TIFF.DECOMPRESSORS
        if not is_stack and _is_picture(page, channels, has_codec):
            return None
        if not has_codec:
            raise ImportError(
                f"multi-band TIFF with {getattr(page.compression, 'name', 'this')} compression "
                "needs `pip install imagecodecs`"
            )
        source = series if is_stack else page
        axis = _band_axis(source.axes, source.shape)
        bands = 1 if axis is None else source.shape[axis]
        limits.check_pixels(math.prod(source.shape) // max(bands, 1), 1, bands)
        if channels and bands not in (1, channels) and (bands, channels) != (3, 1):
            raise ValueError(
                f"it has {bands} bands, where {channels} are wanted. `channels={bands}` adapts "
                "a model to them"
            )
        pixels = source.asarray()
        pixels = pixels[..., None] if axis is None else np.moveaxis(pixels, axis, -1)
        if pixels.ndim != 3 or pixels.dtype.kind not in "uif":
            raise ValueError(f"it holds {pixels.dtype} of shape {pixels.shape}, not one image")
        return pictures.upright(pixels, page.tags.valueof(_ORIENTATION, 1))


def _is_picture(page: Any, channels: int | None, has_codec: bool) -> bool:
    """Whether Pillow should decode the page. `has_codec` says whether tifffile could."""
    samples, is_unsigned = page.samplesperpixel, page.sampleformat == 1
    if page.photometric in _GREY:
        if samples == 1:
            return is_unsigned or not has_codec
        has_alpha = samples == 2 and page.extrasamples in ((1,), (2,)) and channels != 2
        return has_alpha and page.dtype == np.uint8
    if page.photometric != _RGB:
        return True  # A palette, CMYK, YCbCr or Lab.
    if samples > 4 or page.dtype not in (np.uint8, np.uint16):
        return False
    if samples == 4:  # The fourth is as often infrared as alpha, whatever the file says.
        return channels in (1, 3) or not has_codec
    return page.dtype == np.uint8 or _PROFILE in page.tags or not has_codec


def _band_axis(axes: str, shape: tuple[int, ...]) -> int | None:
    if "Q" in axes:  # Unlabelled axes: the shorter of the first and the last is the bands'.
        return 0 if shape[0] < shape[-1] else -1
    return next((axes.index(name) for name in "SC" if name in axes), None)
