"""Argument checks whose errors say what was expected and what was received."""

import difflib
import math
from collections.abc import Collection, Iterable
from numbers import Integral, Real
from typing import Any


def suggestion(name: object, known: Iterable[str]) -> str:
    """Returns " Did you mean 'x'?" for the nearest known name, or nothing."""
    nearest = difflib.get_close_matches(str(name).lower(), list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def known_arguments(given: Iterable[str], known: Collection[str], owner: str) -> None:
    """Raises a `TypeError` for the first name in `given` that is not known."""
    for name in given:
        if name not in known:
            hint = suggestion(name, known) or f" It takes {', '.join(sorted(known))}."
            raise TypeError(f"{owner} has no argument {name!r}.{hint}")


def choice(name: str, value: Any, options: Collection[str]) -> str:
    """Returns `value` if it is one of `options`."""
    if not isinstance(value, str) or value not in options:
        raise ValueError(
            f"`{name}` must be one of {', '.join(map(repr, options))}. "
            f"Received {value!r}.{suggestion(value, options)}"
        )
    return value


def flag(name: str, value: Any) -> bool:
    """Returns `value` if it is a boolean."""
    if not isinstance(value, bool):
        raise ValueError(f"`{name}` must be True or False. Received {value!r}.")
    return value


def integer(name: str, value: Any, minimum: int = 1) -> int:
    """Returns `value` as an `int` if it is a whole number of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"`{name}` must be an integer of at least {minimum}. Received {value!r}.")
    return int(value)


def integers(name: str, value: Any) -> tuple[int, ...]:
    """Returns a list or tuple of positive whole numbers as a tuple."""
    if not isinstance(value, list | tuple):
        raise ValueError(f"`{name}` must be a list of integers. Received {value!r}.")
    return tuple(integer(name, item) for item in value)


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    """Returns `value` as a `float` if it is finite and from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise ValueError(f"`{name}` must be a finite number. Received {value!r}.")
    if not low <= float(value) <= high:
        limits = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
        raise ValueError(f"`{name}` must be {limits}. Received {value!r}.")
    return float(value)


def positive(name: str, value: Any, high: float = math.inf) -> float:
    """Returns `value` as a `float` if it is above 0 and at most `high`."""
    if number(name, value, 0, high) == 0:
        raise ValueError(f"`{name}` must be above 0. Received {value!r}.")
    return float(value)


def rate(name: str, value: Any) -> float:
    """Returns `value` as a `float` if it is at least 0 and below 1."""
    if number(name, value, 0, 1) == 1:
        raise ValueError(f"`{name}` must be below 1. Received {value!r}.")
    return float(value)


def pair(name: str, value: Any) -> tuple[int, int]:
    """Returns a number or a `(height, width)` as `(height, width)`."""
    sides = value if isinstance(value, list | tuple) else (value, value)
    if len(sides) != 2:
        raise ValueError(f"`{name}` must be a number or (height, width). Received {value!r}.")
    return integer(name, sides[0]), integer(name, sides[1])
