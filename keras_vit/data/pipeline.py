"""`data.prepare`: from a split to shuffled, augmented, prefetched batches."""

import functools
import math
import os
import random
from typing import Any

import keras
import numpy as np

from keras_vit.backend import Tensor, TFDataset, fold, graph_function, replicas, tf, untuned
from keras_vit.config import (
    CLASSIFIERS,
    ModelConfig,
    bounds,
    checks,
    config_of,
    for_new_head,
    inner_model,
)
from keras_vit.data import decoding, resizing, tiles
from keras_vit.data.augmentation.augmenter import DEFAULT, Augmenter
from keras_vit.data.augmentation.steps import least_share, window_of
from keras_vit.data.dataset import Dataset
from keras_vit.data.readers import in_memory
from keras_vit.data.sources.base import Record
from keras_vit.data.splits import Split, with_range_of
from keras_vit.data.targets import TARGETS
from keras_vit.data.targets.base import has_foreign_head
from keras_vit.images import least_side
from keras_vit.optimization import losses


def prepare(
    split: Any,
    model: Any,
    batch_size: int = 32,
    *,
    training: bool = False,
    augment: Any = None,
    image_size: int | tuple[int, int] | None = None,
    seed: int | None = None,
) -> TFDataset:
    """Returns batches for `fit`, `evaluate` or `predict`, on any backend.

    Images are decoded in parallel and resized by the model's own rule. Every image
    comes once in each pass, so the last batch may be smaller. For training on several devices
    it is filled up instead, with sample weights that make the filling count for nothing, and
    each host gets its own share of every batch.

    Args:
        split: A split from `data.load`; a `tf.data` set of single `(image, label)` examples,
            of dicts with those keys or of images; or arrays, `(images, labels)` or `images`.
            In place of the images may stand a list of their files, and labels may be the
            model's class names, numbers for regression, or masks or their files. A third part of
            an example or of the arrays is the sample weight.
        model: A `ViT`, a `BiT` or any Keras image model, such as one around a `ViT`. It sets the
            size and the classes. In training it takes the data's `pixel_range`, if it has none.
        batch_size: Images in a batch, on all devices together.
        training: Whether to shuffle and augment, anew in each pass.
        augment: Replaces the default for training, which is a flip unless that could change a
            label, as it does for regression or for classes such as "left". A list of steps such as
            `data.RandAugment()`, of their names such as "mixup", and of Keras preprocessing
            layers. `[]` turns augmentation off. Masks and boxes move with their image.
        image_size: Another size than the model's, for a model with `variable_size=True`.
        seed: Fixes the order and the augmentation. By default one is drawn from Python's
            `random`, which `keras.utils.set_random_seed` seeds.

    Returns:
        A `tf.data.Dataset` of `(images, labels)`, or of images if there are no labels. Pixels
        run from 0 to 255.

    Example:
        >>> model = keras_vit.ViT(image_size=32, patch_size=8, hidden_dim=24, num_classes=10)
        >>> batches = prepare(keras_vit.data.load("sample").train, model, 100, training=True)
        >>> len(batches), batches.element_spec[0].shape.as_list()
        (10, [None, 32, 32, 3])
    """
    checks.integer("batch_size", batch_size)
    if not checks.flag("training", training) and augment:
        raise ValueError("`augment` applies only with `training=True`.")
    config = config_of(model)
    if getattr(model, "num_classes", None) == 0 and isinstance(model, keras.Model):
        config = for_new_head(config)
    split = as_split(split, config)
    if image_size is not None and checks.pair("image_size", image_size) != config.image_size:
        if not config.variable_size:
            raise ValueError(
                f"The model takes only {config.image_size}. For `image_size={image_size}`, "
                "reconfigure it with that size or with `variable_size=True`."
            )
        config = config.replace(image_size=image_size)
    config, one_hot = _for_own_head(model, split, config)
    if not training:
        return batches(split, config, batch_size, Augmenter([]), one_hot=one_hot)

    adopt_range(model, split)
    split = tiles.for_training(split, config)
    prepared = functools.partial(batches, split, config, batch_size, one_hot=one_hot)
    if augment is None or augment is True:
        augment = _default_augment(split, config)
    if seed is None:  # Hosts must agree on the order that they take their shares from.
        seed = int(replicas.gather(np.int32(random.randrange(2**31)))[0])
    checks.integer("seed", seed, 0)
    seeds = _seed_for_each_pass(seed)
    if not replicas.is_spread(model):
        return prepared(Augmenter(augment), seeds)
    replicas.check_batch_size(batch_size, model)
    steps = range(math.ceil(len(split) / batch_size))
    return prepared(Augmenter(augment), seeds, steps, batch_size)


def adopt_range(model: Any, data: Any) -> None:
    """Saves the `pixel_range` of a split, or of its batches, in the model that learns from it."""
    if (inner := inner_model(getattr(model, "vit", model))) is not None:
        split = getattr(data, "prepared_from", data)
        if (config := with_range_of(split, inner.config)) is not inner.config:
            inner.config = config


def _for_own_head(model: Any, split: Split, config: ModelConfig) -> tuple[ModelConfig, bool]:
    """Returns the config, and whether labels must be one-hot, as a user's own model's loss says."""
    if not isinstance(model, keras.Model) or inner_model(model) is model:
        return config, False
    loss = losses.only(getattr(model, "loss", None))
    if getattr(model, "output_shape", ())[1:] != (1,):
        return config, config.num_classes > 1 and losses.needs_one_hot(loss)
    if config.task != "classification" or config.class_names or split.class_names:
        return config, False
    is_regression = not losses.is_cross_entropy(loss) if loss else not _has_indices(split)
    return config.replace(num_classes=0) if is_regression else config, False


def _default_augment(split: Split, config: ModelConfig) -> tuple[Any, ...]:
    names = [*(config.class_names or ()), *split.class_names]
    task = split.task or config.task
    # For a head of the user's own, any labels but class indices may be angles or coordinates.
    if task in CLASSIFIERS and has_foreign_head(config) and not names:
        is_regression = type(config) is ModelConfig and not config.num_classes
        if is_regression or not _has_indices(split):
            return ()
    return TARGETS[task].safe_steps(DEFAULT, names)


def _has_indices(split: Split) -> bool:
    """Whether each label is one whole number, or there are no labels."""
    spec = split.examples().element_spec.get("label")
    return not isinstance(spec, tf.TensorSpec) or (spec.dtype.is_integer and spec.shape.rank == 0)


def _seed_for_each_pass(seed: int) -> TFDataset:
    """`Dataset.random` would mix in TensorFlow's global seed, which hosts need not share."""
    numbers = tf.raw_ops.RandomDatasetV2(
        seed=seed + 1,
        seed2=1,
        seed_generator=tf.raw_ops.DummySeedGenerator(),
        rerandomize_each_iteration=True,
        output_types=[tf.int64],
        output_shapes=[[]],
    )
    return tf.data.experimental.from_variant(numbers, tf.TensorSpec([], tf.int64)).batch(2).take(1)


def as_split(source: Any, config: ModelConfig | None = None) -> Split:
    """Returns any of the things that `prepare` takes as a `Split`."""
    if source is None:
        raise ValueError(
            "The split is `None`: the data set has no such split. Without a `test` folder, use "
            "`dataset.validation`, which is held out of the training images."
        )
    if isinstance(source, Dataset):
        raise ValueError("Pass one split, such as `dataset.train`, not a whole data set.")
    if isinstance(source, tf.data.Dataset):
        source = in_memory.from_tf_data(config, source)
    elif not isinstance(source, Split):
        parts = source if isinstance(source, tuple) else (source,)
        if not 1 <= len(parts) <= 3:
            raise ValueError(
                "A tuple must be (images, labels) or (images, labels, sample weights). Received "
                f"one of {len(parts)} parts."
            )
        source = in_memory.from_arrays(config, *parts)
    if not len(source):
        raise ValueError("The split is empty: it has no images.")
    return source


def batches(
    split: Split,
    config: ModelConfig,
    batch_size: int,
    augmenter: Augmenter,
    seeds: TFDataset | None = None,
    steps: range | None = None,
    update_size: int | None = None,
    one_hot: bool = False,
    is_divided: bool = True,
) -> TFDataset:
    """Builds the pipeline.

    Args:
        split: The images.
        config: The size, the resizing rule and the classes.
        batch_size: Images in a batch.
        augmenter: What to do to them.
        seeds: Yields one seed, which decides the order and all augmentation of a pass.
            Without it the order is the stored one.
        steps: Only these batches, all of them whole: past its end another pass begins.
            Each host reads only its share of them.
        update_size: The images in an update, if only the first pass is to count. Sample
            weights then make the last update's loss the mean over that pass's images in it.
        one_hot: Whether class indices become rows, even without mixing.
        is_divided: With `False`, every host reads the whole of those `steps`.
    """
    targets = split.targets
    encode = targets.encoder(config, one_hot or augmenter.mixes)
    split = split.for_model(config)
    targets.check_augmenter(augmenter, config)

    keras_shards = getattr(keras.distribution.distribution(), "auto_shard_dataset", False)
    share, shares = (0, 1) if steps is None or keras_shards or not is_divided else replicas.share()
    own_size, left_over = batch_size // shares, len(split) % (update_size or 1)
    largest = min(own_size, len(split)) if steps is None else own_size
    subject = f"A batch of {largest:,} images at {'x'.join(map(str, config.image_size))}"
    bounds.BATCH_IMAGES.check(largest, subject)
    bounds.BATCH_VALUES.check(largest * math.prod(config.image_size) * config.channels, subject)
    start = steps.start if steps else 0
    replayed = start if augmenter.layers else 0  # Only this brings their random state up to date.

    def one_pass(seed: Tensor) -> TFDataset:
        if steps is None:
            records = split.images.records(None if seeds is None else fold(seed, -1))
        else:
            shuffled = graph_function(lambda number: split.images.records(fold(seed, -1 - number)))
            records = tf.data.Dataset.counter().flat_map(shuffled).take(steps.stop * batch_size)
        numbered = tf.data.Dataset.zip(
            tf.data.Dataset.from_tensors(seed).repeat(), tf.data.Dataset.counter(), records
        )
        numbered = numbered.skip((start - replayed) * batch_size)
        is_own = graph_function(lambda _, place, __: place % batch_size // own_size == share)
        return numbered.filter(is_own) if shares > 1 else numbered

    def load_example(seed: Tensor, position: Tensor, record: Record) -> dict[str, Tensor]:
        seed, crop = fold(seed, position), augmenter.crop
        box = None if crop is None else functools.partial(window_of, crop, seed=seed)
        reduction = resizing.reduction(config, None if crop is None else least_share(crop))
        window = decoding.Window(box, least_side(config, least_share(crop)), reduction)
        if targets.is_spatial:  # The label is placed in the whole image, so that is decoded.
            example = split.read(record, decoding.Window())
            label, image = encode(example["label"][None])[0], example["image"]
            example["label"] = targets.moved(label, image, window, config, augmenter, seed)
            image = decoding.crop(image, window)
        else:
            example = split.read(record, window)
            image = example["image"]
        is_integer = image.dtype == tf.uint8
        stretch = crop is not None or targets.is_spatial
        image = resizing.resize(image, config, stretch, antialias=not crop or crop.antialias)
        image = augmenter.on_image(image, seed)
        if is_integer:  # A quarter of the bytes to batch, and to send to the device.
            image = resizing.rounded(image)
        return example | {"image": image, "seed": seed, "position": position}

    def finish(batch: dict[str, Tensor]) -> Any:
        images, labels, weights = batch["image"], batch.get("label"), batch.get("weight")
        if labels is not None and not targets.is_spatial:
            labels = encode(labels)
        if augmenter.mixes and not targets.is_spatial:
            if labels is None or weights is not None:
                raise ValueError("MixUp and CutMix need labels, and take no sample weights.")
            labels = tf.cast(labels, tf.float32)
        if augmenter.mixes or augmenter.layers:
            images, labels = augmenter.on_batch(
                images, labels, batch["seed"][0], targets.is_spatial
            )
        if update_size and left_over:
            place = batch["position"]
            counts = tf.where(place < len(split) - left_over, 1.0, update_size / left_over)
            counts = tf.where(place < len(split), counts, 0.0)
            weights = counts if weights is None else counts * weights
        if weights is not None:
            return images, weights if labels is None else labels, weights  # Keras needs three.
        return images if labels is None else (images, labels)

    first = tf.data.Dataset.from_tensors(tf.zeros([2], tf.int64)) if seeds is None else seeds
    dataset = first.flat_map(graph_function(one_pass))
    cores = os.cpu_count() or 1
    # The order is fixed, so with one image to a core they would all wait for the slowest.
    dataset = dataset.map(graph_function(load_example), 2 * cores, deterministic=True)
    dataset = dataset.batch(largest, drop_remainder=steps is not None)
    # Keras layers draw from one random state, so they must see the batches in order.
    dataset = dataset.map(graph_function(finish), None if augmenter.layers else min(cores, 8))
    dataset = dataset.skip(replayed)
    count = math.ceil(len(split) / batch_size) if steps is None else len(steps)
    dataset = dataset.apply(tf.data.experimental.assert_cardinality(count))
    dataset = untuned(dataset.prefetch(tf.data.AUTOTUNE))  # This buffer still grows as needed.
    dataset.pixels_checked = True  # Where they were found. `fit` need not warn of them again.
    dataset.prepared_from = split  # For a new head's scale. A data set made from this has none.
    if split.images.extremes(of_floats=False):
        dataset.pixel_range = config.pixel_range or split.images.pixel_range
    if config.is_classifier and targets.suit_a_classifier:  # As Keras's readers do.
        dataset.class_names = list(config.class_names or split.class_names)
    return dataset
