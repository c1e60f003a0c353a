"""What a GPU or a TPU would be asked to do, checked without one.

JAX's steps are lowered for CUDA and for TPUs. TensorFlow's are held against its kernel registry.
"""

import functools
import re
from types import SimpleNamespace

import keras
import numpy as np
import pytest

from keras_vit import BiT, MaskedPatchModel, training
from keras_vit.backend import kernels, replicas
from tests.helpers import close, pixels, tiny, trained

BACKEND = keras.config.backend()
# The platform, the compute capability, and the named algorithms that XLA has for it there.
DEVICES = {
    "P100": ("gpu", "6.0", {"f16"}),
    "T4": ("gpu", "7.5", {"f16"}),
    "L4": ("gpu", "8.9", {"f16", "bf16"}),
    "TPU": ("tpu", None, {"bf16"}),
}
VARIANTS = {
    "plain": {},
    "merging_rematerialised": {"merge_tokens": 2, "rematerialize": True},
    "unfused": {"positions": "relative", "attention_dropout": 0.1},
}


def only(backend):
    return pytest.mark.skipif(backend != BACKEND, reason=f"This is for {backend}")


def stage_jax(monkeypatch, device):
    """Makes JAX, Keras and this package believe in the device."""
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    platform, capability, _ = DEVICES[device]
    found = SimpleNamespace(platform=platform, compute_capability=capability, id=0)
    monkeypatch.setattr("jax.devices", lambda *_, **__: [found])
    monkeypatch.setattr(kernels, "platform", lambda: ("jax", platform))
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91_000)
    monkeypatch.setattr(cudnn, "is_cuda_compute_capability_equal", lambda _: False, raising=False)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda c: float(capability) >= float(c))


def lowered(model, platform):
    """Returns the StableHLO of Keras's own predict and train steps."""
    import jax

    def values(variables):
        return [variable.value for variable in variables]

    weights = (values(model.trainable_variables), values(model.non_trainable_variables))
    state = (*weights, values(model.optimizer.variables), values(model.metrics_variables))
    steps = (
        jax.jit(model.predict_step).trace(weights, pixels()),
        jax.jit(model.train_step).trace(state, (pixels(), np.arange(2))),
    )
    return [step.lower(lowering_platforms=(platform,)).as_text() for step in steps]


@only("jax")
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("precision", ["float32", "mixed_bfloat16", "mixed_float16"])
def test_jaxs_steps_ask_of_each_device_only_what_it_has(precision, variant, caplog):
    model = tiny(dtype=precision, **VARIANTS[variant])
    model.compile(training.AdamW(1e-3, accumulation=2, clip_norm=1.0), metrics=[])
    model.optimizer.build(model.trainable_variables)
    for device, (platform, _, algorithms) in DEVICES.items():
        with pytest.MonkeyPatch.context() as patch:
            stage_jax(patch, device)
            predict, train = lowered(model, "cuda" if platform == "gpu" else "tpu")
        assert set(re.findall(r"lhs_precision_type = (\w+)", predict + train)) <= algorithms, device
        is_fused = device == "L4" and precision != "float32" and variant != "unfused"
        assert ("__cudnn$fmha" in predict) == is_fused and "__cudnn" not in train, device
        assert "f64" not in predict + train
    assert not caplog.records  # Keras logs a traceback for each kernel that it had to give up.


@only("jax")
def test_the_gpus_attention_has_the_cpus_gradients(monkeypatch):
    def after_a_step():
        model = trained(tiny(merge_tokens=2, rematerialize=True))
        model.compile(keras.optimizers.SGD(1.0))
        model.train_on_batch(pixels(), np.arange(2))
        return np.concatenate([weight.ravel() for weight in model.get_weights()])

    on_a_cpu = after_a_step()
    monkeypatch.setattr(kernels, "platform", lambda: ("jax", "gpu"))
    monkeypatch.setattr(kernels, "jax_capability", lambda: 8.9)
    close(after_a_step(), on_a_cpu, 1e-4)


@only("jax")
def test_a_model_is_copied_to_the_host_where_jax_has_no_cpu(monkeypatch):
    import jax

    def local_devices(backend=None, real=jax.local_devices):
        if backend == "cpu":  # As under JAX_PLATFORMS=cuda.
            raise RuntimeError("Unknown backend cpu. Available backends are ['cuda']")
        return real()

    with keras.distribution.DataParallel().scope():
        model = trained(tiny(num_layers=1))
        monkeypatch.setattr(jax, "local_devices", local_devices)
        with replicas.on_host():
            close(model.reconfigure().get_weights()[0], model.get_weights()[0], 0)


def operations(graph):
    yield from graph.get_operations()
    for function in graph._functions.values():
        yield from function.graph.get_operations()


@functools.cache
def kernels_of(kind):
    from tensorflow.python.framework import kernels as registry

    return registry.get_registered_kernels_for_op(kind).kernel


def has_kernel(operation, device):
    def allows(constraint):
        value = operation.get_attr(constraint.name)
        types = {kind.as_datatype_enum for kind in keras.tree.flatten(value)}
        return types <= set(constraint.allowed_values.list.type)

    found = kernels_of(operation.type)
    return any(k.device_type in device and all(map(allows, k.constraint)) for k in found)


@only("tensorflow")
@pytest.mark.parametrize(
    ("precision", "make"),
    [
        ("mixed_float16", lambda **k: tiny(merge_tokens=2, rematerialize=True, **k)),
        pytest.param(
            "mixed_bfloat16",
            lambda **k: tiny(mlp="locality", dropout=0.1, num_layers=1, **k),
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "mixed_float16",
            lambda **k: MaskedPatchModel(tiny(num_layers=1, **k)),
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "float32",
            lambda **k: BiT(depths=[1], width=8, groups=2, image_size=16, **k),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["merging", "locality", "masked", "bit"],
)
def test_tensorflows_step_can_be_compiled_for_a_gpu(precision, make, monkeypatch):
    import tensorflow as tf

    if not tf.test.is_built_with_cuda():
        pytest.skip("This build of TensorFlow registers no GPU kernels")
    monkeypatch.setattr(kernels, "platform", lambda: ("tensorflow", "gpu"))
    model, batch = make(dtype=precision), (tf.constant(pixels(), tf.float32), tf.range(2))
    recipe = training.get_recipe("paper_finetune_best", learning_rate=0.01)
    model.compile(recipe.replace(batch_size=8).make_optimizer(1000), jit_compile=True)
    assert np.isfinite(keras.tree.flatten(model.train_on_batch(*batch))).all()

    # A variable of a type that a GPU cannot hold is on the CPU, out of a compiled step's reach.
    on_gpu = {
        tf.as_dtype(kind).name
        for kernel in kernels_of("VarHandleOp")
        for kind in (kernel.constraint[0].allowed_values.list.type if kernel.constraint else ())
        if kernel.device_type in ("GPU", "DEFAULT")
    }
    variables = [*model.variables, *model.optimizer.variables, *model.metrics_variables]
    assert "int32" not in on_gpu and {variable.value.dtype.name for variable in variables} <= on_gpu

    graph = tf.function(lambda: model.train_step(batch)).get_concrete_function().graph
    lacking = {op.type for op in operations(graph) if not has_kernel(op, ["XLA_GPU_JIT"])}
    assert lacking == {"Placeholder"}  # The step's inputs.
    # Several GPUs run the step without XLA, and an operation without a kernel falls to the CPU.
    assert not {op.type for op in operations(graph) if not has_kernel(op, ["GPU", "DEFAULT"])}


@only("torch")
def test_a_gpu_that_pytorch_has_no_kernels_for_is_named(monkeypatch):
    def fail(*_):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(keras.ops, "ones", fail)
    kernels.check_kernels.cache_clear()
    for call in (tiny, training.setup_devices):
        with pytest.raises(ValueError, match="Kaggle's has none for the P100.*T4"):
            call()
