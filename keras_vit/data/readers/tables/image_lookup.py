"""Finds the file that a label file's row means."""

import os
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from keras_vit.data import names
from keras_vit.data.readers.ledger import Ledger, Parts
from keras_vit.images import may_be_image

_FULL_PATH = re.compile(r"[/\\~]|[A-Za-z]+:[/\\]")  # An address counts too.
_UNTIDY = re.compile(r"[^!-~]|\\")  # A path without these is already as `_parts` would make it.
_PLAIN_NAME = re.compile(r"\w[\w.-]*", re.ASCII)
_WHOLE_NUMBER = re.compile(r"0*(\d+?)(?:[.,]0+)?")


def as_number(name: str) -> str:
    """A spreadsheet turns the id 007 into 7, and pandas turns that into 7.0."""
    match = _WHOLE_NUMBER.fullmatch(name)
    return match[1] if match else names.loose(name)


_SPELLINGS: tuple[Callable[[str], str], ...] = (str, names.loose, as_number)  # Strictest first.


class _Index:
    """Paths by their endings. Most endings have one, and a list for each would be slow to make."""

    def __init__(self) -> None:
        self.first: dict[str, str] = {}
        self.more: dict[str, list[str]] = {}

    def add(self, ending: str, path: str) -> None:
        if (first := self.first.setdefault(ending, path)) != path:
            self.more.setdefault(ending, [first]).append(path)

    def get(self, ending: str) -> list[str]:
        return self.more.get(ending) or ([self.first[ending]] if ending in self.first else [])


class Files:
    """A ledger's files, looked up by the end of their path."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger, self.root = ledger, ledger.root
        self.parts = {
            path: _parts("/".join(parts)) if _UNTIDY.search("".join(parts)) else parts
            for path, parts in ledger.files.items()
        }
        self.folders = {folder for parts in self.parts.values() for folder in parts[:-1]}
        self.deepest = max(map(len, self.parts.values()), default=0)
        self.indices: dict[tuple[int, int], _Index] = {}
        self.groups: dict[tuple[object, ...], dict[str | None, list[str]]] = {}

    def find(self, name: str, hints: tuple[str | None, ...]) -> list[str]:
        """Returns the images that a name fits best.

        Args:
            name: A file's name or path, with or without its extension.
            hints: The row's split and label. Of several that fit, one in such a folder wins.
        """
        wanted = _parts(name)
        for spelling in range(len(_SPELLINGS)):
            for depth in range(min(len(wanted), self.deepest), 0, -1):
                ending = "/".join(map(_SPELLINGS[spelling], wanted[-depth:]))
                found = self._index(spelling, depth).get(ending)
                # A path may begin on another machine. But dog/1.jpg is never cat/1.jpg.
                if depth < len(wanted):
                    found = [path for path in found if len(self.parts[path]) == depth]
                if len(found) == 1 and self.parts[found[0]][-1] == wanted[-1]:
                    return found
                if found and (found := self._best(found, (spelling, wanted, depth), hints)):
                    return found
        return []

    def moved(self, name: str, classes: Collection[str]) -> list[str]:
        """Returns the images that end as a full path does, which has come from another machine.

        The folders in which the two differ must not tell images apart, as two `classes` or two
        splits would, or two folders that are both here.
        """
        wanted = _parts(name)
        longest = min(len(wanted), self.deepest) - 1 if _FULL_PATH.match(name) else 0
        for depth in range(longest, 0, -1):
            if found := self._index(0, depth).get("/".join(wanted[-depth:])):
                theirs, ours = wanted[-depth - 1], self.parts[found[0]][-depth - 1 :][0]
                splits = {names.split_named(theirs), names.split_named(ours)} - {None}
                is_other_class = theirs in classes and ours in classes
                if theirs in self.folders or is_other_class or len(splits) > 1:
                    return []
                return list(filter(may_be_image, found))
        return []

    def is_spelled_out(self, name: str, path: str) -> bool:
        """Whether a name gives the folders that its image is in, from the root on."""
        folders = _parts(name)[:-1]
        return bool(folders) and folders == self.parts[path][:-1]

    def _index(self, spelling: int, depth: int) -> _Index:
        if (spelling, depth) not in self.indices:
            index = self.indices[spelling, depth] = _Index()
            for path, parts in self.parts.items():
                for ending in _endings(parts, depth):
                    index.add("/".join(map(_SPELLINGS[spelling], ending)), path)
        return self.indices[spelling, depth]

    def _best(
        self, found: list[str], key: tuple[object, ...], hints: tuple[str | None, ...]
    ) -> list[str]:
        if len(found) == 1:
            return found if may_be_image(found[0]) else []
        for hint in hints:
            if key not in self.groups:  # Kept, since a thousand classes may each have a 1.jpg.
                self.groups[key] = self._by_folder(found)
            found = self.groups[key].get(hint) or self.groups[key][None]
            if len(found) < 2:
                break
            key = (*key, hint)
        return found

    def _by_folder(self, paths: list[str]) -> dict[str | None, list[str]]:
        """Groups images under each folder and split that they are in, and all under `None`."""
        groups: dict[str | None, list[str]] = {None: []}
        for path in filter(may_be_image, paths):  # 1.jpg may have a 1.xml beside it.
            folders = self.parts[path][:-1]
            for name in {None, *folders, *map(names.split_named, folders)}:
                groups.setdefault(name, []).append(path)
        return groups

    def outside(self, name: str, base: Path) -> list[str]:
        """Returns the image at a path that leaves the folder, from `base` if it is relative."""
        if self.root and not os.path.isabs(name) and not name.startswith(("..", "~")):
            return []
        path = os.path.normpath(base / os.path.expanduser(name.replace("\\", "/")))
        return [path] if os.path.isfile(path) else []


def _parts(path: str) -> Parts:
    if _PLAIN_NAME.fullmatch(path):
        return (path,)
    parts = names.visible(path).replace("\\", "/").split("/")
    return tuple(part.strip() for part in parts if part not in ("", "."))


def _endings(parts: Parts, depth: int) -> Iterator[Parts]:
    if len(parts) >= depth:
        yield parts[-depth:]
        if stem := parts[-1].rpartition(".")[0]:
            yield (*parts[-depth:-1], stem)
