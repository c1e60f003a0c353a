"""What a run takes from its checkpoint: its rates, and its weights."""

import json

import keras
import pytest
import transformers

from keras_vit import ViT, data, training
from tests.helpers import arrays, close, colour_folder, numpy, tiny, trained

pytestmark = [pytest.mark.any_backend, pytest.mark.usefixtures("blank_pictures")]
RATES = ("learning_rate", "head_rate", "layer_decay")
USUAL, DINOV2 = [3e-4, 5, 0.9], [5e-5, 40, 0.8]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return data.load(colour_folder(tmp_path_factory.mktemp("photos"), 4))


@pytest.fixture(scope="module")
def dinov2(tmp_path_factory):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Dinov2Config(image_size=16, patch_size=8, **sizes)
    transformers.Dinov2Model(config).save_pretrained(folder := tmp_path_factory.mktemp("saved"))
    return folder


def compiled_rates(model):
    model.compile()
    optimizer = model.optimizer
    return [float(numpy(optimizer.learning_rate)), optimizer.head_rate, optimizer.layer_decay]


def run_rates(start, photos, output, **options):
    training.train(start, photos, output=output, epochs=2, verbose=0, **options)
    return [json.loads((output / "settings.json").read_text())["recipe"][name] for name in RATES]


def test_a_bare_compile_takes_the_familys_rates_even_after_saving(dinov2, tmp_path):
    ViT.from_preset(dinov2, num_classes=3).save(tmp_path / "model.keras")
    assert compiled_rates(ViT.from_preset(tmp_path / "model.keras")) == pytest.approx(DINOV2)
    assert compiled_rates(tiny(source="dinov2_b14")) == pytest.approx(DINOV2)  # As format 1 has it.
    assert compiled_rates(ViT.from_preset(dinov2, load_weights=False)) == pytest.approx(USUAL)


def test_a_run_takes_them_where_the_user_has_set_none(dinov2, photos, tmp_path):
    assert run_rates(dinov2, photos, tmp_path / "a") == DINOV2
    assert run_rates(dinov2, photos, tmp_path / "b", learning_rate=3e-4) == USUAL
    assert run_rates(dinov2, photos, tmp_path / "c", head_rate=2) == [5e-5, 2, 0.8]
    with pytest.raises(ValueError, match="learning_rate: was 0.0003, now 5e-05"):
        run_rates(dinov2, photos, tmp_path / "b")


def test_a_run_that_began_under_the_usual_rates_resumes_with_them(dinov2, photos, tmp_path):
    def interrupt(epoch, _):
        if epoch:
            raise KeyboardInterrupt

    usual, folder = dict(zip(RATES, USUAL, strict=True)), tmp_path / "broken"
    run_rates(dinov2, photos, tmp_path / "whole", **usual)
    with pytest.raises(KeyboardInterrupt):
        stop = keras.callbacks.LambdaCallback(on_epoch_begin=interrupt)
        run_rates(dinov2, photos, folder, callbacks=[stop], **usual)
    saved = json.loads((folder / "settings.json").read_text())
    del saved["default_rates"]  # The first release did not record it.
    (folder / "settings.json").write_text(json.dumps(saved))

    assert run_rates(dinov2, photos, folder) == USUAL
    resumed, whole = (arrays(ViT.from_preset(path)) for path in (folder, tmp_path / "whole"))
    close(resumed["head/kernel"], whole["head/kernel"], 1e-7)


def test_a_run_that_ends_near_chance_says_so(photos, recwarn):
    training.train(tiny(num_layers=1), photos, epochs=4, learning_rate=1e-2, verbose=0)
    assert not [warning for warning in recwarn if "chance" in str(warning.message)]
    blind = tiny(num_layers=1, std=1e9)
    with pytest.warns(UserWarning, match="0.333, which is near chance.*linear_probe"):
        training.train(blind, photos, epochs=1, verbose=0)


@pytest.mark.parametrize("recipe", ["finetune", "cifar"])
def test_a_path_gives_only_its_architecture_without_load_weights(recipe, photos, tmp_path):
    start = trained(tiny(num_layers=1, class_names=photos.class_names, source="vit_b16"))
    start.save(path := tmp_path / "start.keras")
    still = training.get_recipe(recipe, epochs=1, learning_rate=1e-12, image_size=16)
    still = training.Recipe(**still.to_dict() | {"architecture": {}})
    kept = training.train(path, photos, still, verbose=0).model
    new = training.train(path, photos, still, load_weights=False, verbose=0).model
    close(arrays(kept)["norm/gamma"], arrays(start)["norm/gamma"])
    close(arrays(new)["norm/gamma"], [1] * 16)
    assert (kept.config.source, new.config.source) == ("vit_b16", None)


@pytest.mark.parametrize("head", [{"num_classes": 0}, {"class_names": []}, {}])
def test_masked_pre_training_goes_on_from_a_file(head, photos, tmp_path):
    trained(start := tiny(num_layers=1, **head)).save(tmp_path / "start.keras")
    recipe = training.get_recipe(loss="masked", epochs=1, learning_rate=1e-12)
    model = training.train(tmp_path / "start.keras", photos, recipe, verbose=0).model
    assert model.num_classes == 0
    close(arrays(model)["norm/gamma"], arrays(start)["norm/gamma"])
