"""Splits that a user holds in memory: images or their files, with labels and weights."""

import dataclasses
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keras_vit.backend import graph_function, untuned
from keras_vit.config import ModelConfig, listed, output_names, some, task_of
from keras_vit.data import names
from keras_vit.data.dataset import Dataset
from keras_vit.data.mask_splits import MaskSplit
from keras_vit.data.readers import legend, mask_folders
from keras_vit.data.readers.scanning import scan
from keras_vit.data.splits import ArraySplit, FileSplit, is_multi_hot
from keras_vit.data.streams import StreamSplit
from keras_vit.images import as_array, each_source, may_be_image


def as_split(
    config: ModelConfig | None, images: Any, labels: Any = None, weights: Any = None
) -> ArraySplit | FileSplit:
    """Returns the split. Labels that are text must be a model's class names, or masks' files."""
    given, class_names = as_array(images), config.class_names if config else None
    takes_masks = config is not None and task_of(config).has_masks
    is_files = given.ndim == 1 and all(isinstance(x, str | os.PathLike) for x in given)
    if not is_files and (given.ndim not in (3, 4) or given.dtype.kind not in "uif"):
        raise ValueError(
            "`split` must be a split from `data.load`, a tf.data set, a list of files, or an "
            f"array of shape (images, height, width, channels). Received a {type(images).__name__}"
            + (f" of shape {given.shape}." if given.ndim else ".")
        )
    if labels is not None:
        labels = _column(labels)
        if labels.shape[:1] != given.shape[:1]:
            raise ValueError(f"There are {len(given)} images, but labels of shape {labels.shape}.")
        if not (takes_masks and is_files):
            labels = _as_numbers(labels, class_names)
    if weights is not None:
        weights = _column(weights)
        if weights.shape != given.shape[:1] or weights.dtype.kind not in "buif":
            raise ValueError(
                f"Sample weights must be one number for each of the {len(given)} images. "
                f"Received {weights.dtype} of shape {weights.shape}."
            )
    if is_files:
        split = from_files(_absolute(given), None if takes_masks else labels)
        if config is not None and takes_masks and labels is not None:
            split = _with_masks(split, labels, config)
        split.weights = weights
        return split
    has_masks = labels is not None and labels.shape[1:3] == given.shape[1:3]
    arrays = ArraySplit(given if given.ndim == 4 else given[..., None], labels, [], weights)
    return arrays.for_task("segmentation" if has_masks else None)


def image_sources(images: Any) -> Iterable[Any]:
    """Returns the images of a folder or of a split, or else those that were given."""
    if isinstance(images, Dataset):
        raise ValueError("Pass one split, such as `dataset.train`, not a whole data set.")
    if isinstance(images, FileSplit):
        return images.paths
    if isinstance(images, ArraySplit):
        return images.images
    if isinstance(images, StreamSplit):
        stored = images.records.map(graph_function(lambda record: record["image"]))
        return _Counted(untuned(stored).as_numpy_iterator(), len(images))
    if isinstance(images, str | os.PathLike) and os.path.isdir(os.path.expanduser(images)):
        if found := list(filter(may_be_image, names.files(os.path.expanduser(images)))):
            return found
        raise ValueError(f"There are no images in {images}.")
    return each_source(images)


@dataclasses.dataclass
class _Counted:
    """A stream that knows its length, as a progress bar needs."""

    items: Iterator[Any]
    count: int

    def __iter__(self) -> Iterator[Any]:
        return self.items

    def __len__(self) -> int:
        return self.count


def _absolute(paths: Any) -> list[str]:
    return [os.path.abspath(os.path.expanduser(path)) for path in paths]


def _with_masks(split: FileSplit, masks: np.ndarray, config: ModelConfig) -> FileSplit:
    if masks.ndim != 1 or not all(isinstance(x, str | os.PathLike) for x in masks):
        raise ValueError("Where the images are files, their masks must be a list of files too.")
    named = legend.given(output_names(config))
    listed_pairs = list(zip(split.paths, _absolute(masks), strict=True))
    found, class_names, _ = mask_folders.read_masks(listed_pairs, named, skip_corrupt=False)
    return MaskSplit(split.paths, split.found, [found[pair] for pair in listed_pairs], class_names)


def from_files(paths: list[str], labels: np.ndarray | None) -> FileSplit:
    """Returns these files as a split, having checked that each decodes."""
    if not paths:
        raise ValueError("The split is empty: it has no images.")
    root = Path(os.path.commonpath(paths))
    scanned = scan(paths, root)
    if faults := scanned.unreadable | dict.fromkeys(scanned.others, "it is not an image"):
        lines = listed(f"{path}: {why}" for path, why in faults.items())
        raise ValueError(f"{len(faults):,} of the images in {root} cannot be read:{lines}")
    scanned.report(root, skip_corrupt=False)
    split = FileSplit(paths, [scanned.images[path] for path in paths], labels, [])
    split.has_several_labels = is_multi_hot(labels)
    return split


def _column(values: Any) -> np.ndarray:
    values = as_array(values)
    if values.dtype == object:  # As pandas holds text, and a list in each cell.
        values = np.array(values.tolist())
    return values[:, 0] if values.shape[1:] == (1,) else values


def _as_numbers(labels: np.ndarray, class_names: Sequence[str] | None) -> np.ndarray:
    if labels.dtype.kind == "f" and np.isnan(labels).any():
        first = np.argwhere(np.isnan(labels))[0, 0]
        raise ValueError(f"The label at index {first} is NaN. Fill it in, or remove that image.")
    if labels.dtype.kind not in "UO":
        return labels
    outputs = {name: index for index, name in enumerate(class_names or ())}
    if unknown := sorted(set(map(str, labels.tolist())) - outputs.keys()):
        raise ValueError(
            f"Labels must be class indices or the model's class names, and it has no class "
            f"{some(unknown)}. Build it with `class_names=sorted(set(labels))`."
        )
    return np.array([outputs[str(label)] for label in labels.tolist()])
