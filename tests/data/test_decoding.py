"""Training, evaluation and `classify` see the same picture."""

import numpy as np
import pytest

from keras_vit import ViTConfig, data
from keras_vit.backend.tf_data import tf
from keras_vit.data import decoding
from tests import files
from tests.helpers import close, tiny, trained

pytestmark = pytest.mark.any_backend

CONFIG = ViTConfig(image_size=(32, 48), patch_size=8)
FORMS = dict(sorted(files.forms().items()))
FAST = [
    "jpeg",
    "jpeg broken exif",
    "jpeg broken profile",
    "jpeg grey",
    "jpeg orientation 1",
    "jpeg progressive",
    "jpeg srgb",
    "jpeg with a trailer",
    "jpeg with two pictures",
]


def whole(split, config=CONFIG, **options):
    config = config.replace(num_classes=0)  # Any labels will do.
    return next(data.prepare(split, config, 100, **options).as_numpy_iterator())


def test_every_form_reaches_the_model_as_classify_sees_it(tmp_path):
    for name, (content, *_) in FORMS.items():
        files.put(tmp_path, f"{name}/image", content=content)
    split = data.load(tmp_path, validation_fraction=0, layout="folders").train
    assert [
        name for name, form in zip(FORMS, split.images.forms, strict=True) if form.is_plain
    ] == FAST
    expected = np.array([data.read_image(path) for path in split.paths], float)
    close(whole(split)[0], expected, 0.5)
    cropped = data.FixedCrop(fraction=1)
    images, labels = whole(split, training=True, augment=[cropped], seed=0)
    close(images, expected[labels], 0.5)
    contents = tf.data.Dataset.from_tensor_slices([content for content, *_ in FORMS.values()])
    close(whole(contents), expected, 0)


def test_ordinary_files_never_enter_python(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "as_pixels", None)
    files.put(tmp_path, "a.jpg", content=FORMS["jpeg srgb"][0])
    files.put(tmp_path, "b.jpg", content=FORMS["jpeg grey"][0])
    found = whole(data.load(tmp_path, validation_fraction=0).train)
    close(found.astype(int), [files.PICTURE, files.GREY], 4)
    contents = [FORMS[name][0] for name in ("jpeg", "jpeg srgb", "png")]
    close(whole(tf.data.Dataset.from_tensor_slices(contents)).astype(int), [files.PICTURE] * 3, 4)


def test_bands_in_folders_and_in_classify(tmp_path):
    bands = np.random.default_rng(0).integers(0, 2**16, (2, 16, 16, 5), "uint16")
    layout = {"photometric": "minisblack", "planarconfig": "contig"}
    files.put(tmp_path, "a/1.tif", content=files.tiff(bands[0], **layout))
    files.put(tmp_path, "b/1.npy", content=files.npy(bands[1] / 257))
    split, model = data.load(tmp_path).train, trained(tiny(channels=5))
    close(whole(split, model.config)[0], bands / 257, 1e-4)
    close(model.embed(split.paths), model.embed(bands / 257), 1e-4)
    with pytest.raises(ValueError, match="has 5"):
        whole(split)
    files.put(tmp_path, "b/2.png")
    with pytest.raises(ValueError, match="(?s)number of bands.*has 5.*2.png has 3"):
        data.load(tmp_path)


def test_a_fourth_band_is_read_as_the_model_needs(tmp_path):
    for name in ("tiff alpha", "tiff infrared"):
        files.put(tmp_path, name, content=FORMS[name][0])
    split = data.load(tmp_path, validation_fraction=0).train
    rgba = np.dstack([files.PICTURE, files.ALPHA])
    close(whole(split, CONFIG.replace(channels=4)), [rgba, rgba], 0)
    close(whole(split), [files.OVER_WHITE, files.PICTURE], 1)
    files.put(tmp_path, "photo", content=files.jpeg())
    with pytest.raises(ValueError, match="photo: The model takes 4 channels"):
        whole(data.load(tmp_path, validation_fraction=0).train, CONFIG.replace(channels=4))
