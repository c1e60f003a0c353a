"""The weight-standardised GroupNorm ResNet: a hybrid's stem, and BiT's body.

The stem normalises after each convolution and pads as TensorFlow's "same" does. BiT
normalises before each convolution and pads symmetrically.
"""

from typing import Any

import keras
from keras import ops

from keras_vit.backend import Shape, Tensor
from keras_vit.config import ResNetConfig, create, give_place, output_dim, register, stages
from keras_vit.layers.common import initializer


def _strided(shape: Shape, stride: int, channels: int) -> Shape:
    return shape[0], *(side and -(-side // stride) for side in shape[1:3]), channels


def _pad(maps: Tensor, margin: int) -> Tensor:
    return ops.pad(maps, ((0, 0), (margin, margin), (margin, margin), (0, 0))) if margin else maps


class ResNetPart(keras.layers.Layer):
    """A layer that knows its ResNet's settings, and builds convolutions and norms from them."""

    def __init__(
        self, resnet: ResNetConfig | dict[str, Any], preactivation: bool, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.resnet = create(ResNetConfig, resnet) if isinstance(resnet, dict) else resnet
        self.preactivation = preactivation

    def _part(self, kind: type[keras.Layer], name: str, inputs: int, **options: Any) -> keras.Layer:
        part = kind(self.resnet, self.preactivation, **options, name=name, dtype=self.dtype_policy)
        part.build((None, None, None, inputs))
        return part

    def _conv(self, name: str, inputs: int, filters: int, size: int, stride: int) -> keras.Layer:
        return self._part(StandardizedConv, name, inputs, filters=filters, size=size, stride=stride)

    def _norm(self, name: str, channels: int, scale: str = "ones") -> keras.Layer:
        norm = keras.layers.GroupNormalization(
            self.resnet.groups,
            epsilon=self.resnet.norm_epsilon,
            gamma_initializer=scale,
            name=name,
            dtype=self.dtype_policy,
        )
        norm.build((None, None, None, channels))
        return norm

    def get_config(self) -> dict[str, Any]:
        own = {"resnet": self.resnet.to_dict(), "preactivation": self.preactivation}
        return {**super().get_config(), **own}


class StandardizedConv(ResNetPart):
    """A convolution without bias, whose filters each have zero mean and unit variance."""

    def __init__(self, *args: Any, filters: int, size: int, stride: int, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.filters, self.size, self.stride = filters, size, stride

    def build(self, input_shape: Shape) -> None:
        self.kernel = self.add_weight(
            name="kernel",
            shape=(self.size, self.size, input_shape[-1], self.filters),
            initializer=initializer("lecun_normal"),
            autocast=False,  # The epsilons vanish in half precision.
        )

    def call(self, maps: Tensor) -> Tensor:
        centred = ops.subtract(self.kernel, ops.mean(self.kernel, axis=(0, 1, 2)))
        variance = ops.mean(ops.square(centred), axis=(0, 1, 2))
        if self.resnet.kernel_epsilon_on == "variance":
            kernel = centred * ops.rsqrt(variance + self.resnet.kernel_epsilon)
        else:  # The floor keeps the gradient of a dead filter finite.
            kernel = centred / (ops.sqrt(ops.maximum(variance, 1e-30)) + self.resnet.kernel_epsilon)
        padding = "same"
        if self.preactivation and self.stride > 1:
            maps, padding = _pad(maps, self.size // 2), "valid"
        kernel = ops.cast(kernel, maps.dtype)
        return ops.conv(maps, kernel, self.stride, padding, data_format="channels_last")


class Unit(ResNetPart):
    """A bottleneck unit: 1×1, 3×3 and 1×1 convolutions beside a shortcut."""

    def __init__(
        self, *args: Any, inner: int, outputs: int, stride: int, projects: bool, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.inner, self.outputs, self.stride, self.projects = inner, outputs, stride, projects

    def build(self, input_shape: Shape) -> None:
        inputs, inner, outputs = input_shape[-1], self.inner, self.outputs
        self.conv1 = self._conv("conv1", inputs, inner, 1, 1)
        self.conv2 = self._conv("conv2", inner, inner, 3, self.stride)
        self.conv3 = self._conv("conv3", inner, outputs, 1, 1)
        self.norm1 = self._norm("norm1", inputs if self.preactivation else inner)
        self.norm2 = self._norm("norm2", inner)
        if self.preactivation:
            self.norm3 = self._norm("norm3", inner)
        else:  # With a scale of zero, the unit starts as its shortcut.
            self.norm3 = self._norm("norm3", outputs, "zeros")
        if self.projects:
            self.shortcut = self._conv("shortcut", inputs, outputs, 1, self.stride)
            if not self.preactivation:
                self.shortcut_norm = self._norm("shortcut_norm", outputs)

    def call(self, x: Tensor) -> Tensor:
        return self._norm_before(x) if self.preactivation else self._norm_after(x)

    def _norm_before(self, x: Tensor) -> Tensor:
        activated = ops.relu(self.norm1(x))
        y = self.conv1(activated)
        y = self.conv2(ops.relu(self.norm2(y)))
        y = self.conv3(ops.relu(self.norm3(y)))
        return y + (self.shortcut(activated) if self.projects else x)

    def _norm_after(self, x: Tensor) -> Tensor:
        y = ops.relu(self.norm1(self.conv1(x)))
        y = ops.relu(self.norm2(self.conv2(y)))
        y = self.norm3(self.conv3(y))
        return ops.relu(y + (self.shortcut_norm(self.shortcut(x)) if self.projects else x))


@register
class ResNet(ResNetPart):
    """A 7×7 root convolution, a max-pool and the stages. Returns a feature map."""

    def build(self, input_shape: Shape) -> None:
        channels = self.resnet.width
        self.root = self._conv("root", input_shape[-1], channels, 7, 2)
        # The one norm outside the units follows the root in a stem, and the last unit in BiT.
        self.norm = self._norm("norm", output_dim(self.resnet) if self.preactivation else channels)
        self.units = []
        for stage, (depth, inner, outputs) in enumerate(stages(self.resnet)):
            for index in range(depth):
                first = index == 0
                sizes = {"inner": inner, "outputs": outputs, "stride": 2 if first and stage else 1}
                name = f"stage_{stage}_unit_{index}"
                self.units.append(self._part(Unit, name, channels, **sizes, projects=first))
                give_place(self.units[-1].weights, stage + 1, "block")
                channels = outputs
        # These places are for BiT. A hybrid ViT overwrites them with depth 0 for the whole stem.
        give_place(self.root.weights, 0, "embedding")
        give_place(self.norm.weights, len(self.resnet.depths) + 1, "norm")

    def call(self, images: Tensor) -> Tensor:
        x = self.root(images)
        if self.preactivation:
            x = ops.max_pool(_pad(x, 1), 3, 2, "valid", data_format="channels_last")
        else:
            x = ops.max_pool(ops.relu(self.norm(x)), 3, 2, "same", data_format="channels_last")
        for unit in self.units:
            x = unit(x)
        return ops.relu(self.norm(x)) if self.preactivation else x

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return _strided(input_shape, self.resnet.stride, output_dim(self.resnet))
