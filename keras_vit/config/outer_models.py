"""Describes any Keras image model, by its shapes and by the model of ours that it holds."""

from typing import Any

import keras

from keras_vit.config.records import ModelConfig

_READING = ("interpolation", "crop_fraction", "stretch_before_crop", "pixel_range", "float_range")
# After these, a model's outputs are still those of its classes or its targets.
_PASS_THROUGH = (
    *(keras.layers.Activation, keras.layers.Softmax),
    *(keras.layers.Dropout, keras.layers.Identity),
)


def config_of(model: Any) -> ModelConfig:
    """Returns how images are read for a model, and what its outputs are."""
    config = getattr(model, "config", model)
    if isinstance(config, ModelConfig):
        return config
    inner = inner_model(model)
    fields = _input_fields(model, inner)
    outputs: Any = getattr(model, "output_shape", ())
    is_vector = isinstance(outputs, tuple) and len(outputs) == 2
    # One output decides between two classes.
    fields["num_classes"] = max(outputs[1], 2) if is_vector else 0
    if inner is None:
        return ModelConfig(**fields)

    has_its_head = inner.config.num_classes and _last_step(model) is inner
    config = inner.config if has_its_head else for_new_head(inner.config)
    fields |= {name: getattr(config, name) for name in _READING}
    if has_its_head:
        fields |= {name: getattr(config, name) for name in ("num_classes", "class_names", "task")}
    return ModelConfig(**fields)


def for_new_head(config: ModelConfig) -> ModelConfig:
    """Ends a checkpoint's centre crop, which would hide the image's edges from another head."""
    return config.replace(crop_fraction=None) if config.source else config


def inner_model(model: Any) -> Any:
    """Returns the model itself if it is one of ours, or else the first of ours inside it."""
    if isinstance(getattr(model, "config", None), ModelConfig):
        return model
    found = (inner_model(layer) for layer in getattr(model, "layers", ()))
    return next((inner for inner in found if inner is not None), None)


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


def _last_step(model: Any) -> Any:
    """Returns the layer or the model of ours that computes the outputs. A subclass hides it."""
    if isinstance(getattr(model, "config", None), ModelConfig):
        return model
    if isinstance(model, keras.Sequential):
        steps = model.layers
    else:
        steps = getattr(model, "operations", []) if len(getattr(model, "outputs", ())) == 1 else []
    computing = [step for step in steps if not isinstance(step, _PASS_THROUGH)]
    return _last_step(computing[-1]) if computing else model
