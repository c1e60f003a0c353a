"""The encoder's seams: a variant is one table entry, and tokens can be left out."""

import keras
import numpy as np
import pytest
from scipy import special

from keras_vit import ViT, evaluation, inspection
from keras_vit.config.variants import MLPS, MLPKind
from keras_vit.config.weight_roles import place_of
from keras_vit.layers import TransformerBlock
from keras_vit.layers.block import MLP_LAYERS
from keras_vit.layers.merging import MergingBlock
from keras_vit.layers.mlps import MLP
from keras_vit.models.encoder import Encoder
from keras_vit.models.weights import named_weights
from tests import reference
from tests.helpers import arrays, close, numpy, pixels, tiny, trained


class Gate(MLP):
    """`x·sigmoid(xW)`, in a layer with a name that once was taken for something else."""

    def build(self, input_shape):
        self.pre_norm = keras.layers.Dense(input_shape[-1], "sigmoid", name="pre_norm")
        self.pre_norm.build(input_shape)

    def call(self, tokens, grid=None, training=None):
        return tokens * self.pre_norm(tokens)


@pytest.mark.any_backend
def test_a_new_mlp_is_a_class_and_its_table_entries(monkeypatch, tmp_path):
    def gate(x, w, name, grid):
        return x * special.expit(reference.dense(x, w, f"{name}/pre_norm"))

    monkeypatch.setitem(MLPS, "gate", MLPKind())
    monkeypatch.setitem(MLP_LAYERS, "gate", Gate)
    monkeypatch.setattr(reference, "mlp", gate)
    trained(tiny(mlp="gate")).save(tmp_path / "model.keras")
    model = ViT.from_preset(tmp_path / "model.keras", merge_tokens=2, frozen_blocks=1)
    before = arrays(model)
    close(model.predict_on_batch(pixels()), reference.logits(pixels(), before, model.config), 1e-4)

    model.compile()
    model.train_on_batch(pixels(), np.arange(2))
    moved = {name for name, after in arrays(model).items() if np.any(after != before[name])}
    assert "block_1/mlp/pre_norm/kernel" in moved and "block_0/mlp/pre_norm/kernel" not in moved
    plain = model.reconfigure(merge_tokens=0)
    assert inspection.attention_rollout(plain, pixels(1)).shape == (1, 4, 4)
    saved = evaluation.multiply_adds(tiny().config) - evaluation.multiply_adds(plain)
    assert saved == 2 * 17 * (2 * 16 * 24 - 16 * 16)


@pytest.mark.any_backend
def test_each_weight_has_a_depth_and_a_role():
    named = named_weights(tiny(lora_rank=2, pre_logits_dim=4, position_placement="each_block"))
    expected = {
        "embedding/class_token": (0, "embedding"),
        "positions_1/table": (2, "positions"),
        "block_0/mlp_norm/gamma": (1, "block"),
        "block_1/attention/value_lora/up": (2, "adapter"),
        "norm/beta": (3, "norm"),
    }
    assert {name: place_of(named[name]) for name in expected} == expected
    assert place_of(named["pre_logits/kernel"]).role == place_of(named["head/bias"]).role == "head"


@pytest.mark.slow_to_compile
def test_the_blocks_can_see_only_some_patches():
    model, keep = trained(tiny(num_layers=1)), np.array([[3, 0, 9], [15, 2, 7]], "int32")
    encoded = Encoder.of(model)(keras.ops.convert_to_tensor(pixels()), keep=keep)
    w = arrays(model)
    for image, patches, found in zip(pixels(), keep, numpy(encoded.blocks[0]), strict=True):
        z = reference.dense(reference.patches(image / 127.5 - 1, 4), w, "embedding/projection")
        z = np.vstack([w["embedding/class_token"], z]) + w["embedding/positions/table"]
        z = z[[0, *(patches + 1)]]
        x = reference.norm(z, w, "block_0/attention_norm")
        z = z + reference.attention(x, w, "block_0/attention", 2, [], None, np.ones(4))
        z = z + reference.mlp(reference.norm(z, w, "block_0/mlp_norm"), w, "block_0/mlp", None)
        close(found, z, 1e-4)


@pytest.mark.any_backend
@pytest.mark.parametrize("prefix", [2, 5])
def test_merging_leaves_any_number_of_prefix_tokens_alone(prefix):
    tokens = np.random.default_rng(0).normal(size=(2, prefix + 8, 8)).astype("float32")
    plain = TransformerBlock(2, 12, num_prefix_tokens=prefix)
    merging = MergingBlock(2, 12, merge_tokens=4, num_prefix_tokens=prefix)
    expected = numpy(plain(tokens))
    merging.build(tokens.shape)
    merging.set_weights(plain.get_weights())
    merged, sizes = map(numpy, merging(tokens))
    close(merged[:, :prefix], expected[:, :prefix])
    assert (sizes[:, :prefix] == 1).all() and (sizes.sum(axis=1) == prefix + 8).all()
