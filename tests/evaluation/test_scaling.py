import json

import keras
import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from keras_vit import BiT, BiTConfig, ViTConfig, evaluation
from keras_vit.cli import main
from tests.helpers import colour_folder, pixels, tiny

pytestmark = [pytest.mark.any_backend, pytest.mark.usefixtures("blank_pictures")]


def counted(function, *arguments):
    with FlopCounterMode(display=False) as counter:
        function(*arguments)
    return counter.get_total_flops() // 2


def test_counts_match_pytorchs_counter_on_transformers_models():
    with torch.device("meta"):
        image = torch.zeros(1, 3, 224, 224)
        config = transformers.ViTConfig(num_labels=1000, attn_implementation="eager")
        vit = counted(transformers.ViTForImageClassification(config), image)
    bit = transformers.BitForImageClassification(transformers.BitConfig(num_labels=1000))
    assert evaluation.multiply_adds(ViTConfig()) == vit and round(vit / 1e9, 1) == 17.6
    assert evaluation.multiply_adds(BiTConfig()) == counted(bit, torch.zeros(1, 3, 224, 224))


@pytest.mark.skipif(keras.config.backend() != "torch", reason="The counter is PyTorch's")
@pytest.mark.parametrize(
    "settings",
    [
        {"pre_logits_dim": 8},
        {"merge_tokens": 3, "lora_rank": 2},
        {"stem": {"stages": ((4,), (6, 8))}, "patch_size": 2},
        {"stem": {"depths": (2, 1), "width": 32}, "patch_size": 1, "image_size": (16, 32)},
        {"mlp": "locality", "pooling": "average"},
        {"merge_tokens": 8, "pooling": "average", "patch_size": 8, "num_layers": 3},
        {"mlp": "locality", "positions": "relative"},
    ],
)
def test_counts_match_what_the_model_runs(settings, monkeypatch):
    monkeypatch.setattr(
        "keras_vit.layers.block.attention_kernel", lambda *_: None
    )  # The counter misses it.
    model = tiny(**settings)
    assert evaluation.multiply_adds(model, every_token=False) == counted(
        model, pixels(1, model.image_size)
    )


@pytest.mark.slow
def test_the_command_trains_each_family_on_each_fraction_and_resumes(tmp_path, capsys):
    models = {
        "vit": tiny(num_layers=1),
        "hybrid": tiny(num_layers=1, stem={"depths": (), "width": 32}, patch_size=1),
        "bit": BiT(depths=[1], width=8, groups=2, image_size=16),
    }
    for name, model in models.items():
        model.save(tmp_path / f"{name}.keras")
    command = ["scaling", colour_folder(tmp_path / "photos", 9), "--output", tmp_path / "study"]
    command += ["--models", *(tmp_path / f"{name}.keras" for name in models), "--fractions", 1, 0.5]
    command += ["--recipe", "cifar", "--image-size", 16, "--epochs", 2, "--batch-size", 6]
    for expected in (0, 6):
        assert main(list(map(str, command))) == 0
        assert capsys.readouterr().out.count("already complete") == expected

    rows = json.loads((tmp_path / "study/scaling.json").read_text())
    assert [(row["family"], row["images"]) for row in rows] == [
        (family, images) for images in (12, 24) for family in ("ViT", "hybrid", "BiT")
    ]
    assert rows[3]["training_flops"] == 6 * evaluation.multiply_adds(models["vit"]) * 24 * 2
    assert (tmp_path / "study/scaling.png").exists()
