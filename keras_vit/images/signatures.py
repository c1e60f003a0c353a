"""Tells a file's format by its first bytes."""

import re
from typing import BinaryIO

# Named as Pillow names them. Its other readers stay unused: one of them runs Ghostscript.
_SIGNATURES = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG",
    "WEBP": rb"RIFF....WEBP",
    "GIF": rb"GIF8[79]a",
    "BMP": rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "AVIF": rb"....ftyp(?:....)*?avi[fs]",
    "HEIF": rb"....ftyp(?:hei[cxms]|hev[cxms]|mif1|msf1)",
    "JPEG2000": rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51",
    "PPM": rb"P[1-6]\s+(?:#|\d+\s+\d)",
    "NPY": rb"\x93NUMPY",
}
_ANY = re.compile(
    b"|".join(b"(?P<%b>%b)" % (name.encode(), start) for name, start in _SIGNATURES.items()),
    re.DOTALL,
)
_SUFFIX = re.compile(r"\.(jpe?g|jfif|png|webp|gif|bmp|tiff?|avif|hei[cf]|jp2|p[bgp]m)$", re.I)


class NotAnImageError(ValueError):
    """A file is something else, as opposed to a damaged image."""


def format_of(file: BinaryIO) -> str | None:
    """Returns the format's name, and leaves the file at its start."""
    match = _ANY.match(file.read(48))
    file.seek(0)
    return match.lastgroup if match else None


def is_named_as_image(path: str) -> bool:
    """A file of such a name that is in no known format is damaged, not merely something else."""
    return bool(_SUFFIX.search(path))


def may_be_image(path: str) -> bool:
    """Whether a file's name or its first bytes are an image's."""
    if is_named_as_image(path):
        return True
    try:
        with open(path, "rb") as file:
            return format_of(file) is not None
    except OSError:
        return True  # Reading it will say what is wrong.
