"""Gives a data set that has just been read its validation split."""

from keras_vit.data.dataset import Dataset
from keras_vit.data.division import Division


def with_validation(dataset: Dataset, fraction: float, seed: int) -> Dataset:
    """Drops training images that are held out too, and draws a validation split if need be."""
    division = Division.of(dataset.splits, seed, fraction)
    if dataset.train is not None and dataset.train.paths:  # A stream is read only for a run.
        division = division.without_duplicates()
    return dataset.divided(division.with_validation())
