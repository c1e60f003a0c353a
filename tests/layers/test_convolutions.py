"""The small convolutional stem, and the preset that has it."""

import keras
import pytest
import torch
from torch.nn import functional

from keras_vit import ViT, export, inspection
from tests.helpers import arrays, close, pixels, tiny, trained


@pytest.mark.slow_to_compile
def test_the_stem_is_pytorchs_convolutions():
    model = trained(tiny(stem={"stages": [[4], [6, 8], [8]]}, patch_size=2, image_size=(16, 24)))
    weights = {name: torch.tensor(x) for name, x in arrays(model).items()}
    images = pixels(2, (16, 24)) / 255
    maps = torch.tensor(images)
    for unit, halves in {"0_unit_0": 1, "1_unit_0": 0, "1_unit_1": 1, "2_unit_0": 0}.items():
        kernel, bias, gamma, beta = (
            weights[f"stem/stage_{unit}/{x}"] for x in ("kernel", "bias", "norm/gamma", "norm/beta")
        )
        maps = functional.conv2d(maps.permute(0, 3, 1, 2), kernel.permute(3, 2, 0, 1), bias, 1, 1)
        maps = (functional.max_pool2d(maps, 2) if halves else maps).permute(0, 2, 3, 1)
        maps = functional.layer_norm(maps, bias.shape, gamma, beta).relu()
    close(model.get_layer("stem")(images.astype("float32")), maps, 1e-4)


@pytest.mark.skipif(keras.config.backend() != "tensorflow", reason="Export is quickest there")
def test_the_compact_preset_is_saved_exported_and_inspected(tmp_path):
    model, images = (
        trained(ViT.from_preset("vit_compact", False, num_classes=10)),
        pixels(2, (32, 32)),
    )
    assert model.count_params() < 1e6
    model.save(tmp_path / "a.keras")
    expected = model.predict_on_batch(images)
    close(keras.models.load_model(tmp_path / "a.keras").predict_on_batch(images), expected)
    export.save(model, tmp_path / "a.onnx")
    close(export.load(tmp_path / "a.onnx")(images.astype("float32")), expected, 1e-3)
    assert inspection.attention_rollout(model, images).shape[0] == 2
    with pytest.raises(ValueError, match="stem"):
        export.save(model, tmp_path / "folder", format="timm")
