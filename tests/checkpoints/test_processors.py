"""Every form of an image processor's config gives the pixels that transformers computes."""

import json

import numpy as np
import pytest
import transformers as hf

from keras_vit import ViT, data
from keras_vit.checkpoints import PRESETS
from keras_vit.checkpoints.formats import processors
from keras_vit.images import resize
from tests.checkpoints import peers
from tests.helpers import close, photo

pytestmark = pytest.mark.any_backend
CROP = {"crop_size": {"height": 16, "width": 16}, "do_center_crop": True}


def opened(folder, kind, settings, file="preprocessor_config.json", **overrides):
    peers.saved("deit", folder)
    settings = {"image_processor_type": f"{kind}ImageProcessor"} | settings
    whole = settings if file.startswith("pre") else {"image_processor": settings}
    (folder / file).write_text(json.dumps(whole))
    return ViT.from_preset(folder, **overrides)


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
        ("ViT", {"size": {"height": 11, "width": 21}, **CROP}),
        ("CLIP", {"size": 13, "crop_size": 16}),
        ("ViT", {"size": 16, "crop_pct": 0.5, "pad_size": {"height": 20, "width": 20}}),
        ("ConvNext", {"size": 16, "crop_pct": 0.7}),
        ("Beit", {"size": 16}),
    ],
)
def test_the_pixels_are_transformers(kind, settings, tmp_path):
    model = opened(tmp_path, kind, settings)
    theirs = getattr(hf, f"{kind}ImageProcessorPil").from_pretrained(tmp_path)
    for picture in (photo(50, 77), photo(301, 240), photo(9, 9)):
        ours = resize(np.asarray(picture), model.config)[None]
        close(peers.normalized(ours, model.config), theirs(picture)["pixel_values"], 1e-4)
    written = processors.write(model.config)
    again = getattr(hf, written["image_processor_type"] + "Pil").from_dict(written)
    close(again(photo(50, 77))["pixel_values"], theirs(photo(50, 77))["pixel_values"], 1e-4)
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
        ({"size": 12, "do_pad": True, "pad_size": CROP["crop_size"]}, "pads below"),
    ],
)
def test_resizing_that_cannot_be_followed_is_refused_until_replaced(settings, fault, tmp_path):
    with pytest.raises(ValueError, match=f"{fault}.*crop_fraction=None"):
        opened(tmp_path, "ViT", settings)
    with pytest.raises(ValueError, match=fault):
        ViT.from_preset(tmp_path, num_classes=0)
    for overrides in ({"crop_fraction": None}, {"num_classes": 3}):
        config = ViT.from_preset(tmp_path, False, **overrides).config
        assert (config.image_size, config.crop_fraction) == ((16, 16), None)


def test_an_unknown_processor_and_statistics_of_other_channels_are_refused(tmp_path):
    with pytest.raises(ValueError, match="is a MobileViTImageProcessor"):
        opened(tmp_path, "MobileViT", {"size": 16})
    with pytest.raises(ValueError, match="2 values of image_mean for 3"):
        opened(tmp_path, "ViT", {"size": 16, "image_mean": [0.1, 0.2]})


@pytest.mark.parametrize(
    ("config", "preset"),
    [
        (hf.Dinov2WithRegistersConfig(image_size=518, patch_size=14), "dinov2_reg_b14"),
        (hf.CLIPVisionConfig(), "clip_b32"),
        (hf.SiglipConfig(), "siglip_b16"),
        (hf.SiglipConfig(text_config={"vocab_size": 256_000}), "siglip2_b16"),
        (hf.ViTMAEConfig(), "mae_b16"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_without_a_processor_the_familys_preprocessing_applies(config, preset, tmp_path):
    config.save_pretrained(tmp_path)
    small = {"hidden_dim": 12, "num_layers": 1, "mlp_dim": 8}
    ours, published = ViT.from_preset(tmp_path, False, **small).config, PRESETS[preset].config()
    for name in ("image_size", "mean", "std", "interpolation", "crop_fraction"):
        assert getattr(ours, name) == getattr(published, name), name
