"""Makes a data set of photos and their masks, whatever layout has paired them."""

import contextlib
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from keras_vit.config import counted, listed, note, warn
from keras_vit.data.dataset import SPLITS, Dataset
from keras_vit.data.readers.masks import appearance, layers, values
from keras_vit.data.readers.masks.legend import Legend
from keras_vit.data.readers.scanning import scan
from keras_vit.data.sources.base import digest_of
from keras_vit.data.splits import Split
from keras_vit.data.targets import Masks
from keras_vit.data.targets.mask_stores import MaskFile, MaskFiles
from keras_vit.data.targets.mask_values import UNNAMED_PAIR
from keras_vit.images import label_maps, pictures, reading
from keras_vit.images.label_maps import Drawing

Pair = tuple[str, str | Drawing]  # A photo's path, and its mask.


class Example(NamedTuple):
    """What is known of a photo."""

    masks: Sequence[str | Drawing]
    split: str


class _Examined(NamedTuple):
    digest: int
    shape: tuple[int, ...]
    turns: list[int]  # Those that fit it to its photo.
    has_own_turn: bool
    marks: values.Marks


def load(
    root: Path,
    examples: Mapping[str, Example],
    faults: dict[str, str],
    named: Legend | None,
    skip_corrupt: bool,
    layer_names: Mapping[str, str] | None = None,
) -> Dataset:
    """Checks the photos and their masks.

    Args:
        root: What messages call the data set.
        examples: By the photos' paths.
        faults: Why each file that is known to be unfit is.
        named: The classes, if they are stated.
        skip_corrupt: Whether unfit files are left out, and not an error.
        layer_names: The class that each file shows, where a photo has a mask for each class.
    """
    if faults and not (skip_corrupt and examples):
        raise ValueError(
            f"{len(faults):,} of the images in {root} cannot be used. Mend that, or leave them out "
            "with `skip_corrupt=True` (--skip-corrupt):"
            + listed(f"{path}: {why}" for path, why in faults.items())
        )
    scanned = scan(list(examples), root)
    scanned.unreadable |= faults | dict.fromkeys(scanned.others, "it is not an image")
    scanned.report(root, skip_corrupt)
    pairs = [(path, mask) for path in scanned.images for mask in examples[path].masks]
    found, class_names, unfit = read_masks(pairs, named, skip_corrupt, bool(layer_names))
    stacks = {
        path: [found[path, mask] for mask in examples[path].masks]
        for path in scanned.images
        if path not in unfit
    }
    if layer_names:
        stacks, class_names = layers.as_classes(stacks, layer_names, class_names, named)
    masks = {path: layers.joined(stack) for path, stack in stacks.items()}
    if several := sum(len(stack) > 1 for stack in stacks.values()):
        note(
            f"{counted(several, 'image', 'have')} several masks, which are joined, with the "
            "smaller on top."
        )

    def split(name: str) -> Split | None:
        own = {path: mask for path, mask in masks.items() if examples[path].split == name}
        targets = Masks(MaskFiles(list(own.values())), class_names)
        return Split(scanned.files(list(own)), targets) if own else None

    train, validation, test = map(split, SPLITS)
    return Dataset(
        root.name, class_names, train, validation, test, skipped=scanned.unreadable | unfit
    )


def read_masks(
    pairs: Sequence[Pair], named: Legend | None, skip_corrupt: bool, are_layers: bool = False
) -> tuple[dict[Pair, MaskFile], list[str], dict[str, str]]:
    """Returns the masks, their class names, and why each photo that is left out is."""
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        results = dict(zip(pairs, pool.map(_examine, pairs), strict=True))
    turns = _turns({pair: x for pair, x in results.items() if isinstance(x, _Examined)})
    unfit = {}
    for (photo, mask), found in results.items():
        if (photo, mask) not in turns:
            why = found if isinstance(found, str) else "it is unclear if it turns with its photo"
            unfit[photo] = f"{_name(mask)}: {why}"
    sound = {k: x for k, x in results.items() if isinstance(x, _Examined) and k[0] not in unfit}
    if not sound or (unfit and not skip_corrupt):
        raise ValueError(
            f"{counted(len(unfit), 'mask')} cannot be used. Replace them, or leave their images "
            f"out with `skip_corrupt=True` (--skip-corrupt):{listed(unfit.values())}"
        )
    if unfit:
        warn(
            f"{counted(len(unfit), 'mask')} cannot be used, and each one's image is left out:"
            + listed(unfit.values())
        )

    marks = {_name(mask): found.marks for (_, mask), found in sound.items()}
    class_names, tables = (are_layers and _as_layers(marks)) or values.decide(marks, named)
    masks = {}
    for pair, found in sound.items():
        table, pixels = tables[_name(pair[1])], Counter[int]()
        for value, count in found.marks.pixels.items():
            pixels[table[value]] += count
        size = found.shape[::-1] if turns[pair] > 4 else found.shape
        masks[pair] = MaskFile(pair[1], found.digest, size, turns[pair], table, pixels)
    return masks, class_names, unfit


def _as_layers(marks: Mapping[str, values.Marks]) -> tuple[list[str], values.Tables] | None:
    """Reads masks that each show one class, if they do. Their values then say nothing of which."""
    with contextlib.suppress(ValueError):
        if (found := values.decide(marks, None))[0] == UNNAMED_PAIR:
            return found
    return None


def _name(mask: str | Drawing) -> str:
    return mask if isinstance(mask, str) else mask.name


def _examine(pair: Pair) -> _Examined | str:
    """Returns what a mask holds, or why it is of no use."""
    photo, source = pair
    try:
        content = Path(source).read_bytes() if isinstance(source, str) else source.content()
        mask = label_maps.read(content if isinstance(source, str) else source)
        turns = label_maps.turns_for(mask, photo)
        marks = values.marks_of(mask)
    except Exception as error:  # Each decoder has its own exceptions for damage.
        return reading.why_unreadable(error)
    return _Examined(digest_of(content), mask.values.shape, turns, mask.orientation != 1, marks)


def _turns(masks: Mapping[Pair, _Examined]) -> dict[Pair, int]:
    """Returns how to turn each mask. Those for which that cannot be known are missing.

    A tool draws all its masks on the photos as they are shown, or all on the stored pixels. The
    masks that fit their photos in only one of those ways tell which it was.
    """
    turns = {pair: found.turns[0] for pair, found in masks.items() if len(found.turns) == 1}
    unsure = {pair: found.turns[0] for pair, found in masks.items() if pair not in turns}
    if not unsure:
        return turns
    telling = [pair for pair in turns if not masks[pair].has_own_turn]
    are_upright = {turns[pair] == 1 for pair in telling if label_maps.is_turned(pair[0])}
    if len(are_upright) > 1:
        return turns
    if not are_upright:
        stored = {x: label_maps.read(x[1]).values for x in appearance.sample(list(unsure))}
        readings = ((k[0], pictures.upright(x, unsure[k]), x) for k, x in stored.items())
        are_upright = {appearance.second_fits_better(readings)}
    if are_upright.pop():
        note("The masks were drawn on the photos as their EXIF tags show them.")
        return turns | dict.fromkeys(unsure, 1)
    note("The masks turn with their photos' EXIF tags.")
    return turns | unsure
