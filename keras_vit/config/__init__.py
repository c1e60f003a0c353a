"""Validated records of an architecture and its preprocessing."""

from keras_vit.config import checks, versions
from keras_vit.config.architectures import (
    ADDED_POSITIONS,
    MLPS,
    POSITION_RESIZES,
    BiTConfig,
    ResNetConfig,
    ViTConfig,
    WrappedConfig,
    check_rematerialization,
    check_size,
    output_dim,
    resnet_of,
    round_channels,
    stages,
    stored_grid,
)
from keras_vit.config.labels import assert_in_range, check_range
from keras_vit.config.messages import listed, say, some, warn
from keras_vit.config.records import (
    ModelConfig,
    Record,
    config_of,
    create,
    fields_of,
    headless,
    weight_channels,
)
from keras_vit.config.versions import register
