"""Joins the masks of a photo that has several: one for each object, or one for each class."""

from collections.abc import Mapping, Sequence

import numpy as np

from keras_vit.config import note, some
from keras_vit.data import names
from keras_vit.data.readers.masks import appearance, legend
from keras_vit.data.readers.masks.legend import Legend
from keras_vit.data.targets.mask_stores import MaskFile
from keras_vit.data.targets.mask_values import UNNAMED_PAIR
from keras_vit.images import IGNORED, label_maps

Stacks = dict[str, list[MaskFile]]  # By the photos' paths.
CHOOSE = "Choose one kind with `masks=` (--masks), by its folder or by a pattern as in '*_gt.png'."


def joined(stack: Sequence[MaskFile]) -> MaskFile:
    """Lays smaller masks on larger ones, so that none is hidden."""
    if len(stack) == 1:
        return stack[0]
    largest, *others = sorted(stack, key=lambda mask: -_area(mask))
    mask = largest._replace(above=tuple(others))
    return mask._replace(pixels=label_maps.count_values(mask.read()))


def _area(mask: MaskFile) -> int:
    return sum(count for label, count in mask.pixels.items() if label not in (0, IGNORED))


def as_classes(
    stacks: Stacks, layer_names: Mapping[str, str], found: list[str], named: Legend | None
) -> tuple[Stacks, list[str]]:
    """Makes a class of each kind of mask. `found` are the classes that their values gave."""
    kinds = names.in_order(set(layer_names.values()))
    mixed = [x for x in stacks.values() if len({layer_names[str(y.source)] for y in x}) > 1]
    if found != UNNAMED_PAIR or "" in kinds or _show_the_same(stacks, layer_names):
        if not mixed:
            return stacks, found
        raise ValueError(
            "An image has masks of several kinds, which are not one for each class: "
            f"{some([mask.source for mask in mixed[0]], 3)}. {CHOOSE}"
        )
    classes, labels = legend.for_objects(kinds, named, "The folder of masks")

    def relabelled(mask: MaskFile) -> MaskFile:
        new = {0: 0, 1: labels[layer_names[str(mask.source)]], IGNORED: IGNORED}
        table = {value: new[label] for value, label in mask.table.items()}
        return mask._replace(table=table, pixels={new[k]: x for k, x in mask.pixels.items()})

    note("Each class has masks of its own, and is called as their folder or files are.")
    return {photo: list(map(relabelled, stack)) for photo, stack in stacks.items()}, classes.names


def _show_the_same(stacks: Stacks, layer_names: Mapping[str, str]) -> bool:
    """Whether two kinds of masks mostly cover one another, as those of two people do."""
    overlaps = []
    for stack in appearance.sample([stack for stack in stacks.values() if stack[1:]]):
        by_kind = {layer_names[str(mask.source)]: mask for mask in stack}
        shown = [mask.read() == 1 for mask in list(by_kind.values())[:8]]
        pairs = [(a, b) for i, a in enumerate(shown) for b in shown[:i] if (a | b).any()]
        if pairs:
            overlaps.append(max((a & b).sum() / (a | b).sum() for a, b in pairs))
    return bool(overlaps) and np.median(overlaps).item() > 0.5
