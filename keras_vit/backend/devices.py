"""`training.setup_devices`: the distribution and the precision for the hardware at hand."""

import contextlib
import copy
import dataclasses
from collections.abc import Iterator
from typing import Any

import keras

from keras_vit.backend import cpus, hardware, replicas, sharding
from keras_vit.config import ModelConfig, checks, say, width_of

PRECISIONS = ("auto", "float32", "mixed_bfloat16", "mixed_float16")

_asked: dict[str, Any] = {}  # The last `setup_devices` call's arguments, which runs reuse.


@dataclasses.dataclass(frozen=True)
class Devices:
    """What `setup_devices` chose. `print` shows it in a line.

    Attributes:
        platform: "cpu", "gpu" or "tpu".
        name: The kind of device, such as "Tesla T4".
        count: Devices on all hosts together.
        hosts: Processes in the cluster.
        layout: As for `setup_devices`, or "custom" for a user's own.
        precision: The name of the dtype policy.

    Example:
        >>> print(Devices("tpu", "TPU v5 lite", 8, 1, "data", "mixed_bfloat16"))
        8 × TPU v5 lite (data-parallel) in mixed_bfloat16
    """

    platform: str
    name: str
    count: int
    hosts: int
    layout: str
    precision: str

    def __str__(self) -> str:
        words = {"data": "data-parallel", "sharded": "fully sharded", "tensor": "tensor-parallel"}
        hosts = f" on {self.hosts} hosts" if self.hosts > 1 else ""
        layout = f" ({words.get(self.layout, 'your own layout')})" if self.count > 1 else ""
        scaled = " with loss scaling" if self.precision == "mixed_float16" else ""
        return f"{self.count} × {self.name}{hosts}{layout} in {self.precision}{scaled}"


def setup_devices(
    layout: str | None = None,
    precision: str = "auto",
    *,
    model_devices: int = 2,
    tpu: bool | str | None = None,
    cluster: bool | None = None,
    verbose: bool = True,
) -> Devices:
    """Finds the devices, and sets Keras's distribution and precision. Call it before any model.

    `train` does this by itself, for the length of a run. Call it for `model.fit`, or to choose.

    Args:
        layout: "data" copies the model to each device. On JAX, "sharded" gives each device a
            part of every weight and of its optimiser state, and "tensor" splits each block
            among `model_devices`. By default, a distribution or a strategy that is already
            set stays, and otherwise the layout is "data".
        precision: "float32", "mixed_bfloat16" or "mixed_float16". "auto" keeps a policy that is
            already set. Otherwise it is bfloat16 on TPUs and on GPUs since the A100, float16
            with loss scaling on a T4, a V100 or a P100, and float32 on a CPU. There it
            depends on the model whether bfloat16 is faster, so `train` and `dtype="auto"` decide.
            DINOv3 does not support float16, so under "auto" it is built in float32 instead.
        model_devices: For "tensor", the devices that share one copy of the model.
        tpu: Whether there is a TPU, or its name. By default the environment says.
        cluster: Whether there are several hosts. By default the environment says so for
            torchrun, a TPU pod and Keras's own variables. Pass `True` under Slurm or Open MPI.
        verbose: Whether to print the choice.

    Example:
        >>> devices = setup_devices()  # doctest: +SKIP
        Using 2 × Tesla T4 (data-parallel) in mixed_float16 with loss scaling, with jax.
    """
    checks.choice("precision", precision, PRECISIONS)
    checks.integer("model_devices", model_devices)
    placement = Placement(layout, precision, model_devices, tpu, cluster)
    if placement.distribution is not None:
        keras.distribution.set_distribution(placement.distribution)
    if placement.strategy is not None and replicas.strategy() is None:
        import tensorflow as tf

        tf.distribute.experimental_set_strategy(placement.strategy)
    keras.config.set_dtype_policy(placement.devices.precision)
    _asked.update(precision=precision, tpu=tpu, cluster=cluster)
    if verbose and not replicas.hosts()[0]:
        say(str(placement))
    return placement.devices


def default_precision(config: ModelConfig) -> str | None:
    """Returns a model's policy where the one that `setup_devices` chose does not suit it."""
    is_auto = _asked.get("precision") == "auto"
    is_float16 = keras.config.dtype_policy().name == "mixed_float16"
    return "float32" if is_auto and is_float16 and hardware.overflows_float16(config) else None


class Placement:
    """A choice of devices that is not yet in force."""

    def __init__(
        self,
        layout: str | None = None,
        precision: str = "auto",
        model_devices: int = 2,
        tpu: bool | str | None = None,
        cluster: bool | None = None,
    ) -> None:
        backend = keras.config.backend()
        is_data_parallel = checks.choice("layout", layout or "data", sharding.LAYOUTS) == "data"
        if not is_data_parallel and backend != "jax":
            raise ValueError(
                f'The layout "{layout}" needs JAX. With {backend}, use the layout "data", or set '
                'the environment variable KERAS_BACKEND to "jax".'
            )
        self._hardware = detected = hardware.find(tpu, cluster)
        self.strategy, self.advice = detected.strategy, detected.advice
        self.distribution = keras.distribution.distribution()
        count = detected.count
        if backend == "jax" and count > 1 and (layout or self.distribution is None):
            names = keras.distribution.list_devices()
            self.distribution = sharding.distribution(layout or "data", names, model_devices)
        if self.distribution is not None:
            count = self.distribution.device_mesh.devices.size
        if backend == "torch" and sharding.name_of(self.distribution) != "data":
            raise ValueError("With PyTorch only data parallelism works. Use JAX to split a model.")

        policy = keras.config.dtype_policy().name
        self.picks_precision = precision == "auto" and policy == "float32"
        if precision == "auto":
            precision = detected.precision() if self.picks_precision else policy
        if detected.platform == "cpu" and self.picks_precision:
            self.advice = cpus.advice(None)
        layout = sharding.name_of(self.distribution)
        hosts = replicas.hosts()[1]
        self.devices = Devices(detected.platform, detected.name, count, hosts, layout, precision)

    @classmethod
    def for_run(cls, model: object) -> "Placement":
        """Returns the default placement, which keeps whatever the user or their model has set."""
        with replicas.scope(model):
            options: dict[str, Any] = {
                "tpu": _asked.get("tpu"),
                "cluster": _asked.get("cluster"),
            }
            is_explicit = _asked.get("precision") == keras.config.dtype_policy().name
            return cls(precision=_asked["precision"] if is_explicit else "auto", **options)

    def adopt(self, model: keras.Model, own: str) -> None:
        """Keeps the model's `own` precision, unless nobody has chosen one."""
        self.picks_precision = self.picks_precision and own == "float32"
        precision = self._hardware.precision(model.config) if self.picks_precision else own
        self.devices = dataclasses.replace(self.devices, precision=precision)
        if self.devices.platform == "cpu":
            self.advice = cpus.advice(width_of(model.config))

    def resume_in(self, precision: str | None) -> None:
        """Resumes in the precision that a run started with, unless these devices lack it.

        Release 0.1.0 did not record it, and on a CPU always chose float32.
        """
        is_cpu = self.devices.platform == "cpu"
        best = self.devices.precision
        precision = precision or ("float32" if is_cpu else best)
        is_possible = precision != "mixed_float16" if is_cpu else precision in ("float32", best)
        if self.picks_precision and is_possible:
            self.devices = dataclasses.replace(self.devices, precision=precision)
            if is_cpu and precision != "float32" and best == "float32":
                self.advice = "The run began so. Here `--precision float32` would be faster."

    def in_float32(self) -> "Placement":
        """Returns this placement without mixed precision."""
        exact = copy.copy(self)
        exact.devices = dataclasses.replace(self.devices, precision="float32")
        return exact

    def __str__(self) -> str:
        return f"Using {self.devices}, with {keras.config.backend()}. {self.advice}".rstrip()

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Puts the distribution in force for a `with` block."""
        with contextlib.ExitStack() as stack:
            if self.strategy is not None:
                stack.enter_context(self.strategy.scope())
            if (distribution := self.distribution) is not None:
                stack.enter_context(distribution.scope())
                auto_shard = distribution.auto_shard_dataset  # A run's hosts read their own shares.
                stack.callback(setattr, distribution, "auto_shard_dataset", auto_shard)
                distribution.auto_shard_dataset = False
            yield

    def place(self, model: keras.Model, **changes: Any) -> keras.Model:
        """Returns the model if it is as this placement needs it, and otherwise a copy that is."""
        if keras.config.backend() == "jax" and self.distribution is not None:
            mesh = getattr(model.weights[0].value.sharding, "mesh", None)
            is_placed = mesh == self.distribution.device_mesh.backend_mesh
        else:  # PyTorch would leave its wrapper for several hosts on the user's model.
            made_under = getattr(model.weights[0].value, "distribute_strategy", None)
            is_placed = made_under is self.strategy
            is_placed = is_placed and (keras.config.backend() != "torch" or self.devices.hosts == 1)
        precision, own = self.devices.precision, model.dtype_policy.name
        switches_to_float16 = precision == "mixed_float16" and own != "mixed_float16"
        if switches_to_float16 and hardware.overflows_float16(model.config):
            precision = "float32"  # A teacher does not follow its student into float16.
        if is_placed and not changes and own == precision:
            return model
        return model.reconfigure(dtype=precision, **changes)
