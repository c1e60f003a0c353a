"""Checks of what a model is given, where Keras's own errors are obscure or absent."""

from typing import Any

import keras
import numpy as np

from keras_vit.backend import is_tf_dataset, replicas
from keras_vit.config import ModelConfig, check_size, output_names, some
from keras_vit.data import batched
from keras_vit.images import as_array, check_range
from keras_vit.layers import TargetScale
from keras_vit.models.keras_stems import check_takes_pixels as check_takes_pixels
from keras_vit.models.state import state_of
from keras_vit.tasks import TASKS, task_of

_SAMPLED_IMAGES = 256  # Of an array, which may be on disk or on a device.


def check_batch(config: ModelConfig, images: Any) -> None:
    """Raises a `ValueError` if the model cannot take a batch of this shape."""
    shape = getattr(images, "shape", None)
    if shape is None or getattr(shape, "rank", 0) is None:
        return
    shape = tuple(shape)
    if config.channels == 1 and len(shape) == 3:  # Keras adds the missing axis.
        shape = (*shape, 1)
    expected = config.input_shape
    if len(shape) == 4 and shape[1] == config.channels and shape[3] not in (None, shape[1]):
        raise ValueError(
            f"The model takes the channels last, as (batch, height, width, {config.channels}), "
            f"but received {shape}. Transpose the batch with `keras.ops.transpose(images, "
            "(0, 2, 3, 1))`, and keep its pixels from 0 to 255."
        )
    if len(shape) != 4 or any(
        None not in (size, need) and size != need
        for size, need in zip(shape[1:], expected, strict=True)
    ):
        raise ValueError(
            f"The model takes batches of shape (batch, {', '.join(map(str, expected))}), but "
            f"received {shape}. `keras_vit.data.prepare(split, model)` resizes and batches "
            "images for `fit`, and `model.classify` takes any size. For a model of another "
            "size, use `model.reconfigure(image_size=...)`."
        )
    if config.variable_size and None not in shape[1:3]:
        check_size(config, *shape[1:3])


def checked_images(x: Any, pixels: batched.PixelCheck) -> Any:
    """Checks an array of images now, or returns batches that are checked as they are drawn."""
    if is_tf_dataset(x):
        spec = x.element_spec[0] if isinstance(x.element_spec, tuple) else x.element_spec
        check_batch(pixels.config, spec)
    if hasattr(x, "shape"):
        check_batch(pixels.config, x)
        check_pixels(x, pixels.config)
        return x
    return x if hasattr(x, "pixels_checked") else batched.watched(x, pixels)


def check_pixels(images: Any, config: ModelConfig) -> None:
    """Refuses an array or a tensor of images whose pixels do not run from 0 to 255."""
    if "uint8" not in str(images.dtype):
        check_range(as_array(images[:: len(images) // _SAMPLED_IMAGES + 1]), config)


def check_prepared_range(x: Any, config: ModelConfig) -> None:
    """Refuses batches of high-bit-depth images that were prepared with another `pixel_range`."""
    prepared_by = getattr(x, "pixel_range", None)
    if prepared_by and config.pixel_range and prepared_by != config.pixel_range:
        raise ValueError(
            f"These batches were read with the pixel range {prepared_by}, but the model's is "
            f"{config.pixel_range}. Prepare them again, after the training batches."
        )


def check_is_batches(x: Any) -> None:
    """Refuses a split or a data set, which Keras cannot read."""
    if type(x).__module__.startswith("keras_vit.data") and not batched.is_watched(x):
        raise ValueError(
            f"Keras takes batches, not {x!r}. Pass `keras_vit.data.prepare(dataset.train, model, "
            "training=True)`, or `prepare(dataset.test, model)` to evaluate."
        )


def check_trainable(model: keras.Model) -> None:
    """Refuses to train a model in which everything is frozen."""
    if state_of(model).quantizations:
        raise ValueError("A quantised model cannot learn. Train the original, and quantise last.")
    if not model.trainable_weights:
        raise ValueError(
            "The model has no trainable weights. `model.trainable = False` overrides its layers' "
            "own settings. To train only the head, leave it true and freeze the layers: "
            "`for layer in model.layers[:-1]: layer.trainable = False`."
        )


def check_head(model: Any, method: str | None = None) -> None:
    """Refuses a model without a head, with another `method`, or whose head was never trained."""
    task = task_of(model.config)
    if model.num_classes and method not in (None, task.method):
        raise ValueError(
            f'This model\'s task is "{task.name}", so it cannot `{method}`. Use `{task.method}`.'
        )
    if not model.num_classes and method not in (None, "classify"):
        wanted = next(other.name for other in TASKS.values() if other.method == method)
        raise ValueError(
            f'This model has no head. Attach one with `task="{wanted}"` and `class_names=`, and '
            "fine-tune it."
        )
    if not model.num_classes:
        raise ValueError(
            "This model has no classification head. Use `embed` for its features, or attach a "
            "head with `class_names=` and fine-tune it."
        )
    check_trained(model)


def check_trained(model: Any) -> None:
    """Refuses a model of ours with untrained outputs, or an ensemble or any model around one."""
    is_keras = isinstance(model, keras.Model)
    if not is_keras or not isinstance(getattr(model, "config", None), ModelConfig):
        for part in model.layers if is_keras else getattr(model, "models", ()):
            check_trained(part)
        return
    if not model.config.num_classes:
        return
    is_untrained = untrained_outputs(model)
    if not is_untrained.any():
        return
    method = task_of(model.config).method
    if model.config.task == "anomaly":
        raise ValueError("This model has seen no normal images. Show it some by `training.train`.")
    if is_untrained.all():
        raise ValueError(
            "This model's head was never trained, so every image would get the same output. "
            f"Fine-tune it before you {method} with it. `class_names=` attaches a new head; to "
            "name a trained head's outputs, use `rename_classes=`."
        )
    names = np.array(output_names(model.config))[is_untrained].tolist()
    raise ValueError(
        f"This model's head was never trained for {some(names)}. Fine-tune it before you "
        f"{method} with it, or keep only the others, by `class_names=` and `keep_classes=True`."
    )


def untrained_outputs(model: Any) -> np.ndarray:
    """Returns whether each output still has the weights that a new head starts with."""
    head = model.get_layer("head")
    if model.config.task == "anomaly":  # Every column of a bank is filled, or none is.
        return np.array([not replicas.to_host(head.kernel[:, 0]).any()])
    kernel, bias = replicas.to_host(head.kernel), replicas.to_host(head.bias)
    has_initial_bias = np.isin(bias, np.array([0, model.config.head_bias], "float32"))
    is_untrained = (np.count_nonzero(kernel, axis=0) == 0) & has_initial_bias
    if getattr(model.config, "cosine_head", False) and kernel.shape[1] > 2:
        # There an added class starts as the mean of the others.
        distances = np.abs(kernel - kernel.mean(axis=1, keepdims=True)).max(axis=0)
        is_untrained |= distances < 1e-4 * distances.max()
    last = model.layers[-1]
    if isinstance(last, TargetScale):  # Its mean alone predicts a constant target.
        mean, std = map(replicas.to_host, last.weights)
        is_untrained &= (std != 1) | (mean == 0)
    return is_untrained
