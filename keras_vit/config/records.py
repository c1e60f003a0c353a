"""What every model records: its input, its preprocessing and its head."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, Self, TypeVar

import keras
import numpy as np

from keras_vit.config import bounds, checks

INTERPOLATIONS = ("bilinear", "bicubic", "lanczos", "nearest")
CLASSIFIERS = ("classification", "multi_label")  # The flag `multi_label` tells them apart.
_MAX_CROP_FRACTION = 8


class _Unset:
    """The default of `multi_label`. Unlike an explicit `False`, it lets `task` decide."""

    def __repr__(self) -> str:
        return "False"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Record:
    """An immutable record that checks its fields and rejects misspelt ones."""

    def replace(self, **changes: Any) -> Self:
        """Returns a checked copy with some fields changed."""
        return create(type(self), fields_of(self) | changes)

    def to_dict(self) -> dict[str, Any]:
        """Returns the fields as JSON values."""
        return {name: _as_json(value) for name, value in fields_of(self).items()}


Kind = TypeVar("Kind", bound=Record)


def create(kind: type[Kind], fields: Mapping[str, Any]) -> Kind:
    """Like the constructor, but suggests the right name for a misspelt field."""
    names = [field.name for field in dataclasses.fields(kind)]
    checks.known_arguments(fields, names, kind.__name__.removesuffix("Config"))
    return kind(**fields)


def check_field(
    record: Record, name: str, check: Any, *limits: Any, optional: bool = False
) -> None:
    """Replaces a field with its checked, canonical form."""
    value = getattr(record, name)
    if value is not None or not optional:
        object.__setattr__(record, name, check(name, value, *limits))


def fields_of(record: Record) -> dict[str, Any]:
    """Returns a record's fields by name, as they are."""
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def _as_json(value: Any) -> Any:
    if isinstance(value, Record):
        return value.to_dict()
    if isinstance(value, keras.Layer):
        return keras.saving.serialize_keras_object(value)
    if isinstance(value, Mapping):
        return {key: _as_json(item) for key, item in value.items()}
    return [_as_json(item) for item in value] if isinstance(value, tuple) else value


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig(Record):
    """The settings that `ViT` and `BiT` share. Read them from `model.config`.

    Args:
        image_size: A number or `(height, width)`: the size that images are resized to.
        channels: Channels of the input.
        variable_size: Whether the model also takes other sizes at call time.
        num_classes: Outputs of the head. With 0 there is no head and the model returns
            features. Defaults to the number of `class_names`, or else to 1,000, or for
            regression to 1.
        class_names: One name for each output: a class, or a target of regression.
        task: What the head learns: "classification"; "multi_label" where an image may have
            any number of the classes, and each output is a sigmoid's logit; "regression" of
            numbers; "segmentation", with a logit for each class at each pixel; "detection", with
            a box and a logit for each class at each cell of a grid; or "anomaly", with each
            patch's distance from those of normal images.
        multi_label: `True` is another way to say `task="multi_label"`.
        head_bias: The first value of the head's bias. A sigmoid loss wants about
            `-log(num_classes)`.
        mean: Subtracted from pixels scaled to 0-1: one number, or one for each channel.
            Three with `channels=1` repeat a grey image for weights that read RGB.
        std: Divides the result.
        interpolation: "bilinear", "bicubic", "lanczos" or "nearest", all as Pillow's.
        crop_fraction: `None` stretches the whole image to `image_size`. A fraction keeps
            the aspect ratio: the image is resized to cover `image_size / crop_fraction`
            and its centre is cut out. A pair is a fraction of the height and one of the width.
            Above 1, the image is padded with black. A new head sets this to `None`.
        stretch_before_crop: Whether the image is stretched to that size instead, as DeiT's is.
        pixel_range: The values of black and white in images of more than 8 bits, such as
            `(0, 4095)` for 12-bit scans. By default the training data decides. Like the resizing,
            it applies when an image is read: the model itself always takes 0 to 255.
        float_range: The same for images of floats. By default they must run from 0 to 255.
        source: The name of the checkpoint that the weights started from, if any.
        family: That checkpoint's family, such as "dinov2". It decides the default rates for
            fine-tuning.

    Example:
        >>> ModelConfig(image_size=64, class_names=["cat", "dog"]).num_classes
        2
    """

    image_size: tuple[int, int] = (224, 224)
    channels: int = 3
    variable_size: bool = False
    num_classes: int = None  # type: ignore[assignment]  # Always a number once checked.
    class_names: tuple[str, ...] | None = None
    task: str = None  # type: ignore[assignment]  # Always a name once checked.
    multi_label: bool = _Unset()  # type: ignore[assignment]
    head_bias: float = 0.0
    mean: tuple[float, ...] = (0.5,)
    std: tuple[float, ...] = (0.5,)
    interpolation: str = "bilinear"
    crop_fraction: float | tuple[float, float] | None = None
    stretch_before_crop: bool = False
    pixel_range: tuple[float, float] | None = None
    float_range: tuple[float, float] | None = None
    source: str | None = None
    family: str | None = None

    def __post_init__(self) -> None:
        check_field(self, "image_size", bounds.image_size)
        check_field(self, "channels", checks.integer)
        check_field(self, "variable_size", checks.flag)
        check_field(self, "class_names", _names, optional=True)
        self._check_task()
        if self.num_classes is None:
            if self.class_names is not None:
                count = len(self.class_names)
            else:
                count = 1000 if self.is_classifier else 1
            object.__setattr__(self, "num_classes", count)
        check_field(self, "num_classes", checks.integer, 0)
        if self.class_names is not None and len(self.class_names) != self.num_classes:
            raise ValueError(
                f"`num_classes` is {self.num_classes}, but there are {len(self.class_names)} "
                "`class_names`. Pass only one of the two."
            )
        check_field(self, "head_bias", checks.number)
        check_field(self, "mean", _per_channel, self.channels, checks.number)
        check_field(self, "std", _per_channel, self.channels, checks.positive)
        check_field(self, "interpolation", checks.choice, INTERPOLATIONS)
        check_field(self, "crop_fraction", _fractions, optional=True)
        check_field(self, "stretch_before_crop", checks.flag)
        check_field(self, "pixel_range", _range, optional=True)
        check_field(self, "float_range", _range, optional=True)

    def _check_task(self) -> None:
        task = self.task or "classification"
        if not isinstance(self.multi_label, _Unset):
            if checks.flag("multi_label", self.multi_label) and task not in CLASSIFIERS:
                raise ValueError(f"`multi_label=True` contradicts `task={task!r}`.")
            if task in CLASSIFIERS:
                task = "multi_label" if self.multi_label else "classification"
        object.__setattr__(self, "task", task)
        object.__setattr__(self, "multi_label", self.task == "multi_label")

    def replace(self, **changes: Any) -> Self:
        """Returns a checked copy with some fields changed."""
        if "task" in changes or changes.get("multi_label", self.multi_label) != self.multi_label:
            # Whichever of the two is not given is derived from the other.
            changes = {"task": None, "multi_label": _Unset()} | changes
        return super().replace(**changes)

    def to_dict(self) -> dict[str, Any]:
        """Returns the fields as JSON values, without a `task` that `multi_label` already says."""
        fields = super().to_dict()
        if self.task in CLASSIFIERS:
            del fields["task"]
        return fields

    @property
    def is_classifier(self) -> bool:
        """Whether its task gives classes of the whole image."""
        return self.task in CLASSIFIERS

    @property
    def input_shape(self) -> tuple[int | None, int | None, int]:
        """The shape of one input image."""
        height, width = (None, None) if self.variable_size else self.image_size
        return height, width, self.channels


def output_names(config: ModelConfig) -> list[str]:
    """Returns the name of each output, whether or not the model was given any."""
    if not config.class_names and config.num_classes == 1 and not config.is_classifier:
        return ["value"]
    return list(config.class_names or map(str, range(config.num_classes)))


def weight_channels(config: ModelConfig) -> int:
    """Returns the number of channels that the first weights read, after normalisation."""
    return max(config.channels, len(config.mean), len(config.std))


def covered_size(config: ModelConfig) -> tuple[int, int]:
    """Returns the size that a resized image must cover before its centre is cut out."""
    height, width = np.divide(config.image_size, config.crop_fraction or 1) + 1e-6
    return max(int(height), 1), max(int(width), 1)


def keeps_shape(config: ModelConfig) -> bool:
    """Whether an image is resized with its aspect ratio as it is."""
    return config.crop_fraction is not None and not config.stretch_before_crop


def headless(config: Kind) -> Kind:
    """Returns the record of the same model without its head."""
    head = {"num_classes": 0, "class_names": None, "pre_logits_dim": None, "cosine_head": False}
    if getattr(config, "task", None) not in CLASSIFIERS:
        head["task"] = None
    return config.replace(**{key: value for key, value in head.items() if hasattr(config, key)})


def _names(name: str, value: Any) -> tuple[str, ...]:
    if isinstance(value, str | Mapping | set | frozenset) or not isinstance(value, Iterable):
        raise ValueError(f"`{name}` must be a list of names in label order. Received {value!r}.")
    return tuple(item.decode() if isinstance(item, bytes) else str(item) for item in value)


def _fractions(name: str, value: Any) -> float | tuple[float, ...]:
    if not isinstance(value, list | tuple) or len(value) != 2:
        return checks.positive(name, value, _MAX_CROP_FRACTION)
    pair = tuple(checks.positive(name, item, _MAX_CROP_FRACTION) for item in value)
    return pair[0] if pair[0] == pair[1] else pair


def _range(name: str, value: Any) -> tuple[float, float]:
    if isinstance(value, list | tuple | np.ndarray) and len(value) == 2:
        black, white = (checks.number(name, item) for item in value)
        if black < white:
            return black, white
    raise ValueError(f"`{name}` must be (black, white), the lower first. Received {value!r}.")


def _per_channel(name: str, value: Any, channels: int, check: Any) -> tuple[float, ...]:
    values = list(value) if isinstance(value, list | tuple | np.ndarray) else [value]
    if len(values) not in (1, channels) and (channels, len(values)) != (1, 3):
        raise ValueError(
            f"`{name}` must be one number, or one for each of the {channels} channels. "
            f"Received {value!r}."
        )
    return tuple(check(name, item) for item in values)
