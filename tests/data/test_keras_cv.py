import keras
import numpy as np
import pytest
from scipy import special

from keras_vit import data
from tests import reference
from tests.helpers import arrays, pixels, tiny, trained

if tuple(map(int, keras.__version__.split(".")[:2])) >= (3, 16):
    pytest.skip("KerasCV needs an older Keras: `make test-oldest`", allow_module_level=True)


def test_keras_cv_layers_augment():
    import keras_cv

    steps = [keras_cv.layers.Solarization((0, 255), threshold_factor=(128, 128))]
    images = pixels(4)
    batches = data.prepare((images, np.arange(4) % 3), tiny(), 4, training=True, augment=steps)
    [(found, *_)] = batches.as_numpy_iterator()
    expected = np.where(images < 128, images, 255 - images)
    assert sorted(map(bytes, np.round(found).astype("uint8"))) == sorted(map(bytes, expected))


def test_a_model_trains_on_keras_cvs_random_layers():
    import keras_cv

    steps = [keras_cv.layers.RandomCutout(0.5, 0.5, seed=0), keras_cv.layers.GridMask(seed=0)]
    model, source = trained(tiny(num_layers=1)), (pixels(4), np.arange(4) % 3)
    model.compile()
    batches = data.prepare(source, model, 4, training=True, augment=steps).cache()
    [(images, labels)] = batches.as_numpy_iterator()
    assert np.mean(images == 0) > 0.1
    chances = special.log_softmax(reference.logits(images, arrays(model), model.config), axis=1)
    loss = -chances[range(4), labels].mean()
    assert model.fit(batches, verbose=0).history["loss"] == [pytest.approx(loss, 1e-4)]
