"""Data sets, augmentation and the tf.data pipeline. TensorFlow is imported on first use."""

from keras_vit.data.augmentation import (
    CutMix,
    FixedCrop,
    Flip,
    MixUp,
    PadCrop,
    RandomCrop,
    RandomErasing,
)
from keras_vit.data.pipeline import prepare
from keras_vit.data.randaugment import RandAugment
from keras_vit.data.sources import load
from keras_vit.data.splits import Dataset, Split
from keras_vit.images import read_image

__all__ = [
    "CutMix",
    "Dataset",
    "FixedCrop",
    "Flip",
    "MixUp",
    "PadCrop",
    "RandAugment",
    "RandomCrop",
    "RandomErasing",
    "Split",
    "load",
    "prepare",
    "read_image",
]
