"""Every file that the package writes for its user goes through here.

A file appears only once it is whole, and replaces only what this package wrote. To know that, a
hidden folder beside it keeps a digest under the file's name. The draft is made there too.
"""

import contextlib
import csv
import errno
import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

OWN = ".keras_vit"
_CHUNK = 2**20
_PARTIAL_DIGEST_ABOVE = 2**23  # Bytes. Of a larger file, release 0.2.0 hashed only the two ends.
_DISK_FAULTS = [os.strerror(x) for x in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)]

Location = str | os.PathLike[str]


class DiskError(OSError):
    """The disk did not take a file."""


def is_recorded(path: Location) -> bool:
    """Whether a digest of this file's whole content was recorded."""
    return bool(_recorded_digests(_real(path))) and not is_partly_recorded(path)


def is_partly_recorded(path: Location) -> bool:
    """Whether its digest is from release 0.2.0, and covers only a part of the content."""
    path = _real(path)
    if not any(len(recorded) == 32 for recorded in _recorded_digests(path)):  # Today's are longer.
        return False
    files = (path / name for name in _files_in(path))
    return any(_size(file) > _PARTIAL_DIGEST_ABOVE for file in files if file.is_file())


def is_ours(path: Location) -> bool:
    """Whether this package wrote the file or the folder, and nobody has changed it since."""
    path = _real(path)
    if not path.exists() or not is_recorded(path):
        return False
    return digest(path).startswith(tuple(_recorded_digests(path)))


def adopt(path: Location) -> None:
    """Records a file as ours, as it is now."""
    path = _real(path)
    with reporting_disk_faults(path):
        _digest_file(path).parent.mkdir(parents=True, exist_ok=True)
        _digest_file(path).write_text(digest(path))


def check(paths: Iterable[Location], what: str = "is not an earlier result") -> None:
    """Refuses paths that hold something that is not ours. Call it before any long work."""
    for path in map(_real, paths):
        has_content = any(path.iterdir()) if path.is_dir() else path.is_file() and _size(path)
        if has_content and not is_ours(path):
            raise ValueError(
                f"{path} exists and {what}: keras_vit did not write it, or cannot tell that it "
                "is unchanged since. Nothing was replaced. Move it, or choose another name."
            )


@contextlib.contextmanager
def reporting_disk_faults(path: Location) -> Iterator[None]:
    """Gives a full or read-only disk one message, whichever library met it."""
    try:
        yield
    except DiskError:
        raise
    except Exception as error:
        if (fault := _disk_fault(error)) is None:
            raise
        raise DiskError(
            f"Could not write {path}: {fault}. What was saved before is intact. Make room on that "
            "disk, or make it writable."
        ) from error


def _disk_fault(error: BaseException | None) -> str | None:
    """Searches the chain's messages, as zipfile re-raises and native code keeps no errno."""
    while error is not None:
        if fault := next((fault for fault in _DISK_FAULTS if fault in str(error)), None):
            return fault
        error = error.__context__
    return None


@contextlib.contextmanager
def writing(path: Location) -> Iterator[Path]:
    """Yields a draft's path, in a scratch folder. If all goes well, the draft becomes `path`."""
    given = Path(path).expanduser()
    if given.is_fifo() or given.is_char_device():  # Such as /dev/stdout.
        with reporting_disk_faults(given):
            yield given
        return
    path = _real(path)
    scratch = path.parent / OWN / "drafts" / path.name
    shutil.rmtree(scratch, ignore_errors=True)  # What a killed process left.
    try:
        with reporting_disk_faults(path):
            scratch.mkdir(parents=True)
            draft = scratch / path.name
            yield draft
            _put_in_place(draft, path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        with contextlib.suppress(OSError):  # Each goes only if it is empty.
            scratch.parent.rmdir()
            scratch.parent.parent.rmdir()


def _put_in_place(draft: Path, path: Path) -> None:
    # Record the new digest and the old, so that the file is still ours if the process is killed
    # between replacing the record and replacing the file.
    digests = [digest(version) for version in (draft, path) if version.exists()]
    if len(digests) > 1 and not digests[1].startswith(tuple(_recorded_digests(path))):
        check([path])
    record = draft.with_name(f"{draft.name}.sha")
    record.write_text(" ".join(digests))
    for file in [record, *(draft / name for name in _files_in(draft))]:
        with file.open("rb+") as opened:
            os.fsync(opened.fileno())
    _digest_file(path).parent.mkdir(exist_ok=True)
    record.replace(_digest_file(path))
    earlier = draft.with_name(f"{draft.name}.old")
    try:
        if path.is_dir() or (path.exists() and draft.is_dir()):  # A rename cannot replace these.
            path.rename(earlier)
        draft.replace(path)
    finally:
        if earlier.exists() and not path.exists():
            earlier.rename(path)


def write(path: Location, save: Callable[[Path], object]) -> None:
    """Has `save` write a file at the path that it is given."""
    with writing(path) as draft:
        save(draft)


def write_text(path: Location, text: str) -> None:
    """Writes UTF-8. A file's name need not be valid Unicode, and its escape is valid JSON."""
    write(path, lambda draft: draft.write_text(text, "utf-8", "backslashreplace"))


def write_json(path: Location, value: Any) -> None:
    """Writes a value as JSON."""
    write_text(path, json.dumps(value, indent=2) + "\n")


@contextlib.contextmanager
def table(
    path: Location, header: Sequence[str], for_programs: bool = False
) -> Iterator[Callable[[Iterable[Any]], None]]:
    """Yields a function that adds a row to a CSV file. Text stays text in a spreadsheet.

    A file `for_programs` has no byte-order mark, and its text is never changed.
    """
    # Without the byte-order mark, Excel garbles every name that is not ASCII.
    encoding = "utf-8" if for_programs else "utf-8-sig"
    options: dict[str, Any] = {"encoding": encoding, "errors": "backslashreplace", "newline": ""}
    with writing(path) as draft, draft.open("w", **options) as file:
        writer = csv.writer(file)

        def add(row: Iterable[Any]) -> None:
            writer.writerow(map(_exact_cell if for_programs else _cell, row))

        add(header)
        yield add


def _exact_cell(value: Any) -> Any:
    if not isinstance(value, str):
        return _cell(value)
    # A cell such as -1 is safe: without "(", "!" or "|" it can call no function or program.
    if re.match(r"(?s)\s*(=|[-+@].*[(!|])", value):
        raise ValueError(
            f"A spreadsheet would run {value!r} as a formula, so nothing was written. Give that ID "
            "or class another name."
        )
    return value


def _cell(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"  # It would otherwise run as a formula.
    return f"{value:.6f}" if isinstance(value, float) else value


def remove(path: Location) -> None:
    """Deletes a file, if it is ours."""
    path = _real(path)
    if is_ours(path):
        path.unlink()
        _digest_file(path).unlink(missing_ok=True)


def _real(path: Location) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))


def _digest_file(path: Path) -> Path:
    # The suffix keeps it out of a search for, say, *.keras.
    return path.parent / OWN / "written" / f"{path.name}.sha"


def _recorded_digests(path: Path) -> list[str]:
    return _digest_file(path).read_text().split() if _digest_file(path).is_file() else []


def _size(file: Path) -> int:
    return file.stat().st_size


def _files_in(path: Path) -> list[str]:
    """Lists a folder's files by their relative paths. A file has just itself, as ""."""
    if not path.is_dir():
        return [""]
    entries = (entry for entry in path.rglob("*") if entry.name != ".DS_Store")
    files = (entry for entry in entries if entry.is_symlink() or not entry.is_dir())
    return sorted(file.relative_to(path).as_posix() for file in files)


def digest(path: Path) -> str:
    """Returns the SHA-256 of all of a file, or of a folder's files and their names."""
    sha = hashlib.sha256()
    for name in _files_in(path):
        sha.update(os.fsencode(name) + b"\0")
        if (file := path / name).is_file():
            sha.update(b"%d " % _size(file))
            with file.open("rb") as opened:
                while chunk := opened.read(_CHUNK):
                    sha.update(chunk)
    return sha.hexdigest()
