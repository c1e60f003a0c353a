"""Decoding and resizing one image, without TensorFlow."""

from keras_vit.images import (
    boxes,
    hashing,
    jpeg,
    label_maps,
    limits,
    pictures,
    ranges,
    reading,
    signatures,
)
from keras_vit.images.label_maps import IGNORED
from keras_vit.images.pixels import (
    LUMA,
    as_array,
    check_channels,
    to_uint8,
)
from keras_vit.images.ranges import Range, Rescale, check_range
from keras_vit.images.reading import as_pixels, each_image, each_source, read_image
from keras_vit.images.rescaling import extremes_of, fixed_rescale, rescale_for
from keras_vit.images.resizing import MOST_ELONGATED, least_side, resize, seen_part
from keras_vit.images.signatures import is_named_as_image, may_be_image
