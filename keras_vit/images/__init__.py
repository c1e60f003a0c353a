"""Decoding and resizing one image, without TensorFlow."""

from keras_vit.images.pixels import LUMA, as_array, check_channels, to_uint8, warn_if_scaled
from keras_vit.images.reading import as_pixels, each_image, read_image
from keras_vit.images.resizing import covered_size, resize
