"""Traces a user's own Keras model into a functional one that takes float32 images of one size.

A subclassed model hides its last layer, and often cannot be saved. Its trace is a graph of the
layers and operations that it calls, which shares its weights and loads on any backend.
"""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_vit.backend import replicas
from keras_vit.config import inner_model
from keras_vit.models import ImageModel


def layers_of(model: keras.Layer) -> list[keras.Layer]:
    """Returns a model and every layer inside it, at any depth."""
    # Only `Model` has the property `layers`, but its getter works on any layer.
    parts = inspect.getattr_static(keras.Model, "layers").fget(model)
    return [model, *(layer for part in parts for layer in layers_of(part))]


def is_user_code(code: Any) -> bool:
    """Whether a class or a function comes neither from Keras nor from this package."""
    return code.__module__.partition(".")[0] not in ("keras", "keras_vit")


@contextlib.contextmanager
def in_float32(model: keras.Model) -> Iterator[None]:
    """Turns mixed precision off in place for a `with` block, as not every model can be copied."""
    with contextlib.ExitStack() as undo:
        for layer in layers_of(model):
            if layer.quantization_mode:
                raise ValueError(
                    "A quantised model cannot be exported. Export the original, with `int8=True`."
                )
            if layer.compute_dtype in ("float16", "bfloat16"):
                undo.callback(setattr, layer, "dtype_policy", layer.dtype_policy)
                layer.dtype_policy = "float32"
        undo.callback(keras.config.set_dtype_policy, keras.config.dtype_policy())
        keras.config.set_dtype_policy("float32")
        yield


def functional(model: keras.Model) -> keras.Model:
    """Returns a functional model that computes what this one does outside training."""
    images = keras.Input(_input_shape(model), dtype="float32", name="images")
    if not model.built:
        count = len(model.weights)
        model(images)
        if len(model.weights) > count:
            raise ValueError(f"{model.name} was never called, so its own layers are untrained.")
    return keras.Model(images, _call(model, images), name=model.name)


def _input_shape(model: keras.Model) -> tuple[int, ...]:
    """Returns the shape that a model declares or was first called on, or else that of its ViT."""
    inputs = getattr(model, "inputs", None) or []
    if len(inputs) > 1:
        names = ", ".join(tensor.name for tensor in inputs)
        raise ValueError(f"An export takes images alone, but {model.name} takes {names}.")
    shape = inputs[0].shape if inputs else (model.get_build_config() or {}).get("input_shape", ())
    lacks_size = not shape or (len(shape) == 4 and None in shape[1:3])
    if lacks_size and (inner := inner_model(model)) is not None:
        shape = (None, *inner.config.image_size, shape[3] if shape else inner.config.channels)
    if len(shape) != 4 or not all(isinstance(side, int) for side in shape[1:]):
        problem = f"takes {tuple(shape)}" if shape else "does not say what it takes"
        raise ValueError(
            "An export takes batches of shape (batch, height, width, channels), at one size, but "
            f"{model.name} {problem}. Give it a size: "
            "`keras.Sequential([keras.Input((224, 224, 3)), model])`."
        )
    return tuple(shape[1:])


def _call(operation: Any, *args: Any, **kwargs: Any) -> Any:
    """Applies an operation of a graph, and traces a user's model or layer recursively."""
    args, kwargs = keras.tree.map_structure(_as_constant, (args, kwargs))
    is_container = isinstance(operation, keras.Model) and not isinstance(operation, ImageModel)
    is_opaque = is_user_code(type(operation)) or isinstance(operation, keras.layers.Lambda)
    has_options = any(kwargs[name] is not None for name in kwargs.keys() - {"training"})
    if (is_container or is_opaque) and len(args) == 1 and not has_options:
        # Code that needs real tensors may raise anything. The layer is then called untraced.
        with contextlib.suppress(Exception):
            return _traced(operation, args[0])(args[0])
    return operation(*args, **kwargs)


def _traced(layer: keras.Layer, like: Any) -> keras.Model:
    inputs = keras.tree.map_structure(lambda x: keras.Input(x.shape[1:], dtype=x.dtype), like)
    mode = {"training": False} if "training" in inspect.signature(layer.call).parameters else {}
    graph = keras.Model(inputs, layer.call(inputs, **mode))
    traced = keras.models.clone_model(graph, clone_function=lambda step: step, call_function=_call)
    if is_user_code(type(layer)) or isinstance(layer, keras.layers.Lambda):
        # Code that reads the batch size was traced with `None`, so check the trace on real data.
        batch = keras.tree.map_structure(_random_batch, like)
        results = (keras.tree.flatten(x(batch, training=False)) for x in (traced, layer))
        for actual, expected in zip(*results, strict=True):
            np.testing.assert_allclose(replicas.to_host(actual), replicas.to_host(expected), 1e-3)
    return traced


def _random_batch(like: Any) -> Any:
    """Returns a batch of pixels for what may be images, and otherwise of small numbers."""
    highest = 255 if len(like.shape) == 4 else 2
    values = np.random.default_rng(0).uniform(0, highest, (3, *like.shape[1:]))
    return keras.ops.convert_to_tensor(values.astype(like.dtype))


def _as_constant(value: Any) -> Any:
    """Turns a weight that a `call` uses directly into a constant, as no traced layer owns it."""
    is_array = isinstance(value, keras.Variable) or keras.ops.is_tensor(value)
    return replicas.to_host(value) if is_array else value
