"""Anomalies from normal images alone, and a classifier's "none of these"."""

import json

import keras
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy import ndimage, spatial
from sklearn import covariance, metrics

from keras_vit import ViT, data, evaluation, export, training
from keras_vit.models import AnomalyStatistics, anomaly_statistics
from keras_vit.tasks import threshold_of
from keras_vit.training import anomalies
from tests.helpers import close, colour_folder, numpy, pixels, tiny, trained
from tests.scenes import save
from tests.test_cli import call


def part(seed, is_defective=False):
    """Returns a grey texture, perhaps with a red spot, and its mask."""
    rng, mask = np.random.default_rng(seed), np.zeros((32, 48), "uint8")
    texture = Image.fromarray(rng.integers(100, 156, (8, 12), "uint8")).resize((48, 32))
    image = np.dstack([np.array(texture)] * 3)
    if is_defective:
        top, left = rng.integers(0, 24, 2)
        image[top : top + 8, left : left + 8], mask[top : top + 8, left : left + 8] = (
            (255, 0, 0),
            255,
        )
    return image, mask


def mvtec(root, count=12):
    for index in range(count):
        save(root / f"train/good/{index:03}.png", part(index)[0])
    for index in range(5):
        save(root / f"test/good/{index:03}.png", part(100 + index)[0])
        for seed, kind in ((0, "spot"), (200, "stain")):  # Each spot is on a training image.
            image, mask = part(seed + index, is_defective=True)
            save(root / f"test/{kind}/{index:03}.png", image)
            save(root / f"ground_truth/{kind}/{index:03}_mask.png", mask)
    return root


def start(**settings):
    return trained(tiny(**{"image_size": (32, 48), "positions": "none"} | settings))


def for_anomalies(source):
    model = start(task="anomaly", num_classes=1)
    return training.train(model, data.load(source, task="anomaly"), verbose=0)


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    return mvtec(tmp_path_factory.mktemp("parts"))


@pytest.fixture(scope="module")
def run(parts):
    return for_anomalies(parts)


def test_a_score_is_the_distance_to_the_nearest_normal_patch(run, parts, tmp_path):
    found, encoder = data.load(parts, task="anomaly"), start().feature_extractor([0])

    def patches(path):
        x = numpy(encoder(np.array(Image.open(path), "float32")[None]))[0]
        x = (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)
        return (x + ndimage.uniform_filter(x, (3, 3, 1), mode="nearest")).reshape(-1, 16)

    bank = np.concatenate(list(map(patches, found.train.paths)))
    nearest = (spatial.distance.cdist(patches(x), bank, "cosine").min(1) for x in found.test.paths)
    run.model.save(tmp_path / "a.keras")
    loaded = keras.saving.load_model(tmp_path / "a.keras")
    close(loaded.anomaly_score(found.test), [x.max() for x in nearest], 1e-4)
    assert loaded.anomaly_threshold() == run.model.anomaly_threshold()
    assert run.metrics["test_auroc"] == 1 and run.metrics["test_examples"] == 15


@pytest.mark.skipif(keras.config.backend() != "tensorflow", reason="Export is quickest there")
@pytest.mark.parametrize("name", ["m.onnx", pytest.param("m.tflite", marks=pytest.mark.slow)])
def test_exports_are_complete(run, name, parts, tmp_path, capsys):
    classifier, images = start(), parts / "test/spot"
    statistics = AnomalyStatistics.of_classes(classifier.embed(parts), np.arange(37) % 2)
    scores = np.linspace(1, 9, 30)
    anomaly_statistics.attach(
        classifier, AnomalyStatistics(scores, *[*vars(statistics).values()][1:])
    )
    for model in (run.model, classifier):
        file = export.save(model, tmp_path / name).description
        if model is run.model:
            assert json.loads(file.read_text())["anomaly_threshold"] == model.anomaly_threshold()
        file.unlink()
        loaded, expected = export.load(tmp_path / name), model.anomaly_score(images)
        assert loaded.anomaly_score(images) == pytest.approx(expected, 1e-2)
        assert loaded.anomaly_threshold(0.1) == model.anomaly_threshold(0.1)
        _, out, _ = call(capsys, "predict", tmp_path / name, images, "--json")
        printed = [json.loads(line)["anomaly_score"] for line in out.splitlines()]
        assert printed == pytest.approx(expected, 1e-2)
    with pytest.raises(ValueError, match="int8 would shift"):
        export.save(run.model, tmp_path / name, int8=True)


@pytest.mark.any_backend
class TestOnOneBackend:
    def test_the_report_is_scikit_learns(self, run, parts):
        test = data.load(parts, task="anomaly").test
        report, maps = evaluation.evaluate(run.model, test), run.model.anomaly_map(test)
        masks = [np.zeros((32, 48))] * 5 + [
            part(s + i, True)[1] for s in (0, 200) for i in range(5)
        ]
        expected = metrics.roc_auc_score(np.ravel(masks) > 0, np.ravel(maps))
        assert report.pixel_auroc == pytest.approx(expected, abs=1e-3) and expected > 0.9
        is_past = run.model.anomaly_score(test) > run.model.anomaly_threshold()
        assert (report.false_alarm_rate, report.recall) == (is_past[:5].mean(), is_past[5:].mean())
        assert run.model.anomaly_map(pixels(1, (70, 30)))[0].shape == (70, 30)

    def test_copies_do_not_lower_the_threshold(self, run, parts, tmp_path):
        for index in range(12):
            for exposure in (0, 1, 2):
                save(tmp_path / f"{index}_{exposure}.png", part(index)[0] + np.uint8(exposure))
        ratio = for_anomalies(tmp_path).model.anomaly_threshold() / run.model.anomaly_threshold()
        assert 0.3 < ratio < 1.6

    def test_the_bank_is_bounded_and_keeps_what_is_rare(self, monkeypatch):
        monkeypatch.setattr(anomalies, "BANK_SIZE", 40)
        rng, bank, kinds = np.random.default_rng(0), anomalies.Bank(8), np.eye(8)
        for index in range(200):
            patches = kinds[[index // 30 + 1 if index % 30 == 0 else 0, *[0] * 19]]
            patches = patches + rng.normal(0, 0.01, patches.shape)
            bank.add(patches / np.linalg.norm(patches, axis=1, keepdims=True), index)
        assert bank.as_kernel().shape == (8, 40) and (kinds @ bank.as_kernel()).max(1).min() > 0.99

    @pytest.mark.parametrize("count", [5, 30, 200])
    def test_new_normal_images_pass_the_threshold_as_often_as_asked(self, count):
        draws = np.random.default_rng(0).normal(size=(300, count + 200))
        shares = [np.mean(x[count:] > threshold_of(x[:count], 0.05)) for x in draws]
        assert np.mean(shares) == pytest.approx(0.05, abs=0.012)

    @pytest.mark.parametrize("as_table", [False, True])
    def test_defective_images_are_never_trained_on(self, as_table, tmp_path):
        rows = []
        for index in range(24):
            kind, (image, mask) = "MT_Free" if index < 20 else "not OK", part(index, index >= 20)
            rows.append((save(tmp_path / f"{kind}/Imgs/{index}.jpg", image), kind, index % 21))
            save(tmp_path / f"{kind}/Imgs/{index}.png", mask)
        frame = pd.DataFrame(rows, columns=["file", "label", "specimen_id"])
        found = (
            data.load(frame, images=tmp_path, task="anomaly")
            if as_table
            else data.load(tmp_path, task="anomaly")
        )
        assert found.class_names == ["MT_Free", "not OK"] and not found.full_train.labels.any()
        normal, defective = np.bincount(found.test.labels)
        assert defective == 4 and normal >= 3 and normal + len(found.full_train) == 20
        assert all(len(files) == 1 for files in found.test.targets.masks)
        if as_table:  # The first three are of parts that have a defect too.
            assert {str(row[0]) for row in rows[:3]} < set(found.test.paths)

    def test_mistakes_name_their_cause(self, run, parts, tmp_path):
        colour_folder(tmp_path, 2)
        with pytest.raises(ValueError, match='none is called good.*`label_column=""`'):
            data.load(tmp_path, task="anomaly")
        assert len(data.load(tmp_path, task="anomaly", label_column="").full_train) == 6
        with pytest.raises(ValueError, match='For good parts alone, pass `task="anomaly"`'):
            training.train(tiny(), tmp_path / "red")
        with pytest.raises(ValueError, match="only of the class 'good'.*`task=.anomaly.`"):
            training.train(tiny(), parts)
        with pytest.raises(ValueError, match="has seen no normal images"):
            start(task="anomaly", num_classes=1).anomaly_score(tmp_path)
        with pytest.raises(ValueError, match="takes no gradient steps"):
            run.model.fit(pixels(2, (32, 48)), np.zeros(2))
        with pytest.raises(ValueError, match="gets their statistics from `training.train`"):
            start().anomaly_score(tmp_path)

    def test_the_commands(self, parts, tmp_path, capsys, monkeypatch):
        monkeypatch.chdir(tmp_path)
        start().save("start.keras")
        flags = ["--task", "anomaly", "--preset", "start.keras", "--image-size", "32x48"]
        for _ in range(2):
            status, out, err = call(capsys, "train", parts, *flags, "--output", "run")
            assert status == 0 and "Test AUROC: 1.000" in out, err
        assert "Heat maps" in (tmp_path / "run/report.html").read_text()
        _, out, _ = call(capsys, "evaluate", "run", parts, "--json", "--output", "report")
        assert json.loads(out).items() >= {"auroc": 1, "recall": 1, "left_out": 0}.items()
        call(capsys, "predict", "run", parts / "test", "--output", "maps", "--csv", "a.csv")
        assert pd.read_csv("a.csv").is_anomalous[5:].all()
        assert (tmp_path / "maps/spot/000_heat.jpg").exists()
        _, out, _ = call(capsys, "predict", "run", parts / "test/spot/000.png", "--output", "one")
        assert "anomalous: a score of" in out

    def test_a_flag_says_that_every_folder_is_normal(self, tmp_path, capsys):
        colour_folder(tmp_path, 3, ["blue", "green"])
        _, out, _ = call(capsys, "data", tmp_path, "--task", "anomaly", "--label-column", "")
        assert "good" in out and "blue  " not in out

    def test_the_distance_is_mahalanobiss(self):
        rng, labels = np.random.default_rng(0), np.arange(60) % 3
        features = rng.normal(size=(70, 5)) @ rng.normal(size=(5, 5)) + 4
        units = features / np.linalg.norm(features, axis=1, keepdims=True)
        means = np.stack([units[:60][labels == label].mean(axis=0) for label in range(3)])
        shared = covariance.LedoitWolf(assume_centered=True).fit(units[:60] - means[labels])
        expected = spatial.distance.cdist(units[60:], means, "mahalanobis", VI=shared.precision_)
        squares = shared.mahalanobis(units[:60] - means[labels])
        shares = [squares[labels == label].mean() / squares.mean() for label in range(3)]
        radii = np.sqrt((19 * np.array(shares) + 10) / 29)
        statistics = AnomalyStatistics.of_classes(features[:60], labels)
        close(statistics.scores(3 * features[60:]), (expected / radii).min(axis=1), 1e-3)

    @pytest.mark.parametrize("recipe", ["finetune_lora", "linear_probe"])
    def test_a_classifier_knows_the_unfamiliar(self, recipe, tmp_path, capsys, monkeypatch):
        monkeypatch.chdir(tmp_path)
        colour_folder(tmp_path / "photos", 20, ["blue", "green"])
        colour_folder(tmp_path / "others", 3, ["red"])
        trained(tiny()).save("start.keras")
        options = {"epochs": 1, "calibrate": recipe == "linear_probe", "verbose": 0}
        run = training.train("start.keras", "photos", recipe, "run", **options)
        model, scores = ViT.from_preset("run"), run.model.anomaly_score("others")
        assert scores.min() > model.anomaly_threshold() > np.median(model.anomaly_score("photos"))
        merged = model.reconfigure(lora_rank=None, rename_classes={"blue": "b"})
        assert merged.anomaly_score("others") == pytest.approx(scores, 1e-2)
        _, out, _ = call(capsys, "predict", "run", "others", "--views", 2)
        assert out.count("may be none of these") == 3
        call(capsys, "predict", "run", "others", "--csv", "a.csv")
        assert pd.read_csv("a.csv").anomaly_score.tolist() == pytest.approx(scores, 1e-3)

        model.compile(keras.optimizers.Adam())
        model.fit(pixels(), np.array([0, 1]), verbose=0)
        for changed in (model, merged.reconfigure(image_size=32)):
            with pytest.raises(ValueError, match="has changed since"):
                changed.anomaly_threshold()
