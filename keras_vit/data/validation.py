"""Gives a data set that has just been read its validation split."""

import dataclasses

from keras_vit.data.dataset import Dataset
from keras_vit.data.holdout import hold_out


def with_validation(dataset: Dataset, fraction: float, seed: int) -> Dataset:
    """Holds out a share of the training images, unless the source has its own validation split."""
    if dataset.train is None or dataset.validation is not None:
        return dataset
    train, validation = hold_out(dataset.train, fraction, seed, by_content=True)
    return dataclasses.replace(
        dataset, train=train, validation=validation, full_train=dataset.train
    )
