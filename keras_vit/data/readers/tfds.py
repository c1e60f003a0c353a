"""Data sets from the TensorFlow Datasets catalogue."""

import functools
import importlib.util
import itertools
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

from keras_vit.backend import Tensor, TFDataset, graph_function, tensorflow, tf
from keras_vit.config import checks
from keras_vit.data.dataset import Dataset
from keras_vit.data.readers import tfds_labels
from keras_vit.data.readers.boxes import from_tfds
from keras_vit.data.readers.masks.legend import Legend
from keras_vit.data.sources.streams import ImageStream
from keras_vit.data.splits import Split
from keras_vit.data.targets import TARGETS, Boxes, Classes, Masks, Numbers, Targets
from keras_vit.data.targets.mask_stores import StreamMasks
from keras_vit.data.targets.stores import StreamLabels

_SPLITS = {"train": ("train",), "validation": ("validation", "val", "valid"), "test": ("test",)}
_NEED_OPENCV = re.compile(
    "(sun397|kitti|diabetic_retinopathy_detection(?!/original)|caltech_birds2011|open_images_v4"
    "|curated_breast_imaging_ddsm|controlled_noisy_web_labels|imagenet2012_corrupted)/"
)

Location = str | os.PathLike[str] | None


def library() -> Any:
    """Imports TFDS."""
    tensorflow()
    try:
        import tensorflow_datasets
    except ImportError as error:
        raise ImportError("TFDS data sets need `pip install tensorflow-datasets`.") from error
    if not hasattr(tensorflow_datasets, "core"):  # TFDS logs a failed import, and carries on.
        raise ImportError(
            "TFDS is installed, but failed to import. The usual cause is tensorflow-metadata 1.21 "
            "beside a protobuf older than 6.31, as on Colab. Run "
            '`pip install "tensorflow-metadata<1.21"`, and restart Python.'
        )
    return tensorflow_datasets


def find(name: str, data_dir: Location) -> Any:
    """Returns a data set's builder."""
    tfds = library()
    try:
        return tfds.builder(name, data_dir=data_dir and os.fspath(data_dir))
    except tfds.core.DatasetNotFoundError:
        names = [*tfds.list_builders(with_community_datasets=False), "sample"]
        hint = checks.suggestion(name, names)
        raise ValueError(f"{name!r} is neither a folder nor a TFDS data set.{hint}") from None


def fetch(builder: Any) -> None:
    """Downloads and prepares a data set, unless that has been done."""
    if builder.is_prepared():
        return
    if _NEED_OPENCV.match(builder.info.full_name) and not importlib.util.find_spec("cv2"):
        raise ImportError(
            f"TFDS needs OpenCV to prepare {builder.name}, and would fail after the download. "
            "Run `pip install opencv-python-headless`."
        )
    try:
        builder.download_and_prepare()
    except Exception as error:  # Builders raise whatever their sources and parsers do.
        if steps := builder.MANUAL_DOWNLOAD_INSTRUCTIONS:
            raise OSError(
                f"{builder.name} needs a manual download, into downloads/manual of TFDS's "
                f"folder: {' '.join(steps.split())} ({str(error).strip().splitlines()[0]})"
            ) from error
        raise OSError(f"TFDS could not download or prepare {builder.name}: {error}") from error


def read(builder: Any, split: str, image: str, others: Iterable[str]) -> TFDataset:
    """Returns some features of a split, in their stored order and with images still encoded.

    Encoded images are smaller to shuffle, and `prepare` decodes them in parallel.
    """
    tfds, features = library(), builder.info.features
    wanted = {key: features[key] for key in (image, *others)}
    images = [key for key in wanted if key == image or isinstance(wanted[key], tfds.features.Image)]
    return builder.as_dataset(
        split=split,
        decoders=tfds.decode.PartialDecoding(
            wanted, decoders={key: tfds.decode.SkipDecoding() for key in images}
        ),
        read_config=tfds.ReadConfig(try_autocache=False, skip_prefetch=True),
    )


def load(
    name: str,
    data_dir: Location,
    task: str | None = None,
    columns: Sequence[str] = (),
    named: Legend | None = None,
) -> Dataset:
    """Downloads and prepares a data set if need be, and opens its splits.

    For any task but classes, `columns` may name the features that are the labels.
    """
    builder = find(name, data_dir)
    image, label = _keys(library(), name, builder.info)
    keys = [label] if label else []
    kind = TARGETS[task] if task else Classes if label else Targets
    if kind is Boxes:
        objects = from_tfds.find(library(), name, builder.info.features, columns)
        keys = [objects.key]
    elif task:
        keys = tfds_labels.choose(library(), name, builder.info, image, task, columns)
    fetch(builder)

    def records(split: str) -> TFDataset:
        def as_record(x: dict[str, Tensor]) -> dict[str, Tensor]:
            if issubclass(kind, Numbers):
                return {"image": x[image], "label": tfds_labels.numbers([x[key] for key in keys])}
            return {"image": x[image]} | ({"label": x[keys[0]]} if keys else {})

        return read(builder, split, image, keys).map(graph_function(as_record))

    features, mask_table = builder.info.features, None
    if kind is Masks:
        first = records("train" if "train" in builder.info.splits else min(builder.info.splits))
        class_names, mask_table = tfds_labels.classes_of_masks(builder, keys[0], first, named)
    elif kind is Boxes:
        class_names = objects.class_names
    elif task:
        class_names = tfds_labels.target_names(features, keys)
    else:
        class_names = list(features[label].names) if label else []

    def open_split(names: tuple[str, ...]) -> Split | None:
        found = next((split for split in names if split in builder.info.splits), None)
        if found is None:
            return None
        whole, info = records(found), builder.info.splits[found]
        if label and not task and int(next(iter(whole))["label"]) < 0:  # Secret labels.
            return None
        count = info.num_examples
        if kind is Boxes:
            boxes = from_tfds.read(objects, whole, name)
            stream = whole.map(graph_function(lambda record: {"image": record["image"]}))
            has_labels = len(boxes.store.rows) > 0  # A test split's may be secret.
            return Split(ImageStream(stream, count).indexed(), boxes) if has_labels else None
        store = (
            StreamMasks(whole, count, mask_table) if kind is Masks else StreamLabels(whole, count)
        )
        images = ImageStream(whole, count, _in_parts(records, found, info))
        return Split(images, kind(store, class_names))

    splits = {ours: open_split(names) for ours, names in _SPLITS.items()}
    if not any(splits.values()):
        raise ValueError(
            f"{name} has no labelled train, validation or test split, only "
            f"{list(builder.info.splits)}. Pass `tfds.load(...)` to `data.prepare` instead."
        )
    return Dataset(name, class_names, splits["train"], splits["validation"], splits["test"])


def _in_parts(records: Any, split: str, info: Any) -> Any:
    """Returns a reader of a large split's parts in a seeded order, or `None` for a small one."""
    count = min(info.num_shards, 16)
    if count < 2:
        return None
    edges = [info.num_examples * index // count for index in range(count + 1)]

    @functools.cache
    def parts() -> list[TFDataset]:
        return [records(f"{split}[{a}:{b}]") for a, b in itertools.pairwise(edges)]

    def shuffled(seed: Tensor) -> TFDataset:
        with tf.init_scope():
            stack = tf.data.Dataset.from_tensor_slices(parts())
        order = tf.cast(tf.argsort(tf.random.stateless_uniform([count], seed)), tf.int64)
        return tf.data.Dataset.from_tensor_slices(order).flat_map(
            graph_function(lambda index: stack.skip(index).take(1).get_single_element())
        )

    return shuffled


def _keys(tfds: Any, name: str, info: Any) -> tuple[str, str | None]:
    """Finds the image and the label among a data set's features."""
    features = info.features
    supervised = [key for key in info.supervised_keys or () if isinstance(key, str)]

    def first(kind: type, usual: str) -> str | None:
        keys = [*supervised, usual, *(features if kind is tfds.features.Image else ())]
        return next((k for k in keys if k in features and isinstance(features[k], kind)), None)

    image = first(tfds.features.Image, "image")
    if image is None:
        raise ValueError(f"{name} has no images. Its features are {list(features)}.")
    return image, first(tfds.features.ClassLabel, "label")
