"""Validated records of an architecture and its preprocessing."""

from keras_vit.config.architectures import BiTConfig, ResNetConfig, ViTConfig
from keras_vit.config.base import ModelConfig
