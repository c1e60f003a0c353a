"""Resizing inside tf.data: the twin of `images.resize`."""

import functools

import numpy as np

from keras_vit.backend import Tensor, tf
from keras_vit.config import ModelConfig, covered_size, keeps_shape
from keras_vit.data import decoding
from keras_vit.images import MOST_ELONGATED, least_side


def resize(image: Tensor, config: ModelConfig, stretch: bool, antialias: bool) -> Tensor:
    """Returns the model's float pixels. With `stretch`, its rule for cropping is not applied."""
    rows, columns = config.image_size
    if stretch or config.crop_fraction is None:
        pixels = _resized(image, tf.constant(config.image_size), config, antialias)
    else:
        pixels = _covering(image, config)
        top, left = tf.unstack((tf.shape(pixels)[:2] - config.image_size) // 2, 2)
        if np.less(covered_size(config), config.image_size).any():
            down, across = tf.maximum(-top, 0), tf.maximum(-left, 0)
            pixels = tf.pad(pixels, ((down, down), (across, across), (0, 0)))
            top, left = top + down, left + across
        pixels = pixels[top : top + rows, left : left + columns]
    pixels = decoding.with_channels(pixels, config.channels)
    return tf.ensure_shape(pixels, (rows, columns, config.channels))


def reduction(config: ModelConfig, share: float | None) -> decoding.Reduction:
    """Returns how to shrink a whole photo for a model, or for crops of that `share` of its side."""
    rule = (config.image_size, covered_size(config), keeps_shape(config), config.interpolation)
    if share is None:
        side = max(covered_size(config))
        function = functools.partial(_covering, config=config)
    else:
        side = least_side(config, share) * 4 // 5  # A fifth more than the smallest crop needs.
        function = functools.partial(_no_larger, side=side, config=config)
    return decoding.Reduction((rule, share), side, lambda image: rounded(function(image)))


def rounded(pixels: Tensor) -> Tensor:
    """Returns float pixels as uint8."""
    return tf.saturate_cast(pixels + 0.5, tf.uint8)


def _covering(image: Tensor, config: ModelConfig) -> Tensor:
    """Resizes by the model's rule, up to its centre crop."""
    size = tf.constant(covered_size(config), tf.int64)
    if config.crop_fraction is not None and keeps_shape(config):
        old = tf.shape(image, tf.int64)[:2]
        longest = (
            MOST_ELONGATED * old[::-1] * max(covered_size(config)) // min(covered_size(config))
        )
        ends = tf.maximum(old - longest, 0) // 2
        image, old = image[ends[0] : old[0] - ends[0], ends[1] : old[1] - ends[1]], old - 2 * ends
        size = tf.maximum(size, old * size[::-1] // old[::-1])
    return _resized(image, tf.cast(size, tf.int32), config, antialias=True)


def _no_larger(image: Tensor, side: int, config: ModelConfig) -> Tensor:
    old = tf.shape(image, tf.int64)[:2]
    size = tf.minimum(old, old * side // tf.reduce_min(old))
    return _resized(image, tf.cast(size, tf.int32), config, antialias=True)


def _resized(image: Tensor, size: Tensor, config: ModelConfig, antialias: bool) -> Tensor:
    method = {"lanczos": "lanczos3"}.get(config.interpolation, config.interpolation)

    def unfiltered() -> Tensor:
        return tf.cast(tf.image.resize(image, size, method), tf.float32)

    if method == "nearest" or (method == "bilinear" and not antialias):
        return unfiltered()

    def resized() -> Tensor:
        if method == "bilinear":
            # Enlarging needs no antialiasing, whose kernel would also round ties differently.
            is_enlarged = tf.reduce_all(size >= tf.shape(image)[:2])
            return tf.cond(is_enlarged, unfiltered, lambda: _antialiased(image, size, method))
        pixels = _antialiased(image, size, method) if antialias else unfiltered()
        # Bicubic and Lanczos kernels overshoot at edges.
        return tf.clip_by_value(pixels, 0, 255) if image.dtype == tf.uint8 else pixels

    fits = tf.reduce_all(size == tf.shape(image)[:2])
    return tf.cond(fits, lambda: tf.cast(image, tf.float32), resized)


def _antialiased(image: Tensor, size: Tensor, method: str) -> Tensor:
    """Gives what one antialiased `tf.image.resize` would, about three times as fast.

    That kernel is vectorised only when it blends whole rows, so the columns take a turn as rows.
    """

    def with_rows(count: Tensor, matrix: Tensor) -> Tensor:
        return tf.image.resize(matrix[:, None], (count, 1), method, antialias=True)[:, 0]

    old_rows, old_columns, channels = tf.unstack(tf.shape(image), 3)
    rows, columns = tf.unstack(size, 2)
    by_row = with_rows(rows, tf.reshape(image, (old_rows, -1)))
    by_column = with_rows(columns, tf.reshape(tf.transpose(by_row), (old_columns, -1)))
    by_row = tf.transpose(tf.reshape(by_column, (-1, rows)))
    return tf.reshape(by_row, (rows, columns, image.shape[-1] or channels))
