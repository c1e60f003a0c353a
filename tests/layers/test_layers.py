import keras
import numpy as np
import pytest
from scipy import special

from keras_vit.layers import PatchEncoder, Patches, TransformerBlock
from tests import reference
from tests.helpers import close, numpy, pixels, trained

CASES = {
    "patches": (lambda **k: Patches(4, **k), (8, 12, 3), (6, 48)),
    "encoder": (lambda **k: PatchEncoder(8, **k), (9, 5), (10, 8)),
    "encoder_2d": (
        lambda **k: PatchEncoder(8, (2, 3), class_token=False, positions="2d", dropout=0.1, **k),
        (6, 5),
        (6, 8),
    ),
    "block": (lambda **k: TransformerBlock(2, 12, **k), (5, 8), (5, 8)),
    "block_variants": (
        lambda **k: TransformerBlock(
            2, 12, mlp="locality", relative_positions=True, layer_scale=0.1, qkv_bias=False, **k
        ),
        (5, 8),
        (5, 8),
    ),
}


def tokens(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("float32")


@pytest.mark.parametrize(("make", "shape", "output"), CASES.values(), ids=CASES)
def test_layer_saves_within_a_users_model(make, shape, output, tmp_path):
    model = trained(keras.Sequential([keras.Input(shape), make()]))
    assert model.output_shape == (None, *output)
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert loaded.layers[0].get_config() == model.layers[0].get_config()
    close(loaded(tokens(2, *shape)), numpy(model(tokens(2, *shape))))


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
@pytest.mark.parametrize(("make", "shape", "output"), CASES.values(), ids=CASES)
def test_layer_follows_its_precision(make, shape, output, half):
    layer = make(dtype=f"mixed_{half}")
    result = layer(tokens(2, *shape), training=True)
    assert tuple(result.shape) == (2, *output)
    assert keras.backend.standardize_dtype(result.dtype) == half
    assert all(weight.dtype == "float32" for weight in layer.weights)


def test_layers_train_in_a_users_model():
    model = keras.Sequential(
        [
            keras.Input((8, 8, 3)),
            keras.layers.Rescaling(1 / 255),
            Patches(4),
            PatchEncoder(16),
            TransformerBlock(2, 16),
            keras.layers.GlobalAveragePooling1D(),
            keras.layers.Dense(4, "softmax"),
        ]
    )
    model.compile(keras.optimizers.Adam(1e-2), "sparse_categorical_crossentropy")
    losses = [model.train_on_batch(pixels(4, (8, 8)), np.arange(4)) for _ in range(40)]
    assert losses[-1] < losses[0] / 2


def test_patches_are_in_raster_order():
    images = pixels(2, (8, 12)).astype("float32")
    close(Patches(4)(images), [reference.patches(image, 4) for image in images], 0)


def test_class_token_only_is_the_first_row():
    block, x = TransformerBlock(2, 12), tokens(2, 5, 8)
    close(block(x, class_token_only=True), numpy(block(x))[:, :1])


def by_the_equations(block, x, activation=lambda v: v * special.ndtr(v)):
    w = {f"b/{weight.path.partition('/')[2]}": numpy(weight) for weight in block.weights}
    outputs = []
    for z in x:
        normed = reference.norm(z, w, "b/attention_norm")
        z = z + reference.attention(normed, w, "b/attention", 2, [], None, np.ones(len(z)))
        hidden = activation(reference.dense(reference.norm(z, w, "b/mlp_norm"), w, "b/mlp/expand"))
        outputs.append(z + reference.dense(hidden, w, "b/mlp/project"))
    return outputs


def trained_block(x, **settings):
    block = TransformerBlock(2, 12, **settings)
    block.build(x.shape)
    return trained(block)


@pytest.mark.parametrize("path", ["the backend's", "plain products", "Keras's"])
def test_each_attention_path_gives_the_equations(path, monkeypatch):
    x, calls = tokens(2, 5, 8), []

    def keras_kernel(*arguments):
        calls.append(path)
        return keras.ops.dot_product_attention(*arguments)

    if path != "the backend's":
        kernel = keras_kernel if path == "Keras's" else None
        monkeypatch.setattr("keras_vit.layers.block.attention_kernel", lambda *_: kernel)
    block = trained_block(x)
    close(block(x), by_the_equations(block, x))
    assert len(calls) == (path == "Keras's")


@pytest.mark.skipif(keras.config.backend() != "torch", reason="The profiler is PyTorch's")
def test_pytorch_takes_its_fused_attention():
    import torch

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        TransformerBlock(2, 12)(tokens(2, 5, 8), training=True)
    ran = " ".join(event.name for event in profile.events())
    assert "scaled_dot_product_attention" in ran and "softmax" not in ran


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("silu", lambda v: v * special.expit(v)),
        ("relu", lambda v: np.maximum(v, 0)),
        ("gelu_tanh", lambda v: v / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (v + 0.044715 * v**3)))),
    ],
)
def test_each_activation_is_its_formula(name, function):
    block = trained_block(x := tokens(2, 5, 8), activation=name)
    close(block(x), by_the_equations(block, x, function))


@pytest.mark.parametrize("option", ["dropout", "attention_dropout", "stochastic_depth"])
def test_regularisation_acts_only_in_training(option):
    block, x = TransformerBlock(2, 12, **{option: 0.5}), tokens(8, 5, 8)
    close(block(x), numpy(block(x, training=False)), 0)
    assert np.abs(numpy(block(x, training=True)) - numpy(block(x))).max() > 0.01


def test_stochastic_depth_skips_whole_images():
    block, x = TransformerBlock(2, 12, stochastic_depth=0.5), tokens(400, 3, 8)
    unchanged = (numpy(block(x, training=True)) == x).all(axis=2)
    assert (unchanged.all(axis=1) == unchanged.any(axis=1)).all()
    assert 0.18 < unchanged.mean() < 0.32  # Both branches are skipped for a quarter.


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Patches(5)(tokens(1, 8, 8, 3)), "divisible by the patch size of 5"),
        (lambda: PatchEncoder(8)(tokens(1, 6, 4)), "6 patches do not form a square"),
        (lambda: PatchEncoder(8, (2, 2))(tokens(1, 6, 4)), "2x2 does not hold 6"),
        (lambda: PatchEncoder(6, positions="sincos")(tokens(1, 4, 4)), "that 4 divides"),
        (lambda: TransformerBlock(3, 8)(tokens(1, 4, 8)), "`num_heads=3` must divide"),
        (lambda: TransformerBlock(2, 8, dropuot=0.1), "dropuot"),
    ],
)
@pytest.mark.any_backend
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
