import keras
import numpy as np
import pytest
from scipy import ndimage

from keras_vit import BiT, ViT
from keras_vit.backend.tf_data import tf
from tests import reference
from tests.helpers import arrays, close, numpy, pixels, tiny, trained

STATISTICS = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.3)}
FAMILIES = {
    "plain": lambda: tiny(**STATISTICS),
    "convolutions": lambda: tiny(stem={"stages": ((4,), (8,))}, patch_size=2, **STATISTICS),
    "hybrid": lambda: tiny(stem={"depths": (1,), "width": 32}, patch_size=2, **STATISTICS),
    "bit": lambda: BiT(depths=(1, 1), width=32, image_size=16, num_classes=3),
}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow_to_compile
def test_a_grey_image_gives_the_logits_of_its_rgb_copy(family):
    model, grey = trained(FAMILIES[family]()), pixels(channels=1)
    expected = model.predict_on_batch(grey.repeat(3, axis=-1))
    close(model.reconfigure(channels=1).predict_on_batch(grey), expected, 1e-4)
    assert model.reconfigure(channels=5).compute_output_shape((2, 16, 16, 5)) == (2, 3)


@pytest.mark.parametrize("channels", [2, 4, 13])
@pytest.mark.any_backend
def test_any_number_of_channels_keeps_a_grey_picture(channels):
    model, grey = trained(tiny(**STATISTICS)), pixels(channels=1)
    adapted = model.reconfigure(channels=channels)
    close(adapted(grey.repeat(channels, axis=-1)), numpy(model(grey.repeat(3, axis=-1))), 1e-4)


@pytest.mark.parametrize("family", ["plain", "hybrid"])
@pytest.mark.any_backend
def test_six_channels_of_rgb_twice_are_rgb(family):
    model = trained(FAMILIES[family]())
    close(model.reconfigure(channels=6)(np.tile(pixels(), 2)), numpy(model(pixels())), 1e-4)


@pytest.mark.any_backend
def test_resizing_interpolates_each_axis_and_keeps_the_class_position():
    model = trained(tiny(image_size=(8, 12)))
    old = arrays(model)["embedding/positions/table"]
    new = arrays(model.reconfigure(image_size=(20, 8)))["embedding/positions/table"]
    close(new[0], old[0], 0)
    close(
        new[1:].reshape(5, 2, 16), ndimage.zoom(old[1:].reshape(2, 3, 16), (2.5, 2 / 3, 1), order=1)
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"position_resize": "bicubic", "mlp": "locality"},
        {"positions": "2d", "position_placement": "shared"},
        {"positions": "sincos", "pooling": "average"},
        {"stem": {"depths": (), "width": 32}, "patch_size": 1},
    ],
    ids=["locality", "2d", "sincos", "hybrid"],
)
@pytest.mark.slow_to_compile
def test_variable_size_equals_a_model_of_each_size(settings, tmp_path):
    model = trained(tiny(**settings))
    model.reconfigure(variable_size=True).save(tmp_path / "model.keras")
    variable = keras.models.load_model(tmp_path / "model.keras")
    for size in [(16, 16), (24, 8), (4, 12)]:  # On the third, TensorFlow traces unknown sizes.
        images = pixels(2, size)
        expected = numpy(model.reconfigure(image_size=size)(images))
        close(variable.predict_on_batch(images), expected, 1e-4)
    with pytest.raises(ValueError, match="not divisible"):
        variable(pixels(1, (18, 16)))


def test_variable_size_trains_on_batches_of_different_sizes():
    model = trained(tiny(variable_size=True, mlp="locality"))
    first, second = (
        tf.data.Dataset.from_tensors((pixels(3, size), np.arange(3))) for size in [(8, 8), (12, 20)]
    )
    model.compile()
    losses = model.fit(first.concatenate(second), epochs=4, verbose=0, shuffle=False).history[
        "loss"
    ]
    assert losses[-1] < losses[0]


@pytest.mark.any_backend
def test_reconfigure_leaves_the_original_alone():
    model = trained(tiny(class_names=list("abc"), pre_logits_dim=8))
    model.get_layer("block_0").trainable = False
    before, config = arrays(model), model.config
    copy = model.reconfigure(dropout=0.2, stochastic_depth=0.1)
    close(copy(pixels()), reference.logits(pixels(), before, config))
    assert copy.class_names == list("abc") and not copy.get_layer("block_0").trainable
    copy.compile()
    copy.fit(pixels(3), np.arange(3), verbose=0)
    assert model.config == config
    for name, value in arrays(model).items():
        close(value, before[name], 0)


@pytest.mark.any_backend
def test_a_new_head_replaces_both_layers_with_zeros():
    model = trained(tiny(class_names=list("abc"), pre_logits_dim=8, head_bias=-10))
    fresh = model.reconfigure(num_classes=3)
    assert fresh.class_names is None and "pre_logits/kernel" not in arrays(fresh)
    close(fresh(pixels()), np.zeros((2, 3)), 0)
    features = [reference.features(image, arrays(model), model.config) for image in pixels()]
    close(model.reconfigure(num_classes=0)(pixels()), features)
    assert arrays(fresh.reconfigure(pre_logits_dim=64))["pre_logits/kernel"].std() > 0.2


@pytest.mark.any_backend
def test_changes_that_would_void_the_weights_are_refused():
    with pytest.raises(ValueError, match="num_heads=2.*load_weights=False"):
        tiny().reconfigure(num_heads=4)
    with pytest.raises(ValueError, match="Relative positions"):
        tiny(positions="relative").reconfigure(image_size=32)
    with pytest.raises(TypeError, match="Did you mean 'image_size'"):
        tiny().reconfigure(imagesize=32)


def stem(size=None):
    layers = [keras.layers.Conv2D(6, 3, 4, "same"), keras.layers.BatchNormalization()]
    return keras.Sequential([keras.Input((size, size, 3)), *layers])


@pytest.mark.slow_to_compile
def test_a_keras_model_is_a_stem(tmp_path):
    model = trained(tiny(stem=stem(), patch_size=2))
    model.compile()
    model.fit(pixels(3), np.arange(3), verbose=0)
    maps = numpy(model.config.stem(pixels() / 127.5 - 1))
    expected = reference.logits((maps + 1) * 127.5, arrays(model), model.config)
    model.save(tmp_path / "model.keras")
    for copy in (keras.models.load_model(tmp_path / "model.keras"), model.reconfigure()):
        assert copy.config.stem is not model.config.stem
        close(copy(pixels()), expected, 1e-4)
    grey = pixels(channels=1)
    close(model.reconfigure(channels=1)(grey), numpy(model(grey.repeat(3, axis=-1))))
    assert model.reconfigure(image_size=32).feature_extractor().output_shape == (None, 4, 4, 16)


@pytest.mark.any_backend
def test_an_application_that_scales_pixels_gets_them_raw(tmp_path):
    cnn = keras.applications.MobileNetV3Small((64, 64, 3), 0.25, True, False, weights=None)
    cnn = keras.Model(cnn.input, cnn.layers[12].output)
    model = trained(ViT(stem=cnn, image_size=64, hidden_dim=8, num_layers=1, num_heads=2))
    images = pixels(1, (64, 64))
    close(model.get_layer("normalization")(images), images, 1e-4)
    model.save(tmp_path / "model.keras")
    close(ViT.from_preset(tmp_path / "model.keras")(images), numpy(model(images)))


@pytest.mark.any_backend
def test_unsuitable_stems_are_explained():
    with pytest.raises(ValueError, match=r"input_shape=\(None, None, 3\)"):
        tiny(stem=stem(32), patch_size=1)
    with pytest.raises(ValueError, match="include_top=False"):
        tiny(stem=keras.Sequential([keras.Input((16, 16, 3)), keras.layers.Flatten()]))
    with pytest.raises(ValueError, match="stem's 4x4 feature map"):
        tiny(stem=stem(), patch_size=3)


def test_the_last_locality_mlp_gets_a_gradient_of_zero_at_a_variable_size():
    model = trained(tiny(mlp="locality", variable_size=True, num_layers=1))
    before = arrays(model)
    model.compile(keras.optimizers.SGD(1.0))
    images = tf.data.Dataset.from_tensors(pixels()).map(
        lambda x: x[:, : tf.random.uniform([], 16, 17, "int32")]
    )
    model.fit(images.map(lambda x: (x, tf.range(2))).repeat(3), verbose=0)
    assert (arrays(model)["block_0/mlp/kernel"] == before["block_0/mlp/kernel"]).all()
