"""Crops, flips, erasing and mixing for tf.data.

Each is a function of its seed, so a resumed run sees the very images that it would have seen.
Keras's layers for the same jobs keep a private random state, which only a replay can restore.
"""

import dataclasses
import functools
from collections.abc import Callable

from keras_vit.backend import Tensor, fold, tf
from keras_vit.config import checks
from keras_vit.images import IGNORED


class ImageStep:
    """Changes one float image of the model's size, with pixels from 0 to 255."""

    def __call__(self, image: Tensor, seed: Tensor) -> Tensor:
        raise NotImplementedError

    def _on_mask(self, mask: Tensor, seed: Tensor) -> Tensor:
        """Moves a `(height, width, 1)` float mask as that seed moves the image.

        Where the image no longer shows the scene, the mask is `IGNORED`.
        """
        raise NotImplementedError

    def _on_boxes(self, corners: Tensor, size: tuple[int, int], seed: Tensor) -> Tensor:
        """Likewise moves `(boxes, 4)` corners, which are fractions of an image of this size."""
        raise NotImplementedError


def moved_boxes(step: ImageStep, corners: Tensor, size: tuple[int, int], seed: Tensor) -> Tensor:
    """Returns boxes as the step leaves them, given the seed of their image."""
    return step._on_boxes(corners, size, seed)


def moved_mask(step: ImageStep, mask: Tensor, seed: Tensor) -> Tensor:
    """Returns a mask as the step leaves it, given the seed of its image."""
    return step._on_mask(mask, seed)


class Crop:
    """Chooses the part of the original image that is stretched to the model's size."""

    antialias: bool


@functools.singledispatch
def window_of(crop: Crop, shape: Tensor, seed: Tensor) -> Tensor:
    """Returns the `(top, left, height, width)` to keep of an image of this shape."""
    raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class RandomCrop(Crop):
    """The Inception crop: a random part of the original image, stretched to the model's size.

    Args:
        min_area: The least share of the image that is kept. The aspect ratio is from 3/4 to 4/3.
        antialias: Whether shrinking filters the image first. The paper's code does not.

    Example:
        >>> RandomCrop(min_area=0.5).min_area
        0.5
    """

    min_area: float = 0.05
    antialias: bool = dataclasses.field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        checks.positive("min_area", self.min_area, 1)


@window_of.register
def _random_window(crop: RandomCrop, shape: Tensor, seed: Tensor) -> Tensor:
    corner, size, _ = tf.image.stateless_sample_distorted_bounding_box(
        shape,
        tf.zeros((1, 0, 4)),
        seed,
        min_object_covered=0,
        aspect_ratio_range=(3 / 4, 4 / 3),
        area_range=(crop.min_area, 1),
        use_image_if_no_bounding_boxes=True,
    )
    return tf.concat([corner[:2], size[:2]], axis=0)


@dataclasses.dataclass(frozen=True)
class FixedCrop(Crop):
    """BiT's crop: a fixed share of each side of the original image, at a random place.

    Args:
        fraction: That share. The default equals resizing to 448 and cropping 384.
        antialias: As for `RandomCrop`.

    Example:
        >>> FixedCrop(fraction=0.8).fraction
        0.8
    """

    fraction: float = 384 / 448
    antialias: bool = dataclasses.field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        checks.positive("fraction", self.fraction, 1)


@window_of.register
def _fixed_window(crop: FixedCrop, shape: Tensor, seed: Tensor) -> Tensor:
    sides = tf.cast(shape[:2], tf.float32)
    size = tf.maximum(tf.round(sides * crop.fraction), 1)
    corner = tf.random.stateless_uniform([2], seed) * (sides - size + 1)
    return tf.cast(tf.concat([tf.minimum(corner, sides - size), size], axis=0), tf.int32)


def least_share(crop: Crop | None) -> float:
    """Returns the smallest share of an image's shorter side that a crop keeps."""
    if isinstance(crop, RandomCrop):
        return (crop.min_area * 3 / 4) ** 0.5
    return crop.fraction if isinstance(crop, FixedCrop) else 1.0


@dataclasses.dataclass(frozen=True)
class PadCrop(ImageStep):
    """Pads with black and crops back to size, which shifts the image.

    Args:
        fraction: The padding as a share of each side. The default is 4 pixels of 32.

    Example:
        >>> PadCrop(fraction=0.25).fraction
        0.25
    """

    fraction: float = 0.125

    def __post_init__(self) -> None:
        checks.rate("fraction", self.fraction)

    def __call__(self, image: Tensor, seed: Tensor) -> Tensor:
        return self._shifted(image, seed, fill=0)

    def _on_mask(self, mask: Tensor, seed: Tensor) -> Tensor:
        return self._shifted(mask, seed, fill=IGNORED)

    def _on_boxes(self, corners: Tensor, size: tuple[int, int], seed: Tensor) -> Tensor:
        padding, start = self._drawn(size, seed)
        shift = tf.cast(padding - start[:2], tf.float32) / size
        return corners + tf.tile(shift[::-1], [2])

    def _drawn(self, size: tuple[int, int], seed: Tensor) -> tuple[tuple[int, int], Tensor]:
        """Returns the rows and columns of padding, and where the crop starts."""
        rows, columns = (round(side * self.fraction) for side in size)
        draws = tf.random.stateless_uniform([3], seed) * (2 * rows + 1, 2 * columns + 1, 0)
        return (rows, columns), tf.cast(draws, tf.int32)

    def _shifted(self, image: Tensor, seed: Tensor, fill: int) -> Tensor:
        (rows, columns), start = self._drawn(image.shape[:2], seed)
        padded = tf.pad(image, ((rows, rows), (columns, columns), (0, 0)), constant_values=fill)
        return tf.slice(padded, start, image.shape)


@dataclasses.dataclass(frozen=True)
class Flip(ImageStep):
    """Mirrors half of the images.

    Args:
        horizontal: Whether to mirror left to right.
        vertical: Whether to mirror top to bottom, as suits aerial photos and microscopy. The two
            are drawn independently.

    Example:
        >>> Flip(vertical=True)
        Flip(horizontal=True, vertical=True)
    """

    horizontal: bool = dataclasses.field(default=True, kw_only=True)
    vertical: bool = dataclasses.field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        checks.flag("horizontal", self.horizontal)
        checks.flag("vertical", self.vertical)

    def __call__(self, image: Tensor, seed: Tensor) -> Tensor:
        if self.horizontal:
            image = _mirrored(image, 1, seed)
        return _mirrored(image, 0, fold(seed, 1)) if self.vertical else image

    def _on_mask(self, mask: Tensor, seed: Tensor) -> Tensor:
        return self(mask, seed)

    def _on_boxes(self, corners: Tensor, size: tuple[int, int], seed: Tensor) -> Tensor:
        across, down = _heads(seed) & self.horizontal, _heads(fold(seed, 1)) & self.vertical
        mirrored = 1 - tf.gather(corners, [2, 3, 0, 1], axis=1)
        return tf.where(tf.stack([across, down, across, down]), mirrored, corners)


def _heads(seed: Tensor) -> Tensor:
    return tf.random.stateless_uniform([], seed) < 0.5


def _mirrored(image: Tensor, axis: int, seed: Tensor) -> Tensor:
    return tf.reverse(image, tf.fill([tf.cast(_heads(seed), tf.int32)], axis))  # That, or none.


@dataclasses.dataclass(frozen=True)
class RandomErasing(ImageStep):
    """Fills a rectangle of 2% to a third of the image with noise (arXiv 1708.04896).

    Args:
        probability: The chance that an image is changed.

    Example:
        >>> RandomErasing(probability=0.5).probability
        0.5
    """

    probability: float = 0.25

    def __post_init__(self) -> None:
        checks.number("probability", self.probability, 0, 1)

    def __call__(self, image: Tensor, seed: Tensor) -> Tensor:
        def noise() -> Tensor:
            return tf.floor(tf.random.stateless_uniform(image.shape, fold(seed, 1), maxval=256))

        return self._erased(image, seed, noise)

    def _on_mask(self, mask: Tensor, seed: Tensor) -> Tensor:
        return self._erased(mask, seed, lambda: float(IGNORED))

    def _on_boxes(self, corners: Tensor, size: tuple[int, int], seed: Tensor) -> Tensor:
        return corners

    def _erased(self, image: Tensor, seed: Tensor, fill: Callable[[], Tensor]) -> Tensor:
        chance, area, aspect, *place = tf.unstack(tf.random.stateless_uniform([5], seed))

        def erase() -> Tensor:
            stretch = 3.0 ** (aspect - 0.5)  # The aspect ratio is from 1/3 to 3.
            sides = tf.sqrt(0.02 + area * (1 / 3 - 0.02)) * tf.stack([stretch, 1 / stretch])
            centre = sides / 2 + tf.stack(place) * (1 - sides)
            return tf.where(rectangle(image.shape[:2], centre, sides), fill(), image)

        return tf.cond(chance < self.probability, erase, lambda: image)


def rectangle(size: tuple[int, int], centre: Tensor, sides: Tensor) -> Tensor:
    """Returns a `(height, width, 1)` mask. Its centre and sides are shares of the image's."""
    rows, columns = (
        tf.abs((tf.range(length, dtype=tf.float32) + 0.5) / length - centre[axis]) < sides[axis] / 2
        for axis, length in enumerate(size)
    )
    return rows[:, None, None] & columns[None, :, None]


@dataclasses.dataclass(frozen=True)
class Mixing:
    """Mixes each image of a batch with its neighbour, and their one-hot labels to match."""

    alpha: float

    def __post_init__(self) -> None:
        checks.positive("alpha", self.alpha)

    def __call__(self, images: Tensor, labels: Tensor, seed: Tensor) -> tuple[Tensor, Tensor]:
        images, share = self._blended(images, seed)
        return images, share * labels + (1 - share) * tf.roll(labels, 1, axis=0)

    def _blended(self, images: Tensor, seed: Tensor) -> tuple[Tensor, ...]:
        """Returns a batch mixed with itself, and the share of each image that is its own."""
        # Two gamma draws make a beta draw. In float32 both can underflow to zero.
        draws = tf.random.stateless_gamma([2], seed, float(self.alpha), dtype=tf.float64)
        share = tf.cast(draws[0] / tf.reduce_sum(draws), tf.float32)
        return self._blend(images, tf.roll(images, 1, axis=0), share, fold(seed, 1))

    def _blend(self, own: Tensor, other: Tensor, share: Tensor, seed: Tensor) -> tuple[Tensor, ...]:
        """Returns the mixed images, and the share of them that is their own."""
        raise NotImplementedError


def mixed_alone(mixing: Mixing, batch: Tensor, seed: Tensor) -> Tensor:
    """Mixes a batch without labels. The same seed mixes another batch in the same way."""
    return mixing._blended(batch, seed)[0]


@dataclasses.dataclass(frozen=True)
class MixUp(Mixing):
    """Blends pairs of images and their labels (arXiv 1710.09412). Labels become one-hot.

    Args:
        alpha: The blend is drawn from Beta(alpha, alpha), once for each batch.

    Example:
        >>> MixUp()
        MixUp(alpha=0.2)
    """

    alpha: float = 0.2

    def _blend(self, own: Tensor, other: Tensor, share: Tensor, seed: Tensor) -> tuple[Tensor, ...]:
        share = tf.maximum(share, 1 - share)
        return share * own + (1 - share) * other, share


@dataclasses.dataclass(frozen=True)
class CutMix(Mixing):
    """Pastes a rectangle of another image, and mixes the labels by area (arXiv 1905.04899).

    Args:
        alpha: The area is drawn from Beta(alpha, alpha), once for each batch.

    Example:
        >>> CutMix()
        CutMix(alpha=1.0)
    """

    alpha: float = 1.0

    def _blend(self, own: Tensor, other: Tensor, share: Tensor, seed: Tensor) -> tuple[Tensor, ...]:
        centre, sides = tf.random.stateless_uniform([2], seed), tf.fill([2], tf.sqrt(1 - share))
        pasted = rectangle(own.shape[1:3], centre, sides)
        return tf.where(pasted, other, own), 1 - tf.reduce_mean(tf.cast(pasted, tf.float32))
