"""The Vision Transformer's layers, for use in any Keras model on any backend."""

from keras_vit.layers.block import CausalBlock, TransformerBlock, watching_attention
from keras_vit.layers.box_head import BoxHead, cell_centres
from keras_vit.layers.common import (
    Grid,
    dense,
    initializer,
    normal,
    without_memory,
    without_random_weights,
)
from keras_vit.layers.conv_stem import ConvStem
from keras_vit.layers.dense_maps import joined
from keras_vit.layers.interpolation import interpolation_matrix
from keras_vit.layers.mae_decoder import DecoderConfig, Restorer
from keras_vit.layers.mask_head import MaskHead
from keras_vit.layers.merging import MergingBlock
from keras_vit.layers.normalization import PixelNormalization
from keras_vit.layers.patch_bank import BANK_SIZE, PatchBank
from keras_vit.layers.patches import PatchEncoder, Patches, PatchGrid, first_tokens
from keras_vit.layers.positions import PositionEmbedding
from keras_vit.layers.readout import FeatureGrid, Pooling, pooling_layer
from keras_vit.layers.resnet import ResNet
from keras_vit.layers.target_scale import TargetScale

__all__ = ["PatchEncoder", "Patches", "TransformerBlock"]
