import keras
import numpy as np
import pytest
import torch

from keras_vit import BiT
from keras_vit.optimization.optimizers import rate_scales
from keras_vit.training import AdamW, MomentumSGD, Muon, WarmupDecay, get_recipe
from tests.helpers import arrays, close, numpy, pixels, tiny, trained


@pytest.mark.parametrize("kind", [AdamW, MomentumSGD])
def test_steps_match_pytorchs_optimisers(kind):
    rng, rates = np.random.default_rng(0), [0.1, 0.075, 0.05, 0.025]
    start = rng.normal(size=(2, 5)).astype("float32")
    ours = [keras.Variable(w, name=name) for w, name in zip(start, ("kernel", "bias"), strict=True)]
    theirs = [torch.tensor(w, dtype=torch.float64, requires_grad=True) for w in start]
    decay = 0.3 if kind is AdamW else 0.0
    groups = [
        {"params": theirs[:1], "weight_decay": decay},
        {"params": theirs[1:], "weight_decay": 0},
    ]
    peer = torch.optim.AdamW(groups) if kind is AdamW else torch.optim.SGD(groups, momentum=0.9)
    schedule = WarmupDecay(0.1, 4, decay="linear")
    optimizer = kind(schedule, weight_decay=decay, clip_norm=1.0, averaging=0.9)

    path = []
    for rate in rates:
        gradients = rng.normal(size=(2, 5)).astype("float32")
        optimizer.apply([keras.ops.convert_to_tensor(g) for g in gradients], ours)
        for group, weight, gradient in zip(peer.param_groups, theirs, gradients, strict=True):
            group["lr"], weight.grad = rate, torch.tensor(gradient, dtype=torch.float64)
        torch.nn.utils.clip_grad_norm_(theirs, 1.0)
        peer.step()
        path.append([weight.detach().numpy().copy() for weight in theirs])
        close([numpy(weight) for weight in ours], path[-1], 1e-6)
    average = np.average(path, axis=0, weights=[0.9**3, 0.9**2, 0.9, 1])
    close([numpy(weight) for weight in optimizer.averages], average, 1e-6)


def test_muon_is_pytorchs_for_kernels_and_adamw_for_the_rest():
    rng, shapes = np.random.default_rng(0), {"kernel": (3, 3, 2, 6), "bias": (6,)}
    start = [rng.normal(size=shape).astype("float32") for shape in shapes.values()]
    ours = [keras.Variable(w, name=name) for w, name in zip(start, shapes, strict=True)]
    theirs = [torch.tensor(w.reshape(-1, 6), requires_grad=True) for w in start]
    peers = [
        torch.optim.Muon(theirs[:1], 0.1, weight_decay=0.3, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(theirs[1:], 0.1, weight_decay=0),
    ]
    optimizer = Muon(0.1, weight_decay=0.3)
    for _ in range(3):
        gradients = [rng.normal(size=w.shape).astype("float32") for w in start]
        optimizer.apply([keras.ops.convert_to_tensor(g) for g in gradients], ours)
        for peer, weight, gradient in zip(peers, theirs, gradients, strict=True):
            weight.grad = torch.tensor(gradient.reshape(-1, 6))
            peer.step()
    # PyTorch orthogonalises in bfloat16. The kernel's entries have moved by about 0.05.
    for own, weight, tolerance in zip(ours, theirs, (3e-3, 1e-5), strict=True):
        close(numpy(own).reshape(-1, 6), weight.detach().numpy(), tolerance)


def test_only_kernels_decay_and_lower_blocks_go_slower():
    model = trained(tiny(pre_logits_dim=8, layer_scale=0.1))
    before = arrays(model)
    optimizer = MomentumSGD(0.1, weight_decay=0.5, layer_decay=0.5, head_rate=3.0)
    optimizer = keras.optimizers.deserialize(keras.optimizers.serialize(optimizer))
    variables = model.trainable_variables
    optimizer.apply([keras.ops.ones(variable.shape) for variable in variables], variables)
    scales = {"embedding": 1 / 8, "block_0": 1 / 4, "block_1": 1 / 2, "norm": 1}
    for name, after in arrays(model).items():
        direction = 1 + 0.5 * before[name] * name.endswith("/kernel")
        close(after, before[name] - 0.1 * scales.get(name.split("/")[0], 3) * direction, 1e-6)


@pytest.mark.parametrize("is_reloaded", [False, True])
def test_weights_can_be_excluded_from_decay(is_reloaded):
    model, optimizer = trained(tiny(num_layers=1)), AdamW(0.1, weight_decay=0.5)
    before, variables = arrays(model), model.trainable_variables
    optimizer.exclude_from_weight_decay([model.get_layer("head").kernel], ["attention"])
    if is_reloaded:
        optimizer = keras.optimizers.deserialize(keras.optimizers.serialize(optimizer))
    optimizer.apply([keras.ops.zeros(variable.shape) for variable in variables], variables)
    for name, after in arrays(model).items():
        decays = name.endswith("kernel") and name.startswith(("embedding", "block_0/mlp"))
        close(after, before[name] * (0.95 if decays else 1), 1e-6)


@pytest.mark.any_backend
def test_a_resnets_levels_are_its_stages_and_a_stem_is_one_level():
    def scales(model):
        paths = [weight.path for weight in model.weights]
        return dict(zip(paths, rate_scales(model.weights, 0.5, 2), strict=True))

    bit = scales(BiT(depths=(1, 1), width=32, image_size=16, num_classes=2))
    names = ["root/kernel", "stage_0_unit_0/norm1/beta", "stage_1_unit_0/conv1/kernel", "norm/beta"]
    assert [bit[f"resnet/{name}"] for name in names] == [1 / 8, 1 / 4, 1 / 2, 1]
    hybrid = scales(tiny(stem={"depths": (1,), "width": 32}))
    assert {scale for path, scale in hybrid.items() if path.startswith("stem/")} == {1 / 8}


@pytest.mark.parametrize("kind", ["sgd", pytest.param("adamw", marks=pytest.mark.any_backend)])
def test_four_accumulated_batches_of_8_equal_one_of_32(kind):
    results = []
    for device_batch in (32, 8):
        recipe = get_recipe(
            "paper_finetune",
            batch_size=32,
            optimizer=kind,
            device_batch_size=device_batch,
            learning_rate=0.1 if kind == "sgd" else 0.003,
            warmup=1,
            weight_decay=0.1,
            averaging=0.5,
        )
        # Adam would magnify the rounding in the keys' bias, whose true gradient is zero.
        model = trained(tiny(num_layers=1, qkv_bias=False))
        model.compile(recipe.make_optimizer(steps=3), recipe.make_loss())
        model.fit(pixels(96), np.arange(96) % 3, device_batch, shuffle=False, verbose=0)
        results.append([numpy(w) for w in [*model.weights, *model.optimizer.averages]])
    assert np.abs(results[0][0] - trained(tiny(num_layers=1)).get_weights()[0]).max() > 1e-3
    for whole, accumulated in zip(*results, strict=True):
        close(accumulated, whole)
