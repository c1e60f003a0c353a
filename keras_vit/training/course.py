"""What a student learns from beside its data set: a teacher, and images without labels."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_vit import data, outputs
from keras_vit.data import (
    SPLITS,
    Dataset,
    FileSplit,
    Pool,
    Readable,
    Split,
    pictures_digest,
    pipeline,
)
from keras_vit.training import roster
from keras_vit.training.store import SETTINGS, SKIPPED, RunFolder
from keras_vit.training.teacher import Teacher


class Course:
    """The two arguments of `train` that make a run a distillation."""

    def __init__(self, teacher: Teacher, unlabelled: Any) -> None:
        """`unlabelled` is a data set, what `data.load` opens as one, or what `prepare` takes."""
        self.teacher = teacher
        if isinstance(unlabelled, str | os.PathLike) or hasattr(unlabelled, "columns"):
            unlabelled = data.load(unlabelled, validation_fraction=0)
        if isinstance(unlabelled, Dataset):
            if (split := unlabelled.full_train or unlabelled.train) is None:
                raise ValueError(f"`unlabelled` is {unlabelled.name}, which has no training split.")
            self.extra = Dataset(unlabelled.name, [], split, skipped=unlabelled.skipped)
        else:
            split = None if unlabelled is None else pipeline.as_split(unlabelled)
            self.extra = Dataset("unlabelled", [], split)
        self._known: set[int] = set()

    def record(self, folder: RunFolder) -> dict[str, Any]:
        """Returns what a run's settings say of the course. Images that went bad are excused."""
        earlier = folder.settings() if folder.has(SETTINGS) else {}
        answers = self.teacher.sign(earlier.get("teacher", {}).get("test_answers"))
        split = self.extra.train
        described = None if split is None else f"{len(split)} images, {pictures_digest(split)}"
        if folder.has_work() and (own := roster.as_begun(_place(folder), self.extra)):
            self.extra, described = own, earlier["unlabelled"]
        return {"teacher": {"test_answers": answers}, "unlabelled": described}

    def begin(self, folder: RunFolder, dataset: Dataset, say: Callable[[str], None]) -> None:
        """Records the unlabelled images, and finds those that the data set has too."""
        if not folder.has_work():
            roster.remember(_place(folder), self.extra)
        self._record_faults(folder)
        splits = [x for name in SPLITS if isinstance(x := getattr(dataset, name), FileSplit)]
        self._known = {found.digest for split in splits for found in split.found}
        if copies := len(self.extra.train or ()) - len(self._unlabelled() or ()):
            say(f"{copies:,} unlabelled images are left out, since {dataset.name} has them too.")

    def drops_new_faults(self, folder: RunFolder) -> bool:
        """Leaves out the unlabelled files that have gone bad, and says whether there were any."""
        sound = roster.without_new_faults(self.extra)
        self.extra = sound or self.extra
        self._record_faults(folder)
        return sound is not None

    def _record_faults(self, folder: RunFolder) -> None:
        if self.extra.skipped:
            _place(folder).write_json(SKIPPED, self.extra.skipped)

    def _unlabelled(self) -> Split | None:
        """An exact copy of one of the data set's files is left out, since that may be held out."""
        if not isinstance(split := self.extra.train, FileSplit):
            return split
        is_new = np.array([found.digest not in self._known for found in split.found])
        return split.subset(is_new) if is_new.any() else None

    def pool(self, train: Split) -> Readable:
        """Returns all the images to learn from."""
        more = self._unlabelled()
        assert isinstance(train, Readable) and isinstance(more, Readable | None)
        return train if more is None else Pool(train, more)


def course_for(dataset: Dataset, teacher: Any, unlabelled: Any) -> Course | None:
    """Opens what `train` was given, if that makes the run a distillation."""
    if teacher is None and unlabelled is not None:
        raise ValueError(
            "`unlabelled` images need a `teacher` (--teacher) to answer for them. Without one, "
            'pre-train on them first: pass them as the data, with the recipe "mae".'
        )
    if teacher is None:
        return None
    if dataset.task:
        raise ValueError(f"Only classifiers can be distilled, and this data is for {dataset.task}.")
    return Course(Teacher(teacher, dataset.class_names, dataset.multi_label), unlabelled)


def _place(folder: RunFolder) -> RunFolder:
    return RunFolder(folder.path / outputs.OWN / "unlabelled")
