"""Signs that a data set's folders or labels are not its classes. Each is put to the user."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path

from keras_vit.config import some, warn
from keras_vit.data import names

PICTURES = "(?:jpe?g|png|rgb|leftimg)?(?:images?|imgs?|photos?|pictures?|frames?)"
MARKINGS = (
    "(?:masks?|annotations?|annot|anns?|labels?|trimaps?|segs?|segmentations?(?:class|object)?"
    "|gt|groundtruths?)"
)
_PART = re.compile(rf".*{PICTURES}(?:part)?\d+|(?:.*part|batch|chunk|shard)\d+|images?|imgs?")
_SUBJECT = re.compile(r"(?:patient|subject|case|study|video|clip|seq|sequence|fold|scan)\d+")
_SPLIT_WORD = re.compile(
    r"(?<![a-z])(?:train(?:ing|val)?|test(?:ing)?|val(?:id|idation)?|eval(?:uation)?|holdout"
    r"|unlabell?ed)(?:set|data|images)?(?![a-z])"
)
_WAY_OUT = (
    "If the labels are in a table, pass that file or a DataFrame, with `label_column=` "
    "(--label-column)."
)


def squeezed(name: str) -> str:
    """Returns a name's letters and digits, in lower case."""
    return re.sub(r"[\W_]+", "", name.casefold())


def are_parts(folders: Iterable[str]) -> bool:
    """Whether all these folders are named as the pieces of a download are."""
    return all(_PART.fullmatch(squeezed(name)) for name in folders)


def markings(folders: Collection[str]) -> list[str]:
    """Returns the folders of masks or annotations, where one of images lies beside them."""
    if not any(re.fullmatch("(?:jpeg)?(?:images?|imgs?)", squeezed(name)) for name in folders):
        return []
    return [name for name in folders if re.fullmatch(MARKINGS, squeezed(name))]


def of_folders(root: Path, classes: dict[str, list[str]]) -> None:
    """Warns if the training folders, whose files these are, may be something else than classes."""
    if len(classes) < 2:
        return
    start = f"The folders {some(list(classes))} of {root} are taken as the classes, but"
    spaced = [re.sub("(?<=[a-z])(?=[A-Z])", " ", name).casefold() for name in classes]
    inner = Counter(_subfolders(root, name, paths) for name, paths in classes.items())
    plain = [squeezed(name) for name in classes]
    if sum(bool(_SPLIT_WORD.search(name)) for name in spaced) > 1:
        warn(f"{start} they are named like splits. Call splits train, validation and test.")
    elif any(map(_PART.fullmatch, plain)) or all(map(_SUBJECT.fullmatch, plain)):
        warn(f"{start} they are named like parts of a download, or like subjects. {_WAY_OUT}")
    elif shared := next((x for x, count in inner.items() if len(x) > 1 and count > 1), None):
        warn(
            f"{start} several of them hold the same folders, {some(sorted(shared))}. If those "
            "are the classes or the splits, arrange them as train/CLASS and test/CLASS, or list "
            "the images in a DataFrame."
        )
    else:
        of_counts(len(classes), sum(map(len, classes.values())), f"The folders of {root}")


def _subfolders(root: Path, name: str, paths: list[str]) -> frozenset[str]:
    below = (names.normal(folder) for folder in set(map(os.path.dirname, paths)))
    start = os.path.join(names.normal(str(root)), name, "")
    return frozenset(x[len(start) :].partition(os.sep)[0] for x in below if x.startswith(start))


def of_counts(classes: int, images: int, subject: str) -> None:
    """Warns if nearly every image has a class to itself, as it would with names or numbers."""
    if classes > max(20, images / 2):
        warn(
            f"{subject} give {classes:,} classes for {images:,} images, so they may be names or "
            f"measurements, and not classes. {_WAY_OUT} For numbers, "
            'pass `task="regression"` (--task).'
        )


def of_masks(paths: list[str]) -> None:
    """Warns of files that are named as another image's mask: 1_mask.png, or a_masks/1.png."""
    stems = {os.path.splitext(path)[0].casefold(): path for path in paths}
    ending = re.compile(rf"[ _.-]+{MARKINGS}(?:[ _-]?\d+)?(?=$|[/\\][^/\\]*$)")
    without = {stem: ending.sub("", stem) for stem in stems}
    masks = [stems[stem] for stem, photo in without.items() if photo != stem and photo in stems]
    if masks:
        warn(
            f"{len(masks):,} images are named as the masks of others, such as {masks[0]}, and are "
            'taken as photos. If they are masks, move them, or pass `task="segmentation"` (--task).'
        )


def of_arrays(root: Path, paths: list[str]) -> None:
    """Refuses files such as x_train.npy, each of which holds all the images or all the labels."""
    whole = re.compile(r"(?i)((train|test|val)_?)?(x|y|images|labels)(_?(train|test|val))?\.npy")
    if paths and all(whole.fullmatch(os.path.basename(path)) for path in paths):
        raise ValueError(f"{root} holds arrays, not a file for each image. {names.FOR_ARRAYS}")
