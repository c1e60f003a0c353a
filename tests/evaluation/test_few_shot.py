import sys

import keras
import numpy as np
import pytest

from keras_vit import data, evaluation
from keras_vit.inference import outputs_for_batches
from tests import reference
from tests.helpers import arrays, colour_folder, pixels, tiny, trained


def by_least_squares(train, labels, test, l2):
    """Ridge regression as ordinary least squares, with a row for each weight's penalty."""
    scaled = [(x - train.mean(0)) / (train.std(0) + 1e-5) for x in (train, test)]
    x, unseen = (np.hstack([part, np.full((len(part), 1), 100)]) for part in scaled)
    rows = np.vstack([x, l2**0.5 * np.eye(x.shape[1])])
    targets = np.vstack([2 * np.eye(3)[labels] - 1, np.zeros((x.shape[1], 3))])
    return (unseen @ np.linalg.lstsq(rows, targets)[0]).argmax(axis=1)


@pytest.mark.parametrize(("shots", "l2"), [(2, 1024), (8, 1.0)], ids=["few_rows", "many_rows"])
@pytest.mark.any_backend
def test_predictions_match_least_squares_on_the_pre_logits(shots, l2):
    model, labels = trained(tiny(pre_logits_dim=12, num_classes=7)), np.arange(3 * shots) % 3
    train, test, w = pixels(3 * shots), pixels(60, seed=1), arrays(model)

    def features(images):
        pooled = np.array([reference.features(image, w, model.config) for image in images])
        return np.tanh(reference.dense(pooled, w, "pre_logits"))

    expected = by_least_squares(features(train), labels, features(test), l2)
    assert len(set(expected)) == 3
    assert evaluation.few_shot(model, (train, labels), (test, expected), shots, l2=l2) == 1


@pytest.mark.any_backend
def test_an_efficientnet_stands_beside_a_vit(tmp_path):
    cnn = keras.applications.EfficientNetB0(weights=None, input_shape=(32, 32, 3), classes=5)
    pooled = keras.layers.GlobalAveragePooling2D()(cnn.get_layer("stem_activation").output)
    cnn = keras.Model(cnn.input, keras.layers.Dense(5, "softmax")(pooled))
    train = data.load(colour_folder(tmp_path / "train", 4)).train
    test = data.load(colour_folder(tmp_path / "test", 4, ["red"])).train  # Its label 0 is red.
    assert evaluation.few_shot(cnn, train, test, shots=2) == 1


@pytest.mark.any_backend
class TestTable:
    model = keras.Sequential([keras.Input((28, 28, 1)), keras.layers.Flatten()])

    def test_one_pass_of_features_serves_every_entry(self, monkeypatch):
        sample, passes, outputs = data.load(), [], outputs_for_batches
        monkeypatch.setattr(
            sys.modules["keras_vit.evaluation.few_shot"],
            "outputs_for_batches",
            lambda *a: passes.append(a) or outputs(*a),
        )
        table = evaluation.few_shot_table(self.model, sample.train, sample.test, [1, 25])
        assert len(passes) == 2 and len(set(table[1])) == 3
        assert 0.3 < table[1].mean() < table[25].min()
        assert evaluation.few_shot(self.model, sample.train, sample.test, 1) == table[1].mean()

    def test_too_few_images_and_unknown_classes_are_named(self):
        train, test = data.load().validation, data.load().test
        with pytest.raises(ValueError, match="'T-shirt/top' has 10"):
            evaluation.few_shot(self.model, train, test, shots=11)
        with pytest.raises(ValueError, match="class 'Bag', which the training split lacks"):
            evaluation.few_shot(self.model, train.subset(train.labels != 8), test)
