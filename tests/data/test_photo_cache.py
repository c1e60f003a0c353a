"""Large photos are decoded once, and what a model sees does not depend on that."""

import copy
import os

import numpy as np
import pytest
from PIL import Image

from keras_vit import ViTConfig, data
from keras_vit.data import decoding
from keras_vit.data.sources import photo_cache
from tests.scenes import save

pytestmark = pytest.mark.any_backend


def photo(seed, size=(200, 300)):
    """Smooth, with enough noise to be a large file."""
    rng = np.random.default_rng(seed)
    coarse = Image.fromarray(rng.integers(20, 200, (4, 6, 3), "uint8"))
    noise = rng.integers(0, 20, (*size, 3), "uint8")
    return np.asarray(coarse.resize(size[::-1], Image.BICUBIC)) + noise


@pytest.fixture
def photos(tmp_path):
    for number in range(4):
        save(tmp_path / f"{number}.png", photo(number))
    save(tmp_path / "small.png", photo(9, (3, 3)))
    return data.load(tmp_path, validation_fraction=0).train


@pytest.fixture
def decoded(monkeypatch):
    paths, read = [], decoding.as_pixels
    monkeypatch.setattr(decoding, "as_pixels", lambda x, *rest: paths.append(x) or read(x, *rest))
    return paths


def images(split, config, **options):
    return np.concatenate(list(data.prepare(split, config, **options).as_numpy_iterator()))


def config(**fields):
    return ViTConfig(**{"image_size": 32, "patch_size": 8} | fields)


@pytest.mark.parametrize("augment", [[], ["flip", data.RandAugment()], [data.RandomCrop(0.7)]])
def test_a_warm_a_cold_and_a_full_cache_give_the_same(augment, photos, decoded, monkeypatch):
    options = {"training": True, "augment": augment, "seed": 3}
    cold, warm = (images(photos, config(), **options) for _ in range(2))
    assert [os.path.basename(path) for path in decoded[5:]] == ["small.png"]
    monkeypatch.setenv("KERAS_VIT_MAX_PHOTO_CACHE_BYTES", "1")
    fresh = copy.deepcopy(photos)
    full = [images(fresh, config(), **options) for _ in range(2)][1]
    assert len(decoded) == 16
    assert np.array_equal(cold, warm) and np.array_equal(cold, full)


def test_smaller_photos_are_kept_only_while_all_fit_in_memory(tmp_path, decoded, monkeypatch):
    save(tmp_path / "a.png", photo(0, (16, 24)))
    found = []
    for memory, decodings in ((3 * 32 * 32, 1), (3 * 32 * 32 - 1, 2)):
        monkeypatch.setattr(photo_cache, "_FITS_IN_MEMORY", memory)
        split = data.load(tmp_path, validation_fraction=0).train
        decoded.clear()
        found += [images(split, config(), training=True, seed=0) for _ in range(2)]
        assert len(decoded) == decodings
    assert all(np.array_equal(found[0], other) for other in found[1:])


def test_each_model_gets_its_own_size_and_rule(photos):
    whole = Image.fromarray(photo(0))
    cases = [
        (config(), whole.resize((32, 32), Image.BILINEAR)),
        (config(interpolation="nearest"), None),
        (config(image_size=(16, 48)), whole.resize((48, 16), Image.BILINEAR)),
        (config(crop_fraction=0.8), whole.resize((60, 40), Image.BILINEAR).crop((14, 4, 46, 36))),
    ]
    for own, expected in cases * 2:
        found = images(photos, own)[0].astype(int)
        if expected is None:
            assert np.abs(found - np.asarray(cases[0][1])).max() > 5
        else:
            assert np.abs(found - np.asarray(expected)).max() <= 1


def test_a_changed_file_is_read_again(photos):
    batches = data.prepare(photos, config())
    before = next(batches.as_numpy_iterator())
    Image.fromarray(photo(1)).save(photos.paths[0])
    after = next(batches.as_numpy_iterator())
    assert np.array_equal(after[0], before[1]) and not np.array_equal(after[0], before[0])
