"""The models: the encoder, the Vision Transformer and its ResNet baseline."""

from keras_vit.models import anomaly_statistics, embedding_cache, guards, weights
from keras_vit.models.anomaly_statistics import AnomalyStatistics
from keras_vit.models.base import (
    ImageModel,
    feature_model,
    head_of,
    is_run_of_folds,
    saved_precision,
    with_features,
)
from keras_vit.models.bit import BiT
from keras_vit.models.encoder import Encoder
from keras_vit.models.ensemble import Ensemble
from keras_vit.models.fit import FitMethods, measuring
from keras_vit.models.prediction_methods import (
    PredictionMethods,
    detector_of,
    outputs_of,
    source_size,
    uses_tiles,
)
from keras_vit.models.reports import at_own_size, measure
from keras_vit.models.state import state_of
from keras_vit.models.vit import ViT
from keras_vit.models.weights import named_weights
from keras_vit.models.wrapped import Wrapped, as_image_model, without_head
from keras_vit.models.zero_shot import kernel_from_names, text_embeddings, zero_shot
