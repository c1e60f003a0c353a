"""Every file that the package writes for its user goes through here.

A file appears only once it is whole, and replaces only what this package wrote. To know that, a
hidden folder beside it keeps a digest under the file's name. The draft is made there too.
"""

import contextlib
import csv
import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

OWN = ".keras_vit"
_SAMPLE = 2**22  # Of a file that is over twice this long, a digest reads the two ends.

# Files of release 0.1.0 have no digest, and nor has a copy that was made without hidden files.
# They are told by their name, and by how a witness begins: the file itself, or one beside it.
_RUN = rb'\{\s*"format_version": \d+,\s+"recipe"'
_EXPORT = rb'\{\s+"format_version": \d+,\s+"format": "(onnx|litert|saved_model)"'
_PLOTS = "(patches|rollout|class_map|attention|passage)_[0-9]+|filters|position_similarity"
_WITNESSES = [
    (r"(settings|metrics|history|sweep|skipped|folds|vtab)\.json", "settings.json", _RUN),
    (r"model\.keras|checkpoint\.npz", "settings.json", _RUN),
    (
        r"(curves|predictions)\.png|report\.html",
        "metrics.json",
        rb'\{\s+"epochs": \d+,\s+"best_epoch"',
    ),
    (r"scaling\.(json|png)", "scaling.json", rb'\[\s+\{\s+"model": .*\s+"fraction"'),
    (
        r"evaluation\.json|(confusion|mistakes)\.png",
        "evaluation.json",
        rb'\{\s+"accuracy": \S+\s+"(top5_accuracy|mean_average_precision)": \S+\s+"examples"',
    ),
    (
        rf"index\.html|({_PLOTS}|attention_distance)\.png",
        "index.html",
        rb"(?s)<!doctype html>.*max-width: 78rem.*<title>Inside ",
    ),
    (r"passage_\d{3}\.png", "{}", rb"(?s)\x89PNG.*Matplotlib"),
    (r".*\.json", "{}", _EXPORT),
    (r"(?i).*\.(onnx|tflite)|[^.]*", "{}.json", _EXPORT),
    (r".*", "{}", rb"\xef\xbb\xbfimage,label,probability"),
]
_SIGNS = {OWN, "settings.json", "scaling.json", "evaluation.json", "index.html"}
_IN_A_SAVED_MODEL = re.compile(r"(saved_model|fingerprint)\.pb|variables/variables\.[\w-]+")

Location = str | os.PathLike[str]


def may_hold_some(names: Iterable[str]) -> bool:
    """Whether a folder with these entries is worth searching for our files."""
    return not _SIGNS.isdisjoint(names)


def is_recorded(path: Location) -> bool:
    """Whether a digest is kept under this name."""
    return _record(_real(path)).is_file()


def is_ours(path: Location) -> bool:
    """Whether this package wrote the file or the folder, and nobody has changed it since."""
    path = _real(path)
    if not path.exists():
        return False
    if is_recorded(path):
        return _digest(path) in _record(path).read_text().split()
    for names, witness_name, start in _WITNESSES:
        witness = path.parent / witness_name.format(path.name)
        is_named_so = re.fullmatch(names, path.name) and witness.is_file()
        if is_named_so and not is_recorded(witness):
            with contextlib.suppress(PermissionError), witness.open("rb") as file:
                if re.match(start, file.read(1024)):
                    return path.is_file() or all(map(_IN_A_SAVED_MODEL.fullmatch, _inside(path)))
    return False


def check(paths: Iterable[Location], what: str = "is not an earlier result") -> None:
    """Refuses names that something else has taken. Long work calls this before it begins."""
    for path in map(_real, paths):
        has_content = any(path.iterdir()) if path.is_dir() else path.is_file() and _size(path)
        if has_content and not is_ours(path):
            raise ValueError(
                f"{path} exists and {what}: keras_vit did not write it, or it has been changed "
                "or added to since. Nothing was replaced. Move it, or choose another name."
            )


@contextlib.contextmanager
def writing(path: Location) -> Iterator[Path]:
    """Yields a draft's path, in a scratch folder. If all goes well, the draft becomes `path`."""
    given = Path(path).expanduser()
    if given.is_fifo() or given.is_char_device():  # Such as /dev/stdout.
        yield given
        return
    check([path := _real(path)])
    scratch = path.parent / OWN / "drafts" / path.name
    shutil.rmtree(scratch, ignore_errors=True)  # What a killed process left.
    scratch.mkdir(parents=True)
    try:
        yield (draft := scratch / path.name)
        _put_in_place(draft, path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        with contextlib.suppress(OSError):  # Each goes only if it is empty.
            scratch.parent.rmdir()
            scratch.parent.parent.rmdir()


def _put_in_place(draft: Path, path: Path) -> None:
    check([path])
    # Both digests count, so that the file is ours whichever of the two steps a kill prevents.
    digests = [_digest(version) for version in (draft, path) if version.exists()]
    (note := draft.with_name(f"{draft.name}.sha")).write_text(" ".join(digests))
    for file in [note, *(draft / name for name in _inside(draft))]:
        with file.open("rb+") as opened:
            os.fsync(opened.fileno())
    _record(path).parent.mkdir(exist_ok=True)
    note.replace(_record(path))
    if path.is_dir() or (path.exists() and draft.is_dir()):  # No single step replaces a folder.
        path.rename(draft.with_name(f"{draft.name}.old"))
    draft.replace(path)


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

    A file `for_programs` has no byte-order mark, and leaves a harmless word such as -1 as it is.
    """
    # Without the byte-order mark, Excel garbles every name that is not ASCII.
    encoding = "utf-8" if for_programs else "utf-8-sig"
    options: dict[str, Any] = {"encoding": encoding, "errors": "backslashreplace", "newline": ""}
    with writing(path) as draft, draft.open("w", **options) as file:
        writer = csv.writer(file)

        def add(row: Iterable[Any]) -> None:
            writer.writerow(x if for_programs and _is_word(x) else _cell(x) for x in row)

        add(header)
        yield add


def _is_word(value: Any) -> bool:
    """Without any of these signs, a cell can call no function and start no program."""
    return isinstance(value, str) and not re.search(r"[=(!|]", value)


def _cell(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"  # It would otherwise run as a formula.
    return f"{value:.6f}" if isinstance(value, float) else value


def remove(path: Location) -> None:
    """Deletes a file, if it is ours."""
    if is_ours(path := _real(path)):
        path.unlink()
        _record(path).unlink(missing_ok=True)


def _real(path: Location) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))


def _record(path: Path) -> Path:
    return path.parent / OWN / "written" / f"{path.name}.sha"  # No search for *.keras finds it.


def _size(file: Path) -> int:
    return file.stat().st_size


def _inside(path: Path) -> list[str]:
    """Lists a folder's files by their relative paths. A file has just itself, as ""."""
    if not path.is_dir():
        return [""]
    files = (file for file in path.rglob("*") if not file.is_dir() and file.name != ".DS_Store")
    return sorted(file.relative_to(path).as_posix() for file in files)


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    for name in _inside(path):
        digest.update(os.fsencode(name) + b"\0")
        if (file := path / name).is_file():
            with file.open("rb") as opened:
                digest.update(b"%d " % _size(file) + opened.read(_SAMPLE))
                opened.seek(max(_size(file) - _SAMPLE, _SAMPLE))
                digest.update(opened.read())
    return digest.hexdigest()[:32]
