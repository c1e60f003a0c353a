"""Token merging, LoRA, frozen blocks, rematerialisation and int8."""

import keras
import numpy as np
import pytest

from keras_vit import MaskedPatchModel, ViT, inspection
from keras_vit.training import MomentumSGD
from tests import reference
from tests.helpers import arrays, close, pixels, tiny, trained


def changed(model, steps=2):
    """Trains a little, and names the weights that moved."""
    before = arrays(model)
    model.compile(MomentumSGD(0.1))
    model.fit(pixels(3), np.arange(3), epochs=steps, shuffle=False, verbose=0)
    return {name for name, after in arrays(model).items() if (after != before[name]).any()}


@pytest.mark.parametrize(
    "settings",
    [
        {"merge_tokens": 3},
        {"merge_tokens": 100, "image_size": (12, 20)},  # At most half, of an odd number.
        {"merge_tokens": [0, 5, 0], "pooling": "average"},
    ],
)
def test_merging_matches_numpy(settings, tmp_path):
    model = trained(tiny(num_layers=3, **settings))
    model.save(tmp_path / "a.keras")
    images = pixels(3, model.image_size)
    expected = reference.logits(images, arrays(model), model.config)
    close(keras.models.load_model(tmp_path / "a.keras").predict_on_batch(images), expected)
    exact = reference.logits(images, arrays(model), model.config.replace(merge_tokens=0))
    assert np.abs(exact - expected).max() > 1e-3


@pytest.mark.any_backend
@pytest.mark.parametrize(("side", "depth"), [(56, 12), (112, 12), (56, 24), (24, 5)])
def test_the_gentle_schedule_scales_with_the_tokens_and_the_depth(side, depth):
    model = tiny(image_size=side, num_layers=depth, merge_tokens="gentle")
    blocks = [model.get_layer(f"block_{index}") for index in range(depth - 1)]
    left = np.array([keras.tree.flatten(block.output)[0].shape[1] - 1 for block in blocks])
    patches = (side // 4) ** 2
    assert (left[: depth // 4] == patches).all() and (np.diff(left) <= 0).all()
    assert 0.14 < left[-1] / patches <= 0.25


@pytest.mark.any_backend
def test_merging_equal_tokens_changes_nothing():
    model = trained(tiny(positions="none", num_layers=3))
    halves = np.repeat(np.repeat(pixels(2, (2, 1)), 8, axis=1), 16, axis=2)
    close(model.reconfigure(merge_tokens=3)(halves), model.predict_on_batch(halves))


def test_a_merging_model_trains_in_half_precision():
    model = trained(tiny(merge_tokens=3, dtype="mixed_bfloat16"))
    assert {"embedding/projection/kernel", "block_0/attention/key/kernel"} <= changed(model)
    assert all(np.isfinite(weight).all() for weight in model.get_weights())


def test_lora_learns_after_a_reload_and_merges(tmp_path):
    base = trained(tiny())
    model = base.reconfigure(lora_rank=2)
    close(model(pixels()), reference.logits(pixels(), arrays(base), base.config))
    model.save(tmp_path / "a.keras")
    model = keras.models.load_model(tmp_path / "a.keras")
    adapters = {name for name in arrays(model) if "_lora/" in name}
    assert len(adapters) == 8 and changed(model) == adapters | {"head/kernel", "head/bias"}

    model.save(tmp_path / "b.keras")
    assert all(arrays(ViT.from_preset(tmp_path / "b.keras"))[name].any() for name in adapters)
    expected = reference.logits(pixels(), arrays(model), model.config)
    merged = model.reconfigure(lora_rank=None)
    close(model(pixels()), expected)
    close(merged(pixels()), expected)
    assert arrays(merged).keys() == arrays(base).keys() and not merged.non_trainable_weights


@pytest.mark.any_backend
def test_frozen_blocks_stay_as_they_are():
    model = trained(tiny()).reconfigure(frozen_blocks=1)
    assert {name.split("/")[0] for name in changed(model, 1)} == {"block_1", "norm", "head"}
    assert not model.reconfigure(frozen_blocks=0).non_trainable_weights


def test_rematerialisation_gives_the_same_update_with_stochastic_depth():
    results = []
    for rematerialize in (False, True):
        keras.utils.set_random_seed(1)
        model = trained(tiny(stochastic_depth=0.5, merge_tokens=2, rematerialize=rematerialize))
        assert len(changed(model)) > 30
        results.append(model.get_weights())
    for again, plain in zip(*results, strict=True):
        close(again, plain)


@pytest.mark.slow_to_compile
def test_a_quantised_model_saves_and_reloads(tmp_path, capsys):
    model = trained(tiny(class_names=["a", "b", "c"]))
    exact = reference.logits(pixels(), arrays(model), model.config)
    model.quantize("int8")
    model.save(tmp_path / "a.keras")
    loaded = ViT.from_preset(tmp_path / "a.keras")
    assert capsys.readouterr().out == ""
    assert sum(weight.dtype == "int8" for weight in loaded.weights) == 14
    close(loaded.predict_on_batch(pixels()), model.predict_on_batch(pixels()))
    close(loaded.predict_on_batch(pixels()), exact, 0.1)
    assert loaded.classify(pixels(), 1)[0][0][0] == "abc"[exact[0].argmax()]
    with pytest.raises(ValueError, match="quantise last"):
        loaded.reconfigure(image_size=32)


@pytest.mark.any_backend
@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: tiny(merge_tokens=2, mlp="locality"), "no place on the patch grid"),
        (lambda: tiny(merge_tokens=[1, 2, 3]), "each of the 2 blocks"),
        (lambda: tiny(merge_tokens="mild"), "gentle"),
        (lambda: tiny(merge_tokens=2, variable_size=True), "one image size"),
        (lambda: tiny(merge_tokens=2).feature_extractor(), "merge_tokens=0"),
        (lambda: MaskedPatchModel(tiny(merge_tokens=2)), "merge_tokens=0"),
        (lambda: inspection.attention_maps(tiny(merge_tokens=2), pixels()), "merge_tokens=0"),
        (lambda: tiny(rematerialize=True, dropout=0.1), "cannot repeat dropout"),
        (lambda: tiny(frozen_blocks=3), "there are 2 blocks"),
        (lambda: tiny().quantize("int8", filters=lambda _: True), "cannot be saved"),
    ],
)
def test_what_does_not_combine_is_refused(use, message):
    with pytest.raises(ValueError, match=message):
        use()
