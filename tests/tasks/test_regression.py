"""Regression, from the labels' scale to the report."""

import json

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from sklearn import metrics

from keras_vit import BiT, ViT, data, evaluation, training
from tests.helpers import TINY, close, tiny, trained
from tests.scenes import shade_table, shades
from tests.test_cli import call
from tests.training.test_survival import at, interrupt, same_weights

TARGETS = ["price", "share"]


def new_model(**settings):
    return tiny(task="regression", class_names=TARGETS, num_layers=1, **settings)


def test_prices_train_as_well_as_fractions_and_the_scale_is_saved(tmp_path):
    keras.utils.set_random_seed(0)
    (images, targets), (others, truth), model = shades(64), shades(32, 1), new_model()
    model.compile(training.AdamW(5e-3))
    history = model.fit(images, targets, batch_size=16, epochs=25, verbose=0).history
    assert history["loss"][0] == pytest.approx(1, 0.2)
    found = model.estimate(others)
    assert (metrics.r2_score(truth, found, multioutput="raw_values") > 0.8).all()
    expected = [np.mean(np.square((found - truth) / targets.std(0))), np.abs(found - truth).mean()]
    assert model.evaluate(others, truth, verbose=0) == pytest.approx(expected, 1e-3)

    model.save(tmp_path / "a.keras")
    model.save_weights(tmp_path / "a.weights.h5")
    loaded = keras.saving.load_model(tmp_path / "a.keras")
    assert loaded.evaluate(others, truth, verbose=0) == pytest.approx(expected, 1e-3)
    (fresh := new_model()).load_weights(tmp_path / "a.weights.h5", skip_mismatch=True)
    assert np.array_equal(fresh.get_weights()[-1], model.get_weights()[-1])


@pytest.mark.any_backend
class TestOnOneBackend:
    def test_each_kind_of_data_gives_the_scale_and_a_trained_head_keeps_it(self):
        images, targets = shades(12)
        pairs = [(images[i : i + 4], targets[i : i + 4]) for i in (0, 4, 8)]
        batched = tf.data.Dataset.from_tensor_slices((images, targets)).batch(4)
        prepared = data.prepare((images, targets), new_model(), 4, training=True)
        halved = prepared.map(lambda x, y: (x, y / 2))
        for x, factor in ((batched, 1), ((pair for pair in pairs), 1), (prepared, 1), (halved, 2)):
            model = new_model()
            model.compile()
            model.fit(x, verbose=0, shuffle=False)
            assert int(model.optimizer.iterations) == 3
            model.fit(images, targets * 9, verbose=0)
            scale = np.array(model.get_weights()[-2:]) * factor
            assert scale == pytest.approx(np.array([targets.mean(0), targets.std(0)]), 1e-4)

    def test_the_default_augmentation_changes_nothing(self):
        images = np.random.default_rng(0).integers(0, 256, (8, 16, 16, 3), "uint8")
        model = tiny(crop_fraction=0.8).reconfigure(task="regression")
        assert (model.num_classes, model.config.crop_fraction) == (1, None)
        found, labels = next(iter(data.prepare((images, np.arange(8.0)), model, training=True)))
        assert np.array_equal(found, images[labels.numpy()[:, 0].astype(int)])

    @pytest.mark.slow
    def test_a_run_resumes_exactly_and_its_probe_and_adapters_learn(self, tmp_path, blank_pictures):
        table, _ = shade_table(tmp_path / "photos", 40)
        dataset = data.load(table, task="regression", label_column=TARGETS)
        options = {"preset": None, "architecture": TINY | {"dropout": 0.1}, "batch_size": 8}
        options |= {"epochs": 2, "checkpoint_minutes": 0, "verbose": 0, "learning_rate": 3e-3}
        whole = training.train(None, dataset, **options)
        with pytest.raises(KeyboardInterrupt):
            training.train(
                None, dataset, output=tmp_path / "a", callbacks=at(0, 2, interrupt), **options
            )
        same_weights(training.train(None, dataset, output=tmp_path / "a", **options), whole)

        trained(tiny()).save(start := tmp_path / "start.keras")
        for recipe, rate in (("linear_probe", 0.03), ("finetune_lora", 0.01)):
            run = training.train(
                start, dataset, recipe, epochs=12, batch_size=12, learning_rate=rate, verbose=0
            )
            report = evaluation.evaluate(run.model, dataset.validation)
            assert report.mae == pytest.approx(run.metrics["validation_mae"], 1e-3)
            assert metrics.r2_score(dataset.train.labels, run.model.estimate(dataset.train)) > 0.5
        with pytest.raises(ValueError, match="`balance_classes` does not apply"):
            training.train(start, dataset, balance_classes=True)

    def test_the_report_agrees_with_scikit_learn(self, tmp_path):
        table, truth = shade_table(tmp_path / "photos")
        model = trained(new_model())
        model.get_layer("target_scale").adapt(truth)
        # The columns are matched by name.
        split = data.load(
            table, task="regression", label_column=TARGETS[::-1], validation_fraction=0
        ).train
        report, said = evaluation.evaluate(model, split), model.estimate(split.paths)
        guess = np.broadcast_to(truth.mean(0), truth.shape)
        for start, answers in (("", said), ("baseline_", guess)):
            for key, measure in (
                ("mae", metrics.mean_absolute_error),
                ("rmse", metrics.root_mean_squared_error),
                ("r2", metrics.r2_score),
            ):
                found = [row[start + key] for row in report.per_target]
                expected = measure(truth, answers, multioutput="raw_values")
                assert found == pytest.approx(expected, 1e-3, 1e-9)
        errors = np.square((said - truth) / truth.std(0)).sum(axis=1)
        assert list(report.worst)[:5] == np.argsort(-errors)[:5].tolist()
        report.save(tmp_path / "report")
        assert {"scatter.png", "worst.png"} < {
            path.name for path in (tmp_path / "report").iterdir()
        }

    def test_the_commands(self, tmp_path, capsys, blank_pictures):
        table, truth = shade_table(tmp_path / "photos")
        trained(tiny()).save(tmp_path / "start.keras")
        flags = ["--task", "regression", "--label-column", "price", "--epochs", 1, "--folds", 2]
        _, out, _ = call(
            capsys,
            "train",
            table,
            *flags,
            "--preset",
            tmp_path / "start.keras",
            "--output",
            tmp_path / "run",
        )
        assert "Validation mean absolute error: " in out
        held = pd.read_csv(tmp_path / "run/out_of_fold.csv").sort_values("image")
        assert (
            held.label.tolist() == truth[:, 0].tolist() and held.prediction.between(2e5, 4e5).all()
        )

        run = tmp_path / "run/fold_1"
        call(capsys, "predict", run, table.parent, "--csv", tmp_path / "a.csv")
        said = pd.read_csv(tmp_path / "a.csv").price
        result = json.loads(call(capsys, "evaluate", run, table, "--json")[1])
        assert (result["examples"], result["left_out"]) == (12, 12)
        is_held = held.fold.to_numpy() == 1
        close(result["r2"], metrics.r2_score(truth[is_held, 0], said[is_held]), 1e-3)
        status, _, err = call(capsys, "predict", run, table.parent, "--output", tmp_path / "x")
        assert status and "use --csv" in err

    def test_the_wrong_method_or_labels_name_the_right_ones(self):
        images, targets = shades(4)
        model = BiT(depths=(1,), width=32, image_size=16, task="regression", class_names=TARGETS)
        with pytest.raises(ValueError, match="cannot `classify`. Use `estimate`"):
            model.classify(images)
        with pytest.raises(ValueError, match="cannot `estimate`. Use `classify`"):
            tiny().estimate(images)
        with pytest.raises(ValueError, match="This loss is for classes"):
            model.compile(loss="binary_crossentropy")
        model.compile(loss="mae")
        with pytest.raises(ValueError, match=r"predicts 2 numbers .* the shape \(1,\)"):
            model.fit(images, targets[:, 0])
        with pytest.raises(ValueError, match="label at index 0 is inf"):
            model.fit(images, targets * np.inf)
        with pytest.raises(ValueError, match='with `task="regression"`'):
            data.prepare((images, targets[:, 1]), tiny())
        with pytest.raises(ValueError, match='Load the data with `task="regression"`'):
            training.train(model, data.load("sample"))
        assert model.reconfigure(class_names=["age"]).config.task == "regression"
        assert ViT(**TINY, task="regression").output_shape == (None, 1)
