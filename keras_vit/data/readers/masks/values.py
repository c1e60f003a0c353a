"""Decides, for a whole set of masks at once, which class each of their values stands for."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from keras_vit.config import counted, listed, note, some
from keras_vit.data.readers.masks import black_and_white
from keras_vit.data.readers.masks.black_and_white import WHITE
from keras_vit.data.readers.masks.legend import Legend
from keras_vit.data.targets.mask_values import UNNAMED_PAIR
from keras_vit.images import IGNORED
from keras_vit.images.label_maps import GREY, LabelMap, classes_of, count_values

_WAY_OUT = (
    "List the classes in a classes.txt beside the masks' folder, one to a line, each with its "
    "value or its colour, as in 'road 128 64 128'. Or pass `class_names=` (--class-file)"
)
_MOST_VALUES = 4096
_AREA = 256  # Pixels of one grey in one mask, which are no accident.

Table = dict[int, int]
Tables = dict[str, Table]  # By the masks' names.


class Marks(NamedTuple):
    """What one mask holds."""

    pixels: Table  # The number of pixels with each stored value,
    colours: Table  # the colour that the value shows as,
    levels: Table  # and how bright that is, from 0 to 255.
    solid: frozenset[int]  # The levels between that are no soft edges or specks.
    kind: str  # "numbers", "palette" or "colours".


def marks_of(mask: LabelMap) -> Marks:
    """Sums a mask up."""
    pixels = count_values(mask.values)
    if len(pixels) > _MOST_VALUES and mask.is_coloured:
        raise ValueError(f"it has {len(pixels):,} different values, as a photo would")
    if mask.palette is not None:
        kind, colours = "palette", {value: int(mask.palette[value]) for value in pixels}
    elif mask.is_coloured:
        kind, colours = "colours", {value: value for value in pixels}
    else:
        kind, colours = "numbers", {value: value * GREY for value in pixels}
    if kind == "numbers":
        white = 1 if mask.is_one_bit else 65535 if max(pixels) > 32767 else WHITE
        levels = {value: min(max(round(value * WHITE / white), 0), WHITE) for value in pixels}
    else:
        levels = {value: sum(colour.to_bytes(3)) // 3 for value, colour in colours.items()}
    solid = frozenset[int]()
    if set(levels.values()) - {0, WHITE}:
        is_as_stored = all(value == level for value, level in levels.items())
        shown = mask.values if is_as_stored else classes_of(mask.values, levels)
        solid = black_and_white.solid_levels(shown.astype(np.uint8, copy=False))
    return Marks(pixels, colours, levels, solid, kind)


def decide(masks: Mapping[str, Marks], legend: Legend | None) -> tuple[list[str], Tables]:
    """Returns the class names, and for each mask by its name the class of each stored value.

    The first reading that fits is taken: the colours of a table, black and white, numbers or a
    palette's indices, and one colour on black.
    """
    shown = {colour for marks in masks.values() for colour in marks.colours.values()}
    is_painted = any(x.kind == "colours" and not _is_grey(x) for x in masks.values())
    has_indices = _share_a_palette(masks) or bool(legend and legend.is_numbered)
    needs_colours = is_painted or not (has_indices or all(map(_is_grey, masks.values())))
    if legend and legend.colours and _names_the_colours(masks, legend, shown, needs_colours):
        if sides := _two_sides(masks, legend.colours, WHITE * GREY, has_indices=False):
            return legend.names, sides
        note(f"The masks are read by their colours, as {legend.source} lists them.")
        legend = legend.with_background(0 in shown, of_colours=True)
        meanings = {name: marks.colours for name, marks in masks.items()}
        classes = dict.fromkeys(_stray_colours(masks, legend), IGNORED) | legend.colours
        return legend.names, _tables(meanings, classes, legend, _as_colour)

    is_pair = legend is None or len(legend.names) == 2
    stated = legend.values if legend and legend.is_numbered else None
    if is_pair and (sides := _two_sides(masks, stated, WHITE, has_indices)):
        return legend.names if legend else UNNAMED_PAIR.copy(), sides
    if not needs_colours:
        meanings = _numbers(masks, legend)
    elif is_pair and len(shown) == 2 and 0 in shown:  # One colour on black.
        meanings = {k: {v: int(c != 0) for v, c in x.colours.items()} for k, x in masks.items()}
    else:
        example = next(name for name, marks in masks.items() if not _is_grey(marks))
        raise ValueError(
            f"Masks such as {example} are in colours, and no table says which class each is: "
            f"{some([_as_colour(colour) for colour in sorted(shown)], 6)}. {_WAY_OUT}."
        )
    pixels = _pixels(masks, meanings)
    if IGNORED not in (stated or ()):
        _check_that_white_is_void(meanings, pixels, legend)
    legend = legend.fitted_to(pixels.keys()) if legend else _guessed(masks, meanings, pixels)
    return legend.names, _tables(meanings, {IGNORED: IGNORED} | legend.values, legend, str)


def _stray_colours(masks: Mapping[str, Marks], legend: Legend) -> set[int]:
    """Returns the unlisted colours, if they are only specks in very few masks, as in CamVid."""
    strays, spoiled = set[int](), []
    for name, marks in masks.items():
        own = [value for value, colour in marks.colours.items() if colour not in legend.colours]
        if 2000 * sum(marks.pixels[value] for value in own) > sum(marks.pixels.values()):
            return set()
        strays.update(marks.colours[value] for value in own)
        spoiled += [name] if own else []
    if not spoiled or len(spoiled) > max(len(masks) // 50, len(masks) > 9):
        return set()
    note(f"A few pixels of {some(spoiled, 2)} have no class's colour, and are left out.")
    return strays


def _is_grey(marks: Marks) -> bool:
    return all(colour % GREY == 0 for colour in marks.colours.values())


def _as_colour(colour: int) -> str:
    return str((colour >> 16, colour >> 8 & 255, colour & 255))


def _pixels(masks: Mapping[str, Marks], meanings: Tables) -> Counter[int]:
    """Returns the set's pixels of each meaning."""
    pixels = Counter[int]()
    for name, marks in masks.items():
        for value, count in marks.pixels.items():
            pixels[meanings[name][value]] += count
    return pixels


def _solid(masks: Mapping[str, Marks]) -> set[int]:
    """Returns the greys that the set paints with. In one mask, a soft line may seem such."""
    solid, total, recurring, large = Counter[int](), Counter[int](), Counter[int](), set()
    for marks in masks.values():
        for value, count in marks.pixels.items():
            level = marks.levels[value]
            total[level] += count
            solid[level] += count * (level in marks.solid)
            if level in marks.solid and count > _AREA:
                large.add(level)
            recurring[level] += count > 3 and level == 1 and len(marks.pixels) <= 3
    if recurring[1] > max(len(masks) / 2, 2):  # Tiny objects, and 255 is void.
        large.add(1)
    return large | {level for level in total if 2 * solid[level] > total[level]}


def _palette_entries(masks: Iterable[Marks]) -> set[tuple[int, int]]:
    return {entry for marks in masks if marks.kind == "palette" for entry in marks.colours.items()}


def _share_a_palette(masks: Mapping[str, Marks]) -> bool:
    """An editor or an optimiser gives each file a palette of its own, and then an index lies."""
    entries = _palette_entries(masks.values())
    return len(entries) == len(dict(entries))


def _names_the_colours(
    masks: Mapping[str, Marks], legend: Legend, shown: set[int], needs_colours: bool
) -> bool:
    """Whether a table's colours are those of the masks, and not only for drawing them."""
    is_moved = any(
        colour in legend.colours and legend.colours[colour] != legend.values.get(index, IGNORED)
        for index, colour in _palette_entries(masks.values())
    )
    has_white = WHITE * GREY in shown & legend.colours.keys() and len(legend.names) == 2
    return needs_colours or is_moved or has_white or shown - {0} <= legend.colours.keys()


def _two_sides(
    masks: Mapping[str, Marks], stated: Table | None, white: int, has_indices: bool
) -> Tables | None:
    """Reads the masks as black and white, if they are that and nothing that is stated forbids it.

    Args:
        masks: The whole set.
        stated: The class of each value or colour, if the user has given those.
        white: What white is called there.
        has_indices: Whether the palettes' indices can be trusted.
    """
    levels = {name: marks.levels for name, marks in masks.items()}
    pixels = _pixels(masks, levels)
    if not black_and_white.is_black_and_white(pixels, _solid(masks)):
        return None
    is_sharp = len(pixels) <= 2 or not all(map(_is_grey, masks.values()))
    if has_indices and is_sharp and all(marks.kind == "palette" for marks in masks.values()):
        indices = {index for marks in masks.values() for index in marks.pixels}
        are_classes = _share_a_palette(masks) and indices <= (stated or {0: 0, 1: 1}).keys()
        # Saving black and white as a GIF puts white first, though it is far rarer.
        if are_classes and (stated or 2 * pixels[WHITE] > pixels[0]):
            return None
    if stated and 0 not in stated and len(stated) == 1:
        stated = {0: 0} | stated
    if stated is None or (white == WHITE and stated.keys() == {0, 1}):
        sides = (stated[0], stated[1]) if stated else (0, 1)
    elif stated.keys() == {0, white}:
        sides = (stated[0], stated[white])
    else:
        return None
    if len(pixels) > 2:
        note("The masks are black and white, and each grey pixel counts as the nearer of the two.")
    return {k: {v: sides[x > WHITE // 2] for v, x in own.items()} for k, own in levels.items()}


def _numbers(masks: Mapping[str, Marks], legend: Legend | None) -> Tables:
    """Returns the number that each stored value means: itself, or its level of grey."""
    greys = {k: {v: c // GREY for v, c in x.colours.items()} for k, x in masks.items()}
    palettes = {name: marks for name, marks in masks.items() if marks.kind == "palette"}
    if all(map(_is_grey, palettes.values())):
        levels = {level for name in palettes for level in greys[name].values()}
        indices = {index for marks in palettes.values() for index in marks.pixels}
        known = legend.values.keys() if legend else set()
        are_classes = levels <= known and (WHITE not in levels or not indices <= known)
        if are_classes or not _share_a_palette(masks):
            return greys
    note("The classes are the indices of the masks' palette, whatever their colours.")
    return greys | {name: {v: v for v in marks.pixels} for name, marks in palettes.items()}


def _check_that_white_is_void(
    meanings: Tables, pixels: Counter[int], legend: Legend | None
) -> None:
    """Refuses masks in which 255 may be the object, which would then be erased."""
    if legend and len(legend.names) > 2:
        if pixels.keys() == {0, WHITE}:
            raise ValueError(
                f"The masks are black and white, but {legend.source} has {len(legend.names)} "
                'classes. Say which is white, as in `class_names={"background": 0, "road": 255}`.'
            )
        return
    ones, whites = ({k for k, table in meanings.items() if v in table.values()} for v in (1, WHITE))
    others = pixels.total() - pixels[0] - pixels[WHITE]
    is_apart = pixels.keys() <= {0, 1, WHITE} and not ones & whites
    if ones and whites and (is_apart or 20 * others < min(pixels[0], pixels[WHITE])):
        raise ValueError(
            f"{min(ones)} marks its class with 1, but {min(whites)} has 255. Save the masks alike, "
            'or if 255 means no class, pass `class_names={"a": 0, "b": 1, "void": 255}`.'
        )


def _guessed(masks: Mapping[str, Marks], meanings: Tables, pixels: Counter[int]) -> Legend:
    values = sorted(pixels.keys() - {IGNORED})
    count = max(max(values, default=0) + 1, 2)
    if len(pixels) == 2 and values[0] == 0 and count > 6:  # One grey on black.
        return Legend("the masks", UNNAMED_PAIR.copy(), {0: 0, values[1]: 1}, {})
    is_smoothed = len(values) > max(32, 4 * len(_solid(masks)))
    if is_smoothed or min(values, default=0) < 0 or count > min(2 * len(values) + 2, IGNORED):
        odd = max(values, key=abs)
        example = next(name for name, table in meanings.items() if odd in table.values())
        raise ValueError(
            f"The masks' values are not class indices from 0: {some(values, 8)}. {example} has "
            f"{odd}. {'Save them without smoothing' if is_smoothed else _WAY_OUT}."
        )
    note("No classes.txt names the masks' classes.")
    names = UNNAMED_PAIR.copy() if count == 2 else list(map(str, range(count)))
    return Legend("the masks", names, {value: value for value in range(count)}, {})


def _tables(
    meanings: Tables, classes: Table, legend: Legend, worded: Callable[[int], str]
) -> Tables:
    faults = [
        f"{name} has {', '.join(map(worded, sorted(unknown)[:4]))}"
        for name, table in meanings.items()
        if (unknown := set(table.values()) - classes.keys())
    ]
    if faults:
        raise ValueError(
            f"{counted(len(faults), 'mask', 'have')} values that are none of the "
            f"{len(legend.names)} classes of {legend.source}. Give each value a class, or name it "
            "'void', there or in `class_names=` (--class-file). Masks that were resized or painted "
            f"with smoothing have such values too:{listed(faults)}"
        )
    tables = {k: {v: classes[meant] for v, meant in x.items()} for k, x in meanings.items()}
    present = {label for table in tables.values() for label in table.values()}
    if absent := [name for label, name in enumerate(legend.names) if label not in present]:
        note(f"No mask has the classes {some(absent)} of {legend.source}.")
    return tables
