"""The models: the Vision Transformer, its ResNet baseline and its self-supervised task."""

from keras_vit.models import guards, weights
from keras_vit.models.bit import BiT
from keras_vit.models.image_model import ImageModel
from keras_vit.models.masked import TARGETS, MaskedPatchModel
from keras_vit.models.vit import ViT, check_unmerged, cut_patches, layers_by_name, run_blocks
from keras_vit.models.weights import named_weights
from keras_vit.models.wrapped import Wrapped, as_image_model, without_head
