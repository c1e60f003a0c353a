"""Times training pipelines that make 224-pixel crops from a folder of JPEG photos.

python benchmarks/pipeline.py FOLDER [--only crops|randaugment]
"""

import argparse
import time
from collections.abc import Callable

import keras
import tensorflow as tf
from common import describe_machine, report, take_turns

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


def main() -> None:
    """Compares crop and flip with the bare loop, and our RandAugment with Keras's."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--only", choices=("crops", "randaugment"))
    parser.add_argument("--rounds", type=int, help="15 for crops and 3 for RandAugment by default")
    arguments = parser.parse_args()
    split = data.load(arguments.folder, validation_fraction=0).train
    describe_machine("keras", "tensorflow")

    def ours(
        *steps: object, antialias: bool = False, of: data.Split = split
    ) -> Callable[[], float]:
        augment = [data.RandomCrop(antialias=antialias), data.Flip(), *steps]
        return timer(data.prepare(of, ViTConfig(), BATCH, training=True, augment=augment), len(of))

    if arguments.only != "randaugment":
        crops = {
            "bare tf.data": timer(bare(split.paths), len(split)),
            "crop and flip": ours(),
            "the same, antialiased": ours(antialias=True),
        }
        report(take_turns(crops, arguments.rounds or 15), "bare tf.data")
    if arguments.only != "crops":
        augmented = {
            "keras.layers.RandAugment": ours(
                keras.layers.RandAugment(), of=split.subset(range(min(96, len(split))))
            ),
            "data.RandAugment": ours(data.RandAugment()),
        }
        report(take_turns(augmented, arguments.rounds or 3), "keras.layers.RandAugment")


if __name__ == "__main__":
    main()
