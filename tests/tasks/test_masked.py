import keras
import numpy as np
import pytest
from scipy import special

from keras_vit import MaskedPatchModel, data
from tests import reference
from tests.helpers import arrays, close, numpy, pixels, tiny, trained


def repeatably(task, function, *arguments):
    task.seeds.state.assign(np.array([7, 0]))
    return keras.tree.map_structure(numpy, function(*arguments))


def numbered(task, count):
    """Each patch's index after corruption, or -1 where it is masked, and the selected ones."""
    task.mask_embedding.assign(-np.ones(16))
    embeddings = np.arange(16, dtype="float32")[None, :, None] * np.ones((count, 1, 16), "float32")
    corrupted, selected = repeatably(task, task._corrupt, keras.ops.convert_to_tensor(embeddings))
    return corrupted[..., 0].astype(int), selected


def test_corruption_follows_the_papers_rule():
    corrupted, selected = numbered(MaskedPatchModel(tiny()), 1000)
    chosen = np.zeros((1000, 16), bool)
    np.put_along_axis(chosen, selected, True, axis=1)
    assert (chosen.sum(axis=1) == 8).all()
    close(chosen.mean(axis=0), np.full(16, 0.5), 0.06)
    stays = corrupted == np.arange(16)
    assert stays[~chosen].all()
    shares = [(corrupted[chosen] == -1).mean(), stays[chosen].mean()]
    assert shares == pytest.approx([0.8, 0.1], abs=0.02)
    images, places = np.nonzero(~stays & (corrupted >= 0))
    assert not chosen[images, corrupted[images, places]].any()


@pytest.mark.parametrize("mlp", ["dense", "locality"])
@pytest.mark.slow_to_compile
def test_a_masked_patchs_pixels_cannot_reach_its_prediction(mlp):
    task = MaskedPatchModel(tiny(mlp=mlp))
    hidden = numbered(task, 16)[0] != np.arange(16)
    trained(task)
    where = hidden.reshape(16, 4, 4).repeat(4, axis=1).repeat(4, axis=2)[..., None]
    images, noise = pixels(16), pixels(16, seed=1)

    def predict(batch):
        return repeatably(task, task, batch)["predictions"]

    close(predict(np.where(where, noise, images)), predict(images), 0)
    assert np.abs(predict(np.where(where, images, noise)) - predict(images)).max() > 0.01


@pytest.mark.parametrize("target", ["mean_color", "downsampled", "pixels"])
def test_loss_matches_numpy(target):
    task = trained(MaskedPatchModel(tiny(patch_size=8, image_size=(16, 24)), target))
    images = pixels(2, (4, 6)).repeat(4, axis=1).repeat(4, axis=2) // 2 + pixels(2, (16, 24)) // 2
    outputs = task(images)
    losses = []
    for image, places, rows in zip(
        images, *map(numpy, (outputs["selected"], outputs["predictions"])), strict=True
    ):
        for patch, prediction in zip(reference.patches(image, 8)[places], rows, strict=True):
            if target == "pixels":
                losses.append(np.mean((prediction - (patch / 127.5 - 1)) ** 2))
                continue
            cells = reference.patches(patch.reshape(8, 8, 3), 8 if target == "mean_color" else 2)
            for cell, logits in zip(cells, prediction.reshape(-1, 512), strict=True):
                colour = int(cell.reshape(-1, 3).mean(axis=0) // 32 @ [64, 8, 1])
                losses.append(-special.log_softmax(logits)[colour])
    loss = task.compute_loss(images, None, outputs)
    assert float(numpy(loss)) == pytest.approx(np.mean(losses), abs=1e-4)


@pytest.mark.filterwarnings("error:Gradients do not exist")
@pytest.mark.slow_to_compile
def test_fit_trains_the_vit_in_place_and_saves(tmp_path):
    vit = trained(tiny())
    before, task = arrays(vit), MaskedPatchModel(vit)
    task.compile(keras.optimizers.Adam(2e-2))
    flat = pixels(8, (1, 1)).repeat(16, axis=1).repeat(16, axis=2)
    batches = data.prepare(flat, task, 8)
    losses = task.fit(batches, epochs=15, verbose=0, shuffle=False).history["loss"]
    assert losses[0] == pytest.approx(np.log(512)) and losses[-1] < 3
    after = arrays(task.vit)
    changed = {name for name in after if not np.array_equal(after[name], before[name])}
    assert changed == after.keys() - {"head/kernel", "head/bias"}

    task.save(tmp_path / "task.keras")
    loaded = keras.models.load_model(tmp_path / "task.keras")
    close(loaded.vit.embed(pixels()), vit.embed(pixels()))
    assert loaded.fit(batches, verbose=0, shuffle=False).history["loss"][0] < 3


@pytest.mark.any_backend
def test_unsuitable_models_are_explained():
    with pytest.raises(ValueError, match="stem spreads"):
        MaskedPatchModel(tiny(stem={"depths": ()}, patch_size=1))
    with pytest.raises(ValueError, match="cannot be reduced to 4x4"):
        MaskedPatchModel(tiny(patch_size=2), "downsampled")
    with pytest.raises(ValueError, match="selects 0 of 16"):
        MaskedPatchModel(tiny(), mask_rate=0.01)


@pytest.mark.parametrize("setting", ["dropout", "attention_dropout", "stochastic_depth"])
@pytest.mark.slow_to_compile
def test_the_blocks_regularise_while_it_trains(setting):
    def first_loss(rate):
        task = MaskedPatchModel(trained(tiny(**{setting: rate})))
        task.decoder.kernel.assign(np.random.default_rng(0).normal(size=(16, 512)))
        task.seeds.state.assign(np.array([7, 0]))
        task.compile()
        return task.fit(pixels(8), verbose=0, shuffle=False).history["loss"][0]

    assert abs(first_loss(0.9) - first_loss(0.0)) > 1e-3
