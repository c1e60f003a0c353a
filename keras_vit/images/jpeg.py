"""Whether a JPEG is damaged, and whether TensorFlow would read it as Pillow does."""

import enum
import io
import re

import numpy as np
from PIL import Image

from keras_vit.images import pictures

TENSORFLOW_PIXELS = 2**29 // 3  # Its decoder refuses this many.
LARGE = 2_000_000  # Pixels. A smaller photo is always decoded whole.
_HUFFMAN_FRAMES = (0xC0, 0xC1, 0xC2)  # Baseline, extended and progressive.
_TABLES = (0xC4, 0xDB, 0xDD, 0xFE, *range(0xE0, 0xF0))
_SPARE = re.compile(r"(\d+) extraneous bytes before marker 0x(..)")
_PADDING = 32  # Webcams leave a few spare bytes after valid data.


class State(enum.Enum):
    """The condition of a usable JPEG."""

    SOUND = enum.auto()
    ODD = enum.auto()  # Harmlessly non-standard, but TensorFlow would warn or fail.
    SPARE_BYTES = enum.auto()  # They follow the picture. Damage can look the same.


SPARE_BYTES = "spare bytes after the picture, which is common and harmless unless it looks garbled"


def check(content: bytes) -> State:
    """Raises a `ValueError` for damaged data, and otherwise returns its state.

    libjpeg only warns of most damage, and Pillow and TensorFlow pass on the garbled picture.
    """
    import simplejpeg

    try:  # Decoding at an eighth of the size still reads every byte.
        simplejpeg.decode_jpeg(content, "GRAY", min_height=1, min_width=1, strict=True)
    except ValueError as error:
        if "Corrupt JPEG data" not in str(error) or _is_padding(str(error), content):
            return State.ODD
        if _ends_with_spare_bytes(str(error), content):
            return State.SPARE_BYTES
        raise ValueError(f"its data is damaged ({error})") from None
    return State.SOUND


def preview(content: bytes, least: int) -> np.ndarray | None:
    """Returns the stored pixels as small as sides of `least` allow, if the data is `SOUND`."""
    import simplejpeg

    try:
        return simplejpeg.decode_jpeg(content, min_height=least, min_width=least, strict=True)
    except ValueError:
        return None


def reduced(image: Image.Image, content: bytes, least: int) -> Image.Image | None:
    """Returns a large photo decoded at up to an eighth of its size, with sides of `least` or more.

    That is several times faster, and checks it for damage too. For any other file, or one with
    a fault, it returns `None`.
    """
    import simplejpeg

    factor = next((n for n in (8, 4, 2) if min(image.size) >= n * least), None)
    if not factor or image.height * image.width < LARGE or image.mode not in ("RGB", "L"):
        return None
    size = {"min_height": -(-image.height // factor), "min_width": -(-image.width // factor)}
    try:
        space = "RGB" if image.mode == "RGB" else "GRAY"
        pixels = simplejpeg.decode_jpeg(content, space, **size, strict=True)
    except ValueError:
        return None
    small = Image.fromarray(pixels if image.mode == "RGB" else pixels[..., 0])
    small.info = image.info  # The orientation and the colour profile.
    return small


def _is_padding(message: str, content: bytes) -> bool:
    """Whether libjpeg's warning is harmless. Damage that desynchronises it also leaves bytes."""
    spare = _SPARE.search(message)
    if not spare:
        return "ICC" in message
    count, marker = int(spare[1]), int(spare[2], 16)
    if count <= _PADDING or not 0xD0 <= marker <= 0xD9:  # Other markers are in the header.
        return True
    end = content.rfind(bytes([0xFF, marker]))
    return not content[end - count : end].strip(b"\0")


def _ends_with_spare_bytes(message: str, content: bytes) -> bool:
    """Excludes a scan with a run of zeros: lost disk sectors also make the decoder end early."""
    spare = _SPARE.search(message)
    if not spare or spare[2] != "d9":
        return False
    start, end = content.rfind(b"\xff\xda"), content.rfind(b"\xff\xd9") - int(spare[1])
    return bytes(64) not in content[start:end]


def is_plain(image: Image.Image, content: bytes) -> bool:
    """Whether the header asks for nothing that TensorFlow's decoder ignores or refuses."""
    return (
        image.mode in ("RGB", "L")
        and image.height * image.width < TENSORFLOW_PIXELS
        and _frame_marker(content) in _HUFFMAN_FRAMES
        and pictures.orientation(image) == 1
        and pictures.to_srgb(image.info.get("icc_profile"), image.mode) is None
    )


def has_plain_header(content: bytes) -> bool:
    """As `is_plain`, for bytes that have not been opened."""
    try:
        with pictures.opened(io.BytesIO(content), "JPEG") as image:
            return is_plain(image, content)
    except (OSError, ValueError):
        return False  # Decoding it will say what is wrong.


def _frame_marker(content: bytes) -> int | None:
    offset = 2
    while offset + 4 <= len(content) and content[offset] == 0xFF:
        if content[offset + 1] not in _TABLES:
            return content[offset + 1]
        offset += 2 + int.from_bytes(content[offset + 2 : offset + 4])
    return None
