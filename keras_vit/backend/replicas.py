"""What the current distribution looks like, and how arrays pass between its devices and hosts.

`training.setup_devices` makes a distribution. This module only reads whichever one is in force.
"""

import contextlib
import functools
import logging
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from keras_vit.backend.tf_data import is_tf_dataset

_compiled: weakref.WeakKeyDictionary[keras.Model, Any] = weakref.WeakKeyDictionary()


def hosts() -> tuple[int, int]:
    """Returns this process's index, and the number of processes."""
    if keras.config.backend() == "jax":
        import jax

        return jax.process_index(), jax.process_count()
    if keras.config.backend() == "torch":
        from torch import distributed

        if distributed.is_available() and distributed.is_initialized():
            return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


def strategy(model: Any = None) -> Any:
    """Returns the model's `tf.distribute` strategy or the current one, if there is one."""
    if keras.config.backend() != "tensorflow":
        return None
    import tensorflow as tf

    current = getattr(model, "distribute_strategy", None) or tf.distribute.get_strategy()
    return None if "Default" in type(current).__name__ else current


def scope(model: Any) -> contextlib.AbstractContextManager[Any]:
    """The scope in which variables that go with this model must be made."""
    tf_strategy = strategy(model)
    return tf_strategy.scope() if tf_strategy else contextlib.nullcontext()


def count(model: Any = None) -> int:
    """Returns the number of equal parts that each batch is cut into."""
    if keras.config.backend() == "torch":
        return hosts()[1]
    if tf_strategy := strategy(model):
        return tf_strategy.num_replicas_in_sync
    distribution = keras.distribution.distribution()
    if distribution is None:
        return 1
    mesh = distribution.device_mesh
    return mesh.shape[list(mesh.axis_names).index(distribution.batch_dim_name)]


def is_spread(model: Any = None) -> bool:
    """Whether batches need one size: to divide among devices, or to compile once for a TPU."""
    if count(model) > 1 or keras.distribution.distribution() is not None:
        return True
    return keras.config.backend() == "jax" and _has_one_tpu()


@functools.cache
def _has_one_tpu() -> bool:
    return keras.distribution.list_devices()[0].startswith("tpu") and hosts()[1] == 1


def share() -> tuple[int, int]:
    """Returns which of how many parts of each batch this process supplies."""
    index, processes = hosts()
    parts = min(processes, count())
    return index * parts // processes, parts


def check_batch_size(batch_size: int, model: Any = None) -> None:
    """Raises a `ValueError` unless the devices can share a training batch equally."""
    parts = count(model)
    if batch_size % parts:
        nearest = {max(parts, batch_size // parts * parts), (batch_size // parts + 1) * parts}
        raise ValueError(
            f"A batch of {batch_size} cannot be shared equally among {parts} devices. Use a "
            f"`batch_size` of {' or '.join(map(str, sorted(nearest)))}."
        )


def check_shareable(
    model: keras.Model, x: Any, batch_size: int | None, options: dict[str, Any]
) -> None:
    """Refuses training data that the devices cannot share. JAX would lose the weights on it."""
    if not is_spread(model) or strategy(model):
        return
    advice = "`keras_vit.data.prepare(..., training=True)` makes batches that work."
    shards_itself = getattr(keras.distribution.distribution(), "auto_shard_dataset", False)
    if hasattr(x, "shape") and hosts()[1] > 1 and not shards_itself:
        raise ValueError(f"Every host would train on the whole of these arrays. {advice}")
    if keras.config.backend() != "jax":
        return
    parts = count() // (1 if shards_itself else share()[1])
    if parts == 1:
        return
    if hasattr(x, "shape"):
        num_images = math.floor(len(x) * (1 - options.get("validation_split", 0)))
        batch_size = batch_size or 32
        sizes = [min(num_images, batch_size), num_images % batch_size]  # The first and last.
    else:
        sizes = [keras.tree.flatten(x.element_spec)[0].shape[0]] if is_tf_dataset(x) else []
    if any(size is None or size % parts for size in sizes):
        raise ValueError(
            f"Each batch, the last one too, must divide among {parts} devices. {advice} For "
            "your own tf.data set, use `batch(..., drop_remainder=True)`."
        )


def adds_up_metrics() -> bool:
    """Whether Keras sums each metric over the hosts when it is read."""
    return keras.config.backend() == "torch"


def gather(array: Any) -> np.ndarray:
    """Returns every host's array, stacked in their order. All of them must call this."""
    array = np.asarray(array)
    if hosts()[1] == 1:
        return array[None]
    if keras.config.backend() == "jax":
        from jax.experimental import multihost_utils

        return np.asarray(multihost_utils.process_allgather(array))
    from torch import distributed

    local = keras.ops.convert_to_tensor(array[None])
    parts = [keras.ops.zeros_like(local) for _ in range(hosts()[1])]
    distributed.all_gather(parts, local)
    return np.concatenate([keras.ops.convert_to_numpy(part) for part in parts])


def of_first_host(ask: Callable[[], int]) -> int:
    """Broadcasts a value that only the first host computes. All of them must call this."""
    return int(gather(np.int32(0 if hosts()[0] else ask()))[0])


def to_host(tensor: Any) -> np.ndarray:
    """Returns a whole tensor or variable. If hosts hold parts of it, all must call this."""
    value = tensor.value if isinstance(tensor, keras.Variable) else tensor
    if not getattr(value, "is_fully_addressable", True) and not value.is_fully_replicated:
        from jax.experimental import multihost_utils

        return np.asarray(multihost_utils.process_allgather(value, tiled=True))
    return keras.ops.convert_to_numpy(tensor)


@contextlib.contextmanager
def on_host() -> Iterator[None]:
    """Under a JAX distribution, models made inside are whole and on this host alone."""
    distribution = keras.distribution.distribution()
    if distribution is None or keras.config.backend() != "jax":
        yield
        return
    import jax

    try:
        device = jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS=cuda or tpu leaves JAX no CPU.
        device = jax.local_devices()[0]
    keras.distribution.set_distribution(None)
    try:
        with jax.default_device(device):
            yield
    finally:
        keras.distribution.set_distribution(distribution)


def summed(tensors: list[Any]) -> list[Any]:
    """Adds tensors over TensorFlow's replicas. The other backends have done so already."""
    if strategy() is None:
        return tensors
    import tensorflow as tf

    return tf.distribute.get_replica_context().all_reduce("SUM", tensors)


def forward(model: keras.Model, images: np.ndarray, batch_size: int, alone: bool = False) -> Any:
    """Returns a model's outputs for exactly these images, on any number of devices.

    On several devices or a TPU the batch is padded to `batch_size` or more, so that it divides
    among them and has one shape to compile. Every host must pass the same images, except that
    PyTorch's hosts can each compute `alone`. On one device JAX pads to a power of two, since it
    compiles for each size.
    """
    backend = keras.config.backend()
    run = {"jax": _on_jax, "tensorflow": _on_tensorflow, "torch": _on_torch}[backend]
    if is_spread(model) and not (alone and backend == "torch"):
        parts = count(model)
        index, shares = share()
        size = math.ceil(max(batch_size, len(images)) / parts) * parts
    elif backend == "jax":
        power_of_two = 1 << (len(images) - 1).bit_length()
        size = max(min(power_of_two, batch_size), len(images))
        index, shares = 0, 1
    else:
        return run(model, images)
    padded = np.concatenate([images, np.repeat(images[-1:], size - len(images), axis=0)])
    outputs = run(model, np.split(padded, shares)[index])
    if backend == "torch":
        outputs = keras.tree.map_structure(lambda own: np.concatenate(gather(own)), outputs)
    return keras.tree.map_structure(lambda output: output[: len(images)], outputs)


def _on_tensorflow(model: keras.Model, images: Any) -> Any:
    if tf_strategy := strategy(model):  # Otherwise each replica would compute the whole batch.
        pieces = np.split(images, tf_strategy.num_replicas_in_sync)
        images = tf_strategy.experimental_distribute_values_from_function(
            lambda replica: keras.ops.convert_to_tensor(pieces[replica.replica_id_in_sync_group])
        )
    with tracing_quietly():
        return keras.Model.predict_on_batch(model, images)  # The images have been checked.


@contextlib.contextmanager
def tracing_quietly() -> Iterator[None]:
    """Hides TensorFlow's retracing warning, which the first calls of each new model set off."""

    def quiet(record: logging.LogRecord) -> bool:
        return "retracing" not in record.getMessage()

    logger = logging.getLogger("tensorflow")
    logger.addFilter(quiet)
    try:
        yield
    finally:
        logger.removeFilter(quiet)


def _on_torch(model: keras.Model, images: np.ndarray) -> Any:
    """`predict_on_batch` would wait for the other hosts."""
    import torch

    with torch.no_grad():
        return keras.tree.map_structure(to_host, model(images, training=False))


def _on_jax(model: keras.Model, images: Any) -> Any:
    """`predict_on_batch` fails across hosts, and after `compile(steps_per_execution=...)`."""
    import jax

    if (distribution := keras.distribution.distribution()) is not None:
        layout = distribution.get_data_layout(images.shape).backend_layout
        images = jax.make_array_from_process_local_data(layout, images)
    if model not in _compiled:
        _compiled[model] = jax.jit(functools.partial(_stateless, weakref.ref(model)))
    outputs = _compiled[model]([variable.value for variable in model.variables], images)
    return keras.tree.map_structure(to_host, outputs)


def _stateless(reference: Any, values: list[Any], images: Any) -> Any:
    model = reference()
    with keras.StatelessScope(list(zip(model.variables, values, strict=True))):
        return model(images, training=False)
