"""Labels that tell normal images from defective ones."""

from collections.abc import Hashable, Sequence
from typing import Any, Self

import keras
import numpy as np

from keras_vit.backend import Function
from keras_vit.config import ModelConfig
from keras_vit.data.targets.base import Targets
from keras_vit.data.targets.stores import ArrayLabels, LabelStore
from keras_vit.images import label_maps, pictures


class Anomalies(Targets):
    """Label 0 is normal, and each other is a kind of defect.

    Attributes:
        masks: For each image, the files that mark its defects. It may have none.
    """

    task = "anomaly"

    def __init__(
        self, store: Any = None, names: Sequence[str] = (), masks: Sequence[Sequence[str]] = ()
    ) -> None:
        super().__init__(store, names)
        self.masks = list(masks)

    @classmethod
    def from_raw(cls, store: LabelStore) -> Targets:
        labels = store.values
        if labels.ndim != 1 or not np.isin(labels, (0, 1)).all():
            raise ValueError("Each label must be 0 for a normal image, or 1 for an anomaly.")
        return cls(store if store.is_streamed else ArrayLabels(labels.astype(int)), ())

    def __str__(self) -> str:
        return "normal images" + (", and defective ones to test on" if self.names[1:] else "")

    def statistics(self) -> list[str]:
        return [f"{x:,}" for x in np.bincount(self.store.values, minlength=len(self.names))]

    def at(self, indices: np.ndarray) -> Self:
        masks = [self.masks[index] for index in indices] if self.masks else ()
        return type(self)(self.store.at(indices), self.names, masks)

    def followed_by(self, others: Sequence[Targets]) -> Self:
        joined = super().followed_by(others)
        joined.masks = [files for x in (self, *others) for files in getattr(x, "masks", ())]
        return joined

    def keys(self) -> list[Hashable]:
        return self.store.values.tolist()

    def mask(self, index: int, image: str) -> np.ndarray | None:
        """Returns where an image's defects are, if it has a mask. Half the brightest counts."""
        found = []
        for file in self.masks[index] if self.masks else ():
            stored = label_maps.read(file)
            values = pictures.upright(stored.values, label_maps.turns_for(stored, image)[0])
            found.append(values > values.max() / 2)
        return np.any(found, axis=0) if found else None

    def encoder(self, config: ModelConfig, one_hot: bool = False) -> Function:
        if config.num_classes:
            self.check_task(config.task)
        return super().encoder(config)

    @classmethod
    def check_fit_data(cls, model: keras.Model, x: Any, y: Any) -> tuple[Any, Any]:
        raise ValueError(
            "A model of anomalies takes no gradient steps, and has no loss. Use `training.train` "
            "and `evaluation.evaluate`."
        )

    @classmethod
    def safe_steps(cls, steps: tuple[Any, ...], names: Sequence[str]) -> tuple[Any, ...]:
        """A mirrored part may be the very defect."""
        return ()
