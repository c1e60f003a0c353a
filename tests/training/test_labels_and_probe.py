"""Several labels for an image, class weights, and the linear probe."""

import keras
import numpy as np
import pytest
import torch

from keras_vit import ViT, data, training
from keras_vit.backend import replicas
from keras_vit.models.weights import named_weights
from tests import reference
from tests.helpers import array_split, arrays, close, colour_folder, pixels, tiny, trained


def test_class_weights_match_pytorchs_losses():
    logits = np.random.default_rng(0).normal(size=(4, 3)).astype("float32")
    weights, several, one = [0.5, 3.0, 1.0], (logits[::-1] > 0).astype("float32"), np.arange(4) % 3
    peer, tensor = torch.nn.functional, torch.tensor
    expected = peer.cross_entropy(tensor(logits), tensor(one), tensor(weights), reduction="sum")
    close(training.CrossEntropy(class_weights={0: 0.5, 1: 3})(one, logits), expected / 4)
    expected = peer.binary_cross_entropy_with_logits(
        tensor(logits), tensor(several), pos_weight=tensor(weights), reduction="sum"
    )
    close(training.CrossEntropy("sigmoid", class_weights=weights)(several, logits), expected / 4)


def test_several_labels_have_a_sigmoid_each():
    model, images = trained(tiny(class_names=["a", "b", "c"], multi_label=True)), pixels(4)
    logits = reference.logits(images, arrays(model), model.config)
    chances, labels = 1 / (1 + np.exp(-logits)), (logits > 0).astype("float32")
    labels[0, 1] = 1 - labels[0, 1]
    model.compile()
    loss = -np.log(np.where(labels, chances, 1 - chances)).sum(axis=1).mean()
    close(model.evaluate(images, labels, verbose=0), [loss, 0.75])
    close([dict(model.classify(images[0])[0])[name] for name in "abc"], chances[0])
    with pytest.raises(ValueError, match="class_weights="):
        model.fit(images, labels, class_weight={0: 2.0})


@pytest.mark.any_backend
def test_a_run_learns_several_labels_matched_by_name(tmp_path):
    labels = np.array([[i & 1, i >> 1 & 1, i >> 2 & 1] for i in range(32)], "float32")
    images = np.tile(255 * labels[:, None, None], (1, 16, 16, 1)).astype("uint8")
    names = ["red", "green", "blue"]
    split = array_split(images, labels, names)
    dataset = data.Dataset("mixtures", names, split, test=split)
    options = {"epochs": 25, "learning_rate": 0.01, "balance_classes": True, "verbose": 0}
    model = tiny(class_names=sorted(names), num_layers=1)
    assert training.train(model, dataset, output=tmp_path, **options).metrics["test_accuracy"] == 1
    yellow = dict(ViT.from_preset(tmp_path).classify(images[3])[0])
    assert min(yellow["red"], yellow["green"]) > 0.5 > yellow["blue"]


@pytest.mark.any_backend
def test_a_run_weighs_rare_classes_up():
    model, images = trained(tiny(class_names=["b", "a"])), pixels(4)
    split = array_split(images, np.array([0, 0, 0, 1]), ["a", "b"])
    logits = reference.logits(images, arrays(model), model.config)
    losses = np.log(np.exp(logits).sum(1)) - logits[range(4), [1, 1, 1, 0]]
    options = {"epochs": 1, "balance_classes": True, "augment": [], "verbose": 0}
    run = training.train(model, data.Dataset("skewed", ["a", "b"], split), **options)
    close(run.history["loss"], [(losses[:3].mean() + losses[3]) / 2])


@pytest.mark.any_backend
@pytest.mark.usefixtures("cache")
def test_a_linear_probe_computes_each_feature_once_and_trains_only_the_head(tmp_path, monkeypatch):
    colours = data.load(colour_folder(tmp_path / "photos", 10))
    model = trained(tiny(num_layers=1)).reconfigure(class_names=colours.class_names)
    before, seen, forward = arrays(model), [], replicas.forward
    monkeypatch.setattr(replicas, "forward", lambda *a: seen.append(len(a[1])) or forward(*a))
    options = {"calibrate": False, "verbose": 0}
    run = training.train(model, colours, "linear_probe", tmp_path / "run", **options)
    assert seen == [16, 11, 3, 3, 3]  # The last are for the report, and the picture of predictions.
    assert not list((tmp_path / "run").rglob("probe"))

    saved = keras.models.load_model(tmp_path / "run" / "model.keras")
    changed = {name for name, after in arrays(saved).items() if (after != before[name]).any()}
    assert changed == {"head/kernel", "head/bias"}
    found = run.model.evaluate(data.prepare(colours.validation, model), verbose=0)
    close(found, [run.metrics["validation_loss"], 1.0], 1e-4)


@pytest.mark.any_backend
def test_a_resnet_does_not_ignore_lora():
    with pytest.raises((TypeError, ValueError), match="lora_rank"):
        training.train("bit_r50x1", recipe="finetune_lora", load_weights=False)


@pytest.mark.any_backend
def test_a_model_for_several_labels_trains_on_class_folders(tmp_path):
    model, photos = tiny(num_layers=1, multi_label=True), colour_folder(tmp_path / "photos")
    training.train(model, photos, output=tmp_path / "run", epochs=1, verbose=0)
    assert (tmp_path / "run" / "predictions.png").exists()


@pytest.mark.any_backend
@pytest.mark.parametrize("changed", ["block_1/attention/query_lora/up", "head/kernel"])
def test_a_run_tells_cheap_fine_tunes_of_one_model_apart(changed, tmp_path, blank_pictures):
    model, photos = tiny(lora_rank=2, frozen_blocks=1), colour_folder(tmp_path / "photos")
    options = {"output": tmp_path / "run", "epochs": 1, "verbose": 0}
    model.save(start := tmp_path / "a.keras")
    training.train(start, photos, **options)
    weight = named_weights(model)[changed]
    weight.assign(weight + 1)
    model.save(start)
    with pytest.raises(ValueError, match="model.starting_weights: was"):
        training.train(start, photos, **options)


def test_training_accuracy_counts_each_image_once(blank_pictures):
    split = array_split(pixels(5), np.array([0, 0, 0, 1, 1]), ["a", "b"])
    model = tiny(num_layers=1, class_names=["a", "b"])
    model.get_layer("head").bias.assign([1.0, 0.0])
    options = {"epochs": 1, "batch_size": 4, "learning_rate": 1e-9, "verbose": 0}
    run = training.train(model, data.Dataset("five", ["a", "b"], split), **options)
    assert run.history["accuracy"] == [pytest.approx(0.6)]
