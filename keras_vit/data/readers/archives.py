"""Zip and tar archives, unpacked once into the cache. Only plain files are ever written."""

import contextlib
import functools
import json
import lzma
import re
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import filelock

from keras_vit.config import Limit, some, warn
from keras_vit.data import names
from keras_vit.data.readers import cache

BYTES = Limit("KERAS_VIT_MAX_ARCHIVE_BYTES", 500 * 10**9, "bytes when unpacked")
ENTRIES = Limit("KERAS_VIT_MAX_ARCHIVE_ENTRIES", 5_000_000, "entries")

_SIGNATURE = re.compile(
    rb"PK(\x03\x04|\x05\x06)|\x1f\x8b|BZh\d(1AY|\x17)|\xfd7zXZ|.{257}ustar[\0 ]", re.DOTALL
)
_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError)
_OF_DOCUMENTS = {"[Content_Types].xml", "mimetype", "model.weights.h5", "META-INF/MANIFEST.MF"}
_LEFT_OUT = ".left-out"  # Hidden entries are not unpacked, so none can have this name.
_UTF8, _ENCRYPTED = 0x800, 0x1  # Flags of a zip's entry.


class _Entry(NamedTuple):
    name: str
    size: int
    is_folder: bool
    open: Callable[[], Any] | None  # `None` for a link or a device.


def is_archive(path: Path) -> bool:
    """Whether a file begins as a zip or a tar does, compressed or not."""
    with path.open("rb") as file:
        return bool(_SIGNATURE.match(file.read(512)))


def unpack(path: Path) -> Path:
    """Returns the folder with an archive's content. It is there whole or not at all."""
    status = path.stat()
    key = (str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    folder = cache.entry("archives", *key)
    try:
        if not (folder / _LEFT_OUT).exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(folder.with_suffix(".lock")):  # Runs may start together.
                if not (folder / _LEFT_OUT).exists():
                    _unpack(path, folder)
    except (*_DAMAGE, OSError) as error:
        if isinstance(error, OSError) and error.errno:  # gzip and bz2 report damage without one.
            raise OSError(
                f"Cannot unpack {path} into {folder.parent}: {error}. KERAS_VIT_CACHE moves "
                "the cache."
            ) from error
        why = str(error).splitlines()[0].rstrip(":") if str(error) else "it ends early"
        raise ValueError(
            f"{path} is damaged or cut short, or is no zip or tar archive ({why})."
        ) from error
    if left_out := json.loads((folder / _LEFT_OUT).read_text()):
        warn(
            f"{len(left_out):,} entries of {path} are links, devices or replaced by a later "
            f"entry of the same name, and are left out: {some(left_out)}."
        )
    return folder


def _unpack(path: Path, folder: Path) -> None:
    partial = folder.with_suffix(".partial")
    for leftover in (partial, folder):  # Of a run that was killed, or of a deletion.
        shutil.rmtree(leftover, ignore_errors=True)
    partial.mkdir()
    try:
        with path.open("rb") as file:
            is_zip = file.read(2) == b"PK" and file.read(2) in (b"\x03\x04", b"\x05\x06")
            file.seek(0)
            entries = _zip_entries(file, path, partial) if is_zip else _tar_entries(file)
            left_out = _write(_within_limits(entries, path, partial), path, partial)
        (partial / _LEFT_OUT).write_text(json.dumps(left_out))
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _within_limits(entries: Iterable[_Entry], path: Path, folder: Path) -> Iterator[_Entry]:
    """Both libraries read no more of an entry than its stated size, so that can be trusted."""
    total, free = 0, shutil.disk_usage(folder).free
    most_bytes, most_entries = BYTES.value, ENTRIES.value
    for count, entry in enumerate(entries, 1):
        total += max(entry.size, 0)
        if count > most_entries or total > most_bytes:
            raise (BYTES if total > most_bytes else ENTRIES).error(str(path))
        if total > free:
            raise ValueError(
                f"{path} unpacks to more than the {free:,} bytes that are free in "
                f"{folder.parent}. Set KERAS_VIT_CACHE to a folder on a larger disk."
            )
        yield entry


def _write(entries: Iterable[_Entry], path: Path, folder: Path) -> list[str]:
    """Returns the names of the entries that are left out."""
    left_out = []
    for entry in entries:
        parts = [part for part in re.split(r"[/\\]", entry.name) if part not in ("", ".")]
        names.DEPTH.check(len(parts) - 1, str(path))
        target = folder.joinpath(*parts)
        # `tarfile.data_filter` would not cover zips, and lets absolute and Windows paths through.
        is_absolute = re.match(r"[/\\]|[A-Za-z]:[/\\]", entry.name) and parts
        if ".." in parts or is_absolute or not target.is_relative_to(folder):
            raise ValueError(
                f"{path} has an entry that leads out of its folder: {entry.name!r}. Pack it "
                "again, with relative paths."
            )
        if entry.is_folder or not parts or any(map(names.is_hidden, parts)):
            continue
        if entry.open is None or target.exists():
            left_out.append(entry.name)
        if entry.open is not None:
            target.parent.mkdir(parents=True, exist_ok=True)
            with entry.open() as source, target.open("wb") as sink:
                shutil.copyfileobj(source, sink)
    return left_out


def _zip_entries(file: IO[bytes], path: Path, folder: Path) -> Iterator[_Entry]:
    def read(info: zipfile.ZipInfo) -> IO[bytes]:
        if info.flag_bits & _ENCRYPTED:
            raise ValueError(f"{path} has a password. Unpack it yourself, and pass the folder.")
        try:
            return archive.open(info)
        except NotImplementedError:
            raise ValueError(
                f"{path} is compressed by a method that Python lacks, such as Deflate64. Unpack "
                "it yourself, and pass the folder."
            ) from None

    def entry(info: zipfile.ZipInfo) -> _Entry:
        name, kind = info.filename, stat.S_IFMT(info.external_attr >> 16)
        if not info.flag_bits & _UTF8:  # macOS writes UTF-8 without saying so.
            with contextlib.suppress(UnicodeError):
                name = name.encode("cp437").decode()
        opener = functools.partial(read, info) if kind in (0, stat.S_IFREG) else None
        return _Entry(name, info.file_size, name.endswith(("/", "\\")), opener)

    with zipfile.ZipFile(file) as archive:
        if {"xl/workbook.xml", "content.xml", "Index/Document.iwa"} & set(archive.namelist()):
            raise ValueError(f"{path} is a spreadsheet's own file. {names.FOR_WORKBOOKS}")
        if path.suffix.lower() == ".npz":
            raise ValueError(f"{path} holds arrays, not image files. {names.FOR_ARRAYS}")
        if _OF_DOCUMENTS & set(archive.namelist()):
            raise ValueError(f"{path} is a document or a model, not an archive of image files.")
        # A zip lists its entries in advance, so it is refused before anything is written.
        yield from list(_within_limits(map(entry, archive.infolist()), path, folder))


class _Header(tarfile.TarInfo):
    """Limits an extended header, which tarfile reads into memory whatever size it claims."""

    # tarfile names this as its hook for subclasses. Later Pythons do not call `frombuf`.
    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
        if self.type in (b"x", b"X", b"g", b"L", b"K") and self.size > 2**26:
            raise tarfile.ReadError(f"a header claims {self.size:,} bytes")
        return super()._proc_member(archive)  # type: ignore[misc]


def _tar_entries(file: IO[bytes]) -> Iterator[_Entry]:
    with tarfile.open(fileobj=file, tarinfo=_Header, encoding="utf-8") as archive:
        for info in archive:
            opener = functools.partial(archive.extractfile, info) if info.isfile() else None
            yield _Entry(info.name, info.size, info.isdir(), opener)
        # tarfile takes a cut or damaged header for the end, which is two blocks of zeros. It has
        # read the first. Reading on also makes a compressed stream check its sum.
        stream: Any = archive.fileobj
        is_whole = stream.tell() == archive.offset + 512
        if stream.read(2**24).strip(b"\0") or not is_whole:
            raise tarfile.ReadError("it has no proper end")
