"""Warnings, notes and printed text."""

import contextlib
import contextvars
import inspect
import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence

_PACKAGE = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
_notes: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar("notes", default=None)


@contextlib.contextmanager
def noting() -> Iterator[list[str]]:
    """Yields a list that gathers each note and each warning of the block."""
    notes: list[str] = []
    token = _notes.set(notes)
    try:
        yield notes
    finally:
        _notes.reset(token)


def note(message: str) -> None:
    """Records how an input was interpreted. Outside a `noting` block it does nothing."""
    if (notes := _notes.get()) is not None:
        notes.append(message)


def warn(message: str) -> None:
    """Issues a warning that points at the line which called into this package."""
    note(message)
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def say(text: str) -> None:
    """Prints a line, even to a file in a code page that lacks some of its characters."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    if not "×".encode(encoding, "ignore"):
        text = text.replace("×", "x")
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def duration(seconds: float) -> str:
    """Spells out a rough length of time."""
    if seconds > 7200:
        return f"{seconds / 3600:.0f} hours"
    return f"{seconds / 60:.0f} minutes" if seconds > 120 else f"{max(seconds, 2):.0f} seconds"


def counted(count: int, noun: str, verb: str = "") -> str:
    """Returns "1 image" or "2,000 images", and then any verb, which is given in the plural."""
    if count == 1:
        verb = {"are": "is", "have": "has"}.get(verb, verb and f"{verb}s")
    elif noun.endswith(("s", "x")):
        noun += "es"
    else:
        noun += "s"
    return f"{count:,} {noun} {verb}".rstrip()


def some(names: Sequence[object], count: int = 4) -> str:
    """Lists the first `count` names for a message, and counts the rest."""
    rest = f" and {len(names) - count:,} more" if len(names) > count else ""
    return ", ".join(map(repr, names[:count])) + rest


def listed(lines: Iterable[str], count: int = 8) -> str:
    """Returns the first `count` lines as an indented list for a message, and counts the rest."""
    shown = list(lines)
    if len(shown) > count + 1:
        shown[count:] = [f"and {len(shown) - count:,} more"]
    return "".join(f"\n  {line}" for line in shown)


def as_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Lays rows out in aligned columns, with a dash in an empty cell."""
    cells = [header, *([str(value or "-") for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
