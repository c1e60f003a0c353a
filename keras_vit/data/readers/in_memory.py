"""Splits that a user holds in memory: arrays, lists of files, and tf.data sets."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keras_vit.backend import Tensor, TFDataset, graph_function, tf
from keras_vit.config import ModelConfig, listed, output_names, some
from keras_vit.data import names
from keras_vit.data.dataset import Dataset
from keras_vit.data.readers.masks import examples, legend
from keras_vit.data.readers.scanning import scan
from keras_vit.data.sources.arrays import ImageArray
from keras_vit.data.sources.files import ImageFiles
from keras_vit.data.sources.streams import ImageStream
from keras_vit.data.splits import Split
from keras_vit.data.targets import TARGETS, Classes, Masks, Targets
from keras_vit.data.targets.mask_stores import MaskFiles, StreamMasks
from keras_vit.data.targets.stores import ArrayLabels, StreamLabels
from keras_vit.images import as_array, as_pixels, each_source, may_be_image


def from_arrays(
    config: ModelConfig | None, images: Any, labels: Any = None, weights: Any = None
) -> Split:
    """Returns the split. Labels that are text must be a model's class names, or masks' files."""
    given, class_names = as_array(images), config.class_names if config else None
    kind = _kind_for(config)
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
        if not (kind is Masks and is_files):
            labels = _as_numbers(labels, class_names)
    if weights is not None:
        weights = _column(weights)
        if weights.shape != given.shape[:1] or weights.dtype.kind not in "buif":
            raise ValueError(
                f"Sample weights must be one number for each of the {len(given)} images. "
                f"Received {weights.dtype} of shape {weights.shape}."
            )
    source = from_files(_absolute(given)) if is_files else ImageArray(_with_channel_axis(given))
    if labels is None:
        targets = Targets()
    elif config is not None and kind is Masks and isinstance(source, ImageFiles):
        targets = _mask_files(source.paths, labels, config)
    elif not is_files and labels.shape[1:3] == given.shape[1:3]:
        targets = Masks(labels)
    else:
        targets = kind.from_raw(ArrayLabels(labels))
    return Split(source, targets, weights)


def from_tf_data(config: ModelConfig | None, dataset: TFDataset) -> Split:
    """Wraps single examples: `(image, label)`, a dict with those keys, or images alone."""

    def as_record(*parts: Any) -> dict[str, Tensor]:
        if not isinstance(parts[0], dict):
            return dict(zip(("image", "label", "weight"), parts, strict=False))
        return {key: parts[0][key] for key in ("image", "label") if key in parts[0]}

    spec = dataset.element_spec
    parts = spec if isinstance(spec, tuple) else (spec,)
    image = as_record(*parts).get("image")
    if len(parts) > 3 or not isinstance(image, tf.TensorSpec):
        raise ValueError(
            "Each element must be `(image, label)`, a dict with those keys, or an image. With "
            f"`tfds.load`, pass `as_supervised=True`. Received {spec}."
        )
    if image.shape.rank not in ((None, 0) if image.dtype == tf.string else (None, 2, 3)):
        raise ValueError(
            f"Each element must hold one image, but its shape is {image.shape}. If the data set "
            "is batched, call `.unbatch()`: `prepare` does the batching."
        )
    count = int(dataset.cardinality())
    if count == tf.data.INFINITE_CARDINALITY:
        raise ValueError("The data set has no end. Remove `.repeat()`: `fit` repeats it itself.")
    if count == tf.data.UNKNOWN_CARDINALITY:
        count = int(dataset.reduce(0, graph_function(lambda total, _: total + 1)))

    records = dataset.map(graph_function(as_record))
    if "label" not in records.element_spec or not count:
        targets = Targets(StreamLabels(records, count))
    elif _has_masks(records):
        targets = Masks(StreamMasks(records, count))
    else:
        targets = _kind_for(config).from_raw(StreamLabels(records, count))
    return Split(ImageStream(records, count), targets)


def _kind_for(config: ModelConfig | None) -> type[Targets]:
    """Raw labels do not say what they mean, so the model's task does."""
    return Classes if config is None else TARGETS[config.task]


def _has_masks(records: TFDataset) -> bool:
    """Whether the first label has a value for each pixel of its image."""
    spec = records.element_spec["label"]
    if not isinstance(spec, tf.TensorSpec) or spec.shape.rank not in (2, 3):
        return False
    record = next(records.take(1).as_numpy_iterator())
    return sorted(as_pixels(record["image"]).shape[:2]) == sorted(record["label"].shape[:2])


def _with_channel_axis(images: np.ndarray) -> np.ndarray:
    return images if images.ndim == 4 else images[..., None]


def image_sources(images: Any) -> Iterable[Any]:
    """Returns the images of a folder or of a split, or else those that were given."""
    if isinstance(images, Dataset):
        raise ValueError("Pass one split, such as `dataset.train`, not a whole data set.")
    if isinstance(images, Split):
        return images.images.undecoded()
    if isinstance(images, str | os.PathLike) and os.path.isdir(os.path.expanduser(images)):
        if found := list(filter(may_be_image, names.files(os.path.expanduser(images)))):
            return found
        raise ValueError(f"There are no images in {images}.")
    return each_source(images)


def _absolute(paths: Any) -> list[str]:
    return [os.path.abspath(os.path.expanduser(path)) for path in paths]


def _mask_files(paths: list[str], masks: np.ndarray, config: ModelConfig) -> Masks:
    if masks.ndim != 1 or not all(isinstance(x, str | os.PathLike) for x in masks):
        raise ValueError("Where the images are files, their masks must be a list of files too.")
    named = legend.of_names("the model", output_names(config))
    listed_pairs = list(zip(paths, _absolute(masks), strict=True))
    found, class_names, _ = examples.read_masks(listed_pairs, named, skip_corrupt=False)
    return Masks(MaskFiles([found[pair] for pair in listed_pairs]), class_names)


def from_files(paths: list[str]) -> ImageFiles:
    """Returns these files as a split's images, having checked that each decodes."""
    if not paths:
        raise ValueError("The split is empty: it has no images.")
    root = Path(os.path.commonpath(paths))
    scanned = scan(paths, root)
    if faults := scanned.unreadable | dict.fromkeys(scanned.others, "it is not an image"):
        lines = listed(f"{path}: {why}" for path, why in faults.items())
        raise ValueError(f"{len(faults):,} of the images in {root} cannot be read:{lines}")
    scanned.report(root, skip_corrupt=False)
    return scanned.files(paths)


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
