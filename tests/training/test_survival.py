"""Kills, full disks, Ctrl-C, other settings, second runs and divergence."""

import errno
import json
import shutil
import signal

import keras
import numpy as np
import pytest

from keras_vit import ViT, data, training
from keras_vit.training.run_folder import RunFolder
from tests.helpers import TINY, close, colour_folder, python, tiny

pytestmark = pytest.mark.usefixtures("blank_pictures")

KERAS_LAYER = keras.saving.serialize_keras_object(keras.layers.RandomBrightness(0.3))
# Everything with a state of its own: random layers, accumulation, averaging, a curriculum.
EVERYTHING = {
    "architecture": TINY | {"dropout": 0.1, "stochastic_depth": 0.2, "num_layers": 1},
    "image_size": 16,
    "curriculum": [8],
    "epochs": 3,
    "batch_size": 8,
    "device_batch_size": 4,
    "averaging": 0.9,
    "augment": ["random_crop", "flip", "random_erasing", "mixup", KERAS_LAYER],
    "checkpoint_minutes": 0,
    "verbose": 0,
}
KILLED_WHILE_WRITING = """
import json, os, signal, sys
import numpy as np
from keras_vit import training
from keras_vit.training.run_folder import RunFolder

write = RunFolder.write_checkpoint
def write_and_die(folder, variables, state):
    if (state["epoch"], state["batch"]) == (1, 2):
        np.save = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
    write(folder, variables, state)
RunFolder.write_checkpoint = write_and_die
training.train(None, sys.argv[1], "cifar_locality", sys.argv[2], **json.loads(sys.argv[3]))
"""


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return colour_folder(tmp_path_factory.mktemp("colours"), 9)


def at(epoch, batch, action):
    class Act(keras.callbacks.Callback):
        def on_epoch_begin(self, number, logs=None):
            self.epoch = number

        def on_train_batch_end(self, number, logs=None):
            if (self.epoch, number) == (epoch, batch):
                action(self.model)

    return [Act()]


def interrupt(_):
    raise KeyboardInterrupt


def copying(folder, copy, epoch, batch):
    """Returns callbacks that copy a run's folder as a kill at that moment would leave it."""
    return at(epoch, batch, lambda _: shutil.copytree(folder, copy))


def same_weights(run, expected):
    for weight, other in zip(run.model.get_weights(), expected.model.get_weights(), strict=True):
        close(weight, other)
    assert run.metrics["best_epoch"] == expected.metrics["best_epoch"]
    close(run.history["val_loss"], expected.history["val_loss"])


def same(run, expected):
    same_weights(run, expected)
    for key in expected.history.keys() - {"seconds"}:
        close(run.history[key], expected.history[key])


@pytest.mark.slow_to_compile
def test_a_killed_run_resumes_to_the_same_weights(photos, tmp_path, capsys):
    killed = python(KILLED_WHILE_WRITING, photos, tmp_path, json.dumps(EVERYTHING), check=False)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    resumed = training.train(
        None, photos, "cifar_locality", tmp_path, **EVERYTHING | {"verbose": 2}
    )
    assert "Resuming after batch 1 of epoch 2" in capsys.readouterr().out
    assert resumed.metrics["best_epoch"] > 1
    same(resumed, training.train(None, photos, "cifar_locality", **EVERYTHING))


@pytest.mark.any_backend
def test_ctrl_c_in_masked_pre_training_resumes(photos, tmp_path):
    options = EVERYTHING | {"curriculum": [], "augment": ["flip"], "epochs": 2}
    with pytest.raises(KeyboardInterrupt):
        training.train(
            None, photos, "cifar_masked", tmp_path, callbacks=at(0, 1, interrupt), **options
        )
    resumed = training.train(None, photos, "cifar_masked", tmp_path, **options)
    same(resumed, training.train(None, photos, "cifar_masked", **options))


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name[0] != "."}


def test_a_non_finite_loss_stops_the_run_and_overwrites_nothing(photos, tmp_path):
    before = {}

    def poison(model):
        before.update(files(tmp_path))
        model.get_layer("head").bias.assign(np.full(3, np.nan))

    options = {"checkpoint_minutes": 0, "batch_size": 8, "verbose": 0}
    with pytest.raises(FloatingPointError, match="epoch 2.*lower `learning_rate`"):
        training.train(
            tiny(num_layers=1), photos, output=tmp_path, callbacks=at(1, 0, poison), **options
        )
    assert files(tmp_path) == before and {"model.keras", "checkpoint.npz"} <= before.keys()


@pytest.mark.any_backend
class TestFolder:
    def train(self, photos, output, **options):
        keras.utils.set_random_seed(0)
        model = options.pop("model", None) or tiny()
        return training.train(model, photos, output=output, **{"epochs": 2, "verbose": 0} | options)

    @pytest.mark.parametrize(("owner", "name"), [(np, "save"), (ViT, "save")])
    def test_a_full_disk_leaves_the_last_checkpoint(self, photos, tmp_path, owner, name):
        before = {}

        def full(*_, **__):
            raise OSError(errno.ENOSPC, "No space left on device")

        def fill(_):
            before["checkpoint"] = (tmp_path / "checkpoint.npz").read_bytes()
            patch.setattr(owner, name, full)

        with (
            pytest.MonkeyPatch.context() as patch,
            pytest.raises(OSError, match="No space left.*intact"),
        ):
            self.train(photos, tmp_path, callbacks=at(1, 0, fill))
        assert files(tmp_path)["checkpoint.npz"] == before["checkpoint"]
        same(self.train(photos, tmp_path), self.train(photos, None))

    def test_other_settings_are_refused_with_the_difference(self, photos, tmp_path):
        with pytest.raises(KeyboardInterrupt):
            self.train(photos, tmp_path, callbacks=at(1, 0, interrupt))
        before = files(tmp_path)
        with pytest.raises(ValueError, match="recipe.epochs: was 2, now 3\n  seed: was 0, now 1"):
            self.train(photos, tmp_path, epochs=3, seed=1)
        with pytest.raises(ValueError, match="data.train: was"):
            self.train(data.load(photos, seed=5), tmp_path)
        with pytest.raises(ValueError, match="model.dropout: was 0.0, now 0.1"):
            self.train(photos, tmp_path, model=tiny(dropout=0.1))
        assert files(tmp_path) == before

    def test_a_run_that_saved_nothing_may_change_its_settings(self, photos, tmp_path):
        with pytest.raises(KeyboardInterrupt):
            self.train(photos, tmp_path, callbacks=at(0, 0, interrupt))
        assert self.train(photos, tmp_path, epochs=1).metrics["epochs"] == 1

    def test_keras_layers_are_compared_by_their_settings(self, photos, tmp_path, capsys):
        flip = keras.layers.RandomFlip  # Keras numbers the name of each one that is made.
        self.train(photos, tmp_path, epochs=1, augment=flip())
        self.train(photos, tmp_path, epochs=1, augment=flip(), verbose=2)
        assert "already complete" in capsys.readouterr().out
        with pytest.raises(ValueError, match="recipe.augment: was"):
            self.train(photos, tmp_path, epochs=1, augment=flip("vertical"))

    def test_two_runs_cannot_share_a_folder(self, photos, tmp_path):
        with RunFolder(tmp_path), pytest.raises(OSError, match="Another run is using"):
            self.train(photos, tmp_path)

    def test_a_users_own_files_are_not_overwritten(self, photos, tmp_path):
        (tmp_path / "model.keras").write_text("precious")
        with pytest.raises(ValueError, match="holds model.keras but no settings.json"):
            self.train(photos, tmp_path)
        assert files(tmp_path) == {"model.keras": b"precious"}

    def test_other_starting_weights_are_other_settings(self, photos, tmp_path):
        for name in "ab":
            tiny().save(tmp_path / f"{name}.keras")
        self.train(photos, tmp_path / "run", model=tmp_path / "a.keras", epochs=1)
        other = ViT.from_preset(tmp_path / "b.keras", num_classes=3)
        with pytest.raises(ValueError, match="model.starting_weights: was"):
            self.train(photos, tmp_path / "run", model=other, epochs=1)

    @pytest.mark.parametrize("minutes", [0, 10], ids=["saved", "nothing_saved"])
    def test_a_notebook_cell_can_be_run_again(self, photos, tmp_path, minutes):
        model = tiny()
        options = {"checkpoint_minutes": minutes, "batch_size": 8}
        options["augment"] = keras.layers.RandomBrightness(0.5)
        with pytest.raises(KeyboardInterrupt):
            self.train(photos, tmp_path, model=model, callbacks=at(0, 1, interrupt), **options)
        same(
            self.train(photos, tmp_path, model=model, **options),
            self.train(photos, None, **options),
        )

    def test_what_would_fail_later_fails_at_the_start(self, photos, tmp_path):
        class Unregistered(keras.layers.Identity):
            pass

        stem = keras.Sequential([keras.Input((16, 16, 3)), Unregistered()])
        with pytest.raises(ValueError, match="register_keras_serializable"):
            self.train(photos, tmp_path, model=tiny(stem=stem))
        with pytest.raises(ValueError, match="own schedule"):
            self.train(photos, tmp_path, callbacks=[keras.callbacks.ReduceLROnPlateau()])
        assert not list(tmp_path.iterdir())
