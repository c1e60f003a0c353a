"""A small stem of plain convolutions, as in compact transformers (arXiv 2104.05704)."""

from typing import Any

import keras
from keras import ops

from keras_vit.backend import Shape, Tensor, normalized
from keras_vit.config import ConvStemConfig, register
from keras_vit.layers.common import initializer


@register
class ConvStem(keras.layers.Layer):
    """3×3 convolutions, each with a LayerNorm and a ReLU. Returns a feature map.

    Unlike a BatchNorm, a LayerNorm gives the same result however a batch is divided.
    """

    def __init__(self, stages: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.stem = ConvStemConfig(stages=stages)

    def build(self, input_shape: Shape) -> None:
        self.units = []
        inputs = input_shape[-1]
        for stage, channels in enumerate(self.stem.stages):
            for index, outputs in enumerate(channels):
                halves = index == len(channels) - 1 and stage < len(self.stem.stages) - 1
                name = f"stage_{stage}_unit_{index}"
                self.units.append(ConvUnit(outputs, halves, name=name, dtype=self.dtype_policy))
                self.units[-1].build((None, None, None, inputs))
                inputs = outputs

    def call(self, maps: Tensor, training: bool | None = None) -> Tensor:
        for unit in self.units:
            maps = unit(maps, training=training)
        return maps

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        sides = (side and side // self.stem.stride for side in input_shape[1:3])
        return input_shape[0], *sides, self.stem.stages[-1][-1]

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | self.stem.to_dict()


class ConvUnit(keras.layers.Layer):
    """One convolution. Any max-pool precedes the bias, norm and ReLU, which saves compute."""

    def __init__(self, filters: int, halves: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.filters, self.halves = filters, halves
        self.norm = keras.layers.LayerNormalization(
            epsilon=1e-5, name="norm", dtype=self.dtype_policy
        )

    def build(self, input_shape: Shape) -> None:
        shape = (3, 3, input_shape[-1], self.filters)
        self.kernel = self.add_weight(
            name="kernel", shape=shape, initializer=initializer("lecun_normal")
        )
        self.bias = self.add_weight(name="bias", shape=shape[-1:], initializer="zeros")
        self.norm.build((None, None, None, self.filters))

    def call(self, maps: Tensor, training: bool | None = None) -> Tensor:
        maps = ops.conv(maps, self.kernel, padding="same", data_format="channels_last")
        if self.halves:
            maps = ops.max_pool(maps, 2, 2, data_format="channels_last")
        return ops.relu(normalized(self.norm, ops.add(maps, self.bias), training))
