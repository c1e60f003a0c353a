"""The models: the encoder, the Vision Transformer and its ResNet baseline."""

from keras_vit.models import guards, weights
from keras_vit.models.bit import BiT
from keras_vit.models.encoder import Encoder
from keras_vit.models.ensemble import Ensemble
from keras_vit.models.fitting import Fitting, measuring
from keras_vit.models.image_model import (
    ImageModel,
    feature_model,
    head_of,
    is_run_of_folds,
    saved_precision,
)
from keras_vit.models.methods import Answering, outputs_of, source_size
from keras_vit.models.vit import ViT
from keras_vit.models.weights import named_weights
from keras_vit.models.words import directions_of, zero_shot
from keras_vit.models.wrapped import Wrapped, as_image_model, without_head
