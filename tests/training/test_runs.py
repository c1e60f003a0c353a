import json

import keras
import numpy as np
import pytest

from keras_vit import BiT, ViT, data, evaluation, training
from tests.helpers import TINY, arrays, close, colour_folder, numpy, tiny, trained

QUICK = {"batch_size": 8, "learning_rate": 2e-3, "verbose": 0}


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    root = tmp_path_factory.mktemp("colours")
    colour_folder(root / "train", 9)
    colour_folder(root / "test", 2)
    return data.load(root)


def test_a_run_leaves_its_model_and_its_report(colours, tmp_path):
    events, model = [], tiny()
    note = {
        f"on_{event}": lambda *_, event=event: events.append(event)
        for event in ("train_begin", "epoch_end", "train_end")
    }
    callbacks = [
        keras.callbacks.LambdaCallback(**note),
        keras.callbacks.TensorBoard(tmp_path / "tb"),
    ]
    run = training.train(model, colours, output=tmp_path, epochs=3, callbacks=callbacks, **QUICK)

    assert events == ["train_begin", *["epoch_end"] * 3, "train_end"]
    assert list((tmp_path / "tb/validation").glob("events.*"))
    assert {path.name for path in tmp_path.iterdir()} - {"tb", ".keras_vit"} == {
        *("model.keras", "metrics.json", "settings.json", "history.json"),
        *("curves.png", "predictions.png", "report.html"),
    }
    assert json.loads((tmp_path / "metrics.json").read_text())["test_accuracy"] == 1
    assert json.loads((tmp_path / "settings.json").read_text())["recipe"]["epochs"] == 3
    saved = keras.models.load_model(tmp_path / "model.keras")
    assert run.model is model and saved.class_names == ["blue", "green", "red"]
    assert saved.classify(np.full((9, 9, 3), (220, 40, 30)))[0][0][0] == "red"

    again = training.train(tiny(), colours, output=tmp_path, epochs=3, callbacks=callbacks, **QUICK)
    assert len(events) == 5 and (again.metrics, again.history) == (run.metrics, run.history)
    close(arrays(again.model)["head/kernel"], arrays(model)["head/kernel"], 0)


def test_validation_and_the_saved_model_use_the_average(colours, tmp_path):
    model, path = trained(tiny(num_layers=1)), []

    class Record(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            path.append(numpy(self.model.get_layer("head").kernel))

    options = {"epochs": 2, "averaging": 0.8, "callbacks": [Record()], "calibrate": False}
    run = training.train(model, colours, output=tmp_path, **options, **QUICK)
    steps = 3 * run.metrics["best_epoch"]
    average = np.average(path[:steps], axis=0, weights=0.8 ** np.arange(steps)[::-1])
    saved = ViT.from_preset(tmp_path)
    close(arrays(saved)["head/kernel"], average)
    saved.compile()
    loss, _ = saved.evaluate(data.prepare(colours.validation, saved), verbose=0)
    assert loss == pytest.approx(run.metrics["validation_loss"], abs=1e-5)


@pytest.mark.any_backend
def test_a_curriculum_grows_under_one_schedule(colours):
    options = {"architecture": TINY, "image_size": 16, "curriculum": [8, 12], "warmup": 0}
    options |= {"epochs": 4, "calibrate": False}
    run = training.train(None, colours, "cifar_locality", **options, **QUICK)
    assert run.history["image_size"] == [8, 12, 16, 16]
    expected = 1e-3 * (1 + np.cos(np.pi * np.arange(1, 5) / 4))
    close(run.history["learning_rate"], expected, 1e-8)
    assert run.model.input_shape == (None, 16, 16, 3)
    loss, _ = run.model.evaluate(data.prepare(colours.validation, run.model), verbose=0)
    assert loss == pytest.approx(run.history["val_loss"][run.metrics["best_epoch"] - 1], abs=1e-5)


@pytest.mark.any_backend
def test_bit_trains_and_evaluates_through_the_same_functions(colours, tmp_path):
    model = BiT(depths=[1], width=8, groups=2, image_size=16, class_names=colours.class_names)
    training.train(model, colours, output=tmp_path, epochs=4, **QUICK)
    assert evaluation.evaluate(BiT.from_preset(tmp_path), colours.test).accuracy == 1


@pytest.mark.any_backend
def test_masked_pre_training_on_unlabelled_images_gives_a_vit_to_fine_tune(colours, tmp_path):
    unlabelled = colour_folder(tmp_path / "images", 18, ["red"]) / "red"
    options = {"architecture": TINY, "image_size": 16, "epochs": 3, **QUICK}
    run = training.train(None, unlabelled, "cifar_masked", tmp_path / "masked", **options)
    assert run.history["val_loss"][-1] < run.history["val_loss"][0] < np.log(512)
    tuned = training.train(
        tmp_path / "masked", colours, "cifar", **options | {"learning_rate": 1e-9}
    )
    assert tuned.model.class_names == colours.class_names
    close(*(arrays(r.model)["block_0/mlp/expand/kernel"] for r in (tuned, run)))


@pytest.mark.any_backend
class TestRuns:
    def test_a_monitor_keeps_the_best_epoch_and_a_callback_may_stop_the_run(self, colours):
        class Spoil(keras.callbacks.Callback):
            def on_test_begin(self, logs=None):
                if int(self.model.optimizer.iterations) == 12:
                    kernel = self.model.get_layer("head").kernel
                    kernel.assign(-numpy(kernel))
                    self.model.stop_training = True

        run = training.train(
            tiny(), colours, epochs=9, monitor="accuracy", callbacks=[Spoil()], **QUICK
        )
        assert run.history["val_accuracy"][2:] == [1, 0]
        assert (run.metrics["best_epoch"], run.metrics["test_accuracy"]) == (3, 1)

    def test_a_sweep_picks_a_rate_and_then_trains_on_everything(self, colours, tmp_path, capsys):
        tiny().save(tmp_path / "start.keras")
        options = {"steps": 20, "warmup": 1, "batch_size": 8, "device_batch_size": 4}
        options |= {"learning_rate": [1e38, 0.05], "image_size": 16, "dev_fraction": 0.2}
        start, output = tmp_path / "start.keras", tmp_path / "run"
        run = training.train(start, colours, "paper_finetune_small", output, **options)
        assert json.loads((output / "sweep.json").read_text()) == {"1e+38": None, "0.05": 1}
        assert (run.metrics["learning_rate"], run.metrics["test_accuracy"]) == (0.05, 1)
        # Of the 27 training images, two are in the test split too.
        assert "on 25 images" in capsys.readouterr().out and not list(output.rglob("sweep_*"))

    @pytest.mark.any_backend
    def test_a_sweep_reports_nothing_of_images_that_it_trained_on(self, tmp_path, blank_pictures):
        options = {"steps": 1, "batch_size": 8, "learning_rate": [1e-3, 1e-2], "verbose": 0}
        run = training.train(tiny(), colour_folder(tmp_path, 12), dev_fraction=0.2, **options)
        assert [key for key in run.metrics if key.startswith(("validation", "test"))] == []

    @pytest.mark.parametrize("recipe", ["pretrain_imagenet", "imagenet_s16"])
    def test_pre_training_recipes_learn(self, recipe, colours):
        options = {"architecture": TINY, "image_size": 16, "epochs": 4, "warmup": 0.1}
        losses = training.train(None, colours, recipe, **options, **QUICK).history["val_loss"]
        assert losses[-1] < losses[0]

    def test_a_model_that_does_not_fit_is_explained(self, colours, tmp_path):
        with pytest.raises(ValueError, match="head has 5 classes.*class_names="):
            training.train(tiny(num_classes=5), colours)
        with pytest.raises(ValueError, match="classes that the model does not"):
            training.train(tiny(class_names=list("abc")), colours)
        with pytest.raises(ValueError, match="no labels.*pretrain_masked"):
            training.train(tiny(), colour_folder(tmp_path, 2) / "red")
        with pytest.raises(ValueError, match="not built with.*image_size"):
            training.train(tiny(), colours, image_size=32)
        with pytest.raises(ValueError, match="not built with.*lora_rank"):
            training.train(tiny(), colours, "finetune_lora")
