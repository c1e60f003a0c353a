"""A run's first pass: a usable model, which fine-tuning goes on from and must not spoil."""

import json
import re
import shutil
import sys

import keras
import numpy as np
import pytest
from PIL import Image

import keras_vit
from keras_vit import ViT, data, evaluation, training
from keras_vit.backend import replicas
from keras_vit.training import callbacks, probe
from tests.helpers import array_split, arrays, close, colour_folder, pixels, tiny, trained
from tests.models.test_zero_shot import with_words

pytestmark = pytest.mark.usefixtures("blank_pictures", "cache")
SAYS_FIRST = "A first model is saved"


@pytest.fixture
def start(tmp_path):
    trained(tiny(num_layers=1, num_classes=0)).save(tmp_path / "start.keras")
    return tmp_path / "start.keras"


@pytest.fixture
def photos(tmp_path):
    return data.load(colour_folder(tmp_path / "photos", 20), validation_fraction=0.3)


def stop_before(epoch):
    def stop(number, _):
        if number == epoch:
            raise KeyboardInterrupt

    return [keras.callbacks.LambdaCallback(on_epoch_begin=stop)]


@pytest.mark.slow_to_compile
def test_an_interrupted_run_leaves_a_model_and_resumes_to_the_same_end(
    start, photos, tmp_path, capsys
):
    with pytest.raises(KeyboardInterrupt):
        training.train(start, photos, output=tmp_path / "run", epochs=1, callbacks=stop_before(0))
    first = ViT.from_preset(tmp_path / "run")
    accuracy = evaluation.evaluate(first, photos.validation).accuracy
    assert accuracy > 0.9
    assert f"{SAYS_FIRST}, with a validation accuracy of {accuracy:.3g}" in capsys.readouterr().out
    unchanged = arrays(ViT.from_preset(start))
    assert all((arrays(first)[name] == value).all() for name, value in unchanged.items())

    resumed = training.train(start, photos, output=tmp_path / "run", epochs=1)
    assert SAYS_FIRST not in capsys.readouterr().out
    assert resumed.metrics["probe_validation_accuracy"] == pytest.approx(accuracy)
    assert resumed.history["accuracy"][0] > 0.9 and not list(tmp_path.rglob("probe"))
    unbroken = training.train(start, photos, epochs=1)
    close(resumed.model.predict_on_batch(pixels()), unbroken.model.predict_on_batch(pixels()))


@pytest.mark.any_backend
@pytest.mark.parametrize("is_stopped", [False, True])
def test_a_run_that_fine_tuning_spoils_keeps_its_first_model(
    is_stopped, start, photos, tmp_path, capsys, monkeypatch
):
    def spoil(*_):
        kernel = spoiler.model.get_layer("head").kernel
        kernel.assign(-kernel)

    spoiler = keras.callbacks.LambdaCallback(on_epoch_begin=spoil)
    options = {"output": tmp_path / "run", "epochs": 1, "callbacks": [spoiler]}
    if is_stopped:  # After the first model is back, and calibrated.
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(sys.modules[training.train.__module__], "write_results", lambda *_: 1 / 0)
            training.train(start, photos, **options)
    run = training.train(start, photos, **options)
    assert run.history["val_accuracy"][0] < 0.5 and run.metrics["validation_accuracy"] > 0.9
    assert (run.metrics["best_epoch"], run.metrics["epoch_chosen_by"]) == (0, "probe")
    said = capsys.readouterr().out
    assert "the first one is kept" in said and "preferred the first model" in said
    alone = training.train(start, photos, "linear_probe").model.predict_on_batch(pixels())
    close(ViT.from_preset(tmp_path / "run").predict_on_batch(pixels()), alone, 1e-4)


@pytest.mark.any_backend
@pytest.mark.parametrize(("lost", "won", "is_kept"), [(3, 0, False), (9, 5, False), (9, 1, True)])
def test_a_loss_within_chance_keeps_the_fine_tuned_model(
    lost, won, is_kept, start, photos, monkeypatch
):
    """McNemar's exact one-sided p-values are 0.125, 0.21 and 0.011."""
    tuned, first = np.zeros((2, 18))
    tuned[:lost], first[lost : lost + won] = 1, 1
    errors = iter([tuned, first])
    monkeypatch.setattr(probe.Probe, "_errors", lambda *_: next(errors))
    run = training.train(start, photos, epochs=1, balance_classes=True, verbose=0)
    assert (run.metrics["best_epoch"] == 0) == is_kept


@pytest.mark.any_backend
def test_random_weights_and_a_trained_head_skip_the_pass(photos, capsys):
    names = photos.class_names
    for model in (tiny(num_layers=1), trained(tiny(num_layers=1, class_names=names))):
        training.train(model, photos, epochs=1)
    assert SAYS_FIRST not in capsys.readouterr().out


@pytest.mark.any_backend
def test_a_large_split_is_sampled(start, photos, monkeypatch, capsys):
    monkeypatch.setattr(probe, "_MOST_IMAGES", 12)
    training.train(start, photos, epochs=1)
    training.train(start, photos, "linear_probe")
    assert re.findall(r"features of (\d+)", capsys.readouterr().out) == ["12", "42"]


@pytest.mark.any_backend
@pytest.mark.parametrize("task", ["multi_label", "regression"])
def test_every_kind_of_label_gets_a_first_model(task, start):
    bits = np.array([[i & 1, i >> 1 & 1, i >> 2 & 1] for i in range(64)], "float32")
    images = (200 * bits[:, None, None] + pixels(64) // 8).astype("uint8")
    labels = bits if task == "multi_label" else 1000 + 50 * bits
    split = array_split(images, labels, ["r", "g", "b"], task=task)
    dataset = data.Dataset("mixtures", split.class_names, split.at(np.arange(48)))
    model = training.train(start, dataset, "linear_probe", verbose=0).model
    outputs = model.predict_on_batch(images[48:])
    if task == "multi_label":
        close(outputs > 0, bits[48:] > 0)
    else:
        close(outputs, labels[48:], 10)


@pytest.mark.any_backend
@pytest.mark.parametrize("family", ["siglip", "clip"])
def test_a_model_of_words_starts_from_the_names(family, tmp_path, monkeypatch, capsys):
    with_words(family, tmp_path / "words")
    priors, fit = [], probe.linear_head.fit
    monkeypatch.setattr(probe.linear_head, "fit", lambda *a: priors.append(a[-1]) or fit(*a))
    photos = colour_folder(tmp_path / "photos", 3, ["blue", "red"])
    model = training.train(tmp_path / "words", photos, "linear_probe").model
    assert "starts from the names" in capsys.readouterr().out
    expected = keras_vit.zero_shot(tmp_path / "words", ["blue", "red"]).get_layer("head")
    kernel = replicas.to_host(expected.kernel)
    close(priors[0] / np.linalg.norm(priors[0]), kernel / np.linalg.norm(kernel))
    assert not model.config.cosine_head

    monkeypatch.setitem(sys.modules, "tokenizers", None)
    training.train(tmp_path / "words", photos, "linear_probe")
    assert not priors[1].any()


@pytest.mark.any_backend
def test_an_audit_embeds_for_a_run(start, photos, tmp_path, monkeypatch):
    evaluation.audit(tmp_path / "photos", start)
    seen, forward = [], replicas.forward
    monkeypatch.setattr(replicas, "forward", lambda *a: seen.append(len(a[1])) or forward(*a))
    with pytest.raises(KeyboardInterrupt):
        training.train(start, photos, callbacks=stop_before(0))
    assert not seen


@pytest.mark.any_backend
@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ([(30, 30)], (32, 32)),
        ([(20, 200)], (24, 44)),
        ([(64, 36)], (44, 24)),
        ([(30, 40), (40, 30)], (32, 32)),
    ],
)
def test_the_size_has_the_checkpoints_area_and_the_datas_shape(sizes, expected, tmp_path):
    trained(tiny(num_layers=1, image_size=32)).save(start := tmp_path / "start.keras")
    for index in range(8):
        (folder := tmp_path / f"photos/{'ab'[index // 4]}").mkdir(parents=True, exist_ok=True)
        image = pixels(1, sizes[index % len(sizes)], seed=index)[0]
        Image.fromarray(image).save(folder / f"{index}.png")
    assert training.train(start, tmp_path / "photos", "linear_probe").model.image_size == expected


@pytest.mark.slow_to_compile
def test_small_images_come_first_and_do_not_replace_the_first_model(photos, tmp_path):
    start = trained(tiny(num_layers=1, num_classes=0, image_size=40, source="a checkpoint"))
    start.save(path := tmp_path / "large.keras")
    options = {"output": tmp_path / "run", "epochs": 2, "batch_size": 42, "image_size": 40}
    with pytest.raises(KeyboardInterrupt):
        training.train(path, photos, callbacks=stop_before(1), **options)
    close(ViT.from_preset(tmp_path / "run").embed(pixels()), start.embed(pixels()))
    run = training.train(path, photos, **options)
    assert "dinov2" not in (run.output / "settings.json").read_text()  # The recipe's own preset.
    assert run.history["image_size"] == [20, 40] and not run.model.config.variable_size


@pytest.mark.any_backend
@pytest.mark.parametrize(("compiling", "expected"), [(0, "24 minutes"), (30, "34 minutes")])
def test_a_run_says_how_long_it_will_take(compiling, expected, photos, monkeypatch, capsys):
    """A step takes a minute. Three are timed, of the 4 × 6, and validation is 4 × 18 / 7 / 3.

    Compiling the validation is still to come, at a third of what the first step's took.
    """
    clock = [0.0]
    monkeypatch.setattr(callbacks.time, "monotonic", lambda: clock[0])

    def tick(*_, **__):
        clock[0] += 60 if clock[0] else 60 * (1 + compiling)

    ticking = [keras.callbacks.LambdaCallback(on_train_batch_begin=tick)]
    options = {"epochs": 4, "batch_size": 7, "checkpoint_minutes": 99, "callbacks": ticking}
    training.train(tiny(num_layers=1), photos, **options)
    assert re.findall("will take about (.*) more", capsys.readouterr().out) == [expected]


@pytest.mark.any_backend
def test_a_run_of_format_1_keeps_the_preset_that_was_its_default(photos, tmp_path, monkeypatch):
    asked = []

    def small(preset, load_weights=True, **settings):
        if isinstance(preset, str) and preset in keras_vit.list_presets():
            asked.append(preset)
            return tiny(num_layers=1, **settings | {"image_size": 16})
        return from_preset(preset, load_weights, **settings)

    from_preset = keras_vit.models.ImageModel.from_preset
    monkeypatch.setattr(keras_vit.models.ImageModel, "from_preset", small)
    options = {"output": tmp_path / "run", "epochs": 2, "verbose": 0}
    with pytest.raises(KeyboardInterrupt):
        training.train(None, photos, callbacks=stop_before(1), **options)
    shutil.rmtree(tmp_path / "run/.keras_vit")
    saved = json.loads((tmp_path / "run/settings.json").read_text())
    del saved["plan"], saved["model"]["pixel_range"], saved["recipe"]["probe_first"]
    (tmp_path / "run/settings.json").write_text(json.dumps(saved))
    assert training.train(None, photos, **options).metrics["epochs"] == 2
    assert asked == ["dinov2_s14", "vit_b16"]
