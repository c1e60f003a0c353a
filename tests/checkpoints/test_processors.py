"""Every form of an image processor's config gives the pixels that transformers computes."""

import json

import numpy as np
import pytest
import transformers as hf

from keras_vit import ViT, data
from keras_vit.images import resize
from tests.checkpoints import peers
from tests.helpers import close, photo

pytestmark = pytest.mark.any_backend
CROP = {"crop_size": {"height": 16, "width": 16}, "do_center_crop": True}


def opened(folder, kind, settings, file="preprocessor_config.json"):
    peers.saved("deit", folder)
    settings = {"image_processor_type": f"{kind}ImageProcessor"} | settings
    whole = settings if file.startswith("pre") else {"image_processor": settings}
    (folder / file).write_text(json.dumps(whole))
    return ViT.from_preset(folder)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        *((kind, {}) for kind in ("ViT", "DeiT", "CLIP", "Bit", "Siglip")),
        ("ViT", {"size": 20}),
        ("ViT", {"size": [20, 12], "resample": 0}),
        ("ViT", {"size": {"height": 23, "width": 30}, **CROP}),
        ("ViT", {"size": {"shortest_edge": 19}, **CROP, "resample": 1}),
        ("ViT", {"size": 16, "crop_size": 8, "rescale_factor": 1 / 127.5, "image_mean": 1}),
        ("DeiT", {"size": 21, "crop_size": 16}),
        ("DeiT", {"size": 20, "do_center_crop": False}),
        ("DeiT", {"size": 16, "crop_size": 16, "do_normalize": False, "do_rescale": False}),
        ("CLIP", {"size": 16, "crop_size": 16}),
        ("CLIP", {"size": {"height": 20, "width": 20}, **CROP}),
        ("Bit", {"size": {"shortest_edge": 25}, "crop_size": {"height": 24, "width": 12}}),
        ("Bit", {"size": 18, "crop_size": 16, "image_std": [0.1, 0.2, 0.3]}),
    ],
)
def test_the_pixels_are_transformers(kind, settings, tmp_path):
    model = opened(tmp_path, kind, settings)
    theirs = getattr(hf, f"{kind}ImageProcessorPil").from_pretrained(tmp_path)
    for picture in (photo(50, 77), photo(301, 240), photo(9, 9)):
        ours = resize(np.asarray(picture), model.config)[None]
        close(peers.normalized(ours, model.config), theirs(picture)["pixel_values"], 1e-4)
    picture = np.asarray(photo(301, 240))
    if model.config.interpolation != "nearest":
        [batch] = data.prepare(picture[None], model)
        close(np.array(batch[0]), resize(picture, model.config), 2)


def test_older_names_and_a_processor_that_was_saved_with_a_tokeniser(tmp_path):
    old = {"image_processor_type": None, "feature_extractor_type": "CLIPFeatureExtractor"}
    config = opened(
        tmp_path, "", old | {"size": 20, "crop_size": 16}, "processor_config.json"
    ).config
    assert (config.crop_fraction, config.stretch_before_crop) == (0.8, False)


def test_of_two_processors_the_one_that_transformers_takes_is_read(tmp_path):
    opened(tmp_path, "ViT", {"size": 16, "image_mean": 0.25})
    model = opened(tmp_path, "ViT", {"size": 16, "image_mean": 0.75}, "processor_config.json")
    theirs = hf.ViTImageProcessorPil.from_pretrained(tmp_path).image_mean
    close(np.mean(model.config.mean), np.mean(theirs))


@pytest.mark.parametrize(
    ("settings", "fault"),
    [
        ({"size": {"shortest_edge": 16, "longest_edge": 20}}, "limits the longer side"),
        ({"size": {"max_height": 16, "max_width": 16}}, "limits the longer side"),
        ({"size": {"shortest_edge": 16}}, "shapes as they are"),
        ({"do_resize": False, **CROP}, "without resizing"),
        ({"size": 12, **CROP}, "pads"),
    ],
)
def test_a_form_that_cannot_be_followed_is_named(settings, fault, tmp_path):
    with pytest.warns(UserWarning, match=fault):
        assert opened(tmp_path, "ViT", settings).image_size == (16, 16)
