"""A data set: its splits, its folds, and an account of what was understood."""

import dataclasses

from keras_vit.config import as_table, checks
from keras_vit.data.division import SPLITS, Division
from keras_vit.data.sources.files import ImageFiles
from keras_vit.data.splits import Split
from keras_vit.data.targets import Tags, Targets
from keras_vit.images import ranges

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
    _division: Division | None = dataclasses.field(default=None, repr=False, kw_only=True)

    def __post_init__(self) -> None:
        # Files have been scanned, so all the splits can share one range at no cost.
        splits = (self.train, self.validation, self.test, self.full_train)
        sources = [split.images for split in splits if split is not None]
        files = [images for images in sources if isinstance(images, ImageFiles)]
        shared = next(filter(None, (images.shared_range for images in files)), None)
        extremes = filter(None, (images.extremes(of_floats=False) for images in files))
        shared = shared or ranges.range_for(extremes)
        for images in files:
            images.shared_range = shared

    @property
    def splits(self) -> dict[str, Split]:
        """Those of the three splits that it has, by name."""
        return {name: split for name in SPLITS if (split := getattr(self, name)) is not None}

    @property
    def targets(self) -> Targets:
        """The targets of one split, which tell the kind of them all."""
        labelled = [split.targets for split in self.splits.values() if split.task]
        multi_label = [targets for targets in labelled if isinstance(targets, Tags)]
        return (multi_label or labelled or [Targets()])[0]

    @property
    def division(self) -> Division:
        """How the splits came from the source's. One that the user has replaced is as given."""
        made = self._division
        if made is None or any(made.splits[x] is not getattr(self, x) for x in SPLITS[:2]):
            return Division.of(self.splits)
        return made if made.splits["test"] is self.test else made.with_test(self.test)

    def divided(self, division: Division) -> "Dataset":
        """Returns the data set with the splits of this division."""
        splits: dict = division.splits
        return dataclasses.replace(self, **splits, _division=division)

    @property
    def num_classes(self) -> int:
        """The number of classes."""
        return len(self.class_names)

    @property
    def multi_label(self) -> bool:
        """Whether an image may have any number of the classes."""
        return self.task == "multi_label"

    @property
    def task(self) -> str | None:
        """What the labels are for, as a model's `task=` spells it, or `None` without labels."""
        return self.targets.task

    def folds(self, count: int, seed: int = 0) -> list["Dataset"]:
        """Returns a data set for each fold of a cross-validation.

        Each training image is in the `validation` of just one of them. Every fold has its share
        of each class, and no duplicate or group is on both sides. Images that `load` held out
        take part, a validation split of the source's own does not, and `test` stays.

        Example:
            >>> sum(len(fold.validation) for fold in keras_vit.data.load("sample").folds(4))
            1000
        """
        if self.train is None:
            raise ValueError(f"{self.name} has no training split to divide into folds.")
        count, seed = checks.integer("count", count, 2), checks.integer("seed", seed, 0)
        division = self.division
        if division.fold or division.splits["full_train"] is not self.full_train:
            division = Division.of(self.splits | {"train": self.full_train or self.train})
        return [self.divided(fold) for fold in division.folds(count, seed)]

    def __str__(self) -> str:
        lines = [f"{self.name}: {self.targets}", self._counts()]
        if self.full_train is not None and self.validation is not None:
            lines.append("The validation split is held out of the training images.")
        if self.train is not None and (pixel_range := self.train.images.shared_range):
            lines.append(
                "In images of over 8 bits, {:g} is black and {:g} white.".format(*pixel_range)
            )
        lines += self.division.left_out()
        lines += [note.splitlines()[0] for note in self.notes]
        lines += [f"Left out {path}: {why}" for path, why in list(self.skipped.items())[:_SHOWN]]
        return "\n".join(lines).encode(errors="backslashreplace").decode()  # Names are any bytes.

    def _counts(self) -> str:
        splits = self.splits
        rows = [["all images", *(f"{len(split):,}" for split in splits.values())]]
        cells = [split.targets.statistics() for split in splits.values()]
        for index, name in enumerate(self.class_names[:_SHOWN]):
            rows.append([f"  {name}", *(x[index] if x else "" for x in cells)])
        if self.num_classes > _SHOWN:
            rows.append([f"  and {self.num_classes - _SHOWN:,} more", *[" "] * len(splits)])
        groups = [split.groups for split in splits.values()]
        if any(numbers is not None for numbers in groups):
            rows.append(["groups", *("" if x is None else f"{len(set(x)):,}" for x in groups)])
        return as_table(["", *splits], rows)
