"""Describes any Keras image model, by its shapes and by the model of ours that it holds."""

from typing import Any

import keras

from keras_vit.config.records import ModelConfig

_PREPROCESSING = (
    "interpolation",
    "crop_fraction",
    "stretch_before_crop",
    "pixel_range",
    "float_range",
)
# Weightless layers are known by their class's name, since any unbuilt layer has no weights.
_WEIGHTLESS = ("Random", "Dropout", "Activation", "Softmax", "Identity", "Resizing", "Rescaling")


def config_of(model: Any) -> ModelConfig:
    """Returns how images are read for a model, and what its outputs are."""
    config = getattr(model, "config", model)
    if isinstance(config, ModelConfig):
        return config
    inner = inner_model(model)
    fields = _input_fields(model, inner)
    outputs: Any = getattr(model, "output_shape", ())
    is_vector = isinstance(outputs, tuple) and len(outputs) == 2
    # A single output is a binary classifier's.
    fields["num_classes"] = max(outputs[1], 2) if is_vector else 0
    if inner is None:
        return ModelConfig(**fields)

    has_same_width = not outputs or outputs[-1:] == (inner.config.num_classes,)
    uses_inner_head = inner.config.num_classes and has_same_width and _ends_in(model, inner)
    config = inner.config if uses_inner_head else for_new_head(inner.config)
    fields |= {name: getattr(config, name) for name in _PREPROCESSING}
    if uses_inner_head:
        fields |= {name: getattr(config, name) for name in ("num_classes", "class_names", "task")}
    return ModelConfig(**fields)


def for_new_head(config: ModelConfig) -> ModelConfig:
    """Drops a checkpoint's centre crop, which would hide the image's edges from a new head."""
    return config.replace(crop_fraction=None) if config.source else config


def inner_model(model: Any) -> Any:
    """Returns the model itself if it is one of ours, or else the first of ours inside it."""
    if isinstance(getattr(model, "config", None), ModelConfig):
        return model
    for layer in getattr(model, "layers", ()):
        if (inner := inner_model(layer)) is not None:
            return inner
    return None


def _input_fields(model: Any, inner: Any) -> dict[str, Any]:
    shape: Any = getattr(model, "input_shape", ())
    if len(shape) == 4 and all(isinstance(side, int) for side in shape[1:]):
        return {"image_size": shape[1:3], "channels": shape[3]}
    if inner is not None and len(shape) in (0, 4):  # A subclass has no input shape.
        names = ("image_size", "channels", "variable_size")
        return {name: getattr(inner.config, name) for name in names}
    raise ValueError(
        "`model` must be a ViT, a BiT or a Keras model with a fixed input of shape (batch, "
        f"height, width, channels). Received {model!r}" + (f", with {shape}." if shape else ".")
    )


def _ends_in(model: Any, inner: Any) -> bool:
    """Whether nothing with weights follows the inner model, so that the outputs are its classes."""
    if model is inner:
        return True
    if not isinstance(model, keras.Model):
        return False
    steps = (
        model.layers if isinstance(model, keras.Sequential) else getattr(model, "operations", [])
    )
    if steps:
        learned = [step for step in steps if getattr(step, "weights", None)]
        return bool(learned) and _ends_in(learned[-1], inner)
    # A subclass hides the order of its layers, so the inner model must be all that learns.
    others = [x for x in model.layers if not type(x).__name__.startswith(_WEIGHTLESS)]
    return others == [inner] and len(model.weights) == len(inner.weights)
