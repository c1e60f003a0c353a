"""From a user's images to a model's outputs, a batch at a time."""

from keras_vit.inference.detection import Detector
from keras_vit.inference.predict import (
    check_equal_weights,
    forward,
    outputs_for_batches,
    outputs_for_images,
    outputs_for_pixels,
    probabilities,
    top_k_classes,
)
from keras_vit.inference.prefetch import UNREADABLE, prefetched, readable_batches
from keras_vit.inference.progress import with_progress
from keras_vit.inference.tiling import Segmenter, whole_images
from keras_vit.inference.tta import MOST_VIEWS, averaged, gives_probabilities, with_views
