"""Data sets, augmentation and the tf.data pipeline. TensorFlow is imported on first use."""

from keras_vit.data import batched, duplicates, holdout, names, pipeline, tiles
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
from keras_vit.data.dataset import Dataset
from keras_vit.data.division import DRAWN, SPLITS, Division
from keras_vit.data.holdout import even_spread, hold_out
from keras_vit.data.load import SAMPLE, is_sample, load
from keras_vit.data.pipeline import prepare
from keras_vit.data.provenance import PROVENANCE_FILE, Provenance, hashes_of
from keras_vit.data.readers import cache, coco_index, tfds
from keras_vit.data.readers.cache import stamp_of
from keras_vit.data.readers.in_memory import from_files, image_sources
from keras_vit.data.readers.scanning import unreadable_files
from keras_vit.data.readers.tables.prediction_tables import Requests, read_requests, read_sheet
from keras_vit.data.readers.tables.sheets import Sheet
from keras_vit.data.readers.tfds import Location
from keras_vit.data.sources.arrays import ImageArray
from keras_vit.data.sources.base import digest_of
from keras_vit.data.sources.concatenation import ConcatenatedImages
from keras_vit.data.sources.files import ImageFiles
from keras_vit.data.sources.streams import ImageStream
from keras_vit.data.splits import Split, with_range_of
from keras_vit.data.targets import (
    TARGETS,
    Anomalies,
    Boxes,
    Classes,
    Masks,
    Numbers,
    Tags,
    Targets,
    class_labels,
    mask_values,
    numbers,
)
from keras_vit.data.targets.boxes import as_rows as as_box_rows
from keras_vit.data.targets.classes import is_multi_hot
from keras_vit.data.targets.stores import StreamLabels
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
