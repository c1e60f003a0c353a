import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from keras_vit import ViT
from keras_vit.checkpoints.formats import timm
from keras_vit.checkpoints.presets import PRESETS
from keras_vit.checkpoints.tensors import Folder
from tests.helpers import ROOT, close

FILES = ROOT / "tests/checkpoints/files"


@pytest.mark.parametrize("name", ["timm_vit", "timm_root_hybrid", "timm_average"])
def test_logits_match_timm(name):
    expected, model = np.load(FILES / f"{name}.expected.npz"), ViT.from_preset(FILES / name)
    close(model.predict_on_batch(expected["images"]), expected["logits"], 1e-4)
    assert (model.config.interpolation, model.config.crop_fraction) == ("bicubic", 0.9)
    if "larger_images" in expected:
        larger = model.reconfigure(image_size=expected["larger_images"].shape[1:3])
        close(larger.predict_on_batch(expected["larger_images"]), expected["larger_logits"], 1e-4)


def test_a_hybrid_with_stages_matches_timm(tmp_path):
    """R26 is too large to keep, so its weights are drawn as they were for timm's logits."""
    shutil.copy(FILES / "timm_hybrid/config.json", tmp_path)
    rng, tensors = np.random.RandomState(0), {}
    for name, shape in json.loads((FILES / "timm_hybrid/shapes.json").read_text()).items():
        centre = "norm" in name and name.endswith("weight")
        tensors[name] = rng.uniform(centre - 0.2, centre + 0.2, shape).astype("float32")
    save_file(tensors, tmp_path / "model.safetensors")
    expected = np.load(FILES / "timm_hybrid.expected.npz")
    close(ViT.from_preset(tmp_path).predict_on_batch(expected["images"]), expected["logits"], 1e-4)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FILES / "timm_vit", tmp_path / "timm")


def edit(folder, model_args=(), **settings):
    config = json.loads((folder / "config.json").read_text()) | settings
    config["model_args"].update(model_args)
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.any_backend
class TestReading:
    def test_label_names_and_a_headless_model(self, folder):
        edit(folder, label_names=list("abcde"))
        assert ViT.from_preset(folder).class_names == list("abcde")
        tensors = load_file(folder / "model.safetensors")
        save_file(
            {k: v for k, v in tensors.items() if "head" not in k}, folder / "model.safetensors"
        )
        with pytest.raises(ValueError, match="'head.weight' is missing"):
            ViT.from_preset(folder)
        edit(folder, num_classes=0)
        assert ViT.from_preset(folder).output_shape == (None, 32)

    @pytest.mark.parametrize(
        ("change", "message"),
        [
            ({"architecture": "resnet50"}, "unsupported variant.*'resnet50'"),
            ({"model_args": {"global_pool": "map"}}, "unsupported variant.*'map'"),
            ({"model_args": {"reg_tokens": 4}}, "unsupported variant.*reg_tokens"),
            ({"model_args": {"depth": 10**9}}, "'blocks.2.attn.qkv.weight' is missing"),
            ({"model_args": {"depth": 1}}, "does not use: blocks.1"),
            ({"model_args": {"embed_dim": 2**20}}, r"\(32, 3, 8, 8\).*\(1048576, 3, 8, 8\)"),
            ({"pretrained_cfg": 3}, "wrong type"),
        ],
    )
    def test_bad_configs_are_named(self, folder, change, message):
        edit(folder, **change)
        with pytest.raises(ValueError, match=message):
            ViT.from_preset(folder)

    def test_presets_describe_what_timm_publishes(self, tmp_path):
        published = json.loads((FILES / "timm_configs.json").read_text())
        rows = [row for row in PRESETS.values() if str(row.repository).startswith("timm/")]
        assert {row.repository for row in rows} == published.keys()
        for row in rows:
            read = timm.read(Folder(tmp_path), published[row.repository], load_weights=False)
            assert read.config == row.config(), row.repository
