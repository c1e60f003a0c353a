"""Every line that asks which backend or device this is: kernels, hardware, replicas, sharding."""

from keras_vit.backend import replicas, updates
from keras_vit.backend.cpus import has_vnni
from keras_vit.backend.devices import (
    PRECISIONS,
    Devices,
    Placement,
    default_precision,
    setup_devices,
)
from keras_vit.backend.hardware import fastest_precision
from keras_vit.backend.kernels import (
    activated,
    attention_kernel,
    cheaply,
    check_kernels,
    depthwise_3x3,
    feed_forward,
    gather,
    gelu,
    gelu_tanh,
    linear,
    normalized,
    prefers_matrices,
    standing_in,
)
from keras_vit.backend.primitives import (
    Function,
    Shape,
    Tensor,
    as_dense,
    gradient,
    outside_the_graph,
    runs_eagerly,
    seed_dropout,
    skip_frozen_gradients,
    without_drawing,
)
from keras_vit.backend.sharding import LAYOUTS, splitting
from keras_vit.backend.tf_data import (
    TFDataset,
    fold,
    graph_function,
    is_tf_dataset,
    tensorflow,
    tf,
    untuned,
)
