"""The records of what may stand between the pixels and the patches."""

import dataclasses
from typing import Any

import keras

from keras_vit.config import checks
from keras_vit.config.records import Record, check_field, create


@dataclasses.dataclass(frozen=True, kw_only=True)
class ResNetConfig(Record):
    """A weight-standardised GroupNorm ResNet. The defaults give the R50/16 hybrid stem.

    Args:
        depths: Units in each stage. With none, only the root convolution remains.
        width: Channels of the root convolution: 64 times the paper's width factor.
        stage_dims: Output channels of each stage. Defaults to `width` times 4, 8, 16, ...
        groups: Groups of each GroupNorm.
        norm_epsilon: GroupNorm's epsilon.
        kernel_epsilon: Weight standardisation's epsilon.
        kernel_epsilon_on: Whether that is added to the kernel's "std" or its "variance".

    Example:
        >>> ResNetConfig(depths=(2, 2, 2, 2)).stride
        32
    """

    depths: tuple[int, ...] = (3, 4, 9)
    width: int = 64
    stage_dims: tuple[int, ...] | None = None
    groups: int = 32
    norm_epsilon: float = 1e-6
    kernel_epsilon: float = 1e-5
    kernel_epsilon_on: str = "std"

    def __post_init__(self) -> None:
        check_field(self, "depths", checks.integers)
        check_field(self, "width", checks.integer)
        check_field(self, "stage_dims", checks.integers, optional=True)
        check_field(self, "groups", checks.integer)
        check_field(self, "norm_epsilon", checks.positive)
        check_field(self, "kernel_epsilon", checks.positive)
        check_field(self, "kernel_epsilon_on", checks.choice, ("std", "variance"))
        if self.stage_dims is not None and len(self.stage_dims) != len(self.depths):
            raise ValueError(
                f"`stage_dims` needs one entry for each of the {len(self.depths)} stages. "
                f"Received {self.stage_dims}."
            )
        for dim in (self.width, *(dim for stage in stages(self) for dim in stage[1:])):
            if dim % self.groups:
                raise ValueError(
                    f"The ResNet has a layer of {dim} channels, which `groups={self.groups}` "
                    "does not divide. Change `width` or `groups`."
                )

    @property
    def stride(self) -> int:
        """Input pixels for each step of the output."""
        return 4 << max(len(self.depths) - 1, 0)


def stages(resnet: ResNetConfig) -> list[tuple[int, int, int]]:
    """Returns each stage's units, inner channels and output channels."""
    dims = resnet.stage_dims or [resnet.width * 4 * 2**i for i in range(len(resnet.depths))]
    return [(n, round_channels(dim / 4), dim) for n, dim in zip(resnet.depths, dims, strict=True)]


def output_dim(resnet: ResNetConfig) -> int:
    """Returns the channels of a ResNet's output."""
    return stages(resnet)[-1][2] if resnet.depths else resnet.width


def round_channels(count: float) -> int:
    """Rounds to a multiple of 8 and loses at most a tenth, as published ResNets do."""
    rounded = max(8, int(count + 4) // 8 * 8)
    return rounded + 8 if rounded < 0.9 * count else rounded


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConvStemConfig(Record):
    """A few 3×3 convolutions, which help a small ViT that learns from little data.

    Args:
        stages: For each stage, the channels of its convolutions. Each stage but the last
            halves the size.
    """

    stages: tuple[tuple[int, ...], ...]

    def __post_init__(self) -> None:
        check_field(self, "stages", _channels_by_stage)

    @property
    def stride(self) -> int:
        """Input pixels for each step of the output."""
        return 1 << (len(self.stages) - 1)


def _channels_by_stage(name: str, value: Any) -> tuple[tuple[int, ...], ...]:
    stages = value if isinstance(value, list | tuple) else ()
    if not stages or not all(isinstance(stage, list | tuple) and stage for stage in stages):
        raise ValueError(
            f"`{name}` must list the channels of each stage's convolutions, such as "
            f"[[32], [64, 64]]. Received {value!r}."
        )
    return tuple(checks.integers(name, stage) for stage in stages)


def as_stem(name: str, value: Any) -> ResNetConfig | ConvStemConfig | keras.Model:
    """Checks a ViT's `stem`, and makes a record of a dict."""
    if isinstance(value, dict):
        return create(ConvStemConfig, value) if "stages" in value else create(ResNetConfig, value)
    if not isinstance(value, ResNetConfig | ConvStemConfig | keras.Model):
        raise ValueError(
            f'`{name}` must be a ResNetConfig, a dict of its fields, a dict of "stages" or a Keras '
            f"model. Received {value!r}."
        )
    return value
