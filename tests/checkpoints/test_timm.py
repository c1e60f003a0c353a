import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from keras_vit import ViT
from keras_vit.checkpoints.formats import timm
from keras_vit.checkpoints.formats.timm_names import arguments_of
from keras_vit.checkpoints.presets import PRESETS
from keras_vit.checkpoints.tensors import Folder
from tests.checkpoints import peers
from tests.helpers import ROOT, close, pixels

FILES = ROOT / "tests/checkpoints/files"


@pytest.mark.parametrize("name", ["timm_vit", "timm_root_hybrid", "timm_average"])
def test_logits_match_timm(name):
    expected, model = np.load(FILES / f"{name}.expected.npz"), ViT.from_preset(FILES / name)
    close(model.predict_on_batch(expected["images"]), expected["logits"], 1e-4)
    assert (model.config.interpolation, model.config.crop_fraction) == ("bicubic", 0.9)
    if "larger_images" in expected:
        larger = model.reconfigure(image_size=expected["larger_images"].shape[1:3])
        close(larger.predict_on_batch(expected["larger_images"]), expected["larger_logits"], 1e-4)


@pytest.mark.slow_to_compile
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
    @pytest.mark.parametrize("prefix", ["module._orig_mod.", "timm_model."])
    def test_a_wrappers_prefix_is_dropped(self, prefix, folder):
        file, expected = folder / "model.safetensors", np.load(FILES / "timm_vit.expected.npz")
        tensors = load_file(file)
        wrapped = {prefix + name: tensor for name, tensor in tensors.items()}
        save_file(wrapped, file)
        close(ViT.from_preset(folder)(expected["images"]), expected["logits"], 1e-4)
        save_file(wrapped | {"head.bias": tensors["head.bias"] + 1}, file)
        with pytest.raises(ValueError, match="one tensor twice"):
            ViT.from_preset(folder)

    def test_an_older_flat_config_means_what_it_does_in_timm(self, tmp_path):
        settings = {"architecture": "vit_tiny_patch16_224", "num_classes": 2, "labels": ["x", "y"]}
        (tmp_path / "config.json").write_text(json.dumps(settings))
        library = peers.import_timm()
        with torch.device("meta"):
            theirs = library.create_model(f"local-dir:{tmp_path}", depth=1).pretrained_cfg
        ours = timm.read(Folder(tmp_path), settings, False).config
        assert list(ours.class_names) == theirs["label_names"]
        found = (ours.mean, ours.std, ours.crop_fraction, ours.interpolation)
        assert found == tuple(theirs[key] for key in ("mean", "std", "crop_pct", "interpolation"))

    def test_a_head_of_one_output_is_kept_for_regression(self, folder):
        tensors, expected = (
            load_file(folder / "model.safetensors"),
            np.load(FILES / "timm_vit.expected.npz"),
        )
        tensors |= {name: tensors[name][:1] for name in ("head.weight", "head.bias")}
        save_file(tensors, folder / "model.safetensors")
        edit(folder, num_classes=1)
        model = ViT.from_preset(folder, task="regression")
        close(model(expected["images"]), expected["logits"][:, :1], 1e-4)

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
            ({"model_args": {"global_pool": "max"}}, "unsupported variant.*'max'"),
            ({"model_args": {"qk_norm": True}}, "unsupported variant.*qk_norm"),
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
        library = peers.import_timm()
        for row in (row for row in PRESETS.values() if str(row.repository).startswith("timm/")):
            published = library.get_pretrained_cfg(row.repository.removeprefix("timm/")).to_dict()
            settings = {"architecture": published["architecture"], "pretrained_cfg": published}
            assert timm.read(Folder(tmp_path), settings, False).config == row.config(), row
            assert published["license"] == row.licence.lower()

    def test_every_name_that_is_read_means_what_it_does_in_timm(self, tmp_path):
        """Above all in what no tensor shows: the heads, the activation and the epsilon."""
        library = peers.import_timm()
        names = [name for name in library.list_models() if arguments_of(name)]
        assert len(names) > 130
        activations = {"GELU": "gelu", "GELUTanh": "gelu_tanh", "QuickGELU": "quick_gelu"}
        for name in names:
            ours = timm.read(Folder(tmp_path), {"architecture": name}, False).config
            with torch.device("meta"):
                theirs = library.create_model(name, depth=1)
            [block], is_after = theirs.blocks, hasattr(theirs.fc_norm, "weight")
            assert (ours.num_heads, ours.norm_epsilon) == (block.attn.num_heads, block.norm1.eps), (
                name
            )
            assert (ours.mlp_dim, ours.hidden_dim) == block.mlp.fc2.weight.shape[::-1], name
            assert ours.activation == activations.get(type(block.mlp.act).__name__, "gelu"), name
            assert ours.num_prefix_tokens == theirs.num_prefix_tokens, name
            assert (ours.final_norm == "after_pooling") == is_after, name
            assert ("average" in ours.pooling) == (theirs.global_pool == "avg"), name


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("vit_base_patch16_224", {"global_pool": "avg"}),
        ("vit_base_patch16_clip_quickgelu_224", {}),
        ("vit_so400m_patch16_siglip_256", {}),
        ("vit_giant_patch14_reg4_dinov2", {}),
        ("vit_medium_patch16_reg4_gap_256", {}),
        ("vit_small_plus_patch16_dinov3_qkvb", {}),
        ("vit_small_patch16_dinov3", {"global_pool": "token"}),
        ("deit_tiny_distilled_patch16_224", {}),
        ("deit3_small_patch16_224", {}),
    ],
)
@pytest.mark.slow_to_compile
def test_each_family_matches_timm_at_two_sizes(name, arguments, tmp_path):
    library = peers.import_timm()
    arguments = {"img_size": 16, "patch_size": 4, "embed_dim": 24, "num_heads": 2, **arguments}
    arguments |= {"depth": 2, "num_classes": 3, "dynamic_img_size": True}
    theirs = peers.randomized(library.create_model(name, **arguments))
    library.models.save_for_hf(theirs, tmp_path, model_args=arguments, safe_serialization=True)
    for size in [(16, 16), (24, 12)]:
        ours, images = ViT.from_preset(tmp_path, image_size=size), pixels(2, size)
        with torch.no_grad():
            close(ours(images), theirs(peers.normalized(images, ours.config)), 1e-4)
