"""VTAB-1k and ImageNet-ReaL, on TFDS's real builders with made-up examples."""

import json

import keras
import numpy as np
import pytest
import tensorflow_datasets as tfds
from PIL import Image

from keras_vit import data, evaluation
from keras_vit.cli import main
from keras_vit.evaluation.vtab_tasks import VTAB_TASKS
from tests.helpers import tiny

pytestmark = [pytest.mark.any_backend, pytest.mark.usefixtures("blank_pictures")]

QUICK = {"image_size": 16, "steps": 2, "batch_size": 4, "warmup": 0, "verbose": 0}
DEPTHS = [7.9, 8.0, 8.1, 9.5, 9.6, 20.0, 20.1]


def made_up(feature, index):
    """A valid value of any feature."""
    if isinstance(feature, tfds.features.Sequence):
        return [made_up(feature.feature, index) for _ in range(3 + index % 8)]
    if isinstance(feature, tfds.features.FeaturesDict):
        return {key: made_up(feature[key], index) for key in feature}
    if isinstance(feature, tfds.features.Image):
        return np.full([side or 8 for side in feature.shape], index % 2, feature.np_dtype)
    if isinstance(feature, tfds.features.ClassLabel):
        return index % feature.num_classes
    if isinstance(feature, tfds.features.BBoxFeature):
        return tfds.features.BBox(0.0, 0.0, 1.0, 1.0)
    if isinstance(feature, tfds.features.Text):
        return "text"
    return np.full([side or 1 for side in feature.shape], DEPTHS[index % 7], feature.np_dtype)[()]


def build(name, folder, sizes, example=None):
    builder = tfds.builder(name, data_dir=folder)

    def examples(count):
        for index in range(count):
            yield index, made_up(builder.info.features, index) | (example(index) if example else {})

    builder._split_generators = lambda _: {split: examples(n) for split, n in sizes.items()}
    builder.download_and_prepare()
    return builder


@pytest.fixture(scope="module")
def data_dir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tfds")
    for source, parts in {task.source: task.parts for task in VTAB_TASKS.values()}.items():
        size = 2105 if source.startswith("svhn") else 40
        build(source, folder, {split: size if split == "train" else 10 for split, *_ in parts})
    return folder


def vehicle(example):
    objects = example["objects"]
    depth = objects["location"][0, 2] if objects["type"][0] < 3 else 1000
    return int(depth > 8) + int(depth > 20) + int(depth > 999)


# Each task's test images as TFDS slices, its classes, and its label worked out in NumPy.
EXPECTED = {
    "caltech101": ("test", 102),
    "cifar100": ("test", 100),
    "dtd": ("test", 47),
    "flowers102": ("test", 102),
    "pets": ("test", 37),
    "sun397": ("test", 397),
    "svhn": ("test", 10),
    "camelyon": ("test", 2),
    "eurosat": ("train[32:]", 10),
    "resisc45": ("train[32:]", 45),
    "retinopathy": ("test", 5),
    "clevr_count": ("validation", 8, lambda x: len(x["objects"]["color"]) - 3),
    "clevr_distance": (
        "validation",
        6,
        lambda x: np.searchsorted([8, 8.5, 9, 9.5, 10], x["objects"]["pixel_coords"][0, 2]),
    ),
    "dmlab": ("test", 6),
    "dsprites_location": ("train[36:]", 16, lambda x: x["label_x_position"] // 2),
    "dsprites_orientation": ("train[36:]", 16, lambda x: int(x["label_orientation"] / 2.5)),
    "kitti_distance": ("test", 4, vehicle),
    "smallnorb_azimuth": ("test[5:]", 18, lambda x: x["label_azimuth"]),
    "smallnorb_elevation": ("test[5:]", 9, lambda x: x["label_elevation"]),
}


@pytest.mark.parametrize("name", VTAB_TASKS)
def test_each_task_reads_its_builders_features(name, data_dir):
    split, classes, label = (*EXPECTED[name], lambda x: x["label"])[:3]
    dataset = VTAB_TASKS[name].load(name, data_dir)
    examples = tfds.builder(VTAB_TASKS[name].source, data_dir=data_dir).as_dataset(split=split)
    assert dataset.test.labels.tolist() == [label(x) for x in examples.as_numpy_iterator()]
    assert dataset.num_classes == VTAB_TASKS[name].classes == classes
    images, _ = next(data.prepare(dataset.train, tiny(num_classes=0), 40).as_numpy_iterator())
    assert images.max() == 255 if "dsprites" in name else images.max() <= 2


def test_training_takes_800_images_and_then_200_from_the_validation_part(data_dir):
    stored = tfds.load("svhn_cropped", split="train", data_dir=data_dir, batch_size=-1)["label"]
    expected = [*stored.numpy()[:800], *stored.numpy()[1894:2094]]  # 90% of 2,105 is 1,894.5.
    assert sorted(VTAB_TASKS["svhn"].load("svhn", data_dir).train.labels) == sorted(expected)
    assert {name for name, task in VTAB_TASKS.items() if data.Flip() not in task.augment} == {
        *("dsprites_location", "dsprites_orientation", "smallnorb_azimuth")
    }
    assert {name for name, task in VTAB_TASKS.items() if data.FixedCrop() not in task.augment} == {
        *("clevr_count", "clevr_distance", "dmlab", "kitti_distance", "dsprites_location")
    }


@pytest.mark.slow
def test_the_score_waits_for_all_19_tasks(data_dir, tmp_path, capsys):
    tiny(num_layers=1).save(model := tmp_path / "model.keras")
    (data_dir / "resisc45").rename(tmp_path / "later")
    partial = evaluation.vtab(model, tmp_path / "vtab", data_dir=data_dir, **QUICK)
    (tmp_path / "later").rename(data_dir / "resisc45")
    assert "resisc45 needs a manual download" in partial.failures["resisc45"]
    assert partial.score is None and partial.groups["specialized"] is None
    assert str(partial).endswith("No VTAB score: 18 of 19 tasks are done.")

    flags = "--image-size 16 --batch-size 4 --set steps=2 --set warmup=0 --set device_batch_size=2"
    command = f"vtab {model} --output {tmp_path}/vtab --data-dir {data_dir} {flags}"
    capsys.readouterr()
    assert main(command.split()) == 0 and capsys.readouterr().out.count("weights) on") == 1
    saved = json.loads((tmp_path / "vtab/vtab.json").read_text())
    runs = [
        json.loads((tmp_path / "vtab" / name / "metrics.json").read_text()) for name in VTAB_TASKS
    ]
    accuracies = [run["test_accuracy"] for run in runs]
    assert saved["score"] == pytest.approx(np.mean(accuracies)) and not saved["failures"]
    means = [np.mean(group) for group in np.split(accuracies, [7, 11])]
    assert list(saved["groups"].values()) == pytest.approx(means)
    with pytest.raises(ValueError, match="recipe.steps: was 2, now 3"):
        evaluation.vtab(model, tmp_path / "vtab", **QUICK | {"steps": 3})


def test_any_keras_classifier_is_fine_tuned_on_a_copy(data_dir, tmp_path):
    layers = [keras.layers.Conv2D(4, 3), keras.layers.BatchNormalization(), keras.layers.Flatten()]
    model = keras.Sequential([keras.Input((8, 8, 3)), *layers, keras.layers.Dense(9, "softmax")])
    before = model.get_weights()
    options = QUICK | {"steps": 20, "learning_rate": 0.1}
    report = evaluation.vtab(model, tmp_path, tasks=["camelyon"], data_dir=data_dir, **options)
    saved = keras.models.load_model(tmp_path / "camelyon/model.keras")
    test = VTAB_TASKS["camelyon"].load("camelyon", data_dir).test
    assert report.accuracies == {"camelyon": evaluation.evaluate(saved, test).accuracy}
    assert not np.array_equal(saved.get_weights()[0], before[0])
    assert all(map(np.array_equal, model.get_weights(), before))


REAL = [[0, 7], [], [5], [2], [999, 1]]  # The answers are 0, 1, 2, 2, 1: three of four are right.


def answers_by_channel():
    head = keras.layers.Dense(1000, kernel_initializer="identity")
    return keras.Sequential([keras.Input((8, 8, 3)), keras.layers.GlobalAveragePooling2D(), head])


def picture(index):
    return np.full((8, 8, 3), 200 * np.eye(3)[[0, 1, 2, 2, 1][index]], "uint8")


def test_real_accuracy_from_the_label_file_and_from_tfds(tmp_path):
    (tmp_path / "real.json").write_text(json.dumps(REAL))
    (tmp_path / "val/n01").mkdir(parents=True)
    for index in range(5):
        Image.fromarray(picture(index)).save(
            tmp_path / f"val/n01/ILSVRC2012_val_{index + 1:08}.JPEG"
        )
    build(
        "imagenet2012_real",
        tmp_path,
        {"validation": 5},
        lambda i: {"image": picture(i), "real_label": REAL[i]},
    )
    model, expected = answers_by_channel(), {"accuracy": 0.75, "examples": 4}
    assert evaluation.imagenet_real(model, tmp_path / "val", tmp_path / "real.json") == expected
    assert evaluation.imagenet_real(model, data_dir=tmp_path) == expected

    (tmp_path / "val/n01/ILSVRC2012_val_00000003.JPEG").unlink()
    with pytest.raises(FileNotFoundError, match="lacks 1 of the 4.*00000003"):
        evaluation.imagenet_real(model, tmp_path / "val", tmp_path / "real.json")
    with pytest.raises(ValueError, match="1,000 classes"):
        evaluation.imagenet_real(tiny())
