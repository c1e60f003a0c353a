"""Bounds on what a file may unpack to. An environment variable adjusts each."""

import contextlib
import dataclasses
import os
import threading
from collections.abc import Iterator

from PIL import Image


class LimitError(ValueError):
    """A file is past a limit."""


@dataclasses.dataclass(frozen=True)
class Limit:
    """A bound, with the variable that sets it and the unit that it counts."""

    variable: str
    default: int
    unit: str

    @property
    def value(self) -> int:
        """The bound that is in force."""
        text = os.environ.get(self.variable)
        with contextlib.suppress(ValueError, OverflowError):
            if (value := int(float(text or self.default))) > 0:
                return value
        raise ValueError(f"{self.variable} must be a positive number such as 2e9, not {text!r}.")

    def error(self, subject: str) -> LimitError:
        """Returns the refusal of `subject`."""
        return LimitError(
            f"{subject} has more than the limit of {self.value:,} {self.unit}. If it is sound, "
            f"raise the limit with the environment variable {self.variable}."
        )


PIXELS = Limit("KERAS_VIT_MAX_PIXELS", 500_000_000, "pixels")


def check_pixels(height: int, width: int, bands: int = 1) -> None:
    """Refuses an image before it is decoded. Past four bands, every four count as a pixel."""
    if height * width * max(bands, 4) > 4 * PIXELS.value:
        raise PIXELS.error("it")


class _PillowLimit:
    """Pillow's own limit is global and refuses a 200-megapixel photo, so ours stands in for it.

    The last of the threads that decode puts it back.
    """

    def __init__(self) -> None:
        self.lock, self.users, self.original = threading.Lock(), 0, Image.MAX_IMAGE_PIXELS

    @contextlib.contextmanager
    def replaced(self) -> Iterator[None]:
        with self.lock:
            if not self.users:
                self.original, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, PIXELS.value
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
