"""Reads `augment=`: names, steps and Keras layers, sorted by where in the pipeline each runs."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import keras

from keras_vit.backend import Tensor, fold, tf
from keras_vit.config import checks
from keras_vit.data.augmentation import steps
from keras_vit.data.augmentation.randaugment import RandAugment

NAMED: dict[str, type] = {
    "random_crop": steps.RandomCrop,
    "fixed_crop": steps.FixedCrop,
    "pad_crop": steps.PadCrop,
    "flip": steps.Flip,
    "rand_augment": RandAugment,
    "random_erasing": steps.RandomErasing,
    "mixup": steps.MixUp,
    "cutmix": steps.CutMix,
}
DEFAULT = (steps.Flip(),)  # A crop could cut out the very thing that the label names.
# Keras's layers that leave each pixel in its place. Its others would smooth a mask, or lose it.
_IN_PLACE = (
    *("AutoContrast", "Equalization", "GaussianNoise", "RandomBrightness", "RandomContrast"),
    *("RandomColorDegeneration", "RandomColorJitter", "RandomGaussianBlur", "RandomGrayscale"),
    *("RandomHue", "RandomInvert", "RandomPosterization", "RandomSaturation", "RandomSharpness"),
    "Solarization",
)


def parse(augment: Any) -> tuple[Any, ...]:
    """Returns steps and layers, from any of the forms that `augment=` takes."""
    if augment is None or augment is True:
        return DEFAULT
    if augment is False:
        return ()
    parsed = tuple(map(_step, augment if isinstance(augment, list | tuple) else [augment]))
    if sum(isinstance(step, steps.Crop) for step in parsed) > 1:
        raise ValueError("`augment` may have only one RandomCrop or FixedCrop.")
    return parsed


def _step(step: Any) -> Any:
    if isinstance(step, Mapping) and "class_name" in step:
        return keras.saving.deserialize_keras_object(step)
    if isinstance(step, str | Mapping):
        options = {"name": step} if isinstance(step, str) else dict(step)
        kind = NAMED[checks.choice("augment", options.pop("name", None), NAMED)]
        checks.known_arguments(options, [f.name for f in dataclasses.fields(kind)], kind.__name__)
        return kind(**options)
    if isinstance(step, keras.Layer) or type(step) in NAMED.values():
        return step
    raise ValueError(
        f"`augment` takes Keras layers, steps such as `data.Flip()`, or their names "
        f"({', '.join(NAMED)}). Received {step!r}."
    )


def describe(step: Any) -> dict[str, Any]:
    """Returns a step as JSON values, which `parse` reads back."""
    for name, kind in NAMED.items():
        if type(step) is kind:
            return {"name": name, **vars(step)}
    return _unnamed(keras.saving.serialize_keras_object(step))


def _unnamed(value: Any) -> Any:
    """Drops what differs between two equal layers: their numbered names and their builds."""
    if isinstance(value, dict):
        skip = ("build_config", "shared_object_id", *(["name"] if "trainable" in value else []))
        return {key: _unnamed(item) for key, item in value.items() if key not in skip}
    return [_unnamed(item) for item in value] if isinstance(value, list | tuple) else value


class Augmenter:
    """Runs the crop first, then each image's steps, then Keras layers, then mixing.

    With a `seed`, Keras layers are replaced by fresh copies whose own seeds follow from it.
    """

    def __init__(self, augment: Any, seed: int | None = None) -> None:
        parsed = parse(augment)
        self.crop = next((step for step in parsed if isinstance(step, steps.Crop)), None)
        self.image_steps = [step for step in parsed if isinstance(step, steps.ImageStep)]
        self.mixings = [step for step in parsed if isinstance(step, steps.Mixing)]
        self.layers = [layer for step in parsed for layer in _layers_of(step)]
        if seed is not None:
            self.layers = [_reseeded(x, hash((seed, i)) % 2**30) for i, x in enumerate(self.layers)]
        self.mixes = bool(self.mixings) or any(map(_mixes_labels, self.layers))

    def on_image(self, image: Tensor, seed: Tensor) -> Tensor:
        """Augments one float image of the model's size."""
        for index, step in enumerate(self.image_steps, 1):
            image = step(image, fold(seed, index))
        return image

    def check_moves_masks(self, can_ignore: bool) -> None:
        """Refuses a step that masks cannot follow. Some leave pixels that a loss must ignore."""
        refused: list[Any] = [x for x in self.layers if type(x).__name__ not in _IN_PLACE]
        refused += [x for x in self.mixings if not isinstance(x, steps.CutMix)]
        allowed = "RandomCrop, FixedCrop, Flip, CutMix"
        if can_ignore:
            allowed += ", PadCrop, RandAugment, RandomErasing"
        else:
            refused += [x for x in self.image_steps if not isinstance(x, steps.Flip)]
        if refused:
            raise ValueError(
                f"{type(refused[0]).__name__} cannot move a mask with its image. With masks, "
                f"`augment` takes this package's {allowed}, and those of Keras's layers that only "
                "change colours."
            )

    def on_mask(self, mask: Tensor, seed: Tensor) -> Tensor:
        """Moves a float mask of the model's size as `on_image` moves its image."""
        for index, step in enumerate(self.image_steps, 1):
            mask = steps.moved_mask(step, mask, fold(seed, index))
        return mask

    def check_moves_boxes(self) -> None:
        """Refuses a step that boxes cannot follow."""
        refused: list[Any] = [x for x in self.layers if type(x).__name__ not in _IN_PLACE]
        refused += [*self.mixings, *(x for x in self.image_steps if isinstance(x, RandAugment))]
        if refused:
            raise ValueError(
                f"{type(refused[0]).__name__} cannot move boxes with their image. With boxes, "
                "`augment` takes this package's RandomCrop, FixedCrop, Flip, PadCrop and "
                "RandomErasing, and those of Keras's layers that only change colours."
            )

    def on_boxes(self, corners: Tensor, size: tuple[int, int], seed: Tensor) -> Tensor:
        """Moves and clips boxes as `on_image` moves their image, which has this size."""
        for index, step in enumerate(self.image_steps, 1):
            corners = steps.moved_boxes(step, corners, size, fold(seed, index))
            corners = tf.clip_by_value(corners, 0, 1)
        return corners

    def on_batch(
        self, images: Tensor, labels: Tensor, seed: Tensor, are_masks: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Augments a batch. Labels must be masks or one-hot if `mixes`."""
        images = tf.cast(images, tf.float32)
        for layer in self.layers:
            if _mixes_labels(layer):
                mixed = layer({"images": images, "labels": labels}, training=True)
                images, labels = mixed["images"], tf.cast(mixed["labels"], tf.float32)
            else:
                images = layer(images, training=True)
            images = tf.cast(images, tf.float32)
        if not self.mixings:
            return images, labels
        if are_masks:  # The same seed pastes the same rectangle.
            paste = functools.partial(steps.mixed_alone, self.mixings[0], seed=fold(seed, -2))
            masks = paste(labels if labels.shape.rank == 4 else labels[..., None])
            return paste(images), masks if labels.shape.rank == 4 else masks[..., 0]
        # With both MixUp and CutMix, each batch gets one of them.
        pick = tf.random.stateless_uniform([], fold(seed, -1), 0, len(self.mixings), tf.int32)
        return tf.switch_case(
            pick, [lambda mix=mix: mix(images, labels, fold(seed, -2)) for mix in self.mixings]
        )


def _layers_of(step: Any) -> list[keras.Layer]:
    """Unpacks containers, which unlike their layers cannot run in tf.data on every backend."""
    if isinstance(step, keras.Sequential | keras.layers.Pipeline):
        return [layer for inner in step.layers for layer in _layers_of(inner)]
    return [step] if isinstance(step, keras.Layer) else []


def _reseeded(layer: keras.Layer, seed: int) -> keras.Layer:
    config = layer.get_config()
    return type(layer).from_config(config | {"seed": seed}) if "seed" in config else layer


def _mixes_labels(layer: keras.Layer) -> bool:
    return type(layer).__name__ in ("MixUp", "CutMix")  # By name, to match KerasCV's too.
