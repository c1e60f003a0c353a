"""By default a new head sees all of an image, and no augmentation contradicts its label."""

import json

import keras
import numpy as np
import pytest

from keras_vit import ViT, ViTConfig, data, evaluation, training
from keras_vit.checkpoints.presets import imagenet_classes
from keras_vit.config import has_sides
from keras_vit.images import resize
from tests import scenes
from tests.helpers import close, pixels, tiny, trained

pytestmark = pytest.mark.any_backend
EDGED = np.zeros((24, 16, 64, 3), "uint8")
EDGED[:, :, :4] = 255  # At a size of 16, this is the first column.


def checkpoint(**settings):
    return trained(tiny(num_layers=1, crop_fraction=0.75, source="a_preset", **settings))


def around(model, *after):
    return keras.Sequential([keras.Input((16, 16, 3)), model, *after])


def first_batch(source, model, **options):
    batch = next(data.prepare(source, model, **options).as_numpy_iterator())
    return batch[0] if isinstance(batch, tuple) else batch


def sees_the_edge(model):
    return first_batch(EDGED, model).max() > 128


def test_a_crop_stays_with_its_own_head_and_ends_with_any_other():
    own = checkpoint(class_names=["a", "b", "c"])
    keeping = [own, own.reconfigure(image_size=32), around(own, keras.layers.Softmax())]
    keeping += [own.reconfigure(class_names=["a", "b"], keep_classes=True)]
    keeping += [own.reconfigure(num_classes=2, crop_fraction=0.75)]
    assert not any(map(sees_the_edge, keeping))
    bare = own.reconfigure(num_classes=0)
    ending = [own.reconfigure(num_classes=2), own.reconfigure(task="regression"), bare]
    ending += [own.reconfigure(class_names=["a", "z"], keep_classes=True)]
    ending += [around(bare, keras.layers.Dense(2)), around(own, keras.layers.Dense(3))]
    assert all(map(sees_the_edge, ending))


def test_a_model_inside_another_is_prepared_as_it_is_alone():
    vit = tiny(num_layers=1, class_names=["b", "a"], interpolation="lanczos", crop_fraction=0.8)
    inputs = keras.Input((16, 16, 3))
    logits = around(vit)(keras.layers.RandomContrast(0.1)(inputs))

    class Subclass(keras.Model):
        def __init__(self):
            super().__init__()
            self.backbone = vit

    source = pixels(2, (30, 50)), ["a", "b"]
    for outer in (keras.Model(inputs, keras.ops.softmax(logits / 2)), Subclass()):
        images, labels = next(data.prepare(source, outer).as_numpy_iterator())
        close(images, first_batch(source, vit), 0)
        assert labels.tolist() == [1, 0]


def test_every_training_image_shows_its_edge():
    images = first_batch(EDGED, checkpoint().reconfigure(num_classes=2), training=True, seed=0)
    left, right = (images[:, :, column].min(axis=(1, 2)) > 128 for column in (0, -1))
    assert (left ^ right).all() and left.any() and right.any()


def test_a_run_and_a_probe_learn_from_the_edge(tmp_path, blank_pictures):
    for name, channel in (("red", 0), ("blue", 2)):
        for index, image in enumerate(pixels(6, (16, 64), seed=channel) // 8):
            image[:, -12:, channel] = 255
            scenes.save(tmp_path / f"photos/{name}/{index}.png", image)
    checkpoint(num_classes=0).save(start := tmp_path / "start.keras")
    photos = data.load(tmp_path / "photos", validation_fraction=0.5)
    training.train(start, photos, "linear_probe", tmp_path / "run", epochs=1, verbose=0)
    assert sees_the_edge(ViT.from_preset(tmp_path / "run"))
    assert evaluation.few_shot(ViT.from_preset(start), photos.train, photos.validation, 3) == 1


@pytest.mark.parametrize("stretch", [True, False])
def test_a_crop_fraction_above_one_pads_with_black(stretch):
    config = ViTConfig(image_size=16, patch_size=8, crop_fraction=16 / 11)
    config, image = config.replace(stretch_before_crop=stretch), pixels(1, (11, 11))
    expected = np.pad(image, ((0, 0), (3, 2), (3, 2), (0, 0)))
    close(first_batch(image, config), expected, 0)
    close(resize(image[0], config), expected[0], 0)


@pytest.mark.parametrize(
    "names",
    [
        "LeftLung heart",
        "turn_right straight",
        "RIGHTHAND other",
        "lanekeepleft stop",
        "kidney.L liver",
        "RKidney liver",
        "R1 L1",
        "clockwise still",
        "facing-east facing-west",
        "main_gauche pied",
        "左折 直進",
        "b d",
        "background RV Myo LV",
        " ".join(f"digit_{n}" for n in range(10)),
        "0 1 2 3 4 5 6 7 8 9",
    ],
)
def test_names_that_tell_left_from_right(names):
    assert has_sides(names.split())


@pytest.mark.parametrize(
    "names",
    ["cat dog", "bright upright cleft leftovers", "West_Highland_terrier T-shirt", "0 1", "S M L"],
)
def test_names_that_do_not(names):
    assert not has_sides(names.split())


def test_imagenet_has_no_sides():
    assert not has_sides(imagenet_classes())


def test_no_label_that_a_mirror_would_change_gets_one():
    classes, angles = np.arange(len(EDGED)) % 2, np.linspace(0, 1, len(EDGED))
    bare, sided = tiny(num_layers=1, num_classes=0), ["GoLeft", "stop"]
    assert first_batch(EDGED, bare, training=True, seed=0)[:, :, 0].min() == 0  # No labels.
    cases = [
        (tiny(num_layers=1, class_names=sided), classes),
        (tiny(num_layers=1, class_names=sided, multi_label=True), np.ones((len(EDGED), 2))),
        (around(tiny(num_layers=1, class_names=sided)), classes),
        (around(tiny(num_layers=1, task="regression", num_classes=1)), angles),
        (around(bare, keras.layers.Dense(1)), angles),
        (around(bare, keras.layers.Dense(4)), np.full((len(EDGED), 4), 7)),
    ]
    for model, labels in cases:
        assert first_batch((EDGED, labels), model, training=True, seed=0)[:, :, 0].min() > 128
    with pytest.raises(ValueError, match="left from right"):
        trained(cases[0][0]).classify(EDGED[0], views=2)


@pytest.mark.parametrize(
    ("recipe", "options", "expected"),
    [
        ("finetune", {}, []),
        (training.get_recipe("cifar_compact"), {}, ["pad_crop", "random_erasing"]),
        ("finetune", {"augment": ["flip"]}, ["flip"]),
    ],
)
@pytest.mark.filterwarnings("ignore:The run ends at")
def test_a_recipe_flips_sided_classes_only_if_asked(
    recipe, options, expected, tmp_path, blank_pictures
):
    for index, image in enumerate(pixels(4)):
        scenes.save(tmp_path / f"signs/{['turnLeft', 'stop'][index % 2]}/{index}.png", image)
    model, run = tiny(num_layers=1, class_names=["stop", "turnLeft"]), tmp_path / "run"
    training.train(model, tmp_path / "signs", recipe, run, epochs=1, verbose=0, **options)
    steps = json.loads((run / "settings.json").read_text())["recipe"]["augment"]
    assert [step["name"] for step in steps] == expected


def test_a_vertical_flip_is_independent_and_moves_the_mask():
    images, masks = (np.repeat(x, 40, axis=0) for x in scenes.scenes(1, (16, 16)))
    config = ViTConfig(image_size=16, patch_size=8, num_classes=3, task="segmentation")
    for step, axes in [
        (data.Flip(vertical=True), [(), (0,), (1,), (0, 1)]),
        ({"name": "flip", "vertical": True, "horizontal": False}, [(), (0,)]),
    ]:
        batches = data.prepare((images, masks), config, 40, training=True, augment=[step], seed=0)
        found, moved = next(batches.as_numpy_iterator())
        assert {x.tobytes() for x in moved} == {np.flip(masks[0], x).tobytes() for x in axes}
        close(found, scenes.PAINTS[moved], 0)
