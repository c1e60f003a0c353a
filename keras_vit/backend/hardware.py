"""Finds each backend's devices. It looks for a TPU or a cluster only if told that one exists."""

import dataclasses
import functools
import os
from typing import Any

import keras

from keras_vit.backend import cpus, kernels, replicas
from keras_vit.config import ModelConfig, warn, width_of

_TPU_VARIABLES = ("TPU_NAME", "TPU_ACCELERATOR_TYPE", "TPU_WORKER_ID", "COLAB_TPU_ADDR")
_USE_JAX = 'Set the environment variable KERAS_BACKEND to "jax" before Keras is imported.'


@dataclasses.dataclass(frozen=True)
class Hardware:
    """Devices of one kind, on all hosts together."""

    platform: str  # "cpu", "gpu", "tpu", or another that PyTorch knows.
    name: str
    count: int
    capability: float = 0.0  # An NVIDIA GPU's compute capability.
    strategy: Any = None  # On TensorFlow, what spreads a step over several devices.
    advice: str = ""

    def precision(self, config: ModelConfig | None = None) -> str:
        """Returns the fastest policy on these devices that is safe for that model."""
        if self.platform == "tpu" or self.capability >= 8:
            return "mixed_bfloat16"
        if self.platform == "cpu":
            width = width_of(config) if config else 0
            return "mixed_bfloat16" if cpus.gains_from_bfloat16(width) else "float32"
        # A P100 is 6 and a T4 7.5. Between them, the GTX 10 series is slow in float16.
        is_fast = self.capability == 6 or self.capability >= 7
        return "mixed_float16" if is_fast and not overflows_float16(config) else "float32"


def overflows_float16(config: ModelConfig | None) -> bool:
    """Whether a model's weights are of a family whose authors rule out float16."""
    return config is not None and config.family == "dinov3"


def find(tpu: bool | str | None, cluster: bool | None) -> Hardware:
    """Joins the cluster, if there is one, and returns the devices."""
    expects_tpu = any(os.environ.get(name) for name in _TPU_VARIABLES) if tpu is None else tpu
    if keras.config.backend() == "jax":
        return _jax(bool(expects_tpu), bool(tpu), cluster)
    if keras.config.backend() == "tensorflow":
        return _tensorflow(expects_tpu, cluster)
    if expects_tpu:
        raise ValueError(f"PyTorch cannot train on a TPU here, but JAX can. {_USE_JAX}")
    return _torch(cluster)


def fastest_precision(config: ModelConfig) -> str:
    """Returns what `dtype="auto"` means here. Unlike `find`, it joins no cluster and no TPU."""
    if keras.config.backend() == "jax":
        return _jax(False, False, False).precision(config)
    if keras.config.backend() == "torch":
        return _torch(False).precision(config)
    if type(replicas.strategy()).__name__.startswith("TPUStrategy"):
        return Hardware("tpu", "TPU", 1).precision(config)
    return _tensorflow_device().precision(config)


def _in_cluster(cluster: bool | None) -> bool:
    """Returns `cluster`, or by default whether Keras's launcher, torchrun or a TPU pod set one."""
    if cluster is not None:
        return cluster
    sizes = (os.environ.get(n) or "1" for n in ("KERAS_DISTRIBUTION_NUM_PROCESSES", "WORLD_SIZE"))
    return any(int(size) > 1 for size in sizes) or "," in os.environ.get("TPU_WORKER_HOSTNAMES", "")


def _jax(expects_tpu: bool, needs_tpu: bool, cluster: bool | None) -> Hardware:
    import jax

    if _in_cluster(cluster) and not jax.distributed.is_initialized():
        try:
            keras.distribution.initialize()
        except (RuntimeError, ValueError) as error:
            raise ValueError(
                f"JAX could not join the cluster: {error} Call `training.setup_devices()` before "
                "any model is built. Outside a TPU pod, Slurm and Open MPI, set "
                "KERAS_DISTRIBUTION_JOB_ADDRESSES, _NUM_PROCESSES and _PROCESS_ID on each host."
            ) from error
    first = jax.devices()[0]
    if expects_tpu and first.platform != "tpu":
        message = (
            f"There should be a TPU, but JAX sees only a {first.platform.upper()}. Install "
            '"jax[tpu]", and end any other process that holds the TPU.'
        )
        if needs_tpu:
            raise ValueError(message)
        warn(message)
    name = "CPU" if first.platform == "cpu" else first.device_kind
    return Hardware(first.platform, name, jax.device_count(), kernels.jax_capability())


def _torch(cluster: bool | None) -> Hardware:
    import torch

    if _in_cluster(cluster) and not torch.distributed.is_initialized():
        try:
            keras.distribution.initialize()
        except (AttributeError, ValueError) as error:
            raise ValueError(
                f"PyTorch could not join the cluster: {error}. Launch with torchrun, under "
                "Keras 3.16 or later."
            ) from error
    kernels.check_kernels()
    device, count = keras.ops.zeros(()).device, replicas.hosts()[1]
    if device.type != "cuda":
        return Hardware(device.type, device.type.upper(), count)
    major, minor = torch.cuda.get_device_capability()
    visible = torch.cuda.device_count()
    advice = f"To use all {visible} GPUs, launch with `torchrun --nproc-per-node {visible}`."
    name = torch.cuda.get_device_name()
    capability = major + minor / 10
    return Hardware("gpu", name, count, capability, advice=advice if count < visible else "")


def _tensorflow(tpu: bool | str, cluster: bool | None) -> Hardware:
    import tensorflow as tf

    strategy = replicas.strategy()
    has_workers = '"worker"' in os.environ.get("TF_CONFIG", "")
    is_clustered = _in_cluster(cluster) or (cluster is None and has_workers)
    if is_clustered or isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        raise ValueError(
            "Keras cannot train on several hosts with TensorFlow, but it can with JAX or "
            f"PyTorch. {_USE_JAX}"
        )
    if tpu and strategy is None:
        address = os.environ.get("COLAB_TPU_ADDR")
        name = os.environ.get("TPU_NAME") or (f"grpc://{address}" if address else "local")
        strategy = _tpu_strategy(tpu if isinstance(tpu, str) else name)
    if type(strategy).__name__.startswith("TPUStrategy"):
        return Hardware("tpu", "TPU", strategy.num_replicas_in_sync, strategy=strategy)

    devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
    if strategy is None and len(devices) > 1:
        strategy = _mirrored_strategy(tuple(device.name for device in devices))
    count = strategy.num_replicas_in_sync if strategy else 1
    return dataclasses.replace(_tensorflow_device(), count=count, strategy=strategy)


def _tensorflow_device() -> Hardware:
    import tensorflow as tf

    details = [
        tf.config.experimental.get_device_details(gpu)
        for gpu in tf.config.get_visible_devices("GPU")
    ]
    if not details:
        return Hardware("cpu", "CPU", 1)
    major, minor = min(gpu.get("compute_capability", (0, 0)) for gpu in details)
    return Hardware("gpu", details[0].get("device_name", "GPU"), 1, major + minor / 10)


@functools.cache
def _mirrored_strategy(devices: tuple[str, ...]) -> Any:
    import tensorflow as tf

    return tf.distribute.MirroredStrategy(list(devices))


@functools.cache  # To initialise a TPU again would wipe its variables.
def _tpu_strategy(name: str) -> Any:
    import tensorflow as tf

    try:
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu=name)
        tf.config.experimental_connect_to_cluster(resolver)
        tf.tpu.experimental.initialize_tpu_system(resolver)
        return tf.distribute.TPUStrategy(resolver)
    except (tf.errors.OpError, ValueError, ImportError, RuntimeError) as error:
        raise ValueError(
            f"TensorFlow cannot use the TPU {name!r}; it needs its tensorflow-tpu build for "
            f"that. JAX comes ready on Colab's and Kaggle's TPUs. {_USE_JAX}"
        ) from error
