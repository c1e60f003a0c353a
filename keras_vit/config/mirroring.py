"""Tells from the class names whether a horizontal flip would change an image's label."""

import re
import unicodedata
from collections.abc import Iterable

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+")  # It splits "LKidney2" and "turnLeft".
_INITIALS = re.compile(r"\b([A-Z]\.){2,}")  # As in ImageNet's "R.V."
# `_STEMS` match inside a word too, as in "leftlung", so false matches like "bright" go first.
_LOOKALIKES = re.compile(r"\b(b|f|w)right|(up|copy|out|al|down)right|righteous|\bcleft|leftover")
_STEMS = re.compile(
    r"left|right|clockwise|mirror(ed|_?image)|flipped|starboard"
    r"|\blink[se]|\brecht[se]|gauche|droit|izquierd|derech|esquerd|direit|sinistr|\bdestr[ao]\b"
    r"|\b(на|в)?(лев|прав)(о|а|ый|ая|ое|ые)\b|[左右←→⬅➡]|왼|오른"
)
_ABBREVIATIONS = {"l", "r", "lh", "rh", "lt", "rt", "lhs", "rhs", "cw", "ccw"}
# Each of these words is ambiguous, so it counts only if its mirror image occurs too.
_PAIRS = [
    *(("east", "west"), ("eastbound", "westbound"), ("northeast", "northwest")),
    *(("ne", "nw"), ("se", "sw"), ("od", "os")),
    *(("b", "d"), ("p", "q")),
]
_ALPHABET = 10  # This many names that differ only in their last character are digits or letters.


def has_sides(class_names: Iterable[str] | None) -> bool:
    """Whether any name tells left from right, however it is spelled."""
    names = [unicodedata.normalize("NFKC", name) for name in class_names or ()]
    if len(names) >= _ALPHABET and len({name[:-1] for name in names}) == 1:
        return True
    cased_words = {word for name in names for word in _WORD.findall(_INITIALS.sub("", name))}
    for word in cased_words:
        if word.isupper() and word[0] == "L" and f"R{word[1:]}" in cased_words:
            return True  # As in "LV" and "RV".
    words = {word.lower() for word in cased_words}
    if words >= {"m", "l"} and "r" not in words:  # Clothing sizes: "L" is large.
        words.remove("l")
    if words & _ABBREVIATIONS or any(words.issuperset(pair) for pair in _PAIRS):
        return True
    return bool(_STEMS.search(_LOOKALIKES.sub("", " ".join(words))))
