"""The bound on the pixels that a file may unpack to."""

import contextlib
import threading
from collections.abc import Iterator

from PIL import Image

from keras_vit.config import Limit

PIXELS = Limit("KERAS_VIT_MAX_PIXELS", 500_000_000, "pixels")


def check_pixels(height: int, width: int, bands: int = 1) -> None:
    """Refuses an image before it is decoded. Past four bands, every four count as a pixel."""
    if height * width * max(bands, 4) > 4 * PIXELS.value:
        raise PIXELS.error("it")


class _PillowLimit:
    """Pillow's own limit is global and refuses a 200-megapixel photo, so ours replaces it.

    The last thread to finish decoding restores it.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.users = 0
        self.original = Image.MAX_IMAGE_PIXELS

    @contextlib.contextmanager
    def replaced(self) -> Iterator[None]:
        with self.lock:
            if not self.users:
                self.original = Image.MAX_IMAGE_PIXELS
                Image.MAX_IMAGE_PIXELS = PIXELS.value
            self.users += 1
        try:
            yield
        except (Image.DecompressionBombError, Image.DecompressionBombWarning):
            raise PIXELS.error("it") from None
        finally:
            with self.lock:
                self.users -= 1
                if not self.users:
                    Image.MAX_IMAGE_PIXELS = self.original


in_place_of_pillows = _PillowLimit().replaced
