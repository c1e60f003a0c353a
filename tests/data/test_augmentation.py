import keras
import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps
from scipy import special

from keras_vit import ViTConfig, data
from keras_vit.backend.tf_data import tf
from keras_vit.data.augmentation import randaugment
from tests import reference
from tests.helpers import arrays, close, photo, pixels, tiny, trained

CONFIG = ViTConfig(image_size=16, patch_size=8, num_classes=4)
GREY = (128, 128, 128)


def augmented(source, augment, seed=0, batch_size=400):
    batches = data.prepare(source, CONFIG, batch_size, training=True, augment=augment, seed=seed)
    return next(batches.as_numpy_iterator())


def copies(image, count=400):
    return np.repeat(np.array(image)[None], count, axis=0)


def affine(*values):
    return lambda x: x.transform(x.size, Image.Transform.AFFINE, values, fillcolor=GREY)


PILLOW = {  # At a magnitude of 5. Pillow's shears are about pixel corners, and ours centres.
    "autocontrast": ImageOps.autocontrast,
    "equalize": ImageOps.equalize,
    "invert": ImageOps.invert,
    "posterize": lambda x: ImageOps.posterize(x, 2),
    "solarize": ImageOps.solarize,
    "solarize_add": lambda x: x.point(lambda v: v + 55 if v < 128 else v),
    "rotate": lambda x: x.rotate(15, fillcolor=GREY),
    "shear_x": affine(1, 0.15, -0.075, 0, 1, 0),
    "shear_y": affine(1, 0, 0, 0.15, 1, -0.075),
    "translate_x": affine(1, 0, 12, 0, 1, 0),
    "translate_y": affine(1, 0, 0, 0, 1, 10),
    "cutout": lambda x: x.paste(GREY, (23, 18, 33, 26)) or x,
}


@pytest.mark.any_backend
class TestSteps:
    @pytest.mark.parametrize("name", [*PILLOW, "color", "contrast", "brightness", "sharpness"])
    def test_randaugments_operations_match_pillow(self, name):
        picture = Image.fromarray(np.array(photo(44, 56)) + pixels(1, (44, 56))[0] // 8)
        operation = randaugment.operations(0.5 if name in PILLOW else 0.8, 1.0, (0.5, 0.5))[name]
        found = operation(tf.constant(np.array(picture), tf.float32)).numpy()
        if name in PILLOW:
            expected = PILLOW[name](picture)
        else:
            expected = getattr(ImageEnhance, name.capitalize())(picture).enhance(1.54)
        differing = (np.abs(found - np.array(expected)) > 1.6).mean()
        assert differing <= (
            0.05 if name.startswith(("rotate", "shear")) else 0
        )  # Ties of rounding.

    def test_randaugment_draws_each_operation_equally(self):
        image = np.array(photo(16, 16))
        found = augmented(copies(image, 1600), data.RandAugment(num_ops=1), batch_size=1600)
        assert (found == 255 - image).all(axis=(1, 2, 3)).mean() == pytest.approx(1 / 16, abs=0.02)

    def test_flip_mirrors_half(self):
        image = pixels(1)[0]
        found = augmented(copies(image), "flip")
        same, mirrored = ((found == x).all(axis=(1, 2, 3)) for x in (image, image[:, ::-1]))
        assert (same ^ mirrored).all() and 0.4 < same.mean() < 0.6

    def test_pad_and_crop_gives_every_shift(self):
        image = pixels(1)[0]
        padded = np.pad(image, ((2, 2), (2, 2), (0, 0)))
        shifts = {padded[y : y + 16, x : x + 16].tobytes() for y, x in np.ndindex(5, 5)}
        assert {found.tobytes() for found in augmented(copies(image), "pad_crop")} == shifts

    def test_the_inception_crop_keeps_to_its_ranges(self):
        y, x = np.mgrid[:200, :200]
        ramps = np.stack([y, x, x], axis=-1).astype("uint8")
        found = augmented(copies(ramps, 200), "random_crop").astype(float)
        height, width = (np.ptp(found[..., c], axis=(1, 2)) * 16 / 15 for c in (0, 1))
        area = height * width / 200**2
        assert 0.04 < area.min() < 0.15 and 0.8 < area.max() < 1.02
        assert 0.7 < (height / width).min() < 0.8 and 1.25 < (height / width).max() < 1.42

    def test_the_fixed_crop_takes_every_place(self):
        image = pixels(1, (20, 20))[0]
        crops = {image[y : y + 16, x : x + 16].tobytes() for y, x in np.ndindex(5, 5)}
        assert {found.tobytes() for found in augmented(copies(image), data.FixedCrop(0.8))} == crops

    def test_erasing_fills_one_rectangle(self):
        found = augmented(np.zeros((400, 16, 16, 3), "uint8"), data.RandomErasing(0.5)).any(axis=-1)
        areas = found.sum(axis=(1, 2))
        assert (areas == found.any(axis=1).sum(axis=1) * found.any(axis=2).sum(axis=1)).all()
        assert 0.4 < (areas > 0).mean() < 0.6 and areas.max() < 0.42 * 256

    @pytest.mark.parametrize("augment", [["mixup"], ["cutmix"], ["mixup", "cutmix"]])
    def test_mixed_labels_match_the_mixed_pixels(self, augment):
        labels = np.arange(64) % 4
        source = np.ones((64, 16, 16, 3), "uint8") * (80 * labels[:, None, None, None]).astype(
            "uint8"
        )
        batches = list(
            data.prepare((source, labels), CONFIG, 8, training=True, augment=augment, seed=0)
        )
        images, targets = (np.concatenate(parts) for parts in zip(*batches, strict=True))
        close(images.mean(axis=(1, 2, 3), dtype="float64"), targets @ [0, 80, 160, 240], 1e-3)
        close(targets.sum(axis=1), np.ones(64))
        assert (targets.max(axis=1) < 0.95).any()


def test_everything_is_seeded_and_trains_on_this_backend():
    def steps():
        layers = keras.Sequential([keras.layers.RandomContrast(0.3, seed=1)])
        # These steps are TensorFlow's on each backend, and slow to trace.
        others = (
            ["pad_crop", "rand_augment", "random_erasing"]
            if keras.config.backend() == "torch"
            else []
        )
        return ["random_crop", "flip", *others, layers, "mixup"]

    source = pixels(8, (20, 20)), np.arange(8) % 4
    first, again, other = (augmented(source, steps(), seed)[0] for seed in (0, 0, 1))
    assert np.array_equal(first, again) and not np.array_equal(first, other)
    model = trained(tiny(num_classes=4, num_layers=1))
    model.compile()
    batches = data.prepare(source, model, 8, training=True, augment=steps()).cache()
    [(images, labels)] = batches.as_numpy_iterator()
    chances = special.log_softmax(reference.logits(images, arrays(model), model.config), axis=1)
    history = model.fit(batches, verbose=0).history
    assert labels.max() < 1 and history["loss"] == [
        pytest.approx(-(labels * chances).sum() / 8, 1e-4)
    ]


def test_keras_layers_get_raw_pixels_and_mix_labels():
    source = np.full((8, 16, 16, 3), 100, "uint8"), np.arange(8) % 4
    images, _ = augmented(source, keras.layers.RandomBrightness((0.2, 0.2)))
    close(images, np.full(images.shape, 151), 1e-3)
    _, labels = augmented(source, keras.layers.MixUp(alpha=5.0, seed=0))
    assert labels.shape == (8, 4) and labels.max(axis=1).min() < 0.9
