"""The models: the encoder, the Vision Transformer and its ResNet baseline."""

from keras_vit.models import guards, weights
from keras_vit.models.bit import BiT
from keras_vit.models.encoder import Encoder
from keras_vit.models.fitting import Fitting
from keras_vit.models.image_model import (
    ImageModel,
    feature_model,
    head_of,
    saved_precision,
    source_size,
)
from keras_vit.models.vit import ViT
from keras_vit.models.weights import named_weights
from keras_vit.models.words import zero_shot
from keras_vit.models.wrapped import Wrapped, as_image_model, without_head
