"""Large photos are decoded small, and files are read ahead of the model but not far."""

import keras
import numpy as np
import pytest
from PIL import Image, ImageOps

from keras_vit import ViTConfig, data
from keras_vit.images import as_pixels
from keras_vit.inference import prefetched
from tests import reference
from tests.helpers import arrays, close, photo, pixels, tiny, trained

CONFIG = ViTConfig(image_size=(32, 48), patch_size=8)


@pytest.mark.any_backend
@pytest.mark.parametrize(("mode", "orientation"), [("RGB", 1), ("RGB", 6), ("L", 3)])
def test_a_large_photo_decoded_small_is_the_same_picture(tmp_path, mode, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    photo(1203, 1701).convert(mode).save(path := tmp_path / "a.jpg", exif=exif, quality=95)
    upright = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    expected = np.array(upright.resize((48, 32), Image.Resampling.BILINEAR), float)

    assert as_pixels(path, least=72).shape[:2] == tuple(-(-np.array(upright.size[::-1]) // 8))
    assert data.read_image(path).shape[:2] == upright.size[::-1]
    [(_, for_classify)] = prefetched(path, CONFIG, 1)
    close(for_classify.result(), expected, 3)
    whole = {"training": True, "augment": [data.FixedCrop(fraction=1)]}
    for options, tolerance in (({}, 3), (whole, 6)):  # A crop is cut from a reduced copy.
        [found] = next(data.prepare([path], CONFIG, **options).as_numpy_iterator())
        close(found, expected, tolerance)
        assert np.abs(found - expected).mean() < 1


@pytest.mark.any_backend
def test_files_are_read_a_bounded_way_ahead_and_in_order(tmp_path):
    taken = []

    def paths():
        for index in range(30):
            Image.new("L", (9, 9), index).save(path := tmp_path / f"{index}.png")
            taken.append(path)
            yield path

    for index, (path, found) in enumerate(prefetched(paths(), CONFIG, 4)):
        assert path == taken[index] and (found.result() == index).all()
        assert len(taken) == min(index + 5, 30)
    assert index == 29


@pytest.mark.skipif(keras.config.backend() != "jax", reason="Only JAX compiles for each size")
def test_jax_compiles_for_a_few_sizes(monkeypatch):
    model, sizes = trained(tiny(num_layers=1)), []
    layer = model.get_layer("normalization")
    call = layer.call
    monkeypatch.setattr(layer, "call", lambda images: sizes.append(len(images)) or call(images))
    for count in (3, 4, 5, 6, 7, 8, 11):
        expected = [reference.features(x, arrays(model), model.config) for x in pixels(count)]
        close(model.embed(pixels(count), batch_size=8), expected)
    assert sizes == [4, 8]
