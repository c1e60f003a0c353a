"""Masks in files of their photos' names: beside them, or in folders of their own."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from keras_vit.config import some
from keras_vit.data import names
from keras_vit.data.dataset import Dataset
from keras_vit.data.readers import split_lists
from keras_vit.data.readers.ledger import Ledger
from keras_vit.data.readers.masks import appearance, examples, layers, legend, pairing, places
from keras_vit.data.readers.masks.legend import Legend
from keras_vit.data.readers.masks.pairing import Match, Places
from keras_vit.data.readers.tables import split_columns

LAYOUT = (
    "Put the images in a folder called images and masks of the same names in masks, or say which "
    "are the masks with `masks=` (--masks)."
)
_MOST_KINDS = 6  # Of folders or files among which the masks are looked for by their pixels.


class Sides(NamedTuple):
    """What a layout has found."""

    photos: Places
    masks: Places
    named: Legend | None
    lists: Collection[str] | None = None  # The files that may be split lists, unless any may.
    is_chosen: bool = False  # Whether the user has said which the masks are.


def by_names(ledger: Ledger, named: Legend | None, chosen: Collection[str] = ()) -> Sides:
    """Takes as the masks those that the user chose, or else those that are named as masks."""
    found = places.places_of(ledger.images)
    masks: Places = {path: place for path, place in found.items() if place.kind == "masks"}
    if chosen:
        ledger.leave_out("other masks", [path for path in masks if path not in chosen])
        masks = {path: found[path] for path in chosen}
    return Sides({x: found[x] for x in ledger.unexplained(found) if x not in masks}, masks, named)


def by_appearance(ledger: Ledger, named: Legend | None) -> Sides:
    """Takes as the masks the images of a folder, a format or a name that look like masks."""
    found = places.places_of(ledger.images)
    for kinds in _kinds(ledger, found):
        plain = [kind for kind in kinds if _are_masks(kind, _without(found, kind))]
        if plain:
            masks = {path: place for kind in plain for path, place in kind.items()}
            return Sides(_without(found, masks), masks, named)
    return Sides(found, {}, named)


def _without(found: Places, others: Places) -> Places:
    return {path: place for path, place in found.items() if path not in others}


def _kinds(ledger: Ledger, found: Places) -> Iterator[list[Places]]:
    """Yields a few ways to sort the images, of which one may part the masks from the photos."""
    ways: dict[object, dict[object, dict[str, places.Place]]] = defaultdict(
        lambda: defaultdict(dict)
    )
    for path, place in found.items():
        parts = ledger.images[path]
        ways["format"][os.path.splitext(path)[1].lower()][path] = place
        ways["ending"][pairing.ending(place.stem)][path] = place
        for depth, folder in enumerate(map(places.folder_named, parts[-2::-1][:3])):
            ways[depth][folder.kind, folder.rest][path] = place
    for kinds in ways.values():
        if 1 < len(kinds) <= _MOST_KINDS:
            yield list(kinds.values())


def _are_masks(masks: Places, photos: Places) -> bool:
    pairs = [(x.photos[0], path) for path, x in pairing.match(photos, masks).items()]
    return 2 * len(pairs) > len(masks) and appearance.look_like_masks(pairs)


def load(ledger: Ledger, sides: Sides, skip_corrupt: bool) -> Dataset:
    """Pairs the photos with the masks. Each of either must have its partner."""
    (photos, masks, named, lists, is_chosen), root = sides, ledger.root or Path()
    if not photos:
        raise ValueError(f"{root} has no images besides its masks. {LAYOUT}")
    matches = _matched(ledger, photos, masks)
    own = defaultdict[str, list[str]](list)
    for path, match in matches.items():
        own[match.photos[0]].append(path)
    _leave_out_strangers(ledger, photos, own, is_chosen)
    twins = (path for match in matches.values() for path in match.photos if path not in own)
    ledger.leave_out("other pictures of the same images", twins)

    has_splits = any(photos[path].split for path in own)
    stated = {x: (photos[x] if has_splits else masks[own[x][0]]).split for x in own}
    if not any(stated.values()):
        stated |= split_columns.of_paths(dict.fromkeys(own, ()))
    kept = ledger.unexplained(photos)
    splits = split_lists.apply(ledger, {x: stated.get(x, photos[x].split) for x in kept}, lists)
    for held in sorted({"validation", "test"} - {splits.get(path) for path in own}):
        ledger.leave_out(f"{held} images without masks", [x for x in splits if splits[x] == held])
        splits = {path: split for path, split in splits.items() if split != held}
    faults = {path: "it has no mask" for path in splits if path not in own}
    faults |= {path: "it is the mask of no image" for path in masks if path not in matches}
    found = {x: examples.Example(own[x], split) for x, split in splits.items() if x in own}
    used = [mask for path in found for mask in own[path]]
    named = named or _legend_above(root, used)
    ledger.leave_out("masks of images in no split list", set(matches).difference(used))
    dataset = examples.load(
        root, found, faults, named, skip_corrupt, _layer_names(ledger, matches, own, named)
    )
    ledger.leave_out("unfit images", dataset.skipped)
    ledger.use("images", found)
    ledger.use("masks", used)
    ledger.use("class table", named.files if named else ())
    return dataset


def _matched(ledger: Ledger, photos: Places, masks: Places) -> dict[str, Match]:
    """Of photos that share a name, that in the most plainly named folder of images is meant."""
    matches = pairing.match(photos, masks)
    for path, match in matches.items():
        if not match.photos[1:]:
            continue
        ranks = {x: (len(photos[x].folders), photos[x].kind != "photos") for x in match.photos}
        meant, *others = sorted(ranks, key=ranks.__getitem__)
        if ranks[meant] == ranks[others[0]]:
            raise ValueError(
                f"These files share a name, so it is unclear whose mask {ledger.name(path)} is: "
                f"{some(list(map(ledger.name, match.photos)))}. Keep one of them, or pass a table "
                "of images and masks."
            )
        matches[path] = match._replace(photos=[meant, *others])
    return matches


def _leave_out_strangers(
    ledger: Ledger, photos: Places, own: dict[str, list[str]], is_chosen: bool
) -> None:
    """Enters the images that need no mask, and refuses those that may be the real masks."""
    alone = {path: place for path, place in photos.items() if path not in own}
    paired = {path: photos[path] for path in own}
    if paired and _are_masks(alone, paired):
        if not is_chosen:
            ledger.refuse(alone, "more images that look like masks", layers.CHOOSE)
        ledger.leave_out("other masks", pairing.match(paired, alone))
    depth = min((len(ledger.images[path]) for path in own), default=0)
    ledger.leave_out_pictures([x for x in alone if len(ledger.images[x]) < depth], len(own))
    if paired and all(place.kind == "photos" for place in paired.values()):
        # Previews, depth maps and the like. An image of a new name may be a photo, though.
        others = {path: place for path, place in alone.items() if not place.kind}
        ledger.leave_out("other pictures of the same images", pairing.match(paired, others))
        ledger.leave_out_pictures([x for x in others if len(ledger.images[x]) <= 2], len(own))


def _legend_above(root: Path, masks: list[str]) -> Legend | None:
    """Reads the table of classes in the masks' folder, or in one above it."""
    folders = {root}
    for folder in map(Path, set(map(os.path.dirname, masks))):
        folders.update([folder], (x for x in folder.parents if x.is_relative_to(root)))
    return legend.agreed(root, [x for folder in sorted(folders) if (x := legend.beside(folder))])


def _layer_names(
    ledger: Ledger, matches: dict[str, Match], own: dict[str, list[str]], named: Legend | None
) -> dict[str, str]:
    """Returns the kind of each mask, where their names may tell their classes."""
    for paths in own.values():
        twins = {(matches[path].words, Path(path).stem.lower()) for path in paths}
        if len(twins) < len(paths):
            ledger.refuse(paths, "masks of one name for one image", layers.CHOOSE)
    common = set.intersection(*(set(match.words) for match in matches.values())) if own else set()
    found = {}
    for path, match in matches.items():
        name = next((word for word in match.words if word not in common), "")
        found[path] = re.sub(r"^\d+ ", "", name)
    if any(len({found[path] for path in paths}) > 1 for paths in own.values()):
        return found
    kinds = set(found.values())
    are_words = all(re.fullmatch(r"[^\W\d]+( [^\W\d]+)*", kind) for kind in kinds)
    are_listed = not named or kinds <= {" ".join(names.words(name)) for name in named.names}
    return found if are_words and are_listed and 1 < len(kinds) <= len(own) / 2 else {}
