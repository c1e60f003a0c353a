"""Presets, and a reader for each foreign checkpoint format."""

from keras_vit.checkpoints.adaptation import adapt, is_head_new
from keras_vit.checkpoints.checkpoint import Checkpoint, Outline
from keras_vit.checkpoints.classes import shared_classes
from keras_vit.checkpoints.families import USUAL_RATES, WITH_DECODER, WITH_TEXT
from keras_vit.checkpoints.formats import mae, text
from keras_vit.checkpoints.formats.heads import WRITTEN_TASKS
from keras_vit.checkpoints.loading import (
    WRITERS,
    PresetName,
    check_unambiguous,
    files_of,
    keras_file,
    read,
    wrong_family,
)
from keras_vit.checkpoints.presets import (
    PRESETS,
    fine_tuning_rates,
    imagenet_wordnet_ids,
    list_presets,
    preset_of,
)
