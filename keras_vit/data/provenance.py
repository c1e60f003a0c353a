"""Which images a model has trained on, and which were held out of its training."""

import dataclasses
import zipfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from keras_vit import outputs
from keras_vit.data.duplicates import duplicates_of
from keras_vit.data.sources.base import HASH, ImageSource

PROVENANCE_FILE = f"{outputs.OWN}/provenance.npz"  # In a run's folder.


def hashes_of(sources: Iterable[ImageSource]) -> np.ndarray:
    """Returns the hashes of all these images."""
    return _joined(images.hashes() for images in sources)


def _joined(hashes: Iterable[np.ndarray] = ()) -> np.ndarray:
    return np.concatenate([np.zeros(0, HASH), *hashes])


@dataclasses.dataclass(frozen=True, eq=False)
class Provenance:
    """Hashes of images, so they are known under any name and in any form. Empty if unknown.

    A run's model inherits those of the model that it started from, and those of its teacher.

    Attributes:
        format_1_run: In place of hashes, the folder of a run from before they were recorded.
        damage: In place of hashes, why their file cannot be read.
    """

    trained: np.ndarray = dataclasses.field(default_factory=_joined)
    held_out: np.ndarray = dataclasses.field(default_factory=_joined)
    format_1_run: Path | None = None
    damage: str | None = None

    def __bool__(self) -> bool:
        return bool(len(self.trained))

    def __or__(self, other: "Provenance") -> "Provenance":
        """An image is held out only if neither trained on it."""
        if not self or not other:
            return self or other
        held_out = [
            a.held_out[~b.trained_on(a.held_out)] for a, b in ((self, other), (other, self))
        ]
        return Provenance(_distinct([self.trained, other.trained]), _distinct(held_out))

    def trained_on(self, hashes: np.ndarray) -> np.ndarray:
        """Returns whether each image was trained on, or is a duplicate of one that was."""
        return _among(hashes, self.trained, self.held_out)

    def kept_apart(self, hashes: np.ndarray) -> np.ndarray:
        """Returns whether each image was held out, or is a duplicate of one that was."""
        return _among(hashes, self.held_out, self.trained)

    def save(self, path: Path) -> None:
        """Writes an `.npz` file."""
        np.savez(path, trained=self.trained, held_out=self.held_out)

    @classmethod
    def of_model_file(cls, file: Path) -> "Provenance":
        """Returns that of the run whose model this is, if it lies in a run's folder."""
        return cls.of_run(file.parent) if file.name == "model.keras" else cls()

    @classmethod
    def of_run(cls, folder: Path) -> "Provenance":
        """Returns what a run has recorded."""
        if (folder / PROVENANCE_FILE).exists():
            return cls.load(folder / PROVENANCE_FILE)
        return cls(format_1_run=folder.absolute() if (folder / outputs.OWN).is_dir() else None)

    @classmethod
    def load(cls, path: Path) -> "Provenance":
        """Reads what `save` wrote. If that is damaged, the model still opens and predicts."""
        try:
            with open(path, "rb") as stream, np.load(stream) as file:
                return cls(file["trained"], file["held_out"])
        except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile) as error:
            return cls(damage=f"Cannot read {path} ({error})")


def _among(hashes: np.ndarray, wanted: np.ndarray, others: np.ndarray) -> np.ndarray:
    """An image that is itself one of the `others` stays so, whatever it resembles."""
    is_wanted, is_other = (np.isin(hashes["digest"], x["digest"]) for x in (wanted, others))
    if (is_wanted | is_other).all():
        return is_wanted
    return is_wanted | (duplicates_of(hashes, wanted) & ~is_other)


def _distinct(parts: Iterable[np.ndarray]) -> np.ndarray:
    hashes = _joined(parts)
    return hashes[np.unique(hashes["digest"], return_index=True)[1]]
