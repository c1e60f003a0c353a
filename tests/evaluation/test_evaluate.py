import dataclasses
import json

import keras
import numpy as np
import pytest
from scipy import special

from keras_vit import data, evaluation
from tests import reference
from tests.helpers import arrays, close, colour_folder, pixels, tiny, trained


def test_the_report_matches_numpy(tmp_path):
    names = [r"$\oops$", *"bcdefgh"]
    model, images, labels = trained(tiny(class_names=names)), pixels(61), np.arange(61) % 7
    logits = reference.logits(images, arrays(model), model.config)
    guesses, sureness = logits.argmax(axis=1), special.softmax(logits, axis=1).max(axis=1)
    ranks = (logits > logits[range(61), labels, None]).sum(axis=1)

    report = evaluation.evaluate(model, (images, labels), batch_size=16)
    assert (report.examples, report.accuracy) == (61, np.mean(ranks == 0))
    assert report.top5_accuracy == np.mean(ranks < 5)
    counts = [[sum((labels == a) & (guesses == b)) for b in range(8)] for a in range(8)]
    assert report.confusion_matrix.tolist() == counts
    assert [row["accuracy"] for row in report.per_class] == [
        np.mean(guesses[labels == c] == c) for c in range(7)
    ]
    worst = sorted(np.flatnonzero(ranks), key=lambda i: -sureness[i])[:48]
    assert list(report.mistakes) == worst
    close(list(report.mistakes.values()), images[worst], 0)
    report.save(tmp_path)
    assert json.loads((tmp_path / "evaluation.json").read_text())["per_class"] == report.per_class


def brightest_channel(activation):
    head = keras.layers.Dense(3, activation, kernel_initializer=keras.initializers.Identity(0.01))
    return keras.Sequential([keras.Input((8, 8, 3)), keras.layers.GlobalAveragePooling2D(), head])


def test_any_keras_classifier_is_matched_by_name(tmp_path):
    split, names = data.load(colour_folder(tmp_path, 3)).train, ["red", "green", "blue"]
    logits, chances = (
        evaluation.evaluate(brightest_channel(activation), split, class_names=names)
        for activation in (None, "softmax")
    )
    assert logits.accuracy == chances.accuracy == 1 and not logits.mistakes
    close(logits.confidence, chances.confidence)
    assert logits.plot_mistakes().axes[0].get_title() == "No mistakes"
    wrong = evaluation.evaluate(brightest_channel(None), split, class_names=names[::-1])
    index, title = next(iter(wrong.mistakes)), wrong.plot_mistakes().axes[0].get_title()
    assert wrong.files[index].endswith(f"{split.class_names[split.labels[index]]}/{index % 3}.jpg")
    assert title.endswith(f"\n{index % 3}.jpg")


@pytest.mark.any_backend
def test_a_mismatch_or_no_labels_is_an_error(tmp_path):
    split = data.load(colour_folder(tmp_path, 1)).train
    with pytest.raises(ValueError, match="classes that the model does not"):
        evaluation.evaluate(trained(tiny(class_names=list("abc"))), split)
    with pytest.raises(ValueError, match="5 unnamed classes and the data has 3"):
        evaluation.evaluate(trained(tiny(num_classes=5)), split)
    with pytest.raises(ValueError, match="no labels"):
        evaluation.evaluate(trained(tiny()), pixels())


def area_under_precision_and_recall(truth, scores):
    area = recalled = 0
    for threshold in sorted(set(scores), reverse=True):
        chosen = truth[scores >= threshold]
        area += (chosen.sum() / truth.sum() - recalled) * chosen.mean()
        recalled = chosen.sum() / truth.sum()
    return area


@pytest.mark.any_backend
def test_several_labels_match_numpy(tmp_path):
    model, images = trained(tiny(class_names=list("abcd"), multi_label=True)), pixels(40)
    truth = np.random.default_rng(0).random((40, 4)) < [0.6, 0.3, 0.5, 0]
    chances = special.expit(reference.logits(images, arrays(model), model.config))
    report = evaluation.evaluate(model, (images, truth.astype("float32")), batch_size=16)
    close(report.probabilities, chances)
    assert report.examples == 40 and (report.labels == truth).all()

    chances = np.clip(truth * 0.3 + np.random.default_rng(1).random((40, 4)) * 0.7, 0, 1).round(1)
    report = dataclasses.replace(report, probabilities=chances)  # Good guesses, with many ties.
    said = chances > 0.5
    assert report.accuracy == np.mean(
        [list(a) == list(b) for a, b in zip(said, truth, strict=True)]
    )
    areas = [area_under_precision_and_recall(truth[:, c], chances[:, c]) for c in range(3)]
    assert report.mean_average_precision == pytest.approx(np.mean(areas))
    for c, row in enumerate(report.per_class[:3]):
        precision, recall = truth[said[:, c], c].mean(), said[truth[:, c], c].mean()
        f1 = 2 / (1 / precision + 1 / recall)
        expected = ["abc"[c], truth[:, c].sum(), precision, recall, f1, areas[c]]
        assert list(row.values()) == pytest.approx(expected)
    assert (report.per_class[3]["recall"], report.per_class[3]["precision"]) == (None, 0)
    report.save(tmp_path)
    assert json.loads((tmp_path / "evaluation.json").read_text())["per_class"] == report.per_class


@pytest.mark.any_backend
def test_several_labels_and_other_models():
    truth = np.array([[1, 1, 0], [0, 0, 1]])
    split = np.tile(truth[:, None, None] * 250, (1, 8, 8, 1)), truth
    for activation in (None, "sigmoid"):
        report = evaluation.evaluate(brightest_channel(activation), split)
        close(report.probabilities, special.expit(2.5 * truth))
    single = evaluation.evaluate(trained(tiny(multi_label=True)), (pixels(), [2, 0]))
    assert single.labels.tolist() == [[False, False, True], [True, False, False]]
    with pytest.raises(ValueError, match="the model picks one class"):
        evaluation.evaluate(trained(tiny()), split)
    with pytest.raises(ValueError, match="4 outputs, but the labels have 3"):
        evaluation.evaluate(trained(tiny(num_classes=4, multi_label=True)), split)
    with pytest.raises(ValueError, match="one label for each image"):
        evaluation.few_shot(brightest_channel(None), split, split, shots=1)


def test_a_plain_model_with_one_logit_is_read_as_a_sigmoid():
    layers = [keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((16, 16, 3)), *layers])
    layers[1].set_weights([np.ones((3, 1)), np.array([-300.0])])
    images = np.stack([np.full((16, 16, 3), level, "uint8") for level in (0, 255)])
    assert evaluation.evaluate(model, (images, np.array([0, 1]))).accuracy == 1


def test_batches_that_name_their_classes_are_matched_by_name():
    class Batches(keras.utils.PyDataset):
        num_batches, class_indices = 1, {"cat": 0, "dog": 1}

        def __getitem__(self, index):
            return pixels(3), np.array([0, 0, 1])

    report = evaluation.evaluate(trained(tiny(class_names=["dog", "cat"])), Batches())
    assert report.labels.tolist() == [1, 1, 0]


def test_many_classes_are_drawn_as_their_commonest_confusions():
    labels = np.array([*range(10_000), 7, 7, 7, 5, 5])
    said = np.array([*range(10_000), 3, 3, 3, 9, 9])
    report = evaluation.Report(list(map(str, range(10_000))), labels, said[:, None], said, {})
    [ax] = report.plot_confusion().axes
    assert [label.get_text() for label in ax.get_yticklabels()] == ["7 → 3", "5 → 9"]
    assert [bar.get_width() for bar in ax.patches] == [3, 2]
