"""The probe's solver, against scikit-learn and PyTorch."""

import numpy as np
import pytest
import torch
from scipy import special
from sklearn import linear_model

from keras_vit.training import linear_head
from keras_vit.training.linear_head import Examples, Objective
from tests.helpers import close

pytestmark = pytest.mark.any_backend
ONES, BLANK = np.ones(3, "float32"), np.zeros((8, 3), "float32")


def problem(count=200, noise=1.0, seed=0):
    """Returns standardised features, and noisy outputs of a linear model of them."""
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(count, 8))
    features = ((features - features.mean(0)) / features.std(0)).astype("float32")
    kernel = np.random.default_rng(1).normal(size=(8, 3)).astype("float32")
    return features, features @ kernel + noise * rng.normal(size=(count, 3)), kernel


def fit(features, labels, objective, prior=BLANK, weights=None):
    weights = np.ones(len(labels), "float32") if weights is None else weights
    folds = np.arange(len(labels)) % 5
    return linear_head.fit(Examples(features, labels, weights), objective, folds, prior)


@pytest.mark.parametrize("kind", ["softmax", "sigmoid", "squared"])
def test_at_one_penalty_it_is_scikit_learns_model_but_for_a_temperature(kind, monkeypatch):
    monkeypatch.setattr(linear_head, "_PENALTIES", np.array([4.0]))
    monkeypatch.setattr(linear_head, "_CHUNK", 64)
    features, outputs, _ = problem()
    weights = np.linspace(0.5, 2, len(features), dtype="float32")
    logistic = linear_model.LogisticRegression(C=1 / 4, tol=1e-8)
    if kind == "softmax":
        labels = outputs.argmax(1)
        expected = logistic.fit(features, labels, weights).decision_function(features)
    elif kind == "sigmoid":
        labels = (outputs > 1).astype("float32")
        columns = [logistic.fit(features, y, weights).decision_function(features) for y in labels.T]
        expected = np.transpose(columns)
    else:
        labels = outputs
        expected = linear_model.Ridge(4).fit(features, labels, weights).predict(features)
    shifted = 50 * features + 7  # Neither the features' scale nor their mean matters.
    found = fit(shifted, labels, Objective(kind, ONES), weights=weights)(shifted)
    scale = 1 if kind == "squared" else np.linalg.norm(found) / np.linalg.norm(expected)
    close(found / scale, expected, 0.05)


@pytest.mark.parametrize("penalty", [0.01, 1000])
def test_at_any_penalty_it_is_as_confident_as_it_is_right(penalty, monkeypatch):
    monkeypatch.setattr(linear_head, "_PENALTIES", np.array([penalty]))
    (features, outputs, _), (new, truth, _) = problem(1000, 2), problem(4000, 2, seed=3)
    probs = special.softmax(fit(features, outputs.argmax(1), Objective("softmax", ONES))(new), 1)
    accuracy = np.mean(probs.argmax(1) == truth.argmax(1))
    assert probs.max(1).mean() == pytest.approx(accuracy, abs=0.05)


@pytest.mark.parametrize("kind", ["softmax", "sigmoid"])
def test_class_weights_and_smoothing_are_pytorchs(kind):
    logits = torch.tensor(problem(6)[1], requires_grad=True)
    labels, weights = np.arange(6) % 3, np.array([0.5, 3, 1])
    targets, peer = torch.tensor(np.eye(3)[labels] * 0.9 + 0.1 / 3), torch.nn.functional
    if kind == "softmax":
        losses = peer.cross_entropy(logits, targets, torch.tensor(weights), reduction="none")
    else:
        options = {"pos_weight": torch.tensor(weights), "reduction": "none"}
        losses = peer.binary_cross_entropy_with_logits(logits, targets, **options).sum(1)
    losses.sum().backward()
    found = Objective(kind, weights, 0.1)(logits.detach().numpy(), labels)
    close(found[0], losses.detach().numpy())
    close(found[1], logits.grad.numpy())


def test_the_penalty_follows_the_noise():
    features, outputs, _ = problem(noise=0)
    noise = np.random.default_rng(2).integers(0, 3, len(features))
    objective = Objective("softmax", ONES)
    assert np.abs(fit(features, noise, objective).kernel).max() < 0.1
    assert np.abs(fit(features, outputs.argmax(1), objective).kernel).max() > 2


def test_a_prior_helps_with_few_images_and_a_wrong_one_does_no_harm():
    (features, outputs, kernel), (new, truth, _) = problem(9, 0), problem(1000, 0, seed=3)

    def accuracy(prior):
        head = fit(features, outputs.argmax(1), Objective("softmax", ONES), prior)
        return np.mean(head(new).argmax(1) == truth.argmax(1))

    assert accuracy(3 * kernel) > 0.85 > accuracy(BLANK) + 0.1
    assert accuracy(-3 * kernel) == pytest.approx(accuracy(BLANK), abs=0.01)


@pytest.mark.parametrize("count", [1, 2, 5])
def test_constant_features_and_an_absent_class_give_finite_weights(count):
    head = fit(np.ones((count, 8), "float32"), np.arange(count) % 2, Objective("softmax", ONES))
    assert np.isfinite(head.kernel).all() and head.bias.argmin() == 2 - (count == 1)
