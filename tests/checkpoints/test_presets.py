import re

import keras
import pytest

import keras_vit
from keras_vit import BiT, ViT
from tests.helpers import ROOT

# From vit_jax's tests and the paper's ResNets, at 224 pixels with 1,000 classes.
COUNTS = {
    "vit_ti16": 5_717_416,
    "vit_s32": 22_878_952,
    "vit_s16": 22_050_664,
    "vit_b32": 88_224_232,
    "vit_b16": 86_567_656,
    "vit_b8": 86_576_872,
    "vit_l32": 306_535_400,
    "vit_l16": 304_326_632,
    "vit_h14": 632_045_800,
    "vit_r_ti16": 6_337_704,
    "vit_r26_s32": 36_431_912,
    "vit_r26_b32": 101_383_976,
    "vit_r50_b16": 98_659_112,
    "vit_r50_l32": 328_994_856,
    "bit_r50x1": 25_549_352,
    "bit_r50x2": 97_988_712,
    "bit_r101x1": 44_541_480,
    "bit_r152x1": 60_185_128,
    "bit_r152x2": 236_335_208,
    "bit_r200x3": 568_633_000,
}


@pytest.mark.parametrize(("name", "count"), COUNTS.items())
@pytest.mark.any_backend
def test_parameter_counts_are_the_papers(name, count):
    kind = BiT if name.startswith("bit") else ViT
    try:
        with keras.StatelessScope(initialize_variables=False):  # Shapes without memory.
            model = kind.from_preset(name, load_weights=False, image_size=224, num_classes=1000)
        assert model.count_params() == count
    finally:
        keras.utils.clear_session(free_memory=False)


@pytest.mark.any_backend
class TestNames:
    @pytest.mark.parametrize(
        ("preset", "error", "message"),
        [
            ("vit_b61", ValueError, "Unknown preset 'vit_b61'.*Did you mean 'vit_b16'"),
            ("ViT-L/16", ValueError, "Did you mean 'vit_l16'"),
            ("google/vit-base-patch16-224", ValueError, "hf://google/vit-base-patch16-224"),
            ("absent.keras", FileNotFoundError, "no file or folder at absent.keras"),
            ("hf://vit", ValueError, "hf://owner/name"),
            ("vit_r50_l16", ValueError, "no public weights.*load_weights=False"),
            ("bit_r50x1", ValueError, "BiT.from_preset"),
            (ROOT / "docs", FileNotFoundError, "not a checkpoint"),
        ],
    )
    def test_bad_presets_are_explained(self, preset, error, message):
        with pytest.raises(error, match=message):
            ViT.from_preset(preset)

    def test_a_keras_file_is_a_preset(self, tmp_path):
        ViT.from_preset(ROOT / "tests/checkpoints/files/timm_vit").save(tmp_path / "model.keras")
        model = ViT.from_preset(tmp_path, image_size=16, class_names=["a", "b"])
        assert (model.input_shape, model.config.source) == ((None, 16, 16, 3), "timm_vit")
        (tmp_path / "model.keras").write_bytes((tmp_path / "model.keras").read_bytes()[:999])
        with pytest.raises(ValueError, match="model.keras is truncated"):
            ViT.from_preset(tmp_path / "model.keras")

    def test_the_docs_list_every_preset(self):
        page = (ROOT / "docs/models.md").read_text()
        table = page[page.index("| Kind |") : page.index("A bare")]
        assert sorted(re.findall(r"`(\w+)`", table)) == sorted(keras_vit.list_presets())
