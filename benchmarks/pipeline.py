"""Times training pipelines that make 224-pixel crops from a folder of JPEG photos.

python benchmarks/pipeline.py FOLDER [--only crops|randaugment|large]
"""

import argparse
import copy
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from common import describe_machine, report, take_turns
from photos import enlarged

from keras_vit import ViTConfig, data

BATCH = 32


def bare(paths: list[str]) -> tf.data.Dataset:
    """The usual tf.data loop: decode a random crop, resize it without antialiasing, flip it."""

    def example(path: tf.Tensor) -> tf.Tensor:
        content = tf.io.read_file(path)
        corner, size, _ = tf.image.sample_distorted_bounding_box(
            tf.io.extract_jpeg_shape(content),
            tf.zeros((1, 0, 4)),
            min_object_covered=0,
            area_range=(0.05, 1),
            use_image_if_no_bounding_boxes=True,
        )
        image = tf.io.decode_and_crop_jpeg(content, tf.concat([corner[:2], size[:2]], 0), 3)
        return tf.image.random_flip_left_right(tf.image.resize(image, (224, 224)))

    files = tf.data.Dataset.from_tensor_slices(paths).shuffle(len(paths))
    return files.map(example, tf.data.AUTOTUNE).batch(BATCH).prefetch(tf.data.AUTOTUNE)


def timer(batches: tf.data.Dataset, count: int) -> Callable[[], float]:
    """Returns a function that times a whole pass, so that nothing prefetched goes uncounted."""

    def rate() -> float:
        start = time.perf_counter()
        for _ in batches:
            pass
        return count / (time.perf_counter() - start)

    rate()
    return rate


def large_photos(small: data.Split, rounds: int) -> None:
    """Compares later passes over 12-megapixel photos with those over their small originals."""
    with tempfile.TemporaryDirectory() as folder:
        enlarged(list(map(Path, small.paths)), Path(folder) / "large", (4032, 3024), 1)
        large = data.load(folder + "/large", validation_fraction=0).train
        for name, augment in {"the default": None, "crops": [data.RandomCrop(0.7), "flip"]}.items():
            options = {"model": ViTConfig(), "training": True, "augment": augment}
            start = time.perf_counter()
            later = timer(data.prepare(large, **options), len(large))
            print(f"{name}, first pass: {len(large) / (time.perf_counter() - start):.0f} a second")
            of_small = timer(data.prepare(small, **options), len(small))
            report(
                take_turns({"small files": of_small, "12 megapixels": later}, rounds), "small files"
            )


def main() -> None:
    """Compares crop and flip with the bare loop, and our RandAugment with Keras's."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--only", choices=("crops", "randaugment", "large"))
    parser.add_argument("--rounds", type=int, help="15 for crops and 3 for RandAugment by default")
    parser.add_argument("--images", type=int, default=4000, help="in a pass, for crops")
    arguments = parser.parse_args()
    split = data.load(arguments.folder, validation_fraction=0).train
    describe_machine("keras", "tensorflow")

    def ours(
        *steps: object, antialias: bool = False, of: data.Split = split
    ) -> Callable[[], float]:
        augment = [data.RandomCrop(antialias=antialias), data.Flip(), *steps]
        return timer(data.prepare(of, ViTConfig(), BATCH, training=True, augment=augment), len(of))

    if arguments.only in (None, "crops"):
        # A pass takes 0.05 s to start, so each goes over the files until it has an epoch's length.
        epoch = split.at(np.arange(arguments.images) % len(split))

        def default() -> Callable[[], float]:
            copied = copy.deepcopy(epoch)  # It starts with an empty cache.
            return timer(data.prepare(copied, ViTConfig(), training=True), len(epoch))

        crops = {
            "bare tf.data": timer(bare(epoch.paths), len(epoch)),
            "crop and flip": ours(of=epoch),
            "the same, antialiased": ours(antialias=True, of=epoch),
            "the default, later passes": default(),
        }
        with mock.patch.dict(os.environ, KERAS_VIT_MAX_PHOTO_CACHE_BYTES="1"):
            crops["the default, with nothing kept"] = default()
        report(take_turns(crops, arguments.rounds or 15), "bare tf.data")
    if arguments.only in (None, "randaugment"):
        augmented = {
            "keras.layers.RandAugment": ours(
                keras.layers.RandAugment(), of=split.subset(range(min(96, len(split))))
            ),
            "data.RandAugment": ours(data.RandAugment()),
        }
        report(take_turns(augmented, arguments.rounds or 3), "keras.layers.RandAugment")
    if arguments.only in (None, "large"):
        large_photos(split.subset(range(min(128, len(split)))), arguments.rounds or 9)


if __name__ == "__main__":
    main()
