"""What the models that a run learns from have trained on, and what its own model then has."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from keras_vit import checkpoints
from keras_vit.config import inner_model
from keras_vit.data import PROVENANCE_FILE, Dataset, Provenance, Split, hashes_of
from keras_vit.models import Ensemble, is_run_of_folds, state_of
from keras_vit.training import manifest
from keras_vit.training.run_folder import RunFolder


def provenance_of(sources: Iterable[Any], splits: Iterable[Split]) -> Provenance:
    """Returns what these models have trained on. Each may also be a name, a path or `None`.

    A run of format 1 recorded no hashes, so its images are known only among the files of `splits`.
    """
    result, splits = Provenance(), list(splits)
    for source in sources:
        for provenance in _members(source):
            if provenance.damage:
                raise ValueError(
                    f"{provenance.damage}, so a score could include the model's training images. "
                    "Restore that file, or delete it if these images are new to the model."
                )
            if provenance.format_1_run:
                provenance = manifest.provenance(RunFolder(provenance.format_1_run), splits)
            result |= provenance
    return result


def _members(source: Any) -> list[Provenance]:
    if isinstance(source, Ensemble):
        return [provenance for model in source.models for provenance in _members(model)]
    if is_run_of_folds(source):
        return [
            Provenance.of_run(fold) for fold in sorted(Path(source).expanduser().glob("fold_*"))
        ]
    if isinstance(source, str | os.PathLike):
        file = checkpoints.keras_file(source)
        return [Provenance.of_model_file(file)] if file else []
    return [state_of(inner_model(source)).provenance]


def record(folder: RunFolder, earlier: Provenance, dataset: Dataset, pool: Split) -> Provenance:
    """Stores and returns the provenance of a run's model, which trains on the images of `pool`."""
    if folder.has_work() and folder.has(PROVENANCE_FILE):
        return Provenance.load(folder.file(PROVENANCE_FILE))
    own = Provenance()
    if pool.images.is_quick_to_hash:
        held_out = (split.images for name, split in dataset.splits.items() if name != "train")
        own = Provenance(pool.images.hashes(), hashes_of(x for x in held_out if x.is_quick_to_hash))
    provenance = earlier | own
    folder.write(PROVENANCE_FILE, provenance.save)
    return provenance
