"""Whether a mirror would change what a class's name says of an image."""

import re
import unicodedata
from collections.abc import Iterable

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+")  # It splits "LKidney2" and "turnLeft".
_INITIALS = re.compile(r"\b([A-Z]\.){2,}")  # As in ImageNet's "R.V."
# These count inside a word too, as in "leftlung", once the words that only look so are gone.
_LOOKALIKES = re.compile(r"\b(b|f|w)right|(up|copy|out|al|down)right|righteous|\bcleft|leftover")
_STEMS = re.compile(
    r"left|right|clockwise|mirror(ed|_?image)|flipped|starboard"
    r"|\blink[se]|\brecht[se]|gauche|droit|izquierd|derech|esquerd|direit|sinistr|\bdestr[ao]\b"
    r"|\b(на|в)?(лев|прав)(о|а|ый|ая|ое|ые)\b|[左右←→⬅➡]|왼|오른"
)
_ABBREVIATIONS = {"l", "r", "lh", "rh", "lt", "rt", "lhs", "rhs", "cw", "ccw"}
# Each of these may mean something else, until its mirror image is a class too.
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
    spelled = {word for name in names for word in _WORD.findall(_INITIALS.sub("", name))}
    if any(word.isupper() and word[0] == "L" and f"R{word[1:]}" in spelled for word in spelled):
        return True  # As in "LV" and "RV".
    words = {word.lower() for word in spelled}
    if words >= {"m", "l"} and "r" not in words:  # Sizes.
        words.remove("l")
    if words & _ABBREVIATIONS or any(words.issuperset(pair) for pair in _PAIRS):
        return True
    return bool(_STEMS.search(_LOOKALIKES.sub("", " ".join(words))))
