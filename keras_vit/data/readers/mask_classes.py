"""Decides, for a whole set of masks at once, which class each of their values stands for."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from keras_vit.config import listed, note, some, warn
from keras_vit.data.readers.legend import Legend
from keras_vit.data.targets.mask_values import UNNAMED_PAIR
from keras_vit.images import IGNORED
from keras_vit.images.label_maps import GREY, LabelMap, count_values

_WAY_OUT = (
    "List the classes in a classes.txt beside the masks' folder, one to a line, each with its "
    "value or its colour, as in 'road 128 64 128'. Or pass `class_names=` (--class-file)"
)

Table = dict[int, int]


class Marks(NamedTuple):
    """What one mask holds."""

    pixels: Table  # The number of pixels with each stored value,
    colours: Table  # and the colour that the value shows as.
    kind: str  # "numbers", "palette" or "colours".


def marks_of(mask: LabelMap) -> Marks:
    """Sums a mask up."""
    pixels = count_values(mask.values)
    if mask.palette is not None:
        return Marks(pixels, {value: int(mask.palette[value]) for value in pixels}, "palette")
    colours = {value: value if mask.is_coloured else value * GREY for value in pixels}
    return Marks(pixels, colours, "colours" if mask.is_coloured else "numbers")


def decide(masks: Mapping[str, Marks], legend: Legend | None) -> tuple[list[str], dict[str, Table]]:
    """Returns the class names, and for each mask by its name the class of each stored value."""
    shown = {colour for marks in masks.values() for colour in marks.colours.values()}
    is_painted = any(x.kind == "colours" and not _is_grey(x) for x in masks.values())
    needs_colours = is_painted or not (
        _share_a_palette(masks) or all(map(_is_grey, masks.values()))
    )
    is_listed = legend and (shown <= legend.colours.keys() or _contradict(masks, legend))
    if legend and legend.colours and (needs_colours or is_listed):
        note(f"The masks are read by their colours, as {legend.source} lists them.")
        meanings = {name: marks.colours for name, marks in masks.items()}
        return legend.names, _tables(meanings, legend.colours, legend, _as_colour)

    # One colour on black is two classes, wherever a palette happens to have put the black.
    has_palettes = all(marks.kind == "palette" for marks in masks.values())
    is_pair = len(shown) == 2 and 0 in shown and (legend is None or len(legend.names) == 2)
    if is_pair and (needs_colours or has_palettes):
        meanings = {k: {v: int(c != 0) for v, c in x.colours.items()} for k, x in masks.items()}
    elif not needs_colours:
        meanings = _numbers(masks, legend)
    else:
        example = next(name for name, marks in masks.items() if not _is_grey(marks))
        raise ValueError(
            f"Masks such as {example} are in colours, and no table says which class each is: "
            f"{some([_as_colour(colour) for colour in sorted(shown)], 6)}. {_WAY_OUT}."
        )
    legend = legend or _guessed(meanings)
    classes = legend.values.copy()
    classes.setdefault(IGNORED, 1 if _is_black_and_white(meanings, legend) else IGNORED)
    return legend.names, _tables(meanings, classes, legend, str)


def _is_grey(marks: Marks) -> bool:
    return all(colour % GREY == 0 for colour in marks.colours.values())


def _as_colour(colour: int) -> str:
    return str((colour >> 16, colour >> 8 & 255, colour & 255))


def _contradict(masks: Mapping[str, Marks], legend: Legend) -> bool:
    """Whether a palette gives a listed colour to another index than that of its class."""
    palettes = (marks.colours.items() for marks in masks.values() if marks.kind == "palette")
    entries = {entry for palette in palettes for entry in palette if entry[1] in legend.colours}
    return any(
        legend.colours[colour] != legend.values.get(value, IGNORED) for value, colour in entries
    )


def _share_a_palette(masks: Mapping[str, Marks]) -> bool:
    """An editor or an optimiser gives each file a palette of its own, and then an index lies."""
    palettes = (marks.colours.items() for marks in masks.values() if marks.kind == "palette")
    entries = {entry for palette in palettes for entry in palette}
    return len(entries) == len(dict(entries))


def _numbers(masks: Mapping[str, Marks], legend: Legend | None) -> dict[str, Table]:
    """Returns the number that each stored value means: itself, or its level of grey."""
    greys = {k: {v: c // GREY for v, c in x.colours.items()} for k, x in masks.items()}
    palettes = {name: marks for name, marks in masks.items() if marks.kind == "palette"}
    levels = {level for name in palettes for level in greys[name].values()}
    are_classes = legend is not None and levels <= legend.values.keys()
    if not _share_a_palette(masks) or (are_classes and all(map(_is_grey, palettes.values()))):
        return greys
    return greys | {name: {v: v for v in marks.pixels} for name, marks in palettes.items()}


def _guessed(meanings: Mapping[str, Table]) -> Legend:
    values = {value for table in meanings.values() for value in table.values()} - {IGNORED}
    count = max(max(values, default=0) + 1, 2)
    if min(values, default=0) < 0 or count > min(2 * len(values) + 2, IGNORED):
        odd = max(values, key=abs)
        example = next(name for name, table in meanings.items() if odd in table.values())
        raise ValueError(
            f"The masks' values are not class indices from 0: {some(sorted(values), 8)}. "
            f"{example} has {odd}. {_WAY_OUT}."
        )
    note("No classes.txt names the masks' classes.")
    names = UNNAMED_PAIR.copy() if count == 2 else list(map(str, range(count)))
    return Legend("the masks", names, {value: value for value in range(count)}, {})


def _is_black_and_white(meanings: Mapping[str, Table], legend: Legend) -> bool:
    """Whether 255 is the second of two classes, and not a pixel without one."""
    if sorted(legend.values) != [0, 1]:
        return False
    ones, whites = ({k for k, table in meanings.items() if v in table.values()} for v in (1, 255))
    if ones and whites and not ones & whites:
        raise ValueError(
            f"{min(ones)} marks its class with 1, but {min(whites)} has 255. Save the masks alike, "
            'or if 255 means no class, pass `class_names={"a": 0, "b": 1, "void": 255}`.'
        )
    return not ones


def _tables(
    meanings: Mapping[str, Table], classes: Table, legend: Legend, worded: Callable[[int], str]
) -> dict[str, Table]:
    faults = [
        f"{name} has {', '.join(map(worded, sorted(unknown)[:4]))}"
        for name, table in meanings.items()
        if (unknown := set(table.values()) - classes.keys())
    ]
    if faults:
        raise ValueError(
            f"{len(faults):,} masks have values that are none of the {len(legend.names)} classes "
            f"of {legend.source}. Classes count from 0, and 255 is no class. Masks that were "
            f"resized or painted with smoothing have such values too:{listed(faults[:50])}"
        )
    tables = {k: {v: classes[meant] for v, meant in x.items()} for k, x in meanings.items()}
    present = {label for table in tables.values() for label in table.values()}
    if absent := [name for label, name in enumerate(legend.names) if label not in present]:
        warn(f"No mask has the classes {some(absent)} of {legend.source}.")
    return tables
