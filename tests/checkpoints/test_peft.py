"""Adapters that the real PEFT saved give the outputs that it computes."""

import json

import peft
import pytest
import torch
import transformers as hf

from keras_vit import ViT
from keras_vit.checkpoints import files_of, text
from tests.checkpoints import peers
from tests.helpers import close, pixels

pytestmark = pytest.mark.any_backend
QV = {"target_modules": ["q_proj", "v_proj"]}
HEAD = {"modules_to_save": ["classifier"]}


def adapted(model, **settings):
    model = peft.get_peft_model(model, peft.LoraConfig(r=3, lora_alpha=5, **settings))
    torch.manual_seed(1)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += torch.randn_like(weight) / 4
    return model.eval()


def tuned(family, folder, **settings):
    peers.saved(family, folder)
    return adapted(peers.FAMILIES[family][0].from_pretrained(folder), **settings)


def agrees(folder, theirs):
    ours = ViT.from_preset(folder)
    close(ours(pixels()), peers.outputs(theirs, peers.normalized(pixels(), ours.config)), 1e-4)
    return ours


def edit(folder, **changes):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


PATTERNS = {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"1\.attention\.q_proj": 11}}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("vit", QV | HEAD | PATTERNS | {"use_rslora": True}),
        ("vit", {"target_modules": ["fc2", "projection"], "use_dora": True, "bias": "all"} | HEAD),
        ("deit_distilled", {"target_modules": "all-linear", "lora_bias": True}),
        ("dinov2_giant", {"target_modules": ["up_proj", "o_proj"], "modules_to_save": ["norm1"]}),
        ("dinov3_plus", {"target_modules": ["gate_proj", "k_proj"]}),
        ("siglip_vision", {"target_modules": ["attention", "q_proj"]}),
    ],
)
def test_an_adapter_is_merged_alone_and_beside_its_base(family, settings, tmp_path):
    theirs = tuned(family, tmp_path / "base", **settings)
    theirs.save_pretrained(tmp_path / "alone")
    agrees(tmp_path / "alone", theirs.get_base_model())
    theirs.save_pretrained(tmp_path / "base")
    agrees((tmp_path / "base").rename(tmp_path / "moved"), theirs.get_base_model())


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("vit", hf.ViTForImageClassification),
        ("vit_backbone", hf.ViTForImageClassification),
        ("deit_distilled", hf.DeiTForImageClassification),
        ("clip", hf.CLIPForImageClassification),
    ],
)
def test_a_head_of_another_size_replaces_the_bases(family, kind, tmp_path):
    peers.saved(family, tmp_path / "base")
    names = {"id2label": dict(enumerate("vwxyz")), "ignore_mismatched_sizes": True}
    theirs = adapted(kind.from_pretrained(tmp_path / "base", **names), **QV, **HEAD)
    theirs.save_pretrained(tmp_path / "alone")
    assert agrees(tmp_path / "alone", theirs.get_base_model()).class_names is None
    theirs.config.save_pretrained(tmp_path / "alone")
    assert ViT.from_preset(tmp_path / "alone", load_weights=False).class_names == list("vwxyz")


def test_an_adapter_that_transformers_itself_saved(tmp_path):
    peers.saved("vit", tmp_path / "base")
    theirs = hf.ViTForImageClassification.from_pretrained(tmp_path / "base")
    theirs.add_adapter(peft.LoraConfig(init_lora_weights=False, **QV, **HEAD, **PATTERNS))
    theirs.save_pretrained(tmp_path / "alone")
    agrees(tmp_path / "alone", theirs.eval())


def test_an_adapter_beside_a_timm_model(tmp_path):
    timm = peers.import_timm()
    arguments = {"img_size": 16, "patch_size": 4, "embed_dim": 12, "depth": 1, "num_classes": 3}
    base = peers.randomized(timm.create_model("vit_tiny_patch16_224", **arguments))
    timm.models.save_for_hf(base, tmp_path, model_args=arguments, safe_serialization=True)
    base.reset_classifier(4)
    theirs = adapted(base, target_modules=["qkv"], modules_to_save=["head"])
    theirs.save_pretrained(tmp_path)
    ours = ViT.from_preset(tmp_path)
    close(ours(pixels()), theirs(peers.normalized(pixels(), ours.config)).detach(), 1e-4)


def test_the_text_tower_is_adapted_too(tmp_path):
    theirs = tuned("clip", tmp_path / "base", **QV)
    theirs.save_pretrained(tmp_path / "alone")
    tensors = text.read(files_of(tmp_path / "alone")).tensors
    expected = theirs.merge_and_unload().text_model.encoder.layers[1].self_attn.v_proj.weight
    close(tensors["encoder.layers.1.self_attn.v_proj.weight"].read(), expected.detach())


def test_the_adapters_processor_outranks_its_bases(tmp_path):
    tuned("vit", tmp_path / "base", **QV).save_pretrained(tmp_path / "alone")
    settings = {"image_processor": {"size": 16, "image_mean": 0.25}}
    (tmp_path / "base/processor_config.json").write_text(json.dumps(settings))
    assert ViT.from_preset(tmp_path / "alone", load_weights=False).config.mean == (0.25,)
    hf.ViTImageProcessorPil(size=16, image_mean=0.75).save_pretrained(tmp_path / "alone")
    assert ViT.from_preset(tmp_path / "alone", load_weights=False).config.mean == (0.75,)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "type IA3.*merge_and_unload"),
        ({"init_lora_weights": "pissa"}, "pissa.*merge_and_unload"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"use_dora": True}, "lora_magnitude_vector' is missing"),
        ({"base_model_name_or_path": "/moved/away"}, "'/moved/away' is not there.*beside it"),
        ({"base_model_name_or_path": None}, "names no base model"),
    ],
)
def test_what_cannot_be_merged_is_named(changes, message, tmp_path):
    tuned("vit", tmp_path / "base", **QV).save_pretrained(tmp_path / "alone")
    edit(tmp_path / "alone", **changes)
    with pytest.raises((ValueError, OSError), match=message):
        ViT.from_preset(tmp_path / "alone")


def test_another_base_and_a_pickle_are_refused(tmp_path):
    theirs = tuned("vit", tmp_path / "base", **QV)
    theirs.save_pretrained(tmp_path / "alone")
    theirs.save_pretrained(tmp_path / "pickle", safe_serialization=False)
    with pytest.raises(ValueError, match="pickle is never read"):
        ViT.from_preset(tmp_path / "pickle")
    peers.saved("dinov3", tmp_path / "base")
    with pytest.raises(ValueError, match="does not fit its base"):
        ViT.from_preset(tmp_path / "alone")
