"""What must hold in a fresh process: saved models travel, and imports stay light."""

import json

import keras
import pytest

from tests.helpers import close, pixels, python, tiny

CONTINUE = """
import json, sys
import keras, numpy as np
import keras_vit
model = keras.models.load_model(sys.argv[1])
images = np.array(json.loads(sys.argv[2]), "uint8")
found = {"backend": keras.config.backend(), "names": model.class_names}
assert model.jit_compile == (found["backend"] == "jax")
found["logits"] = model.predict(images, verbose=0).tolist()
model.fit(images, np.arange(3), epochs=2, shuffle=False, verbose=0)
found["later"] = model.predict(images, verbose=0).tolist()
print(json.dumps(found))
"""


@pytest.mark.parametrize("other", sorted({"jax", "tensorflow", "torch"} - {keras.config.backend()}))
@pytest.mark.slow_to_compile
def test_a_saved_model_continues_training_on_another_backend(other, tmp_path):
    model, images = tiny(class_names=["cat", "chien", "鳥"], num_layers=1), pixels(3)
    model.compile()
    model.fit(images, keras.ops.arange(3), epochs=3, shuffle=False, verbose=0)
    model.save(tmp_path / "model.keras")
    done = python(CONTINUE, tmp_path / "model.keras", json.dumps(images.tolist()), backend=other)
    found = json.loads(done.stdout)
    assert "Warning" not in done.stderr
    assert (found["backend"], found["names"]) == (other, ["cat", "chien", "鳥"])
    close(found["logits"], model.predict(images, verbose=0))
    model.fit(images, keras.ops.arange(3), epochs=2, shuffle=False, verbose=0)
    close(found["later"], model.predict(images, verbose=0), 1e-4)


WITHOUT = """
import sys
for name in sys.argv[1:]:
    sys.modules[name] = None
import numpy as np
from keras_vit import ViT, data, evaluation, training
model = ViT.from_preset("tests/checkpoints/files/timm_vit", image_size=16)
print(len(model.classify(data.read_image(np.zeros((20, 30), "uint8")))[0]))
try:
    data.prepare(data.load().train, model)
except ImportError as error:
    print(error)
"""


@pytest.mark.skipif(keras.config.backend() == "tensorflow", reason="TensorFlow is the backend")
def test_classify_needs_no_tensorflow_tfds_or_matplotlib():
    lines = python(WITHOUT, "tensorflow", "tensorflow_datasets", "matplotlib").stdout.splitlines()
    assert lines[0] == "5" and "pip install tensorflow" in lines[1]


HIDES_GPUS = """
import tensorflow as tf
tf.config.set_visible_devices = lambda *arguments: print(arguments)
import keras_vit
keras_vit.data.prepare(keras_vit.data.load().test, keras_vit.ViTConfig(num_classes=10))
"""


@pytest.mark.skipif(keras.config.backend() != "jax", reason="One backend shows it")
def test_tensorflow_is_kept_off_the_gpu():
    assert python(HIDES_GPUS).stdout == "([], 'GPU')\n"
