"""YOLO's text files, one for each image, with a data.yaml or a list of the classes."""

import os
import re
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from keras_vit.config import note, some
from keras_vit.data import names
from keras_vit.data.readers import split_lists
from keras_vit.data.readers.boxes import pairing
from keras_vit.data.readers.boxes.annotations import Annotation, Labels
from keras_vit.data.readers.ledger import Ledger
from keras_vit.data.readers.tables import listings, sheets
from keras_vit.images import boxes

_CLASS_LIST = re.compile(r"(?i)_?(classes|labels|names)\.txt|.*\.(names|labels)")
_BOX_LINE = re.compile(r"\s*\d+(\.0*)?([ \t,;]+[-+]?[\d.]+([eE][-+]?\d+)?){4}")


def is_settings(path: str | Path) -> bool:
    """Whether a file may be a data.yaml."""
    return str(path).lower().endswith((".yaml", ".yml"))


def files_in(ledger: Ledger) -> list[str]:
    """Returns the text files, if any of them begins with a class and a box."""
    paths = [path for path in ledger.files if path.lower().endswith(".txt")]
    paths = [path for path in paths if not _CLASS_LIST.fullmatch(os.path.basename(path))]
    return paths if any(map(_has_boxes, paths)) else []


def _has_boxes(path: str) -> bool:
    return bool(_BOX_LINE.match(listings.start_of(Path(path))))


def folder_of(file: Path) -> Path:
    """Returns the folder of the data that a data.yaml describes."""
    stated = file.parent / Path(str(_settings(str(file)).get("path") or ".")).expanduser()
    return Path(os.path.normpath(stated)) if stated.is_dir() else file.parent


def read(
    paths: list[str], ledger: Ledger, given: list[str] | None, file: str | None = None
) -> Labels:
    """Reads each file. `given` are the user's class names, and `file` their data.yaml."""
    settings = _find_settings(ledger, file)
    class_names = given or _class_names(settings, ledger)
    images = pairing.images_of(paths, ledger)
    missing = {x: "its image is missing" for x in paths if x not in images and _has_boxes(x)}
    # An image without a file has no objects, unless its whole folder is unlabelled.
    folders = set(map(os.path.dirname, images.values()))
    nothing = Annotation("", np.empty((0, 4)), [], [], None, True)
    annotations = {x: nothing for x in ledger.images if os.path.dirname(x) in folders}
    for path, image in images.items():
        try:
            annotations[image] = _annotation(path, ledger, class_names, "kpt_shape" in settings)
        except ValueError as error:
            missing[image] = f"{ledger.name(path)} cannot be read: {error}"
            del annotations[image]
    ledger.use("annotations", images)
    if not class_names:
        class_names = names.in_order({name for x in annotations.values() for name in x.classes})
        note("There is no data.yaml or classes.txt, so the classes are called by their numbers.")
    splits = _stated_splits(settings, ledger, list(annotations))
    return Labels(annotations, splits, class_names, missing)


def _annotation(path: str, ledger: Ledger, class_names: list[str], has_points: bool) -> Annotation:
    corners, classes = [], []
    for number, line in enumerate(sheets.text_of(Path(path)).splitlines(), 1):
        # Between spaces, a comma is a decimal one.
        words = line.replace(",", ".").split() if re.search(r"\d\s+\d", line) else line.split(",")
        if not line.strip():
            continue
        try:
            label, *values = np.asarray_chkfinite(words, float)
        except ValueError:
            raise ValueError(f"line {number} is not numbers") from None
        if len(values) in (4, 5) or (has_points and len(values) > 4):  # A score or points follow.
            corners.append(boxes.from_centre_and_size(np.array([values[:4]]))[0])
        elif len(values) >= 6 and len(values) % 2 == 0:  # An outline.
            points = np.reshape(values, (-1, 2))
            corners.append(np.append(points.min(axis=0), points.max(axis=0)))
        else:
            raise ValueError(f"line {number} is not a class and four numbers")
        if label % 1 or not 0 <= label < (len(class_names) or np.inf):
            known = f", but there are {len(class_names)}, from 0" if class_names else ""
            raise ValueError(f"line {number} has the class {label:g}{known}")
        classes.append(class_names[int(label)] if class_names else str(int(label)))
    rows = np.reshape(corners, (-1, 4))
    return Annotation(ledger.name(path), rows, classes, [False] * len(classes), None, True)


def _settings(path: str) -> dict[str, Any]:
    try:  # With this loader every value is text, so that a class may be called "no" or "007".
        content = yaml.load(sheets.text_of(Path(path)), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"{path} is not YAML: {' '.join(str(error).split())}") from None
    return {key.lower(): x for key, x in content.items()} if isinstance(content, dict) else {}


def _find_settings(ledger: Ledger, file: str | None) -> dict[str, Any]:
    found = {x: _settings(x) for x in ([file] if file else filter(is_settings, ledger.files))}
    found = {path: settings for path, settings in found.items() if "names" in settings}
    if len(found) > 1:
        several = some(list(map(ledger.name, found)))
        raise ValueError(f"{ledger.root} has {several}. Pass the path of the one to use.")
    ledger.use("classes and splits", found)
    return next(iter(found.values()), {})


def _class_names(settings: dict[str, Any], ledger: Ledger) -> list[str]:
    if stated := settings.get("names"):
        if isinstance(stated, dict):
            stated = [stated.get(str(number)) for number in range(len(stated))]
        if not isinstance(stated, list) or not all(isinstance(x, str) and x for x in stated):
            raise ValueError("The `names` of a data.yaml must be a list, or be numbered from 0.")
        return [name.strip() for name in stated]
    paths = [path for path in ledger.files if _CLASS_LIST.fullmatch(os.path.basename(path))]
    lines = (map(str.strip, sheets.text_of(Path(path)).splitlines()) for path in paths)
    lists = {tuple(filter(None, own)) for own in lines}
    if len(lists) > 1:
        way_out = "Pass the right one as `class_names=` (--class-file)."
        ledger.refuse(paths, "lists of classes that differ", way_out)
    ledger.use("classes", paths)
    return list(lists.pop()) if lists else []


def _stated_splits(settings: dict[str, Any], ledger: Ledger, images: list[str]) -> dict[str, str]:
    """Goes by the folders in a data.yaml. Without those, by split lists or by the paths."""
    inside: dict[tuple[str, ...], list[str]] = {}
    for image in images:
        folders = tuple(map(names.loose, ledger.files[image][:-1]))
        for depth in range(len(folders)):
            inside.setdefault(folders[: depth + 1], []).append(image)
    splits: dict[str, str] = {}
    for split in ("train", "validation", "test"):  # So training keeps a folder that both name.
        for key, stated in settings.items():
            entries = stated if isinstance(stated, list) else [stated]
            for entry in entries if names.split_named(key) == split else ():
                # The path may begin on another machine, or with Roboflow's "..".
                parts = tuple(filter(None, re.split(r"[/\\]", names.loose(str(entry)))))
                endings = (parts[start:] for start in range(len(parts)))
                for image in next(filter(None, map(inside.get, endings)), []):
                    splits.setdefault(image, split)
    if len(set(splits.values())) < 2 or "train" not in splits.values():
        return split_lists.of_paths_or_lists(ledger, images)
    ledger.leave_out("images in no split", [image for image in images if image not in splits])
    return splits
