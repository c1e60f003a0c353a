"""Decides what is held out: which of a source's images train, validate, test or are left out.

A score must come from images that were not trained on, and are no duplicates of any that were.
`data.load` divides a source, a run's plan divides it again for the models that it learns from, and
the run's folder stores the result.
"""

import dataclasses
import functools
from collections.abc import Mapping

import numpy as np

from keras_vit.config import counted, note, warn
from keras_vit.data import holdout
from keras_vit.data.duplicates import duplicates_of, is_filler
from keras_vit.data.provenance import Provenance, hashes_of
from keras_vit.data.splits import Split

SPLITS = ("train", "validation", "test")
# An image's role. It stays in its split, is drawn for validation, or is left out for a reason.
KEPT, DRAWN, DUPLICATE, TRAINED_ON = range(4)


@dataclasses.dataclass(frozen=True, eq=False)
class Division:
    """The splits that a source gave, and the role of each of their images.

    Attributes:
        given: The source's own splits, by name.
        roles: For each of those, a role for each image.
        seed: Decides which images are drawn.
        fraction: The share to draw where there is no validation split. `None` draws none.
        fold: In place of `fraction`, the number of a fold and the count of folds.
    """

    given: Mapping[str, Split]
    roles: Mapping[str, np.ndarray]
    seed: int = 0
    fraction: float | None = None
    fold: tuple[int, int] | None = None

    @classmethod
    def of(
        cls, given: Mapping[str, Split], seed: int = 0, fraction: float | None = None
    ) -> "Division":
        """Returns the division that leaves every image where it is."""
        roles = {name: np.full(len(split), KEPT, "int8") for name, split in given.items()}
        return cls(given, roles, seed, fraction)

    @functools.cached_property
    def splits(self) -> dict[str, Split | None]:
        """The resulting splits, as a `Dataset` names them."""
        splits = {name: self._images(name, KEPT) for name in SPLITS}
        is_whole = self.fraction is not None and splits["validation"] is None
        return splits | {
            "validation": splits["validation"] or self._images("train", DRAWN),
            "full_train": self._images("train", KEPT, DRAWN) if is_whole else None,
        }

    @property
    def drawn(self) -> np.ndarray:
        """The indices of the source's training images that are for validation."""
        return self._indices("train", DRAWN)

    def unused(self, name: str) -> np.ndarray:
        """Returns the indices of a given split's images that are left out."""
        return self._indices(name, DUPLICATE, TRAINED_ON)

    def left_out(self) -> list[str]:
        """Returns a sentence for each kind of image that is left out, with their count."""
        lines = []
        for name in self.given:
            image = "training image" if name == "train" else f"{name} image"
            other = "held-out ones" if name == "train" else "a class's only training images"
            if count := len(self._indices(name, DUPLICATE)):
                lines.append(f"Left out {counted(count, image)}, for duplicating {other}.")
            if count := len(self._indices(name, TRAINED_ON)):
                lines.append(f"Left out {counted(count, image)}, which an earlier run trained on.")
        return lines

    def as_given(self) -> "Division":
        """Returns the division with no image left out or drawn."""
        return dataclasses.replace(self, roles=Division.of(self.given).roles)

    def with_test(self, test: Split | None) -> "Division":
        """Returns the division with another test split, as it is."""
        given = {name: split for name, split in self.given.items() if name != "test"}
        roles = {name: self.roles[name] for name in given}
        if test is not None:
            given["test"], roles["test"] = test, np.full(len(test), KEPT, "int8")
        return dataclasses.replace(self, given=given, roles=roles)

    def with_role(self, name: str, which: np.ndarray, role: int) -> "Division":
        """Returns the division in which these images of a given split have this role."""
        roles = self.roles[name].copy()
        roles[which] = role
        return dataclasses.replace(self, roles={**self.roles, name: roles})

    def without_duplicates(self) -> "Division":
        """Leaves out the training images that are duplicates of held-out ones.

        Where a class would have no training image left, the held-out ones go instead.
        """
        indices, train = self._indices("train", KEPT), self.given.get("train")
        held_out = {name: split.images for name, split in self.given.items() if name != "train"}
        if train is None or not held_out or not train.images.is_quick_to_hash:
            return self
        hashes = train.images.hashes()[indices]
        is_telling = ~is_filler(hashes)
        is_duplicate = duplicates_of(hashes, hashes_of(held_out.values())) & is_telling
        if not is_duplicate.any():
            return self
        is_spared = np.full(len(indices), is_duplicate.all())
        if (present := train.targets.at(indices).classes_present()) is not None:
            is_spared |= present @ (~is_duplicate @ present == 0) > 0
        division = self.with_role("train", indices[is_duplicate & ~is_spared], DUPLICATE)
        if (is_spared & is_duplicate).any():
            for name, images in held_out.items():
                is_copy = duplicates_of(images.hashes(), hashes[is_spared & is_telling])
                division = division.with_role(name, is_copy, DUPLICATE)
        return division._warning_of_lost_splits(self, "are duplicates of training images")

    def with_validation(self) -> "Division":
        """Draws a share of each class, unless there is a validation split."""
        pool = self._images("train", KEPT)
        if pool is None or not self.fraction or len(self._indices("validation", KEPT)):
            return self
        units = holdout.units_of(pool)
        held = holdout.draw(pool, units, self.fraction, self.seed)
        if not held.any() and units is not pool.groups:
            held = holdout.draw(pool, pool.groups, self.fraction, self.seed)
            if held.any():
                note(
                    "The images are copies of so few others that the validation split shares some "
                    "with training."
                )
        if pool.groups is not None and pool.task == "classification":
            held = holdout.with_each_class(pool, held, pool.groups if units is None else units)
        if not held.any() and pool.groups is not None:
            warn(
                "There are too few groups to hold one out, so there is no validation split. If "
                'they need not stay together, pass `group_column=""` (--group-column).'
            )
        return self.with_role("train", self._indices("train", KEPT)[held], DRAWN)

    def folds(self, count: int, seed: int) -> list["Division"]:
        """Returns a division for each fold of the training images, and the same test split."""
        indices, pool = self._indices("train", KEPT, DRAWN), self._images("train", KEPT, DRAWN)
        assert pool is not None
        numbers = holdout.fold_numbers(pool, holdout.units_of(pool, count), count, seed)
        given = {name: split for name, split in self.given.items() if name != "validation"}
        whole = Division(given, {name: self.roles[name] for name in given}, seed)
        whole = whole.with_role("train", indices, KEPT)
        folds = (dataclasses.replace(whole, fold=(number, count)) for number in range(count))
        return [x.with_role("train", indices[numbers == i], DRAWN) for i, x in enumerate(folds)]

    def after(self, earlier: Provenance) -> "Division":
        """Divides the images for a model that earlier runs have trained, or that learns from one.

        What they trained on is not held out now. Where the validation split is drawn, what they
        held out is in it again, with a share of the new images.
        """
        if not earlier:
            return self
        division = self
        for name in self.given.keys() - {"train"}:
            if self.given[name].images.is_quick_to_hash:
                is_trained = earlier.trained_on(self.given[name].images.hashes())
                division = division.with_role(
                    name, is_trained & (self.roles[name] == KEPT), TRAINED_ON
                )
        has_validation = len(division._indices("validation", KEPT))
        if (self.fraction or self.fold) and not has_validation and "train" in self.given:
            division = division._drawn_after(earlier)
        return division._warning_of_lost_splits(self, "were trained on by an earlier run")

    def _drawn_after(self, earlier: Provenance) -> "Division":
        indices, pool = self._indices("train", KEPT, DRAWN), self._images("train", KEPT, DRAWN)
        assert pool is not None
        if not pool.images.is_quick_to_hash:
            return self
        is_trained = earlier.trained_on(pool.images.hashes())
        was_held = earlier.kept_apart(pool.images.hashes()) & ~is_trained
        if not is_trained.any() and was_held.mean() > 0.5:  # They are now meant for training.
            was_held[:] = False
        if not is_trained.any() and not was_held.any():
            return self if len(self.drawn) else self.with_validation()

        units = holdout.units_of(pool, self.fold and self.fold[1])
        is_barred, held = (_with_whole_units(x, units) for x in (is_trained, was_held))
        if self.fold:
            held = (self.roles["train"][indices] == DRAWN) & ~is_barred
        else:
            new = np.flatnonzero(~is_barred & ~held)
            held = held & ~is_barred if pool.groups is not None else held & ~is_barred | was_held
            if len(new) and self.fraction:
                new_units = None if units is None else units[new]
                held[new] = holdout.draw(pool.at(new), new_units, self.fraction, self.seed)
            held = holdout.sparing_each_class(pool, held, units)
        return self.with_role("train", indices, KEPT).with_role("train", indices[held], DRAWN)

    def _warning_of_lost_splits(self, before: "Division", reason: str) -> "Division":
        for name in SPLITS[1:]:
            if before._count(name) and not self._count(name):
                warn(f"All the {name} images {reason}, so none of them can be scored.")
        return self

    def _count(self, name: str) -> int:
        return len(self._indices(name, KEPT)) + (len(self.drawn) if name == "validation" else 0)

    def _indices(self, name: str, *roles: int) -> np.ndarray:
        return np.flatnonzero(np.isin(self.roles.get(name, []), roles))

    def _images(self, name: str, *roles: int) -> Split | None:
        indices, split = self._indices(name, *roles), self.given.get(name)
        if split is None or len(indices) == len(split):
            return split if KEPT in roles else None
        return split.at(indices) if len(indices) else None


def _with_whole_units(chosen: np.ndarray, units: np.ndarray | None) -> np.ndarray:
    return chosen.copy() if units is None else np.isin(units, units[chosen])
