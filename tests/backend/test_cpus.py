"""Precision by the CPU's features. They are mocked, and any CPU can compute in bfloat16."""

import json

import keras
import numpy as np
import pytest

from keras_vit import ViT, data, training
from keras_vit.backend import cpus
from keras_vit.training import MomentumSGD
from tests import reference
from tests.helpers import arrays, colour_folder, numpy, pixels, tiny, trained

ZEN_5 = {"AuthenticAMD", "avx2", "avx512_bf16"}


@pytest.fixture
def fast_bfloat16(monkeypatch):
    monkeypatch.setattr(cpus, "_flags", lambda: ZEN_5)
    monkeypatch.setattr(cpus, "_LEAST_WIDTH_ON_AMD", 16)


def distance(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("flags", "width", "expected"),
    [
        (ZEN_5, 768, "mixed_bfloat16"),
        (ZEN_5, 384, "mixed_bfloat16"),
        (ZEN_5, 48, "float32"),
        ({"GenuineIntel", "amx_bf16"}, 384, "float32"),
        ({"AuthenticAMD", "avx2"}, 768, "float32"),
        ({"GenuineIntel", "avx512_bf16"}, 768, "float32"),
        ({"GenuineIntel", "avx512_bf16", "amx_bf16"}, 768, "mixed_bfloat16"),
    ],
)
def test_auto_follows_the_cpu_and_the_width(monkeypatch, flags, width, expected):
    monkeypatch.setattr(cpus, "_flags", lambda: flags)
    assert tiny(hidden_dim=width, num_layers=1, dtype="auto").dtype_policy.name == expected


@pytest.mark.any_backend
def test_only_auto_leaves_float32_and_its_choice_is_not_saved(fast_bfloat16, tmp_path):
    assert tiny().dtype_policy.name == "float32"
    model = tiny(dtype="auto").reconfigure(num_classes=2)
    model.save(tmp_path / "a.keras")
    assert model.dtype_policy.name == "mixed_bfloat16"
    assert keras.saving.load_model(tmp_path / "a.keras").dtype_policy.name == "float32"
    assert ViT.from_preset(tmp_path / "a.keras", dtype="auto").compute_dtype == "bfloat16"


def test_bfloat16_follows_the_reference_and_the_exact_gradients():
    exact = tiny(hidden_dim=128, mlp_dim=128)  # Wide enough for each backend's own kernels.
    exact.get_layer("head").kernel.assign(np.random.default_rng(0).normal(0, 0.1, (128, 3)))
    half, before, images = exact.reconfigure(dtype="mixed_bfloat16"), arrays(exact), pixels(4)
    first = half.predict_on_batch(images)
    assert distance(first, reference.logits(images, before, exact.config)) < 0.03
    for model in (exact, half):
        model.compile(MomentumSGD(0.05))
        model.train_on_batch(images, np.arange(4) % 3)
    after, expected = arrays(half), arrays(exact)
    for name in (name for name in before if name.endswith(("kernel", "gamma"))):
        assert distance(after[name] - before[name], expected[name] - before[name]) < 0.15, name

    assert (
        distance(half.predict_on_batch(images), reference.logits(images, after, exact.config))
        < 0.03
    )


@pytest.mark.skipif(keras.config.backend() != "torch", reason="Only PyTorch packs kernels")
def test_a_packed_kernel_is_kept_until_the_kernel_is_written_to(monkeypatch):
    """oneDNN's two functions are staged, since a CPU without bfloat16 would never pack."""
    import torch

    from keras_vit.backend import torch_cpu

    def pack(kernel, _rows):
        packed.append(kernel.clone())
        return packed[-1]

    def linear(matrix, kernel, bias, activation, _, approximation):
        product = torch.nn.functional.linear(matrix, kernel, bias)
        is_gelu = activation == "gelu"
        return torch.nn.functional.gelu(product, approximate=approximation) if is_gelu else product

    def packs():
        packed.clear()
        expected = reference.logits(pixels(), arrays(model), model.config)
        assert distance(model.predict_on_batch(pixels()), expected) < 0.03
        return len(packed)

    monkeypatch.setattr(torch_cpu, "_has_kernels", lambda: True)
    monkeypatch.setattr(torch.ops.mkldnn, "_reorder_linear_weight", pack)
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", linear)
    model, packed = tiny(hidden_dim=128, mlp_dim=128, dtype="mixed_bfloat16"), []
    model.get_layer("head").kernel.assign(np.random.default_rng(0).normal(0, 0.1, (128, 3)))
    assert packs() > 1 and packs() == 0

    kernel = model.get_layer("block_0").mlp.project.kernel
    changed = numpy(kernel)
    changed[1] = 1  # One row, which a sample of the values would miss.
    kernel.assign(changed)
    assert packs() == 1
    kernel.value.data.mul_(-2)  # PyTorch does not count this write.
    assert packs() == 1


@pytest.mark.any_backend
@pytest.mark.parametrize("begins_fast", [True, False])
def test_a_run_resumes_in_the_precision_that_it_began_with(
    fast_bfloat16, blank_pictures, monkeypatch, tmp_path, begins_fast
):
    photos, seen = data.load(colour_folder(tmp_path / "photos", 4)), []

    class Stop(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            seen.append(self.model.get_layer("block_0").compute_dtype)
            if len(seen) == 2:
                raise KeyboardInterrupt

    options = {"output": tmp_path / "run", "epochs": 2, "callbacks": [Stop()], "verbose": 0}
    monkeypatch.setattr(cpus, "_flags", lambda: ZEN_5 if begins_fast else set())
    with pytest.raises(KeyboardInterrupt):
        training.train(trained(tiny()), photos, **options)
    monkeypatch.setattr(cpus, "_flags", lambda: set() if begins_fast else ZEN_5)
    run = training.train(trained(tiny()), photos, **options)

    assert seen == ["bfloat16" if begins_fast else "float32"] * 3
    assert run.model.compute_dtype == ViT.from_preset(run.output).compute_dtype == "float32"
    assert json.loads((run.output / "settings.json").read_text())["model"]["dtype"] == "float32"
