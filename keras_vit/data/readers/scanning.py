"""Decodes every file once before training, and remembers those that are readable."""

import contextlib
import dataclasses
import importlib.util
import json
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import PIL
from tqdm import tqdm

from keras_vit.config import counted, listed, some, warn
from keras_vit.data.readers import cache
from keras_vit.data.sources.base import digest_of
from keras_vit.data.sources.files import FileForm, FileInfo, ImageFiles
from keras_vit.images import Range, hashing, jpeg, limits, pictures, ranges, reading, signatures

_VERSION = 4  # Raise it when a file's form or its hash would come out differently.
_TOLD_APART = (ImportError, signatures.NotAnImageError)
_CHUNK = 64  # Files that a thread takes at a time.
_THREADS = 8  # Each may hold a decoded image.
_SMALL = 20_000  # Bytes. On such files, threads only fight over the interpreter's lock.


_PLAIN = FileForm(is_plain=True)


@dataclasses.dataclass
class Scan:
    """The images by their paths, the damaged ones with the reason, and all other files."""

    images: dict[str, FileInfo] = dataclasses.field(default_factory=dict)
    unreadable: dict[str, str] = dataclasses.field(default_factory=dict)
    others: list[str] = dataclasses.field(default_factory=list)

    def files(self, paths: list[str]) -> ImageFiles:
        """Returns some of the images, for a split."""
        return ImageFiles(paths, [self.images[path] for path in paths])

    def report(self, root: Path, skip_corrupt: bool) -> None:
        """Raises for damaged images unless they are to be skipped, and warns of what is odd."""
        damage = listed(f"{path}: {why}" for path, why in self.unreadable.items())
        subject = f"{len(self.unreadable):,} of the images in {root} cannot be read"
        if damage and not skip_corrupt:
            raise ValueError(
                f"{subject}. Replace them, or leave them out with `skip_corrupt=True` "
                f"(--skip-corrupt):{damage}"
            )
        if damage:
            warn(f"{subject} and are left out:{damage}")
        if padded := [path for path, found in self.images.items() if found.form.has_spare_bytes]:
            warn(f"{counted(len(padded), 'JPEG', 'have')} {jpeg.SPARE_BYTES}: {some(padded)}.")
        examples = {found.form: path for path, found in self.images.items()}
        bands = {form.bands: path for form, path in examples.items() if form.bands > 1}
        if len(bands) > 1 and bands.keys() != {3, 4}:
            counts = listed(f"{path} has {count}" for count, path in bands.items())
            raise ValueError(f"The images in {root} differ in their number of bands:{counts}")


def scan(paths: Sequence[str], owner: Path) -> Scan:
    """Examines the files that have changed since the last scan for `owner`."""
    extras = [bool(importlib.util.find_spec(name)) for name in ("pillow_heif", "imagecodecs")]
    place = cache.entry("scans", str(owner), _VERSION, PIL.__version__, limits.PIXELS.value, extras)
    known = _recall(place)
    # Before reading, in case one changes then.
    stamps = {path: cache.stamp_of(path) for path in paths}
    new = [
        path for path, stamp in stamps.items() if path not in known or known[path].stamp != stamp
    ]
    faults: dict[str, Exception] = {}

    def examine(chunk: list[str]) -> None:
        for path in chunk:
            try:
                form, extremes, pixels = _examine(path)
                perceptual = hashing.perceptual_hash(pixels).hex()
                known[path] = FileInfo(form, stamps[path], _digest(path), perceptual, extremes)
            except Exception as error:  # Each decoder has its own exceptions for damage.
                known.pop(path, None)
                kind = next(k for k in (*_TOLD_APART, Exception) if isinstance(error, k))
                faults[path] = kind(reading.why_unreadable(error))  # Without its frames' pixels.

    chunks = [new[start : start + _CHUNK] for start in range(0, len(new), _CHUNK)]
    is_small = sum(int(stamps[path].split()[0]) for path in new) < _SMALL * len(new)
    pool = ThreadPoolExecutor(1 if is_small else min(os.cpu_count() or 1, _THREADS))
    # `disable=None` shows the bar only in a terminal.
    bar = tqdm(desc="Checking images", total=len(new), delay=1, leave=False, disable=None)
    try:
        with bar:
            for chunk, _ in zip(chunks, pool.map(examine, chunks), strict=True):
                bar.update(len(chunk))
    finally:  # An interrupted scan is kept too.
        pool.shutdown(cancel_futures=True)
        if len(new) > len(faults):
            _remember(place, {path: known[path] for path in paths if path in known})

    result = Scan()
    for path in paths:
        if (fault := faults.get(path)) is None:
            result.images[path] = known[path]
        elif isinstance(fault, ImportError):  # The file is sound, so it must not be skipped.
            raise ImportError(f"Cannot read {path}: {fault}.")
        elif isinstance(fault, signatures.NotAnImageError) and not signatures.is_named_as_image(
            path
        ):
            result.others.append(path)
        else:
            result.unreadable[path] = str(fault)
    return result


def unreadable_files(files: ImageFiles) -> dict[str, str]:
    """Returns why each of a split's files that has changed since its scan cannot be read now."""
    faults = {}
    for path, found in zip(files.paths, files.infos, strict=True):
        if cache.stamp_of(path) != found.stamp:
            try:
                _examine(path)
            except Exception as error:
                faults[path] = reading.why_unreadable(error)
    return faults


def _digest(path: str) -> int:
    with open(path, "rb", buffering=0) as file:
        return digest_of(file.read())


def _examine(path: str) -> tuple[FileForm, Range | None, np.ndarray]:
    """Returns a file's form, its extremes if it needs them, and pixels that are fit to hash."""
    with open(path, "rb") as file:
        format = signatures.format_of(file)
        if format == "JPEG":
            with pictures.opened(file, format) as image:
                file.seek(0)
                content = file.read()
                small = jpeg.preview(content, hashing.LEAST_SIDE)
                if small is not None and jpeg.is_plain(image, content):
                    return _PLAIN, None, small
                is_padded = small is None and jpeg.check(content) is jpeg.State.SPARE_BYTES
                image.draft(None, (hashing.LEAST_SIDE,) * 2)  # That still reads every byte.
                small = pictures.as_rgb(image, False, ranges.by_own_range)
                return FileForm(has_spare_bytes=is_padded), None, small
        extremes, is_deep, unscaled = None, False, []

        def measure(stored: np.ndarray) -> np.ndarray:
            nonlocal extremes, is_deep
            is_deep = ranges.is_deep(stored)
            extremes = ranges.extremes(stored) if is_deep or stored.dtype.kind == "f" else None
            unscaled.append(stored)  # The decoder goes on to clip it to 8 bits.
            return stored

        if format in ("TIFF", "NPY"):
            pixels = reading.decode(file, rescale=measure)
            form = FileForm(False, pixels.shape[-1], False, pixels.dtype != "uint8", is_deep)
        else:
            pixels = reading.decode(file, channels=4, rescale=measure)
            form = FileForm(has_alpha=pixels.shape[-1] == 4, is_deep=is_deep)
        return form, extremes, unscaled[0] if unscaled else pixels


def _recall(place: Path) -> dict[str, FileInfo]:
    known = {}
    with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):  # It is only a cache.
        for fields, files in json.loads(place.read_bytes()):
            form = FileForm(*fields)
            known.update({path: FileInfo(form, *marks) for path, marks in files.items()})
    return known


def _remember(place: Path, known: dict[str, FileInfo]) -> None:
    by_form: dict[FileForm, dict[str, list[Any]]] = {}
    for path, (form, *marks) in known.items():
        by_form.setdefault(form, {})[path] = marks
    try:
        with cache.writing(place) as draft:
            draft.write_text(json.dumps(list(by_form.items())))
    except OSError as error:
        warn(
            f"The scan of the images cannot be kept for the next run ({error}). Set "
            "KERAS_VIT_CACHE to a folder that can be written to."
        )
