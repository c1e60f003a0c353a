"""Validated records of an architecture and its preprocessing."""

from keras_vit.config import bounds, checks, versions
from keras_vit.config.architectures import (
    POSITION_RESIZES,
    BiTConfig,
    BlockConfig,
    ViTConfig,
    WrappedConfig,
    block_of,
    check_size,
    check_unmerged,
    feature_stride,
    merge_counts,
    needs_grid,
    resnet_of,
    stored_grid,
    width_of,
)
from keras_vit.config.bounds import Limit
from keras_vit.config.messages import (
    as_table,
    counted,
    duration,
    listed,
    note,
    noting,
    say,
    some,
    warn,
)
from keras_vit.config.mirroring import has_sides
from keras_vit.config.outer_models import config_of, for_new_head, inner_model
from keras_vit.config.records import (
    CLASSIFIERS,
    ModelConfig,
    Record,
    check_field,
    covered_size,
    create,
    fields_of,
    headless,
    keeps_shape,
    output_names,
    weight_channels,
)
from keras_vit.config.stems import ConvStemConfig, ResNetConfig, output_dim, round_channels, stages
from keras_vit.config.variants import ACTIVATIONS, MLPS, POOLINGS, POSITIONS
from keras_vit.config.versions import register
from keras_vit.config.weight_roles import Place, give_place, give_role, place_of
