"""Limits on the sizes of inputs and batches. An environment variable adjusts each."""

import contextlib
import dataclasses
import os

from keras_vit.config import checks


class LimitError(ValueError):
    """Something is past a limit."""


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
            value = int(float(text or self.default))
            if value > 0:
                return value
        raise ValueError(f"{self.variable} must be a positive number such as 2e9, not {text!r}.")

    def check(self, amount: float, subject: str) -> None:
        """Refuses `subject` if it has more than the bound."""
        if amount > self.value:
            raise self.error(subject)

    def error(self, subject: str) -> LimitError:
        """Returns the error for a `subject` that is past the limit."""
        return LimitError(
            f"{subject} has more than the limit of {self.value:,} {self.unit}. If that is right, "
            f"raise the limit with the environment variable {self.variable}."
        )


INPUT_PIXELS = Limit("KERAS_VIT_MAX_INPUT_PIXELS", 8192**2, "pixels for a model's input")
PATCHES = Limit("KERAS_VIT_MAX_PATCHES", 2**16, "patches")
BATCH_IMAGES = Limit("KERAS_VIT_MAX_BATCH_IMAGES", 2**17, "images")
BATCH_VALUES = Limit("KERAS_VIT_MAX_BATCH_VALUES", 2**32, "pixel values")


def image_size(name: str, value: object) -> tuple[int, int]:
    """Returns a number or a `(height, width)` as the latter, if a model can be that large."""
    height, width = checks.pair(name, value)
    INPUT_PIXELS.check(height * width, f"An `{name}` of {height}x{width}")
    return height, width


def batch_size(name: str, value: object) -> int:
    """Returns `value` if a batch can be that large."""
    size = checks.integer(name, value)
    BATCH_IMAGES.check(size, f"A `{name}` of {size:,}")
    return size
