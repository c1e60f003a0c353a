"""A data set: its splits, its folds, and an account of what was understood."""

import dataclasses

import numpy as np

from keras_vit.config import as_table, checks, some
from keras_vit.data.holdout import fold_numbers
from keras_vit.data.mask_splits import MaskSplit, survey
from keras_vit.data.splits import FileSplit, Split, compact_labels, stated_task
from keras_vit.images import ranges

SPLITS = ("train", "validation", "test")
_SHOWN = 20  # Classes, and files that were left out.


@dataclasses.dataclass(frozen=True)
class Dataset:
    """What `data.load` returns. A split that the source lacks is `None`.

    Attributes:
        name: The source's name.
        class_names: The name of each class or numeric target, the same in every split.
        train: The images to train on.
        validation: The source's own, or else images held out of `train`.
        test: The images to report results on.
        full_train: Where `validation` was held out, `train` before that happened.
        skipped: Why each file that `skip_corrupt` left out cannot be read, by its path.
        notes: What was understood of the source, and what was left out. `print` shows them.

    Example:
        >>> keras_vit.data.load("sample").class_names[:3]
        ['T-shirt/top', 'Trouser', 'Pullover']
    """

    name: str
    class_names: list[str]
    train: Split | None
    validation: Split | None = None
    test: Split | None = None
    full_train: Split | None = dataclasses.field(default=None, repr=False)
    skipped: dict[str, str] = dataclasses.field(default_factory=dict, repr=False)
    notes: tuple[str, ...] = dataclasses.field(default=(), repr=False)

    def __post_init__(self) -> None:
        # Files have been scanned, so all the splits can share one range at no cost.
        splits = (self.train, self.validation, self.test, self.full_train)
        files = [split for split in splits if isinstance(split, FileSplit)]
        shared = next(filter(None, (split.shared_range for split in files)), None)
        extremes = filter(None, (split.extremes(of_floats=False) for split in files))
        shared = shared or ranges.range_for(extremes)
        for split in files:
            split.shared_range = shared

    @property
    def num_classes(self) -> int:
        """The number of classes."""
        return len(self.class_names)

    @property
    def multi_label(self) -> bool:
        """Whether an image may have any number of the classes."""
        splits = (self.train, self.validation, self.test)
        return any(split is not None and split.multi_label for split in splits)

    @property
    def task(self) -> str | None:
        """What the labels are for, as a model's `task=` spells it, or `None` without labels."""
        splits = (self.train, self.validation, self.test)
        tasks = (split.task for split in splits if split is not None)
        return "multi_label" if self.multi_label else next(filter(None, tasks), None)

    def folds(self, count: int, seed: int = 0) -> list["Dataset"]:
        """Returns a data set for each fold of a cross-validation.

        Each training image is in the `validation` of just one of them. Every fold has its share
        of each class, and no group of a `group_column` is on both sides. Images that `load` held
        out take part, a validation split of the source's own does not, and `test` stays.

        Example:
            >>> [len(fold.validation) for fold in keras_vit.data.load("sample").folds(4)]
            [250, 250, 250, 250]
        """
        if (images := self.full_train or self.train) is None:
            raise ValueError(f"{self.name} has no training split to divide into folds.")
        count, seed = checks.integer("count", count, 2), checks.integer("seed", seed, 0)
        numbers = fold_numbers(images, count, seed)
        return [
            dataclasses.replace(
                self,
                train=images.subset(numbers != number),
                validation=images.subset(numbers == number),
                full_train=None,
            )
            for number in range(count)
        ]

    def __str__(self) -> str:
        kind = f"{self.num_classes:,} classes" if self.num_classes != 1 else "1 class"
        kind += ", several for an image" if self.multi_label else ""
        kind = {
            "regression": f"regression of {some(self.class_names)}, shown as mean ± deviation",
            "segmentation": f"masks of {kind}, shown as shares of the pixels",
        }.get(self.task or "", kind)
        lines = [f"{self.name}: {kind if self.class_names else 'no labels'}", self._counts()]
        if self.full_train is not None and self.validation is not None:
            lines.append("The validation split is held out of the training images.")
        if pixel_range := getattr(self.train, "shared_range", None):
            lines.append(
                "In images of over 8 bits, {:g} is black and {:g} white.".format(*pixel_range)
            )
        lines += [note.splitlines()[0] for note in self.notes]
        lines += [f"Left out {path}: {why}" for path, why in list(self.skipped.items())[:_SHOWN]]
        return "\n".join(lines).encode(errors="backslashreplace").decode()  # Names are any bytes.

    def _counts(self) -> str:
        splits = {name: split for name in SPLITS if (split := getattr(self, name)) is not None}
        rows = [["all images", *(f"{len(split):,}" for split in splits.values())]]
        cells = [_by_class(split, self.num_classes) for split in splits.values()]
        for index, name in enumerate(self.class_names[:_SHOWN]):
            rows.append([f"  {name}", *(x[index] if x else "" for x in cells)])
        if self.num_classes > _SHOWN:
            rows.append([f"  and {self.num_classes - _SHOWN:,} more", *[" "] * len(splits)])
        groups = [getattr(split, "groups", None) for split in splits.values()]
        if any(numbers is not None for numbers in groups):
            rows.append(["groups", *("" if x is None else f"{len(set(x)):,}" for x in groups)])
        return as_table(["", *splits], rows)


def _by_class(split: Split, classes: int) -> list[str]:
    """A stream would have to be read through, so it has figures only once that has been done."""
    if isinstance(split, MaskSplit):
        pixels = survey(split).pixels
        return [f"{pixels[index] / pixels.total():.1%}" for index in range(classes)]
    if "labels" not in vars(split) and not hasattr(split, "stored_labels"):
        return []
    if (labels := compact_labels(split)) is None or labels.ndim > 2:
        return []
    if stated_task(split):
        return [f"{column.mean():.6g} ± {column.std():.3g}" for column in labels.T]
    if labels.ndim == 1:
        return [f"{count:,}" for count in np.bincount(labels.astype(int), minlength=classes)]
    return [f"{count:,}" for count in labels.sum(axis=0).round().astype(int)]
