"""RandAugment (arXiv 1909.13719), running only the operations drawn for each image."""

import dataclasses
import functools
import math
from collections.abc import Callable

from keras_vit.backend import Tensor, fold, tf
from keras_vit.config import checks
from keras_vit.data.augmentation.steps import ImageStep, rectangle
from keras_vit.data.decoding import with_channels
from keras_vit.images import IGNORED

_FILL = 128.0
Operations = dict[str, Callable[[Tensor], Tensor]]


@dataclasses.dataclass(frozen=True)
class RandAugment(ImageStep):
    """Applies operations drawn from sixteen, with the ranges of the paper's own code.

    Args:
        num_ops: Operations for each image.
        magnitude: Their strength. At 10, rotation is by 30°, shear by 0.3 and a shift by 45%
            of the side. As in that code, solarising and posterising weaken as it grows.

    Example:
        >>> RandAugment()
        RandAugment(num_ops=2, magnitude=10)
    """

    num_ops: int = 2
    magnitude: float = 10

    def __post_init__(self) -> None:
        checks.integer("num_ops", self.num_ops)
        checks.number("magnitude", self.magnitude, 0, 20)

    def __call__(self, image: Tensor, seed: Tensor) -> Tensor:
        return self._apply(operations, image, seed)

    def _on_mask(self, mask: Tensor, seed: Tensor) -> Tensor:
        return self._apply(_for_masks, mask, seed)

    def _apply(self, table: Callable[..., Operations], image: Tensor, seed: Tensor) -> Tensor:
        shape = image.shape
        for index in range(self.num_ops):
            pick, sign, *centre = tf.unstack(tf.random.stateless_uniform([4], fold(seed, index)))
            options = table(self.magnitude / 10, tf.where(sign < 0.5, -1.0, 1.0), centre)
            branches = [functools.partial(operation, image) for operation in options.values()]
            image = tf.switch_case(tf.cast(pick * len(branches), tf.int32), branches)
            image = tf.ensure_shape(image, shape)
        return image


def operations(level: float, sign: Tensor, centre: Tensor) -> Operations:
    """Returns each operation at a strength, where 1 is a magnitude of 10."""
    factor, step = 0.1 + 1.8 * level, 2.0 ** (8 - int(4 * level))

    def away_from(base: Tensor, image: Tensor) -> Tensor:
        return tf.clip_by_value(base + factor * (image - base), 0, 255)

    return {
        "autocontrast": _autocontrast,
        "equalize": _equalize,
        "invert": lambda x: 255 - x,
        "posterize": lambda x: tf.floor(x / step) * step,
        "solarize": lambda x: tf.where(x < int(256 * level), x, 255 - x),
        "solarize_add": lambda x: tf.where(x < 128, tf.minimum(x + int(110 * level), 255), x),
        "color": lambda x: away_from(_grey(x), x),
        "contrast": lambda x: away_from(tf.reduce_mean(_grey(x)), x),
        "brightness": lambda x: away_from(0.0, x),
        "sharpness": lambda x: away_from(_smoothed(x), x),
        **_moving(level, sign, centre, _FILL),
    }


def _moving(level: float, sign: Tensor, centre: Tensor, fill: float) -> Operations:
    """The operations that move or cover pixels, and leave `fill` where those were."""

    def shear() -> Tensor:
        return sign * 0.3 * level

    def shift(side: int) -> Tensor:
        return sign * float(round(side * level * 100 / 224))

    def cutout(image: Tensor) -> Tensor:
        return tf.where(rectangle(image.shape[:2], centre, [level * 80 / 224] * 2), fill, image)

    return {
        "rotate": lambda x: _rotate(x, fill, sign * math.radians(30 * level)),
        "shear_x": lambda x: _warp(x, fill, 1, shear(), 0, 0, 1, 0),
        "shear_y": lambda x: _warp(x, fill, 1, 0, 0, shear(), 1, 0),
        "translate_x": lambda x: _warp(x, fill, 1, 0, shift(x.shape[1]), 0, 1, 0),
        "translate_y": lambda x: _warp(x, fill, 1, 0, 0, 0, 1, shift(x.shape[0])),
        "cutout": cutout,
    }


def _for_masks(level: float, sign: Tensor, centre: Tensor) -> Operations:
    unchanged: Operations = dict.fromkeys(operations(level, sign, centre), tf.identity)
    return unchanged | _moving(level, sign, centre, float(IGNORED))


def _grey(image: Tensor) -> Tensor:
    if image.shape[-1] == 3:
        return with_channels(image, 1)
    return tf.reduce_mean(image, axis=-1, keepdims=True)


def _autocontrast(image: Tensor) -> Tensor:
    low, high = tf.reduce_min(image, axis=(0, 1)), tf.reduce_max(image, axis=(0, 1))
    return tf.where(high > low, (image - low) * tf.math.divide_no_nan(255.0, high - low), image)


def _equalize(image: Tensor) -> Tensor:
    """Flattens each channel's histogram. One table of 256 levels a channel serves them all."""
    channels = image.shape[-1]
    levels = tf.cast(tf.clip_by_value(image, 0, 255), tf.int32) + 256 * tf.range(channels)
    counts = tf.raw_ops.Bincount(arr=levels, size=256 * channels, weights=tf.zeros([0], tf.int32))
    counts = tf.reshape(counts, (channels, 256))
    below = tf.cumsum(counts, axis=1, exclusive=True)
    # The brightest level that occurs is left out of the count, as Pillow leaves it out.
    step = tf.reduce_max(tf.where(counts > 0, below, 0), axis=1, keepdims=True) // 255
    table = tf.minimum((below + step // 2) // tf.maximum(step, 1), 255)
    table = tf.cast(tf.where(step > 0, table, tf.range(256)), tf.float32)
    return tf.gather(tf.reshape(table, [-1]), levels)


def _smoothed(image: Tensor) -> Tensor:
    """Weights a pixel 5 and its eight neighbours 1. The border stays as it is."""
    rows = image[:-2] + image[1:-1] + image[2:]
    centre = image[1:-1, 1:-1]
    smooth = (rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:] + 4 * centre) / 13
    return image + tf.pad(smooth - centre, ((1, 1), (1, 1), (0, 0)))


def _rotate(image: Tensor, fill: float, angle: Tensor) -> Tensor:
    y, x = ((side - 1) / 2 for side in image.shape[:2])
    cos, sin = tf.cos(angle), tf.sin(angle)
    return _warp(image, fill, cos, -sin, x - cos * x + sin * y, sin, cos, y - sin * x - cos * y)


def _warp(image: Tensor, fill: float, *affine: Tensor) -> Tensor:
    """With `affine = a, b, c, d, e, f`, pixel (x, y) comes from (ax + by + c, dx + ey + f)."""
    return tf.raw_ops.ImageProjectiveTransformV3(
        images=image[None],
        transforms=[[tf.cast(value, tf.float32) for value in (*affine, 0, 0)]],
        output_shape=image.shape[:2],
        fill_value=fill,
        interpolation="NEAREST",
    )[0]
