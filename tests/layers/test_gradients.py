"""The hand-arranged forms of each backend must have the gradients of the plain equations."""

import keras
import numpy as np
import pytest
from scipy import special

from keras_vit.models.weights import named_weights
from tests import reference
from tests.helpers import arrays, pixels, tiny, trained

WIDE = {"hidden_dim": 128, "mlp_dim": 136}  # The forms for a CPU change at this width.
MERGING = {"merge_tokens": 3, "num_layers": 3}


@pytest.mark.parametrize(
    "settings",
    [{}, MERGING, WIDE, WIDE | MERGING, WIDE | {"rematerialize": True}],
    ids=["narrow", "merging", "wide", "wide_merging", "rematerialised"],
)
def test_each_gradient_is_the_slope_of_the_equations(settings):
    model, image = trained(tiny(**settings)), pixels(1)
    if "hidden_dim" in settings:  # Keeps the softmaxes from saturating.
        for weight in (w for w in model.weights if w.name == "kernel"):
            weight.assign(weight / 3)
    before = arrays(model)
    model.compile(keras.optimizers.SGD(1.0))
    model.train_on_batch(image, np.array([1]))
    after = arrays(model)

    def loss(name, change):
        weights = before | {name: before[name] + change}
        return -special.log_softmax(reference.logits(image, weights, model.config)[0])[1]

    for name in named_weights(model):
        direction = np.random.default_rng(0).normal(size=before[name].shape)
        slope = (loss(name, 1e-6 * direction) - loss(name, -1e-6 * direction)) / 2e-6
        found = np.sum((before[name] - after[name]) * direction)
        assert found == pytest.approx(slope, rel=1e-3, abs=1e-4), name
