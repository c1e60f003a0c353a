"""A user's own Keras model, exported: what the file computes, and what it may be said to mean."""

import json

import keras
import numpy as np
import pytest
from keras import layers, ops
from scipy import special

from keras_vit import Ensemble, data, evaluation, export
from keras_vit.cli import main
from keras_vit.export.save import _custom_source
from keras_vit.layers import PatchEncoder, Patches, TransformerBlock
from keras_vit.optimization.losses import CrossEntropy
from tests.export.test_saving import converts_in_process
from tests.helpers import COLOURS, close, colour_folder, numpy, photo, pixels, tiny, trained

IMAGES = pixels(5).astype("float32")
NAMES = list(COLOURS)


def backbone(**settings):
    return trained(tiny(**{"num_classes": 0, "num_layers": 1} | settings))


def stacked(*steps, loss=None):
    model = keras.Sequential([keras.Input((16, 16, 3)), *steps])
    if loss:
        model.compile(loss=loss)
    return model


class Shifted(layers.Layer):
    """It reads the size of the batch, so it cannot be traced."""

    def build(self, shape):
        self.shift = self.add_weight(shape=(1, shape[-1]), initializer="random_normal")

    def call(self, x):
        return x + ops.broadcast_to(self.shift, (ops.shape(x)[0], x.shape[-1]))


class Tagger(keras.Model):
    """It has no `get_config`, is not registered, and uses a weight directly."""

    def __init__(self, vit):
        super().__init__()
        self.vit, self.flip, self.shifted = vit, layers.RandomFlip(), Shifted()
        self.hidden, self.out = layers.Dense(8, "gelu"), layers.Dense(3)
        self.halve = layers.Lambda(lambda x: ops.divide(x, 2))
        self.temperature = self.add_weight(shape=(), initializer=keras.initializers.Constant(0.7))

    def call(self, images, training=None):
        features = self.halve(self.shifted(self.vit(self.flip(images, training=training))))
        return ops.sigmoid(self.out(self.hidden(features)) / self.temperature)


@pytest.mark.slow_to_compile
def test_a_subclass_in_mixed_precision_exports_from_any_backend(tmp_path):
    vit = backbone(lora_rank=2)
    exact, mixed = Tagger(vit), Tagger(vit.reconfigure(dtype="mixed_bfloat16"))
    expected = numpy(exact(IMAGES, training=False))
    mixed(IMAGES)
    mixed.set_weights(exact.get_weights())
    loaded = export.load(export.save(mixed, tmp_path / "a.onnx", class_names=NAMES).path)
    close(loaded.predict(IMAGES), expected, 1e-5)
    close([[p for _, p in sorted(row)] for row in loaded.classify(IMAGES)], expected, 1e-5)
    assert loaded.config.multi_label and loaded.class_names == NAMES
    assert mixed.vit.get_layer("block_0").compute_dtype == "bfloat16"


@converts_in_process
@pytest.mark.parametrize("name", ["a.onnx", "a.tflite", "a"])
def test_a_softmax_is_applied_once_and_augmentation_never(tmp_path, name):
    model = stacked(
        *(layers.RandomFlip(), layers.RandomRotation(0.3), layers.RandomContrast(0.5)),
        *(Patches(4), PatchEncoder(16), TransformerBlock(2, 24), layers.LayerNormalization()),
        *(layers.GlobalAveragePooling1D(), layers.Dropout(0.5), layers.Dense(8, "gelu")),
        layers.Dense(3, "softmax"),
    )
    done = export.save(model, tmp_path / name, class_names=NAMES, images=IMAGES)
    output = json.loads(done.description.read_text())["output"]
    assert output == {"name": "probabilities", "activation": None} and done.agreement == 1
    loaded, expected = export.load(done.path), numpy(model(IMAGES, training=False))
    close(loaded.predict(IMAGES), expected)
    for predictor in (loaded, Ensemble([loaded, loaded])):
        close([[p for _, p in sorted(row)] for row in predictor.classify(IMAGES)], expected)
    split = data.load(colour_folder(tmp_path / "photos", 2), validation_fraction=0).train
    theirs = evaluation.evaluate(model, split, class_names=NAMES)
    close(evaluation.evaluate(loaded, split).probabilities, theirs.probabilities, 1e-4)


@converts_in_process
def test_a_bare_dense_head_gives_outputs_and_no_probabilities(tmp_path, capsys):
    model = stacked(backbone(), layers.Dense(3))
    model.save(tmp_path / "a.keras")
    assert main(["export", str(tmp_path / "a.keras"), str(tmp_path / "a.onnx")]) == 0
    loaded, picture = export.load(tmp_path / "a.onnx"), photo(30, 50)
    close(loaded.predict([picture]), numpy(model(np.array([picture.resize((16, 16), 2)]))), 1e-4)
    for method in (loaded.classify, loaded.estimate, loaded.embed):
        with pytest.raises(ValueError, match="`predict` returns"):
            method(IMAGES)
    picture.save(tmp_path / "a.png")
    assert main(["predict", str(tmp_path / "a.onnx"), str(tmp_path / "a.png")]) == 1
    assert "ends in a softmax or a sigmoid" in capsys.readouterr().err


@converts_in_process
@pytest.mark.parametrize("name", ["a.onnx", pytest.param("a.tflite", marks=pytest.mark.slow)])
def test_several_outputs_come_back_as_the_model_gives_them(tmp_path, name):
    images = keras.Input((16, 16, 3))
    first, last = backbone(num_layers=2).feature_extractor([0, -1])(images)
    outputs = {"size": layers.Dense(1)(ops.mean(last, (1, 2))), "grid": first}
    model = keras.Model(images, outputs if name == "a.onnx" else list(outputs.values()))
    found = export.load(export.save(model, tmp_path / name).path).predict(IMAGES, 2)
    assert type(found) is type(model.output)
    keras.tree.map_structure(lambda x, y: close(x, numpy(y), 1e-4), found, model(IMAGES))


@converts_in_process
@pytest.mark.parametrize("name", ["a.onnx", pytest.param("a.tflite", marks=pytest.mark.slow)])
def test_int8_shrinks_a_model_with_its_own_head(tmp_path, name):
    vit = tiny(hidden_dim=128, mlp_dim=512, num_classes=0, num_layers=1)
    model = stacked(vit, layers.Dense(4, "softmax"))
    done = export.save(model, tmp_path / name, int8=True, images=pixels(8, seed=1))
    close(export.load(done.path).predict(IMAGES), numpy(model(IMAGES)), 0.05)
    assert done.path.stat().st_size < 1.5 * model.count_params()


@converts_in_process
def test_an_operation_that_a_format_lacks_is_named(tmp_path):
    model = stacked(layers.Resizing(8, 8, antialias=True), layers.Flatten())
    for name in ("a.onnx", "a.tflite"):
        with pytest.raises(ValueError, match="no operation for the model's ScaleAndTranslate"):
            export.save(model, tmp_path / name)


LOGITS = {"from_logits": True}
SPARSE = keras.losses.SparseCategoricalCrossentropy(**LOGITS)
HEADS = [
    (lambda: [layers.Dense(3)], None, "outputs", None),
    (lambda: [layers.Dense(3)], "sparse_categorical_crossentropy", "outputs", None),
    (lambda: [layers.Dense(3)], keras.losses.CategoricalCrossentropy(**LOGITS), "logits", False),
    (lambda: [layers.Dense(3)], keras.losses.BinaryFocalCrossentropy(**LOGITS), "logits", True),
    (lambda: [layers.Dense(3)], [SPARSE], "logits", False),
    (lambda: [layers.Dense(3)], CrossEntropy("sigmoid"), "logits", True),
    (lambda: [layers.Dense(2)], "mae", "estimates", False),
    (lambda: [layers.Dense(4, "sigmoid")], keras.losses.Huber(), "estimates", False),
    (lambda: [layers.Dense(1, "sigmoid"), layers.Dropout(0.1)], None, "probabilities", False),
    (lambda: [layers.Dense(2, "sigmoid", kernel_initializer="zeros")], None, "probabilities", True),
    (lambda: [keras.Sequential([layers.Dense(3), layers.Softmax()])], None, "probabilities", False),
    (lambda: [layers.Dense(3), layers.Lambda(lambda x: ops.sigmoid(x))], None, "probabilities", 1),
    (lambda: [layers.UnitNormalization()], None, "features", False),
]


@pytest.mark.any_backend
def test_the_meaning_of_a_head_follows_from_its_ending_and_its_loss():
    vit = backbone()
    for head, loss, name, is_multi_label in HEADS:
        meant = _custom_source(stacked(vit, *head(), loss=loss), None, None).meaning
        assert (meant.name, meant.config.multi_label) == (name, bool(is_multi_label))


@converts_in_process
def test_a_wrapped_vit_keeps_its_classes_its_crop_and_its_ranges(tmp_path):
    rule = {"crop_fraction": 1.3, "pixel_range": (0, 4095), "float_range": (0, 1)}
    vit = trained(tiny(class_names=NAMES, num_layers=1, interpolation="bicubic", **rule))
    model = keras.Sequential([layers.RandomFlip(), vit, layers.Softmax()])  # It was never called.
    picture = np.array(photo(30, 50))
    scans = [picture, picture.astype("uint16") * 16, picture / 255]
    loaded = export.load(export.save(model, tmp_path / "a.onnx", images=scans).path)
    for found, expected in zip(loaded.classify(scans), vit.classify(scans), strict=True):
        assert dict(found) == pytest.approx(dict(expected), abs=1e-5)
    close(loaded.predict(IMAGES), special.softmax(numpy(vit(IMAGES)), -1))


@pytest.mark.any_backend
def test_what_cannot_be_exported_is_refused_with_the_way_out(tmp_path):
    own, inputs = stacked(backbone(), layers.Dense(3)), [keras.Input((16, 16, 3), name="photo")]
    inputs.append(keras.Input((3,), name="age"))
    for model, options, message in [
        (own, {"format": "transformers"}, "model of your own. Export it as ONNX"),
        (own, {"merge_tokens": 2}, r"around `vit.reconfigure\(merge_tokens"),
        (own, {"class_names": ["a", "b"]}, r"has 2 names and the model returns \(None, 3\)"),
        (keras.Model(inputs, own(inputs[0]) + inputs[1]), {}, "takes photo, age"),
        (keras.Sequential([Patches(4)]), {}, "Give it a size"),
        (Tagger(backbone()), {}, "its own layers are untrained"),
    ]:
        with pytest.raises(ValueError, match=message):
            export.save(model, tmp_path / "a", **options)
    assert not list(tmp_path.iterdir())
