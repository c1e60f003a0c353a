"""The Vision Transformer for Keras 3, on JAX, TensorFlow and PyTorch."""

from keras_vit import data, evaluation, export, inspection, layers, training
from keras_vit.checkpoints import list_presets
from keras_vit.config import BiTConfig, ModelConfig, ResNetConfig, ViTConfig
from keras_vit.evaluation import search
from keras_vit.models import BiT, Ensemble, ViT, zero_shot
from keras_vit.pretraining import MaskedAutoencoder, MaskedPatchModel, Reconstruction

__version__ = "0.3.0"

__all__ = [
    "BiT",
    "BiTConfig",
    "Ensemble",
    "MaskedAutoencoder",
    "MaskedPatchModel",
    "ModelConfig",
    "Reconstruction",
    "ResNetConfig",
    "ViT",
    "ViTConfig",
    "data",
    "evaluation",
    "export",
    "inspection",
    "layers",
    "list_presets",
    "search",
    "training",
    "zero_shot",
]
