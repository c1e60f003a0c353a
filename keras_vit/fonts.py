"""Finds installed fonts for characters that matplotlib's default font lacks, such as Chinese.

matplotlib falls back along a list of font families, but does not search for one that has a glyph.
"""

import contextlib
import functools
import warnings

from keras_vit.config import warn

_found: dict[str, frozenset[int]] = {}  # The fonts that have been of use, with their characters.
_absent: set[int] = set()  # The characters that no font has.


def families_for(text: str) -> list[str]:
    """Returns the usual font, and after it those that the text needs."""
    from matplotlib import font_manager, rcParams

    usual = list(rcParams["font.family"])
    own = _characters(font_manager.findfont(font_manager.FontProperties()))
    lacking = {ord(x) for x in text if x.isprintable()} - own
    if wanted := lacking.difference(_absent, *_found.values()):
        _search(wanted)
    if lacking & _absent:  # matplotlib would warn again for each character of each plot.
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not")
    return usual + [name for name, characters in _found.items() if lacking & characters]


def _search(wanted: set[int]) -> None:
    from matplotlib import font_manager

    # matplotlib's own list is kept on disk, and lacks what has been installed since.
    paths = sorted(font_manager.findSystemFonts(), key=lambda x: ("regular" not in x.lower(), x))
    for path in paths:
        with contextlib.suppress(OSError, RuntimeError, NotImplementedError):
            font = font_manager.get_font(path)
            draws_boxes = "lastresort" in font.family_name.lower().replace(" ", "")
            if font.scalable and not draws_boxes and any(map(font.get_char_index, wanted)):
                font_manager.fontManager.addfont(path)
                _found[font.family_name] = _characters(path)
                wanted = wanted - _characters(path)
        if not wanted:
            return
    if not _absent:
        warn(
            f"No installed font has {chr(min(wanted))!r}, so plots show boxes in such names. For "
            "Chinese, Japanese and Korean install Noto Sans CJK, on Colab or Debian with `apt "
            "install fonts-noto-cjk`, and start Python again. Other scripts are in fonts-noto-core."
        )
    _absent.update(wanted)


@functools.cache
def _characters(path: str) -> frozenset[int]:
    from matplotlib import font_manager

    return frozenset(font_manager.get_font(path).get_charmap())
