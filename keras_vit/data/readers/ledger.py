"""Accounts for every file of a data set: each is used, or is known not to matter."""

import fnmatch
import functools
import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path

from keras_vit.config import counted, note, some, warn
from keras_vit.data import names
from keras_vit.images import may_be_image

Parts = tuple[str, ...]  # A path below the data set's folder.
_FEW = 10  # Pictures that a README may show.
_OTHER_FORMATS = (
    *(".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".raw", ".rw2"),  # Of cameras.
    *(".dcm", ".dicom", ".mha", ".nii", ".nii.gz", ".nrrd"),  # Of scanners.
    *(".exr", ".fits", ".jxl", ".psd", ".svg", ".tga"),
)


def _listing(folder: Path, top: Path) -> dict[str, Parts]:
    start = len(os.path.join(top, ""))
    return {path: tuple(path[start:].split(os.sep)) for path in names.files(folder)}


class Ledger:
    """The files under a folder, and what a reader has made of them.

    A reader enters each image, table and split list with `use` or `leave_out`. `close` refuses
    those that it has not, and notes the account for `print(dataset)`.

    Attributes:
        root: The folder. A DataFrame of full paths has none.
        files: The parts of each file's path below it, by the whole path.
    """

    def __init__(self, root: Path | None) -> None:
        self.root = root
        self.files = _listing(root, root) if root else {}
        self._entered: set[str] = set()
        self._used: dict[str, list[str]] = {}
        self._left_out: dict[str, list[str]] = {}

    @functools.cached_property
    def images(self) -> dict[str, Parts]:
        """Those of `files` that may be images."""
        return {path: parts for path, parts in self.files.items() if may_be_image(path)}

    def matching(self, given: str) -> dict[str, Parts]:
        """Returns the images that fit a pattern, or lie in a folder of this name or at this path.

        A folder that lies elsewhere becomes a part of the ledger.
        """
        folder = Path(os.path.abspath(Path(given).expanduser()))
        wanted = given.replace("\\", "/").strip("/").lower()
        patterns = (f"*/{wanted}", f"*/{wanted}/*", f"*/{glob.escape(wanted)}/*")
        fits = re.compile("|".join(map(fnmatch.translate, patterns))).match
        found = {k: x for k, x in self.images.items() if fits("/".join(("", *x)).lower())}
        if not found and folder.is_dir():
            for path, parts in _listing(folder, folder.parent).items():
                if may_be_image(path):
                    found[path] = self.images[path] = self.files.setdefault(path, parts)
        if not found:
            raise ValueError(f"No images in {self.root} fit {given!r}, as a folder or a pattern.")
        return found

    def place(self, paths: Iterable[str]) -> Path:
        """Returns the folder or, where there is none, the one that holds all these files."""
        return self.root or Path(os.path.commonpath(list(paths)))

    def only(self, paths: Iterable[str]) -> "Ledger":
        """Returns a new ledger of some of the files, in which to look those up."""
        part = Ledger(None)
        part.root, part.files = self.root, {path: self.files[path] for path in paths}
        return part

    def leave_out_pictures(self, paths: Iterable[str], photos: int) -> None:
        """Enters images that lie above the data, if they are as few as a README's would be."""
        if len(found := self.unexplained(paths)) <= min(_FEW, photos):
            self.leave_out("pictures beside the data", found)

    def use(self, what: str, paths: Iterable[str | Path]) -> None:
        """Enters files that the data set is made of, such as "photos" or a "class table"."""
        self._enter(self._used, what, paths)

    def leave_out(self, what: str, paths: Iterable[str | Path]) -> None:
        """Enters files that cannot change a label or a split. `what` says why."""
        self._enter(self._left_out, what, paths)

    def _enter(self, side: dict[str, list[str]], what: str, paths: Iterable[str | Path]) -> None:
        """A file's first entry stands."""
        new = self.unexplained(dict.fromkeys(map(str, paths)))
        if new:
            side.setdefault(what, []).extend(new)
            self._entered.update(new)

    def unexplained(self, paths: Iterable[str]) -> list[str]:
        """Returns those of these files that have no entry yet."""
        return [path for path in paths if path not in self._entered]

    def name(self, path: str) -> str:
        """Returns a file's path below the folder, for a message."""
        return "/".join(self.files.get(path) or [os.path.basename(path)])

    def refuse(self, paths: Iterable[str], problem: str, way_out: str) -> None:
        """Raises an error that counts these files and names a few, if there are any."""
        if found := [self.name(path) for path in paths]:
            raise ValueError(f"{self.root} has {problem}: {some(found, 3)}. {way_out}")

    def close(self) -> None:
        """Refuses images that no reader has explained, and notes what became of every file."""
        left = self.unexplained(self.files)
        self.refuse(
            filter(may_be_image, left),
            "images that are no part of its layout",
            "Move them, pass the folder that has only the data, or list the images in a DataFrame.",
        )
        if unread := [self.name(path) for path in left if path.lower().endswith(_OTHER_FORMATS)]:
            warn(
                f"{counted(len(unread), 'file', 'are')} left out, for a format that cannot be "
                f"read: {some(unread, 2)}. Convert them to PNG or TIFF."
            )
        self.leave_out("other files", left)
        for heading, side in (("Used", self._used), ("Left out", self._left_out)):
            if side:
                entries = [f"{what} ({self._summary(paths)})" for what, paths in side.items()]
                note(f"{heading}: {', '.join(entries)}.")

    def _summary(self, paths: list[str]) -> str:
        first = self.name(paths[0])
        return f"{len(paths):,}, such as {first}" if paths[1:] else first
