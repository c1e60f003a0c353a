"""The classes of a set of masks, as a file or an argument lists them."""

import json
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from keras_vit.config import note, some
from keras_vit.data import names
from keras_vit.data.readers.masks.class_tables import Entry, entries_of, marked
from keras_vit.data.targets.mask_values import UNNAMED_PAIR
from keras_vit.images import IGNORED

_FILE = re.compile(
    r"_?(class(es)?([ _-]?(names|dict(_seg)?|colou?rs))?|label[ _-]?(map|colou?rs|names)|labels"
    r"|colou?r[ _-]?map|colou?rs|palette)\.(txt|csv|tsv)|id2label\.json",
    re.IGNORECASE,
)
_NO_CLASS = ("void", "ignore", "ignored", "__ignore__")


class Legend(NamedTuple):
    """Class names, with the class that each value of a mask stands for, and each colour."""

    source: str
    names: list[str]
    values: dict[int, int]
    colours: dict[int, int]
    is_numbered: bool = False  # Whether the values were stated, and are not just the lines' order.
    files: tuple[Path, ...] = ()

    def fitted_to(self, values: Collection[int]) -> Self:
        """Returns the legend for masks with these values, which may count from 1."""
        if self.is_numbered:
            return self.with_background(0 in values)
        if 0 not in values and len(self.values) in values:
            note(f"The masks count the classes of {self.source} from 1.")
            return self._replace(values={value + 1: x for value, x in self.values.items()})
        return self

    def with_background(self, has_zero: bool, of_colours: bool = False) -> Self:
        """Makes the background of 0, or of black, if the masks have that and the table does not."""
        table = self.colours if of_colours else self.values
        if not has_zero or 0 in table or any(map(_is_background, self.names)):
            return self
        note(f"{self.source} lacks the masks' 0, which is the background unless it is named void.")
        moved = {0: 0} | {key: x if x == IGNORED else x + 1 for key, x in table.items()}
        new = self._replace(names=_checked(self.source, ["background", *self.names]))
        return new._replace(colours=moved) if of_colours else new._replace(values=moved)


def of_names(source: str, class_names: Sequence[str]) -> Legend:
    """Returns the legend of classes that count from 0, whatever they are called."""
    values = {value: value for value in range(len(class_names))}
    return Legend(source, _checked(source, list(class_names)), values, {})


def for_objects(
    kinds: Sequence[str], named: Legend | None, source: str
) -> tuple[Legend, dict[str, int]]:
    """Returns the classes of masks that are drawn from objects of these kinds, and each kind's.

    A kind is a name, or a value of `named`, or "" where there is only one.
    """
    if named is None and "" in kinds and kinds[1:]:
        raise ValueError(f"Some objects in {source} have a class, and some have none.")
    own = [kind or UNNAMED_PAIR[1] for kind in kinds if not _is_background(kind)]
    own = [kind for kind in own if kind.casefold() not in _NO_CLASS]
    class_names = named.names if named else ["background", *(own or UNNAMED_PAIR[1:])]
    is_first_free = named and named.values.get(0) == 0 and class_names[0] not in kinds
    if named and not (is_first_free or _is_background(class_names[0])):
        class_names = ["background", *class_names]
    by_name = {tuple(names.words(name)): label for label, name in enumerate(class_names)}
    by_name |= {(name,): IGNORED for name in _NO_CLASS} | {("background",): 0}
    labels = {}
    for kind in kinds:
        value = named.values.get(int(kind)) if named and kind.isdecimal() else None
        if kind in class_names:
            labels[kind] = class_names.index(kind)
        elif (words := tuple(names.words(kind))) in by_name:
            labels[kind] = by_name[words]
        elif named and value is not None:
            labels[kind] = value if value == IGNORED else class_names.index(named.names[value])
        elif not kind and len(class_names) == 2:
            labels[kind] = 1
        else:
            raise ValueError(f"{source} has {kind!r}, which is none of {some(class_names)}.")
    found = of_names(source, class_names)
    return found._replace(values=found.values | {IGNORED: IGNORED}, is_numbered=True), labels


def beside(*folders: Path) -> Legend | None:
    """Reads the table of classes in the first of these folders that has one."""
    for folder in folders:
        found = [e for e in names.entries(folder) if _FILE.fullmatch(e.name) and e.is_file()]
        # A labels.csv more often lists images.
        paths = [Path(entry) for entry in found if not re.match(r"(?i)labels\.[ct]sv", entry.name)]
        if paths:
            return agreed(folder, list(map(given, paths)))
    return None


def agreed(folder: Path, legends: list[Legend]) -> Legend | None:
    """Returns the fullest of a folder's tables, which must all have the same classes."""
    paths = tuple(path for legend in legends for path in legend.files)
    if len({tuple(legend.names) for legend in legends}) > 1:
        shown = some([os.path.relpath(path, folder) for path in paths])
        raise ValueError(
            f"{folder} has tables of classes that differ: {shown}. If one is right for all the "
            "masks, pass it as `class_names=` (--class-file)."
        )
    return max(legends, key=lambda x: len(x.colours))._replace(files=paths) if legends else None


def given(classes: Any) -> Legend:
    """Reads `class_names=`: a list, a dict of each name's value or colour, or a file's path."""
    if isinstance(classes, str | os.PathLike):
        if not (path := Path(classes).expanduser()).is_file():
            raise FileNotFoundError(f"There is no table of classes at {path}.")
        if path.suffix.lower() == ".json":
            found = given(json.loads(path.read_bytes()))._replace(source=path.name)
        else:
            found = _legend(path.name, entries_of(path))
        return found._replace(files=(path.absolute(),))
    if not isinstance(classes, Iterable):
        raise TypeError(f"`class_names` must be a list, a dict or a path. Received {classes!r}.")
    if not isinstance(classes, Mapping):
        return _legend("`class_names`", [Entry(str(name)) for name in classes])
    entries = []
    for name, mark in classes.items():
        if str(name).isdecimal() and isinstance(mark, str) and not marked(name, mark):
            name, mark = mark, name  # As transformers' `id2label` has them.
        entry = marked(name, mark if isinstance(mark, str) else _listed(mark))
        if not isinstance(name, str) or entry is None or entry[1:] == (None, None):
            raise ValueError(
                '`class_names` must map each name to a value or a colour, as in {"road": 7} or '
                f'{{"road": (128, 64, 128)}}. Received {name!r}: {mark!r}.'
            )
        entries.append(entry)
    return _legend("`class_names`", entries)


def _listed(mark: Any) -> str:
    return " ".join(map(str, mark)) if isinstance(mark, Iterable) else str(mark)


def _legend(source: str, entries: list[Entry]) -> Legend:
    if all(entry.value is not None for entry in entries):
        entries = sorted(entries, key=lambda entry: entry.value or 0)
    kept = [entry for entry in entries if entry.name.casefold() not in _NO_CLASS]
    found = list(dict.fromkeys(entry.name for entry in kept))  # A class may have several colours.
    is_plain = all(entry[1:] == (None, None) for entry in entries)
    if is_plain and len(found) < len(kept):
        twice = [name for name, count in Counter(x.name for x in kept).items() if count > 1]
        raise ValueError(f"{source} lists {some(twice)} twice.")

    start = int(len(_checked(source, found)) == 1)  # One name is that of the foreground.
    is_numbered = any(entry.value is not None for entry in entries)
    legend = Legend(source, ["background", *found] if start else found, {}, {}, is_numbered)
    for place, entry in enumerate(entries):
        label = found.index(entry.name) + start if entry in kept else IGNORED
        value = place + (len(entries) == 1) if entry.value is None else entry.value
        for table, key in ((legend.values, value), (legend.colours, entry.colour)):
            if key is not None and table.setdefault(key, label) != label:
                kind = "value" if table is legend.values else "colour"
                raise ValueError(f"In {source}, {entry.name!r} has the {kind} of another class.")
    if start:
        legend.values.setdefault(0, 0)
        legend.colours.update({0: 0} if legend.colours and 0 not in legend.colours else {})
    if ignored := [entry.name for entry in entries if entry not in kept]:
        note(f"Pixels that are {some(ignored)} have no class, and are left out.")
    return legend


def _checked(source: str, class_names: list[str]) -> list[str]:
    if not 0 < (count := len(class_names)) <= IGNORED:
        raise ValueError(f"{source} has {count:,} classes, and masks may have 1 to {IGNORED}.")
    return class_names


def _is_background(name: str) -> bool:
    return names.words(name) == ["background"]
