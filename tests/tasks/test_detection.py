"""Detection, from the head to the commands."""

import json

import keras
import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scipy import ndimage, special

from keras_vit import BiT, Ensemble, ViT, ViTConfig, data, evaluation, export, training
from keras_vit.inference import Detector
from keras_vit.optimization import BoxLoss
from keras_vit.tasks import DetectionReport, decode_boxes
from keras_vit.training import box_probe, image_size
from tests.helpers import close, numpy, tiny, trained
from tests.objects import as_array, objects, write_coco, write_voc, write_yolo
from tests.scenes import NAMES, PAINTS
from tests.test_cli import call
from tests.training.test_survival import at, interrupt, same_weights

SMALL = {"image_size": (24, 32), "patch_size": 8, "num_layers": 1}


def new_model(**settings):
    return tiny(**{"task": "detection", "class_names": NAMES} | SMALL | settings)


def by_pycocotools(file, results):
    """Returns mAP50-95, mAP50 and mAP75, and each class's AP."""
    truth = COCO(file)
    scorer = COCOeval(truth, truth.loadRes(results), "bbox")
    scorer.evaluate(), scorer.accumulate(), scorer.summarize()
    return scorer.stats[:3], scorer.eval["precision"][:, :, :, 0, -1].mean(axis=(0, 1))


def test_a_bare_fit_learns_and_is_saved(tmp_path):
    keras.utils.set_random_seed(0)
    model, (images, lists) = new_model(image_size=(48, 64)), objects(16)
    examples = (np.stack(images), as_array(images, lists))
    model.compile(training.AdamW(5e-3, clip_norm=1.0))
    model.fit(data.prepare(examples, model, 2), epochs=24, verbose=0)
    model.save(tmp_path / "a.keras")
    loaded = keras.saving.load_model(tmp_path / "a.keras")
    assert loaded.output_shape == (None, 6, 8, 7) and isinstance(loaded.loss, BoxLoss)
    assert evaluation.evaluate(loaded, examples).map50 > 0.7
    # Boxes are in each photo's own pixels.
    [small, large] = model.detect([images[0], images[0].repeat(3, 0).repeat(2, 1)], 0.0)
    close(large["boxes"][0] / [2, 3, 2, 3], small["boxes"][0], 1.5)
    assert (np.diff(small["scores"]) <= 0).all() and small["labels"].dtype == "int64"


@pytest.mark.slow_to_compile
def test_the_loss_is_that_of_a_plain_loop():
    rng = np.random.default_rng(0)
    centres = np.dstack(np.meshgrid(np.arange(8) + 0.5, np.arange(6) + 0.5)) / (8, 6)
    reach = rng.uniform(0.05, 0.4, (2, 6, 8, 2))
    outputs = np.dstack([centres - reach[0], centres + reach[1], rng.normal(size=(6, 8, 2))])
    labels = [(0.1, 0.1, 0.9, 0.8, 0, 0), (0.52, 0.51, 0.55, 0.56, 1, 0), (0, 0, 0.3, 1, 1, 1)]

    def distance(centre, box):
        radii = np.maximum(0.3 * np.subtract(box[2:4], box[:2]), np.divide(0.75, (8, 6)))
        return np.sum(((centre - np.add(box[:2], box[2:4]) / 2) / radii) ** 2)

    cells = list(zip(centres.reshape(-1, 2), outputs.reshape(-1, 6), strict=True))
    nearest = [min((distance(c, box), i) for i, box in enumerate(labels[:2])) for c, _ in cells]
    owners, total = [owner if far <= 1 else None for far, owner in nearest], 0
    for (centre, output), owner in zip(cells, owners, strict=True):
        weight, targets, probs = 1, np.zeros(2), special.expit(output[4:])
        counts = np.array([True, centre[0] > 0.3 or owner == 1])
        if owner is not None:
            both, weight = np.array([output[:4], labels[owner][:4]]), 8 / owners.count(owner)
            shared = np.maximum(both[:, 2:].min(0) - both[:, :2].max(0), 0).prod()
            union = (both[:, 2:] - both[:, :2]).prod(1).sum() - shared
            targets[owner], hull = shared / union, (both.max(0)[2:] - both.min(0)[:2]).prod()
            total += 5 * weight * (2 - shared / union - union / hull)
        entropy = -targets * np.log(probs) - (1 - targets) * np.log(1 - probs)
        total += weight * np.sum(entropy * (probs - targets) ** 2 * counts)
    padded = np.array([[*labels, (-1,) * 6]], "float32")
    close(BoxLoss()(padded, outputs[None].astype("float32")), total / 16, 1e-4)
    assert np.isfinite(numpy(BoxLoss()(padded[:, 3:], outputs[None].astype("float32"))))


@pytest.mark.skipif(keras.config.backend() != "tensorflow", reason="Export is quickest there")
@pytest.mark.parametrize("name", ["m.onnx", pytest.param("m.tflite", marks=pytest.mark.slow)])
def test_an_export_gives_the_same_boxes(name, tmp_path):
    model, (images, _) = new_model(), objects(2)
    scores = model.get_layer("head").cell_scores
    scores.kernel.assign(np.random.default_rng(0).normal(0, 0.5, scores.kernel.shape))
    model.get_layer("head").uses_tiles.assign(1.0)
    saved = export.save(model, tmp_path / name, images=images)
    loaded = export.load(saved.path)
    assert saved.agreement == 1 and loaded.class_names == NAMES
    for actual, expected in zip(*(x.detect(images, 0.3) for x in (loaded, model)), strict=True):
        assert len(expected["boxes"])
        for key, values in expected.items():
            close(actual[key], values, 1e-2)


@pytest.mark.any_backend
class TestOnOneBackend:
    @pytest.mark.parametrize("seed", range(4))
    def test_map_is_pycocotools(self, seed, tmp_path):
        rng, (images, lists) = np.random.default_rng(seed), objects(12, most=6, seed=seed)
        lists = [[(*row, int(rng.random() < 0.2)) for row in rows] for rows in lists]
        lists[0], examples, results = [], [], []
        scale = np.array([64, 48, 64, 48, 1, 1])
        for index, rows in enumerate(lists):
            found = np.array(
                [*rows * 3, *[(5, 5, 30, 30, 0, 0)] * (120 if index < 2 else 1)], float
            )
            found[:, :4] += rng.normal(0, 1.5, (len(found), 4))
            found[:, 5] = np.sort(rng.random(len(found)).round(2))[::-1]  # With ties.
            examples.append((images[index], np.reshape(rows, (-1, 6)) / scale, found / scale))
            for x1, y1, x2, y2, label, score in found:
                box = {"bbox": [x1, y1, x2 - x1, y2 - y1], "score": score}
                results.append(box | {"image_id": 7 * index, "category_id": label + 1})
        write_coco(tmp_path, images, lists)
        overall, by_class = by_pycocotools(tmp_path / "annotations.json", results)
        report = DetectionReport.of(NAMES, examples, None)
        close([report.map, report.map50, report.map75], overall, 1e-9)
        close([row["ap"] for row in report.per_class], by_class, 1e-9)
        assert report.map_interval[0] < report.map < report.map_interval[1]

    def test_suppression_keeps_other_classes_and_every_confident_object(self):
        outputs = np.full((30, 30, 6), -20.0)
        corners = np.dstack(np.meshgrid(np.arange(30) // 2 * 2, np.arange(30))) / 30
        outputs[..., :4], outputs[..., 4] = np.dstack([corners, corners + 1 / 30]), 2
        outputs[0, 0, 5] = 3
        found = decode_boxes(outputs)
        assert found[0, 4] == 1 and len(found) == 1 + 15 * 30

    def test_close_boxes_vote_and_a_farther_one_loses_most_of_its_score(self):
        rights, scores = np.array([0.5, 0.45, 0.3]), np.array([0.9, 0.6, 0.8])
        outputs = [[0, 0, x, 1, np.log(p / (1 - p))] for x, p in zip(rights, scores, strict=True)]
        expected = [[0, 0, 0.48, 1, 0, 0.9], [0, 0, 0.3, 1, 0, 0.8 * 0.4**2]]
        close(decode_boxes(np.array([outputs])), expected, 1e-6)

    def test_tiles_find_each_object_once(self):
        def by_colour(images):
            outputs = np.full((len(images), 1, 40, 7), -20.0)
            for own, image in zip(outputs[:, 0], images, strict=True):
                rows = iter(own)
                for label, paint in enumerate(PAINTS):
                    patches = ndimage.label(np.abs(image - paint).sum(axis=-1) < 110)[0]
                    for (y, x), row in zip(ndimage.find_objects(patches), rows, strict=False):
                        row[:4] = np.divide([x.start, y.start, x.stop, y.stop], [64, 48] * 2)
                        row[4 + label] = 5 if patches[y, x].size > 4 else -20
            return outputs

        [image], [rows] = objects(1, (200, 300), (3, 9), most=40)
        image = np.pad(image, ((0, 100), (0, 0), (0, 0)), constant_values=125)
        image[210:290, 50:250], rows = PAINTS[0], [*rows, (50, 210, 250, 290, 0)]
        detector = Detector(by_colour, ViTConfig(image_size=(48, 64)), 4, tile=(48, 64))
        [(_, _, found)] = detector.each([image])
        found = found[found[:, 5] >= 0.5, :5] * [300, 300, 300, 300, 1]
        assert len(found) == len(rows)
        assert all(
            np.abs(found - row).max(axis=1).min() < (4 if row[1] > 200 else 1) for row in rows
        )

    def test_the_size_follows_the_shape_and_the_smallest_boxes(self, tmp_path):
        sizes = []
        for name, sides in {"large": (40, 41), "small": (8, 9), "specks": (2, 3)}.items():
            write_voc(tmp_path / name, *objects(2, (90, 160), sides))
            found = data.load(tmp_path / name, task="detection", validation_fraction=0)
            sizes.append(image_size.for_boxes(ViTConfig(), found))
        # The checkpoint's area, 20 pixels for a side of 8, and the area of 32 by 32 patches.
        assert sizes == [(160, 304), (224, 400), (384, 688)]

    def test_other_architectures_and_sizes(self):
        options = {"task": "detection", "class_names": NAMES}
        bit = BiT(depths=[1], width=32, image_size=32, **options)
        assert bit(np.zeros((1, 32, 32, 3), "float32")).shape == (1, *bit.output_shape[1:])
        free = new_model(variable_size=True, patch_size=16, image_size=32, registers=2)
        assert free(np.zeros((1, 48, 16, 3), "float32")).shape == (1, 6, 2, 7)

    def test_a_head_keeps_its_classes_and_an_ensemble_detects(self):
        model, (images, _) = trained(new_model()), objects(1)
        red = model.reconfigure(class_names=["red"], keep_classes=True)
        batch = np.ones((1, 24, 32, 3), "float32") * 200
        close(red(batch), numpy(model(batch))[..., [0, 1, 2, 3, 6]], 1e-4)
        close(
            Ensemble([model] * 2).detect(images, 0)[0]["boxes"], model.detect(images, 0)[0]["boxes"]
        )

    def test_mistakes_name_their_cause(self):
        model, (images, lists) = new_model(), objects(2, (24, 32), (4, 8))
        with pytest.raises(ValueError, match="never trained"):
            model.detect(images)
        with pytest.raises(ValueError, match="cannot `classify`. Use `detect`"):
            model.classify(images)
        with pytest.raises(ValueError, match="losses cannot match boxes"):
            model.compile(loss="mse")
        with pytest.raises(ValueError, match="metrics cannot read boxes"):
            model.compile(metrics=["accuracy"])
        model.compile()
        with pytest.raises(ValueError, match="as fractions of the image's .* Received the row"):
            model.fit(np.stack(images), np.array([rows[:1] for rows in lists]))

    @pytest.mark.filterwarnings("ignore:The run ends at an mAP50")
    def test_a_run_resumes_exactly_and_notices_a_moved_box(
        self, tmp_path, blank_pictures, monkeypatch
    ):
        monkeypatch.setattr(box_probe, "_MOST_VIEWS", 4)
        trained(tiny(**SMALL)).save(tmp_path / "start.keras")
        images, lists = objects(10)

        def run(name, **options):
            found = data.load(write_yolo(tmp_path / "data", images, lists), task="detection")
            options |= {"epochs": 2, "verbose": 0, "checkpoint_minutes": 0}
            return training.train(
                tmp_path / "start.keras", found, output=tmp_path / name, **options
            )

        whole = run("whole")
        with pytest.raises(KeyboardInterrupt):
            run("broken", callbacks=at(0, 0, interrupt))
        same_weights(run("broken"), whole)
        lists[0][0] = (1, 1, 9, 9, 0)
        with pytest.raises(ValueError, match="other settings"):
            run("broken")

    @pytest.mark.slow
    def test_the_first_model_has_learned(self, tmp_path, blank_pictures):
        found = data.load(write_coco(tmp_path, *objects(40)), task="detection")
        trained(tiny(**SMALL | {"image_size": (48, 64)})).save(start := tmp_path / "start.keras")
        run = training.train(start, found, epochs=1, verbose=0)
        assert run.metrics["probe_validation_map50"] > 0.7

    def test_the_commands(self, tmp_path, capsys, monkeypatch):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(box_probe, "_MOST_VIEWS", 32)
        trained(tiny(**SMALL)).save("start.keras")
        write_coco(tmp_path / "data", *objects(24))
        write_coco(tmp_path / "new", *objects(5, seed=1), ids=(9, 0, 4))
        status, out, _ = call(capsys, "data", "data", "--task", "detection")
        assert status == 0 and "boxes of 3 classes" in out and (tmp_path / "boxes.png").exists()
        flags = ["--task", "detection", "--preset", "start.keras", "--epochs", 1, "--folds", 2]
        status, out, err = call(capsys, "train", "data", *flags, "--output", "run")
        assert status == 0 and "A first model is saved" in out and "Out-of-fold mAP50-95" in out, (
            err
        )
        assert "Precision and recall" in (tmp_path / "run/fold_1/report.html").read_text()

        _, out, _ = call(capsys, "evaluate", "run/fold_1", "new", "--json", "--output", "report")
        scores = json.loads(out)
        assert scores["map50"] > 0 and (tmp_path / "report/precision_recall.png").exists()
        flags = ["--csv", "b.csv", "--threshold", 0.05, "--coco", "new/annotations.json"]
        status, *_ = call(capsys, "predict", "run/fold_1", "new/images", "--output", "out", *flags)
        assert status == 0 and (tmp_path / "out/00_boxes.jpg").exists()
        overall, _ = by_pycocotools("new/annotations.json", "out/detections.json")
        close([scores["map"], scores["map50"]], overall[:2], 1e-6)

        as_labels = data.load("b.csv", task="detection", validation_fraction=0).train
        found = ViT.from_preset("run/fold_1").detect("new/images", 0.05)
        boxes = np.concatenate([own["boxes"] for own in found])
        close(as_labels.targets.store.rows[:, :4] * [64, 48, 64, 48], boxes, 0.01)
