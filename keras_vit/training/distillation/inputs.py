"""What a student learns from beside its data set: a teacher, and images without labels."""

import os
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_vit import data, outputs
from keras_vit.data import (
    ConcatenatedImages,
    Dataset,
    ImageStream,
    Provenance,
    Split,
    duplicates,
    hashes_of,
    pipeline,
)
from keras_vit.training import manifest
from keras_vit.training.build import Start, is_random
from keras_vit.training.distillation.teacher import Teacher
from keras_vit.training.named_recipes import get_recipe
from keras_vit.training.procedures.base import Procedure
from keras_vit.training.procedures.distillation import UnlabelledDistillation
from keras_vit.training.recipe import Recipe
from keras_vit.training.run_folder import SETTINGS, SKIPPED, RunFolder

# The default student is built for 32 pixels, which is too few for larger photos.
_MAX_SMALL_SIDE, _SIZE_FOR_PHOTOS = 48, 64
_LEFT_OUT = "left_out.npy"  # The digests of the unlabelled images that are not learned from.


class DistillationInputs:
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
        if split and isinstance(split.images, ImageStream) and not split.images.repeats_itself():
            raise ValueError(
                "`unlabelled` gives other images each time that it is read, so the teacher's "
                "logits could not be matched to them. Remove its `shuffle` and any random `map`, "
                "and call `list_files` with `shuffle=False`. The run shuffles and augments itself."
            )
        self._left_out = np.zeros(0, "<u8")
        self._new_images: Split | None = None

    def for_student(
        self, start: Start, dataset: Dataset, recipe: Recipe, procedure: Procedure
    ) -> tuple[Recipe, Procedure]:
        """Adapts the recipe and the procedure to this student, or refuses the student."""
        freezes = recipe.architecture.get("lora_rank") or recipe.architecture.get("frozen_blocks")
        if freezes and is_random(start, recipe):
            raise ValueError(
                "LoRA and frozen blocks would keep this student's weights random. Choose a student "
                "that has trained ones, such as `vit_ti16` (--preset)."
            )
        is_default_student = (start or recipe.preset) == get_recipe("distill").preset
        if is_default_student and not recipe.image_size and _median_side(dataset) > _MAX_SMALL_SIDE:
            recipe = recipe.replace(image_size=_SIZE_FOR_PHOTOS)
        if dataset.num_classes < 2:
            procedure = UnlabelledDistillation(self.teacher.config)
        return recipe, procedure

    def record(self, folder: RunFolder) -> dict[str, Any]:
        """Returns what identifies the teacher and the unlabelled images in `settings.json`."""
        stored = folder.settings() if folder.has(SETTINGS) else {}
        signature = self.teacher.compute_signature(stored.get("teacher", {}).get("test_answers"))
        split = self.extra.train
        description = None if split is None else f"{len(split)} images, {split.content_digest()}"
        original = folder.has_work() and manifest.stored_dataset(
            _manifest_folder(folder), self.extra
        )
        if original:  # At most unreadable images are missing, so the run may resume.
            self.extra, description = original, stored["unlabelled"]
        return {"teacher": {"test_answers": signature}, "unlabelled": description}

    def begin(
        self,
        folder: RunFolder,
        dataset: Dataset,
        earlier: Provenance,
        is_format_1: bool,
        say: Callable[[str], None],
    ) -> None:
        """Records the unlabelled images, and leaves out those that are known or held out."""
        if (split := self.extra.train) is None:
            return
        own = _manifest_folder(folder)
        if not folder.has_work():
            manifest.record(own, self.extra)
        if folder.has_work() and own.has(_LEFT_OUT):
            self._left_out = np.load(own.file(_LEFT_OUT))
        else:
            is_known = _is_known(split, dataset, earlier, is_format_1)
            self._left_out = split.images.hashes()["digest"][is_known]
            own.write(_LEFT_OUT, lambda path: np.save(path, self._left_out))
        self._select_new_images(folder)
        if count := len(split) - len(self._new_images or ()):
            say(
                f"{count:,} unlabelled images are left out, since {dataset.name} has them too or "
                "they are held out."
            )

    def drop_unreadable(self, folder: RunFolder) -> bool:
        """Drops the unlabelled files that are now unreadable. Returns whether there were any."""
        readable = manifest.without_unreadable(self.extra)
        if readable is None or readable.train is None:
            return False
        self.extra = readable
        self._select_new_images(folder)
        return True

    def _select_new_images(self, folder: RunFolder) -> None:
        if self.extra.skipped:
            _manifest_folder(folder).write_json(SKIPPED, self.extra.skipped)
        split = self.extra.train
        assert split is not None
        is_new = ~np.isin(split.images.hashes()["digest"], self._left_out)
        if is_new.all():
            self._new_images = split
        else:
            self._new_images = split.subset(is_new) if is_new.any() else None

    def pool(self, train: Split) -> Split:
        """Returns all the images to learn from."""
        if self._new_images is None:
            return train
        return Split(ConcatenatedImages(train.images, self._new_images.images))


def distillation_inputs(
    dataset: Dataset, teacher: Any, unlabelled: Any
) -> DistillationInputs | None:
    """Opens what `train` was given, if that makes the run a distillation."""
    if teacher is None and unlabelled is not None:
        raise ValueError(
            "`unlabelled` images need a `teacher` (--teacher) to label them. Without one, "
            'pre-train on them first: pass them as the data, with the recipe "mae".'
        )
    if teacher is None:
        return None
    if not dataset.targets.suit_a_classifier:
        raise ValueError(f"Only classifiers can be distilled, and this data is for {dataset.task}.")
    return DistillationInputs(
        Teacher(teacher, dataset.class_names, dataset.multi_label), unlabelled
    )


def distillation_recipe(
    recipe: str | Recipe, overrides: dict[str, Any], has_teacher: bool
) -> str | Recipe:
    """Returns the recipe as a teacher changes it, or refuses one that lacks its teacher."""
    recipe = "distill" if has_teacher and recipe == "finetune" else recipe
    given = get_recipe(recipe, **overrides)
    if not has_teacher and (given.temperature or given.fixed_targets):
        raise ValueError(
            "This recipe distils, so it needs a `teacher` (--teacher): a tuned model, its run or "
            "its export, or a SigLIP or a CLIP that classifies by the classes' names."
        )
    if has_teacher and not given.temperature:
        temperature = get_recipe("distill").temperature
        recipe = get_recipe(recipe, temperature=temperature, label_smoothing=0.0)
        get_recipe(recipe, **overrides)  # Only to validate them.
    return recipe


def _is_known(extra: Split, dataset: Dataset, earlier: Provenance, is_format_1: bool) -> np.ndarray:
    """Returns whether each image is one of the data set's, or a duplicate of a held-out one."""
    hashes = extra.images.hashes()
    if is_format_1:  # It knew only exact copies, and told files from all other sources.
        has_paths = bool(extra.paths)
        sources = (x.images for x in dataset.splits.values() if bool(x.paths) == has_paths)
        return np.isin(hashes["digest"], hashes_of(sources)["digest"])
    held_out = hashes_of(x.images for name, x in dataset.splits.items() if name != "train")
    is_known = duplicates.duplicates_of(hashes, np.concatenate([held_out, earlier.held_out]))
    if dataset.train is not None and dataset.train.images.is_quick_to_hash:
        is_known |= np.isin(hashes["digest"], dataset.train.images.hashes()["digest"])
    return is_known


def _median_side(dataset: Dataset) -> float:
    """Returns the median shorter side of the first few training images."""
    if dataset.train is None:
        return 0
    return statistics.median(min(x.shape[:2]) for x in dataset.train.images.decoded().take(9))


def _manifest_folder(folder: RunFolder) -> RunFolder:
    return RunFolder(folder.path / outputs.OWN / "unlabelled")
