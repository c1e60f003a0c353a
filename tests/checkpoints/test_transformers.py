import json

import keras
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from keras_vit import BiT, ViT
from tests.helpers import close, photo, pixels

SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}


def saved(kind, config, folder, dtype=torch.float32, **options):
    torch.manual_seed(0)
    model = kind(config).eval()
    for name, weight in model.named_parameters():
        weight.data.normal_("norm" in name and name.endswith("weight"), 0.25)
    model.to(dtype).save_pretrained(folder, **options)
    return model.float()


def vit(folder, dtype=torch.float32, shard="1GB", **settings):
    config = transformers.ViTConfig(
        **SMALL | {"image_size": 16, "intermediate_size": 24} | settings
    )
    return saved(
        transformers.ViTForImageClassification, config, folder, dtype, max_shard_size=shard
    )


def run(model, images, mean=0.5, std=0.5, **options):
    inputs = torch.tensor((images / 255 - mean) / std, dtype=torch.float32).permute(0, 3, 1, 2)
    with torch.no_grad():
        return model(inputs, **options)


@pytest.mark.parametrize(
    "settings",
    [
        {"id2label": dict(enumerate("xyz"))},
        {"hidden_act": "gelu_new", "qkv_bias": False, "layer_norm_eps": 1e-2},
        {"hidden_act": "relu", "num_channels": 1, "image_size": (8, 12)},
        {"shard": "5KB", "dtype": torch.bfloat16},
    ],
    ids=["named", "numerics", "grey_oblong", "sharded_bfloat16"],
)
def test_vit_logits_match(settings, tmp_path):
    theirs, ours = vit(tmp_path, **settings), ViT.from_preset(tmp_path)
    images = pixels(2, ours.image_size, theirs.config.num_channels)
    close(ours.predict_on_batch(images), run(theirs, images).logits)
    assert ours.class_names == (list("xyz") if "id2label" in settings else None)


def test_resized_vit_matches(tmp_path):
    theirs, images = vit(tmp_path), pixels(2, (24, 12))
    expected = run(theirs, images, interpolate_pos_encoding=True).logits
    close(ViT.from_preset(tmp_path, image_size=(24, 12)).predict_on_batch(images), expected)


def test_dinov2_features_match_with_its_preprocessing(tmp_path):
    config = transformers.Dinov2Config(**SMALL, image_size=28)
    theirs = saved(transformers.Dinov2Model, config, tmp_path)
    processor = transformers.BitImageProcessorPil(
        size={"shortest_edge": 20}, crop_size={"height": 16, "width": 16}
    )
    processor.save_pretrained(tmp_path)
    pictures = [photo(50, 77), photo(64, 41)]
    with torch.no_grad():
        expected = theirs(**processor(pictures, return_tensors="pt")).pooler_output
    close(ViT.from_preset(tmp_path).embed(pictures), expected, 1e-4)


@pytest.mark.parametrize("size", [(32, 32), (37, 50)])
def test_bit_matches(size, tmp_path):
    config = transformers.BitConfig(
        embedding_size=8, hidden_sizes=[16, 40], depths=[2, 2], num_groups=4
    )
    theirs, images = (
        saved(transformers.BitForImageClassification, config, tmp_path),
        pixels(2, size),
    )
    ours = BiT.from_preset(tmp_path, image_size=size)
    close(ours.predict_on_batch(images), run(theirs, images).logits, 1e-4)
    close(ours.embed(images), run(theirs.bit, images).pooler_output[..., 0, 0], 1e-4)
    with pytest.raises(ValueError, match="BiT.from_preset"):
        ViT.from_preset(tmp_path)


@pytest.mark.any_backend
class TestReading:
    def test_a_backbone_has_no_head(self, tmp_path):
        config = transformers.ViTConfig(**SMALL, image_size=16, intermediate_size=24)
        theirs, ours = saved(transformers.ViTModel, config, tmp_path), ViT.from_preset(tmp_path)
        close(ours(pixels()), run(theirs, pixels()).last_hidden_state[:, 0])

    @pytest.mark.parametrize(
        "options",
        [
            {"image_mean": [0.4, 0.5, 0.6], "resample": 3},
            {"do_normalize": False},
            {"do_rescale": False},
        ],
    )
    def test_preprocessing_is_the_checkpoints(self, options, tmp_path):
        theirs, picture = vit(tmp_path), photo(40, 60)
        processor = transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}, **options)
        processor.save_pretrained(tmp_path)
        with torch.no_grad():
            expected = theirs.vit(**processor(picture, return_tensors="pt")).last_hidden_state
        close(ViT.from_preset(tmp_path).embed(picture), expected[:, 0], 1e-4)

    def test_loading_draws_no_random_weights(self, tmp_path, monkeypatch):
        vit(tmp_path)
        for kind in ("VarianceScaling", "RandomNormal", "TruncatedNormal", "RandomUniform"):
            monkeypatch.setattr(getattr(keras.initializers, kind), "__call__", pytest.fail)
        assert np.any(ViT.from_preset(tmp_path, image_size=32).get_weights()[0])

    @pytest.mark.parametrize(
        ("change", "message"),
        [
            ({"model_type": "swin"}, "unsupported variant.*'swin'"),
            ({"hidden_act": "mish"}, "unsupported variant.*'mish'"),
            ({"intermediate_size": 10**9}, "intermediate.dense.weight.*1000000000"),
            ({"image_size": 32}, "position_embeddings"),
            ({"qkv_bias": False}, "does not use.*key.bias"),
            ({"id2label": {"0": "a", "1": "b", "2": "c"}}, "classifier.weight"),
        ],
    )
    def test_a_config_that_disagrees_is_named(self, change, message, tmp_path):
        vit(tmp_path)
        config = json.loads((tmp_path / "config.json").read_text()) | change
        (tmp_path / "config.json").write_text(json.dumps(config))
        with pytest.raises(ValueError, match=message):
            ViT.from_preset(tmp_path)

    def test_damaged_folders_are_explained(self, tmp_path):
        vit(tmp_path)
        weights = tmp_path / "model.safetensors"
        weights.write_bytes(weights.read_bytes()[:-10])
        with pytest.raises(ValueError, match="model.safetensors is truncated"):
            ViT.from_preset(tmp_path)
        weights.rename(tmp_path / "pytorch_model.bin")
        for path in (tmp_path, tmp_path / "pytorch_model.bin"):
            with pytest.raises(ValueError, match="pickle.*save_pretrained"):
                ViT.from_preset(path)
        vit(tmp_path, shard="5KB")
        next(tmp_path.glob("model-00002*")).unlink()
        with pytest.raises(FileNotFoundError, match="lacks the shard model-00002"):
            ViT.from_preset(tmp_path)
        (tmp_path / "config.json").write_text("{")
        with pytest.raises(ValueError, match="not valid JSON"):
            ViT.from_preset(tmp_path)


@pytest.mark.any_backend
def test_a_checkpoint_for_several_labels_has_a_sigmoid_each(tmp_path):
    theirs, image = vit(tmp_path, problem_type="multi_label_classification"), pixels(1)
    [answer] = ViT.from_preset(tmp_path).classify(image)
    close([chance for _, chance in sorted(answer)], run(theirs, image).logits.sigmoid()[0])


@pytest.mark.any_backend
@pytest.mark.filterwarnings("error::UserWarning")
class TestHeads:
    @pytest.mark.parametrize(
        "settings", [{"problem_type": "regression", "num_labels": 2}, {"num_labels": 1}]
    )
    def test_a_regression_head_estimates(self, settings, tmp_path):
        expected = run(vit(tmp_path, **settings), pixels(3)).logits
        for overrides in ({}, {"task": "regression"}):
            found = ViT.from_preset(tmp_path, **overrides).estimate(pixels(3))
            close(np.reshape(found, expected.shape), expected)

    def test_one_output_of_no_stated_task_is_kept_as_a_logit_if_asked(self, tmp_path):
        expected = run(vit(tmp_path, num_labels=1), pixels()).logits
        model = ViT.from_preset(tmp_path, task="classification")
        close(model(pixels()), expected)
        new = ViT.from_preset(tmp_path, class_names=["a", "b"])
        assert model.config.task == new.config.task == "classification"

    @pytest.mark.parametrize("name", ["decoder.weight", "text_head.weight", "logit_layer.weight"])
    def test_a_head_under_a_name_of_its_own_is_not_dropped(self, name, tmp_path):
        saved(transformers.ViTModel, transformers.ViTConfig(**SMALL, image_size=16), tmp_path)
        file = tmp_path / "model.safetensors"
        save_file(load_file(file) | {name: torch.ones(3, 16)}, file)
        with pytest.raises(ValueError, match=f"does not use: {name}"):
            ViT.from_preset(tmp_path)

    def test_a_head_that_reads_the_pooler_is_refused(self, tmp_path):
        class OwnClassifier(transformers.ViTForImageClassification):
            def __init__(self, config):
                super().__init__(config)
                self.vit = transformers.ViTModel(config)

        saved(OwnClassifier, transformers.ViTConfig(**SMALL, image_size=16), tmp_path)
        with pytest.raises(ValueError, match="does not use: pooler"):
            ViT.from_preset(tmp_path)


@pytest.mark.any_backend
def test_a_trainers_output_folder_names_its_checkpoints(tmp_path):
    for step in (500, 1000):
        theirs = vit(tmp_path / f"checkpoint-{step}")
    with pytest.raises(FileNotFoundError, match="holds 'checkpoint-1000', 'checkpoint-500'. Pass"):
        ViT.from_preset(tmp_path)
    theirs.config.save_pretrained(tmp_path)
    state = transformers.TrainerState(best_model_checkpoint="elsewhere/checkpoint-500")
    state.save_to_json(tmp_path / "checkpoint-1000/trainer_state.json")
    with pytest.raises(FileNotFoundError, match="best is .*checkpoint-500"):
        ViT.from_preset(tmp_path)
    theirs.save_pretrained(tmp_path)
    assert ViT.from_preset(tmp_path).num_classes == 2
