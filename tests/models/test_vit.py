import keras
import numpy as np
import pytest
from PIL import Image

from keras_vit import ViT
from tests import reference
from tests.helpers import arrays, close, numpy, photo, pixels, tiny, trained

VARIANTS = {
    "plain": {},
    "pre_logits": {"pre_logits_dim": 12},
    "average": {"pooling": "average"},
    "no_positions": {"positions": "none"},
    "2d": {"positions": "2d"},
    "sincos": {"positions": "sincos"},
    "sincos_average": {"positions": "sincos", "pooling": "average"},
    "relative": {"positions": "relative"},
    "1d_each_block": {"position_placement": "each_block"},
    "1d_shared": {"position_placement": "shared"},
    "2d_each_block": {"positions": "2d", "position_placement": "each_block"},
    "2d_shared": {"positions": "2d", "position_placement": "shared", "pooling": "average"},
    "layer_scale": {"layer_scale": 0.1, "qkv_bias": False},
    "locality": {"mlp": "locality"},
    "locality_average": {"mlp": "locality", "pooling": "average"},
}
# These recombine what the other variants compute on each backend.
RECOMBINED = ("no_positions", "sincos_average", "2d", "1d_each_block", "1d_shared")


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[pytest.mark.any_backend] if x in RECOMBINED else []) for x in VARIANTS],
)
def test_variant_matches_numpy_after_saving(name, tmp_path):
    model, images = trained(tiny(image_size=(8, 12), **VARIANTS[name])), pixels(2, (8, 12))
    expected = reference.logits(images, arrays(model), model.config)
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert loaded.config == model.config
    close(loaded.predict_on_batch(images), expected, 2e-5)


@pytest.mark.filterwarnings("error:Gradients do not exist")
@pytest.mark.parametrize("name", ["relative", "2d_shared", "locality"])
def test_variant_trains(name):
    model = trained(tiny(dropout=0.1, **VARIANTS[name]))
    model.compile()
    before = arrays(model)
    model.train_on_batch(pixels(3), np.arange(3))
    still = {key for key, value in arrays(model).items() if np.array_equal(value, before[key])}
    # The class token skips the locality MLP, and nothing else of the last block is read.
    assert still <= {"block_1/mlp_norm/gamma", "block_1/mlp_norm/beta"}


@pytest.mark.any_backend
def test_summary_shows_each_block_and_the_last_computes_one_row():
    lines = []
    model = tiny(num_layers=3)
    model.summary(print_fn=lambda text, **_: lines.append(text))
    assert all(f"block_{i}" in "".join(lines) for i in range(3))
    assert [model.get_layer(f"block_{i}").output.shape[1] for i in range(3)] == [17, 17, 1]


def test_initialisers_are_the_papers():
    w = arrays(tiny(hidden_dim=64, mlp_dim=256, image_size=32, head_bias=-10))
    assert not w["head/kernel"].any() and not w["embedding/class_token"].any()
    assert (w["head/bias"] == -10).all()
    assert w["embedding/positions/table"].std() == pytest.approx(0.02, rel=0.05)
    assert w["block_0/mlp/expand/bias"].std() == pytest.approx(1e-6, rel=0.2)
    for name, fans in (("attention/query", 128), ("mlp/expand", 320)):
        assert np.abs(w[f"block_0/{name}/kernel"]).max() == pytest.approx((6 / fans) ** 0.5, 0.01)
    assert not np.array_equal(*(w[f"block_0/attention/{p}/kernel"] for p in ("query", "key")))


@pytest.mark.any_backend
def test_stochastic_depth_rises_with_depth():
    model = tiny(num_layers=3, stochastic_depth=0.2)
    rates = [model.get_layer(f"block_{i}").get_config()["stochastic_depth"] for i in range(3)]
    assert rates == pytest.approx([0, 0.1, 0.2])


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_trains_and_reloads(policy, tmp_path):
    model, images = tiny(dtype=policy), pixels(3)
    model.compile(keras.optimizers.Adam(1e-2))
    assert isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer) == ("_f" in policy)
    losses = model.fit(images, np.arange(3), epochs=20, verbose=0).history["loss"]
    assert losses[-1] < losses[0] / 2
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert loaded.get_layer("block_0").attention.query.compute_dtype == policy[6:]
    logits = loaded.predict_on_batch(images)
    assert logits.dtype == loaded.embed(images).dtype == np.float32
    close(logits, reference.logits(images, arrays(model), model.config), 0.15)


def test_global_policy_is_followed():
    keras.config.set_dtype_policy("mixed_float16")
    try:
        model = tiny()
    finally:
        keras.config.set_dtype_policy("float32")
    model.compile()
    assert isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer)
    assert model.fit(pixels(3), np.arange(3), epochs=6, verbose=0).history["loss"][-1] < np.log(3)


def test_classify_and_embed_take_every_kind_of_image(tmp_path):
    model, picture = trained(tiny(class_names=["a", "b", "c"])), photo(30, 50)
    picture.save(tmp_path / "photo.png")
    resized = np.array(picture.resize((16, 16), Image.Resampling.BILINEAR))
    logits = reference.logits([resized], arrays(model), model.config)[0]
    chances = np.exp(logits) / np.exp(logits).sum()
    expected = [("abc"[i], pytest.approx(chances[i], abs=1e-5)) for i in np.argsort(-logits)]

    kinds = [tmp_path / "photo.png", str(tmp_path / "photo.png"), picture, np.array(picture)]
    for image in [*kinds, keras.ops.convert_to_tensor(np.array(picture))]:
        assert model.classify(image) == [expected]
    assert model.classify(iter(kinds), top_k=2, batch_size=3) == [expected[:2]] * 4
    features = reference.features(resized, arrays(model), model.config)
    close(model.embed(np.stack([picture] * 2)), [features] * 2)
    assert model.classify([]) == [] and model.embed([]).shape == (0, 16)


@pytest.mark.any_backend
def test_classify_says_what_is_wrong(tmp_path):
    with pytest.raises(ValueError, match="never trained"):
        tiny().classify(pixels(1))
    priors = tiny(head_bias=-6.9)
    with pytest.raises(ValueError, match="never trained"):
        priors.classify(pixels(1))
    priors.get_layer("head").bias.assign(np.log([0.1, 0.6, 0.3]))
    assert priors.classify(pixels(1))[0][0] == ("1", pytest.approx(0.6))
    with pytest.raises(ValueError, match="no classification head"):
        tiny(num_classes=0).classify(pixels(1))
    model = trained(tiny())
    with pytest.raises(ValueError, match="already scaled to 0-1"):
        model.classify(pixels(1) / 255)
    with pytest.raises(ValueError, match="3 channels on the last axis"):
        model.classify(pixels(1)[0].transpose(2, 0, 1))
    (tmp_path / "bad.jpg").write_text("not an image")
    with pytest.raises(ValueError, match="Cannot read .*bad.jpg"):
        model.classify(tmp_path / "bad.jpg")


@pytest.mark.parametrize("variable_size", [False, True])
def test_feature_extractor_returns_the_blocks_outputs(variable_size, tmp_path):
    model = trained(tiny(image_size=(8, 12), num_layers=3, variable_size=variable_size))
    images = pixels(1, (8, 12))
    states = reference.block_outputs(images[0], arrays(model), model.config)
    extractor = model.feature_extractor([-1, 0])
    extractor.save(tmp_path / "features.keras")
    last, first = keras.models.load_model(tmp_path / "features.keras")(images)
    close(first, states[0][1:].reshape(1, 2, 3, 16), 1e-4)
    close(last, states[2][1:].reshape(1, 2, 3, 16), 1e-4)
    tokens = model.feature_extractor([1], form="tokens", normalize=True)(images)
    close(tokens, reference.norm(states[1], arrays(model), "norm")[None], 1e-4)
    close(model(images), reference.logits(images, arrays(model), model.config), 1e-4)
    with pytest.raises(ValueError, match="from -3 to 2"):
        model.feature_extractor([3])


def test_vit_is_a_layer_of_a_users_model(tmp_path):
    backbone = trained(tiny(num_classes=0))
    model = keras.Sequential([keras.Input((16, 16, 3)), backbone, keras.layers.Dense(2)])
    model.save(tmp_path / "model.keras")
    close(keras.models.load_model(tmp_path / "model.keras")(pixels()), numpy(model(pixels())))


@pytest.mark.any_backend
@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"num_clases": 3}, TypeError, "no argument 'num_clases'. Did you mean 'num_classes'"),
        ({"image_size": 100}, ValueError, "not divisible by the patch size of 16.*96 or 112"),
        ({"image_size": (224, 224, 3)}, ValueError, r"\(height, width\)"),
        ({"num_heads": 5}, ValueError, "must divide"),
        ({"dropout": 1.5}, ValueError, "`dropout` must be from 0 to 1"),
        ({"pooling": "averge"}, ValueError, "Did you mean 'average'"),
        ({"class_names": "cat"}, ValueError, "list of names"),
        ({"class_names": ["a"], "num_classes": 2}, ValueError, "only one of the two"),
        ({"positions": "relative", "variable_size": True}, ValueError, "change of size"),
        ({"mean": (0.5, 0.5)}, ValueError, "each of the 3 channels"),
    ],
)
def test_bad_settings_are_named(settings, error, message):
    with pytest.raises(error, match=message):
        ViT(**settings)
