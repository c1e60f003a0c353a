"""A `keras.applications` network gets what its own `preprocess_input` would give it."""

import keras
import numpy as np
import pytest
from keras import applications

from keras_vit import ViT, evaluation
from keras_vit.models.keras_stems import with_stem_defaults
from tests.helpers import close, numpy, pixels

SMALL = {"hidden_dim": 8, "num_heads": 1, "num_layers": 1, "num_classes": 2}


def start_of(network):
    """Returns the first layers under another name."""
    whole = network(include_top=False, weights=None, input_shape=(96, 96, 3))
    return keras.Model(whole.input, whole.layers[6].output, name=f"part_of_{whole.name}")


@pytest.mark.any_backend
@pytest.mark.parametrize(
    ("network", "family"),
    [
        ("ResNet50", "resnet"),
        *(
            pytest.param(*pair, marks=pytest.mark.slow)
            for pair in [
                ("VGG19", "vgg19"),
                ("ResNet50V2", "resnet_v2"),
                ("MobileNet", "mobilenet"),
                ("DenseNet121", "densenet"),
                ("Xception", "xception"),
                ("InceptionV3", "inception_v3"),
                ("InceptionResNetV2", "inception_resnet_v2"),
                ("MobileNetV2", "mobilenet_v2"),
                ("MobileNetV3Small", "mobilenet_v3"),
                ("NASNetMobile", "nasnet"),
                ("EfficientNetB0", "efficientnet"),
                ("EfficientNetV2B0", "efficientnet_v2"),
                ("ConvNeXtTiny", "convnext"),
            ]
        ),
    ],
)
def test_each_family_gets_its_pixels(network, family):
    stem, images = start_of(getattr(applications, network)), pixels().astype("float32")
    settings = with_stem_defaults({"stem": stem})
    found = (images / 255 - settings["mean"]) / settings["std"]
    expected = getattr(applications, family).preprocess_input(images.copy())
    close(found[..., ::-1] if settings.get("bgr") else found, expected, 1e-3)
    if np.allclose(expected, images):
        return
    with pytest.raises(ValueError, match="preprocess_input"):
        evaluation.evaluate(keras.Sequential([keras.Input((96, 96, 3)), stem]), (images, [0, 1]))


def like_vgg():
    convolutions = [keras.layers.Conv2D(4, 2, 2, name=f"block1_conv{n}") for n in (1, 2)]
    return keras.Sequential([keras.Input((16, 16, 3)), keras.layers.RandomFlip(), *convolutions])


@pytest.mark.parametrize("channels", [3, 1])
@pytest.mark.slow_to_compile
def test_the_model_applies_them_and_is_saved_with_them(channels, tmp_path):
    ViT(stem=like_vgg(), image_size=16, channels=channels, **SMALL).save(tmp_path / "a.keras")
    images = pixels(channels=channels).astype("float32")
    found = ViT.from_preset(tmp_path / "a.keras", dropout=0.1).get_layer("normalization")(images)
    rgb = np.broadcast_to(images, (2, 16, 16, 3)).copy()
    close(numpy(found), applications.vgg16.preprocess_input(rgb), 1e-3)


@pytest.mark.any_backend
def test_stated_pixels_stay_and_unclear_ones_are_refused():
    assert not ViT(stem=like_vgg(), image_size=16, mean=0.5, std=0.5, **SMALL).config.bgr
    images = keras.Input((16, 16, 3))
    stem = keras.Model(images, like_vgg()(applications.vgg16.preprocess_input(images)))
    with pytest.raises(ValueError, match="unclear which pixels"):
        ViT(stem=stem, image_size=16, **SMALL)
