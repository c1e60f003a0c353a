"""Pixels have one meaning: deep images keep their contrast, and scaled floats are refused."""

import keras
import numpy as np
import pytest
from PIL import Image

from keras_vit import ViT, ViTConfig, data, training
from keras_vit.backend.tf_data import tf
from keras_vit.images import ranges
from tests import files
from tests.helpers import close, pixels, tiny, trained

pytestmark = pytest.mark.any_backend
CONFIG = ViTConfig(image_size=16, patch_size=8, num_classes=2)


def scans(highs, channels=1, low=0, dtype="uint16"):
    rng = np.random.default_rng(0)
    return np.stack([rng.integers(low, high, (16, 16, channels)) for high in highs]).astype(dtype)


def deep_png(image):
    kind = {1: 0, 3: 2, 4: 6}[image.shape[-1]]
    return files.png(16, 16, 16, kind, [row.astype(">u2").tobytes() for row in image])


def first_batch(source, model=CONFIG, **options):
    batch = next(data.prepare(source, model, **options).as_numpy_iterator())
    return batch[0] if isinstance(batch, tuple) else batch


def as_rgb(images):
    return np.broadcast_to(images, (*images.shape[:-1], 3))


WRITERS = {
    "png": deep_png,
    "tiff": lambda image: files.tiff(image.squeeze()),
    "npy": files.npy,
}


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("form", [*WRITERS, "array", "tensors", "bytes"])
def test_a_data_set_has_one_range_in_any_form(form, channels, tmp_path):
    stored = scans([300, 4096, 900], channels)  # The dark ones must stay darker.
    if form in WRITERS:
        for index, image in enumerate(stored):
            files.put(tmp_path, f"{index}.{form}", content=WRITERS[form](image))
        source = data.load(tmp_path, validation_fraction=0).train
    elif form == "array":
        source = stored
    else:
        records = stored if form == "tensors" else list(map(deep_png, stored))
        source = tf.data.Dataset.from_tensor_slices(records)
    close(first_batch(source), as_rgb(stored * (255 / 4095)), 0.51)


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [
        (0, 200, (0, 255)),
        (3, 1000, (0, 1023)),
        (-20, 3000, (0, 4095)),
        (100, 10_000, (0, 16383)),
        (0, 30_000, (0, 65535)),
        (-1024, 3071, (-1024, 3071)),  # CT
        (29_000, 31_000, (29_000, 31_000)),  # A thermal camera
        (25_700, 25_700, (0, 65535)),
    ],
)
def test_the_range_is_the_bit_depth_unless_that_would_lose_the_contrast(low, high, expected):
    assert ranges.range_for([(low, low), (high, high)]) == expected


def test_hot_pixels_and_missing_rows_do_not_darken_a_data_set():
    stored = scans([4096, 4096])
    stored[0, 3, 3], stored[1, :2] = 60_000, 65535
    close(first_batch(stored), as_rgb(np.minimum(stored * (255 / 4095), 255)), 0.51)


def test_a_run_saves_the_range_of_all_its_splits(tmp_path, blank_pictures):
    stored = scans([900] * 5 + [4096])
    names = [f"{split}/{name}" for split in ("train", "train", "test") for name in "ab"]
    paths = [tmp_path / f"scans/{name}/{index}.png" for index, name in enumerate(names)]
    for path, image in zip(paths, stored, strict=True):
        files.put(path.parent, path.name, content=deep_png(image))
    dataset = data.load(tmp_path / "scans")
    assert "0 is black and 4095 white" in str(dataset)
    model = trained(tiny(num_layers=1, class_names=["a", "b"]))
    close(first_batch(dataset.validation, model).max(), 900 * 255 / 4095, 2)
    training.train(model, dataset, output=tmp_path / "run", epochs=1, verbose=0)

    saved = ViT.from_preset(tmp_path / "run")
    expected = saved.embed(np.rint(stored[:1] * (255 / 4095)).astype("uint8"))
    for alone in (paths[0], stored[0], Image.open(paths[0])):
        close(saved.embed([alone]), expected, 1e-4)
    with pytest.raises(ValueError, match="reads 4,095 as white.*pixel_range="):
        saved.embed(scans([2**16]))
    assert saved.reconfigure(class_names=["c", "d"]).config.pixel_range is None


def test_a_model_inside_another_takes_the_range_that_it_trains_on():
    vit = tiny(num_layers=1, num_classes=0)
    outer = keras.Sequential([keras.Input((16, 16, 3)), vit, keras.layers.Dense(2)])
    data.prepare((scans([4096, 4096]), np.arange(2)), outer, training=True)
    dark = scans([500])
    close(first_batch(dark, outer), as_rgb(dark * (255 / 4095)), 0.51)


def test_images_that_are_embedded_together_share_a_range():
    model, stored = trained(tiny(num_layers=1)), scans([300, 4096])
    expected = model.embed(np.rint(stored * (255 / 4095)).astype("uint8"))
    for source in (stored, list(stored), list(map(deep_png, stored))):
        close(model.embed(source), expected, 1e-4)


def test_a_stated_window_wins_and_clips():
    stored = scans([3000], low=-1024, dtype="int16")
    found = first_batch(stored, CONFIG.replace(pixel_range=(-160, 240)))
    close(found, as_rgb(np.clip((stored + 160) * (255 / 400), 0, 255)), 0.51)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_a_dark_image_in_a_deep_batch_stays_dark(dtype):
    model, stored = trained(tiny(num_layers=1)), scans([200, 4096], dtype=dtype)
    expected = np.rint(stored * (255 / 4095)).astype("uint8")
    close(first_batch(stored), as_rgb(expected), 0)
    close(model.embed(stored), model.embed(expected), 1e-4)


def test_batches_of_another_range_than_the_models_are_refused():
    model, labels = tiny(num_layers=1), np.arange(2)
    too_early = data.prepare((scans([900, 900]), labels), model)
    train = data.prepare((scans([4096, 900]), labels), model, training=True)
    model.compile()
    with pytest.raises(ValueError, match="Prepare them again"):
        model.fit(train, validation_data=too_early, verbose=0)


def test_a_backbone_keeps_its_window_under_a_new_head():
    backbone = tiny(num_layers=1, num_classes=0, pixel_range=(-160, 240))
    assert backbone.reconfigure(num_classes=2).config.pixel_range == (-160, 240)


def test_plain_integers_are_8_bit_pixels_for_any_model():
    close(first_batch(pixels().astype("int64"), CONFIG.replace(pixel_range=(0, 4095))), pixels(), 0)


@pytest.mark.parametrize(
    "scaled", [pixels() / 240, pixels() / 127.5 - 1, pixels() - 120.0, pixels() * 16.0]
)
def test_floats_of_another_range_are_refused(scaled, tmp_path):
    model = tiny(num_layers=1)
    files.put(tmp_path, "0.npy", content=files.npy(scaled[0]))
    for source in (scaled, tf.data.Dataset.from_tensor_slices(scaled), data.load(tmp_path).train):
        with pytest.raises(ValueError, match="float_range="):
            data.prepare(source, model)
    for read in (model.embed, data.read_image):
        with pytest.raises(ValueError, match="float_range="):
            read(scaled[0])


def test_a_float_range_converts_floats_or_admits_dark_ones():
    model, scaled = trained(tiny(num_layers=1)), (pixels() / 255).astype("float32")
    converting = model.reconfigure(float_range=(0, 1))
    close(converting.embed(scaled), model.embed(pixels()), 1e-4)
    close(first_batch(scaled, converting), pixels(), 1e-3)
    with pytest.raises(ValueError, match="would see white"):
        converting.embed(scaled * 255)
    close(first_batch(scaled, model.reconfigure(float_range=(0, 255))), scaled, 1e-6)
