"""What is written for transformers and for timm computes there what it computes here."""

import json

import hypothesis
import numpy as np
import pytest
import torch
import transformers as hf
from huggingface_hub import ModelCard
from hypothesis import strategies

from keras_vit import BiT, ViT, export, training
from keras_vit.cli import main
from tests.checkpoints import peers
from tests.helpers import arrays, close, colour_folder, photo, pixels, tiny, trained

pytestmark = pytest.mark.any_backend
PHOTOS = [photo(50, 77), photo(64, 41)]


def check_in_transformers(model, folder):
    export.save(model, folder, format="transformers")
    [name] = json.loads((folder / "config.json").read_text())["architectures"]
    kind = hf.AutoModelForImageClassification if model.num_classes else getattr(hf, name)
    theirs, faults = kind.from_pretrained(folder, output_loading_info=True)
    assert not faults["unexpected_keys"] and all("pooler" in x for x in faults["missing_keys"])
    saved = json.loads((folder / "preprocessor_config.json").read_text())
    processor = getattr(hf, saved["image_processor_type"] + "Pil").from_pretrained(folder)
    found = peers.outputs(theirs, processor(PHOTOS, return_tensors="pt")["pixel_values"])
    features = model.embed(PHOTOS)
    kernel, bias = model.get_weights()[-2:] if model.num_classes else (None, 0)
    close(found, features if kernel is None else features @ kernel + bias, 1e-4)
    return theirs


@pytest.mark.parametrize("family", peers.FAMILIES)
def test_each_family_goes_back_at_a_new_size_with_its_adapters_merged(family, tmp_path):
    peers.saved(family, tmp_path / "start")
    model = ViT.from_preset(tmp_path / "start", image_size=24, lora_rank=2, crop_fraction=0.8)
    check_in_transformers(trained(model), tmp_path / "back")


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("mae", {"image_size": (12, 20)}),
        ("deit_distilled", {"crop_fraction": 0.875, "stretch_before_crop": True}),
        ("dinov2_giant", {"pooling": "token", "crop_fraction": 1.25}),
        ("dinov2_giant", {"pooling": "token", "image_size": (12, 28)}),
        ("dinov2_registers", {"pooling": "token", "image_size": (24, 16)}),
        ("siglip", {"pooling": "average", "multi_label": True}),
    ],
)
def test_a_new_head_goes_back_with_its_names(family, changes, tmp_path):
    peers.saved(family, tmp_path / "start")
    model = ViT.from_preset(tmp_path / "start", class_names=["é", "<b>", "c"], **changes)
    theirs = check_in_transformers(trained(model), tmp_path / "back")
    assert theirs.config.id2label == {0: "é", 1: "<b>", 2: "c"}
    assert theirs.config.problem_type.startswith("multi") == model.config.multi_label


def test_a_single_output_goes_back_as_a_sigmoid(tmp_path):
    theirs = check_in_transformers(trained(tiny(class_names=["ill"])), tmp_path / "back")
    assert theirs.config.problem_type == "multi_label_classification"


@pytest.mark.parametrize("kind", ["transformers", "timm"])
@pytest.mark.parametrize("names", [["price"], ["price", "share"]])
def test_numbers_go_back_in_their_own_units(kind, names, tmp_path):
    model, images = trained(tiny(task="regression", class_names=names)), pixels(2)
    model.get_layer("target_scale").adapt(np.array([[9e4, 0.1], [3e5, 0.4]])[:, : len(names)])
    export.save(model, tmp_path, format=kind)
    with torch.no_grad():
        inputs = peers.normalized(images, model.config)
        if kind == "timm":
            found = peers.import_timm().create_model(f"local-dir:{tmp_path}", True).eval()(inputs)
        else:
            theirs = hf.AutoModelForImageClassification.from_pretrained(tmp_path)
            assert theirs.config.problem_type == "regression"
            found = theirs(inputs).logits
    expected = pytest.approx(model.estimate(images), rel=1e-4)
    assert found.numpy() == expected and ViT.from_preset(tmp_path).estimate(images) == expected
    assert ModelCard.load(tmp_path / "README.md").data.pipeline_tag is None


def test_a_folder_for_timm_remembers_several_labels(tmp_path):
    model = trained(tiny(class_names=["a", "b", "c"], multi_label=True))
    export.save(model, tmp_path, format="timm")
    [answer] = ViT.from_preset(tmp_path).classify(pixels(1))
    logits = torch.tensor(model.predict_on_batch(pixels(1)))
    close([chance for _, chance in sorted(answer)], logits.sigmoid()[0])
    kept = ViT.from_preset(tmp_path, class_names=["c", "d"], keep_classes=True)
    assert kept.config.multi_label


def test_a_resnet_goes_back(tmp_path):
    model = BiT(image_size=32, depths=(1, 1), width=8, groups=4, num_classes=3, kernel_epsilon=1e-8)
    check_in_transformers(trained(model), tmp_path / "back")


@pytest.mark.parametrize(
    "family", ["siglip", "clip", "clip_classifier", "dinov2_registers", "dinov3_plus"]
)
def test_timm_has_the_heads_that_transformers_lacks(family, tmp_path, monkeypatch):
    timm = peers.import_timm()
    monkeypatch.setitem(hf.utils.import_utils.BACKENDS_MAPPING, "timm", (lambda: True, ""))
    monkeypatch.setattr(hf.utils, "is_timm_available", lambda: True)  # It asks for torchvision.
    changes = {"pooling": "token"} if family == "dinov2_registers" else {}
    peers.saved(family, tmp_path / "start")
    model = trained(
        ViT.from_preset(tmp_path / "start", class_names=["a", "b"], image_size=(16, 24), **changes)
    )
    if family != "dinov2_registers":
        with pytest.raises(ValueError, match='cannot express .*format="timm"'):
            export.save(model, tmp_path / "back", format="transformers")
    assert not (tmp_path / "back").exists()
    export.save(model, tmp_path / "back", format="timm")
    images = pixels(2, (16, 24))
    inputs, expected = peers.normalized(images, model.config), model.predict_on_batch(images)
    with torch.no_grad():
        close(timm.create_model(f"local-dir:{tmp_path}/back", True).eval()(inputs), expected, 1e-4)
    theirs = hf.AutoModelForImageClassification.from_pretrained(tmp_path / "back")
    close(peers.outputs(theirs, inputs), expected, 1e-4)
    assert theirs.config.id2label == {0: "a", 1: "b"}


@pytest.mark.parametrize(
    "setting",
    [
        {"merge_tokens": 2},
        {"mlp": "locality"},
        {"positions": "2d"},
        {"pre_logits_dim": 8},
        {"cosine_head": True},
        {"stem": {"depths": (), "width": 8, "groups": 4}, "patch_size": 1},
        {"crop_fraction": 0.9, "image_size": (16, 24)},
        {"pixel_range": (0, 4095)},
        {"float_range": (0, 1)},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_what_transformers_cannot_express_is_refused_by_name(setting, tmp_path):
    with pytest.raises(ValueError, match=f"cannot express `{next(iter(setting))}="):
        export.save(tiny(**setting), tmp_path / "back", format="transformers")
    assert not list(tmp_path.iterdir())


@hypothesis.settings(max_examples=30, deadline=None, derandomize=True, database=None)
@hypothesis.given(
    strategies.sampled_from(["transformers", "timm"]),
    strategies.sampled_from(
        [
            {},
            {"distillation_token": True, "pooling": "distilled"},
            {"layer_scale": 1.0, "pooling": "token_and_average", "registers": 2, "mlp_dim": 32},
            {"layer_scale": 1.0, "positions": "rope", "key_bias": False, "norm_epsilon": 1e-5},
            {"pre_norm": True, "patch_bias": False, "norm_epsilon": 1e-5},
            {"pooling": "attention"},
            {"pooling": "patch_average", "final_norm": "after_pooling"},
        ]
    ),
    strategies.fixed_dictionaries(
        {
            "num_classes": strategies.sampled_from([0, 3]),
            "channels": strategies.sampled_from([1, 3]),
            "num_layers": strategies.integers(1, 2),
            "activation": strategies.sampled_from(["gelu", "quick_gelu", "gelu_tanh"]),
        }
    ),
)
def test_what_is_written_is_read_back_exactly(tmp_path_factory, kind, family, settings):
    model, folder = trained(tiny(**family, **settings)), tmp_path_factory.mktemp("back")
    try:
        export.save(model, folder, format=kind)
    except ValueError as error:
        hypothesis.assume("cannot express" not in str(error))
        raise
    copy, expected = arrays(ViT.from_preset(folder)), arrays(model)
    assert copy.keys() == expected.keys()
    for name in expected:
        np.testing.assert_array_equal(copy[name], expected[name], name)


def test_a_derivative_of_dinov3_is_said_to_need_its_licence(tmp_path, capsys):
    peers.saved("dinov3_plus", tmp_path / "start")
    assert main(["export", str(tmp_path / "start"), str(tmp_path / "a"), "--format=timm"]) == 0
    card = ModelCard.load(tmp_path / "a/README.md")
    assert (card.data.license, card.data.license_name) == ("other", "dinov3-license")
    assert "a copy of its text" in card.text and "a copy of its text" in capsys.readouterr().err


def test_the_card_has_the_source_its_licence_and_a_runs_results(tmp_path, blank_pictures):
    model = tiny(num_layers=1, source="mae_b16", family="mae")
    run = training.train(
        model, colour_folder(tmp_path / "photos"), output=tmp_path / "run", verbose=0
    )
    assert (
        main(["export", str(tmp_path / "run"), str(tmp_path / "a"), "--format=transformers"]) == 0
    )
    export.save(model, tmp_path / "b", format="transformers")
    for name in "ab":
        card = ModelCard.load(tmp_path / name / "README.md")
        assert (card.data.license, card.data.base_model) == (
            "cc-by-nc-4.0",
            "facebook/vit-mae-base",
        )
        assert f"accuracy | {round(run.metrics['validation_accuracy'], 4)} |" in card.text
        assert len(list((tmp_path / name).iterdir())) == 4
    export.save(trained(model), tmp_path / "b", format="transformers")
    assert "accuracy" not in (tmp_path / "b/README.md").read_text()

    (tmp_path / "b/README.md").write_text("My own words")
    with pytest.raises(ValueError, match="Nothing was replaced"):
        export.save(model, tmp_path / "b", format="transformers")
