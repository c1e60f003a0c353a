"""Embedded colour profiles."""

import functools
import io

import numpy as np
from PIL import Image, ImageCms

# Makers' versions of sRGB differ from one another by this many levels.
_SAME = 2


def to_srgb(profile: object, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Returns the conversion of "L", "RGB" or "CMYK" pixels, or `None` if there is none to make.

    As in a browser, a profile that is broken or is for another mode is ignored.
    """
    return _transform(profile, mode) if profile and isinstance(profile, bytes) else None


@functools.lru_cache(maxsize=32)  # A data set has few profiles, and each is slow to compile.
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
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
    return transform if np.abs(change).max() > _SAME else None
