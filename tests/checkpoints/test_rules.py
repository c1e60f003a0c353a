"""A format's one table writes the very tensors that its own library wrote."""

import json

import numpy as np
import pytest
import transformers

from keras_vit import ViT
from keras_vit.checkpoints.formats import google, timm
from keras_vit.checkpoints.formats import transformers as hugging_face
from keras_vit.checkpoints.tensors import Folder
from tests.helpers import ROOT, arrays

pytestmark = pytest.mark.any_backend
FILES = ROOT / "tests/checkpoints/files"


def check(path, reader):
    if path.is_dir():
        found = reader.read(Folder(path), json.loads((path / "config.json").read_text()), True)
    else:
        found = reader.read(path, True)
    written = found.format.write(found.config, arrays(ViT.from_preset(path)))
    assert written.keys() == found.tensors.keys()
    for name, stored in found.tensors.items():
        np.testing.assert_array_equal(written[name], stored.read(), name)


@pytest.mark.parametrize(
    "name", ["google_vit.npz", "google_gap.npz", "timm_vit", "timm_root_hybrid"]
)
def test_googles_and_timms(name):
    check(FILES / name, google if name.startswith("google") else timm)


def test_transformers(tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Dinov2Config(image_size=16, patch_size=8, **sizes)
    transformers.Dinov2Model(config).save_pretrained(tmp_path)
    check(tmp_path, hugging_face)
