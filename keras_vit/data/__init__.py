"""Data sets, augmentation and the tf.data pipeline. TensorFlow is imported on first use."""

from keras_vit.data import batched, mask_splits, names, pipeline
from keras_vit.data.augmentation import augmenter
from keras_vit.data.augmentation.augmenter import Augmenter
from keras_vit.data.augmentation.randaugment import RandAugment
from keras_vit.data.augmentation.steps import (
    CutMix,
    FixedCrop,
    Flip,
    MixUp,
    PadCrop,
    RandomCrop,
    RandomErasing,
)
from keras_vit.data.concatenation import ConcatenatedSplit
from keras_vit.data.dataset import SPLITS, Dataset
from keras_vit.data.holdout import copy_numbers, drawn_by, even_spread, fold_numbers, hold_out
from keras_vit.data.load import SAMPLE, is_sample, load
from keras_vit.data.pipeline import prepare
from keras_vit.data.readers import cache, tfds
from keras_vit.data.readers.in_memory import from_files, image_sources
from keras_vit.data.readers.mask_classes import UNNAMED_PAIR
from keras_vit.data.readers.scanning import stamp_of, unreadable_files
from keras_vit.data.readers.tables.prediction_tables import Requests, read_requests, read_sheet
from keras_vit.data.readers.tables.sheets import Sheet
from keras_vit.data.readers.tfds import Location
from keras_vit.data.splits import (
    ArraySplit,
    FileSplit,
    ReadableSplit,
    Split,
    compact_labels,
    each_label,
    fingerprint,
    first_images,
    is_multi_hot,
    pictures_digest,
    stated_task,
    with_range_of,
    without_labels,
)
from keras_vit.data.streams import StreamSplit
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
