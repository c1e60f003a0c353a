"""Each family computes what transformers does, and works with the rest of the package."""

import json

import keras
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

from keras_vit import (
    MaskedAutoencoder,
    MaskedPatchModel,
    ViT,
    evaluation,
    export,
    inspection,
    training,
)
from tests.checkpoints import peers
from tests.helpers import arrays, close, colour_folder, photo, pixels, tiny, trained

OWN_LAYERS = ["siglip", "clip", "dinov2_registers", "dinov3_plus", "deit_distilled", "mae"]


# These are other files for layers that the rest of their family runs on each backend.
SAME_LAYERS = ("siglip_vision", "clip_vision", "clip_projection", "deit")


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=[pytest.mark.any_backend] if name in SAME_LAYERS else [])
        for name in peers.FAMILIES
        if not name.startswith("vit")
    ],
)
def test_outputs_match_at_the_trained_size_and_at_another(family, tmp_path):
    theirs = peers.saved(family, tmp_path)
    for size in [(16, 16), (24, 12)]:
        ours, images = ViT.from_preset(tmp_path, image_size=size), pixels(2, size)
        expected = peers.outputs(theirs, peers.normalized(images, ours.config))
        close(ours.predict_on_batch(images), expected, 1e-4)


@pytest.mark.any_backend
@pytest.mark.parametrize("family", peers.FAMILIES)
def test_the_state_dict_of_a_compiled_and_parallel_model_is_read(family, tmp_path):
    theirs = peers.saved(family, tmp_path)
    state = torch.nn.DataParallel(theirs).state_dict(prefix="_orig_mod.")
    save_file(state, tmp_path / "model.safetensors")
    ours = ViT.from_preset(tmp_path)
    close(ours(pixels()), peers.outputs(theirs, peers.normalized(pixels(), ours.config)), 1e-4)
    if family == "mae":
        assert MaskedAutoencoder.from_preset(tmp_path).count_params() == theirs.num_parameters()


def test_rotary_positions_follow_the_size_at_call_time(tmp_path):
    theirs = peers.saved("dinov3_plus", tmp_path)
    ours = ViT.from_preset(tmp_path, variable_size=True)
    for images in (pixels(1, (8, 20)), pixels(1, (12, 8)), pixels(1, (16, 12))):
        expected = peers.outputs(theirs, peers.normalized(images, ours.config))
        close(ours.predict_on_batch(images), expected, 1e-4)


@pytest.mark.parametrize("family", ["siglip", "clip", "dinov3_plus"])
@pytest.mark.slow_to_compile
def test_lora_learns_in_half_precision_and_is_saved(family, tmp_path):
    peers.saved(family, tmp_path)
    model = ViT.from_preset(tmp_path, num_classes=2, lora_rank=2, dtype="mixed_bfloat16")
    before = arrays(model)
    model.compile(keras.optimizers.Adam(0.05))
    model.fit(pixels(4), np.array([0, 1, 0, 1]), batch_size=2, verbose=0)
    changed = {name for name, after in arrays(model).items() if (after != before[name]).any()}
    assert "block_0/attention/value_lora/up" in changed
    assert all("lora" in name or name.startswith("head/") for name in changed)
    model.save(tmp_path / "a.keras")
    close(
        keras.models.load_model(tmp_path / "a.keras")(pixels()),
        model.predict_on_batch(pixels()),
        0.02,
    )


@pytest.mark.any_backend
@pytest.mark.parametrize("family", OWN_LAYERS)
class TestPairings:
    @pytest.fixture
    def model(self, family, tmp_path):
        peers.saved(family, tmp_path / "start")
        model = ViT.from_preset(tmp_path / "start", num_classes=3)
        head = model.get_layer("head").kernel
        head.assign(np.random.default_rng(0).normal(size=head.shape))
        return model

    @pytest.mark.slow
    def test_every_weight_trains_but_fixed_positions(self, model, family, tmp_path):
        before, photos = arrays(model), colour_folder(tmp_path / "photos", 4)
        training.train(model, photos, epochs=2, batch_size=4, learning_rate=0.01, verbose=0)
        still = {name for name, after in arrays(model).items() if (after == before[name]).all()}
        still = {name for name in still if not name.endswith("key/bias")}  # A softmax ignores it.
        assert still == ({"embedding/positions/table"} if family == "mae" else set())

    def test_merging_equal_patches_changes_nothing(self, model, family):
        if family == "dinov3_plus":
            with pytest.raises(ValueError, match='no place on the patch grid.*"rope"'):
                model.reconfigure(merge_tokens=3)
            return
        table = model.get_layer("embedding").positions.table
        table.assign(np.zeros(table.shape))
        plain = np.full((1, 16, 16, 3), 90, "uint8")
        close(model.reconfigure(merge_tokens=3)(plain), model.predict_on_batch(plain), 1e-4)

    def test_a_grey_picture_is_the_same_in_one_channel(self, model):
        grey = pixels(channels=1)
        close(model.reconfigure(channels=1)(grey), model.predict_on_batch(grey.repeat(3, -1)), 1e-4)

    def test_its_pictures_have_a_value_for_each_patch(self, model):
        by_class = sum(inspection.class_map(model, photo(30, 40), label) for label in range(3))
        for found in (inspection.attention_rollout(model, photo(30, 40)), by_class):
            assert found.shape == (1, 4, 4) and found.std() > 0 and found.min() >= 0
        assert model.feature_extractor().output_shape == (None, 4, 4, 16)

    def test_masked_patches_train_it(self, model):
        task, before = MaskedPatchModel(model), arrays(model)["block_0/mlp/expand/kernel"]
        task.compile(keras.optimizers.Adam(0.01))
        task.fit(pixels(4), batch_size=2, verbose=0)
        assert (arrays(model)["block_0/mlp/expand/kernel"] != before).any()


@pytest.mark.skipif(keras.config.backend() != "tensorflow", reason="It converts in this process.")
@pytest.mark.parametrize("ending", ["onnx", "tflite"])
def test_the_families_layers_export(ending, tmp_path):
    unusual = {"pooling": "attention", "registers": 2, "positions": "rope", "mlp": "gated"}
    unusual |= {"pre_norm": True, "projection_dim": 8, "cosine_head": True}
    model = trained(tiny(num_layers=1, activation="quick_gelu", **unusual))
    assert export.save(model, tmp_path / f"a.{ending}").error < 1e-4


@pytest.mark.any_backend
class TestDetails:
    def test_rollout_ends_in_the_attention_of_the_pooling(self, tmp_path):
        peers.saved("siglip_vision", tmp_path)
        theirs = transformers.SiglipVisionModel.from_pretrained(
            tmp_path, attn_implementation="eager"
        )
        ours, image = ViT.from_preset(tmp_path), pixels(1)
        with torch.no_grad():
            found = theirs(peers.normalized(image, ours.config), output_attentions=True)
            tokens = found.last_hidden_state
            reach = theirs.head.attention(theirs.head.probe, tokens, tokens)[1][0]
        for layer in reversed(found.attentions):
            reach = reach @ (layer[0].mean(0) + torch.eye(16)) / 2
        close(inspection.attention_rollout(ours, image), reach.reshape(1, 4, 4))

    @pytest.mark.parametrize("family", ["siglip_vision", "clip_projection", "dinov3_plus"])
    def test_the_arithmetic_is_what_pytorch_counts(self, family, tmp_path):
        from torch.utils.flop_counter import FlopCounterMode

        peers.saved(family, tmp_path)
        theirs = peers.FAMILIES[family][0].from_pretrained(tmp_path, attn_implementation="eager")
        with FlopCounterMode(display=False) as counter:
            theirs(torch.zeros(1, 3, 16, 16))
        assert 2 * evaluation.multiply_adds(ViT.from_preset(tmp_path)) == counter.get_total_flops()

    def test_a_new_head_may_average_the_same_tokens_otherwise(self, tmp_path):
        theirs = peers.saved("siglip_vision", tmp_path)
        ours = ViT.from_preset(tmp_path, pooling="average", num_classes=2)
        with torch.no_grad():
            tokens = theirs(peers.normalized(pixels(), ours.config)).last_hidden_state
        close(ours.embed(pixels()), tokens.mean(1), 1e-4)
        for pooling in ("attention", "token"):
            with pytest.raises(ValueError, match="trained with `pooling='average'`"):
                ours.reconfigure(pooling=pooling, num_classes=2)
        with pytest.raises(ValueError, match="for a new head"):
            tiny().reconfigure(pooling="patch_average")

    @pytest.mark.parametrize(
        ("family", "change", "message"),
        [
            ("dinov3", {"rope_theta": 10}, "rope_theta is 10"),
            ("dinov3", {"value_bias": False, "key_bias": True}, "k_proj.bias' is missing"),
            ("siglip", {"model_type": "siglip2"}, "of a fixed size"),
            ("dinov2_giant", {"use_swiglu_ffn": False}, "mlp.fc1.weight' is missing"),
        ],
    )
    def test_what_differs_is_named(self, family, change, message, tmp_path):
        peers.saved(family, tmp_path)
        file = tmp_path / "config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | change))
        with pytest.raises(ValueError, match=message):
            ViT.from_preset(tmp_path)

    def test_a_size_that_patches_do_not_cover_is_cut_down_with_a_warning(self, tmp_path):
        config = transformers.SiglipVisionConfig(**peers.DENSE | {"image_size": 18})
        transformers.SiglipVisionModel(config).save_pretrained(tmp_path)
        transformers.SiglipImageProcessorPil(size={"height": 18, "width": 18}).save_pretrained(
            tmp_path
        )
        with pytest.warns(UserWarning, match="patches do not cover"):
            assert ViT.from_preset(tmp_path).image_size == (16, 16)

    def test_a_head_for_such_a_size_opens_only_at_a_size_that_was_asked_for(self, tmp_path):
        config = transformers.ViTConfig(**peers.DENSE | {"image_size": 18})
        transformers.ViTForImageClassification(config).save_pretrained(tmp_path)
        with pytest.raises(ValueError, match=r"do not cover.*image_size=\(16, 16\)"):
            ViT.from_preset(tmp_path)
        for overrides in ({"image_size": 16}, {"num_classes": 3}):
            assert ViT.from_preset(tmp_path, False, **overrides).image_size == (16, 16)
