"""Presets, and a reader for each foreign checkpoint format."""

from keras_vit.checkpoints.adaptation import adapt
from keras_vit.checkpoints.checkpoint import Checkpoint, Outline
from keras_vit.checkpoints.loading import keras_file, read, wrong_family
from keras_vit.checkpoints.presets import (
    PRESETS,
    USUAL_RATES,
    fine_tuning_rates,
    imagenet_wordnet_ids,
    list_presets,
)
