"""The Vision Transformer's layers, for use in any Keras model on any backend."""

from keras_vit.layers.block import TransformerBlock
from keras_vit.layers.common import Grid, dense, gather, initializer, normal, without_random_weights
from keras_vit.layers.interpolation import interpolation_matrix
from keras_vit.layers.merging import MergingBlock, merged_count
from keras_vit.layers.normalization import PixelNormalization
from keras_vit.layers.patches import PatchEncoder, Patches, PatchGrid
from keras_vit.layers.positions import PositionEmbedding
from keras_vit.layers.readout import FeatureGrid, Pooling
from keras_vit.layers.resnet import ResNet

__all__ = ["PatchEncoder", "Patches", "TransformerBlock"]
