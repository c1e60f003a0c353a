"""A run's folder: its lock, its settings and its files, each of which is replaced atomically."""

import contextlib
import json
import os
import shutil
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock
import keras
import numpy as np

from keras_vit import outputs
from keras_vit.backend import replicas
from keras_vit.config import versions

SETTINGS, CHECKPOINT, MODEL = "settings.json", "checkpoint.npz", "model.keras"
METRICS, HISTORY, SWEEP = "metrics.json", "history.json", "sweep.json"
SKIPPED, FOLDS = "skipped.json", "folds.json"
CURVES, PREDICTIONS, PAGE = "curves.png", "predictions.png", "report.html"
_RESULTS = (CHECKPOINT, MODEL, METRICS, HISTORY, SWEEP, FOLDS)
_LOCK = f"{outputs.OWN}/lock"

Variables = Mapping[str, keras.Variable]


class RunFolder:
    """Holds a folder for one run, for as long as a `with` block lasts.

    Several hosts all make the same calls and all read the folder, but only the first changes it.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if "://" in os.fspath(path):
            raise ValueError(f"`output` must be a local or mounted folder. Received {path}.")
        self.path = Path(path).expanduser()
        if self.path.exists() and not self.path.is_dir():
            raise ValueError(f"`output` must be a folder, but {self.path} is a file.")

    def __enter__(self) -> "RunFolder":
        self._lock: filelock.BaseFileLock | None = None
        self.change(self._take)
        if not replicas.gather(np.int32(self.has(_LOCK))).all():
            self.__exit__()
            raise OSError(
                f"Not every host can see {self.path}. With several hosts, `output` must be a "
                "folder that they share, such as an NFS or a Cloud Storage FUSE mount."
            )
        return self

    def _take(self) -> None:
        (self.path / outputs.OWN).mkdir(parents=True, exist_ok=True)
        # The system releases this lock when its process dies, so none is ever left behind.
        self._lock = filelock.FileLock(self.path / _LOCK)
        try:
            self._lock.acquire(timeout=0)
        except filelock.Timeout:
            raise OSError(
                f"Another run is using {self.path}. Wait for it, or choose another folder."
            ) from None

    def __exit__(self, *_: object) -> None:
        if self._lock is not None:
            self._lock.release()

    def change(self, action: Callable[[], object]) -> None:
        """Runs an action on the first host, while the others wait. If it fails, all stop."""
        replicas.gather(np.int32(0))  # No host is still reading.
        try:
            if not replicas.hosts()[0]:
                action()
        except Exception:
            replicas.gather(np.int32(1))
            raise
        if replicas.gather(np.int32(0)).any():
            raise OSError(f"The first host could not use {self.path}. Its own error says why.")

    @contextlib.contextmanager
    def part(self, name: str) -> Iterator["RunFolder"]:
        """Yields a hidden folder for a part of the run. It lasts until `discard`."""
        path, former = self.path / outputs.OWN / name, self.path / name

        def take_over() -> None:  # Release 0.1.0 kept it beside the run's files.
            its_own = {".lock", ".partial", CHECKPOINT, MODEL, HISTORY}
            if outputs.is_recorded(self.path / SETTINGS) or path.exists():
                return
            if (former / CHECKPOINT).is_file() and its_own.issuperset(os.listdir(former)):
                former.rename(path)
                shutil.copy(self.path / SETTINGS, path)  # It vouches for the files.

        self.change(take_over)
        with RunFolder(path) as inner:
            yield inner

    def discard(self, name: str) -> None:
        """Deletes a part's folder."""
        self.change(lambda: shutil.rmtree(self.path / outputs.OWN / name, ignore_errors=True))

    def check_free(self, *names: str) -> None:
        """Refuses to go on if something else has one of the names that the run will write."""
        outputs.check((self.path / name for name in names), "is not this run's")

    def has(self, name: str) -> bool:
        """Whether the run has written that file."""
        return (self.path / name).exists()

    def has_work(self) -> bool:
        """Whether a run has begun here, and has saved something."""
        return self.has(SETTINGS) and any(map(self.has, _RESULTS))

    def claim(
        self,
        settings: dict[str, Any],
        as_today: Callable[[dict[str, Any]], dict[str, Any]],
        results: Sequence[str] = _RESULTS,
        notes: Mapping[str, Any] = {},
    ) -> None:
        """Records the settings, or raises if the folder holds work done under others.

        `as_today` gives saved settings the defaults of those that an earlier release lacked.
        `notes` are recorded with the settings, and may differ.
        """
        results = [name for name in results if self.has(name)]
        if not self.has(SETTINGS):
            if results:
                raise ValueError(
                    f"{self.path} holds {results[0]} but no {SETTINGS}, so it is not a run that "
                    "can be resumed. Choose another folder."
                )
        elif "recipe" not in (saved := self.settings()) or results:
            saved = {key: value for key, value in saved.items() if key not in notes}
            # What cannot be rebuilt is of another kind of run, as its differences will show.
            with contextlib.suppress(AttributeError, KeyError, TypeError, ValueError):
                saved = as_today(saved)
            if listed := list(_differences(*json.loads(json.dumps([saved, settings])))):
                raise ValueError(
                    f"{self.path} holds a run with other settings. Repeat its settings to resume "
                    "it, or choose another folder.\n  " + "\n  ".join(listed[:20])
                )
            return
        self.write_json(SETTINGS, versions.stamped({**settings, **notes}))

    def settings(self) -> dict[str, Any]:
        """Returns what `claim` recorded."""
        saved = self.read_json(SETTINGS)
        if not isinstance(saved, dict):
            raise ValueError(f"{self.path / SETTINGS} is not a run's. Choose another folder.")
        return versions.current(saved, f"The run in {self.path}")

    def write(self, name: str, save: Callable[[Path], object]) -> None:
        """Has `save` write a file, which becomes `name` only once it is whole and on the disk."""
        self.change(lambda: self._replace(name, save))

    def _replace(self, name: str, save: Callable[[Path], object]) -> None:
        try:
            outputs.write(self.path / name, save)
        except OSError as error:
            raise OSError(
                f"Could not write {self.path / name}: {error.strerror or error}. What was saved "
                "before is intact. Once that is mended, the same command resumes the run."
            ) from error

    def remove(self, name: str) -> None:
        """Deletes a file that the run wrote."""
        self.change(lambda: outputs.remove(self.path / name))

    def write_json(self, name: str, value: Any) -> None:
        """Replaces a JSON file."""
        text = json.dumps(value, indent=2, ensure_ascii=False) + "\n"
        # A file's name need not be valid Unicode, and its escape is valid JSON.
        self.write(name, lambda path: path.write_text(text, "utf-8", "backslashreplace"))

    def read_json(self, name: str) -> Any:
        """Reads a JSON file."""
        try:
            return json.loads((self.path / name).read_bytes())
        except ValueError as error:
            raise ValueError(f"{self.path / name} is damaged: {error}.") from error

    def write_checkpoint(self, variables: Variables, state: dict[str, Any]) -> None:
        """Saves variables and their state as one file, so that the two always agree."""
        arrays: Any = ((name, replicas.to_host(v)) for name, v in _files(variables).items())
        if replicas.hosts()[1] > 1:  # Every host must help to gather a sharded variable.
            arrays = list(arrays)

        def save(path: Path) -> None:
            with zipfile.ZipFile(path, "w") as archive:
                archive.writestr("state.json", json.dumps(state))
                for name, array in arrays:
                    with archive.open(name, "w", force_zip64=True) as file:
                        np.save(file, array, allow_pickle=False)

        self.write(CHECKPOINT, save)

    def read_checkpoint(self, variables: Variables) -> dict[str, Any]:
        """Restores the variables, and returns their state."""
        path = self.path / CHECKPOINT
        try:
            with zipfile.ZipFile(path) as archive:
                named, saved = _files(variables), set(archive.namelist()) - {"state.json"}
                # Only float16 has a loss scale, and a run may resume on other devices.
                if any(not name.startswith("loss_scale/") for name in saved ^ named.keys()):
                    raise ValueError("it holds another model's variables")
                for name in sorted(saved & named.keys()):
                    variable = named[name]
                    with archive.open(name) as file:
                        array = np.lib.format.read_array(file, allow_pickle=False)
                    variable.assign(array.astype(variable.dtype))
                return json.loads(archive.read("state.json"))
        except (zipfile.BadZipFile, KeyError, ValueError, EOFError) as error:
            raise ValueError(
                f"Cannot resume from {path}: {error}. Delete it to start the run again."
            ) from error


def _files(variables: Variables) -> Variables:
    return {f"{name}.npy": variable for name, variable in variables.items()}


def _differences(saved: Any, new: Any, name: str = "") -> Iterator[str]:
    if isinstance(saved, dict) and isinstance(new, dict):
        for key in saved | new:
            yield from _differences(saved.get(key), new.get(key), f"{name}.{key}".lstrip("."))
    elif saved != new:
        before, after = (json.dumps(value, ensure_ascii=False)[:100] for value in (saved, new))
        yield f"{name}: was {before}, now {after}"
