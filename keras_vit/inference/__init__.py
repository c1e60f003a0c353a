"""From a user's images to a model's outputs, a batch at a time."""

from keras_vit.inference.feeding import UNREADABLE, ahead, readable_batches
from keras_vit.inference.progress import with_progress
from keras_vit.inference.running import (
    check_equal_weights,
    forward,
    likeliest,
    outputs_for_batches,
    outputs_for_images,
    probabilities,
)
from keras_vit.inference.tiling import Segmenter, whole_images
from keras_vit.inference.views import MOST_VIEWS, averaged, gives_probabilities, with_views
