"""Reads COCO's JSON files, which list images, categories and the annotations that join them."""

import json
import os
from json import JSONDecodeError
from pathlib import Path
from typing import Any, NamedTuple

from keras_vit.config import some
from keras_vit.data import names
from keras_vit.data.readers import split_lists
from keras_vit.data.readers.ledger import Ledger, Parts
from keras_vit.data.readers.tables import sheets
from keras_vit.data.readers.tables.image_lookup import Files

_MALFORMED = (KeyError, TypeError, AttributeError, OverflowError, RecursionError, JSONDecodeError)


class Entry(NamedTuple):
    """An image. Each annotation is as the file has it, with its category's "name" added."""

    source: str
    split: str
    size: tuple[int, int] | None  # Its height and width.
    annotations: list[dict[str, Any]]


class Index(NamedTuple):
    """What a data set's files say, together."""

    categories: list[str]
    images: dict[str, Entry]  # By their paths.
    missing: dict[str, str]  # Why each image that is listed cannot be used.


def files_in(ledger: Ledger) -> list[str]:
    """Returns COCO's files. Its "instances" come before its captions, key points and stuff."""
    found = [path for path in ledger.files if path.lower().endswith(".json")]
    instances = [path for path in found if "instances" in os.path.basename(path).lower()]
    indices = list(filter(is_index, instances)) or list(filter(is_index, found))
    of_splits = [x for x in found if indices and names.split_in(ledger.name(x))]
    cut_off = [
        x for x in of_splits if Path(x).read_bytes().rstrip(b"\0 \t\r\n")[-1:] not in (b"}", b"]")
    ]
    ledger.refuse(cut_off, "JSON files that are empty or cut off", "Replace or remove them.")
    return indices


def is_index(path: str) -> bool:
    """Whether a file has the keys of COCO's format."""
    if not path.lower().endswith(".json") or not os.path.isfile(path):
        return False
    if os.path.getsize(path) > sheets.BYTES.value:
        raise sheets.BYTES.error(path)
    content = Path(path).read_bytes().replace(b"\0", b"")  # Which UTF-16 has.
    return all(key in content for key in (b'"images"', b'"categories"', b'"category_id"'))


def read(paths: list[str], ledger: Ledger) -> Index:
    """Joins the files to the ledger's images. Each file's name or folder tells its split."""
    files, index = Files(ledger), Index([], {}, {})
    splits = {path: _split_of(ledger.files.get(path) or (Path(path).name,)) for path in paths}
    if None in splits.values() and "train" in splits.values():
        unnamed = [path for path in paths if not splits[path]]
        ledger.refuse(
            unnamed, "annotations of no known split", "Put train, val or test in the name."
        )
    for path, split in splits.items():
        try:
            _add(index, path, split, files, is_alone=len(paths) == 1)
        except _MALFORMED as error:
            problem = f"{error} is missing" if isinstance(error, KeyError) else error
            raise ValueError(f"{path} is not in COCO's format: {problem}.") from None
    ledger.use("annotations", paths)
    if any(splits.values()):  # A lone val.json is all the data there is.
        return index
    stated = split_lists.of_paths_or_lists(ledger, index.images)
    return index._replace(images={k: index.images[k]._replace(split=x) for k, x in stated.items()})


def _split_of(parts: Parts) -> str | None:
    return next(filter(None, map(names.split_in, reversed(parts))), None)


def _add(index: Index, path: str, split: str | None, files: Files, is_alone: bool) -> None:
    content = json.loads(Path(path).read_bytes())
    categories = _by_id(path, content, "categories")
    class_names = {key: _name_of(category) for key, category in categories.items()}
    if nameless := [key for key, name in class_names.items() if not name]:
        raise ValueError(f'Category {nameless[0]} in {path} has no name. Give it a "name".')
    images = _by_id(path, content, "images")
    annotations: dict[str, list[dict[str, Any]]] = {key: [] for key in images}
    for annotation in content["annotations"]:
        key, category = str(annotation["image_id"]), str(annotation["category_id"])
        if key not in images or category not in categories:
            raise ValueError(
                f"An annotation in {path} is of image {key!r} and category {category!r}, and the "
                "file does not list both."
            )
        annotations[key].append(annotation | {"name": class_names[category]})

    # Roboflow lists the project as a category above the others.
    used = {str(annotation["category_id"]) for annotation in content["annotations"]}
    above = {category.get("supercategory") for category in categories.values()}
    for key in names.in_order(categories):
        name = class_names[key]
        is_heading = name in above and categories[key].get("supercategory") != name
        if (key in used or not is_heading) and name not in index.categories:
            index.categories.append(name)

    hints = (Path(path).parent.name, Path(path).stem.rpartition("_")[2], split)
    for key, image in images.items():
        name = image["file_name"]
        found = files.find(name, hints) or files.moved(name, ())
        if found[1:]:
            raise ValueError(
                f"{name!r} in {path} fits {some(found, 2)}. Pass the folder that is meant as "
                "`images=` (--images)."
            )
        if not found:
            index.missing[os.path.join(files.root or "", name)] = f"it is missing ({path})"
            continue
        height, width = image.get("height", 0), image.get("width", 0)
        is_sized = all(isinstance(side, int | float) and side >= 1 for side in (height, width))
        size = (int(height), int(width)) if is_sized else None
        entry = Entry(path, split if split and not is_alone else "train", size, annotations[key])
        if (old := index.images.setdefault(found[0], entry)) is not entry:
            raise ValueError(
                f"{name!r} is listed twice, in {old.source} and in {path}. Pass the one file to "
                "use, or a folder that has only those of the splits."
            )


def ids_in(path: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the id of each of a file's images by its name, and of each category by its."""
    try:
        content = json.loads(Path(path).expanduser().read_bytes())
        used = {annotation["category_id"] for annotation in content.get("annotations", ())}
        categories = sorted(content["categories"], key=lambda x: x["id"] in used)  # Those win.
        return (
            {image["file_name"]: image["id"] for image in content["images"]},
            {_name_of(category): category["id"] for category in categories},
        )
    except _MALFORMED as error:
        raise ValueError(f"{path} is not in COCO's format: {error!r}.") from None


def _name_of(category: dict[str, Any]) -> str:
    return "" if category["name"] is None else names.visible(str(category["name"])).strip()


def _by_id(path: str, content: dict[str, Any], what: str) -> dict[str, dict[str, Any]]:
    found = {str(item["id"]): item for item in content[what]}
    if len(found) < len(content[what]):
        raise ValueError(f"Several {what} in {path} have the same id.")
    return found
