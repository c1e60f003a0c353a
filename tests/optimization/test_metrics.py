"""Keras's classification metrics and named losses, on each kind of head."""

import keras
import numpy as np
import pytest
from keras import metrics
from scipy import special, stats

from tests import reference
from tests.helpers import arrays, pixels, tiny, trained

IMAGES, WEIGHTS = pixels(24), np.linspace(0.5, 2, 24, dtype="float32")
CLASSES = np.random.default_rng(0).integers(0, 3, 24)
TAGS = np.random.default_rng(1).integers(0, 2, (24, 3))


def with_logits(**settings):
    """Returns a model whose logits lie on both sides of zero, and those logits."""
    model = trained(tiny(num_layers=1, **settings))
    logits = reference.logits(IMAGES, arrays(model), model.config)
    head = model.get_layer("head")
    kernel, bias = head.get_weights()
    head.set_weights([kernel / logits.std(0), (bias - logits.mean(0)) / logits.std(0)])
    return model, (logits - logits.mean(0)) / logits.std(0)


def auc(truth, scores):
    positives, negatives = scores[truth == 1], scores[truth == 0]
    return stats.mannwhitneyu(positives, negatives).statistic / positives.size / negatives.size


def counted(truth, chances):
    """What each metric with a threshold should give, worked out from its definition."""
    truth, chances = truth.ravel() == 1, chances.ravel()
    said = chances > 0.5
    hits, false_alarms, misses = (truth & said).sum(), (~truth & said).sum(), (truth & ~said).sum()
    cuts = chances[:, None] >= chances
    recall, specificity = cuts[truth].mean(0), 1 - cuts[~truth].mean(0)
    precision, fine = cuts[truth].sum(0) / cuts.sum(0), {"num_thresholds": 5000}
    return [
        (metrics.TruePositives(), hits),
        (metrics.FalsePositives(), false_alarms),
        (metrics.FalseNegatives(), misses),
        (metrics.TrueNegatives(), (~truth & ~said).sum()),
        ("precision", hits / said.sum()),
        (metrics.Recall(), hits / truth.sum()),
        (metrics.AUC(**fine), auc(truth, chances)),
        (metrics.binary_accuracy, np.mean(truth == said)),
        (metrics.BinaryIoU([1]), hits / (hits + false_alarms + misses)),
        (metrics.PrecisionAtRecall(0.51, **fine), precision[recall >= 0.51].max()),
        (metrics.RecallAtPrecision(0.21, **fine), recall[precision >= 0.21].max()),
        (metrics.SensitivityAtSpecificity(0.51, **fine), recall[specificity >= 0.51].max()),
        (metrics.SpecificityAtSensitivity(0.51, **fine), specificity[recall >= 0.51].max()),
    ]


def check(model, labels, pairs):
    given = [metric for metric, _ in pairs]
    model.compile(metrics=given)
    found = model.evaluate(IMAGES, labels, verbose=0, return_dict=True)
    names = [
        getattr(metric, "name", None) or getattr(metric, "__name__", metric) for metric in given
    ]
    expected = dict(zip(names, (value for _, value in pairs), strict=True))
    assert {name: float(found[name]) for name in names} == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize(
    "form", ["indices", pytest.param("one_hot", marks=pytest.mark.any_backend)]
)
def test_metrics_of_a_softmax(form):
    model, logits = with_logits()
    chances, one_hot, said = special.softmax(logits, 1), np.eye(3)[CLASSES], logits.argmax(1)
    right, entropy = np.mean(said == CLASSES), -np.log(chances[one_hot == 1]).mean()
    both, either = (f(np.eye(3)[said], one_hot).sum(0) for f in (np.minimum, np.maximum))
    pairs = [
        *counted(one_hot, chances),
        *((name, right) for name in ("acc", "categorical_accuracy", "sparse_categorical_accuracy")),
        (metrics.Accuracy(), right),
        (metrics.TopKCategoricalAccuracy(2), np.mean(logits.argmin(1) != CLASSES)),
        (metrics.SparseTopKCategoricalAccuracy(2), np.mean(logits.argmin(1) != CLASSES)),
        ("categorical_crossentropy", entropy),
        ("sparse_categorical_crossentropy", entropy),
        (metrics.KLDivergence(), entropy),
        (metrics.F1Score("macro"), np.mean(2 * both / (both + either))),
        (metrics.MeanIoU(3), np.mean(both / either)),
        (metrics.OneHotMeanIoU(3), np.mean(both / either)),
        (metrics.Hinge(), np.maximum(1 - (2 * one_hot - 1) * logits, 0).mean()),
    ]
    check(model, CLASSES if form == "indices" else one_hot, pairs)


@pytest.mark.any_backend
@pytest.mark.parametrize("head", ["one_output", "two_classes", "several_labels"])
def test_metrics_of_yes_and_no(head):
    outputs = {"one_output": 1, "two_classes": 2, "several_labels": 3}[head]
    model, logits = with_logits(num_classes=outputs, multi_label=outputs == 3)
    truth = TAGS if outputs == 3 else TAGS[:, 0]
    chances = special.softmax(logits, 1)[:, 1] if outputs == 2 else special.expit(logits)
    pairs, said = counted(truth, chances), chances.reshape(truth.shape) > 0.5
    if outputs != 2:
        f1 = 2 * (said & (truth == 1)).sum() / (said.sum() + truth.sum())
        pairs.append((metrics.F1Score("micro"), f1))
    if outputs != 3:
        pairs.append(("sparse_categorical_accuracy", np.mean(said == truth)))
    check(model, truth, pairs)


@pytest.mark.any_backend
def test_metrics_that_were_told_of_logits_keep_them():
    model, logits = with_logits(num_classes=1)
    truth = TAGS[:, :1]
    pairs = [
        (metrics.Recall(thresholds=0), np.mean(logits[truth == 1] > 0)),
        (metrics.AUC(5000, from_logits=True), auc(truth, logits)),
        (metrics.MeanAbsoluteError(), np.abs(logits - truth).mean()),
    ]
    check(model, truth, pairs)


def test_a_weighted_metric_trains_is_watched_and_is_saved(tmp_path):
    model, logits = with_logits(multi_label=True)
    model.compile(keras.optimizers.SGD(0.0), weighted_metrics={"head": ["recall"]})
    stop = keras.callbacks.EarlyStopping("recall")
    history = model.fit(IMAGES, TAGS, sample_weight=WEIGHTS, epochs=9, callbacks=stop, verbose=0)
    weights = WEIGHTS[:, None] * TAGS
    expected = pytest.approx((weights * (logits > 0)).sum() / weights.sum(), abs=1e-5)
    assert history.history["recall"] == [expected] * 2
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert loaded.evaluate(IMAGES, TAGS, sample_weight=WEIGHTS, verbose=0)[1] == expected


@pytest.mark.any_backend
class TestLossesAndHeads:
    @pytest.mark.parametrize(
        ("loss", "head", "message"),
        [
            ("sparse_categorical_crossentropy", {"num_classes": 1}, "always 1"),
            ("categorical_crossentropy", {"num_classes": 1}, "always 1"),
            ("categorical_focal_crossentropy", {"num_classes": 1}, "always 1"),
            *((name, {}, "expects probabilities") for name in ("kld", "dice", "tversky")),
            ("categorical_generalized_cross_entropy", {}, "expects probabilities"),
            ("categorical_crossentropy", {"multi_label": True}, "picks one class"),
            ("categorical_focal_crossentropy", {"multi_label": True}, "picks one class"),
            ("poisson", {"num_classes": 1}, "may be negative"),
            *(
                (name, {}, "leave `loss` out")
                for name in ("categorical_crossentropy", "mse", "hinge")
            ),
            ("bce", {"num_classes": 1}, "label 2 is outside the range"),
        ],
    )
    def test_a_pairing_that_cannot_work_is_refused(self, loss, head, message):
        model = tiny(num_layers=1, **head)
        with pytest.raises(ValueError, match=message):
            model.compile(loss=loss)
            model.evaluate(IMAGES, CLASSES, verbose=0)

    def test_crossentropy_follows_the_head(self):
        model, logits = with_logits(num_classes=1, multi_label=True)
        model.compile(loss="crossentropy")
        expected = -special.log_expit(logits * (2 * TAGS[:, :1] - 1)).mean()
        assert model.evaluate(IMAGES, TAGS[:, :1], verbose=0)[0] == pytest.approx(expected, 1e-4)

    def test_a_metric_of_one_class_is_refused_for_several_labels(self):
        with pytest.raises(ValueError, match="expects one class for each image"):
            tiny(num_layers=1, multi_label=True).compile(metrics=["categorical_accuracy"])


@pytest.mark.any_backend
def test_a_binary_loss_does_not_make_a_softmax_take_several_labels():
    model = tiny(num_layers=1)
    model.compile(loss="binary_crossentropy")
    with pytest.raises(ValueError, match="`multi_label=True`"):
        model.evaluate(IMAGES, TAGS, verbose=0)


def test_the_default_metric_and_keras_iou_apply_sample_weights():
    model, logits = with_logits()
    model.compile()
    found = model.evaluate(IMAGES, CLASSES, sample_weight=WEIGHTS, verbose=0)[1]
    assert found == pytest.approx(np.average(logits.argmax(1) == CLASSES, weights=WEIGHTS))

    model.compile(weighted_metrics=[iou := metrics.IoU(3, [1])])
    model.evaluate(IMAGES, CLASSES, sample_weight=WEIGHTS, verbose=0)
    truth, predicted = CLASSES == 1, logits.argmax(1) == 1
    expected = WEIGHTS[truth & predicted].sum() / WEIGHTS[truth | predicted].sum()
    assert float(iou.result()) == pytest.approx(expected, abs=1e-5)


def test_keras_iou_counts_past_two_billion_pixels():
    model = tiny(num_layers=1, num_classes=2, task="segmentation")  # It predicts class 0.
    model.compile(weighted_metrics=[metrics.IoU(2, [0], name="iou")])
    masks = np.zeros((4, 16, 16), "uint8")
    masks[:, :4] = 1
    options = {"sample_weight": np.full(4, 2.0**22, "float32"), "verbose": 0}  # As many images.
    assert model.evaluate(IMAGES[:4], masks, 1, **options)[1] == pytest.approx(0.75)
