"""The models: the Vision Transformer, its ResNet baseline and its self-supervised task."""

from keras_vit.models.bit import BiT
from keras_vit.models.masked import MaskedPatchModel
from keras_vit.models.vit import ViT
