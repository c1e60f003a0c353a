"""A run's folder: its lock, its settings and its files, each of which is replaced atomically."""

import contextlib
import functools
import json
import os
import shutil
import time
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock
import keras
import numpy as np

from keras_vit import migrations, outputs
from keras_vit.backend import replicas
from keras_vit.config import some, versions, warn

SETTINGS, CHECKPOINT, MODEL = "settings.json", "checkpoint.npz", "model.keras"
METRICS, HISTORY, SWEEP = "metrics.json", "history.json", "sweep.json"
SKIPPED, FOLDS, DECODER = "skipped.json", "folds.json", "decoder.npz"
CURVES, PREDICTIONS, PAGE = "curves.png", "predictions.png", "report.html"
PROBE = "probe"  # A part.
_PROBE_CHECKPOINT = f"{outputs.OWN}/{PROBE}/{CHECKPOINT}"
_RESULTS = (CHECKPOINT, MODEL, METRICS, HISTORY, SWEEP, FOLDS, _PROBE_CHECKPOINT)
_LOCK = f"{outputs.OWN}/lock"
_BACKUP = f"{outputs.OWN}/before_resuming"
_PATIENCE = 180  # Seconds. By default NFS and Cloud Storage FUSE cache a look-up for up to 60.

Variables = Mapping[str, keras.Variable]


class RunFolder:
    """Holds a folder for one run, for as long as a `with` block lasts.

    Several hosts all make the same calls, but only the first changes the folder or looks for a
    file in it. A shared disk caches a file's absence, so the others could see stale results.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if "://" in os.fspath(path):
            raise ValueError(f"`output` must be a local or mounted folder. Received {path}.")
        self.path = Path(path).expanduser()
        self._is_part = False
        if replicas.of_first_host(lambda: self.path.exists() and not self.path.is_dir()):
            raise ValueError(f"`output` must be a folder, but {self.path} is a file.")

    def __enter__(self) -> "RunFolder":
        self._lock: filelock.BaseFileLock | None = None
        self.change(self._acquire_lock)
        try:
            self._wait_until((self.path / _LOCK).exists, self.path)
        except BaseException:
            self.__exit__()
            raise
        return self

    def _wait_until(self, is_visible: Callable[[], bool], path: Path) -> None:
        """Returns once every host sees what the first has written."""
        deadline = time.monotonic() + _PATIENCE
        is_seen = not replicas.hosts()[0]
        while not is_seen and time.monotonic() < deadline:
            with contextlib.suppress(OSError):  # The file is absent, or its handle is stale.
                is_seen = is_visible()
            if not is_seen:
                time.sleep(0.2)
        if not replicas.gather(np.int32(is_seen)).all():
            raise OSError(
                f"Not every host can see {path}. With several hosts, `output` must be a folder "
                "that they share, such as an NFS or a Cloud Storage FUSE mount."
            )

    def _acquire_lock(self) -> None:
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
        replicas.gather(np.int32(0))  # A barrier: wait until no host is reading.
        try:
            if not replicas.hosts()[0]:
                with outputs.reporting_disk_faults(self.path):
                    action()
        except Exception:
            replicas.gather(np.int32(1))
            raise
        if replicas.gather(np.int32(0)).any():
            raise OSError(f"The first host could not use {self.path}. Its own error says why.")

    @contextlib.contextmanager
    def part(self, name: str) -> Iterator["RunFolder"]:
        """Yields a hidden folder for a part of the run. It lasts until `discard`."""
        with RunFolder(self.path / outputs.OWN / name) as inner:
            inner._is_part = True
            yield inner

    def discard(self, name: str) -> None:
        """Deletes a part's folder."""
        self.change(lambda: shutil.rmtree(self.path / outputs.OWN / name, ignore_errors=True))

    def check_free(self, *names: str) -> None:
        """Refuses to go on if something else has one of the names that the run will write."""
        self.change(lambda: outputs.check((self.path / x for x in names), "is not this run's"))

    def has(self, name: str) -> bool:
        """Whether the run has written that file."""
        return bool(replicas.of_first_host((self.path / name).exists))

    def file(self, name: str) -> Path:
        """Returns the path of a file to read, once every host has its latest content there."""
        path = self.path / name
        if replicas.hosts()[1] > 1 and self.has(name):

            def checksum() -> int:
                return int(outputs.digest(path)[:7], 16)

            written = replicas.of_first_host(checksum)
            self._wait_until(lambda: checksum() == written, path)
        return path

    def has_work(self) -> bool:
        """Whether a run has begun here, and has saved something."""
        return self.has(SETTINGS) and any(map(self.has, _RESULTS))

    def claim(
        self,
        settings: dict[str, Any],
        migrate: Callable[[dict[str, Any]], dict[str, Any]],
        results: Sequence[str] = _RESULTS,
        notes: Mapping[str, Any] = {},
    ) -> None:
        """Records the settings, or raises if the folder holds work done under others.

        `migrate` brings saved settings up to date, with defaults for those that they lack.
        `notes` are recorded with the settings, but are not compared.
        """
        if not self.has(SETTINGS):
            self.change(self._discard_parts)
        present = [name for name in results if self.has(name)]
        if not self.has(SETTINGS):
            if present:
                raise ValueError(
                    f"{self.path} holds {present[0]} but no {SETTINGS}, so it is not a run that "
                    "can be resumed. Choose another folder."
                )
        else:
            saved = {key: value for key, value in self.settings().items() if key not in notes}
            # Settings that fail to migrate are another kind of run's, and will show as different.
            with contextlib.suppress(AttributeError, KeyError, TypeError, ValueError):
                saved = migrate(saved)
            before, after = json.loads(json.dumps([saved, settings]))  # Tuples become lists.
            differences = list(_differences(before, after))
            if differences and (present or "recipe" not in saved):
                raise ValueError(
                    f"{self.path} holds a run with other settings. Repeat its settings to resume "
                    "it, or choose another folder.\n  " + "\n  ".join(differences[:20])
                )
            if not differences and METRICS not in present:
                self.change(lambda: self._adopt([*present, SKIPPED, DECODER, SETTINGS]))
            if present:
                return
        self.write_json(SETTINGS, versions.stamped({**settings, **notes}))

    def _adopt(self, names: list[str]) -> None:
        """Lets a stopped run replace those of its files that have no full digest.

        That is all files of release 0.1.0, and the large ones of 0.2.0. The user may have edited
        one, so each is backed up first, except the checkpoint that the run resumes from.
        """
        paths = [self.path / name for name in names]
        paths = [path for path in paths if path.is_file() and not outputs.is_recorded(path)]
        if outputs.is_recorded(self.path / SETTINGS):  # Then one with no digest is the user's.
            paths = [path for path in paths if outputs.is_partly_recorded(path)]
        else:
            migrations.hide_inner_runs(self.path)
        for path in paths:
            if path.name != CHECKPOINT:
                backup = self.path / _BACKUP / path.name
                outputs.write(backup, functools.partial(shutil.copyfile, path))
            outputs.adopt(path)
        if copied := [path.name for path in paths if path.name not in (CHECKPOINT, SETTINGS)]:
            warn(f"Resuming rewrites {some(copied)}. Copies are kept in {self.path / _BACKUP}.")

    def _discard_parts(self) -> None:
        """`rm run/*` leaves the hidden folder, and a new run must not resume from its contents."""
        hidden = self.path / outputs.OWN
        for part in [hidden / PROBE, *hidden.glob("sweep_*")]:
            shutil.rmtree(part, ignore_errors=True)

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
        path = self.path / name
        is_hidden = self._is_part or name.startswith(outputs.OWN)
        try:
            if is_hidden and path.exists() and not outputs.is_recorded(path):
                outputs.adopt(path)  # Users keep nothing here, so an earlier release wrote it.
            outputs.write(path, save)
        except outputs.DiskError as error:
            raise outputs.DiskError(f"{error} The same command resumes the run.") from error
        except OSError as error:
            raise OSError(
                f"Could not write {path}: {error.strerror or error}. What was saved before is "
                "intact. Once that is mended, the same command resumes the run."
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
            return json.loads(self.file(name).read_bytes())
        except ValueError as error:
            raise ValueError(f"{self.path / name} is damaged: {error}.") from error

    def write_checkpoint(self, variables: Variables, state: dict[str, Any]) -> None:
        """Saves variables and their state as one file, so that the two always agree."""
        arrays: Any = ((name, replicas.to_host(v)) for name, v in _by_file_name(variables).items())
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
        path = self.file(CHECKPOINT)
        try:
            with zipfile.ZipFile(path) as archive:
                named = _by_file_name(variables)
                saved = set(archive.namelist()) - {"state.json"}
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


def _by_file_name(variables: Variables) -> Variables:
    return {f"{name}.npy": variable for name, variable in variables.items()}


def _differences(saved: Any, new: Any, name: str = "") -> Iterator[str]:
    if isinstance(saved, dict) and isinstance(new, dict):
        for key in saved | new:
            yield from _differences(saved.get(key), new.get(key), f"{name}.{key}".lstrip("."))
    elif saved != new:
        before, after = (json.dumps(value, ensure_ascii=False)[:100] for value in (saved, new))
        yield f"{name}: was {before}, now {after}"
