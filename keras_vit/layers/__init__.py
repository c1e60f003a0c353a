"""The Vision Transformer's layers, for use in any Keras model on any backend."""

from keras_vit.layers.block import TransformerBlock
from keras_vit.layers.patches import PatchEncoder, Patches

__all__ = ["PatchEncoder", "Patches", "TransformerBlock"]
