"""A stopped run follows its stored plan, whatever a later release would choose."""

import json

import numpy as np
import pytest

from keras_vit import ViT, data, training
from keras_vit.data import holdout
from keras_vit.training import folds
from keras_vit.training.named_recipes import RECIPES
from tests.helpers import arrays, close, colour_folder, tiny
from tests.releases import Interrupt

pytestmark = [pytest.mark.any_backend, pytest.mark.usefixtures("blank_pictures")]


@pytest.fixture
def photos(tmp_path, monkeypatch):
    """The default recipe starts from a tiny checkpoint, and is short."""
    tiny(num_layers=1, num_classes=0).save(tmp_path / "start.keras")
    usual = {"preset": str(tmp_path / "start.keras"), "epochs": 2, "batch_size": 6}
    monkeypatch.setitem(RECIPES, "finetune", RECIPES["finetune"].replace(**usual))
    return colour_folder(tmp_path / "photos", 8)


def later_release(monkeypatch):
    changes = {"preset": None, "epochs": 5, "batch_size": 4, "image_size": 32}
    changes |= {"learning_rate": 0.1, "augment": ["mixup"], "architecture": {"dropout": 0.5}}
    monkeypatch.setitem(RECIPES, "finetune", RECIPES["finetune"].replace(**changes))
    shuffled = holdout._shuffled_by_class
    monkeypatch.setattr(holdout, "_shuffled_by_class", lambda x, seed: shuffled(x, seed + 1))


def test_changed_defaults_and_another_draw_leave_a_stopped_run_as_it_was(
    photos, tmp_path, monkeypatch
):
    def train(name, **options):
        return training.train(None, photos, output=tmp_path / name, verbose=0, **options)

    expected, held = train("whole"), data.load(photos).validation.paths
    with pytest.raises(KeyboardInterrupt):
        train("stopped", callbacks=[Interrupt()])

    later_release(monkeypatch)
    assert data.load(photos).validation.paths != held
    resumed = train("stopped")
    assert resumed.history["val_loss"] == pytest.approx(expected.history["val_loss"])
    for name, array in arrays(expected.model).items():
        close(arrays(resumed.model)[name], array, 0)


@pytest.mark.parametrize(
    ("first", "then", "cause"),
    [
        ({"epochs": 1}, {"epochs": 3}, "epochs"),
        ({"epochs": 1}, {}, "epochs"),
        ({"steps": 1}, {"steps": 1, "weight_decay": 0.3}, "weight_decay"),
        ({"steps": 1, "image_size": 16}, {"steps": 1, "image_size": 8}, "image_size"),
    ],
)
def test_what_the_user_changes_is_still_refused(first, then, cause, photos, tmp_path):
    training.train(None, photos, output=tmp_path / "run", verbose=0, **first)
    with pytest.raises(ValueError, match=f"(?s)other settings.*{cause}"):
        training.train(None, photos, output=tmp_path / "run", verbose=0, **then)


def test_a_split_that_the_user_draws_otherwise_is_refused(photos, tmp_path):
    options = {"output": tmp_path / "run", "steps": 1, "verbose": 0}
    training.train(None, photos, **options)
    for other in (data.load(photos, seed=1), data.load(photos, validation_fraction=0.3)):
        with pytest.raises(ValueError, match="other settings"):
            training.train(None, other, **options)


def test_a_fold_that_has_not_begun_follows_the_first(photos, tmp_path, monkeypatch):
    def train_each(**options):
        dataset = data.load(photos)
        return folds.train_each(2, None, dataset, "finetune", tmp_path / "cv", verbose=0, **options)

    class InTheSecondFold(Interrupt):
        def on_train_begin(self, logs=None):
            if (tmp_path / "cv/fold_1/metrics.json").exists():
                raise KeyboardInterrupt

    second = data.load(photos).folds(2)[1].validation.paths
    with pytest.raises(KeyboardInterrupt):
        train_each(callbacks=[InTheSecondFold(stops=False)])
    later_release(monkeypatch)
    train_each()

    one, two = (json.loads((tmp_path / f"cv/fold_{n}/settings.json").read_text()) for n in (1, 2))
    assert (one["recipe"], one["model"]) == (two["recipe"], two["model"])
    rows = (tmp_path / "cv/out_of_fold.csv").read_text("utf-8-sig").splitlines()
    assert [row.split(",")[0] for row in rows if row.split(",")[1] == "2"] == second


def test_a_run_beside_the_folds_follows_none_of_them(photos, tmp_path):
    options = {"steps": 1, "verbose": 0}
    tiny(num_layers=1, image_size=32, mean=0.9).save(other := tmp_path / "other.keras")
    start, dataset = str(tmp_path / "start.keras"), data.load(photos)
    folds.train_each(2, start, dataset, "finetune", tmp_path / "cv", **options)
    config = training.train(other, dataset, output=tmp_path / "cv/final", **options).model.config
    assert (config.image_size, config.mean) == ((28, 36), (0.9,))  # Its area, at the photos' 5:6.


def test_a_checkpoint_with_other_preprocessing_is_refused(photos, tmp_path):
    start, options = tmp_path / "start.keras", {"output": tmp_path / "run", "verbose": 0}
    training.train(start, photos, steps=1, **options)
    ViT.from_preset(start, mean=0.1).save(start)
    with pytest.raises(ValueError, match=r"model\.mean"):
        training.train(start, photos, steps=1, **options)


def test_paths_and_numpy_numbers_can_be_stored(photos, tmp_path):
    options = {"preset": tmp_path / "start.keras", "architecture": {"dropout": np.float32(0.5)}}
    run = training.train(None, photos, output=tmp_path / "run", steps=1, verbose=0, **options)
    assert run.model.config.dropout == 0.5
